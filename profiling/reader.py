"""Reading a pipeline flat out in the background, while the calling thread watches it work."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsource.profiling.watchdog import Pulse

_POLL = 0.005


class BackgroundReader:
    """Reads epoch after epoch, until it is stopped or an epoch is empty."""

    def __init__(self, batches: Iterable[Any], pulse: Pulse) -> None:
        self.count = 0
        self.latest: Any = None
        self.iterator: Iterator[Any] | None = None
        self._batches, self._pulse = batches, pulse
        self._error: BaseException | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._read, name="dsource-reader", daemon=True)

    @contextlib.contextmanager
    def running(self) -> Iterator["BackgroundReader"]:
        self._thread.start()
        try:
            yield self
        finally:
            self._stopping = True
        self.wait_until(lambda: False)
        self.iterator = None

    def wait(self, seconds: float, *, batches: int = 0, at_most: float = float("inf")) -> None:
        """Wait `seconds`, and then until `batches` more have arrived, but no longer than `at_most` seconds."""
        start, wanted = time.perf_counter(), self.count + batches
        self._thread.join(min(seconds, at_most))
        self.wait_until(lambda: self.count >= wanted or time.perf_counter() - start >= at_most)

    def wait_until(self, done: Callable[[], bool]) -> None:
        while self._thread.is_alive() and not done():
            self._thread.join(_POLL)
        if self._error:
            raise self._error

    def _read(self) -> None:
        try:
            count_at_start = -1
            while not self._stopping and self.count > count_at_start:
                count_at_start = self.count
                self.iterator = iter(self._batches)
                for batch in self.iterator:
                    self.latest = batch
                    self.count += 1
                    self._pulse()
                    if self._stopping:
                        return
        except BaseException as error:
            self._error = error
