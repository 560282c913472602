"""Elements as flat lists of arrays, and comparing samples of them."""

from typing import Any

import numpy as np

from dsource import nest
from dsource.elements import is_a

Element = list[np.ndarray]
Sample = list[Element]
# What tf.data spends on holding one tensor or one string, beyond its values.
BYTES_PER_TENSOR = 160
_BYTES_PER_STRING = 24


def as_arrays(element: Any) -> Element:
    """A ragged or sparse value gives several arrays. A component that is itself a dataset gives none."""
    arrays = []
    for leaf in nest.flatten(element):
        if is_a(leaf, "tensorflow", "RaggedTensor"):
            arrays += as_arrays((leaf.flat_values, *leaf.nested_row_splits))
        elif is_a(leaf, "tensorflow", "SparseTensor"):
            arrays += as_arrays((leaf.indices, leaf.values, leaf.dense_shape))
        elif hasattr(leaf, "__array__"):
            value = leaf.numpy() if is_a(leaf, "tensorflow", "Tensor") else leaf
            arrays.append(np.asarray(value, object if isinstance(value, bytes) else None))
    return arrays


def bytes_of(element: Element) -> int:
    """The memory that a cache needs for it."""
    strings = [text for array in element if array.dtype == object for text in array.flat if isinstance(text, bytes)]
    values = sum(array.nbytes for array in element if array.dtype != object) + sum(map(len, strings))
    return values + BYTES_PER_TENSOR * len(element) + _BYTES_PER_STRING * len(strings)


def differing_components(left: Sample, right: Sample) -> set[int]:
    """The indices of the arrays that differ in any element. If the lengths differ, all do."""
    if len(left) != len(right):
        return set(range(len([*left, *right][0])))
    return {
        index
        for one, other in zip(left, right, strict=True)
        for index, (a, b) in enumerate(zip(one, other, strict=True))
        if not _same(a, b)
    }


def same_in_any_order(left: Sample, right: Sample) -> bool:
    def values(element: Element) -> int:
        return hash(tuple((part.shape, *part.flat) if part.dtype == object else part.tobytes() for part in element))

    return sorted(map(values, left)) == sorted(map(values, right))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype != object and a.tobytes() == b.tobytes():
        return True
    if a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    # A kernel may add in another order on a batch, so allow rounding at the scale of the values.
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=8 * float(np.finfo(a.dtype).eps) * float(scale), equal_nan=True)
