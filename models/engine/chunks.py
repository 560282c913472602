"""Works through a batch in pieces, so that memory follows the piece and not the batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from dsource.models.engine import sums
from dsource.models.engine.batches import count, leaves, take, with_blanks, with_leaves
from dsource.models.rules.forms import Size


class Result(NamedTuple):
    sums: list[sums.Sum]
    """Added up over the pieces."""
    rows: Any
    """A nest with a row per example, joined over the pieces."""


def fold(piece: Callable[[tf.Tensor], Result], pieces: Size, like: Result) -> Result:
    """Combines `piece(0)`, `piece(1)` and so on. `like` gives the results' structure."""
    start = [sums.zeros_like(total) for total in like.sums]

    def flat(totals: list[sums.Sum]) -> list[tf.Tensor]:
        return tf.nest.flatten(leaves(totals), expand_composites=True)

    def nested(tensors: list[tf.Tensor]) -> list[sums.Sum]:
        return with_leaves(start, tf.nest.pack_sequence_as(leaves(start), tensors, expand_composites=True))

    def step(index: tf.Tensor, totals: list[tf.Tensor], arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
        result = piece(index)
        totals = flat([sums.added(*pair) for pair in zip(nested(totals), result.sums, strict=True)])
        return index + 1, totals, [a.write(index, rows) for a, rows in zip(arrays, leaves(result.rows), strict=True)]

    shapes = [tf.TensorShape([None, *rows.shape[1:]]) for rows in leaves(like.rows)]
    arrays = [tf.TensorArray(rows.dtype, pieces, infer_shape=False) for rows in leaves(like.rows)]
    growing = [tf.TensorShape([size or None for size in tensor.shape]) for tensor in flat(start)]
    _, totals, arrays = tf.while_loop(
        lambda index, *_: index < pieces,
        step,
        (tf.constant(0), flat(start), arrays),
        shape_invariants=(tf.TensorShape([]), growing, [tf.TensorShape(None)] * len(arrays)),
        parallel_iterations=1,
    )
    joined = [tf.ensure_shape(array.concat(), shape) for array, shape in zip(arrays, shapes, strict=True)]
    return Result(nested(totals), with_leaves(like.rows, joined))


def in_chunks(function: Callable[[Any], Result], like: Result, batch: Any, size: Size) -> Result:
    pieces = (count(batch) + size - 1) // size
    return fold(lambda index: function(take(batch, index * size, (index + 1) * size)), pieces, like)


def whole_or_in_pieces(
    batch: Any, fits: bool | tf.Tensor, whole: Callable[[], Result], in_pieces: Callable[[Any], Result]
) -> Result:
    """Neither function ever sees an empty batch."""
    examples = count(batch)

    def carefully() -> Result:
        # Many ops fail on empty tensors, so an empty batch runs as one blank example whose results are dropped.
        empty = tf.equal(examples, 0)
        result = in_pieces(with_blanks(batch, tf.cast(empty, tf.int32)))
        return Result([sums.unless(empty, total) for total in result.sums], take(result.rows, 0, examples))

    if fits is False:
        return carefully()
    if fits is True and not tf.is_tensor(examples):
        return whole() if examples else carefully()
    return choose(tf.logical_and(fits, examples > 0), whole, carefully)


def choose(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond` for nests that hold None, or lists of one."""
    structure = []

    def flat(branch: Callable[[], Any]) -> dict[int, Any]:
        structure.append(result := branch())
        return dict(enumerate(leaves(result)))

    results = tf.cond(condition, lambda: flat(if_true), lambda: flat(if_false))
    return with_leaves(structure[0], (results[number] for number in range(len(results))))
