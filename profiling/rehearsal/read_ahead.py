"""Timing a loop that is really training, and so must get exactly its own batches in their own order.

A round reads some batches ahead, which times the input alone. It then takes real steps, each of which also reads one
batch. Last it serves the batches that it holds, which times the step with no wait.
"""

import collections
import copy
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np

from dsource import nest
from dsource.nest import Batch, Element
from dsource.profiling.measure.analysis import Block
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.rehearsal.batches import size_of, with_new_containers
from dsource.profiling.rehearsal.queued_work import QueuedWork

MOST_HELD_BYTES = 256 * 2**20
_WARM_UP_STEPS = 3
# Enough to empty the buffers of most loaders, which would otherwise flatter the real steps.
_DRAINING_BATCHES = 24
_REST_POLL, _REST_LIMIT = 0.02, 0.3
# A step that takes this much longer than ten usual ones has compiled, validated or saved.
_INTERLUDE_SECONDS = 0.25


class HeldBatches:
    """One pass over the user's loader, with the batches that have been read and not yet served."""

    def __init__(self, iterator: Iterator[Element]) -> None:
        self.held: collections.deque[Element] = collections.deque()
        self.count = 0
        self.has_ended = False
        self.error: BaseException | None = None  # raised once the batches before it are served
        self.must_copy = False
        self._iterator = iterator

    def read(self) -> bool:
        """Read one more batch, and return whether there was one."""
        if self.has_ended:
            return False
        try:
            batch = next(self._iterator)
        except Exception as error:
            self.has_ended = True
            if not isinstance(error, StopIteration):
                self.error = error
            return False
        self.held.append(copy.deepcopy(batch) if self.must_copy else batch)
        self.count += 1
        return True

    def remaining(self) -> Iterator[Element]:
        while self.held or self.read():
            yield self.held.popleft()
        if self.error:
            raise self.error


class LoopRounds:
    """Its generators yield batches to the loop. The time until they are resumed is a step's."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.lanes: dict[str, list[Block]] = {"input": [], "real": [], "dummy": []}
        self.example: Element = None
        self.reuses_memory = False  # the loader writes each batch over the last
        self._seconds, self._clock = seconds, clock
        self._queued = QueuedWork()
        self._warm_up_left = _WARM_UP_STEPS
        self._latest: Element = None
        self._usual_step = math.inf

    @property
    def most_held(self) -> int:
        return max(2, MOST_HELD_BYTES // max(size_of(self.example), 1))

    def warm_up(self, batches: HeldBatches) -> Iterator[Element]:
        """Serve the pass's first batch, and as many more as the step still needs to reach its speed."""
        while batches.held or (self._warm_up_left and batches.read()):
            batch, start = batches.held.popleft(), self._clock()
            if self._warm_up_left:
                self.reuses_memory |= _shares_memory(batch, self._latest)
                self._latest, self.example = batch, with_new_containers(batch)
            yield batch
            if self._warm_up_left:
                self._queued.wait()
                self._usual_step = min(self._usual_step, self._clock() - start)
                self._warm_up_left -= 1
        batches.must_copy = self.reuses_memory

    def run(self, batches: HeldBatches, batches_left: float) -> Iterator[Element]:
        """Serve one round, which is recorded if the pass lasts for it."""
        wanted = max(_DRAINING_BATCHES, 0.3 * self._seconds / max(self._usual_step, 1e-6))
        self._queued.wait()
        alone = self._read_ahead(batches, min(wanted, self.most_held, batches_left // 2))
        if not batches.held:
            return
        real = yield from self._steps(batches, is_reading=True)
        if real.steps:
            _let_loader_rest()
        dummy = yield from self._steps(batches, is_reading=False)
        if real.steps:
            self._usual_step = statistics.fmean(dummy.steps)
            for name, block in {"input": alone, "real": real, "dummy": dummy}.items():
                self.lanes[name].append(block)

    def _read_ahead(self, batches: HeldBatches, most: float) -> Block:
        block, cpu = Block(), CpuMeter()
        start = before = self._clock()
        while block.count < max(most, 1) and (block.count < 2 or before - start < 0.3 * self._seconds):
            if not batches.read():
                break
            now = self._clock()
            block.steps.append(now - before)
            block.count, before = block.count + 1, now
        block.seconds, block.cpu_seconds = before - start, cpu.seconds()
        del block.steps[: block.count // 2]  # These may have come from a buffer.
        return block

    def _steps(self, batches: HeldBatches, *, is_reading: bool) -> Generator[Element, None, Block]:
        block, cpu, least = Block(), CpuMeter(), len(batches.held)
        start = before = self._clock()
        while batches.held:
            if is_reading:
                is_over = block.count >= least and before - start >= 0.4 * self._seconds
                if is_over or not batches.read():
                    break
            fetched = self._clock()
            yield batches.held.popleft()
            self._queued.keep_short()
            step = self._clock() - fetched
            if step > 10 * self._usual_step + _INTERLUDE_SECONDS:
                step = self._usual_step
            block.waits.append(fetched - before)
            block.steps.append(fetched - before + step)
            block.count, before = block.count + 1, self._clock()
        finished = self._clock()
        self._queued.wait()
        if block.steps:
            # A step that is still queued would run during the wait for the next batch.
            block.steps[-1] += max(0.0, self._clock() - finished - block.waits[-1])
        block.seconds, block.cpu_seconds = self._clock() - start, cpu.seconds()
        return block


def _let_loader_rest() -> None:
    """Wait for the loader's buffers to fill, so that it does not compete with the steps that follow."""
    meter, deadline = CpuMeter(), time.perf_counter() + _REST_LIMIT
    while time.perf_counter() < deadline:
        before = meter.seconds()
        time.sleep(_REST_POLL)
        if meter.seconds() - before < _REST_POLL / 4:
            return


def _shares_memory(batch: Batch, earlier: Element) -> bool:
    if batch is earlier:
        return True
    for new, old in zip(nest.flatten(batch), nest.flatten(earlier), strict=False):
        if isinstance(new, np.ndarray) and isinstance(old, np.ndarray) and np.may_share_memory(new, old):
            return True
        if hasattr(new, "data_ptr") and hasattr(old, "data_ptr") and new.data_ptr() == old.data_ptr():
            return True
    return False
