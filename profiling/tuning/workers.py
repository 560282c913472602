"""The one thing to tune in a Keras PyDataset: its worker threads."""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from typing import Any

from dsource.machine import usable_cores
from dsource.pipeline.python.batches import PyDatasetBatches
from dsource.profiling.reports.tuning import Change, Edit
from dsource.profiling.tuning.contest import Outcome, contest
from dsource.profiling.tuning.edits import THREAD_SAFETY, edit_line, keywords
from dsource.profiling.tuning.gains import gains, measure_speeds
from dsource.profiling.tuning.reader import OUT_OF_TIME, OutOfTimeError, Reader
from dsource.profiling.tuning.results import Results, rejection_of
from dsource.profiling.tuning.samples import Sample, differing_components
from dsource.profiling.tuning.trainer import Consume

CAVEAT = THREAD_SAFETY.format(code="__getitem__")
_WINDOW_SECONDS = 0.3
_WAITING_WORKERS = (8, 32)


@dataclass(frozen=True, eq=False)
class Workers:
    """A PyDataset with some number of workers."""

    original: Any
    count: int
    reader: Reader

    @property
    def arguments(self) -> dict[str, int]:
        queue = {"max_queue_size": 2 * self.count} if 2 * self.count > self.original.max_queue_size else {}
        return {} if self.count == self.original.workers else {"workers": self.count} | queue

    def build(self) -> Any:
        data = copy.copy(self.original)
        for name, value in self.arguments.items():
            setattr(data, name, value)
        return data

    def _batches(self) -> PyDatasetBatches:
        data = self.build()
        # The hooks would reshuffle arrays that the copy shares with the user's object.
        data.on_epoch_begin = data.on_epoch_end = lambda: None
        return PyDatasetBatches(data, shuffle=False)

    def __call__(self, seconds: float = _WINDOW_SECONDS, consume: Consume | None = None) -> float:
        batches = self._batches()
        length = batches.num_batches
        return self.reader.timed(consume(batches) if consume else batches, seconds, length).ms_per_batch(length)

    def sample(self, count: int, seconds: float = float("inf")) -> Sample:
        return self.reader.sample(self._batches(), count, seconds)

    def edit(self) -> Edit:
        kind = type(self.original)
        instruction = f"Have {kind.__name__} pass to PyDataset's constructor, super().__init__(...):"
        with contextlib.suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(kind)
            offset = next((index for index, line in enumerate(lines) if ".__init__(" in line), 0)
            return edit_line(inspect.getfile(kind), first + offset, instruction, keywords(self.arguments))
        return Edit(instruction=instruction, code=keywords(self.arguments))


def best_workers(start: Workers) -> tuple[Workers, str | None]:
    """The fastest that yields the same batches, and why the first step up was dropped, if it was."""
    best, reason = start, "The search ran out of time."
    with contextlib.suppress(OutOfTimeError):
        for count in sorted({usable_cores(), *_WAITING_WORKERS}):
            if count > start.count:
                challenger = Workers(start.original, count, start.reader)
                if fault := _fault(start, challenger, contest(best, challenger)):
                    return best, fault if best is start else None
                best = challenger
        reason = "It already has many."
    return best, reason if best is start else None


def _fault(start: Workers, challenger: Workers, outcome: Outcome) -> str | None:
    if not outcome.wins:
        return f"No gain beyond noise ({outcome.gain:.2f}×)."
    expected = start.sample(2 * challenger.count, seconds=0.5)
    random = differing_components(expected, start.sample(len(expected)))
    changed = differing_components(expected, challenger.sample(len(expected))) - random
    return "It changes the data, so __getitem__ is not thread-safe." if changed else None


def workers_results(start: Workers, consume: Consume | None) -> Results:
    best, reason = best_workers(start)
    speeds = measure_speeds(list(dict.fromkeys([start, best])), start.reader, consume)
    if not speeds:
        return Results(notes=(OUT_OF_TIME,))
    if reason:
        rejected = rejection_of("workers", "Load batches on more threads", reason, best.edit())
        return Results(before=speeds[0], after=speeds[0], rejected=(rejected,))
    gain, whole = gains(*speeds)
    title = f"Load batches on {best.count} threads"
    change = Change(
        rewrite="workers", title=title, edits=(best.edit(),), gain=gain, end_to_end_gain=whole, caveat=CAVEAT
    )
    checked = "The same batches in the same order, checked on a sample."
    return Results(before=speeds[0], after=speeds[1], changes=(change,), verification=checked)
