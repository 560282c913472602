"""Gradients that are sums of outer products, as those of a matrix product's weight are."""

import numpy as np
import tensorflow as tf

from dsource.models.rules.forms import Form, Size, along_examples, dims, merge_axes, sum_of_squares

# The Gram form's rounding error is a few float epsilons of (Σ|left||right|)². A result below this share of that
# bound could be off by more than about 1e-4 of itself, so it is computed again in float64.
CANCELLATION = 1e-3
# Writing an explicit gradient's element and reading it twice takes about as long as this many multiply-adds.
ELEMENT_COST = 16


def gram_is_cheaper(terms: Size, rows: int, columns: int) -> bool | tf.Tensor:
    return terms < int((ELEMENT_COST * rows * columns / (rows + columns)) ** 0.5)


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
        terms = dims(left)[1]
        if not tf.is_tensor(terms):
            return sum_of_squares(left) * sum_of_squares(right) if terms == 1 else self._gram_norms()
        cheaper = gram_is_cheaper(terms, left.shape[2], right.shape[2])
        return tf.cond(cheaper, self._gram_norms, super().squared_norms)

    def lost_to_underflow(self) -> tf.Tensor:
        # One factor's square can vanish while the other is large enough for their product to matter.
        left, right = self.tensors
        smallest = float(np.finfo(left.dtype.as_numpy_dtype).tiny) * max(left.shape[2], right.shape[2])
        return (sum_of_squares(left) + sum_of_squares(right)) * (smallest * tf.cast(dims(left)[1], left.dtype))

    def _gram_norms(self) -> tf.Tensor:
        squares, bound = _gram_sums(*self.tensors)

        def in_float64() -> tf.Tensor:
            exact, bound = _gram_sums(*(tf.cast(tensor, tf.float64) for tensor in self.tensors))
            # Adding what rounding can still lose keeps the result from falling below the truth.
            return tf.cast(tf.abs(exact) + 1e-15 * bound, squares.dtype)

        return tf.cond(tf.reduce_any(squares < CANCELLATION * bound), in_float64, lambda: squares)


def _gram_sums(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The squared norms, and what they would be if no term cancelled another."""
    products = tf.matmul(left, left, transpose_b=True) * tf.matmul(right, right, transpose_b=True)
    lengths = tf.sqrt(tf.linalg.diag_part(products))
    return tf.reduce_sum(products, [1, 2]), tf.square(tf.reduce_sum(lengths, 1))
