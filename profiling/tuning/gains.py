"""Measuring the gains to report afresh. The timings that chose a winner flatter it."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dsource.profiling.tuning.reader import OutOfTimeError, Reader
from dsource.profiling.tuning.trainer import Consume

# Milliseconds per batch, from a read of about so many seconds, with or without a training step.
Timed = Callable[[float, Consume | None], float]
_ROUNDS = 3
# Further rounds are added while they are cheap.
_MOST_ROUNDS = 7
_EXTRA_SECONDS = 12.0
_LONGEST_WINDOW = 0.8


@dataclass(frozen=True)
class Speed:
    input_ms: float
    end_to_end_ms: float | None


def measure_speeds(pipelines: Sequence[Timed], reader: Reader, consume: Consume | None) -> list[Speed] | None:
    """In interleaved rounds. None if there is no time for even one."""
    consumers = [None, consume] if consume else [None]
    # A timing may read on to the end of an epoch, and with a cache it has two phases.
    window = min(_LONGEST_WINDOW, reader.seconds_left / (3 * _ROUNDS * len(pipelines) * len(consumers)))
    rounds: list[list[list[float]]] = []
    enough_at = reader.seconds_left - min(_EXTRA_SECONDS, reader.seconds_left / 3) * (len(pipelines) > 1)
    with contextlib.suppress(OutOfTimeError):
        while len(rounds) < _ROUNDS or (len(rounds) < _MOST_ROUNDS and reader.seconds_left > enough_at):
            rounds.append([[timed(window, each) for each in consumers] for timed in pipelines])
    medians = [[statistics.median(times) for times in zip(*own, strict=True)] for own in zip(*rounds, strict=True)]
    return [Speed(times[0], times[1] if consume else None) for times in medians] or None


def gains(before: Speed, after: Speed) -> tuple[float, float | None]:
    """Of the input alone, and end to end."""
    whole = before.end_to_end_ms / after.end_to_end_ms if before.end_to_end_ms and after.end_to_end_ms else None
    return before.input_ms / after.input_ms, whole


def capped(input_ms: float, step_ms: float | None) -> Speed:
    """A speed that there was no time to measure end to end."""
    return Speed(input_ms, step_ms and max(input_ms, step_ms))
