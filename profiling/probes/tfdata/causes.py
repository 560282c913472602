"""Why a stage is slow, and where inside it the time goes."""

import collections
import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from tensorflow.python.ops import script_ops

from dsource.interpreter import collector_paused
from dsource.pipeline.tfdata.functions import FILE_OPS, PYTHON_OPS
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.sampling import SHOWN_ABOVE, WAITS_BELOW, LineClock, computing_cause, line_parts
from dsource.profiling.probes.tfdata.stage_times import StageTimes
from dsource.profiling.reports.profile import Cause, Part
from dsource.reading import BackgroundPass
from dsource.usercode import Line

Callback = Callable[..., object]

# Below this much work per element, most of a stage's time is the cost of being called.
_TINY_MS = 0.05
_WATCH_SECONDS = 0.25
# One callback may be waiting for another, so none waits for its turn for ever.
_TURN_TIMEOUT = 0.5


def is_mostly_python(stage: TfStage, times: StageTimes) -> bool:
    """Return whether the stage's work is in Python callbacks."""
    in_python = sum(spent for (_, op), spent in times.ops.items() if op in PYTHON_OPS)
    if stage.inner:
        return in_python > 0.4 * times.total
    # The time outside its ops goes to starting each call, and grows on a busy machine.
    return in_python > 0.4 * times.ops.total()


def native_cause(stage: TfStage, times: StageTimes, *, ms_per_call: float, off_cpu_share: float) -> Cause:
    """Return the cause by the trace alone. `off_cpu_share` is the stage's time that CPU time cannot account for."""
    in_ops = times.ops.total()
    may_wait = stage.traits.may_wait
    if in_ops > times.call_time:
        in_file_ops = sum(spent for (_, op), spent in times.ops.items() if _reads_a_file(op))
        may_wait = in_file_ops > in_ops / 2
    if may_wait and off_cpu_share > 1 - WAITS_BELOW and ms_per_call > _TINY_MS:
        return "io"
    is_mostly_dispatch = times.runs and in_ops <= times.total / 2
    if ms_per_call < _TINY_MS or (is_mostly_dispatch and ms_per_call < 3 * _TINY_MS):
        return "overhead"
    return "cpu"


def _reads_a_file(op: str) -> bool:
    """An op that makes a reader's Dataset opens nothing yet."""
    return bool(FILE_OPS.fullmatch(op)) and "Dataset" not in op


def op_parts(stage: TfStage, times: StageTimes) -> tuple[Part, ...]:
    """Return the function's time by Keras layer, and by op outside layers."""
    scopes = stage.function.layer_scopes if stage.function else []
    by_part: collections.Counter[tuple[bool, str]] = collections.Counter()
    for (name, op), spent in times.ops.items():
        scope = next((scope for scope in scopes if f"/{scope}/" in f"/{name}"), "")
        layer = re.sub(r"_\d+$", "", scope.rpartition("/")[2])  # Keras numbers a layer's scope again for each call.
        by_part[bool(layer), layer or op] += spent
    parts = []
    for (is_layer, name), spent in by_part.most_common(5):
        share = spent / (by_part.total() or 1)
        if share >= SHOWN_ABOVE:
            parts.append(Part(kind="layer" if is_layer else "op", name=name, share=share))
    return tuple(parts)


def python_cause(root: TfStage, stage: TfStage, reading: BackgroundPass) -> tuple[Cause, tuple[Part, ...]]:
    """Return the cause and the hottest lines of the stage's callbacks, watched while `reading` runs the pipeline."""
    everything = {token for each in root.walk() if each.function for token in each.function.python_tokens}
    tokens: list[str] = []
    # An inner stage may come from a second trace, whose callbacks never run; then its outer stage's stand in.
    for each in root.path_to(stage):
        if each.function and everything.intersection(each.function.python_tokens):
            tokens = each.function.python_tokens
    with _timed_one_at_a_time(tokens, everything) as calls:
        reading.wait(_WATCH_SECONDS)
        reading.wait_until(lambda: calls.count > 0 or not calls.threads)
        count, seconds, cpu_seconds = calls.count, calls.seconds, calls.cpu_seconds
        if not count:
            return "gil", ()
        parts = _hot_lines(calls, reading)
        if seconds / count * 1000 < _TINY_MS:
            return "overhead", parts
        if cpu_seconds < WAITS_BELOW * seconds:
            return "io", parts
        return computing_cause(calls.threads.copy, _WATCH_SECONDS), parts


def _hot_lines(calls: "_Calls", reading: BackgroundPass) -> tuple[Part, ...]:
    """Time the lines of some further calls. That slows them, so it is done apart from the other timings."""
    spent: dict[Line | None, float] = collections.defaultdict(float)
    with collector_paused():
        calls.times_lines = True
        reading.wait(_WATCH_SECONDS)
        while not calls.line_times and calls.threads and reading.is_running:
            reading.wait(_WATCH_SECONDS)
        calls.times_lines = False
    for line_times in calls.line_times.copy():
        for line, seconds in line_times.items():
            spent[line] += seconds
    return line_parts(spent)


@dataclass
class _Calls:
    count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    threads: set[int] = field(default_factory=set)  # those inside a call right now
    times_lines: bool = False
    line_times: list[dict[Line | None, float]] = field(default_factory=list)  # for each call that had them timed


class _EagerCall(script_ops.EagerFunc):
    """TensorFlow's registry calls instances of this class with other arguments."""

    def __init__(self, call: Callback) -> None:
        self._timed_call = call

    def __call__(self, *args: object) -> object:
        return self._timed_call(*args)


@contextlib.contextmanager
def _timed_one_at_a_time(tokens: Collection[str], everything: Collection[str]) -> Iterator[_Calls]:
    """Time the callbacks of `tokens`, while no two of `everything` overlap: fighting for the lock looks like I/O."""
    calls, turn = _Calls(), threading.Lock()
    registry = script_ops._py_funcs
    find = registry.get

    def find_timed(token: str, default: Callback | None = None) -> Callback | None:
        function = find(token, default)
        if function is None or token not in everything:
            return function
        timed = _timed(function, turn, calls if token in tokens else _Calls())
        if isinstance(function, script_ops.EagerFunc):
            return _EagerCall(timed)
        return timed

    registry.get = find_timed
    try:
        yield calls
    finally:
        del registry.get


def _timed(function: Callback, turn: threading.Lock, calls: _Calls) -> Callback:
    def call(*args: object) -> object:
        has_turn = turn.acquire(timeout=_TURN_TIMEOUT)
        calls.threads.add(threading.get_ident())
        pauses, cpu_start, start = _pauses(), time.thread_time(), time.perf_counter()
        try:
            if not calls.times_lines:
                return function(*args)
            clock = LineClock()
            with clock.timing():
                result = function(*args)
            calls.line_times.append(clock.spent)
            return result
        finally:
            seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
            if pauses is not None and _pauses() == pauses:
                seconds = cpu_seconds  # A call that never paused by itself was only ever waiting for a free core.
            calls.seconds += seconds
            calls.cpu_seconds += cpu_seconds
            calls.count += 1
            calls.threads.discard(threading.get_ident())
            if has_turn:
                turn.release()

    return call


def _pauses() -> int | None:
    """Return how often this thread has given up its core, where the system tells."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
