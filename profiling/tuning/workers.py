"""The one thing to tune in a Keras PyDataset: its worker threads."""

import contextlib
import copy
import inspect
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dsource.machine import usable_cores
from dsource.pipeline.python.batches import PyDatasetBatches
from dsource.profiling.reports.tuning import Change, Edit
from dsource.profiling.tuning.changes import NO_GAIN, THREAD_SAFETY, Results, edit_line, keywords, rejection_of
from dsource.profiling.tuning.reader import Reader, Sample, differing_components
from dsource.profiling.tuning.speeds import Trainer, contest, measure_speeds
from dsource.reading import OutOfTimeError
from dsource.usercode import definition_of

if TYPE_CHECKING:
    from keras.utils import PyDataset

CAVEAT = THREAD_SAFETY.format(code="__getitem__")
_WINDOW_SECONDS = 0.3
_WAITING_WORKERS = (8, 32)


@dataclass(frozen=True, eq=False)
class Workers:
    """A PyDataset with some number of workers."""

    original: "PyDataset"
    count: int
    reader: Reader

    @property
    def arguments(self) -> dict[str, int]:
        """Those that differ from the original's."""
        if self.count == self.original.workers:
            return {}
        if 2 * self.count > self.original.max_queue_size:
            return {"workers": self.count, "max_queue_size": 2 * self.count}
        return {"workers": self.count}

    def build(self) -> "PyDataset":
        data = copy.copy(self.original)
        for name, value in self.arguments.items():
            setattr(data, name, value)
        return data

    def ms_per_batch(self, seconds: float = _WINDOW_SECONDS, trainer: Trainer | None = None) -> float:
        batches = self._batches()
        length = batches.num_batches
        return self.reader.timed(trainer.steps(batches) if trainer else batches, seconds, length).ms_per_batch(length)

    def sample(self, count: int, seconds: float = math.inf) -> Sample:
        return self.reader.sample(self._batches(), count, seconds)

    def edit(self) -> Edit:
        kind = type(self.original)
        instruction = f"Have {kind.__name__} pass to PyDataset's constructor, super().__init__(...):"
        with contextlib.suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(kind)
            offset = next((index for index, line in enumerate(lines) if ".__init__(" in line), 0)
            return edit_line(inspect.getfile(kind), first + offset, instruction, keywords(self.arguments))
        # A class in a notebook's cell has no source of its own, but its methods have.
        line = definition_of(kind.__init__, kind.__getitem__)
        if line:
            return edit_line(*line, instruction, keywords(self.arguments))
        return Edit(instruction=instruction, code=keywords(self.arguments))

    def _batches(self) -> PyDatasetBatches:
        data = self.build()
        # The hooks would reshuffle arrays that the copy shares with the user's object.
        data.on_epoch_begin = data.on_epoch_end = lambda: None
        return PyDatasetBatches(data, shuffle=False)


def best_workers(original: "PyDataset", reader: Reader) -> tuple[Workers, str]:
    """Return the fastest that yields the same batches, and why it has no more workers."""
    best = start = Workers(original, original.workers, reader)
    for count in sorted({usable_cores(), *_WAITING_WORKERS}):
        if count > start.count:
            challenger = Workers(original, count, reader)
            try:
                fault = _fault(start, best, challenger)
            except OutOfTimeError:
                fault = "The search ran out of time."
            if fault:
                return best, fault
            best = challenger
    return best, "It already has many."


def _fault(start: Workers, holder: Workers, challenger: Workers) -> str | None:
    wins, gain = contest(holder.ms_per_batch, challenger.ms_per_batch)
    if not wins:
        return NO_GAIN.format(gain)
    expected = start.sample(2 * challenger.count, seconds=0.5)
    random = differing_components(expected, start.sample(len(expected)))
    if differing_components(expected, challenger.sample(len(expected))) - random:
        return "It changes the data, so __getitem__ is not thread-safe."
    return None


def tune_workers(original: "PyDataset", reader: Reader, trainer: Trainer | None) -> Results | None:
    """Return the results for a report, or None if there was no time to measure them."""
    best, reason = best_workers(original, reader)
    counts = sorted({original.workers, best.count})
    speeds = measure_speeds([Workers(original, count, reader).ms_per_batch for count in counts], reader, trainer)
    if not speeds:
        return None
    if not best.arguments:
        rejection = rejection_of("workers", "Load batches on more threads", reason, best.edit())
        return Results(before=speeds[0], after=speeds[0], rejected=(rejection,))
    gain, whole = speeds[1].gains_over(speeds[0])
    title = f"Load batches on {best.count} threads"
    change = Change(
        rewrite="workers", title=title, edits=(best.edit(),), gain=gain, end_to_end_gain=whole, caveat=CAVEAT
    )
    checked = "The same batches in the same order, checked on a sample."
    return Results(before=speeds[0], after=speeds[1], changes=(change,), verification=checked)
