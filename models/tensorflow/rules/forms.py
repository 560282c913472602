"""Per-example gradients of one weight, held in whatever form is cheapest."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import tensorflow as tf

from dsource.models.step.clipping import CANCELLATION, bound_of_products, gram_is_cheaper, uncancelled_squares
from dsource.models.tensorflow.batches import along_examples, dims, map_leaves, merge_axes, sum_of_squares

# With so few terms, going straight to float64 costs less than a branch in the graph does.
_FEW_TERMS = 4


@dataclass(frozen=True, eq=False)
class Form(abc.ABC):
    """Each example's gradient as a sum of terms. Every tensor's shape starts with (examples, terms).

    That shared layout makes adding two forms a concatenation, and pooling examples a gather.
    """

    tensors: tuple[tf.Tensor, ...]
    settings: Any = None
    rearrangements: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each ("reshape", shape) or ("transpose", order), leading from the tensors' gradient to the weight's layout."""

    @abc.abstractmethod
    def _dense(self) -> tf.Tensor: ...

    def _weighted_sum(self, weights: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        dense = self._dense()
        rows = merge_axes(dense, 1, dense.shape.rank - 1)
        return tf.reshape(tf.matmul(tf.expand_dims(weights, 0), rows), dims(dense, start=1))

    def squared_norms(self) -> tf.Tensor:
        """Return shape (examples,)."""
        return sum_of_squares(self._dense())

    def squared_bounds(self) -> tf.Tensor:
        """Return squared norms that allow for underflow, and for the rounding that `weighted_sum` keeps."""
        return self.squared_norms()

    def cheapest(self) -> "Form":
        """Return the same gradients in the form that gives norms and a weighted sum for the least work."""
        return self

    def dense(self) -> tf.Tensor:
        """Return shape (examples, *weight's shape)."""
        gradients = self._dense()
        for kind, numbers in self.rearrangements:
            if kind == "reshape":
                gradients = tf.reshape(gradients, [-1, *numbers])
            else:
                gradients = tf.transpose(gradients, [0, *(axis + 1 for axis in numbers)])
        return gradients

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        """Return the sum over examples of weight × gradient."""
        total = self._weighted_sum(tf.cast(weights, self.tensors[-1].dtype))
        for kind, numbers in self.rearrangements:
            rearrange = tf.reshape if kind == "reshape" else tf.transpose
            total = rearrange(tf.convert_to_tensor(total), numbers)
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
        """Return exact zeros, even in place of NaN, for the examples where `keep` is false."""
        return self.map(lambda tensor: tf.where(along_examples(keep, tensor), tensor, tf.zeros([], tensor.dtype)))

    def pooled(self, members: tf.Tensor, present: tf.Tensor) -> Self:
        """Return one gradient per row of `members`: the sum over the examples that it lists and that are `present`."""
        picked = self.map(lambda tensor: tf.gather(tensor, tf.reshape(members, [-1]))).zeroed(tf.reshape(present, [-1]))
        groups, width = dims(members)
        return picked.map(lambda tensor: tf.reshape(tensor, [groups, width * dims(tensor)[1], *dims(tensor)[2:]]))

    def explicit(self) -> "Dense":
        return Dense((tf.expand_dims(self._dense(), 1),), None, self.rearrangements)


class Dense(Form):
    """The gradients themselves: one tensor of shape (examples, terms, *weight's shape)."""

    @classmethod
    def of(cls, gradients: tf.Tensor) -> "Dense":
        return cls((tf.expand_dims(gradients, 1),))

    def _dense(self) -> tf.Tensor:
        (terms,) = self.tensors
        return tf.squeeze(terms, 1) if terms.shape[1] == 1 else tf.reduce_sum(terms, 1)


class Outer(Form):
    """Σ left ⊗ right over the terms, from tensors of shape (examples, terms, rows) and (examples, terms, columns)."""

    def _dense(self) -> tf.Tensor:
        left, right = self.tensors
        if left.shape[1] == 1:
            return tf.linalg.matrix_transpose(left) * right
        return tf.matmul(left, right, transpose_a=True)

    def _weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        left, right = self.tensors
        if left.shape[2] < right.shape[2]:
            left = left * along_examples(weights, left)
        else:
            right = right * along_examples(weights, right)
        return tf.matmul(merge_axes(left, 2, 1), merge_axes(right, 2, 1), transpose_a=True)

    def cheapest(self) -> Form:
        left, right = self.tensors
        terms = left.shape[1]
        if terms in (1, None) or gram_is_cheaper(terms, left.shape[2], right.shape[2]):
            return self
        return self.explicit()

    def squared_norms(self) -> tf.Tensor:
        left, right = self.tensors
        terms = dims(left, start=1)[0]
        if tf.is_tensor(terms):
            cheaper = gram_is_cheaper(terms, left.shape[2], right.shape[2])
            return tf.cond(cheaper, self._gram_norms, super().squared_norms)
        if terms == 1:
            return sum_of_squares(left) * sum_of_squares(right)
        return self._gram_norms()

    def squared_bounds(self) -> tf.Tensor:
        left, right = self.tensors
        terms, uncancelled = dims(left, start=1)[0], _uncancelled(left, right)
        if tf.is_tensor(terms):
            cheaper = gram_is_cheaper(terms, left.shape[2], right.shape[2])
            squares = tf.cond(cheaper, lambda: _gram_squares(left, right), super().squared_norms)
            return bound_of_products(squares, uncancelled, terms)
        if terms == 1:
            return uncancelled
        return bound_of_products(_gram_squares(left, right), uncancelled, terms)

    def _gram_norms(self) -> tf.Tensor:
        def in_float64() -> tf.Tensor:
            wide = [tf.cast(tensor, tf.float64) for tensor in self.tensors]
            # Adding what rounding can still lose keeps the result from falling below the truth.
            return tf.cast(tf.abs(_gram_squares(*wide)) + 1e-15 * _uncancelled(*wide), self.tensors[0].dtype)

        if self.tensors[0].shape[1] in range(_FEW_TERMS + 1):
            return in_float64()
        squares, bound = _gram_squares(*self.tensors), _uncancelled(*self.tensors)
        return tf.cond(tf.reduce_any(squares < CANCELLATION * bound), in_float64, lambda: squares)


def _gram_squares(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.matmul(left, left, transpose_b=True) * tf.matmul(right, right, transpose_b=True), [1, 2])


def _uncancelled(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    width = max(left.shape[2], right.shape[2])
    return uncancelled_squares(sum_of_squares(left, start=2), sum_of_squares(right, start=2), width)


class Cut(NamedTuple):
    """The entries from `start` to `stop` along a weight's `axis`, which is `length` long."""

    axis: int
    length: int
    start: int
    stop: int


class Pieces(Form):
    """A form of its own for each of some cuts that do not overlap, such as the gates of a recurrent kernel."""

    @classmethod
    def of(cls, forms: Mapping[Cut, Form]) -> "Pieces":
        ordered = tuple(sorted(forms.items()))
        return cls(tuple(tensor for _, form in ordered for tensor in form.tensors), ordered)

    def by_cut(self) -> dict[Cut, Form]:
        tensors = iter(self.tensors)
        return {cut: form.map(lambda _: next(tensors)) for cut, form in self.settings}

    def _dense(self) -> tf.Tensor:
        return self._joined([form.dense() for form in self.by_cut().values()], 1)

    def _weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return self._joined([tf.convert_to_tensor(form.weighted_sum(weights)) for form in self.by_cut().values()], 0)

    def _joined(self, parts: list[tf.Tensor], leading_axes: int) -> tf.Tensor:
        """Concatenate the cuts' tensors, with zeros for the entries in between."""
        cuts = [cut for cut, _ in self.settings]
        axis, padded, done = leading_axes + cuts[0].axis, [], 0
        for cut, part in zip(cuts, parts, strict=True):
            amounts = np.zeros((part.shape.rank, 2), np.int32)
            amounts[axis] = cut.start - done, (cut.length - cut.stop) * (cut is cuts[-1])
            if amounts.any():
                part = tf.pad(part, amounts)
            padded.append(part)
            done = cut.stop
        return tf.concat(padded, axis)

    def squared_norms(self) -> tf.Tensor:
        return tf.add_n([form.squared_norms() for form in self.by_cut().values()])

    def squared_bounds(self) -> tf.Tensor:
        return tf.add_n([form.squared_bounds() for form in self.by_cut().values()])

    def cheapest(self) -> Form:
        pieces = Pieces.of({cut: form.cheapest() for cut, form in self.by_cut().items()})
        return replace(pieces, rearrangements=self.rearrangements)


def _add_pieces(forms: Sequence[Form]) -> Form | None:
    """Return the sum as pieces, or None unless all are pieces whose cuts are either equal or apart."""
    by_cut: dict[Cut, list[Form]] = {}
    for form in forms:
        if not isinstance(form, Pieces) or form.rearrangements != forms[0].rearrangements:
            return None
        for cut, piece in form.by_cut().items():
            by_cut.setdefault(cut, []).append(piece)
    if any(one[:2] != other[:2] or one.stop > other.start for one, other in itertools.pairwise(sorted(by_cut))):
        return None
    pieces = Pieces.of({cut: _sum(pieces) for cut, pieces in by_cut.items()})
    return replace(pieces, rearrangements=forms[0].rearrangements)


def add_forms(forms: Sequence[Form]) -> Form | None:
    """Return the gradient of a weight, given that of each of its uses."""
    if not forms:
        return None
    return _sum(forms)


def _sum(forms: Sequence[Form]) -> Form:
    if len(forms) == 1:
        return forms[0]
    pieces = _add_pieces(forms)
    if pieces is not None:
        return pieces
    if not isinstance(forms[0], Dense | Pieces) and all(_can_join(forms[0], form) for form in forms):
        parts = zip(*(form.tensors for form in forms), strict=True)
        return replace(forms[0], tensors=tuple(tf.concat(part, 1) for part in parts))
    return Dense.of(functools.reduce(tf.add, (form.dense() for form in forms)))


def _can_join(one: Form, other: Form) -> bool:
    if (type(one), one.settings, one.rearrangements) != (type(other), other.settings, other.rearrangements):
        return False
    pairs = zip(one.tensors, other.tensors, strict=True)
    return all(a.shape[2:].is_fully_defined() and a.shape[2:] == b.shape[2:] for a, b in pairs)


Forms: TypeAlias = list[Form | None]
"""One for each variable; None if the loss does not depend on it."""


def cheapest(forms: Forms) -> Forms:
    return map_leaves(lambda form: form.cheapest(), forms)


def tensors_of(forms: Forms) -> list[tf.Tensor]:
    """Return the forms' tensors as a nest that can leave a graph, for `with_tensors` to put back."""
    return map_leaves(lambda form: form.tensors, forms)


def with_tensors(forms: Forms, tensors: list[tf.Tensor]) -> Forms:
    return [form and replace(form, tensors=own) for form, own in zip(forms, tensors, strict=True)]
