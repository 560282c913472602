"""A Keras loss whose gradient is computed by NumPy or numba, and a check of that gradient."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from numpy.typing import ArrayLike

from dsource.errors import DsourceError
from dsource.explain import explain
from dsource.keras_compat import Config, get_mask, set_mask
from dsource.models.backend import losses_from_python
from dsource.models.methods import require_backend
from dsource.models.step.batch_losses import BatchLossError
from dsource.models.step.independence import with_attributes
from dsource.models.step.kept_state import EachAlone
from dsource.nest import Element

LossFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]
# In a check, each score costs two calls of the value function.
_MAX_SCORES = 20_000


@keras.saving.register_keras_serializable("dsource")
class PythonLoss(keras.losses.Loss):
    """A loss given by Python functions of `(scores, labels)`, each called once per batch with NumPy arrays.

    `gradient` returns an array shaped like `scores`: row i is the derivative of example i's own loss.
    `value` returns the losses, of shape (batch,). Without it the loss reads 0, and training is the same.
    Keras applies sample weights and the reduction afterwards, so neither function divides by the batch size.

    With `per_position`, there is one loss for each vector of scores, such as (batch, time), and masks apply.
    `PrivateModel` calls `gradient` once for each example, with a batch of that example alone.
    """

    runs_in_python = True
    _takes_mapped_examples = False  # Whether examples that are differentiated apart may still share a call.

    def __init__(
        self,
        gradient: LossFunction,
        value: LossFunction | None = None,
        *,
        per_position: bool = False,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = None,
        dtype: str | keras.DTypePolicy | None = None,
    ) -> None:
        require_backend("PythonLoss")
        if not callable(gradient) or not (value is None or callable(value)):
            raise DsourceError(
                "PythonLoss takes functions of (scores, labels): the gradient, and optionally the value."
            )
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.gradient = gradient
        self.value = value
        self.per_position = per_position

    def __call__(self, y_true: Element, y_pred: Element, sample_weight: Element = None) -> Element:
        # Keras would cast the labels to float, and NumPy code indexes with them.
        values = self.call(y_true, y_pred)
        set_mask(values, get_mask(y_pred))
        return _Reduction(self.name, self.reduction, self.dtype)(values, values, sample_weight)

    def call(self, y_true: Element, y_pred: Element) -> Element:
        if keras.tree.is_nested(y_pred) or isinstance(y_true, dict):
            raise DsourceError("PythonLoss takes one array of scores and one of labels. Give each output its own loss.")
        mask = get_mask(y_pred)
        if mask is not None and len(mask.shape) > 1 and not self.per_position:
            raise DsourceError("The scores have a mask for each position. Give the loss per_position=True.")
        value = self.value and self.checked_value
        axes = slice(-1) if self.per_position else slice(1)
        scores = keras.ops.cast(y_pred, self.dtype)
        return losses_from_python(
            value, self.checked_gradient, scores, y_true, axes=axes, joins_mapped=self._takes_mapped_examples
        )

    def checked_value(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        assert self.value is not None
        shape = scores.shape[:-1] if self.per_position else scores.shape[:1]
        return _checked_call(self.value, "value", shape, scores, labels)

    def checked_gradient(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return _checked_call(self.gradient, "gradient", scores.shape, scores, labels)

    def _on_each_example(self) -> "PythonLoss":
        """Return a copy whose gradient sees no batch but one of a single example. Values only reach the logs."""

        name = f"The loss's gradient function {_saved_name(self.gradient)}"
        each_alone, is_known_to_work = EachAlone(self.gradient, name), False

        def of_one(example: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            row = np.array(self.gradient(*(part.copy() for part in example)))
            if row.shape != example[0].shape:
                raise DsourceError(
                    f"{name} returned the shape {row.shape} for one example's scores. It must return "
                    f"{example[0].shape}: private training calls it on each example alone."
                )
            return row

        @functools.wraps(self.gradient)
        def gradient(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
            nonlocal is_known_to_work
            rows = np.concatenate(each_alone(of_one, list(zip(scores[:, None], labels[:, None], strict=True))))
            is_known_to_work = is_known_to_work or bool(rows.any())
            if not is_known_to_work and np.any(self.gradient(scores, labels)):
                raise BatchLossError(name)
            return rows

        return with_attributes(self, gradient=gradient)

    def get_config(self) -> Config:
        functions = {"gradient": _saved_name(self.gradient), "value": self.value and _saved_name(self.value)}
        return {**super().get_config(), **functions, "per_position": self.per_position}

    @classmethod
    def from_config(cls, config: Config) -> "PythonLoss":
        functions = {key: _registered(config[key]) for key in ("gradient", "value") if config.get(key)}
        return cls(**{**config, **functions})


class _Reduction(keras.losses.Loss):
    """Keras' own masking, weighting and reduction, for values that are already computed."""

    def call(self, y_true: Element, y_pred: Element) -> Element:
        return y_pred


def _checked_call(
    function: LossFunction, role: str, shape: tuple[int, ...], scores: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    if len(scores) == 0:  # As one device's share of a short last batch may be.
        return np.zeros(shape, scores.dtype)
    who = f"The loss's {role} function {_saved_name(function)}"
    try:
        # Copies, since the arrays share memory with tensors that the step still needs.
        result = np.asarray(function(scores.copy(), labels.copy()))
    except DsourceError:
        raise
    except Exception as error:
        raise DsourceError(f"{who} raised {explain(error)}") from error
    if result.dtype.kind not in "biuf":
        raise DsourceError(f"{who} must return an array of real numbers, but returned {repr(result.tolist())[:40]}.")
    if result.shape != shape:
        raise DsourceError(
            f"{who} returned the shape {result.shape} for scores of shape {scores.shape}. It must return {shape}."
        )
    with np.errstate(over="ignore"):
        result = result.astype(scores.dtype)
    # Scores that overflowed are the network's doing. Loss scaling and private training expect NaN back for them.
    is_sound = np.isfinite(scores).reshape(len(scores), -1).all(axis=1)
    is_broken = is_sound & ~np.isfinite(result).reshape(len(scores), -1).all(axis=1)
    if is_broken.any():
        raise DsourceError(f"{who} returned NaN or infinity for row {is_broken.argmax()}, whose scores are finite.")
    result[~is_sound] = np.nan
    return result


def _saved_name(function: LossFunction) -> str:
    if hasattr(function, "__name__"):
        return keras.saving.get_registered_name(function)
    return type(function).__name__


def _registered(name: str) -> LossFunction:
    function = keras.saving.get_registered_object(name)
    if function is None:
        raise DsourceError(
            f"The saved PythonLoss needs the function {name!r}. Register it with "
            "keras.saving.register_keras_serializable, pass it in custom_objects, or load with compile=False."
        )
    return function


def check_gradient(
    loss: PythonLoss, scores: ArrayLike, labels: ArrayLike, *, step: float = 1e-6, tolerance: float = 1e-4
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
            moved[index] += direction * step * max(1, abs(float(scores[index])))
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
    hints = {-1: " The sign is reversed.", 1 / len(gradient): " Do not divide by the batch size: Keras does."}
    for factor, hint in hints.items():
        if np.allclose(gradient, factor * expected, rtol=1e-3, atol=1e-4 * np.abs(gradient).max()):
            return hint
    return ""
