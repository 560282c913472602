"""Python data as a pipeline: a list, a chain of generators or any other iterable. Other frontends extend it."""

import functools
import inspect
import itertools
import threading
from collections.abc import Iterator

from dsource.explain import quote_line
from dsource.pipeline.loader import Loader, Workspace
from dsource.pipeline.python.batches import Batches, OneShotBatches, RegeneratedBatches
from dsource.pipeline.python.stacks import Stack, Workers, stacks_here
from dsource.pipeline.python.stage import PythonFunction, PythonStage, code_of, methods_of, site_of
from dsource.usercode import other_frames

_ANSWER_SECONDS = 1.0
_ITERATING = ("__next__", "__iter__", "__getitem__")
_LONGEST_CHAIN = 20


class PythonLoader(Loader):
    """Plain Python objects cannot be copied, so reading one calls the user's own methods."""

    original: Batches

    def __init__(self, batches: Batches, workspace: Workspace) -> None:
        self.original, self.workspace = batches, workspace
        self.is_one_shot = isinstance(batches, OneShotBatches)
        self.is_closed = False
        # A generator forgets its arguments when it ends, so they are read now.
        maker = _first_iterator(batches)
        self._chain = _generator_stage(maker, batches)
        self.held = _held_by(maker)  # among them may be another library's loader, which this one wraps
        # Threads that ran before any data was read, such as a notebook's own, have no part in it unless it owns them.
        self._bystanders = {threading.get_ident(), *other_frames()} - _threads_of([maker, *self.held], maker)
        self._workers: Workers | None = None
        self._has_stalled = False

    @functools.cached_property
    def root(self) -> PythonStage:
        return self._read_graph()

    @property
    def ready_made_name(self) -> str | None:
        """What the user calls the data, if dsource's own code makes its batches."""
        # A loop of the user's may read such batches through their `__iter__`.
        batches = getattr(self.original.original, "__self__", self.original)
        return batches.called if isinstance(batches, Batches) else None

    def _read_graph(self) -> PythonStage:
        if self._chain:
            return self._chain
        maker = self.original.original  # the object whose code makes the batches
        kind = "iterable"
        if isinstance(maker, Iterator) or callable(maker):
            kind = "generator"
        name = self.ready_made_name or kind
        function = PythonFunction.of(maker, *_ITERATING)
        if self.ready_made_name or isinstance(maker, Batches | itertools.chain):  # Their names would tell nothing.
            function = PythonFunction(name)
        return PythonStage(
            kind=kind,
            name=name,
            dataset=self.original,
            functions=(function,),
            code=code_of(maker, *methods_of(maker, *_ITERATING)),
            stated_length=self.original.num_batches,
            site=site_of(maker, name, function.defined_at),
        )

    def copy(self) -> Batches:
        if self._workers is None and not self.is_closed:
            self._workers = Workers()
        return self._copy()

    def _copy(self) -> Batches:
        return self.original

    def stop_workers(self) -> None:
        """Stop the copies' workers that outlive an epoch."""

    def restore(self) -> None:
        self.is_closed = True
        if self._workers:
            if self._has_stalled:  # They would not answer a request to stop.
                self._workers.terminate()
            self.stop_workers()
            self._workers.close()

    def threads(self) -> list[int]:
        """Return the other threads that have started since the loader was opened."""
        return [thread for thread in other_frames() if thread not in self._bystanders]

    def stacks(self, patience: float = 0.0) -> list[Stack]:
        """Return the stacks of the worker processes that answer within `patience` seconds, then those of `threads`."""
        stacks = []
        if self._workers:
            stacks = self._workers.stacks(patience)
        return stacks + stacks_here(self._bystanders)

    def diagnose_stall(self) -> str:
        self._has_stalled = True
        name = self.root.trunk()[0].name
        for stack in self.stacks(_ANSWER_SECONDS):
            line = stack.user_line
            if line:
                return f"The {name} is stuck at\n{quote_line(*line)}"
        return f"The {name} is stuck.{self.root.quoted_line()}"


def _first_iterator(batches: Batches) -> object:
    if isinstance(batches, RegeneratedBatches):
        return batches.unused
    return batches.original


def _held_by(maker: object) -> list[object]:
    """Return an object's attributes, or the variables that a generator uses."""
    if not inspect.isgenerator(maker) or maker.gi_frame is None:
        return list(getattr(maker, "__dict__", {}).values())
    frame = maker.gi_frame
    return [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in maker.gi_code.co_names)]


def _threads_of(held: list[object], maker: object) -> set[int | None]:
    """Return the other threads that are among `held`, or run a method of `maker`."""
    found = set()
    for thread in threading.enumerate():
        owner = getattr(getattr(thread, "_target", None), "__self__", thread)
        if owner is maker or any(thread is each for each in held):
            found.add(thread.ident)
    return found - {threading.get_ident(), threading.main_thread().ident}


def _generator_stage(generator: object, dataset: object, depth: int = 0) -> PythonStage | None:
    """Return the stage of a generator of the user's, fed by those that it was given as arguments."""
    if not inspect.isgenerator(generator) or generator.gi_frame is None or depth > _LONGEST_CHAIN:
        return None
    function = PythonFunction.of(generator)
    if function.defined_at is None:
        return None
    feeders = [_generator_stage(value, value, depth + 1) for value in generator.gi_frame.f_locals.values()]
    inputs = tuple(filter(None, feeders))
    return PythonStage(
        kind="chained_generator" if inputs else "generator",
        name="generator",
        dataset=dataset,
        inputs=inputs,
        functions=(function,),
        code=code_of(generator),
        site=site_of(generator, "generator", function.defined_at),
    )
