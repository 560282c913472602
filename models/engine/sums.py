"""Arithmetic on summed gradients. Each is a Tensor, an IndexedSlices, or None for an unused variable."""

from typing import Any, TypeAlias

import tensorflow as tf

Sum: TypeAlias = tf.Tensor | tf.IndexedSlices | None


def dense(total: Sum, variable: Any) -> tf.Tensor:
    if total is None:
        return tf.zeros(variable.shape, variable.dtype)
    if isinstance(total, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(total.values, total.indices, variable.shape[0])
    return total


def scaled(total: Sum, factor: Any) -> Sum:
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(total.values, factor), total.indices, total.dense_shape)
    return None if total is None else total * tf.cast(factor, total.dtype)


def added(one: Sum, other: Sum) -> Sum:
    """Of two sums of the same kind."""
    if isinstance(one, tf.IndexedSlices) and isinstance(other, tf.IndexedSlices):
        values, indices = tf.concat([one.values, other.values], 0), tf.concat([one.indices, other.indices], 0)
        return tf.IndexedSlices(values, indices, other.dense_shape)
    return None if one is None else one + other


def zeros_like(total: Sum) -> Sum:
    """Reads only the shape, so `total` may belong to another graph."""
    if isinstance(total, tf.IndexedSlices):
        values = tf.zeros([0, *total.values.shape[1:]], total.dtype)
        return tf.IndexedSlices(values, tf.zeros([0], tf.int32), tf.constant([0, *values.shape[1:]]))
    return None if total is None else tf.zeros(total.shape, total.dtype)


def squared_norm(total: Sum, variable: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.square(dense(total, variable)))


def unless(condition: tf.Tensor, total: Sum) -> Sum:
    """Exactly zero if the condition holds, even in place of NaN."""
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(unless(condition, total.values), total.indices, total.dense_shape)
    return None if total is None else tf.where(condition, tf.zeros([], total.dtype), total)
