"""Batches of examples that differ in shape.

Padding to the longest would let one example change the gradients of all the others, unless a mask hid it completely.
So the padding here only carries the examples to the step, which cuts it off again before the network sees them.
Only a network that is known to mask it gets the padded batch, which is faster.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import layers

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element

Sizes: TypeAlias = tuple[dict[int, Element], ...]
"""For each leaf of a batch, and each of its axes on which the examples differ, every example's own size."""
# Exact classes, since a subclass may treat masks in any way.
_RECURRENT = (layers.LSTM, layers.GRU, layers.SimpleRNN)


class Uneven(NamedTuple):
    """A step must compute each example's gradient on that example cut to its `sizes`, unless `masks_padding`."""

    padded: Element
    sizes: Sizes


class Grouped(NamedTuple):
    """A batch, perhaps `Uneven`, whose rows with the same number are one unit: their mean gradient is clipped."""

    rows: Element
    numbers: Element


def join_examples(examples: Sequence[Element], usual: Element) -> Element:
    """Return batches of one as a single batch, which is `Uneven` unless all are shaped like the batch `usual`."""
    columns = zip(*map(nest.flatten, examples), strict=True)
    joined = []
    sizes: list[dict[int, Element]] = []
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


def masks_padding(network: keras.Layer, sizes: Sizes) -> bool:
    """Return whether zeros after an example's tokens are known to change nothing, in a batch with these sizes.

    That holds if a masking embedding leads to a mean or a recurrent layer's last output, through layers that keep the
    padded positions apart from the others. A test on made-up inputs could not show that for every length.
    """
    if type(network) is not keras.Sequential or set(sizes[0]) != {1} or any(sizes[1:]):
        return False
    return hides_padding(network.layers)


def hides_padding(chain: Sequence[keras.Layer]) -> bool:
    """Return whether zeros after the tokens are known to change nothing in layers that are called one after another."""
    first, *others = chain
    if type(first) is not layers.Embedding or not first.mask_zero or first.activity_regularizer:
        return False
    for layer in others:
        if layer.activity_regularizer:
            return False
        if type(layer) is layers.GlobalAveragePooling1D:
            return layer.data_format == "channels_last" and not layer.keepdims
        if _gives_last_output(layer):
            return True
        if not _treats_positions_apart(layer):
            return False
    return False


def _gives_last_output(layer: keras.Layer) -> bool:
    """Return whether the layer is recurrent and returns no sequence, on which Keras 3.16 would leave no mask."""
    if type(layer) is layers.Bidirectional:
        return _gives_last_output(layer.forward_layer) and _gives_last_output(layer.backward_layer)
    return type(layer) in _RECURRENT and not layer.return_sequences and not layer.zero_output_for_mask


def _treats_positions_apart(layer: keras.Layer) -> bool:
    if not layer.supports_masking:
        return False
    if type(layer) is layers.LayerNormalization:
        return set(np.ravel(layer.axis)) <= {-1, 2}
    if type(layer) is layers.Dense:
        return getattr(layer.activation, "__module__", "").startswith("keras.")
    return type(layer) is layers.Dropout
