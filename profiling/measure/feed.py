"""Reading batches epoch after epoch, and a first look at how they start and what they are like."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dsource import elements, nest
from dsource.nest import Batch, Element
from dsource.profiling.measure.analysis import Block
from dsource.profiling.measure.compiling import Shapes, shapes_of
from dsource.profiling.probes.base import dense_bytes
from dsource.profiling.probes.cpu import CpuMeter
from dsource.reading import pulse

_END = object()
_KEPT_BATCHES = 16
_KEPT_SHAPES = 20_000
_KEPT_BYTES = 128 * 2**20
_QUICK_START = 0.25


class RanOutError(Exception):
    """A generator that cannot start again has ended."""


class Feed:
    def __init__(self, batches: Iterable[Element], clock: Callable[[], float] = time.perf_counter) -> None:
        self.batches, self.clock = batches, clock
        self.fetch: Callable[[Iterator[Element]], Element] = next
        self.position = 0  # batches read in this epoch
        self.epoch_starts: list[float] = []  # waits for an epoch's first batch
        self.restarts: list[float] = []  # the same, with the making of the iterator
        self.endings: list[float] = []  # how long it took to learn that a whole epoch was over
        self.shapes: list[Shapes] | None = None  # of the batches read since it was set to a list
        self.batches_per_epoch: int | None = None  # once a whole epoch has been read
        # Deleting a tf.data iterator often sleeps until its autotuner next wakes, which can be seconds away.
        self.closes_in_background = False
        self._closing: list[threading.Thread] = []
        self._iterator: Iterator[Element] | None = None

    def next(self, *, within_epoch: bool = False) -> Element:
        """Return the next batch. After an epoch's last, that is the next one's first, or else `_END`."""
        if self._iterator is not None:
            asked_at = self.clock()
            try:
                return self._fetched(self._iterator)
            except StopIteration:
                self.batches_per_epoch = self.position
            self.endings.append(self.clock() - asked_at)
            self.close()
        if within_epoch:
            return _END
        asked_at = self.clock()
        self._iterator, self.position = iter(self.batches), 0
        start = self.clock()
        try:
            batch = self._fetched(self._iterator)
        except StopIteration:
            raise RanOutError if self.epoch_starts else elements.empty_error() from None
        self.epoch_starts.append(self.clock() - start)
        self.restarts.append(self.clock() - asked_at)
        return batch

    def finish_epoch(self, seconds: float, max_batches: float = math.inf) -> None:
        """Read to the epoch's end, unless that takes more than `seconds` or is past its first `max_batches`."""
        deadline = self.clock() + seconds
        if self._iterator is None:
            self.next()
        while self.clock() < deadline and self.position < max_batches and self.next(within_epoch=True) is not _END:
            pass

    def close(self) -> None:
        """Stop the pipeline's threads. The next batch starts an epoch."""
        last_reference, self._iterator = [self._iterator], None
        if self.closes_in_background and last_reference[0] is not None and self._starts_quickly():
            self._closing = [thread for thread in self._closing if thread.is_alive()]
            self._closing.append(threading.Thread(target=last_reference.clear, daemon=True))
            self._closing[-1].start()

    def wait_until_closed(self) -> None:
        while self._closing:
            self._closing.pop().join()

    def _starts_quickly(self) -> bool:
        """A slow start may have filled a large buffer, which must not be in memory twice."""
        return max(self.epoch_starts, default=math.inf) < _QUICK_START

    def _fetched(self, iterator: Iterator[Element]) -> Element:
        batch = self.fetch(iterator)
        self.position += 1
        if self.shapes is not None and len(self.shapes) < _KEPT_SHAPES:
            self.shapes.append(shapes_of(batch))
        pulse()
        return batch


@dataclass(frozen=True)
class Survey:
    first_batch_seconds: float
    block: Block  # the input alone, over this read
    batches: list[Element]  # a few, for making dummies
    examples_per_epoch: int | None  # if the epoch's end was reached


def survey(feed: Feed, seconds: float, *, max_batches: float = math.inf, length: int | None = None) -> Survey:
    """Read for `seconds` after the first batch, or to the epoch's end.

    It stops once it has its batches to keep, if an epoch of `length` batches is clearly out of reach.
    """
    cpu, start = CpuMeter(), feed.clock()
    kept = [feed.next()]
    first_at = last_at = feed.clock()
    keep, examples = how_many_to_keep(kept[0]), _length(kept[0])
    block = Block(count=1)
    # A slow start may have filled a buffer that holds the whole epoch, and reading that out is quick.
    deadline = first_at + max(seconds, min(first_at - start, 2 * seconds))
    while block.count < max_batches and (last_at < deadline or block.count < 2):
        batch = feed.next(within_epoch=True)
        if batch is _END:
            break
        now = feed.clock()
        block.steps.append(now - last_at)
        last_at, examples = now, examples + _length(batch)
        block.count += 1
        if len(kept) < keep:
            kept.append(batch)
        elif length and now - first_at > seconds / 3 and (now - first_at) / block.count * length > 2 * seconds:
            break
    block.seconds, block.cpu_seconds = last_at - start, cpu.seconds()
    return Survey(first_at - start, block, kept, examples if block.count == feed.batches_per_epoch else None)


def how_many_to_keep(batch: Batch) -> int:
    return max(1, min(_KEPT_BATCHES, _KEPT_BYTES // max(dense_bytes(batch), 1)))


def _length(batch: Batch) -> int:
    leaves = nest.flatten(batch)
    if leaves and len(getattr(leaves[0], "shape", ())):
        return elements.shape_of(leaves[0])[0] or 0
    return 1
