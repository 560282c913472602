"""A trace of reading a data set, with no model."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsource.elements import empty_error
from dsource.errors import DsourceError
from dsource.files import atomic_path
from dsource.trace import record

# Enough to show the steady state, and few enough for a viewer to open.
_ELEMENTS, _SECONDS = 20, 2.0


def trace_inputs(build: Callable[[], Iterable[Any]], path: str | os.PathLike[str], skip_runs: int) -> None:
    import tensorflow as tf

    if skip_runs < 0:
        raise DsourceError(f"skip_runs is the number of elements to read before tracing, so it cannot be {skip_runs}.")
    with atomic_path(path) as draft:
        stream = _epochs(build)
        for _ in itertools.islice(stream, skip_runs):
            pass
        with record() as trace:
            deadline = time.monotonic() + _SECONDS
            for number in range(_ELEMENTS):
                with tf.profiler.experimental.Trace("next element", number=number):
                    more = next(stream, None) is not None
                if not more or time.monotonic() > deadline:
                    break
        trace.write_chrome(draft)


def _epochs(build: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Epoch after epoch, since a short data set may end within the warm-up."""
    data = build()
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
