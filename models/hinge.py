"""The multi-class hinge loss, with a gradient compiled by numba."""

import functools
from collections.abc import Callable

import keras
import numpy as np

from dsource.errors import DsourceError
from dsource.keras_compat import Config
from dsource.models.python_loss import PythonLoss


@keras.saving.register_keras_serializable("dsource")
class HingeLoss(PythonLoss):
    """Weston and Watkins' loss: the sum over wrong classes j of max(0, margin + scores[j] − scores[label]).

    Scores have the shape (batch, classes). Labels are class numbers or one-hot rows.
    """

    def __init__(
        self,
        *,
        margin: float = 1.0,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = "hinge",
        dtype: str | keras.DTypePolicy | None = None,
    ) -> None:
        self._kernel = _compiled_kernel()
        self.margin = float(margin)
        super().__init__(self._gradient, self._value, reduction=reduction, name=name, dtype=dtype)

    def _value(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows, classes = np.arange(len(scores)), _class_numbers(scores, labels)
        scores = _at_least_float32(scores)
        shortfalls = np.maximum(0, self.margin + scores - scores[rows, classes, None])
        shortfalls[rows, classes] = 0
        return shortfalls.sum(axis=1)

    def _gradient(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._kernel(_at_least_float32(scores), _class_numbers(scores, labels), self.margin)

    def _on_each_example(self) -> PythonLoss:
        """Return the loss itself, whose kernel reads one row at a time, unless a subclass may have changed that."""
        if type(self) is HingeLoss:
            return self
        return super()._on_each_example()

    def get_config(self) -> Config:
        return {**keras.losses.Loss.get_config(self), "margin": self.margin}


def _hinge_gradient(scores: np.ndarray, classes: np.ndarray, margin: float) -> np.ndarray:
    gradient = np.zeros_like(scores)
    for row, label in enumerate(classes):
        for other in range(scores.shape[1]):
            if other != label and margin + scores[row, other] - scores[row, label] > 0:
                gradient[row, other] = 1
                gradient[row, label] -= 1
    return gradient


@functools.cache
def _compiled_kernel() -> Callable[..., np.ndarray]:
    try:
        import numba
    except ImportError as error:
        raise DsourceError(f"The hinge loss needs numba ({error}). Run: pip install 'dsource[numba]'") from error
    return numba.njit(nogil=True)(_hinge_gradient)


def _class_numbers(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the labels as checked indices, since numba does not check bounds."""
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise DsourceError(
            f"The hinge loss needs a score for each of two or more classes, not the shape {scores.shape}."
        )
    if labels.shape == scores.shape:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise DsourceError("The hinge loss needs exactly one class per example, but some labels are not one-hot.")
        return labels.argmax(axis=1)
    if labels.size != len(scores):
        raise DsourceError(f"The hinge loss got labels of shape {labels.shape} for scores of shape {scores.shape}.")
    is_class = np.isin(labels.ravel(), np.arange(scores.shape[1]))
    if not is_class.all():
        raise DsourceError(
            f"The hinge loss got the label {labels.ravel()[~is_class][0]}, "
            f"but the model scores the classes 0 to {scores.shape[1] - 1}."
        )
    return labels.ravel().astype(np.int64)


def _at_least_float32(scores: np.ndarray) -> np.ndarray:
    return scores if scores.dtype == np.float64 else scores.astype(np.float32, copy=False)
