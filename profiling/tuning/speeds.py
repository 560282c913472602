"""Comparing the speeds of pipelines: a short contest to choose a winner, and fresh rounds for the gain to report.

`verdict` is the one rule for a win: of a fix in the search, of the same when timed afresh, and of the patch.
"""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dsource.nest import Element
from dsource.profiling.consumers.base import Consumer
from dsource.reading import OutOfTimeError

# A smaller gain is not worth an edit.
LEAST_GAIN = 1.05
# Student's t for a one-sided 95% bound, by the number of rounds.
_T = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13, 6: 2.02}
_FRESH_ROUNDS = 3
# Further fresh rounds are added while there is time.
_MOST_FRESH_ROUNDS = max(_T)
# Where the rounds settle nothing, nearly all of them must gain this much.
_UNSETTLED_GAIN = 1.15
_LONGEST_WINDOW = 0.8


@dataclass(frozen=True)
class Trainer:
    """Reads batches as training would, with a step after each."""

    consumer: Consumer
    step_ms: float
    rest_ms: float = 0.0  # for each step, on what no fix of the input speeds up, such as validation
    prepare: Callable[[Element], Element] = lambda batch: batch  # counts as a part of the step

    def epochs(self, batches: Iterable[Element]) -> Callable[[], Iterator[None]]:
        """Return what takes an epoch's steps. Setting up may read a batch, and `fit` does it once, so never time it."""
        fed = self.consumer.feed(batches)

        def steps() -> Iterator[None]:
            for batch in fed:
                self.consumer.step(self.prepare(batch))
                yield

        return steps


@dataclass(frozen=True)
class Timing:
    ms: float  # per batch, over all epochs
    cores_busy: float = 0.0  # in the phase that leaves most of them idle, among those that matter
    filling_ms: float | None = None  # in the pass that fills its caches, if it has any
    passes: float = 1

    def filled_no_faster_than(self, uncached: "Timing") -> "Timing":
        """Return this timing, given that filling a cache takes all the work of a pass without it.

        Timed apart, the two differ by noise, and a cache could seem to gain more than the number of its passes.
        """
        if self.filling_ms is None:
            return self
        filling_ms = max(self.filling_ms, uncached.filling_ms or uncached.ms)
        return Timing(self.ms + (filling_ms - self.filling_ms) / self.passes, self.cores_busy, filling_ms, self.passes)


# Times a pipeline by a read of about so many seconds, with or without training steps.
Timed = Callable[[float, Trainer | None], Timing]


def contest(holder: Callable[[], float], challenger: Callable[[], float]) -> tuple[bool, float]:
    """Return whether the challenger wins, and its gain. They are timed in turns, so that drift hits both."""
    old: list[float] = []
    new: list[float] = []
    wins = None
    while wins is None:
        if len(old) % 2:
            old.append(holder())
            new.append(challenger())
        else:
            new.append(challenger())
            old.append(holder())
        wins = verdict([before / after for before, after in zip(old, new, strict=True)])
    return wins, statistics.median(old) / statistics.median(new)


def verdict(gains: Sequence[float], *, is_last_round: bool = False) -> bool | None:
    """Return whether paired gains show a win beyond noise, or None if another round is needed."""
    if len(gains) == 1:
        if is_last_round:
            return gains[0] > _UNSETTLED_GAIN
        return False if gains[0] < 0.6 else None
    logs = [math.log(gain) for gain in gains]
    mean = statistics.fmean(logs)
    margin = _T[len(gains)] * statistics.stdev(logs) / math.sqrt(len(gains))
    # Two rounds can agree by luck, so they settle only gains that noise does not reach.
    is_clear = min(gains) > 1.5 or (len(gains) > 2 and (mean > margin or min(gains) > 1.25))
    if is_clear and mean > math.log(LEAST_GAIN):
        return True
    if is_last_round or len(gains) == max(_T):
        # One round that a neighbour disturbed must not hide a gain that all the others show.
        return sorted(gains)[len(gains) > 2] > _UNSETTLED_GAIN
    if max(gains) < 1.25 and mean < math.log(LEAST_GAIN):
        return False
    return None


@dataclass(frozen=True)
class Speed:
    input_ms: float
    end_to_end_ms: float | None = None
    rounds: tuple["Speed", ...] = ()  # of which these are the medians

    @classmethod
    def estimated(cls, input_ms: float, trainer: Trainer | None) -> "Speed":
        """Return a speed that was not measured end to end: that of the input or of the step, whichever is slower."""
        if trainer is None:
            return cls(input_ms)
        return cls(input_ms, max(input_ms, trainer.step_ms) + trainer.rest_ms)

    def gains_over(self, before: "Speed") -> tuple[float, float | None]:
        """Return the gain of the input alone, and the gain end to end."""
        if before.end_to_end_ms and self.end_to_end_ms:
            return before.input_ms / self.input_ms, before.end_to_end_ms / self.end_to_end_ms
        return before.input_ms / self.input_ms, None

    def beats(self, before: "Speed", *, only_end_to_end: bool = False) -> bool:
        """Return whether it wins end to end, or else on the input alone without losing end to end."""
        pairs = zip(self.rounds or [self], before.rounds or [before], strict=True)
        alone, whole = zip(*(new.gains_over(old) for new, old in pairs), strict=True)
        if None not in whole:
            if verdict(whole, is_last_round=True):
                return True
            if only_end_to_end or verdict([1 / gain for gain in whole], is_last_round=True):
                return False
        return bool(verdict(alone, is_last_round=True))


def measure_speeds(
    pipelines: Sequence[Timed], seconds: float, trainer: Trainer | None, fills: Mapping[int, int] | None = None
) -> list[Speed]:
    """Time the pipelines afresh and in turns, since the timings that chose a winner flatter it.

    `fills` has the index of each pipeline that only adds a cache to an earlier one, with that one's index. The result
    is empty if the reader's time ends within the first round.
    """
    trainers = [None, trainer] if trainer else [None]
    # A timing may read on to the end of an epoch, and with a cache it has two phases.
    window = min(_LONGEST_WINDOW, seconds / (2 * _FRESH_ROUNDS * len(pipelines) * len(trainers)))
    most = _MOST_FRESH_ROUNDS if len(pipelines) > 1 else _FRESH_ROUNDS

    def time_all(each: Trainer | None) -> list[float]:
        timings = [timed(window, each) for timed in pipelines]
        for index, uncached in sorted((fills or {}).items()):
            timings[index] = timings[index].filled_no_faster_than(timings[uncached])
        return [timing.ms + (each.rest_ms if each else 0.0) for timing in timings]

    rounds: list[list[list[float]]] = []
    start = time.monotonic()
    with contextlib.suppress(OutOfTimeError):
        while not rounds or (len(rounds) < most and (time.monotonic() - start) * (1 + 0.5 / len(rounds)) < seconds):
            rounds.append([time_all(each) for each in trainers])
    if not rounds:
        return []
    speeds = []
    for times in np.transpose(rounds, (2, 0, 1)).tolist():  # By pipeline, then round, then trainer.
        medians = np.median(times, axis=0).tolist()
        speeds.append(dataclasses.replace(Speed(*medians), rounds=tuple(Speed(*each) for each in times)))
    return speeds
