"""A trace of reading a data set, with no model."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsource.elements import empty_error, is_tf_dataset
from dsource.errors import DsourceError
from dsource.files import atomic_path
from dsource.trace import record

# Enough to show the steady state, and few enough for a viewer to open.
_ELEMENTS, _SECONDS = 20, 2.0
_EVENT = "next element"


def trace_inputs(build: Callable[[], Iterable[Any]], path: str | os.PathLike[str], skip_runs: int) -> None:
    if skip_runs < 0:
        raise DsourceError(f"skip_runs is the number of elements to read before tracing, so it cannot be {skip_runs}.")
    with atomic_path(path) as draft:
        data = build()
        stream = _epochs(data, build)
        for _ in itertools.islice(stream, skip_runs):
            pass
        if not is_tf_dataset(data):
            events = _read(stream, lambda name: contextlib.nullcontext())
            draft.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}))
            return
        import tensorflow as tf

        with record() as trace:
            _read(stream, tf.profiler.experimental.Trace)
        trace.write_chrome(draft)


def _read(stream: Iterator[Any], annotate: Callable[[str], Any]) -> list[dict[str, Any]]:
    """A trace event for each element, which is all that can be seen of data that TensorFlow does not make."""
    events: list[dict[str, Any]] = []
    origin = time.perf_counter()
    while len(events) < _ELEMENTS and (start := time.perf_counter()) < origin + _SECONDS:
        with annotate(_EVENT):
            if next(stream, None) is None:
                break
        times = {"ts": (start - origin) * 1e6, "dur": (time.perf_counter() - start) * 1e6}
        events.append({"ph": "X", "name": _EVENT, "pid": 1, "tid": 1, **times})
    return events


def _epochs(data: Iterable[Any], build: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Epoch after epoch, since a short data set may end within the warm-up."""
    for epoch in itertools.count():
        empty = True
        for element in data:
            empty = False
            yield element
        if empty and epoch == 0:
            raise empty_error()
        if empty:
            return
        if isinstance(data, Iterator):
            data = build()
