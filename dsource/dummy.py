"""Made-up elements that a model accepts as it would real ones."""

import dataclasses
import math
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.spec import Spec, as_specs

# With no data to look at, a dimension that varies gets a size that survives a few convolutions and poolings.
_UNKNOWN_SIZE = 32
# Far below float16's greatest value, and still so when squared in float32.
_TAME = 1e4
_SPARSE_VALUES_PER_ROW = 4


def dummy_inputs(specs: Any) -> Any:
    """A dummy element for any nest of `Spec`, TensorFlow tensor specs or `keras.InputSpec`.

    Leaves are NumPy arrays, or TensorFlow's types if ragged or sparse. Values keep to a spec's range or classes.
    Without either, floats lie in [0, 1) and integers are 0 or 1, which every vocabulary and set of classes has.
    """
    rng = np.random.default_rng(0)
    specs = as_specs(specs)
    # Leaves of one batch must agree on its size, also where only some of them state it.
    stated = {spec.shape[0] for spec in nest.flatten(specs) if spec.shape and spec.shape[0] is not None}
    rows = stated.pop() if len(stated) == 1 and all(spec.shape for spec in nest.flatten(specs)) else _UNKNOWN_SIZE
    return nest.map_structure(lambda spec: _from_spec(spec, rows, rng), specs)


def dummy_like(batch: Any) -> Any:
    """A dummy element with the structure, shapes and dtypes of a real batch.

    It is remixed from the batch's own values, because only those are known to suit the model: ids stay among the
    ids seen in their column, padding, masks and one-hot rows stay in place, and strings can still be parsed.
    """
    rng = np.random.default_rng(0)
    return nest.map_structure(lambda leaf: _remix_leaf(leaf, rng), elements.to_numpy(batch))


def _from_spec(spec: Spec, rows: int, rng: np.random.Generator) -> Any:
    shape = tuple(size if size is not None else _UNKNOWN_SIZE if axis else rows for axis, size in enumerate(spec.shape))
    if spec.layout == "dense":
        return _values(spec, shape, rng)
    import tensorflow as tf

    if spec.layout == "sparse":
        count = min(math.prod(shape), _SPARSE_VALUES_PER_ROW * (shape[0] if len(shape) > 1 else 1))
        places = np.sort(rng.choice(math.prod(shape), count, replace=False))
        values = _values(dataclasses.replace(spec, shape=()), (count,), rng)
        return tf.SparseTensor(np.stack(np.unravel_index(places, shape), axis=1), _to_tensor(values), shape)
    last_ragged = max((axis for axis, size in enumerate(spec.shape) if axis and size is None), default=0)
    count, partitions = shape[0], []
    for size in spec.shape[1 : last_ragged + 1]:
        lengths = rng.integers(1, 9, count) if size is None else np.full(count, size)
        partitions.append((size, lengths))
        count = int(lengths.sum())
    ragged = _to_tensor(_values(spec, (count, *shape[last_ragged + 1 :]), rng))
    for size, lengths in reversed(partitions):
        if size is None:
            ragged = tf.RaggedTensor.from_row_lengths(ragged, lengths)
        else:
            ragged = tf.RaggedTensor.from_uniform_row_length(ragged, size, nrows=len(lengths))
    return ragged if partitions else ragged.numpy()


def _to_tensor(values: np.ndarray) -> Any:
    import tensorflow as tf

    return tf.constant(values, tf.as_dtype(values.dtype))


def _values(spec: Spec, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if spec.dtype.kind == "O":
        words = [name.encode() for name in spec.class_names or ("lorem ipsum", "dolor sit amet")]
        return np.asarray(np.array(words, object)[rng.integers(len(words), size=shape)], object)
    if spec.class_names is not None:
        classes = len(spec.class_names)
        if spec.one_hot:
            return (rng.integers(classes, size=(*shape[:-1], 1)) == np.arange(classes)).astype(spec.dtype)
        return rng.integers(classes, size=shape).astype(spec.dtype)
    low, high = spec.value_range or (0, 1)
    if spec.dtype.kind in "biu":
        return _integers(low, high, spec.dtype, shape, rng)
    if max(abs(low), abs(high)) > _TAME:
        # The tamest stretch of a wide range is the one nearest zero.
        nearest = min(max(0.0, low), high)
        low, high = max(low, nearest - 1), min(high, nearest + 1)
    margin = (high - low) / 100  # Rounding to a short float must not leave the range.
    return np.asarray(rng.uniform(low + margin, high - margin, shape)).astype(spec.dtype)


def _integers(low: float, high: float, dtype: np.dtype, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    least, greatest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low == -math.inf:
        low = min(0, high)
    if high == math.inf:
        high = max(1, low)
    first, last = max(math.ceil(low), least), min(math.floor(high), greatest)
    if first > last:
        raise DsourceError(f"No {dtype} lies between {low} and {high}. Correct the spec's value_range or dtype.")
    return rng.integers(first, last, shape, dtype=dtype, endpoint=True)


def _remix_leaf(leaf: Any, rng: np.random.Generator) -> Any:
    if elements.is_ragged(leaf):
        return leaf.with_flat_values(_to_tensor(_remix(leaf.flat_values.numpy(), rng)))
    if elements.is_sparse(leaf):
        return leaf.with_values(_to_tensor(_finite(leaf.values.numpy())))
    return leaf.copy() if elements.is_scipy_sparse(leaf) else _remix(leaf, rng)


def _finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuOSUTmM":
        return values.copy()
    finite = np.isfinite(values)
    return np.where(finite, values, values[finite][0] if finite.any() else 0).astype(values.dtype)


def _remix(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = _finite(values)
    if values.ndim == 0 or values.size == 0 or values.dtype.kind in "bOSUTmM":
        return values
    others = values[rng.permutation(len(values))]
    if values.dtype.kind in "iu" or (values.dtype.kind != "c" and np.array_equal(values, np.floor(values))):
        # Zero and below mean padding, a mask, the cold part of a one-hot row, or a label to ignore.
        return np.where((values > 0) & (others > 0), others, values)
    # A blend of two examples keeps each column's range, the order of a box's corners, and probabilities that sum to 1.
    return (values / 2 + others / 2).astype(values.dtype)
