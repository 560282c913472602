"""The Python functions that a pipeline calls back: numpy_function, py_function and generators."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tensorflow.python.ops import script_ops

from dsource.profiling.probes.python_probe import other_frames

_DISPATCH = script_ops.FuncRegistry.__call__.__code__
# One callback may be waiting for another, so none waits for its turn for ever.
_TURN_TIMEOUT = 0.5


@dataclass
class Calls:
    count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    threads: set[int] = field(default_factory=set)  # those inside a call right now


@contextlib.contextmanager
def timed_one_at_a_time(tokens: Collection[str], everything: Collection[str]) -> Iterator[Calls]:
    """Time the callbacks of `tokens`, while no two of `everything` overlap: fighting for the lock looks like I/O."""
    calls, turn = Calls(), threading.Lock()
    registry = script_ops._py_funcs
    find = registry.get

    def find_timed(token: str, default: Any = None) -> Any:
        function = find(token, default)
        if function is None or token not in everything:
            return function
        timed = _timed(function, turn, calls if token in tokens else Calls())
        if isinstance(function, script_ops.EagerFunc):
            # The registry calls this class differently.
            return _EagerCall(timed)
        return timed

    registry.get = find_timed
    try:
        yield calls
    finally:
        del registry.get


def running_callbacks() -> dict[str, FrameType]:
    """The innermost frame of each callback that is running now, by token."""
    running = {}
    for innermost in other_frames().values():
        frame: FrameType | None = innermost
        while frame and frame.f_code is not _DISPATCH:
            frame = frame.f_back
        if frame:
            running[frame.f_locals["token"]] = innermost
    return running


class _EagerCall(script_ops.EagerFunc):
    def __init__(self, call: Callable[..., Any]) -> None:
        self._timed_call = call

    def __call__(self, *args: Any) -> Any:
        return self._timed_call(*args)


def _timed(function: Callable[..., Any], turn: threading.Lock, calls: Calls) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        has_turn = turn.acquire(timeout=_TURN_TIMEOUT)
        calls.threads.add(threading.get_ident())
        pauses, cpu_start, start = _pauses(), time.thread_time(), time.perf_counter()
        try:
            return function(*args)
        finally:
            seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
            # A call that never paused by itself was only ever waiting for a free core.
            calls.seconds += cpu_seconds if pauses is not None and _pauses() == pauses else seconds
            calls.cpu_seconds += cpu_seconds
            calls.count += 1
            calls.threads.discard(threading.get_ident())
            if has_turn:
                turn.release()

    return call


def _pauses() -> int | None:
    """How often this thread has given up its core, where the system tells."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
