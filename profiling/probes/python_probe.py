"""What running Python code is doing: on which lines, and whether it holds the interpreter's lock."""

import collections
import contextlib
import linecache
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from dsource.profiling.reports.profile import Part
from dsource.usercode import is_framework, library_of

Line = tuple[str, int, str]  # file, line number, function
_HOLD = 0.0004
_SAMPLE_EVERY = 0.001
# Below this share of its time on a core, code is mostly waiting.
WAITS_BELOW = 0.4
SHOWN_ABOVE = 0.02


def other_frames() -> dict[int, FrameType]:
    """The innermost frame of every other thread.

    With this thread's, the result would be a cycle that keeps their iterators alive, and TensorFlow can hang when
    one is left at exit.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def user_line(frame: FrameType | None) -> Line | None:
    """The innermost line in the user's files, or failing that in an installed package that is no framework."""
    in_package = None
    while frame:
        line = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        if library_of(line[0]) is None:
            return line
        if not in_package and not is_framework(line[0]) and library_of(line[0]) != "dsource":
            in_package = line
        frame = frame.f_back
    return in_package


def hot_lines(threads: Callable[[], Iterable[int]], seconds: float) -> tuple[Part, ...]:
    """The user's lines that those threads were seen running most, as shares of all samples."""
    seen: collections.Counter[Line | None] = collections.Counter()
    deadline = time.perf_counter() + seconds
    # With the usual 5 ms, a sample would nearly always land where the code gives up the lock by itself.
    with _switch_interval(0.00005):
        while time.perf_counter() < deadline:
            time.sleep(_SAMPLE_EVERY)
            frames = other_frames()
            seen.update(user_line(frames[thread]) for thread in threads() if thread in frames)
    shares = [(line, count / seen.total()) for line, count in seen.most_common() if line]
    return tuple(
        Part(kind="line", name=linecache.getline(file, line).strip() or function, share=share, file=file, line=line)
        for (file, line, function), share in shares[:5]
        if share >= SHOWN_ABOVE
    )


def lock_share(threads: Callable[[], Iterable[int]], seconds: float) -> float | None:
    """The share of those threads' CPU time that needs the lock, or None if they used none.

    This thread takes the lock again and again. Whatever CPU time they gain meanwhile does not need it.
    """
    holding = gained_holding = released = gained_released = 0.0
    deadline = time.perf_counter() + seconds
    with _switch_interval(0.002):
        while time.perf_counter() < deadline:
            cpu = _cpu_clock(threads())
            start, at_start = time.perf_counter(), cpu()
            while (middle := time.perf_counter()) < start + _HOLD:
                pass
            at_middle = cpu()
            time.sleep(_HOLD)
            holding, gained_holding = holding + middle - start, gained_holding + max(0.0, at_middle - at_start)
            released += time.perf_counter() - middle
            gained_released += max(0.0, cpu() - at_middle)
    total = gained_holding + gained_released
    if total <= 0:
        return None
    return max(0.0, 1 - gained_holding / holding * (holding + released) / total)


def _cpu_clock(threads: Iterable[int]) -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):
        return lambda: time.process_time() - time.thread_time()
    # Only a thread that has a frame right now is sure to exist.
    alive = set(other_frames())
    clocks = [time.pthread_getcpuclockid(thread) for thread in threads if thread in alive]

    def read() -> float:
        try:
            return sum(map(time.clock_gettime, clocks))
        except OSError:  # A thread has ended.
            return 0.0

    return read


@contextlib.contextmanager
def _switch_interval(seconds: float) -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
