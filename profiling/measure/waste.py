"""An epoch's wall time, and the part of it that removing each waste would save. Times are seconds."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dsource.explain import source_line
from dsource.machine import usable_cores
from dsource.pipeline.sites import DEMO_FILE
from dsource.profiling.measure.analysis import Samples, estimate
from dsource.profiling.measure.compiling import Compiling
from dsource.profiling.probes.base import Remedy
from dsource.profiling.reports.profile import Choke, Waste, WasteKind
from dsource.usercode import Line, library_of

LISTED_FROM = 0.10
# Making an iterator alone can take this long, and no edit would remove that.
LEAST_PAUSE = 0.25
# An epoch of unknown length is taken to have this many steps, where a share depends on its length.
NOMINAL_STEPS = 1000
# Where the user's lines take less of a stage's time than this, none of them stands for the stage.
_HOT_LINES = 0.25


@dataclass(frozen=True)
class Saving:
    """A change that makes the step itself quicker."""

    kind: WasteKind
    fraction: float  # of the step
    remedy: Remedy


@dataclass(frozen=True)
class Training:
    """What a script's call of `fit` says of its length."""

    epochs: int = 1
    steps_per_epoch: int | None = None
    line: Line | None = None

    @classmethod
    def of_fit(cls, options: Mapping[str, int | None], call: tuple[str, int] | None) -> "Training":
        epochs = int(options.get("epochs") or 1) - int(options.get("initial_epoch") or 0)
        steps = max(0, int(options.get("steps_per_epoch") or 0))  # Keras takes -1 for no limit.
        return cls(max(1, epochs), steps or None, call and Line(*call))


@dataclass(frozen=True)
class Epoch:
    """One pass over the data. With `steps_per_epoch`, Keras goes on with one iterator, so the shares are the same."""

    samples: Samples
    batches: int | None
    pause: float = 0.0  # before its first batch
    is_early_work: bool = False  # the pause makes batches, which then come for free
    compiling: Compiling | None = None
    training: Training = Training()

    @property
    def total_steps(self) -> int:
        """The steps of the whole training."""
        return self.training.epochs * (self.training.steps_per_epoch or self.batches or NOMINAL_STEPS)

    def shares(self, savings: Iterable[Saving] = ()) -> dict[WasteKind, float]:
        """Return the part of the epoch's wall time that removing each kind of waste would save."""
        steady = dataclasses.replace(self.samples, starts_count=False)
        found, alone = estimate(steady), steady.input_time()
        batches = self.batches or NOMINAL_STEPS
        made_later: float = batches
        if self.is_early_work and not self.samples.reached_end:
            # The timed steps did not get to the end, where the buffer is read out and nothing is made.
            made_later = max(0.0, batches - self.pause / alone)
        stalled = made_later * max(0.0, found.real - found.dummy)
        running = self.pause + batches * found.dummy + stalled

        saved: dict[WasteKind, float] = {"input": 0.0, "epoch-start": self.pause, "recompile": 0.0}
        if found.verdict == "input-bound":
            saved["input"] = stalled
        if self.is_early_work:
            gain = max(0.0, min(self.pause, running - self._overlapped(batches, found.dummy, made_later * alone)))
            if found.verdict == "input-bound":  # Only the steps on the buffer's batches are left to overlap.
                gain = min(gain, self.pause / alone * found.dummy)
            saved["epoch-start"] = gain
            # Moving the work would leave most of the wait, so it is the making of batches that is slow.
            is_slower_than_step = self.pause + made_later * alone > 1.5 * batches * found.dummy
            if is_slower_than_step or gain < max(self.pause / 3, LISTED_FROM * running):
                saved["input"] += self.pause - gain
        if self.compiling:
            part = batches / self.total_steps
            saved["recompile"] = part * self.compiling.avoidable_seconds(self.total_steps)
            running += part * self.compiling.expected_shapes(self.total_steps) * self.compiling.seconds
        for saving in savings:
            # A quicker step gains nothing once it has to wait for the input.
            saved[saving.kind] = batches * max(0.0, min(saving.fraction * found.dummy, found.real - alone))
        return {kind: seconds / running for kind, seconds in saved.items()}

    def _overlapped(self, batches: int, step: float, later_work: float) -> float:
        """Return the epoch's time if the work of its pause were done beside the steps."""
        work, cores = self.pause + later_work, usable_cores()
        input_cpu = min(self.samples.cpu_per_batch() * batches, work * cores)
        step_cpu = self.samples.cores_busy("dummy") * step * batches
        return max(work, batches * step, (input_cpu + step_cpu) / cores)


def sure_saving(pairs: Sequence[tuple[float, float]]) -> float:
    """Return the part of a time that a change saves, from pairs of times without and with it. It is 0 if in doubt."""
    savings = sorted(1 - after / before for before, after in pairs)
    if savings[len(savings) // 4] < LISTED_FROM / 2:
        return 0.0
    return statistics.median(savings)


def input_remedy(choke: Choke | None) -> Remedy:
    """Return the hottest line of the user's Python in the choke point, or else the call that adds the stage."""
    if choke is None:
        return Remedy(None, "Make the batches with less work, or further ahead of the step.")
    fix = next(iter(choke.advice), "Make this stage do less work.")
    shares = {}
    for part in choke.parts:
        if part.kind == "line" and part.file and part.line and library_of(part.file) is None:
            shares[Line(part.file, part.line)] = part.share
    if sum(shares.values()) >= _HOT_LINES and choke.cause != "overhead":
        return Remedy(max(shares, key=shares.__getitem__), fix)
    if choke.file and choke.line:
        return Remedy(Line(choke.file, choke.line), fix)
    return Remedy(None, fix)


def waste_at(kind: WasteKind, share: float, remedy: Remedy, fallback: Line | None) -> Waste:
    """Return the record. `fallback` replaces a line that is unknown or a library's."""
    line = remedy.line
    if line is None or (library_of(line.file) and line.file != DEMO_FILE):
        line = fallback
    file, number = line or (None, None)
    return Waste(kind=kind, share=share, file=file, line=number, source=source_line(file, number), fix=remedy.fix)
