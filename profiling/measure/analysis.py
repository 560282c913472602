"""Raw timings, and the verdict that follows from them alone. Times are seconds."""

import math
import statistics
from dataclasses import dataclass, field

from dsource.profiling.reports.profile import Verdict

INPUT_BOUND_FROM = 0.10
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
# Real steps cannot outrun the input. If they seem to by more than noise, a buffer was still feeding them.
_OUTRUNS = 1.15
# Nor can they be much quicker than dummy ones. Then the two did different work, or the machine's load changed.
_CONTRADICTS = 1.3
# A step this slow is timed as few times as will do.
SLOW_STEP = 1.0
# Two single slow steps differ by less than this part of one.
_SLOW_STEP_NOISE = 0.05
# A stall is known well enough once its interval is this narrow, or is twice its own width above INPUT_BOUND_FROM.
_SURE_WIDTH = 0.09


@dataclass
class Block:
    """A run of consecutive steps. The first step of an epoch is in neither list."""

    steps: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # the part of each step spent getting its batch
    seconds: float = 0.0  # of all its steps
    cpu_seconds: float = 0.0
    count: int = 0


@dataclass
class Samples:
    """`lanes` has a Block per round for each of `input`, `real`, `dummy` and `host` that was timed."""

    lanes: dict[str, list[Block]]
    epoch_starts: list[float]  # waits for an epoch's first batch
    batches_per_epoch: int | None = None
    starts_count: bool = False  # whether those waits belong to the steady state
    unseen_pause: tuple[float, int] | None = None  # (seconds, batches apart), if the real steps never reached one
    reached_end: bool = True  # whether the timed batches got to an epoch's end

    def input_time(self) -> float:
        return self.with_start(mean_step(self.lanes["input"]))

    def is_input_even(self) -> bool:
        """Return whether every batch took about as long as the others."""
        steps = [step for block in self.lanes["input"] for step in block.steps]
        return bool(steps) and max(steps) < 3 * statistics.median(steps)

    def cpu_per_batch(self) -> float:
        blocks = self.lanes["input"]
        return sum(block.cpu_seconds for block in blocks) / sum(block.count for block in blocks)

    def cores_busy(self, lane: str) -> float:
        blocks = self.lanes[lane]
        return sum(block.cpu_seconds for block in blocks) / sum(block.seconds for block in blocks)

    def with_start(self, steady: float | None, step: float = 0.0) -> float:
        """Return the mean over an epoch, if its first batch counts. That batch takes `step` besides the wait."""
        first = statistics.median(self.epoch_starts) + step
        if steady is None:
            return first
        if not (self.starts_count and self.batches_per_epoch):
            return steady
        return steady + (first - steady) / self.batches_per_epoch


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

    @property
    def is_contradictory(self) -> bool:
        return self.dummy > self.real * _CONTRADICTS

    def is_sure(self, rounds: int) -> bool:
        """Return whether further rounds would change nothing that matters."""
        if self.verdict == "inconclusive":
            return False
        if self.dummy > SLOW_STEP:
            return True
        low, high = self.interval
        return rounds >= 3 and high - low <= max(_SURE_WIDTH, (low - INPUT_BOUND_FROM) / 2)


def mean_step(blocks: list[Block], *, only_waits: bool = False) -> float | None:
    values: list[float] = []
    for block in blocks:
        values += block.waits if only_waits else block.steps
    if not values:
        return None
    return statistics.fmean(values)


def estimate(samples: Samples) -> Estimate:
    lanes, alone = samples.lanes, samples.input_time()
    dummy = mean_step(lanes["dummy"]) or 0.0
    host = mean_step(lanes.get("host", []))
    unfed = max(host or 0.0, dummy)  # the step and its copy, with no pipeline
    real = samples.with_start(mean_step(lanes["real"]), dummy)
    waiting = samples.with_start(mean_step(lanes["real"], only_waits=True))
    if alone > real * _OUTRUNS:
        real, waiting = alone, waiting + alone - real
    work = max(alone, samples.cpu_per_batch())
    if dummy > SLOW_STEP:  # With so few steps, their own noise would pass for competing with a pipeline that is idle.
        real = min(real, unfed + waiting + 2 * work)
    stall = 1 - dummy / real
    margin = _margin(samples, dummy, real)
    # At worst a step waits for a whole batch, or for all the CPU time that one takes.
    ceiling = 1 - dummy / (unfed + work)
    low, high = stall - margin, min(stall + margin, max(stall, ceiling))
    if dummy > SLOW_STEP:  # A wait that was seen, and that made the step longer, needs no second round to be believed.
        low = max(low, min(stall, waiting / real) - _SLOW_STEP_NOISE)
    unseen = 0.0
    if samples.unseen_pause:
        pause, batches = samples.unseen_pause
        unseen = pause / (pause + batches * real)
    verdict: Verdict = "inconclusive"
    if stall >= INPUT_BOUND_FROM and low > 0:
        verdict = "input-bound"
    elif max(high, stall + unseen) < INPUT_BOUND_FROM:
        verdict = "compute-bound"
    if dummy > real * _CONTRADICTS:
        verdict = "inconclusive"
    lost = max(0.0, real - unfed)
    waiting = min(lost, max(0.0, waiting - (mean_step(lanes["dummy"], only_waits=True) or 0.0)))
    interval = (max(0.0, low), min(1.0, max(0.0, high)))
    return Estimate(verdict, real, dummy, host, max(0.0, stall), interval, waiting, contention=lost - waiting)


def _margin(samples: Samples, dummy: float, real: float) -> float:
    """Return half the 95% interval of dummy / real. Rounds are the independent units, as steps within one are not."""
    residuals = []
    for real_block, dummy_block in zip(samples.lanes["real"], samples.lanes["dummy"], strict=True):
        dummy_here = mean_step([dummy_block]) or dummy
        residuals.append(dummy_here - dummy / real * samples.with_start(mean_step([real_block]), dummy_here))
    if len(residuals) < 2:
        return math.inf
    t = _T95[max(key for key in _T95 if key < len(residuals))]
    return t * statistics.stdev(residuals) / math.sqrt(len(residuals)) / real
