"""Python data as a pipeline of one stage."""

import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from dsource.elements import is_a, is_py_dataset
from dsource.explain import quote_line
from dsource.pipeline.loader import Loader
from dsource.pipeline.python.batches import Batches, OneShotBatches
from dsource.pipeline.sites import CallSite
from dsource.pipeline.stage import Effects, Stage
from dsource.usercode import definition_of, other_frames, user_line


@dataclass(frozen=True)
class PythonFunction:
    name: str
    effects = Effects(runs_python=True)


class PythonLoader(Loader):
    """Python objects cannot be copied, so reading one calls the user's own methods and epoch hooks."""

    original: Batches

    def __init__(self, batches: Batches) -> None:
        self.original = batches
        self.is_one_shot = isinstance(batches, OneShotBatches)
        # Threads that ran before any data was read, such as a notebook's own, have no part in it.
        self._bystanders = {threading.get_ident(), *other_frames()}

    @functools.cached_property
    def root(self) -> Stage:
        maker = self.original.original  # the object whose code makes the batches
        kind = _kind_of(maker)
        if kind == "DataLoader":
            maker = maker.dataset
        maker = getattr(maker, "func", maker)
        site = None
        line = definition_of(maker, getattr(maker, "__getitem__", None), getattr(maker, "__iter__", None))
        if line:
            site = CallSite(line.file, line.number, called=kind, library="python")
        length: float | None = self.original.num_batches
        if length is None and kind == "PyDataset":  # That is how Keras marks an endless one.
            length = math.inf
        return Stage(
            kind=kind,
            dataset=self.original,
            functions=(PythonFunction(getattr(maker, "__name__", type(maker).__name__)),),
            stated_length=length,
            site=site,
        )

    def copy(self) -> Batches:
        return self.original

    def threads(self) -> list[int]:
        """Return the other threads that have started since the loader was opened."""
        return [thread for thread in other_frames() if thread not in self._bystanders]

    def diagnose_stall(self) -> str:
        frames = other_frames()
        for thread in self.threads():
            if line := user_line(frames.get(thread)):
                return f"The {self.root.kind} is stuck at\n{quote_line(line.file, line.number)}"
        return f"The {self.root.kind} is stuck.{self.root.quoted_line()}"


def _kind_of(data: object) -> str:
    if is_py_dataset(data):
        return "PyDataset"
    if is_a(data, "torch", "DataLoader"):
        return "DataLoader"
    if isinstance(data, Iterator) or callable(data):
        return "generator"
    return "iterable"
