"""Adding up an epoch's steps, and what they show. Nothing here reads a clock or needs Keras."""

import math
from dataclasses import dataclass, field

from dsource.profiling.reports.record import Finding
from dsource.units import format_ms

# A short last batch costs one retrace in any run, so one is not worth a warning.
_RETRACES_WORTH_TELLING = 2
_SHAPES_TO_SHOW = 3
_SLOW_START_SECONDS = 0.2
# The first epoch also pays, once, for building the pipeline.
_SLOW_FIRST_START_SECONDS = 1.0
_SLOW_START_STEPS = 5
_SLOW_START_SHARE = 0.05
_HELD_UP_SHARE, _HELD_UP_STEPS = 0.25, 5


@dataclass(frozen=True, kw_only=True)
class EpochStall:
    """One epoch of training, without its validation."""

    epoch: int  # counted from 0, as in `History.epoch`
    steps: int
    stall_fraction: float  # NaN if every step was traced
    waiting_seconds: float
    start_seconds: float  # the part of the waiting that came before the first batch or after the last
    tracing_seconds: float
    retraces: int  # without the first trace of the run


@dataclass
class Ledger:
    """Sums over the steps of one epoch, in seconds. All of a step's time that is not waiting is computing."""

    steps: int = 0
    waiting: float = 0.0
    start: float = 0.0  # the waiting before the first batch and after the last
    plain_steps: int = 0  # those that were not traced
    plain_computing: float = 0.0
    traced_computing: float = 0.0
    held_up_steps: int = 0  # in which other threads kept the training thread from running
    retraced_shapes: list[str] = field(default_factory=list)

    def add_step(self, waiting: float, computing: float, *, traced: bool) -> None:
        if not self.steps:
            self.start += waiting
        self.steps += 1
        self.waiting += waiting
        if traced:
            self.traced_computing += computing
        else:
            self.plain_steps += 1
            self.plain_computing += computing

    def add_ending(self, waiting: float, computing: float) -> None:
        """Add the time after the last batch, in which the data set winds down or prepares its next epoch."""
        self.waiting += waiting
        self.start += waiting
        self.plain_computing += computing

    @property
    def usual_computing(self) -> float:
        return self.plain_computing / self.plain_steps if self.plain_steps else math.nan

    @property
    def seconds(self) -> float:
        """The epoch's length had the traced steps taken as long as the others."""
        return self.waiting + self.usual_computing * self.steps

    def close(self, epoch: int) -> EpochStall:
        tracing = self.traced_computing
        if self.plain_steps:
            tracing -= self.usual_computing * (self.steps - self.plain_steps)
        return EpochStall(
            epoch=epoch,
            steps=self.steps,
            stall_fraction=self.waiting / self.seconds if self.seconds else math.nan,
            waiting_seconds=self.waiting,
            start_seconds=self.start,
            tracing_seconds=max(0.0, tracing),
            retraces=len(self.retraced_shapes),
        )


def find_retracing(epochs: list[EpochStall], shapes: list[str]) -> Finding | None:
    if len(shapes) < _RETRACES_WORTH_TELLING:
        return None
    seconds = sum(epoch.tracing_seconds for epoch in epochs)
    examples = "; ".join(list(dict.fromkeys(shapes))[:_SHAPES_TO_SHOW])
    return Finding(
        code="retracing",
        message=f"The train step was traced or compiled again {len(shapes)} times because the shapes of batches "
        f"change, such as {examples}. With the first, that took {format_ms(seconds * 1000)}.",
        fix="Pad each batch to one length, or to the next of a few, and drop an epoch's last, shorter batch. "
        "`dsource profile` names the line and the lengths.",
    )


def find_slow_start(ledger: Ledger, epoch: int, *, is_first: bool) -> Finding | None:
    if ledger.steps < 2 or not ledger.plain_steps:
        return None
    usual_step = ledger.usual_computing + (ledger.waiting - ledger.start) / (ledger.steps - 1)
    floor = _SLOW_FIRST_START_SECONDS if is_first else _SLOW_START_SECONDS
    if ledger.start < max(floor, _SLOW_START_STEPS * usual_step, _SLOW_START_SHARE * ledger.seconds):
        return None
    return Finding(
        code="slow-epoch-start",
        message=f"Epoch {epoch + 1} waited {format_ms(ledger.start * 1000)} for the data to start and end, "
        f"{ledger.start / ledger.seconds:.0%} of its time; a step takes {format_ms(usual_step * 1000)}.",
        fix="Each epoch refills shuffle buffers and restarts workers. Shuffle before decoding, or with a smaller "
        "buffer, or keep one pipeline running with .repeat() and steps_per_epoch.",
    )


def find_contention(ledger: Ledger, epoch: int) -> Finding | None:
    if ledger.held_up_steps < max(_HELD_UP_STEPS, _HELD_UP_SHARE * ledger.steps):
        return None
    return Finding(
        code="contention",
        message=f"In {ledger.held_up_steps} of the {ledger.steps} steps of epoch {epoch + 1}, other threads held "
        "Python's lock or all the cores. That slows the step itself, so the input may cost more than stall_fraction.",
        fix="Run `dsource profile` on the script, which measures both.",
    )
