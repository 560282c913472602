"""Batches of examples that differ in shape.

Padding to the longest would let one example change the gradients of all the others, unless a mask hid it completely.
So the padding here only carries the examples to the step, which cuts it off again before the network sees them.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element

Sizes: TypeAlias = tuple[dict[int, Element], ...]
"""For each leaf of a batch, and each of its axes on which the examples differ, every example's own size."""


class Uneven(NamedTuple):
    """A step must compute each example's gradient on that example cut to its `sizes`."""

    padded: Element
    sizes: Sizes


def join_examples(examples: Sequence[Element], usual: Element) -> Element:
    """Return batches of one as a single batch, which is `Uneven` unless all are shaped like the batch `usual`."""
    columns = zip(*map(nest.flatten, examples), strict=True)
    joined, sizes = [], []
    for arrays, like in zip(columns, nest.flatten(usual), strict=True):
        if all(array.shape == like.shape for array in arrays):
            joined.append(np.concatenate(arrays))
            sizes.append({})
            continue
        if any(array.ndim != like.ndim for array in arrays):
            raise DsourceError(
                f"Examples must have the same number of axes, but some have more or fewer than {like.ndim - 1}."
            )
        shapes = np.array([array.shape for array in arrays], np.int32)
        joined.append(_pad_to_largest(arrays, shapes.max(axis=0)[1:], like.dtype))
        sizes.append(
            {axis: shapes[:, axis] for axis in range(like.ndim) if (shapes[:, axis] != like.shape[axis]).any()}
        )
    batch = nest.pack_as(usual, joined)
    if any(sizes):
        return Uneven(batch, tuple(sizes))
    return batch


def _pad_to_largest(arrays: Sequence[np.ndarray], largest: np.ndarray, dtype: np.dtype) -> np.ndarray:
    padded = np.zeros((len(arrays), *np.maximum(largest, 1)), dtype)
    if dtype.kind in "OSU":
        padded = np.full(padded.shape, b"", object)
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape[1:]))] = array[0]
    return padded
