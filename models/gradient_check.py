"""Comparing a Python loss's gradient with finite differences of its value."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dsource.errors import DsourceError

if TYPE_CHECKING:
    from dsource.models.python_loss import PythonLoss

# Each score costs two calls of the value function.
_MAX_SCORES = 20_000


def check_gradient(
    loss: "PythonLoss", scores: Any, labels: Any, *, step: float = 1e-6, tolerance: float = 1e-4
) -> float:
    """Raise `DsourceError` unless the loss's gradient matches its value at `scores`; return the largest error.

    Both functions are called in float64. An error is relative to the example's largest slope. At a kink,
    anything between the slopes on its two sides is right.
    """
    if loss.value is None:
        raise DsourceError("A gradient can only be checked against a value. Give the loss a value function too.")
    scores, labels = np.array(scores, np.float64, ndmin=1), np.asarray(labels)
    if not 0 < scores.size <= _MAX_SCORES or not np.isfinite(scores).all():
        raise DsourceError(f"Check with 1 to {_MAX_SCORES:,} finite scores. A few examples are enough.")
    gradient = loss.checked_gradient(scores, labels)
    values = loss.checked_value(scores, labels)

    slopes = np.empty((2, *scores.shape))
    for index in np.ndindex(scores.shape):
        own = index[: values.ndim]
        for side, direction in enumerate((-1, 1)):
            moved = scores.copy()
            moved[index] += direction * step * max(1, abs(scores[index]))
            changes = (loss.checked_value(moved, labels) - values) / (moved[index] - scores[index])
            slopes[side][index], changes[own] = changes[own], 0
            if np.abs(changes).max() > tolerance * max(1, abs(slopes[side][index])):
                raise DsourceError(
                    f"Changing scores{list(index)} changes another example's value. "
                    "Each value must depend on its own scores alone."
                )

    errors = np.abs(gradient - np.clip(gradient, slopes.min(axis=0), slopes.max(axis=0)))
    within_example = tuple(range(1, scores.ndim))
    largest = np.maximum(np.abs(slopes).max(axis=0), np.abs(gradient)).max(axis=within_example, keepdims=True)
    # Subtracting two nearly equal values leaves this much rounding in a slope.
    rounding = 8 * np.finfo(np.float64).eps * max(1, np.abs(values).max()) / step
    errors = np.divide(errors, largest, out=np.zeros_like(errors), where=errors > rounding)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    if errors[worst] > tolerance:
        expected = slopes.mean(axis=0)
        raise DsourceError(
            f"The gradient at scores{list(worst)} is {gradient[worst]:.6g}, but the value's slope there is "
            f"{expected[worst]:.6g}.{_hint(gradient, expected)}"
        )
    return float(errors[worst])


def _hint(gradient: np.ndarray, expected: np.ndarray) -> str:
    for factor, hint in (
        (-1, " The sign is reversed."),
        (1 / len(gradient), " Do not divide by the batch size: Keras does."),
    ):
        if np.allclose(gradient, factor * expected, rtol=1e-3, atol=1e-4 * np.abs(gradient).max()):
            return hint
    return ""
