"""Elementwise ops that broadcast a weight: biases, scales, position tables and class tokens."""

import tensorflow as tf

from dsource.models.tensorflow.batches import dims, merge_axes, reshape
from dsource.models.tensorflow.rules.forms import Dense, Form
from dsource.models.tensorflow.rules.registry import Use, rule


@rule("BiasAdd", slots=(1,))
def bias(use: Use) -> Form:
    gradient = use.gradient
    if use.op.get_attr("data_format") == b"NCHW" and gradient.shape.rank > 3:
        return Dense.of(tf.reduce_sum(gradient, [1, *range(3, gradient.shape.rank)]))
    return _sum_to_weight(use, gradient)


@rule("BiasAdd", "BroadcastTo", "Sub", slots=(0,))
@rule("Add", "AddV2", slots=(0, 1))
def add(use: Use) -> Form:
    return _sum_to_weight(use, use.gradient)


@rule("Sub", slots=(1,))
def subtract(use: Use) -> Form:
    return _sum_to_weight(use, use.gradient).map(tf.negative)


@rule("Neg", slots=(0,))
def negate(use: Use) -> Form:
    return Dense.of(-use.gradient)


@rule("Mul", slots=(0, 1))
def multiply(use: Use) -> Form:
    return _sum_to_weight(use, use.gradient * _other_operand(use))


@rule("RealDiv", slots=(0,))
def divide(use: Use) -> Form:
    return _sum_to_weight(use, use.gradient / _other_operand(use))


@rule("Tile", slots=(0,))
def tile(use: Use) -> Form:
    examples, *sizes = dims(use.gradient)
    split = [examples]
    for size, own in zip(sizes, use.weight_shape, strict=True):
        split += [size // own, own]
    return Dense.of(tf.reduce_sum(reshape(use.gradient, split), list(range(1, len(split), 2))))


def _other_operand(use: Use) -> tf.Tensor:
    operand = use.input(1 - use.slot)
    for _ in range(use.gradient.shape.rank - operand.shape.rank):
        operand = tf.expand_dims(operand, 1)
    return operand


def _sum_to_weight(use: Use, gradient: tf.Tensor) -> Form:
    """Sum over the axes along which the weight was broadcast."""
    shape = use.op.inputs[use.slot].shape.as_list()
    added = gradient.shape.rank - 1 - len(shape)
    summed = [axis for axis, size in enumerate([1] * added + shape, 1) if size == 1 and gradient.shape[axis] != 1]
    if summed:
        gradient = tf.reduce_sum(gradient, summed, keepdims=True)
    return Dense((merge_axes(gradient, 1, added, *[1] * len(shape)),))
