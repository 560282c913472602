"""Rows looked up in a table, as embeddings are."""

from dataclasses import dataclass

import tensorflow as tf
from tensorflow.python.ops.handle_data_util import get_resource_handle_data

from dsource.models.step.clipping import bound_of_sum
from dsource.models.tensorflow.batches import along_examples, dims, merge_axes, sum_of_squares
from dsource.models.tensorflow.rules.forms import Form
from dsource.models.tensorflow.rules.registry import NoRule, Use, rule


@dataclass(frozen=True)
class Table:
    shape: tuple[int, ...]
    shared_rows: bool
    """Whether every example reads the same rows, as from a table of positions."""


@rule("GatherV2", "ResourceGather", slots=(0,))
def gather(use: Use) -> Form:
    op = use.op
    if op.get_attr("batch_dims") or (op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) != 0):
        raise NoRule("it is gathered along an axis other than its first")
    if op.type == "GatherV2":
        shape = use.weight_shape
    else:
        shape = tf.TensorShape(get_resource_handle_data(op.inputs[0]).shape_and_type[0].shape)
    return Rows.of(use.input(1), use.gradient, Table(tuple(shape), use.shared[1]))


class Rows(Form):
    """Values added to rows of a table, from tensors of shape (examples, terms) and (examples, terms, row size)."""

    @classmethod
    def of(cls, indices: tf.Tensor, values: tf.Tensor, table: Table) -> "Rows":
        looked_up = indices.shape.rank - 1
        values = merge_axes(values, 1, looked_up, len(table.shape) - 1)
        return cls((merge_axes(tf.cast(indices, tf.int32), 1, looked_up), values), table)

    def _dense(self) -> tf.Tensor:
        indices, values = self.tensors
        examples, rows = dims(indices)[0], self.settings.shape[0]
        totals = tf.math.unsorted_segment_sum(values, self._keys(), tf.cast(examples, tf.int64) * rows)
        return tf.reshape(totals, [-1, *self.settings.shape])

    def _weighted_sum(self, weights: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        indices, values = self.tensors
        shape = self.settings.shape
        values = tf.reshape(values * along_examples(weights, values), [-1, *shape[1:]])
        indices = tf.reshape(indices, [-1])
        # Keras' optimizers square repeated rows one by one, so rows repeat here just where they would in plain Keras.
        if self.settings.shared_rows:
            return tf.math.unsorted_segment_sum(values, indices, shape[0])
        return tf.IndexedSlices(values, indices, tf.constant(shape))

    def squared_norms(self) -> tf.Tensor:
        indices, values = self.tensors
        if indices.shape[1] == 1:
            return sum_of_squares(values)
        # Terms that an example adds to the same row are summed before they are squared.
        examples, terms = dims(indices)
        values, places = merge_axes(values, 2, 1), tf.range(examples * terms)
        _, slots = tf.unique(tf.reshape(self._keys(), [-1]))
        counts = tf.gather(tf.math.unsorted_segment_sum(tf.ones_like(slots), slots, examples * terms), slots)
        squares = 0.0
        if tf.__internal__.get_enclosing_xla_context() is None:
            # Most terms have a row to themselves and can skip the merge. XLA does better with fixed sizes.
            alone = tf.where(counts > 1, tf.zeros([], values.dtype), sum_of_squares(values))
            squares = tf.reduce_sum(tf.reshape(alone, [examples, terms]), 1)
            places = tf.boolean_mask(places, counts > 1)
            values, counts = tf.gather(values, places), tf.gather(counts, places)
            _, slots = tf.unique(tf.gather(slots, places))
        merged = sum_of_squares(tf.math.unsorted_segment_sum(values, slots, tf.size(places)))
        per_term = tf.gather(merged, slots) / tf.cast(counts, merged.dtype)
        return squares + tf.math.unsorted_segment_sum(per_term, places // terms, examples)

    def squared_bounds(self) -> tf.Tensor:
        values = self.tensors[1]
        terms = dims(values, start=1)[0]
        if values.shape[1] == 1:
            return self.squared_norms()
        return bound_of_sum(self.squared_norms(), sum_of_squares(values) * tf.cast(terms, values.dtype), terms)

    def _keys(self) -> tf.Tensor:
        """Return a number for each pair of example and row."""
        indices = tf.cast(self.tensors[0], tf.int64)
        return indices + tf.range(tf.cast(dims(indices)[0], tf.int64))[:, None] * self.settings.shape[0]
