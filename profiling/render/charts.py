"""Laying out a profile's page: its stages as a tree, and its step times as histograms on one axis."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dsource.profiling.reports.profile import ProfileRecord, StageReport

# Browsers stop nesting elements at some depth, and a long run of `concatenate` would pass it.
_MAX_DEPTH = 12
_BINS = 48
_SHORTEST_MS = 0.001
_RANGE_FOR_LOG = 12
_MAX_TICKS = 5


@dataclass
class Node:
    stage: StageReport
    heat: float  # its load over the greatest, from 0 to 1
    is_choke: bool
    inner: list["Chain"]  # the data sets that its function builds


@dataclass
class Chain:
    """Stages that each read the one before. The first reads the branches."""

    nodes: list[Node] = field(default_factory=list)
    branches: list["Chain"] = field(default_factory=list)
    is_cut: bool = False  # its branches are left out


def arrange(profile: ProfileRecord) -> list[Chain]:
    """Return a chain for each stage that no other reads."""
    ids = {stage.id for stage in profile.stages}
    last_stages = [stage for stage in profile.stages if stage.feeds not in ids]
    inputs_of: dict[int | None, list[StageReport]] = defaultdict(list)
    for stage in profile.stages:
        inputs_of[stage.feeds].append(stage)
    greatest = max((stage.load_ms or 0 for stage in profile.stages), default=0)
    if profile.verdict == "compute-bound":
        # Beside a slower model, even the costliest stage is no trouble.
        greatest = max(greatest, profile.step_ms.dummy or 0)

    def chain_to(last: StageReport, depth: int) -> Chain:
        chain, inputs = Chain(), [last]
        while len(inputs) == 1:
            stage = inputs[0]
            inputs, inner = [], []
            for source in inputs_of.pop(stage.id, []):
                if source.inner and not stage.inner:
                    inner.append(chain_to(source, depth + 1))
                else:
                    inputs.append(source)
            heat = max(0, stage.load_ms or 0) / greatest if greatest > 0 else 0
            is_choke = profile.choke is not None and profile.choke.stage_id == stage.id
            chain.nodes.append(Node(stage, heat, is_choke, inner))
        chain.nodes.reverse()
        if inputs and depth >= _MAX_DEPTH:
            chain.is_cut = True
        else:
            chain.branches = [chain_to(source, depth + 1) for source in inputs]
        return chain

    return [chain_to(last, 0) for last in last_stages]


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
    ordered = {}
    for name, steps in samples.items():
        if steps:
            ordered[name] = sorted(max(ms, _SHORTEST_MS) for ms in steps)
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
    ticks = []
    for power in range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1):
        ticks.append(10.0**power)
        if high / low < 300:
            ticks.append(3 * 10.0**power)
    return [ms for ms in ticks if low <= ms <= high]
