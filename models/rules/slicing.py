"""A part cut out of a weight, such as the first rows of a table of positions."""

import tensorflow as tf

from dsource.models.rules.forms import Dense, Form, dims
from dsource.models.rules.registry import NoRule, Use, rule

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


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
    masks = {name: use.op.get_attr(name) << 1 | (name in ("begin_mask", "end_mask")) for name in MASKS}
    shape = [dims(use.gradient)[0], *use.weight_shape]
    padded = tf.raw_ops.StridedSliceGrad(shape=shape, begin=begin, end=end, strides=strides, dy=use.gradient, **masks)
    return Dense.of(tf.ensure_shape(padded, [None, *use.weight_shape]))


def _bounds(use: Use, *slots: int) -> list[tf.Tensor]:
    if not all(map(use.is_shared, slots)):
        raise NoRule("it is sliced at a place that depends on the data")
    return [tf.cast(use.input(slot)[0], tf.int32) for slot in slots]
