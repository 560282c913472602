"""A trace of reading a data set, with no model."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dsource.elements import empty_error, is_tf_dataset
from dsource.errors import DsourceError
from dsource.files import atomic_path
from dsource.inputs.opening import Inputs
from dsource.nest import Element
from dsource.reading import pulsing

# Enough to show the steady state, and few enough for a viewer to open.
_ELEMENTS, _SECONDS = 20, 2.0
_EVENT = "next element"


def trace_inputs(inputs: Inputs, path: str | os.PathLike[str], skip_runs: int) -> None:
    """Write a Chrome trace of reading some elements, after `skip_runs` of them."""
    if skip_runs < 0:
        raise DsourceError(f"skip_runs is the number of elements to read before tracing, so it cannot be {skip_runs}.")
    with atomic_path(path) as draft:
        inputs.run(lambda: _trace(inputs.batches, draft, skip_runs))


def _trace(data: Iterable[Element], path: Path, skip_runs: int) -> None:
    stream = _epochs(data)
    for _ in itertools.islice(stream, skip_runs):
        pass
    if not is_tf_dataset(data):
        events = _read(stream, contextlib.nullcontext)
        path.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}))
        return
    import tensorflow as tf

    from dsource.pipeline.tfdata.trace import record

    with record() as trace:
        _read(stream, tf.profiler.experimental.Trace)
    trace.write_chrome(path)


def _read(
    stream: Iterator[Element], annotate: Callable[[str], contextlib.AbstractContextManager[object]]
) -> list[dict[str, object]]:
    """Return a trace event for each element, which is all that can be seen of data that TensorFlow does not make."""
    events: list[dict[str, object]] = []
    origin = time.perf_counter()
    while len(events) < _ELEMENTS and time.perf_counter() < origin + _SECONDS:
        start = time.perf_counter()
        with annotate(_EVENT):
            if next(stream, None) is None:
                break
        times = {"ts": (start - origin) * 1e6, "dur": (time.perf_counter() - start) * 1e6}
        events.append({"ph": "X", "name": _EVENT, "pid": 1, "tid": 1, **times})
    return events


def _epochs(data: Iterable[Element]) -> Iterator[Element]:
    """Yield epoch after epoch, since a short data set may end within the warm-up."""
    for epoch in itertools.count():
        is_empty = True
        for element in pulsing(data):
            is_empty = False
            yield element
        if is_empty and epoch == 0:
            raise empty_error()
        if is_empty:
            return
