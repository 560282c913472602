"""Ops that rearrange a weight, or cut a part out of it, on its way to being used."""

import numpy as np
import tensorflow as tf

from dsource.models.tensorflow.batches import dims
from dsource.models.tensorflow.rules.forms import Dense, Form
from dsource.models.tensorflow.rules.registry import NoRule, Use, rearrangement, rule

_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@rearrangement("ReadVariableOp", "Identity", "Cast")
def unchanged(op: tf.Operation, form: Form) -> Form:
    return form


@rearrangement("Reshape", "ExpandDims", "Squeeze")
def reshaped(op: tf.Operation, form: Form) -> Form:
    if not op.inputs[0].shape.is_fully_defined():
        raise NoRule(f"its shape is not fixed where {op.type} uses it")
    return form.reshaped(op.inputs[0].shape.as_list())


@rearrangement("Transpose")
def transposed(op: tf.Operation, form: Form) -> Form:
    order = tf.get_static_value(op.inputs[1])
    if order is None:
        raise NoRule("it is transposed in an order that is not fixed")
    return form.transposed(np.argsort(order).tolist())


@rule("Slice", slots=(0,))
def plain_slice(use: Use) -> Form:
    (before,) = _bounds(use, 1)
    after = use.weight_shape - before - tf.shape(use.gradient)[1:]
    padded = tf.pad(use.gradient, tf.pad(tf.stack([before, after], 1), [[1, 0], [0, 0]]))
    return Dense.of(tf.ensure_shape(padded, [None, *use.weight_shape]))


@rule("StridedSlice", slots=(0,))
def strided_slice(use: Use) -> Form:
    begin, end, strides = (tf.concat([[1], bound], 0) for bound in _bounds(use, 1, 2, 3))
    # The examples' axis goes in front, and is taken whole.
    masks = {name: use.op.get_attr(name) << 1 | (name in ("begin_mask", "end_mask")) for name in _SLICE_MASKS}
    shape = [dims(use.gradient)[0], *use.weight_shape]
    padded = tf.raw_ops.StridedSliceGrad(shape=shape, begin=begin, end=end, strides=strides, dy=use.gradient, **masks)
    return Dense.of(tf.ensure_shape(padded, [None, *use.weight_shape]))


def _bounds(use: Use, *slots: int) -> list[tf.Tensor]:
    if not all(use.shared[slot] for slot in slots):
        raise NoRule("it is sliced at a place that depends on the data")
    return [tf.cast(use.input(slot)[0], tf.int32) for slot in slots]
