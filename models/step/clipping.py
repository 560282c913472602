"""The mathematics of clipping, with its allowance for rounding, for both backends.

A gradient is often held as a sum of terms, and the clipped sum is built from those terms. Where they cancel, the
gradient is short but the sum keeps their rounding errors. So a private step clips by an upper bound on what an example
can add to the sum. Each array's first axis counts examples.
"""

from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from dsource.nest import Element

# A squared norm from inner products that is below this share of what it would be if no term cancelled another could be
# off by more than 1e-4 of itself.
CANCELLATION = 1e-3
# Writing an explicit gradient's element and reading it twice takes about as long as this many multiply-adds.
_ELEMENT_COST = 16
# Of an inner product, in float epsilons of its factors' lengths. Kernels sum in blocks, which keeps it to a few.
_INNER_PRODUCT_ERROR = 16
# Of a sum, in float epsilons times the root of its number of terms. Up to 256 terms, no order of adding errs more.
_SUM_ERROR = 8


@dataclass(frozen=True)
class Clipping:
    norm: float | None
    is_strict: bool = False
    """Whether no input may pass the bound: norms allow for rounding, and a gradient that is not finite counts as 0."""
    weigh_by_size: bool = True
    """Whether a microbatch's clipped mean counts once for each of its examples, or once in all."""

    def factors(self, norms: Element) -> Element:
        """Return what multiplies each gradient, given its norm."""
        if self.norm is None:
            return ops.ones_like(norms)
        return self.norm / ops.maximum(norms, self.norm)

    def microbatch_factors(self, norms: Element, sizes: Element) -> Element:
        """Return what multiplies each microbatch's sum, given the norm of its mean."""
        factors = self.factors(norms)
        if not self.weigh_by_size:
            factors /= sizes
        if self.is_strict:
            factors = ops.where(ops.isfinite(norms), factors, ops.zeros_like(factors))
        return factors


def gram_is_cheaper(terms: Element, rows: int, columns: int) -> Element:
    """Return whether norms from the terms' inner products cost less than building the gradients."""
    return terms < int((_ELEMENT_COST * rows * columns / (rows + columns)) ** 0.5)


def uncancelled_squares(left: Element, right: Element, width: int) -> Element:
    """Return what the squared norms of Σ left ⊗ right would be if no term cancelled another, and nothing underflowed.

    `left` and `right` are the factors' squared lengths, of shape (examples, terms). The longer has `width` entries.
    """
    # One factor's square can vanish while the other is large enough for their product to matter.
    terms = left * right + (left + right) * (float(_limits(left).tiny) * width)
    if terms.shape[1] == 1:
        return ops.squeeze(terms, 1)
    return ops.square(ops.sum(ops.sqrt(terms), 1))


def bound_of_products(squares: Element, uncancelled: Element, terms: Element) -> Element:
    """Return a bound on the squared norms of Σ left ⊗ right as a sum of those terms has them, given computed ones."""
    error = uncancelled * (_INNER_PRODUCT_ERROR * float(_limits(squares).eps))
    return bound_of_sum(ops.abs(squares) + error, uncancelled, terms)


def bound_of_sum(squares: Element, uncancelled: Element, terms: Element) -> Element:
    """Return a bound on the squared norms of sums of terms, given one on the squares of their partial sums."""
    error = ops.sqrt(uncancelled * _as_float(terms, squares)) * (_SUM_ERROR * float(_limits(squares).eps))
    return ops.square(ops.sqrt(squares) + error)


def _limits(array: Element) -> np.finfo:
    return np.finfo(keras.backend.standardize_dtype(array.dtype))


def _as_float(count: Element, like: Element) -> Element:
    if isinstance(count, int | float):
        return float(count)
    return ops.cast(count, like.dtype)
