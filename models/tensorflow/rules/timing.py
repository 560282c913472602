"""Chooses among ways to compute the same thing by timing them, since their order depends on the CPU and on oneDNN."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import tensorflow as tf
from tensorflow.python.util._pywrap_determinism import is_enabled as is_deterministic

from dsource.models.tensorflow.graphs import in_isolation, trace
from dsource.nest import Element

# Each way is timed on made-up examples with this many values in all. Fewer would fit in the CPU's cache.
_VALUES = 2**20
_RUNS = 3
_Way = TypeVar("_Way", bound=Callable[..., Element])
_fastest: dict[Hashable, int] = {}


def fastest(ways: Sequence[_Way], tensors: Sequence[tf.Tensor], settings: Hashable) -> _Way:
    """Return the way that is quickest when called with tensors like these, and `settings`. Each case is timed once.

    The ways round differently. So a program that has asked TensorFlow for determinism always gets the first.
    """
    is_fixed = all(tensor.shape[1:].is_fully_defined() for tensor in tensors)
    if len(ways) == 1 or not is_fixed or is_deterministic():
        return ways[0]
    specs = tuple(tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in tensors)
    key = tuple(ways), specs, settings

    def measure() -> None:
        examples = max(1, _VALUES // sum(spec.shape[1:].num_elements() for spec in specs))
        made_up = [tf.ones([examples, *spec.shape[1:]], spec.dtype) for spec in specs]
        seconds = [_least_time(trace(lambda *own, way=way: way(*own, settings), *specs), made_up) for way in ways]
        _fastest[key] = seconds.index(min(seconds))

    if key not in _fastest:
        in_isolation(measure)
    return ways[_fastest[key]]


def _least_time(function: Callable[..., tf.Tensor], arguments: list[tf.Tensor]) -> float:
    least = math.inf
    for _ in range(1 + _RUNS):
        start = time.perf_counter()
        function(*arguments).numpy()  # Waits for an accelerator.
        least = min(least, time.perf_counter() - start)
    return least
