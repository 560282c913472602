"""Made-up elements that a model accepts as it would real ones."""

import dataclasses
import math

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.nest import Batch, Element, Specs
from dsource.spec import Spec, as_specs

# With no data to look at, a dimension that varies gets a size that survives a few convolutions and poolings.
_UNKNOWN_SIZE = 32
# Far below float16's greatest value, and still so when squared in float32.
_TAME = 1e4
_SPARSE_VALUES_PER_ROW = 4


def dummy_inputs(specs: Specs) -> Element:
    """Return a dummy element for any nest of `Spec`, TensorFlow tensor specs or `keras.InputSpec`.

    Leaves are NumPy arrays, or TensorFlow's types if ragged or sparse. Values keep to a spec's range or classes.
    Without either, floats lie in [0, 1) and integers are 0 or 1, which every vocabulary and set of classes has.
    """
    rng = np.random.default_rng(0)
    specs = as_specs(specs)
    # Leaves of one batch must agree on its size, also where only some of them state it.
    shapes = [spec.shape for spec in nest.flatten(specs)]
    stated = {shape[0] for shape in shapes if shape} - {None}
    rows = _UNKNOWN_SIZE
    if len(stated) == 1 and all(shapes):
        rows = stated.pop()
    return nest.map_structure(lambda spec: _from_spec(spec, rows, rng), specs)


def dummy_like(batch: Batch) -> Element:
    """Return a dummy element with the structure, shapes and dtypes of a real batch.

    It is remixed from the batch's own values, because only those are known to suit the model: ids stay among the
    ids seen in their column, padding, masks and one-hot rows stay in place, and strings can still be parsed.
    """
    rng = np.random.default_rng(0)
    return nest.map_structure(lambda leaf: _remix_leaf(leaf, rng), elements.to_numpy(batch))


def dummy_example(sample: list[Element]) -> Element:
    """Return a dummy element remixed from several single examples."""

    def remix(first: Element, *others: Element) -> Element:
        if not isinstance(first, np.ndarray):
            return dummy_like(first)
        alike = [leaf for leaf in (first, *others) if leaf.shape == first.shape]
        return dummy_like(np.stack(alike))[0, ...]

    return nest.map_structure(remix, *sample)


def specs_suffice(specs: Specs) -> bool:
    """Return whether `dummy_inputs` can make an element that suits the model from these specs alone."""
    for label in nest.flatten(elements.unpack(specs)[1]):
        may_be_one_hot = label.class_names is None and len(label.shape) > 0 and label.dtype.kind == "f"
        if may_be_one_hot:
            return False
    leaves = nest.flatten(specs)
    return all(None not in spec.shape and spec.layout == "dense" and spec.dtype.kind != "O" for spec in leaves)


def within_range(spec: Spec, leaf: Element) -> Element:
    """Return the dummy leaf, or a new one if it leaves the range that its spec declares."""
    if spec.layout != "dense" or spec.value_range is None:
        return leaf
    if np.all((leaf >= spec.value_range[0]) & (leaf <= spec.value_range[1])):
        return leaf
    return dummy_inputs(dataclasses.replace(spec, shape=leaf.shape))


def repeated_to_size(batch: Batch, batch_size: int) -> Element:
    """Return the only batch of a short data set, repeated up to the size that was asked for."""
    length = elements.batch_length(batch)
    if not length or length >= batch_size:
        return batch
    rows = np.arange(batch_size) % length

    def gather(leaf: Element) -> Element:
        if isinstance(leaf, np.ndarray):
            return leaf[rows]
        if elements.is_scipy_sparse(leaf):
            return leaf.tocsr()[rows]
        import tensorflow as tf

        if elements.is_ragged(leaf):
            return tf.gather(leaf, rows)
        repeated = tf.sparse.concat(0, [leaf] * math.ceil(batch_size / length))
        return tf.sparse.slice(repeated, [0] * leaf.shape.rank, [batch_size, *elements.shape_of(leaf)[1:]])

    return nest.map_structure(gather, batch)


def _from_spec(spec: Spec, rows: int, rng: np.random.Generator) -> Element:
    defaults = [rows, *[_UNKNOWN_SIZE] * len(spec.shape)]
    shape = tuple(default if size is None else size for size, default in zip(spec.shape, defaults, strict=False))
    if spec.layout == "sparse":
        return _sparse(spec, shape, rng)
    if spec.layout == "ragged" and None in spec.shape[1:]:
        return _ragged(spec, shape, rng)
    return _values(spec, shape, rng)


def _sparse(spec: Spec, shape: tuple[int, ...], rng: np.random.Generator) -> Element:
    import tensorflow as tf

    rows = math.prod(shape[:-1][:1])
    count = min(math.prod(shape), _SPARSE_VALUES_PER_ROW * rows)
    places = np.sort(rng.choice(math.prod(shape), count, replace=False))
    values = _values(dataclasses.replace(spec, shape=()), (count,), rng)
    return tf.SparseTensor(np.stack(np.unravel_index(places, shape), axis=1), _to_tensor(values), shape)


def _ragged(spec: Spec, shape: tuple[int, ...], rng: np.random.Generator) -> Element:
    import tensorflow as tf

    last_ragged = max(axis for axis, size in enumerate(spec.shape) if size is None)
    count = shape[0]
    partitions = []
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
    return ragged


def _to_tensor(values: np.ndarray) -> Element:
    import tensorflow as tf

    return tf.constant(values, tf.as_dtype(values.dtype))


def _values(spec: Spec, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if spec.dtype.kind == "O":
        words = [name.encode() for name in spec.class_names or ("lorem ipsum", "dolor sit amet")]
        return np.asarray(np.array(words, object)[rng.integers(len(words), size=shape)], object)
    if spec.class_names is not None:
        classes = len(spec.class_names)
        if spec.one_hot or spec.multi_hot:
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
    least, greatest = 0, 1
    if dtype.kind != "b":
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    if low == -math.inf:
        low = min(0, high)
    if high == math.inf:
        high = max(1, low)
    first, last = max(math.ceil(low), least), min(math.floor(high), greatest)
    if first > last:
        raise DsourceError(f"No {dtype} lies between {low} and {high}. Correct the spec's value_range or dtype.")
    return rng.integers(first, last, shape, dtype=dtype, endpoint=True)


def _remix_leaf(leaf: Element, rng: np.random.Generator) -> Element:
    if elements.is_ragged(leaf):
        return leaf.with_flat_values(_to_tensor(_remix(leaf.flat_values.numpy(), rng)))
    if elements.is_sparse(leaf):
        return leaf.with_values(_to_tensor(_finite(leaf.values.numpy())))
    if elements.is_scipy_sparse(leaf):
        return leaf.copy()
    return _remix(leaf, rng)


def _finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuOSUTmM":
        return values.copy()
    finite = np.isfinite(values)
    filler = next(iter(values[finite]), 0)
    return np.where(finite, values, filler).astype(values.dtype)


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
