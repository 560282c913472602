"""What running Python code is doing: on which lines, and whether it holds the interpreter's lock."""

import collections
import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dsource.explain import source_line
from dsource.pipeline.python.stacks import QUICK_SWITCH
from dsource.profiling.reports.profile import Cause, Part
from dsource.usercode import Line, library_of, other_frames, user_line

# Below this share of its time on a core, code is mostly waiting.
WAITS_BELOW = 0.4
SHOWN_ABOVE = 0.02
_HOLD = 0.0004
_SWITCH = 0.002
SAMPLE_EVERY = 0.001
_NEVER = 2**31 - 1


def hot_lines(threads: Callable[[], Iterable[int]], seconds: float) -> tuple[Part, ...]:
    """Return the user's lines that those threads were seen running most, as shares of all samples.

    Where no line of the user's is on the stack, a library's module is named instead.
    """
    seen: collections.Counter[Line | None] = collections.Counter()
    deadline = time.perf_counter() + seconds
    with ready_for_sampling():
        while time.perf_counter() < deadline:
            time.sleep(SAMPLE_EVERY)
            frames = other_frames()
            seen.update(user_line(frames[thread]) for thread in threads() if thread in frames)
    parts = []
    for line, count in seen.most_common():
        share = count / seen.total()
        if line and library_of(line.file) and share >= SHOWN_ABOVE:
            parts.append(Part(kind="op", name=f"{library_of(line.file)}.{Path(line.file).stem}", share=share))
        elif line and share >= SHOWN_ABOVE:
            text = source_line(*line) or f"line {line.number}"
            parts.append(Part(kind="line", name=text, share=share, file=line.file, line=line.number))
    return tuple(parts[:5])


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
    """Let a sampler take Python's lock often, and put off full garbage collections.

    One of those can take longer than all the samples together, on whichever line happened to set it off.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        with switch_interval(QUICK_SWITCH):
            yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def switch_interval(seconds: float) -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
