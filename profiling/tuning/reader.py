"""Timing and sampling data within the search's time limit, and comparing the samples."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dsource import elements, nest
from dsource.inputs import Inputs
from dsource.nest import Element
from dsource.reading import pulsing

T = TypeVar("T")
Sample = list[list[np.ndarray]]  # each element as a flat list of arrays

OUT_OF_TIME = "The search ran out of time before every fix was tried. Raise --duration."
# What tf.data spends on holding one tensor or one string, beyond its values.
BYTES_PER_TENSOR = 160
_BYTES_PER_STRING = 24
_SAMPLE_BYTES = 64 << 20
# Reads that have taken this long are not drawn out for the sake of precision.
_SLOW_SECONDS = 2.0


@dataclass(frozen=True)
class Reading:
    count: int
    first: float  # seconds until the first batch
    elapsed: float
    cpu: float
    is_whole: bool

    def ms_per_batch(self, length: float | None, *, starts_by_filling: bool = False) -> float:
        """Return the mean over an epoch of `length` batches. Work that fills a buffer at first is saved at the end."""
        if not self.count:
            raise elements.empty_error()
        if self.is_whole or self.count < 2:
            return self.elapsed / self.count * 1000
        interval = (self.elapsed - self.first) / (self.count - 1)
        if length is None or length == math.inf:
            return interval * 1000
        rest = max(0, length - self.count) * interval
        if starts_by_filling:
            rest = max(0, rest - self.first)
        return (self.elapsed + rest) / max(length, self.count) * 1000


@dataclass
class Reader:
    """Every method raises OutOfTimeError once `time.monotonic()` passes the deadline."""

    inputs: Inputs
    deadline: float = math.inf

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, read: Callable[[], T]) -> T:
        return self.inputs.run(read, deadline=self.deadline)

    def sample(self, data: Iterable[Element], count: int, seconds: float = math.inf) -> Sample:
        """Return `count` elements. With `seconds`, fewer if they are large or keep coming that long after the first."""

        def read() -> Sample:
            found: Sample = []
            size, stop = 0, math.inf
            for element in pulsing(data):
                found.append(as_arrays(element))
                size += memory_of(found[-1])
                stop = min(stop, time.monotonic() + seconds)
                if len(found) >= count or (size > _SAMPLE_BYTES and seconds < math.inf) or time.monotonic() > stop:
                    break
            return found

        return self.run(read)

    def timed(
        self, data: Iterable[Element], seconds: float, length: float | None = None, most: float = math.inf
    ) -> Reading:
        """Read for `seconds` after the first batch, or on to the end of `length` batches if that is near."""

        def read() -> Reading:
            start, cpu = time.perf_counter(), time.process_time()
            count, first, is_whole = 0, 0.0, True
            batches = pulsing(data)  # Named, so that stopping its threads is not timed.
            for count, _ in enumerate(batches, 1):
                elapsed = time.perf_counter() - start
                first = first or elapsed
                wants_more = count < 3 or (length is not None and length / 2 <= count <= length + 1)
                if count >= most or (elapsed - first >= seconds and (elapsed > _SLOW_SECONDS or not wants_more)):
                    is_whole = count >= most
                    break
            return Reading(count, first, time.perf_counter() - start, time.process_time() - cpu, is_whole)

        return self.run(read)


def as_arrays(element: Element) -> list[np.ndarray]:
    """Flatten an element. A ragged or sparse value gives several arrays, and a dataset gives none."""
    arrays = []
    for leaf in nest.flatten(element):
        if elements.is_a(leaf, "tensorflow", "RaggedTensor"):
            arrays += as_arrays((leaf.flat_values, *leaf.nested_row_splits))
        elif elements.is_a(leaf, "tensorflow", "SparseTensor"):
            arrays += as_arrays((leaf.indices, leaf.values, leaf.dense_shape))
        elif elements.is_a(leaf, "tensorflow", "Tensor"):
            arrays.append(np.asarray(leaf.numpy(), object if leaf.dtype.name == "string" else None))
        elif hasattr(leaf, "__array__") or isinstance(leaf, int | float | str | bytes):
            arrays.append(np.asarray(leaf))
    return arrays


def memory_of(arrays: list[np.ndarray]) -> int:
    """Return the bytes that a cache needs for one element."""
    total = BYTES_PER_TENSOR * len(arrays)
    for array in arrays:
        if array.dtype == object:
            total += sum(len(text) + _BYTES_PER_STRING for text in array.flat if isinstance(text, bytes))
        else:
            total += array.nbytes
    return total


def differing_components(left: Sample, right: Sample) -> set[int]:
    """Return the indices of the arrays that differ in any element. If the lengths differ, all do."""
    if len(left) != len(right):
        return set(range(len((left or right)[0])))
    differing = set()
    for one, other in zip(left, right, strict=True):
        differing |= {index for index, pair in enumerate(zip(one, other, strict=True)) if not _are_equal(*pair)}
    return differing


def same_in_any_order(left: Sample, right: Sample) -> bool:
    return sorted(map(digest, left)) == sorted(map(digest, right))


def digest(arrays: list[np.ndarray]) -> int:
    return hash(tuple((part.shape, *part.flat) if part.dtype == object else part.tobytes() for part in arrays))


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype != object and a.tobytes() == b.tobytes():
        return True
    if a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    # A kernel may add in another order on a batch, so allow rounding at the scale of the values.
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=8 * float(np.finfo(a.dtype).eps) * float(scale), equal_nan=True)
