"""What running Python code is doing: on which lines, and whether it holds the interpreter's lock."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from dsource.explain import source_line
from dsource.interpreter import QUICK_SWITCH, full_collections_put_off, switch_interval
from dsource.profiling.reports.profile import Cause, Part
from dsource.usercode import Line, is_framework, library_of, other_frames, user_line

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# Below this share of its time on a core, code is mostly waiting.
WAITS_BELOW = 0.4
SHOWN_ABOVE = 0.02
_HOLD = 0.0004
_SWITCH = 0.002
SAMPLE_EVERY = 0.001


def hot_lines(threads: Callable[[], Iterable[int]], seconds: float) -> tuple[Part, ...]:
    """Return the user's lines that those threads spent longest on, as shares of their time.

    A sample counts for the time since the one before, as a call that keeps Python's lock is seen only once.
    Where no line of the user's is on the stack, a library's module is named instead.
    """
    spent: dict[Line | None, float] = collections.defaultdict(float)
    start = now = time.perf_counter()
    with ready_for_sampling():
        while now < start + seconds:
            time.sleep(SAMPLE_EVERY)
            frames = other_frames()
            before, now = now, time.perf_counter()
            for thread in threads():
                if thread in frames:
                    spent[user_line(frames[thread])] += now - before
    return line_parts(spent)


def line_parts(spent: Mapping[Line | None, float]) -> tuple[Part, ...]:
    """Return the lines that took longest, as shares of all the time. `None` holds the time outside any line."""
    parts = []
    for line in sorted(spent, key=spent.__getitem__, reverse=True):
        share = spent[line] / sum(spent.values())
        if line and library_of(line.file) and share >= SHOWN_ABOVE:
            parts.append(Part(kind="op", name=f"{library_of(line.file)}.{Path(line.file).stem}", share=share))
        elif line and share >= SHOWN_ABOVE:
            text = source_line(*line) or f"line {line.number}"
            parts.append(Part(kind="line", name=text, share=share, file=line.file, line=line.number))
    return tuple(parts[:5])


class LineClock:
    """Times the user's lines in a call that dsource makes itself.

    Where several threads want Python's lock, a sampler gets it too late, and sees the line after the slow one.
    """

    def __init__(self) -> None:
        self.spent: dict[Line | None, float] = collections.defaultdict(float)
        self._open_lines: list[Line | None] = [None]  # innermost last
        self._since = 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Time the functions that this thread calls in the block."""
        other_tracer, self._since = sys.gettrace(), time.perf_counter()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(other_tracer)
            self._charge()

    def _on_call(self, frame: FrameType, event: str, _: object) -> "TraceFunction | None":
        file = frame.f_code.co_filename
        library = library_of(file)
        # Another package's code stands in for the user's, if none of that has called it.
        if library and (self._open_lines[-1] or library == "dsource" or is_framework(file)):
            return None
        frame.f_trace_lines = not library
        self._charge()
        self._open_lines.append(Line(file, frame.f_lineno))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> "TraceFunction":
        self._charge()
        if event == "line":
            self._open_lines[-1] = Line(frame.f_code.co_filename, frame.f_lineno)
        elif event == "return":
            self._open_lines.pop()
        return self._on_event

    def _charge(self) -> None:
        before, self._since = self._since, time.perf_counter()
        self.spent[self._open_lines[-1]] += self._since - before


def computing_cause(threads: Callable[[], Iterable[int]], seconds: float) -> Cause:
    """Return `cpu` if most of those threads' CPU time does without the lock, and else `gil`.

    This thread takes the lock again and again. Whatever CPU time they gain meanwhile does not need it.
    """
    held = gained_while_held = watched = gained = 0.0
    deadline = time.perf_counter() + seconds
    with switch_interval(_SWITCH):
        while time.perf_counter() < deadline:
            cpu = _cpu_clock(threads())
            start, at_start = time.perf_counter(), cpu()
            while time.perf_counter() < start + _HOLD:
                pass
            at_release, hold = cpu(), time.perf_counter() - start
            time.sleep(_HOLD)
            if hold > _SWITCH:  # This thread lost its core meanwhile, and so perhaps the lock.
                continue
            held += hold
            watched += time.perf_counter() - start
            gained_while_held += max(0.0, at_release - at_start)
            gained += max(0.0, cpu() - at_start)
    if gained_while_held * watched > gained * held / 2:
        return "cpu"
    return "gil"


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
def ready_for_sampling() -> Iterator[None]:
    """Let a sampler take Python's lock often, and put off full garbage collections."""
    with full_collections_put_off(), switch_interval(QUICK_SWITCH):
        yield
