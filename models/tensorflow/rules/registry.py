"""The registry of rules, keyed on the type of TensorFlow op."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from dsource.models.tensorflow.rules.forms import Form


class NoRule(Exception):
    """The op is used in a way that no rule covers. The message says how."""


@dataclass(frozen=True)
class Use:
    """An op that takes a weight as its input number `slot`.

    `gradient` (of the op's output) and `input(i)` are stacked: axis 0 counts the examples, and the rest is the
    tensor as it would be in a batch of that example alone. So a rule never needs to know where the batch axis was.
    """

    op: tf.Operation
    slot: int
    gradient: tf.Tensor
    input: Callable[[int], tf.Tensor]
    shared: tuple[bool, ...]
    """For each input, whether it has the same value whatever the data."""

    @property
    def weight_shape(self) -> list[int]:
        shape = self.op.inputs[self.slot].shape
        if not shape.is_fully_defined():
            raise NoRule(f"its shape is not fixed where {self.op.type} uses it")
        return shape.as_list()


Rule = Callable[[Use], Form]
Rearrangement = Callable[[tf.Operation, Form], Form]

RULES: dict[tuple[str, int], Rule] = {}
REARRANGEMENTS: dict[str, Rearrangement] = {}


def rule(*op_types: str, slots: tuple[int, ...]) -> Callable[[Rule], Rule]:
    """Register a rule for ops of these types that take a weight at one of `slots`."""

    def register(function: Rule) -> Rule:
        RULES.update({(op_type, slot): function for op_type in op_types for slot in slots})
        return function

    return register


def rearrangement(*op_types: str) -> Callable[[Rearrangement], Rearrangement]:
    """Register an op that only rearranges a weight: it maps the output's gradient to the input's."""

    def register(function: Rearrangement) -> Rearrangement:
        REARRANGEMENTS.update(dict.fromkeys(op_types, function))
        return function

    return register
