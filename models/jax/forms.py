"""Per-example gradients of one weight, held in whatever form is cheapest. Each array's first axis counts examples."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from dsource.models.jax.batches import along_examples
from dsource.models.step.clipping import CANCELLATION, bound_of_products, gram_is_cheaper, uncancelled_squares

_STATIC = {"static": True}


class Form(abc.ABC):
    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """Return shape (examples, *weight's shape)."""

    @abc.abstractmethod
    def squared_norms(self, *, at_least: bool) -> jax.Array:
        """Return shape (examples,). With `at_least`, neither underflow nor cancelling terms make it too small."""

    @abc.abstractmethod
    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        """Return the sum over examples of weight × gradient."""

    def zeroed(self, keep: jax.Array) -> Self:
        """Return exact zeros, even in place of NaN, for the examples where `keep` is false."""
        return jax.tree.map(lambda array: jnp.where(along_examples(keep, array), array, 0), self)

    def pooled(self, members: jax.Array, present: jax.Array) -> "Form":
        """Return one gradient per row of `members`: the sum over the examples that it lists and that are `present`."""
        picked = jax.tree.map(lambda array: array[members.ravel()], self).zeroed(present.ravel())
        if isinstance(picked, Dense):
            return Dense(picked.gradients.reshape(*members.shape, *picked.gradients.shape[1:]).sum(1))
        return jax.tree.map(lambda array: array.reshape(len(members), -1, *array.shape[2:]), picked).cheapest()

    def cheapest(self) -> "Form":
        """Return the same gradients in the form that gives norms and a weighted sum for the least work."""
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense(Form):
    """The gradients themselves."""

    gradients: jax.Array

    def dense(self) -> jax.Array:
        return self.gradients

    def squared_norms(self, *, at_least: bool) -> jax.Array:
        return _sum_of_squares(self.gradients)

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        return jnp.tensordot(weights.astype(self.gradients.dtype), self.gradients, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outer(Form):
    """Σ left ⊗ right over the terms, from arrays of shape (examples, terms, rows) and (examples, terms, columns)."""

    left: jax.Array
    right: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """The weight's axes, in the order in which the rows and then the columns run over them."""

    def dense(self) -> jax.Array:
        return jax.vmap(self._as_weight)(jnp.einsum("etr,etc->erc", self.left, self.right))

    def squared_norms(self, *, at_least: bool) -> jax.Array:
        _, terms, rows = self.left.shape
        left, right = (jnp.square(factor).sum(2) for factor in (self.left, self.right))
        uncancelled = uncancelled_squares(left, right, max(rows, self.right.shape[2]))
        if terms == 1:
            return uncancelled if at_least else (left * right)[:, 0]
        products = [jnp.einsum("esw,etw->est", factor, factor) for factor in (self.left, self.right)]
        squares = jnp.multiply(*products).sum((1, 2))
        if at_least:
            return bound_of_products(squares, uncancelled, terms)

        def one_by_one() -> jax.Array:
            return jax.lax.map(lambda pair: jnp.square(pair[0].T @ pair[1]).sum(), (self.left, self.right))

        return jax.lax.cond(jnp.any(squares < CANCELLATION * uncancelled), one_by_one, lambda: squares)

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        left, right = self.left, self.right
        weights = weights.astype(left.dtype)[:, None, None]
        if left.shape[2] < right.shape[2]:
            left *= weights
        else:
            right *= weights
        return self._as_weight(left.reshape(-1, left.shape[2]).T @ right.reshape(-1, right.shape[2]))

    def cheapest(self) -> Form:
        _, terms, rows = self.left.shape
        columns = self.right.shape[2]
        if terms == 1 or gram_is_cheaper(terms, rows, columns):
            return self
        return Dense(self.dense())

    def _as_weight(self, matrix: jax.Array) -> jax.Array:
        return matrix.reshape([self.shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows(Form):
    """A table's gradient: `values` of shape (examples, terms, width) go to the rows `indices`, which may repeat."""

    indices: jax.Array
    values: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    def dense(self) -> jax.Array:
        return jax.vmap(self._table)(self.indices, self.values)

    def squared_norms(self, *, at_least: bool) -> jax.Array:
        """Return the norms, once `cheapest` has left each row a single term."""
        return _sum_of_squares(self.values)

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        values = self.values * weights.astype(self.values.dtype)[:, None, None]
        return self._table(self.indices.ravel(), values.reshape(-1, values.shape[2]))

    def cheapest(self) -> Form:
        """Move all that an example adds to a row into one of that row's terms."""
        terms = self.indices.shape[1]
        if terms >= self.shape[0]:
            return Dense(self.dense())

        def joined(indices: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
            ordered = jnp.sort(indices)
            return ordered, jax.ops.segment_sum(values, jnp.searchsorted(ordered, indices), terms)

        indices, values = jax.vmap(joined)(self.indices, self.values)
        return Rows(indices, values, self.shape)

    def _table(self, indices: jax.Array, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, indices, self.shape[0]).reshape(self.shape)


def add_forms(forms: Sequence[Form]) -> Form:
    """Return the gradient of a weight, given that of each of its uses."""
    if len(set(map(_layout, forms))) == 1:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *forms)
    return Dense(functools.reduce(jnp.add, (form.dense() for form in forms)))


def _layout(form: Form) -> tuple[object, ...]:
    arrays, structure = jax.tree.flatten(form)
    return structure, *(array.shape[2:] for array in arrays)


def _sum_of_squares(array: jax.Array) -> jax.Array:
    return jnp.square(array.reshape(len(array), math.prod(array.shape[1:]))).sum(axis=1)
