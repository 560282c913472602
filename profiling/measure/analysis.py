"""From samples to a verdict. Pure functions; times are seconds."""

import math
import statistics
from dataclasses import dataclass

from dsource.profiling.measure.samples import Block, Samples
from dsource.profiling.reports.profile import Verdict

INPUT_BOUND_FROM = 0.10
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
# Real steps cannot outrun the input. If they seem to by more than noise, a buffer was still feeding them.
_OUTRUNS = 1.15


@dataclass(frozen=True)
class Estimate:
    verdict: Verdict
    real: float
    dummy: float
    host: float | None
    stall: float
    interval: tuple[float, float]
    waiting: float
    contention: float


def lane_mean(blocks: list[Block], *, waits: bool = False) -> float | None:
    values = [value for block in blocks for value in (block.waits if waits else block.steps)]
    return statistics.fmean(values) if values else None


def input_time(samples: Samples) -> float:
    return _with_start(samples, lane_mean(samples.lanes["input"]), 0.0)


def cpu_per_batch(samples: Samples) -> float:
    blocks = samples.lanes["input"]
    return sum(block.cpu_seconds for block in blocks) / sum(block.count for block in blocks)


def cores_busy(blocks: list[Block]) -> float:
    return sum(block.cpu_seconds for block in blocks) / sum(block.seconds for block in blocks)


def estimate(samples: Samples) -> Estimate:
    lanes, alone = samples.lanes, input_time(samples)
    dummy = lane_mean(lanes["dummy"]) or 0.0
    host = lane_mean(lanes.get("host", []))
    real = _with_start(samples, lane_mean(lanes["real"]), dummy)
    waiting = _with_start(samples, lane_mean(lanes["real"], waits=True), 0.0)
    if alone > real * _OUTRUNS:
        real, waiting = alone, waiting + alone - real
    stall = 1 - dummy / real
    margin = _margin(samples, dummy, real)
    # At worst a step waits for a whole batch, or for all the CPU time that one takes.
    ceiling = 1 - dummy / (max(host or 0.0, dummy) + max(alone, cpu_per_batch(samples)))
    low, high = stall - margin, min(stall + margin, max(stall, ceiling))
    lost = max(0.0, real - max(host or 0.0, dummy))
    waiting = min(lost, max(0.0, waiting - (lane_mean(lanes["dummy"], waits=True) or 0.0)))
    return Estimate(
        verdict=_verdict(stall, low, high, _unseen_share(samples, real)),
        real=real,
        dummy=dummy,
        host=host,
        stall=max(0.0, stall),
        interval=(max(0.0, low), min(1.0, max(0.0, high))),
        waiting=waiting,
        contention=lost - waiting,
    )


def _verdict(stall: float, low: float, high: float, unseen: float) -> Verdict:
    if stall >= INPUT_BOUND_FROM:
        return "input-bound" if low > 0 else "inconclusive"
    return "compute-bound" if max(high, stall + unseen) < INPUT_BOUND_FROM else "inconclusive"


def _unseen_share(samples: Samples, real: float) -> float:
    if not samples.unseen_pause:
        return 0.0
    pause, batches = samples.unseen_pause
    return pause / (pause + batches * real)


def _with_start(samples: Samples, steady: float | None, step: float) -> float:
    """The mean over an epoch, if its first batch counts. `step` is what that batch takes besides the wait."""
    first = statistics.median(samples.epoch_starts) + step
    if steady is None:
        return first
    if not (samples.starts_count and samples.batches_per_epoch):
        return steady
    return steady + (first - steady) / samples.batches_per_epoch


def _margin(samples: Samples, dummy: float, real: float) -> float:
    """Half the 95% interval of dummy / real. Rounds are the independent units, as steps within one are not."""
    residuals = []
    for real_block, dummy_block in zip(samples.lanes["real"], samples.lanes["dummy"], strict=True):
        dummy_here = lane_mean([dummy_block]) or dummy
        residuals.append(dummy_here - dummy / real * _with_start(samples, lane_mean([real_block]), dummy_here))
    if len(residuals) < 2:
        return math.inf
    t = _T95[max(key for key in _T95 if key < len(residuals))]
    return t * statistics.stdev(residuals) / math.sqrt(len(residuals)) / real
