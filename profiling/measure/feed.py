"""A pipeline read epoch after epoch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsource import elements
from dsource.profiling.watchdog import Pulse

Clock = Callable[[], float]
END = object()


class RanOutError(Exception):
    """A generator that cannot start again has ended."""


class Feed:
    def __init__(self, batches: Iterable[Any], pulse: Pulse, clock: Clock) -> None:
        self.batches, self.pulse, self.clock = batches, pulse, clock
        self.fetch: Callable[[Iterator[Any]], Any] = next
        self.position = 0  # batches read in this epoch
        self.epoch_starts: list[float] = []
        self.batches_per_epoch: int | None = None  # once a whole epoch has been read
        self._iterator: Iterator[Any] | None = None

    def next(self) -> Any:
        batch = self.next_in_epoch()
        return self._start_epoch() if batch is END else batch

    def next_in_epoch(self) -> Any:
        """The next batch, or END."""
        if self._iterator is None:
            return END
        try:
            batch = self.fetch(self._iterator)
        except StopIteration:
            self.batches_per_epoch, self._iterator = self.position, None
            return END
        self.position += 1
        self.pulse()
        return batch

    def close(self) -> None:
        """Stop the pipeline's threads. The next batch starts an epoch."""
        self._iterator = None

    def _start_epoch(self) -> Any:
        self._iterator = iter(self.batches)
        start = self.clock()
        try:
            batch = self.fetch(self._iterator)
        except StopIteration:
            raise RanOutError if self.epoch_starts else elements.empty_error() from None
        self.epoch_starts.append(self.clock() - start)
        self.position = 1
        self.pulse()
        return batch
