"""Elements of a data set, whichever library made them. Nothing here imports a library that the data does not use."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Batch, Element
from dsource.reading import pulsing


def is_a(value: object, package: str, *names: str) -> bool:
    """Return `isinstance` for a class of a package that may not be imported, or installed."""
    return any(cls.__name__ in names and cls.__module__.startswith(package) for cls in type(value).__mro__)


def is_tf_dataset(value: object) -> bool:
    return is_a(value, "tensorflow", "DatasetV2")


def is_py_dataset(value: object) -> bool:
    return is_a(value, "keras", "PyDataset")


def is_ragged(value: object) -> bool:
    return is_a(value, "tensorflow", "RaggedTensor")


def is_sparse(value: object) -> bool:
    return is_a(value, "tensorflow", "SparseTensor")


def is_scipy_sparse(value: object) -> bool:
    return is_a(value, "scipy", "_spbase")


def to_array(leaf: Element) -> Element:
    """Return a NumPy array, with text as objects. Ragged and sparse values stay as they are."""
    if isinstance(leaf, np.ndarray) or is_ragged(leaf) or is_sparse(leaf) or is_scipy_sparse(leaf):
        return leaf
    if is_a(leaf, "torch", "Tensor"):
        leaf = leaf.detach().cpu()
        if leaf.is_floating_point() and str(leaf.dtype) not in ("torch.float16", "torch.float32", "torch.float64"):
            leaf = leaf.float()  # NumPy has no bfloat16 or float8, and float32 holds each of their values.
    if callable(getattr(leaf, "numpy", None)):
        leaf = leaf.numpy()
    if isinstance(leaf, bytes | str):
        return np.asarray(leaf, object)  # NumPy's own string types drop trailing zero bytes.
    return np.asarray(leaf)


def to_numpy(element: Element, keeps: Callable[[Element], bool] | None = None) -> Element:
    """Return the element with arrays for leaves. A list of parts becomes a tuple, and a list of numbers an array.

    The leaves that `keeps` accepts stay as they are.
    """
    if isinstance(element, list) and not _is_flat_list(element):
        element = tuple(element)
    if keeps:
        return nest.map_structure(lambda leaf: leaf if keeps(leaf) else to_array(leaf), _lists_as_arrays(element))
    return nest.map_structure(to_array, _lists_as_arrays(element))


def unpack(element: Element) -> tuple[Element, Element, Element]:
    """Return the features, labels and weights, with None for the absent."""
    if isinstance(element, tuple | list) and 1 <= len(element) <= 3:
        features, labels, weights = (*element, None, None)[:3]
        return features, labels, weights
    return element, None, None


def pack(features: Element, labels: Element = None, weights: Element = None) -> Element:
    if weights is not None:
        return features, labels, weights
    if labels is not None:
        return features, labels
    if isinstance(features, tuple | list):  # Bare, it would read as features and labels.
        return (features,)
    return features


def shape_of(leaf: Element) -> tuple[int | None, ...]:
    """Return a value's shape, with None for ragged dimensions."""
    if is_sparse(leaf):
        return tuple(leaf.dense_shape.numpy().tolist())
    return tuple(leaf.shape)


def batch_length(element: Element) -> int | None:
    """Return the first dimension that all leaves share, or None if they share none and so cannot be a batch."""
    lengths = {shape_of(leaf)[:1] for leaf in nest.flatten(element)}
    if len(lengths) != 1 or () in lengths:
        return None
    return lengths.pop()[0]


def examples_in(batch: Batch) -> Iterator[Element]:
    """Yield the examples of a NumPy batch. An element that cannot be a batch is its own only example."""
    length = batch_length(batch)
    if length is None:
        yield batch
        return
    leaves = nest.flatten(batch)
    for index in range(length):
        yield nest.pack_as(batch, [_row(leaf, index) for leaf in leaves])


def first_elements(data: Iterable[Element], count: int) -> Iterator[Element]:
    """Yield up to `count` elements as NumPy. Data that can be read only once keeps them for its next reader."""
    if not hasattr(data, "look_ahead"):
        yield from map(to_numpy, pulsing(itertools.islice(data, count)))
        return
    for position in range(count):
        ahead = data.look_ahead(position + 1)
        if len(ahead) <= position:
            return
        yield ahead[position]


def peek(data: Iterable[Element], count: int = 1) -> list[Element]:
    """Return the first elements, as NumPy. An empty data set is an error."""
    found = list(first_elements(data, count))
    if not found:
        raise empty_error()
    return found


def empty_error() -> DsourceError:
    return DsourceError(
        "The data set is empty. Check its file pattern and any filter, skip or take, and that drop_remainder "
        "leaves a whole batch."
    )


def _row(leaf: Element, index: int) -> Element:
    if is_sparse(leaf):
        import tensorflow as tf

        inside = leaf.indices[:, 0] == index
        return tf.SparseTensor(leaf.indices[inside][:, 1:], leaf.values[inside], leaf.dense_shape[1:])
    if is_scipy_sparse(leaf):
        return leaf.tocsr()[[index]].toarray()[0]
    return to_array(leaf[index])


def _is_flat_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, int | float | str | bytes) for v in value)


def _lists_as_arrays(value: Element) -> Element:
    if _is_flat_list(value):
        if isinstance(value[0], str | bytes):
            return np.asarray(value, object)
        return np.asarray(value)
    if isinstance(value, Mapping):
        return {key: _lists_as_arrays(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_lists_as_arrays, value))
    return value
