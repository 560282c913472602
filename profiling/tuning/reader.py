"""Reading data within the search's time limit."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from dsource.elements import empty_error
from dsource.profiling.tuning.samples import Sample, as_arrays, bytes_of
from dsource.profiling.watchdog import Pulse, StalledError, supervised

T = TypeVar("T")
OUT_OF_TIME = "The search ran out of time before every fix was tried. Raise --duration."
_SAMPLE_BYTES = 64 << 20
# Reads that have taken this long are not drawn out for the sake of precision.
_SLOW_SECONDS = 2.0


class OutOfTimeError(Exception):
    """The search has used up its time."""


@dataclass(frozen=True)
class Reading:
    count: int
    first: float  # seconds until the first batch
    elapsed: float
    cpu: float
    is_whole: bool

    @property
    def rate(self) -> float:
        """Elements a second, once they flow."""
        return (self.count - 1) / (self.elapsed - self.first) if self.count > 1 else 1 / self.elapsed

    def ms_per_batch(self, length: float | None, *, starts_by_filling: bool = False) -> float:
        """Over an epoch of `length` batches. Work that fills a shuffle buffer at its start is saved at its end."""
        if not self.count:
            raise empty_error()
        if self.is_whole or self.count < 2:
            return self.elapsed / self.count * 1000
        steady = 1 / self.rate
        if length is None or length == math.inf:
            return steady * 1000
        rest = max(0, length - self.count) * steady
        saved = min(self.first, rest) if starts_by_filling else 0
        return (self.elapsed + rest - saved) / max(length, self.count) * 1000


class _FadingPulse(Pulse):
    """It falls silent one timeout before the deadline, so that the watchdog ends the work at the deadline."""

    def __init__(self, outer: Pulse, until: float) -> None:
        super().__init__()
        self._outer, self._until = outer, until

    def __call__(self) -> None:
        if self._outer.abandoned or time.monotonic() < self._until:
            self._outer()


class Reader:
    def __init__(self, *, deadline: float, timeout: float, diagnose: Callable[[], str] = str) -> None:
        self.deadline = deadline
        self._timeout = timeout
        self._diagnose = diagnose

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, work: Callable[[Pulse], T]) -> T:
        """Return `work(pulse)`, which calls `pulse` after each batch, unless the time runs out first."""
        left = self.seconds_left
        if left <= 0:
            raise OutOfTimeError

        def watched(pulse: Pulse) -> T:
            return work(_FadingPulse(pulse, self.deadline - self._timeout))

        try:
            return supervised(watched, timeout=min(left, self._timeout), diagnose=self._diagnose)
        except StalledError:
            if self.seconds_left <= 1:
                raise OutOfTimeError from None
            raise

    def sample(self, data: Iterable[Any], count: int, seconds: float = math.inf) -> Sample:
        """Up to `count` elements: fewer if they are large, or keep coming `seconds` after the first."""

        def read(pulse: Pulse) -> Sample:
            found: Sample = []
            size, stop = 0, math.inf
            for element in data:
                pulse()
                found.append(as_arrays(element))
                size += bytes_of(found[-1])
                stop = min(stop, time.monotonic() + seconds)
                if len(found) >= count or (size > _SAMPLE_BYTES and seconds < math.inf) or time.monotonic() > stop:
                    break
            return found

        return self.run(read)

    def timed(
        self, data: Iterable[Any], seconds: float, length: float | None = None, most: float = math.inf
    ) -> Reading:
        """Read for `seconds` after the first batch, or on to the end of `length` batches if that is near."""

        def read(pulse: Pulse) -> Reading:
            start, cpu = time.perf_counter(), time.process_time()
            count, first, is_whole = 0, 0.0, True
            iterator = iter(data)  # Named, so that stopping its threads is not timed.
            for count, _ in enumerate(iterator, 1):
                pulse()
                elapsed = time.perf_counter() - start
                first = first or elapsed
                is_unsure = count < 3 or (length is not None and length / 2 <= count <= length + 1)
                if count >= most or (elapsed - first >= seconds and (elapsed > _SLOW_SECONDS or not is_unsure)):
                    is_whole = count >= most
                    break
            return Reading(count, first, time.perf_counter() - start, time.process_time() - cpu, is_whole)

        return self.run(read)
