"""Reading data on a daemon thread, because a `next()` stuck on the main thread blocks Ctrl-C and timeouts."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from dsource.durations import format_ms
from dsource.errors import DsourceError

T = TypeVar("T")
_TICK = 0.1


class StalledError(DsourceError):
    """The pipeline produced nothing within the timeout."""


class _Abandoned(BaseException):
    """Ends work whose supervisor has gone."""


class Pulse:
    """Work calls this after each batch."""

    def __init__(self) -> None:
        self.count = 0
        self.abandoned = False
        self.patient = False

    def __call__(self) -> None:
        if self.abandoned:
            raise _Abandoned
        self.count += 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """No timeout inside this block, which is not waiting for data: a model compiles, say."""
        self.patient = True
        try:
            yield
        finally:
            self.patient = False


def supervised(work: Callable[[Pulse], T], *, timeout: float, diagnose: Callable[[], str] = str) -> T:
    """Return `work(pulse)`. Raise StalledError, with what `diagnose` says, after `timeout` seconds with no pulse."""
    pulse = Pulse()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(pulse))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="dsource-reader", daemon=True).start()
    seen, silent_ticks = 0, 0
    try:
        # Counting ticks, not reading a clock, so that a suspended process does not wake up to a timeout.
        while not wait([outcome], _TICK).done:
            silent_ticks = silent_ticks + 1 if pulse.count == seen and not pulse.patient else 0
            seen = pulse.count
            if silent_ticks * _TICK >= timeout:
                lines = [f"No batch arrived for {format_ms(timeout * 1000)}.", diagnose()]
                raise StalledError(" ".join(lines).strip() + "\nIf the pipeline is only slow, raise --timeout.")
    finally:
        pulse.abandoned = True
    return outcome.result()
