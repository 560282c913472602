"""Tensors whose first axis counts examples, and nests of them. A leaf of a nest may be None."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.step.uneven import Sizes, Uneven
from dsource.nest import Element, Specs

Size: TypeAlias = int | tf.Tensor


class Batch(NamedTuple):
    x: Element
    y: Element = None
    weight: Element = None
    seeds: tf.Tensor | None = None
    """Shape (examples, 2), if the network draws random numbers."""
    counted: tf.Tensor | None = None
    """Which rows enter a clipped sum, if some only fill the batch up."""
    sizes: Sizes | None = None
    """The examples' own sizes in the leaves of `x`, `y` and `weight`, if those are padded."""
    groups: tf.Tensor | None = None
    """Each row's microbatch, while the batch is being cut into pieces."""


def as_batch(data: Element) -> Batch:
    """Convert what `fit` hands to a step into dense tensors that agree on the number of examples."""
    if isinstance(data, Batch):
        return data
    if isinstance(data, Uneven):
        return as_batch(data.padded)._replace(sizes=data.sizes)
    x, y, weight = map(_as_tensors, keras.utils.unpack_x_y_sample_weight(data))
    if not leaves(x) or not all(tensor.shape.rank for tensor in leaves((x, y))):
        raise DsourceError("x and y need a known rank and a first axis that counts examples. Pass a batch.")
    weight = map_leaves(lambda tensor: tensor if tensor.shape.rank else tf.fill([row_count(x)], tensor), weight)
    sizes = {tensor.shape[0] for tensor in leaves((x, y, weight))} - {None}
    if len(sizes) > 1:
        raise DsourceError(f"x, y and sample_weight must hold the same number of examples, but hold {sorted(sizes)}.")
    return Batch(x, y, weight)


def _as_tensors(data: Element) -> Element:
    if data is None:
        return None
    if isinstance(data, dict):
        return {key: _as_tensors(value) for key, value in data.items()}
    # A list of plain numbers is one tensor.
    if isinstance(data, list | tuple) and any(getattr(leaf, "shape", ()) != () for leaf in leaves(data)):
        if hasattr(data, "_fields"):
            return type(data)(*map(_as_tensors, data))
        return type(data)([_as_tensors(item) for item in data])
    return tf.convert_to_tensor(densify(data))


def densify(array: Element) -> Element:
    """Return a sparse tensor as a dense one, and anything else as it is. Refuse a ragged tensor."""
    if isinstance(array, tf.RaggedTensor):
        raise DsourceError("Per-example gradients need dense inputs. Pad ragged ones with `.to_tensor()` and a mask.")
    if isinstance(array, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(array))
    return array


def map_leaves(function: Callable[..., Element], *nests: Element) -> Element:
    """Apply `function` to the leaves that are not None. It keeps the type of a mapping, by which Keras pairs losses."""
    return tf.nest.map_structure(lambda *items: None if items[0] is None else function(*items), *nests)


def leaves(nest: Element) -> list[Element]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def with_leaves(nest: Element, new_leaves: Iterable[Element]) -> Element:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), nest)


def row_count(nest: Element) -> Size:
    return dims(leaves(nest)[0])[0]


def slice_rows(nest: Element, start: Size, stop: Size) -> Element:
    return map_leaves(lambda tensor: tensor[start:stop], nest)


def gather_rows(nest: Element, rows: tf.Tensor) -> Element:
    return map_leaves(lambda tensor: tf.gather(tensor, rows), nest)


def blank_rows(nest: Element, examples: Size) -> Element:
    return map_leaves(lambda tensor: tf.zeros([examples, *dims(tensor)[1:]], tensor.dtype), nest)


def append_blanks(nest: Element, examples: Size) -> Element:
    return map_leaves(lambda *parts: tf.concat(parts, 0), nest, blank_rows(nest, examples))


def specs_of(nest: Element, examples: int | None = None) -> Specs:
    """Return the signature of batches like this one, with that many examples or any number."""
    return map_leaves(lambda tensor: tf.TensorSpec([examples, *tensor.shape[1:]], tensor.dtype), nest)


def signature_of(batch: Batch) -> Batch:
    """Return the specs of `x`, `y` and `weight`, open on the axes along which the examples differ."""
    specs = specs_of(batch[:3])
    if batch.sizes is None:
        return Batch(*specs)
    opened = []
    for spec, sizes in zip(leaves(specs), batch.sizes, strict=True):
        shape = spec.shape.as_list()
        for axis in sizes:
            shape[axis] = None
        opened.append(tf.TensorSpec(shape, spec.dtype))
    return Batch(*with_leaves(specs, opened))


def cut_to_largest(batch: Batch) -> Batch:
    """Cut off the padding that all the examples have. An empty axis keeps one zero, since many ops need an entry."""
    if batch.sizes is None:
        return batch
    cut = []
    for tensor, sizes in zip(leaves(batch[:3]), batch.sizes, strict=True):
        slices = [slice(None)] * tensor.shape.rank
        for axis, own in sizes.items():
            slices[axis] = slice(tf.maximum(tf.reduce_max(own), 1))
        cut.append(tensor[tuple(slices)])
    x, y, weight = with_leaves(batch[:3], cut)
    return batch._replace(x=x, y=y, weight=weight, sizes=None)


def has_fixed_examples(nest: Element) -> bool:
    return all(tensor.shape[1:].is_fully_defined() for tensor in leaves(nest))


def dims(tensor: tf.Tensor, start: int = 0) -> list[Size]:
    """Return the shape from the axis `start` on, with Python integers wherever they are known."""
    if tensor.shape[start:].is_fully_defined():
        return tensor.shape[start:].as_list()
    dynamic = tf.unstack(tf.shape(tensor))
    return [dynamic[axis] if size is None else size for axis, size in enumerate(tensor.shape)][start:]


def reshape(tensor: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
    """Reshape, writing a lone unknown size as -1, which spares the ops that would compute it."""
    unknown = [axis for axis, size in enumerate(shape) if tf.is_tensor(size)]
    if len(unknown) == 1:
        shape = [*shape[: unknown[0]], -1, *shape[unknown[0] + 1 :]]
    return tf.reshape(tensor, shape)


def merge_axes(tensor: tf.Tensor, *counts: int) -> tf.Tensor:
    """Reshape to one axis per count, each the product of that many neighbouring axes."""
    if all(count == 1 for count in counts):
        return tensor
    known = iter(tensor.shape)
    merged = [tf.TensorShape([next(known) for _ in range(count)]).num_elements() for count in counts]
    if merged.count(None) <= 1:
        return tf.reshape(tensor, [-1 if size is None else size for size in merged])
    sizes = iter(dims(tensor))
    return reshape(tensor, [math.prod(next(sizes) for _ in range(count)) for count in counts])


def along_examples(values: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Shape one value per example to broadcast against `tensor`."""
    return tf.reshape(values, [-1] + [1] * (tensor.shape.rank - 1))


def sum_of_squares(tensor: tf.Tensor, start: int = 1) -> tf.Tensor:
    """Return the sum of squares over the axes from `start` on, in one pass with no squared copy of the tensor."""
    axes = list(range(start, tensor.shape.rank))
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context():
        # XLA fuses these two, and in older versions lacks the one op.
        return tf.reduce_sum(tf.square(tensor), axes)
    return tf.square(tf.math.reduce_euclidean_norm(tensor, axes))
