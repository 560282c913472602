"""Sums of gradients that are clipped per example or per microbatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from dsource.models.engine import sums
from dsource.models.engine.batches import Batch, count, each, leaves, with_leaves
from dsource.models.engine.chunks import Result, choose, fold
from dsource.models.engine.network import Prediction
from dsource.models.engine.passes import Passed
from dsource.models.rules.forms import Form, Size


@dataclass(frozen=True)
class Clipping:
    norm: float | None
    drop_non_finite: bool = False
    weigh_by_size: bool = True
    """Whether a microbatch's clipped mean counts once for each of its examples, or once in all."""

    def factors(self, norms: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(norms) if self.norm is None else self.norm / tf.maximum(norms, self.norm)

    def microbatch_factors(self, norms: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        """What multiplies a microbatch's sum, given the norm of its mean."""
        factors = self.factors(norms) if self.weigh_by_size else self.factors(norms) / sizes
        return tf.where(tf.math.is_finite(norms), factors, 0) if self.drop_non_finite else factors


class Report(NamedTuple):
    """A row per example."""

    norms: tf.Tensor
    """Before clipping. With microbatches, the norm of the mean gradient of the example's microbatch."""
    prediction: Prediction
    losses: list[tf.Tensor]


class Microbatches(NamedTuple):
    ids: tf.Tensor
    members: tf.Tensor
    """The examples of each microbatch that has any, padded to the largest."""
    present: tf.Tensor

    @classmethod
    def of(cls, ids: tf.Tensor) -> "Microbatches":
        _, ids, sizes = tf.unique_with_counts(ids)
        places = tf.range(tf.maximum(tf.reduce_max(sizes), 0))
        sorted_places = tf.minimum(tf.cumsum(sizes, exclusive=True)[:, None] + places, tf.size(ids) - 1)
        return cls(ids, tf.gather(tf.argsort(ids, stable=True), sorted_places), places < sizes[:, None])


def squared_norms(forms: Sequence[Form | None], examples: Size, *, at_least: bool = False) -> tf.Tensor:
    """With `at_least`, even absurdly scaled examples do not come out too small, but a zero is no longer exact."""
    parts = [form.squared_norms() for form in forms if form]
    parts += leaves([form.lost_to_underflow() for form in forms if form and at_least])
    dtype = tf.float64 if any(part.dtype == tf.float64 for part in parts) else tf.float32
    return tf.add_n([tf.cast(part, dtype) for part in parts]) if parts else tf.zeros([examples])


def clip_and_sum(
    passed: Passed, clipping: Clipping, scale: tf.Tensor, factor: tf.Tensor, groups: Microbatches | None
) -> Result:
    """`factor` × the sum of the clipped gradients, from a pass whose loss was multiplied by `scale`."""
    forms = [form and form.cheapest() for form in passed.forms]
    squares = squared_norms(forms, count(passed.losses), at_least=clipping.drop_non_finite)
    if clipping.drop_non_finite:
        finite = tf.math.is_finite(squares)
        forms, squares = _only(finite, forms), tf.where(finite, squares, 0)
    scale = tf.cast(scale, squares.dtype)
    if groups is None:
        norms = tf.sqrt(squares) / scale
        weights = clipping.factors(norms)
    else:
        pooled = [form and form.pooled(groups.members, groups.present) for form in forms]
        sizes = tf.reduce_sum(tf.cast(groups.present, squares.dtype), 1)
        norms = tf.sqrt(squared_norms(pooled, count(sizes), at_least=clipping.drop_non_finite)) / (scale * sizes)
        norms, weights = tf.gather(norms, groups.ids), tf.gather(clipping.microbatch_factors(norms, sizes), groups.ids)
    weights *= tf.cast(factor, scale.dtype) / scale
    totals = [form and form.weighted_sum(weights) for form in forms]
    return Result(totals, Report(norms, passed.prediction, passed.losses))


def _only(keep: tf.Tensor, forms: list[Form | None]) -> list[Form | None]:
    """A weight of zero would not do: 0 × NaN is NaN, and would spread to the whole sum."""

    cleaned = choose(
        tf.reduce_all(keep),
        lambda: [form and form.tensors for form in forms],
        lambda: [form and form.zeroed(keep).tensors for form in forms],
    )
    return [form and replace(form, tensors=tensors) for form, tensors in zip(forms, cleaned, strict=True)]


def microbatch_by_microbatch(
    plain_sum: Callable[[Batch], Result],
    like: Result,
    batch: Batch,
    ids: tf.Tensor,
    clipping: Clipping,
    factor: tf.Tensor,
    variables: Sequence[Any],
) -> Result:
    """For batches too large to hold at once. Needs room for one more gradient, however large a microbatch is."""
    distinct, ids = tf.unique(ids)

    def one(index: tf.Tensor) -> Result:
        members = tf.where(ids == index)[:, 0]
        totals, report = plain_sum(each(lambda tensor: tf.gather(tensor, members), batch))
        size = tf.cast(tf.size(members), report.norms.dtype)
        squares = [sums.squared_norm(*pair) for pair in zip(totals, variables, strict=True) if pair[0] is not None]
        norm = tf.sqrt(sum((tf.cast(square, size.dtype) for square in squares), tf.zeros_like(size))) / size
        weight = clipping.microbatch_factors(norm, size) * tf.cast(factor, size.dtype)
        report = report._replace(norms=tf.fill([tf.size(members)], norm))
        return Result([sums.scaled(total, weight) for total in totals], report)

    totals, report = fold(one, tf.size(distinct), like)
    places = tf.math.invert_permutation(tf.argsort(ids, stable=True))
    return Result(totals, with_leaves(report, [tf.gather(rows, places) for rows in leaves(report)]))
