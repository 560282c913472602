"""What can be set on one library's loader, and reading a copy of it with other settings."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dsource.inputs.opening import frontend_for
from dsource.machine import usable_cores
from dsource.nest import Element
from dsource.pipeline.construction import Caller, Made
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.batches import Batches, as_batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.changes import edit_line, keywords
from dsource.profiling.tuning.loaders.sharing import open_handle, scratch_attribute
from dsource.profiling.tuning.observations import Observation, observe
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import Anchor, Call, Operation
from dsource.profiling.tuning.speeds import Timing, Trainer
from dsource.usercode import definition_of

Values = Mapping[str, int]  # the settings that differ from the user's
IN_PROCESSES = (
    "{code} now runs in other processes, on copies of the data set, so what it changes there is not seen here. Where "
    'processes are spawned, the script must start its training under `if __name__ == "__main__":`.'
)


@dataclass(frozen=True, kw_only=True)
class Step:
    """One change of settings."""

    rewrite: str
    title: str
    values: Values
    operations: tuple[Operation, ...]
    caveat: str | None = None
    reorders: bool = False
    needs_step: bool = False  # it is judged beside a training step, where there is one


class Knobs(abc.ABC):
    """`made` has the calls that built the loader, if they were recorded."""

    def __init__(self, loader: PythonLoader, reader: Reader, settings: Settings, made: Sequence[Made] = ()) -> None:
        self.loader, self.reader, self.settings, self.made = loader, reader, settings, made
        self.data: Element = loader.original.original
        self.notes: list[str] = []

    @abc.abstractmethod
    def ladders(self, chosen: Values) -> Iterator[list[Step]]:
        """Yield lists of ever larger steps, of which one at most is taken. `chosen` gains it before the next list."""

    @abc.abstractmethod
    def build(self, values: Values) -> Element:
        """Return a loader like the user's, with these settings."""

    @abc.abstractmethod
    def hazard(self, values: Values, original: Observation) -> str | None:
        """Return what these settings could break that a sample may not show, as the end of a sentence."""

    @property
    def product(self) -> object:
        """What the call that is edited has made."""
        return self.data

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        """Return a loader with these settings, which may be read. All that are `in_fixed_order` share one order."""
        return self.build(values)

    def keeps_workers(self, values: Values) -> bool:
        return False

    def race_in(self, holder: Element) -> str | None:
        """Return what threads would race on in the user's own `holder[index]`, as the end of a sentence."""
        if definition_of(getattr(holder, "__getitem__", None)) is None:
            return None
        handle = open_handle([holder], for_threads=True)
        if handle:
            return f"would have the threads share the position in the open file `{handle}`"
        name = self.reader.run(lambda: scratch_attribute(holder))
        return name and f"would have the threads overwrite each other's `{name}`"

    def others(self, call: Anchor) -> list[object]:
        """Return what else that call has made."""
        alike = [made.value for made in self.made if any(_is_at(caller, call) for caller in made.callers)]
        return [value for value in alike if value is not self.product and self.is_like_product(value)]

    def is_like_product(self, value: object) -> bool:
        return frontend_for(value) is type(self.loader)

    def callers_of(self, value: object) -> tuple[Caller, ...]:
        return next((made.callers for made in self.made if made.value is value), ())

    def words(self, caller: Caller | None, instruction: str, code: Mapping[str, object] | str) -> Edit:
        code = code if isinstance(code, str) else keywords(code)
        line = (caller.file, caller.line) if caller else self.loader.root.line
        if line is None:
            return Edit(instruction=instruction, code=code)
        return edit_line(*line, instruction, code)

    def observe(self, count: int | None, values: Values | None = None) -> Observation:
        with contextlib.ExitStack() as stack:

            def make_copy() -> Batches:
                return stack.enter_context(self._opened(self.to_read(values or {}, in_fixed_order=True)))

            return observe(self.reader, make_copy, self.loader.original.num_batches, count)

    def time(self, seconds: float, trainer: Trainer | None, values: Values | None = None) -> Timing:
        """Return the mean over all epochs, of which the first starts the workers."""
        values, epochs = values or {}, self.settings.epochs
        with self._opened(self.to_read(values, in_fixed_order=False)) as batches:
            length = finite_length(self.loader.root)
            first = later = self.reader.timed(trainer.steps(batches) if trainer else batches, seconds, length)
            if epochs > 1 and first.is_whole:
                later = self.reader.timed(trainer.steps(batches) if trainer else batches, seconds, length)
        later_ms = later.ms_per_batch(length)
        if not first.is_whole and self.keeps_workers(values):
            later_ms = first.ms_per_batch(None)
        return Timing((first.ms_per_batch(length) + (epochs - 1) * later_ms) / epochs)

    def open(self, data: Element) -> PythonLoader:
        return frontend_for(data)(as_batches(data, shuffle=False), self.loader.workspace)

    @contextlib.contextmanager
    def _opened(self, data: Element) -> Iterator[Batches]:
        loader = self.open(data)
        try:
            yield loader.copy()
        finally:
            loader.restore()


def call_of(caller: Caller | None) -> Call | None:
    if caller is None:
        return None
    return Call(caller.file, caller.line, caller.callee or "", caller.end)


def _is_at(caller: Caller, call: Anchor) -> bool:
    if isinstance(call, Call) and call.end:
        return (caller.file, caller.end) == (call.file, call.end)
    return call_of(caller) == call


def counts_above(present: int, counts: Sequence[int]) -> list[int]:
    """Return one for each core, and then these counts, which are for work that waits."""
    return [count for count in sorted({usable_cores(), *counts}) if count > max(1, present)]
