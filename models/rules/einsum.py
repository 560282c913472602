"""Einsum with two operands, one of them a weight."""

import string

import tensorflow as tf

from dsource.models.rules.forms import Dense, Form, merge_axes
from dsource.models.rules.outer import Outer
from dsource.models.rules.registry import NoRule, Use, rule


@rule("Einsum", slots=(0, 1))
def einsum(use: Use) -> Form:
    if len(use.op.inputs) != 2:
        raise NoRule("it is the only operand of an einsum")
    operands, output = use.op.get_attr("equation").decode().split("->")
    labels = operands.split(",")
    free = "".join(letter for letter in string.ascii_letters if letter not in operands)
    return contraction(
        use,
        weight=spell_out(labels[use.slot], len(use.weight_shape), free),
        operand=spell_out(labels[1 - use.slot], use.op.inputs[1 - use.slot].shape.rank, free),
        output=spell_out(output, use.gradient.shape.rank - 1, free),
    )


def spell_out(labels: str, rank: int, free: str) -> str:
    """Replaces an ellipsis with the last of the `free` letters, so that broadcast axes line up on the right."""
    return labels.replace("...", free[len(free) - (rank - len(labels) + 3) :])


def contraction(use: Use, *, weight: str, operand: str, output: str) -> Form:
    """The weight's gradient in `weight,operand->output`."""
    inputs, gradient = use.input(1 - use.slot), use.gradient
    sizes = dict(zip(weight, use.weight_shape, strict=True))
    if any(len(set(labels)) < len(labels) for labels in (weight, operand)) or (set(weight) ^ set(operand)) - set(
        output
    ):
        raise NoRule("its einsum takes a diagonal, or sums over an axis of one operand alone")
    if shared := [label for label in weight if label in operand and label in output]:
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
