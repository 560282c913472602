"""Per-example gradients of one weight, held in whatever form is cheapest."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import tensorflow as tf

Size: TypeAlias = int | tf.Tensor
Rearrangement = tuple[str, tuple[int, ...]]
"""("reshape", shape) or ("transpose", order), applied to one gradient."""


def dims(tensor: tf.Tensor) -> list[Size]:
    """The shape, with Python integers wherever they are known."""
    if tensor.shape.is_fully_defined():
        return tensor.shape.as_list()
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def merge_axes(tensor: tf.Tensor, *counts: int) -> tf.Tensor:
    """Reshapes to one axis per count, each the product of that many neighbouring axes."""
    if all(count == 1 for count in counts):
        return tensor
    sizes = iter(dims(tensor))
    return reshape(tensor, [math.prod(next(sizes) for _ in range(count)) for count in counts])


def reshape(tensor: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    """`tf.reshape` that writes a lone unknown size as -1, which spares the ops that would compute it."""
    if sum(tf.is_tensor(size) for size in shape) == 1:
        shape = [-1 if tf.is_tensor(size) else size for size in shape]
    return tf.reshape(tensor, shape)


def along_examples(values: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """One value per example, shaped to broadcast against `tensor`."""
    return tf.reshape(values, [-1] + [1] * (tensor.shape.rank - 1))


def sum_of_squares(tensor: tf.Tensor) -> tf.Tensor:
    """Per example."""
    # One pass, with no squared copy of the tensor.
    return tf.square(tf.math.reduce_euclidean_norm(tensor, list(range(1, tensor.shape.rank))))


@dataclass(frozen=True, eq=False)
class Form(abc.ABC):
    """Each example's gradient as a sum of terms. Every tensor's shape starts with (examples, terms).

    That shared layout makes adding two forms a concatenation, and pooling examples a gather.
    """

    tensors: tuple[tf.Tensor, ...]
    settings: Any = None
    rearrangements: tuple[Rearrangement, ...] = ()
    """They lead from the gradient that the tensors describe to the weight's own layout."""

    @abc.abstractmethod
    def _dense(self) -> tf.Tensor: ...

    def _weighted_sum(self, weights: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        dense = self._dense()
        rows = merge_axes(dense, 1, dense.shape.rank - 1)
        return tf.reshape(tf.matmul(weights[None], rows), dims(dense)[1:])

    def squared_norms(self) -> tf.Tensor:
        """Shape (examples,)."""
        return sum_of_squares(self._dense())

    def lost_to_underflow(self) -> tf.Tensor | None:
        """A bound on what `squared_norms` may be short by, beyond rounding, if it can be."""
        return None

    def cheapest(self) -> "Form":
        """The same gradients in the form that gives norms and a weighted sum for the least work."""
        return self

    def dense(self) -> tf.Tensor:
        """Shape (examples, *weight's shape)."""
        gradients = self._dense()
        for kind, numbers in self.rearrangements:
            if kind == "reshape":
                gradients = tf.reshape(gradients, [-1, *numbers])
            else:
                gradients = tf.transpose(gradients, [0, *(axis + 1 for axis in numbers)])
        return gradients

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        """The sum over examples of weight × gradient."""
        total = self._weighted_sum(tf.cast(weights, self.tensors[-1].dtype))
        for kind, numbers in self.rearrangements:
            total = (tf.reshape if kind == "reshape" else tf.transpose)(tf.convert_to_tensor(total), numbers)
        return total

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        return replace(self, tensors=tuple(map(function, self.tensors)))

    def reshaped(self, shape: Sequence[int]) -> Self:
        return replace(self, rearrangements=(*self.rearrangements, ("reshape", tuple(shape))))

    def transposed(self, order: Sequence[int]) -> Self:
        if list(order) == sorted(order):
            return self
        return replace(self, rearrangements=(*self.rearrangements, ("transpose", tuple(order))))

    def zeroed(self, keep: tf.Tensor) -> Self:
        """Exact zeros, even in place of NaN, for the examples where `keep` is false."""
        return self.map(lambda tensor: tf.where(along_examples(keep, tensor), tensor, tf.zeros([], tensor.dtype)))

    def pooled(self, members: tf.Tensor, present: tf.Tensor) -> Self:
        """One gradient per row of `members`: the sum over the examples that it lists where `present` is true."""
        picked = self.map(lambda tensor: tf.gather(tensor, tf.reshape(members, [-1]))).zeroed(tf.reshape(present, [-1]))
        groups, width = dims(members)
        return picked.map(lambda tensor: tf.reshape(tensor, [groups, width * dims(tensor)[1], *dims(tensor)[2:]]))

    def explicit(self) -> "Dense":
        return Dense((self._dense()[:, None],), None, self.rearrangements)


class Dense(Form):
    """The gradients themselves: one tensor of shape (examples, terms, *weight's shape)."""

    @classmethod
    def of(cls, gradients: tf.Tensor) -> "Dense":
        return cls((tf.expand_dims(gradients, 1),))

    def _dense(self) -> tf.Tensor:
        (terms,) = self.tensors
        return tf.squeeze(terms, 1) if terms.shape[1] == 1 else tf.reduce_sum(terms, 1)


def add_forms(forms: Sequence[Form]) -> Form:
    """The gradient of a weight that is used more than once."""
    first = forms[0]
    if len(forms) == 1:
        return first
    if not isinstance(first, Dense) and all(_alike(first, form) for form in forms):
        parts = zip(*(form.tensors for form in forms), strict=True)
        return replace(first, tensors=tuple(tf.concat(part, 1) for part in parts))
    return Dense.of(functools.reduce(tf.add, (form.dense() for form in forms)))


def _alike(one: Form, other: Form) -> bool:
    return (type(one), one.settings, one.rearrangements) == (type(other), other.settings, other.rearrangements) and all(
        a.shape[2:].is_fully_defined() and a.shape[2:] == b.shape[2:]
        for a, b in zip(one.tensors, other.tensors, strict=True)
    )
