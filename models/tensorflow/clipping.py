"""Sums of gradients that are clipped per example or per microbatch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from dsource.models.step.clipping import Clipping
from dsource.models.tensorflow.batches import Batch, Size, leaves, map_leaves, row_count
from dsource.models.tensorflow.chunks import Result, cond, dense_sum, in_groups, scale_sums
from dsource.models.tensorflow.network import Prediction
from dsource.models.tensorflow.passes import PassResult
from dsource.models.tensorflow.rules.forms import Forms, cheapest, tensors_of, with_tensors


class Report(NamedTuple):
    """A row per example."""

    norms: tf.Tensor
    """Before clipping. With microbatches, the norm of the mean gradient of the example's microbatch."""
    prediction: Prediction | None
    losses: list[tf.Tensor]


class Microbatches(NamedTuple):
    ids: tf.Tensor
    members: tf.Tensor
    """The examples of each microbatch that has any, padded to the largest."""
    present: tf.Tensor
    """Which entries of `members` are no padding."""

    @classmethod
    def of(cls, ids: tf.Tensor) -> "Microbatches":
        _, ids, sizes = tf.unique_with_counts(ids)
        places = tf.range(tf.maximum(tf.reduce_max(sizes), 0))
        sorted_places = tf.minimum(tf.cumsum(sizes, exclusive=True)[:, None] + places, tf.size(ids) - 1)
        return cls(ids, tf.gather(tf.argsort(ids, stable=True), sorted_places), places < sizes[:, None])


def pieces_of_whole_groups(ids: tf.Tensor, most_rows: Size) -> tf.Tensor:
    """Return a key for each row. Rows with one key are whole groups of like sizes, or else a single large group.

    Padded to their largest, such groups have at most `most_rows` rows.
    """
    _, numbers, sizes = tf.unique_with_counts(ids)
    doublings = tf.cast(tf.math.ceil(tf.math.log(tf.cast(sizes, tf.float64)) / math.log(2) - 1e-9), tf.int32)
    places = tf.math.invert_permutation(tf.argsort(doublings))
    groups_in_piece = tf.maximum(most_rows // 2**doublings, 1)
    return tf.gather(tf.stack([doublings, places // groups_in_piece], 1), numbers)


def squared_norms(forms: Forms, examples: Size, *, at_least: bool = False) -> tf.Tensor:
    """Return each example's squared norm or, with `at_least`, a bound on what it can add to a sum."""
    parts = [form.squared_bounds() if at_least else form.squared_norms() for form in leaves(forms)]
    if not parts:
        return tf.zeros([examples])
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.size)
    return tf.add_n([tf.cast(part, widest) for part in parts])


def clip_and_sum(
    result: PassResult, clipping: Clipping, scale: tf.Tensor, factor: tf.Tensor, groups: Microbatches | None
) -> Result:
    """Return the sum of `factor` × each clipped gradient, from a pass whose loss was multiplied by `scale`.

    The sum is made of the very tensors whose norms are taken, so it keeps the bound whatever the backward pass did.
    `factor` is one number or, without `groups`, one for each example.
    """
    forms = cheapest(result.forms)
    squares = squared_norms(forms, row_count(result.losses), at_least=clipping.is_strict)
    if clipping.is_strict:
        finite = tf.math.is_finite(squares)
        forms, squares = _keep_only(finite, forms), tf.where(finite, squares, 0)
    scale = tf.cast(scale, squares.dtype)
    if groups is None:
        norms = tf.sqrt(squares) / scale
        weights = clipping.factors(norms)
    else:
        sizes = tf.reduce_sum(tf.cast(groups.present, squares.dtype), 1)
        forms = [form and form.pooled(groups.members, groups.present) for form in forms]
        squares = squared_norms(forms, row_count(sizes), at_least=clipping.is_strict)
        if clipping.is_strict:
            forms = _keep_only(tf.math.is_finite(squares), forms)
        norms = tf.sqrt(squares) / (scale * sizes)
        norms, weights = tf.gather(norms, groups.ids), clipping.microbatch_factors(norms, sizes)
    weights *= tf.cast(factor, scale.dtype) / scale
    totals = map_leaves(lambda form: form.weighted_sum(weights), forms)
    return Result(totals, Report(norms, result.prediction, result.losses))


def _keep_only(keep: tf.Tensor, forms: Forms) -> Forms:
    """Zero the other examples' gradients. A weight of zero would not do: 0 × NaN would spread to the whole sum."""

    def zeroed() -> list[tuple[tf.Tensor, ...] | None]:
        return tensors_of(map_leaves(lambda form: form.zeroed(keep), forms))

    return with_tensors(forms, cond(tf.reduce_all(keep), lambda: tensors_of(forms), zeroed))


def clip_in_turn(
    plain_sum: Callable[[Batch], Result],
    like: Result,
    batch: Batch,
    ids: tf.Tensor,
    clipping: Clipping,
    factor: tf.Tensor,
    variables: list[keras.Variable],
) -> Result:
    """Clip one microbatch after another, for a batch too large to hold. It needs room for one more gradient."""

    def one(members: Batch) -> Result:
        totals, report = plain_sum(members)
        size = tf.cast(row_count(members), report.norms.dtype)
        square = tf.zeros_like(size)
        dense = map_leaves(dense_sum, totals, variables)
        for total in leaves(dense):
            square += tf.cast(tf.reduce_sum(tf.square(total)), size.dtype)
        norm = tf.sqrt(square) / size
        weight = clipping.microbatch_factors(norm, size) * tf.cast(factor, size.dtype)
        if clipping.is_strict:  # The sum is made of what was measured, and 0 × infinity would spread.
            totals = map_leaves(lambda total: tf.where(weight > 0, total, tf.zeros([], total.dtype)), dense)
        return Result(scale_sums(totals, weight), report._replace(norms=tf.fill([row_count(members)], norm)))

    return in_groups(one, batch, ids, like)
