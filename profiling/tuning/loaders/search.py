"""Climbing each ladder of a loader's settings for as long as that gains speed and keeps the data."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dsource.explain import summary
from dsource.pipeline.construction import Made
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.loader import Loader
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.pipeline.torch.loader import TorchLoader
from dsource.profiling.reports.tuning import Change, Edit, Rejection
from dsource.profiling.tuning.changes import NO_GAIN, Results, rejection_of, words_of
from dsource.profiling.tuning.loaders.grain import GrainKnobs
from dsource.profiling.tuning.loaders.knobs import Knobs, Step, Values
from dsource.profiling.tuning.loaders.py_dataset import PyDatasetKnobs
from dsource.profiling.tuning.loaders.torch import TorchKnobs
from dsource.profiling.tuning.observations import Observation, difference
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.reader import OUT_OF_TIME, Reader
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import Call, Operation
from dsource.profiling.tuning.speeds import Speed, Trainer, contest, measure_speeds
from dsource.reading import OutOfTimeError, StalledError

_KNOBS: dict[type[Loader], type[Knobs]] = {
    TorchLoader: TorchKnobs,
    GrainLoader: GrainKnobs,
    PyDatasetLoader: PyDatasetKnobs,
}
_WINDOW_SECONDS = 0.3
_MOST_OTHERS = 4


def knobs_for(loader: Loader, reader: Reader, settings: Settings, made: Sequence[Made] = ()) -> Knobs | None:
    """Return None for a loader that has no settings, such as a generator."""
    if not isinstance(loader, TorchLoader | GrainLoader | PyDatasetLoader):
        return None
    # The count was measured, which PyTorch's rule of thumb was not.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return _KNOBS[type(loader)](loader, reader, settings, made)


@dataclass(frozen=True)
class _Win:
    step: Step
    values: Values  # with those chosen before it
    obstacle: str | None = None


class LoaderSearch:
    def __init__(
        self,
        knobs: Knobs,
        trainer: Trainer | None,
        patcher: Patcher | None = None,
        announce: Callable[[str], object] = str,
    ) -> None:
        self.knobs, self._trainer, self._patcher, self._announce = knobs, trainer, patcher, announce
        self.chosen: dict[str, int] = {}
        self.wins: list[_Win] = []
        self._offers: list[_Win] = []
        self._rejected: list[Rejection] = []
        self._originals: dict[Knobs, Observation] = {}
        self._stop_at = math.inf

    def run(self, seconds: float = math.inf) -> None:
        """Search for about that long. A read is not cut short, since its workers would be left half started."""
        self._stop_at = time.monotonic() + seconds
        try:
            for ladder in self.knobs.ladders(self.chosen):
                self._climb(ladder)
        except OutOfTimeError:
            self.knobs.notes.append(OUT_OF_TIME)

    def results(self, seconds: float) -> Results | None:
        """Time the original, the wins and the offers afresh. Return None if not even the original could be timed."""
        all_values = [
            {},
            *(win.values for win in self.wins),
            *(self.chosen | dict(win.step.values) for win in self._offers),
        ]
        pipelines = [functools.partial(self.knobs.time, values=values) for values in all_values]
        speeds = measure_speeds(pipelines, seconds, self._trainer)
        if not speeds:
            return None
        best, *others = speeds[len(self.wins) :]
        reorders = any(win.step.reorders for win in self.wins)
        checked = f"The same {'examples in another' if reorders else 'batches in the same'} order, checked on a sample."
        return Results(
            before=speeds[0],
            after=best,
            changes=tuple(self._change(win, *speeds[index : index + 2]) for index, win in enumerate(self.wins)),
            offers=tuple(self._change(win, best, speed) for win, speed in zip(self._offers, others, strict=True)),
            rejected=tuple(self._rejected),
            verification=checked if self.wins else None,
            notes=tuple(self.knobs.notes),
            operations=tuple(win.step.operations for win in self.wins),
            reorders=reorders,
        )

    def _operations(self) -> tuple[Operation, ...]:
        return tuple(operation for win in self.wins for operation in win.step.operations)

    def _climb(self, ladder: list[Step]) -> None:
        """Take the last step that beats the one before it. It counts at once, in case the time runs out."""
        base, earlier = dict(self.chosen), self._operations()
        wins, offers, holder = self.wins, self._offers, base
        for step in ladder:
            values = base | dict(step.values)
            fault = self._fault(holder, step, values)
            if fault:
                if holder is base:
                    self._rejected.append(rejection_of(step.rewrite, step.title, fault, _first_words(step)))
                return
            holder = values
            harm = functools.partial(self._harm_to_others, step, values)
            win = _Win(step, values, self._patcher.obstacle(earlier, step.operations, harm) if self._patcher else None)
            if win.obstacle or (step.reorders and not self.knobs.settings.reorder):
                self._offers = [*offers, win]
            else:
                self.wins = [*wins, win]
                self.chosen.update(values)

    def _fault(self, holder: Values, step: Step, values: Values) -> str | None:
        self._announce(step.title)
        knobs, trainer = self.knobs, self._trainer if step.needs_step else None
        self._original(knobs)  # Its own errors are no fault of the step's.
        try:
            harm = knobs.hazard(values, self._original(knobs))
            if harm:
                return f"It {harm}."
            wins, gain = contest(lambda: self._time(holder, trainer), lambda: self._time(values, trainer))
            if not wins:
                return NO_GAIN.format(gain)
            harm = self._difference(knobs, step, values)
            return harm and f"It {harm}."
        except OutOfTimeError:
            raise
        except StalledError:
            return "No batch arrived with it."
        except Exception as error:
            return f"It failed: {summary(error)}"

    def _time(self, values: Values, trainer: Trainer | None) -> float:
        if time.monotonic() > self._stop_at:
            raise OutOfTimeError
        return self.knobs.time(_WINDOW_SECONDS, trainer, values).ms

    def _original(self, knobs: Knobs) -> Observation:
        if knobs not in self._originals:
            self._originals[knobs] = knobs.observe(None)
        return self._originals[knobs]

    def _difference(self, knobs: Knobs, step: Step, values: Values) -> str | None:
        original = self._original(knobs)
        return difference(original, knobs.observe(original.count, values), reorder=step.reorders)

    def _harm_to_others(self, step: Step, all_values: Values, also_set: Mapping[Call, str]) -> str | None:
        others = [(other, all_values) for other in self.knobs.others(step.operations[0].call)]
        for call, name in also_set.items():
            others += [(other, {name: all_values[name]}) for other in self.knobs.others(call)]
        if len(others) > _MOST_OTHERS:
            return f"The edit reaches {len(others)} other loaders, and dsource checks up to {_MOST_OTHERS}."
        for other, values in others:
            knobs = type(self.knobs)(self.knobs.open(other), self.knobs.reader, self.knobs.settings)
            try:
                harm = knobs.hazard(values, self._original(knobs)) or self._difference(knobs, step, values)
            except OutOfTimeError:
                raise
            except Exception as error:
                harm = f"fails ({summary(error)})"
            finally:
                knobs.loader.restore()
            if harm:
                return f"The edit reaches another loader too, and there it {harm}."
        return None

    def _change(self, win: _Win, before: Speed, after: Speed) -> Change:
        step, (gain, whole) = win.step, after.gains_over(before)
        needs_switch = step.reorders and not self.knobs.settings.reorder and not win.obstacle
        return Change(
            rewrite=step.rewrite,
            title=step.title,
            edits=words_of(step.operations),
            gain=gain,
            end_to_end_gain=whole,
            caveat=step.caveat,
            switch="--reorder" if needs_switch else None,
            obstacle=win.obstacle,
        )


def _first_words(step: Step) -> Edit:
    return words_of(step.operations)[0]
