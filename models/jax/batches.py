"""Nests of arrays whose first axis counts examples, and the few shapes that they are padded to."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import keras
import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.models.step.uneven import Sizes
from dsource.nest import Element, Specs


class Batch(NamedTuple):
    x: Element
    y: Element = None
    weight: Element = None
    seeds: Element = None
    """A key of two words for each example, if the network draws random numbers."""


def as_batch(data: Element) -> Batch:
    """Convert what `fit` hands to a step into dense arrays that agree on the number of examples."""
    x, y, weight = map(_as_arrays, keras.utils.unpack_x_y_sample_weight(data))
    if not nest.flatten(x) or not all(array.ndim for array in nest.flatten((x, y))):
        raise DsourceError("x and y need a first axis that counts examples. Pass a batch.")

    def for_each_example(array: Element) -> Element:
        if array.ndim:
            return array
        return array * np.ones(row_count(x), np.float32)

    weight = jax.tree.map(for_each_example, weight)
    sizes = {len(array) for array in nest.flatten((x, y, weight))}
    if len(sizes) > 1:
        raise DsourceError(f"x, y and sample_weight must hold the same number of examples, but hold {sorted(sizes)}.")
    return Batch(x, y, weight)


def _as_arrays(data: Element) -> Element:
    if data is None:
        return None
    if isinstance(data, dict):
        return {key: _as_arrays(value) for key, value in data.items()}
    # A list of plain numbers is one array.
    if isinstance(data, list | tuple) and any(getattr(leaf, "shape", ()) != () for leaf in nest.flatten(data)):
        if hasattr(data, "_fields"):
            return type(data)(*map(_as_arrays, data))
        return type(data)([_as_arrays(item) for item in data])
    array = densify(data)
    if isinstance(array, jax.Array):
        return array
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        raise DsourceError("JAX takes only numbers. Turn text into token numbers before it reaches the model.")
    return array


def densify(array: Element) -> Element:
    """Return a sparse array as a dense one, and anything else as it is. Refuse a ragged tensor."""
    if isinstance(array, np.ndarray | jax.Array):
        return array
    if elements.is_ragged(array):
        raise DsourceError("Per-example gradients need dense inputs. Pad ragged ones with `.to_tensor()` and a mask.")
    if elements.is_scipy_sparse(array):
        return array.toarray()
    if elements.is_a(array, "jax", "JAXSparse"):
        return array.todense()
    if elements.is_sparse(array):
        values = np.asarray(array.values)
        dense = np.zeros(np.asarray(array.dense_shape), values.dtype)
        dense[tuple(np.asarray(array.indices).T)] = values
        return dense
    return array


def row_count(batch: Element) -> int:
    return len(jax.tree.leaves(batch)[0])


def take_rows(batch: Element, rows: Element) -> Element:
    return jax.tree.map(lambda array: array[rows], batch)


def specs_of(batch: Element, examples: int) -> Specs:
    """Return the shapes and types that JAX gives a batch like this one, with that many examples."""

    def spec(array: Element) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((examples, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(spec, batch)


def signature_of(batch: Batch) -> Hashable:
    """Return what batches have in common if they differ only in their number of examples."""
    arrays, structure = jax.tree.flatten(batch[:3])
    return structure, *((array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays)


def along_examples(values: Element, array: Element) -> Element:
    """Shape one value per example to broadcast against `array`."""
    return values.reshape(-1, *[1] * (array.ndim - 1))


def padded_size(examples: int, expected: int) -> int:
    """Return the least of 1, 3, 5, ... deviations above the expected size that holds a Poisson batch.

    Five batches in six get the first, and all but one in 700 the first two, so a run compiles two or three steps.
    """
    deviation = math.ceil(math.sqrt(expected))
    further = math.ceil((examples - expected - deviation) / (2 * deviation))
    return expected + deviation * (1 + 2 * max(further, 0))


def with_fillers(batch: Batch, size: int) -> Batch:
    """Fill the batch up with copies of its last example, since a loss may refuse zeros. An empty one gets zeros."""

    def filled(array: Element) -> np.ndarray:
        array = np.asarray(array)
        if not len(array):
            return np.zeros((size, *array.shape[1:]), array.dtype)
        return np.concatenate([array, np.repeat(array[-1:], size - len(array), axis=0)])

    if row_count(batch) == size:
        return batch
    return jax.tree.map(filled, batch)


def with_longer_padding(batch: Batch) -> Batch:
    """Pad the tokens of a network that masks padding to a power of two, so that few lengths are compiled."""

    def padded(tokens: Element) -> np.ndarray:
        length = max(16, 2 ** math.ceil(math.log2(tokens.shape[1])))
        return np.pad(tokens, [(0, 0), (0, length - tokens.shape[1]), *[(0, 0)] * (tokens.ndim - 2)])

    return batch._replace(x=jax.tree.map(padded, batch.x))


def groups(keys: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each distinct entry, or row, of `keys`."""
    if not len(keys):
        return []
    _, ids, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return np.split(np.argsort(ids.ravel(), kind="stable"), np.cumsum(counts)[:-1])


def alike_examples(batch: Batch, sizes: Sizes | None, rows: np.ndarray) -> Iterator[Batch]:
    """Yield these rows as batches of one shape each, cut to their own sizes. An empty axis keeps one zero."""
    if sizes is None:
        yield take_rows(batch, rows)
        return
    for members in groups(np.stack(nest.flatten(sizes), axis=1)[rows]):
        alike = take_rows(batch, rows[members])
        cut = []
        for array, own_sizes in zip(nest.flatten(alike[:3]), sizes, strict=True):
            slices = [slice(None)] * array.ndim
            for axis, own in own_sizes.items():
                slices[axis] = slice(max(own[rows[members[0]]], 1))
            cut.append(array[tuple(slices)])
        x, y, weight = nest.pack_as(alike[:3], cut)
        yield Batch(x, y, weight, alike.seeds)
