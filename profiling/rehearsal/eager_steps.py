"""What a compiler would save a step that TensorFlow or JAX runs operation by operation. Times are seconds."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from dsource.patches import Function, Patches

_REPEATS = 3


@contextlib.contextmanager
def timing_tensorflow_ops() -> Iterator[list[float]]:
    """Give a list that gains the time of each operation that TensorFlow runs eagerly inside the block."""
    times: list[float] = []

    def timed(original: Function) -> Function:
        def run(*args: object) -> object:
            start = time.perf_counter()
            try:
                return original(*args)
            finally:
                times.append(time.perf_counter() - start)

        return run

    native = sys.modules["tensorflow.python.pywrap_tfe"]
    with contextlib.closing(Patches()) as patches:
        for name in ("TFE_Py_FastPathExecute", "TFE_Py_Execute"):
            patches.set(native, name, timed(getattr(native, name)))
        yield times


def computing_time(op_times: list[float]) -> float:
    """Return their sum without the cost of calling each, which is about all that a small one takes."""
    calling = sorted(op_times)[len(op_times) // 4]
    return sum(max(0.0, seconds - calling) for seconds in op_times)


def saved_by_jit(differentiate: Callable[..., object], arguments: tuple[object, ...]) -> float:
    """Return what `jax.jit` saves one call of a gradient function, or 0 if that cannot be compiled."""
    jax = sys.modules["jax"]
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def call(given: dict[int, Any]) -> object:
        return differentiate(*structure.unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)]))

    def seconds(function: Callable[[dict[int, Any]], object]) -> float:
        times = []
        for _ in range(1 + _REPEATS):
            start = time.perf_counter()
            jax.block_until_ready(function(arrays))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    try:
        return max(0.0, seconds(call) - seconds(jax.jit(call)))
    except Exception:  # It branches on values, for example.
        return 0.0
