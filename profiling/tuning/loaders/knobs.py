"""What can be set on one library's loader, and reading a copy of it with other settings."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from dsource.inputs.opening import frontend_for
from dsource.machine import usable_cores
from dsource.nest import Data, Element
from dsource.pipeline.construction import Caller, Made
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.batches import Batches, as_batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.changes import edit_line, keywords
from dsource.profiling.tuning.observations import Observation, observe
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.safety.draws import Contention, contention
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.inspection import Code, Inspection
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.search import Fix, Place
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import Anchor, Call
from dsource.profiling.tuning.speeds import Timing, Trainer

Values = Mapping[str, int]  # the settings that differ from the user's
IN_PROCESSES = (
    "{code} now runs in other processes. Where they are spawned, as on macOS and Windows, the script must start its "
    'training under `if __name__ == "__main__":`.'
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Fix[Values]):
    """One change of settings."""

    could_race: bool = False  # it runs the user's code in more places at once


Ladder = tuple[Place, Iterator[Step]]


class Knobs(abc.ABC):
    """`made` has the calls that built the loader, if they were recorded."""

    def __init__(
        self,
        loader: PythonLoader,
        reader: Reader,
        settings: Settings,
        surroundings: Surroundings,
        made: Sequence[Made] = (),
    ) -> None:
        self.loader, self.reader, self.settings = loader, reader, settings
        self.surroundings, self.made = surroundings, made
        self.data: Data = loader.original.original
        self.notes: dict[str, str] = {}
        surroundings.watch.rewind()
        self.inspection = Inspection(self.code(), surroundings)

    @staticmethod
    @abc.abstractmethod
    def roots_of(data: Data) -> tuple[object, ...]:
        """Return the objects whose code makes the examples of such a loader."""

    @abc.abstractmethod
    def code(self) -> Code:
        """Return that code, with a way to call it."""

    @abc.abstractmethod
    def ladders(self, chosen: Values) -> Iterator[Ladder]:
        """Yield series of ever larger steps from the chosen settings. Of each, one step at most is taken."""

    @abc.abstractmethod
    def build(self, values: Values) -> Element:
        """Return a loader like the user's, with these settings."""

    @abc.abstractmethod
    def hazard(self, values: Values) -> Hazard | None:
        """Return what these settings could change that a sample may not show."""

    @abc.abstractmethod
    def calls_through(self, running: Contention) -> contextlib.AbstractContextManager[object]:
        """Have each call that makes an example or a batch go through `running`."""

    @abc.abstractmethod
    def present(self) -> set[tuple[str, object]]:
        """Return the settings that the loader has, by the names that an edit gives them."""

    @property
    def product(self) -> object:
        """What the call that is edited has made."""
        return self.data

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        """Return a loader with these settings, which may be read. All that are `in_fixed_order` share one order."""
        return self.build(values)

    def settle_order(self, given: list[object] | None) -> list[object]:
        """Return the indices that make the fixed order, after taking over any that are given."""
        return []

    def as_in_training(self, batches: Batches) -> Batches:
        """Return the batches with any work that the settings affect after the loader has handed them over."""
        return batches

    def keeps_workers(self, values: Values) -> bool:
        return False

    def note(self, text: str) -> None:
        self.notes[text] = text

    def like(self, other: Element) -> Self:
        return type(self)(self.open(other), self.reader, self.settings, self.surroundings, self.made)

    def others(self, call: Anchor) -> list[object]:
        """Return what else that call has made."""
        alike = [made.value for made in self.made if any(_is_at(caller, call) for caller in made.callers)]
        return [value for value in alike if value is not self.product and self.is_like_product(value)]

    def others_with(self, name: str) -> list[object]:
        """Return the other loaders that have the same value for a setting, and so may take it from the same place."""
        alike = [
            made.value for made in self.made if made.value is not self.product and self.is_like_product(made.value)
        ]
        return [value for value in alike if getattr(value, name, None) == getattr(self.data, name, None)]

    def unseen_others(self, call: Anchor) -> str | None:
        """Return why an edit at that call may reach a loader that is not on record."""
        return None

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

    @functools.cached_property
    def original(self) -> Observation:
        return self.observe(None)

    def observe(self, count: int | None, values: Values | None = None, *, may_be_random: bool = True) -> Observation:
        @contextlib.contextmanager
        def open_copy(fixes_draws: bool) -> Iterator[Batches]:
            data = self.to_read(values or {}, in_fixed_order=True)  # Its order must not come from the draws below.
            with (
                contention(self.inspection.reach.own_generators(), fixes_draws=fixes_draws) as running,
                self.calls_through(running),
                self.opened(data) as batches,
            ):
                yield batches

        return observe(self.reader, open_copy, self.loader.original.num_batches, count, may_be_random=may_be_random)

    def time(self, seconds: float, trainer: Trainer | None, values: Values | None = None) -> Timing:
        """Return the mean over all epochs, of which the first starts the workers."""
        values, epochs = values or {}, self.settings.epochs
        with self.opened(self.to_read(values, in_fixed_order=False)) as batches:
            batches, length = self.as_in_training(batches), finite_length(self.loader.root)
            epoch = self.reader.run(lambda: trainer.epochs(batches)) if trainer else lambda: batches
            first = later = self.reader.timed(epoch(), seconds, length)
            if epochs > 1 and first.is_whole:
                later = self.reader.timed(epoch(), seconds, length)
        later_ms = later.ms_per_batch(length)
        if not first.is_whole and self.keeps_workers(values):
            later_ms = first.ms_per_batch(None)
        return Timing((first.ms_per_batch(length) + (epochs - 1) * later_ms) / epochs)

    def open(self, data: Data) -> PythonLoader:
        return frontend_for(data)(as_batches(data, shuffle=False), self.loader.workspace)

    @contextlib.contextmanager
    def opened(self, data: Data) -> Iterator[Batches]:
        """Give a copy to read. The user's objects are put back after it, so no worker inherits what it has opened."""
        loader = self.open(data)
        try:
            yield loader.copy()
        finally:
            loader.restore()
            self.inspection.reach.restore()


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
