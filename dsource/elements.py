"""Elements of a data set, whichever library made them. Nothing here imports a library that the data does not use."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dsource import nest
from dsource.errors import DsourceError


def is_a(value: Any, package: str, *names: str) -> bool:
    """`isinstance` for a class of a package that may not be imported, or installed."""
    return any(cls.__name__ in names and cls.__module__.startswith(package) for cls in type(value).__mro__)


def is_tf_dataset(value: Any) -> bool:
    return is_a(value, "tensorflow", "DatasetV2")


def is_py_dataset(value: Any) -> bool:
    return is_a(value, "keras", "PyDataset")


def is_ragged(value: Any) -> bool:
    return is_a(value, "tensorflow", "RaggedTensor")


def is_sparse(value: Any) -> bool:
    return is_a(value, "tensorflow", "SparseTensor")


def is_scipy_sparse(value: Any) -> bool:
    return is_a(value, "scipy", "_spbase")


def to_array(leaf: Any) -> Any:
    """A NumPy array, with text as objects. Ragged and sparse values stay as they are."""
    if isinstance(leaf, np.ndarray) or is_ragged(leaf) or is_sparse(leaf) or is_scipy_sparse(leaf):
        return leaf
    if is_a(leaf, "torch", "Tensor"):
        leaf = leaf.detach().cpu()
    if callable(getattr(leaf, "numpy", None)):
        leaf = leaf.numpy()
    # NumPy's own string types drop trailing zero bytes.
    return np.asarray(leaf, dtype=object if isinstance(leaf, bytes | str) else None)


def to_numpy(element: Any) -> Any:
    """An element with arrays for leaves. A list of its parts becomes a tuple, and a list of numbers an array."""
    if isinstance(element, list) and not _is_flat_list(element):
        element = tuple(element)
    return nest.map_structure(to_array, _lists_as_arrays(element))


def unpack(element: Any) -> tuple[Any, Any, Any]:
    """Features, labels and weights, with None for the absent."""
    if isinstance(element, tuple | list) and 1 <= len(element) <= 3:
        features, labels, weights = (*element, None, None)[:3]
        return features, labels, weights
    return element, None, None


def pack(features: Any, labels: Any = None, weights: Any = None) -> Any:
    if weights is not None:
        return features, labels, weights
    if labels is not None:
        return features, labels
    # A bare tuple of features would read as features and labels.
    return (features,) if isinstance(features, tuple | list) else features


def shape_of(leaf: Any) -> tuple[int | None, ...]:
    """A value's shape, with None for ragged dimensions."""
    return tuple(leaf.dense_shape.numpy().tolist()) if is_sparse(leaf) else tuple(leaf.shape)


def batch_length(element: Any) -> int | None:
    """The first dimension that all leaves share, or None if they share none and so cannot be a batch."""
    lengths = {shape_of(leaf)[:1] for leaf in nest.flatten(element)}
    return lengths.pop()[0] if len(lengths) == 1 and () not in lengths else None


def examples_in(batch: Any) -> Iterator[Any]:
    """The examples of a NumPy batch. An element that cannot be a batch is its own only example."""
    length = batch_length(batch)
    if length is None:
        yield batch
        return
    rows = [_rows(leaf, length) for leaf in nest.flatten(batch)]
    for leaves in zip(*rows, strict=True):
        yield nest.pack_as(batch, leaves)


def peek(data: Iterable[Any], count: int = 1) -> list[Any]:
    """The first elements, as NumPy. An empty data set is an error."""
    first = data.look_ahead(count) if hasattr(data, "look_ahead") else itertools.islice(data, count)
    elements = [to_numpy(element) for element in first]
    if not elements:
        raise empty_error()
    return elements


def empty_error() -> DsourceError:
    return DsourceError(
        "The data set is empty. Check its file pattern and any filter, skip or take, and that drop_remainder "
        "leaves a whole batch."
    )


def _rows(leaf: Any, length: int) -> Iterator[Any]:
    for index in range(length):
        if is_sparse(leaf):
            import tensorflow as tf

            inside = leaf.indices[:, 0] == index
            yield tf.SparseTensor(leaf.indices[inside][:, 1:], leaf.values[inside], leaf.dense_shape[1:])
        elif is_scipy_sparse(leaf):
            yield leaf.tocsr()[[index]].toarray()[0]
        else:
            yield to_array(leaf[index])


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, int | float | str | bytes) for v in value)


def _lists_as_arrays(value: Any) -> Any:
    if _is_flat_list(value):
        return np.asarray(value, dtype=object if isinstance(value[0], str | bytes) else None)
    if isinstance(value, Mapping):
        return {key: _lists_as_arrays(part) for key, part in value.items()}
    return type(value)(map(_lists_as_arrays, value)) if type(value) in (tuple, list) else value
