"""Sums of gradients, and adding them up over pieces of a batch, so that memory follows the piece."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from dsource.models.tensorflow import batches
from dsource.models.tensorflow.batches import Batch, Size, leaves, map_leaves, row_count, slice_rows, with_leaves
from dsource.models.tensorflow.graphs import Traced
from dsource.nest import Element

Sum: TypeAlias = tf.Tensor | tf.IndexedSlices | None
"""One variable's summed gradients. None if the loss does not depend on it."""


class Result(NamedTuple):
    sums: list[Sum]
    """Added up over the pieces."""
    rows: Element
    """A nest with a row per example, joined over the pieces."""


def dense_sum(total: Sum, variable: keras.Variable) -> tf.Tensor:
    if total is None:
        return tf.zeros(variable.shape, variable.dtype)
    if isinstance(total, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(total.values, total.indices, variable.shape[0])
    return total


def scale_sums(totals: list[Sum], factor: tf.Tensor) -> list[Sum]:
    return _map_values(lambda values: values * tf.cast(factor, values.dtype), totals)


def _map_values(function: Callable[[tf.Tensor], tf.Tensor], totals: list[Sum]) -> list[Sum]:
    def apply(total: Sum) -> Sum:
        if isinstance(total, tf.IndexedSlices):
            return tf.IndexedSlices(function(total.values), total.indices, total.dense_shape)
        return function(total)

    return map_leaves(apply, totals)


def _add(one: tf.Tensor | tf.IndexedSlices, other: tf.Tensor | tf.IndexedSlices) -> Sum:
    if isinstance(one, tf.IndexedSlices) and isinstance(other, tf.IndexedSlices):
        values, indices = tf.concat([one.values, other.values], 0), tf.concat([one.indices, other.indices], 0)
        return tf.IndexedSlices(values, indices, other.dense_shape)
    return one + other


def _zeros_like(total: tf.Tensor | tf.IndexedSlices) -> Sum:
    """Return an empty sum. Only the shape is read, so `total` may belong to another graph."""
    if isinstance(total, tf.IndexedSlices):
        values = tf.zeros([0, *total.values.shape[1:]], total.dtype)
        return tf.IndexedSlices(values, tf.zeros([0], tf.int32), tf.constant([0, *values.shape[1:]]))
    return tf.zeros(total.shape, total.dtype)


def fold(piece: Callable[[tf.Tensor], Result], pieces: Size, like: Result, *, uneven: bool = False) -> Result:
    """Combine `piece(0)`, `piece(1)` and so on. `like` gives the results' structure.

    With `uneven`, the pieces' rows may differ in shape, and are padded to the largest.
    """
    start = map_leaves(_zeros_like, like.sums)

    def flat(totals: list[Sum]) -> list[tf.Tensor]:
        return tf.nest.flatten(leaves(totals), expand_composites=True)

    def nested(tensors: list[tf.Tensor]) -> list[Sum]:
        return with_leaves(start, tf.nest.pack_sequence_as(leaves(start), tensors, expand_composites=True))

    def step(index: tf.Tensor, totals: list[tf.Tensor], arrays: list[tf.TensorArray]) -> Element:
        result = piece(index)
        arrays = [array.write(index, rows) for array, rows in zip(arrays, leaves(result.rows), strict=True)]
        return index + 1, flat(map_leaves(_add, nested(totals), result.sums)), arrays

    shapes = [tf.TensorShape([None, *rows.shape[1:]]) for rows in leaves(like.rows)]
    arrays = [_pieces_array(rows.dtype, pieces) for rows in leaves(like.rows)]
    growing = [tf.TensorShape([size or None for size in tensor.shape]) for tensor in flat(start)]
    _, totals, arrays = tf.while_loop(
        lambda index, *_: index < pieces,
        step,
        (tf.constant(0), flat(start), arrays),
        shape_invariants=(tf.TensorShape([]), growing, [tf.TensorShape(None)] * len(arrays)),
        parallel_iterations=1,
    )
    joined = []
    for array, shape in zip(arrays, shapes, strict=True):
        if uneven and not shape[1:].is_fully_defined():
            array = _pad_to_largest(array, shape)
        joined.append(tf.ensure_shape(array.concat(), shape))
    return Result(nested(totals), with_leaves(like.rows, joined))


def _pieces_array(dtype: tf.DType, pieces: Size) -> tf.TensorArray:
    return tf.TensorArray(dtype, pieces, infer_shape=False, clear_after_read=False)


def _pad_to_largest(array: tf.TensorArray, shape: tf.TensorShape) -> tf.TensorArray:
    def read(index: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(array.read(index), shape)

    pieces = array.size()
    largest = tf.reduce_max(tf.map_fn(lambda index: tf.shape(read(index))[1:], tf.range(pieces)), 0)

    def pad(index: tf.Tensor, padded: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        rows = read(index)
        missing = largest - tf.shape(rows)[1:]
        return index + 1, padded.write(index, tf.pad(rows, tf.pad(missing[:, None], [[1, 0], [1, 0]])))

    return tf.while_loop(lambda index, _: index < pieces, pad, (0, _pieces_array(array.dtype, pieces)))[1]


def in_groups(compute: Callable[[Batch], Result], batch: Batch, keys: tf.Tensor, like: Result) -> Result:
    """Combine the results of `compute` on each group of examples that share a key. Rows keep the batch's order."""
    distinct, ids = tf.raw_ops.UniqueV2(x=keys, axis=[0])

    def piece(index: tf.Tensor) -> Result:
        return compute(batches.gather_rows(batch, tf.where(ids == index)[:, 0]))

    totals, rows = fold(piece, tf.shape(distinct)[0], like, uneven=batch.sizes is not None)
    return Result(totals, batches.gather_rows(rows, tf.math.invert_permutation(tf.argsort(ids, stable=True))))


class Observed:
    """A traced function whose results pass through `observe(batch, result)`, which may drop some of them."""

    def __init__(self, traced: Traced, observe: Callable[[Batch, Result], Result], like: Result) -> None:
        self._traced, self._observe, self.structured_outputs = traced, observe, like

    def __call__(self, batch: Batch, *more: Element) -> Result:
        return self._observe(batch, self._traced(batch, *more))


def in_chunks(traced: Traced | Observed, size: Size, batch: Batch, *more: Element) -> Result:
    """Combine the results of `traced(chunk, *more)` over chunks of up to `size` examples, none of them padded."""
    if batch.sizes is not None:
        return in_groups(
            lambda alike: in_chunks(traced, size, batches.cut_to_largest(alike), *more),
            batch,
            tf.stack(leaves(batch.sizes), 1),
            traced.structured_outputs,
        )

    def piece(index: tf.Tensor) -> Result:
        return traced(slice_rows(batch, index * size, (index + 1) * size), *more)

    return fold(piece, (row_count(batch) + size - 1) // size, traced.structured_outputs)


def whole_or_in_pieces(
    batch: Batch, fits: bool | tf.Tensor, whole: Callable[[], Result], in_pieces: Callable[[Batch], Result]
) -> Result:
    """Return `whole()` if the batch fits, or else `in_pieces(batch)`. Neither ever sees an empty batch."""
    examples = row_count(batch)

    def in_pieces_even_if_empty() -> Result:
        # Many ops fail on empty tensors, so an empty batch runs as one blank example whose results are dropped.
        empty = tf.equal(examples, 0)
        result = in_pieces(batches.append_blanks(batch, tf.cast(empty, tf.int32)))
        totals = _map_values(lambda values: tf.where(empty, tf.zeros([], values.dtype), values), result.sums)
        return Result(totals, slice_rows(result.rows, 0, examples))

    if tf.is_tensor(fits) or (fits and tf.is_tensor(examples)):
        return cond(tf.logical_and(fits, examples > 0), whole, in_pieces_even_if_empty)
    if fits and examples:
        return whole()
    return in_pieces_even_if_empty()


def cond(condition: tf.Tensor, if_true: Callable[[], Element], if_false: Callable[[], Element]) -> Element:
    """Do what `tf.cond` does, also for nests that hold None, or lists of one."""
    structures = []

    def flat(branch: Callable[[], Element]) -> dict[int, Element]:
        structures.append(branch())
        return dict(enumerate(leaves(structures[-1])))

    results = tf.cond(condition, lambda: flat(if_true), lambda: flat(if_false))
    return with_leaves(structures[0], (results[number] for number in range(len(results))))
