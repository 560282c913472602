"""Ops that rearrange a weight, or cut a part out of it, on its way to being used."""

import numpy as np
import tensorflow as tf

from dsource.models.tensorflow.batches import dims
from dsource.models.tensorflow.rules.forms import Cut, Dense, Form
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


def cuts_of(op: tf.Operation, slot: int) -> list[Cut] | None:
    """Return what each output of a split or a slice holds, if that is a fixed run of entries along one axis."""
    if (op.type, slot) not in (("Split", 1), ("SplitV", 0), ("Slice", 0), ("StridedSlice", 0)):
        return None
    whole, shapes = op.inputs[slot].shape, [output.shape for output in op.outputs]
    if not all(shape.is_fully_defined() and shape.rank == whole.rank for shape in (whole, *shapes)):
        return None
    shortened = [axis for axis, size in enumerate(whole) if any(shape[axis] != size for shape in shapes)]
    if len(shortened) != 1 or not all(shape.num_elements() for shape in shapes):
        return None
    (axis,) = shortened
    start = 0 if op.type.startswith("Split") else _start_of_slice(op, axis)
    if start is None:
        return None
    cuts = []
    for shape in shapes:
        cuts.append(Cut(axis, whole[axis], start, start + shape[axis]))
        start += shape[axis]
    return cuts


def _start_of_slice(op: tf.Operation, axis: int) -> int | None:
    begin, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].shape
    if begin is None:
        return None
    if op.type == "Slice":
        return int(begin[axis])
    strides = tf.get_static_value(op.inputs[3])
    if strides is None or (strides != 1).any() or op.get_attr("new_axis_mask") or op.get_attr("shrink_axis_mask"):
        return None
    place = axis
    if 0 < op.get_attr("ellipsis_mask") <= 1 << axis:
        place += len(begin) - shape.rank
    if op.get_attr("begin_mask") >> place & 1:
        return 0
    return slice(int(begin[place]), None).indices(shape[axis])[0]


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
