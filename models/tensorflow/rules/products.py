"""Matrix products and einsums of two operands, either of which may be the weight."""

import string

import tensorflow as tf

from dsource.models.tensorflow.batches import merge_axes
from dsource.models.tensorflow.rows import product_labels
from dsource.models.tensorflow.rules.forms import Dense, Form, Outer
from dsource.models.tensorflow.rules.registry import NoRule, Use, rule


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", slots=(0, 1))
def product(use: Use) -> Form:
    if len(use.op.inputs) != 2:
        raise NoRule("it is the only operand of an einsum")
    operands, output = product_labels(use.op)
    weight, operand = operands[use.slot], operands[1 - use.slot]
    inputs, gradient = use.input(1 - use.slot), use.gradient
    sizes = dict(zip(weight, use.weight_shape, strict=True))
    takes_diagonal = len(set(weight)) < len(weight) or len(set(operand)) < len(operand)
    if takes_diagonal or (set(weight) ^ set(operand)) - set(output):
        raise NoRule("its einsum takes a diagonal, or sums over an axis of one operand alone")
    shared = set(weight) & set(operand) & set(output)
    if shared:
        if any(inputs.shape[1 + operand.index(label)] != sizes[label] for label in shared):
            raise NoRule("it is broadcast inside a product")
        example = next(letter for letter in string.ascii_letters if letter not in weight + operand)
        return Dense.of(tf.einsum(f"{example}{operand},{example}{output}->{example}{weight}", inputs, gradient))

    terms = [label for label in operand if label not in weight]
    rows = [label for label in weight if label in operand]
    columns = [label for label in weight if label in output]
    left = _as_matrices(inputs, operand, terms, rows, sizes)
    right = _as_matrices(gradient, output, terms, columns, sizes)
    if weight == "".join(columns + rows):
        left, right, rows, columns = right, left, columns, rows
    form, order = Outer((left, right)), rows + columns
    if len(rows) != 1 or len(columns) != 1:
        form = form.reshaped([sizes[label] for label in order])
    return form.transposed([order.index(label) for label in weight])


def _as_matrices(tensor: tf.Tensor, labels: str, terms: list[str], kept: list[str], sizes: dict[str, int]) -> tf.Tensor:
    order = [0, *(1 + labels.index(label) for label in terms + kept)]
    if order != sorted(order):
        tensor = tf.transpose(tensor, order)
    shape = [None] * (1 + len(terms)) + [sizes[label] for label in kept]
    if not tensor.shape[1 + len(terms) :].is_fully_defined():
        tensor = tf.ensure_shape(tensor, shape)
    return merge_axes(tensor, 1, len(terms), len(kept))
