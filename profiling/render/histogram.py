"""Histograms of step times on one shared axis."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_BINS = 48
_SHORTEST_MS = 0.001
_RANGE_FOR_LOG = 12
_MAX_TICKS = 5


@dataclass(frozen=True)
class Series:
    name: str
    heights: list[float]  # of each bin, over the tallest
    count: int
    median: float
    p95: float
    longest: float


@dataclass(frozen=True)
class Histogram:
    series: list[Series]
    ticks: list[tuple[float, float]]  # the place from 0 to 1, and the milliseconds there
    is_log: bool


def histogram(samples: Mapping[str, Sequence[float]]) -> Histogram | None:
    ordered = {name: sorted(max(ms, _SHORTEST_MS) for ms in times) for name, times in samples.items() if times}
    if not ordered:
        return None
    low, high = min(times[0] for times in ordered.values()), max(times[-1] for times in ordered.values())
    is_log = high > _RANGE_FOR_LOG * min(statistics.median(times) for times in ordered.values())

    def place(ms: float) -> float:
        return math.log(ms / low) / math.log(high / low) if is_log else ms / high

    series = []
    for name, times in ordered.items():
        counts = [0] * _BINS
        for ms in times:
            counts[min(_BINS - 1, int(place(ms) * _BINS))] += 1
        heights = [count / max(counts) for count in counts]
        p95 = times[math.ceil(0.95 * len(times)) - 1]
        series.append(Series(name, heights, len(times), statistics.median(times), p95, times[-1]))
    ticks = _log_ticks(low, high) if is_log else _linear_ticks(high)
    return Histogram(series, [(place(ms), ms) for ms in ticks], is_log)


def _linear_ticks(high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(high / _MAX_TICKS))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if high / (power * factor) < _MAX_TICKS)
    return [gap * index for index in range(int(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    factors = (1, 3) if high / low < 300 else (1,)
    return [ms for power in powers for factor in factors if low <= (ms := factor * 10.0**power) <= high]
