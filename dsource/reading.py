"""The one reader of users' data: a limit on time and memory, Ctrl-C, and naming the line that is stuck.

A `next()` that is stuck on the main thread blocks Ctrl-C and alarms. So data is read on a daemon thread, inside
`supervised`, while the calling thread watches. The reading code calls `pulse` for each element to show that it lives.
"""

import contextlib
import contextvars
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from dsource import keras_compat
from dsource.cells import place
from dsource.errors import DsourceError
from dsource.explain import quote_line
from dsource.machine import memory_in_use, memory_limit
from dsource.nest import Element
from dsource.units import format_bytes, format_ms
from dsource.usercode import other_frames, user_line

T = TypeVar("T")
Limit = Literal["count", "time", "memory"]

DEFAULT_TIMEOUT = 60.0
_TICK = 0.1
_WIND_DOWN = 3.0  # The longest that Ctrl-C waits for the element that is being read.
# Past this share of the memory, the system may kill the process, or a training run beside it.
_MOST_MEMORY = 0.9
_MEMORY_POLL = 0.05
_BACKGROUND_POLL = 0.005


class StalledError(DsourceError):
    """The pipeline produced nothing within the timeout."""


class OutOfTimeError(Exception):
    """The deadline has passed."""


class _Abandoned(BaseException):
    """Ends work whose supervisor has gone."""


@dataclass
class _Watch:
    timeout: float
    pulses: int = 0
    patient_blocks: int = 0
    is_abandoned: bool = False
    errands: queue.SimpleQueue[Callable[[], None]] = field(default_factory=queue.SimpleQueue)  # for the supervisor


_watch: contextvars.ContextVar[_Watch | None] = contextvars.ContextVar("watch", default=None)


def pulse() -> None:
    """Tell the supervisor, if there is one, that an element has arrived."""
    watch = _watch.get()
    if watch is None:
        return
    if watch.is_abandoned:
        raise _Abandoned
    watch.pulses += 1


def pulsing(batches: Iterable[T]) -> Iterator[T]:
    """Yield the batches, with a pulse for each."""
    for batch in batches:
        pulse()
        yield batch


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Suspend the timeout inside a block that is not waiting for data, as when a model compiles."""
    watch = _watch.get() or _Watch(math.inf)
    watch.patient_blocks += 1
    try:
        yield
    finally:
        watch.patient_blocks -= 1
        watch.pulses += 1


def on_calling_thread(work: Callable[[], T]) -> T:
    """Return `work()`, run by the thread that called the outermost `supervised`. No timeout can end it."""
    watch = _watch.get()
    if watch is None:
        return work()
    outcome: Future[T] = Future()

    def errand() -> None:
        try:
            with working():
                outcome.set_result(on_calling_thread(work))
        except Exception as error:
            outcome.set_exception(error)

    watch.errands.put(errand)
    while not wait([outcome], _TICK).done:
        pulse()
    return outcome.result()


def supervised(
    work: Callable[[], T], *, timeout: float, deadline: float = math.inf, diagnose: Callable[[], str] = str
) -> T:
    """Return `work()`, which runs on a daemon thread with this thread's context and Keras settings.

    Raises:
        StalledError: After `timeout` seconds with no pulse. It holds what `diagnose` says, or the line of `work`.
        OutOfTimeError: Once `time.monotonic()` passes `deadline`.
        DsourceError: If reading is about to use up the memory.
    """
    if time.monotonic() >= deadline:
        raise OutOfTimeError
    outer = _watch.get()
    if outer and timeout == math.inf:
        timeout = outer.timeout
    watch = _Watch(timeout)
    outcome: Future[T] = Future()
    adopt_settings = _keras_settings()

    def run() -> None:
        _watch.set(watch)
        try:
            adopt_settings()
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    outcome.add_done_callback(lambda _: watch.errands.put(lambda: None))  # It wakes the supervisor.
    thread = _start_thread(run)
    memory_at_start = memory_in_use()
    pulses_seen = silent_ticks = 0
    try:
        while not _is_done_after_tick(outcome, watch):
            pulse()  # A supervisor further out leaves the watching to this one.
            # Ticks are counted, and no clock is read, so that a suspended process does not wake up to a timeout.
            silent_ticks += 1
            if watch.pulses != pulses_seen or watch.patient_blocks:
                pulses_seen, silent_ticks = watch.pulses, 0
            if silent_ticks * _TICK >= timeout:
                message = f"No batch arrived for {format_ms(timeout * 1000)}. {_where(thread, diagnose)}".strip()
                raise StalledError(f"{message}\nIf the pipeline is only slow, raise --timeout.")
            if time.monotonic() >= deadline:
                raise OutOfTimeError
            if _exhausts_memory(memory_at_start):
                message = f"Reading was stopped at {format_bytes(memory_in_use())}, nearly all the memory."
                raise DsourceError(f"{message} {_where(thread, diagnose)}\nUse a smaller buffer, cache or batch.")
    except (KeyboardInterrupt, _Abandoned):
        # A kernel lives on, and a step that ended later would change weights that have been put back.
        watch.is_abandoned = True
        with working():
            thread.join(_WIND_DOWN)
            while thread.is_alive() and watch.patient_blocks:
                thread.join(_WIND_DOWN)
        raise
    finally:
        watch.is_abandoned = True
    return outcome.result()


def _is_done_after_tick(outcome: Future[T], watch: _Watch) -> bool:
    """Run the reader's errands for one tick, or until it is done."""
    end = time.monotonic() + _TICK
    while not outcome.done() and (left := end - time.monotonic()) > 0:
        with contextlib.suppress(queue.Empty):
            watch.errands.get(timeout=left)()
    return outcome.done()


def _start_thread(run: Callable[[], None]) -> threading.Thread:
    adopt_devices = _torch_devices()

    def start() -> None:
        adopt_devices()
        run()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[start], name="dsource-reader", daemon=True)
    thread.start()
    return thread


def _torch_devices() -> Callable[[], None]:
    """Return a function that gives another thread PyTorch's default device and current GPU, which are per thread."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "get_default_device"):
        return lambda: None
    default = torch.get_default_device()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def adopt() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if default.type != "cpu":  # Any setting slows each call of PyTorch's.
            torch.set_default_device(default)

    return adopt


def _keras_settings() -> Callable[[], None]:
    if sys.modules.get("keras") is None:
        return lambda: None
    return keras_compat.settings_of_this_thread()


def _exhausts_memory(at_start: int) -> bool:
    in_use = memory_in_use()
    # What the user's arrays took before is no fault of the reading.
    return in_use > at_start + 2**28 and in_use > _MOST_MEMORY * memory_limit()[0]


def _where(thread: threading.Thread, diagnose: Callable[[], str]) -> str:
    """Return the diagnosis, and the user's line on which `thread` waits if the diagnosis does not have it."""
    with working():  # It takes a while, in which a supervisor further out gets no pulse.
        diagnosis = diagnose()
    line = user_line(other_frames().get(thread.ident or 0))
    if line is None or place(*line) in diagnosis:
        return diagnosis
    return f"{diagnosis}\nYour code is waiting at\n{quote_line(line.file, line.number)}".strip()


class LimitedPass(Generic[T]):
    """One pass over some data that ends early at a limit, which `limit` then names. It stays None at the data's end.

    The clock starts at the first element, since a shuffle buffer must fill before anything comes. `memory` is given
    the bytes in use at that moment, and returns the most to allow.
    """

    def __init__(
        self,
        data: Iterable[T],
        *,
        count: float = math.inf,
        seconds: float = math.inf,
        memory: Callable[[int], float] | None = None,
    ) -> None:
        self.limit: Limit | None = None
        self._data, self._count, self._seconds, self._memory = data, count, seconds, memory

    def __iter__(self) -> Iterator[T]:
        started = polled = 0.0
        most_memory = math.inf
        # A limit applies once there is another element, so that data which ends at the limit counts as read in full.
        for position, element in enumerate(pulsing(self._data)):
            now = time.monotonic()
            if position == 0:
                started = polled = now
                if self._memory:
                    most_memory = self._memory(memory_in_use())
            if position >= self._count:
                self.limit = "count"
            elif now - started > self._seconds:
                self.limit = "time"
            elif self._memory and now - polled > _MEMORY_POLL:
                polled = now
                if memory_in_use() > most_memory:
                    self.limit = "memory"
            if self.limit:
                return
            yield element


class BackgroundPass:
    """Reads epoch after epoch, flat out, while the calling thread watches the pipeline work."""

    def __init__(self, batches: Iterable[Element]) -> None:
        self.count = 0
        self.latest: Element = None
        self.iterator: Iterator[Element] | None = None
        self._batches = batches
        self._error: BaseException | None = None
        self._is_stopping = False

    @contextlib.contextmanager
    def running(self) -> Iterator["BackgroundPass"]:
        self._thread = _start_thread(self._read)
        try:
            yield self
        finally:
            self._is_stopping = True
            self._thread.join(_WIND_DOWN)
        self.wait_until(lambda: False)
        self.iterator = None

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, seconds: float, *, batches: int = 0, at_most: float = math.inf) -> None:
        """Wait `seconds`, and then until `batches` more have arrived, but no longer than `at_most` seconds."""
        start, wanted = time.perf_counter(), self.count + batches
        self._thread.join(min(seconds, at_most))
        self.wait_until(lambda: self.count >= wanted or time.perf_counter() - start >= at_most)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for that, or for the reading to end. Raise what the reading raised."""
        while self._thread.is_alive() and not is_done():
            self._thread.join(_BACKGROUND_POLL)
        if self._error:
            raise self._error

    def _read(self) -> None:
        try:
            count_at_start = -1
            while not self._is_stopping and self.count > count_at_start:  # An empty epoch ends the reading too.
                count_at_start = self.count
                self.iterator = iter(self._batches)
                for batch in self.iterator:
                    self.latest = batch
                    self.count += 1
                    pulse()
                    if self._is_stopping:
                        return
        except BaseException as error:
            self._error = error
