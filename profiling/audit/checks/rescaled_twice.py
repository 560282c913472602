"""Pixels that are scaled twice: within the pipeline, or once there and again in the model."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from dsource import keras_compat
from dsource.elements import is_a, to_array
from dsource.nest import Element, KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check

if TYPE_CHECKING:
    import keras

_LEAST_EXAMPLES = 8
_ONE_LEVEL = 1 / 255
# What is left between black and white. Standardized pixels, divided by 127.5, keep about 0.04.
_SQUEEZED = 0.05
_SCALING = (
    r"/=? ?(np\.\w+\()?(255|256|127\.5)|rescal|preprocess_input|convert_image_dtype",
    r"normali[sz]e|to_?tensor",
)


@check("rescaled-twice", follows_from=("source-mutated", "scale-mismatch"))
def rescaled_twice(evidence: Evidence) -> Outcomes:
    for data in evidence.labelled:
        for path, pictures in data.sample.input_pictures.items():
            if pictures.shape[-1] not in (1, 3):
                continue
            if len(pictures) < _LEAST_EXAMPLES:
                yield CannotTell(f"there are too few {data.mode} pictures to show their range")
                continue
            yield APPLIED
            values = pixels.finite(pictures)
            lows, highs = values.min(axis=(0, 1, 2)), values.max(axis=(0, 1, 2))
            if _looks_scaled_twice(lows, highs):
                yield Suspicion(
                    f"{_range(data, path, lows, highs)}, which is what scaling pixels twice gives.",
                    "Scale once. `convert_image_dtype`, `ToTensor`, `rescale=` and `preprocess_input` each do it.",
                    next(reversed(list(data.root.data_stages("map"))), None),
                    data.mode,
                    line_like(data, *_SCALING),
                )
            elif data is evidence.train and evidence.training.model is not None:
                yield from _in_model(evidence.training.model, data, path, lows, highs)


def _range(data: ModeData, path: KeyPath, lows: np.ndarray, highs: np.ndarray) -> str:
    return f"The {data.mode} pictures in {path_name(path)} run from {lows.min():.4g} to {highs.max():.4g}"


def _looks_scaled_twice(lows: np.ndarray, highs: np.ndarray) -> bool:
    """Return whether the range is that of a usual scaling, applied to pixels that were already small."""
    spans = highs - lows
    if not spans.max():
        return False
    if highs.max() < 0:  # The second scaling also took off a mean that is meant for larger pixels.
        return bool(np.all(spans < 0.035 * -lows) and np.all(spans > 0.003 * -lows))
    # Noise or a change of brightness may have widened it.
    return bool(0.6 * _ONE_LEVEL < highs.max() < 3 * _ONE_LEVEL and lows.min() > -3 * _ONE_LEVEL)


def _in_model(model: "keras.Model", data: ModeData, path: KeyPath, lows: np.ndarray, highs: np.ndarray) -> Outcomes:
    """Pass a black and a white picture through the model's front, and see what is left of their difference."""
    shape = data.sample.shapes[path]
    probe = np.stack([np.full(shape, lows.min()), np.full(shape, highs.max())]).astype(np.float32)
    given = contrast = float(highs.max() - lows.min())
    if not given or len(data.sample.inputs) > 1:
        return
    try:
        front = list(_front(model))
    except keras_compat.MissingPartError:
        yield CannotTell("the model's layers cannot be followed on this version of Keras")
        return
    culprit = None
    for operation, call in front:
        try:
            probe = to_array(call(probe))
        except Exception:  # The layer is the user's, and need not take a made-up batch.
            yield CannotTell(f"the model's layer {operation.name!r} could not be tried")
            return
        before, contrast = contrast, float(np.abs(probe[1] - probe[0]).max())
        if contrast < before / 40:
            culprit = operation
    if culprit and 0 < contrast < _SQUEEZED:
        yield Fault(
            f"{_range(data, path, lows, highs)}, and the model scales them again in {culprit.name!r}. That leaves "
            f"{contrast:.2g} between black and white.",
            "Give this model pixels from 0 to 255, or take the scaling out of the model.",
            next(reversed(list(data.root.data_stages("map"))), None),
            line=line_like(data, *_SCALING),
        )


def _front(model: "keras.Model") -> Iterator[tuple["keras.Operation", Callable[[Element], Element]]]:
    """Yield the steps before the first that learns, without the random ones, whose seeds must not move."""
    for operation, call in _steps(model):
        if type(operation).__name__.startswith(("Rand", "Gaussian", "Dropout")):
            continue
        if getattr(operation, "variables", None) and not is_a(operation, "keras", "Normalization"):
            return
        if not getattr(operation, "built", True) and not is_a(operation, "keras", "Rescaling"):
            return  # Calling it would make its weights.
        yield operation, call


def _steps(model: "keras.Model") -> Iterator[tuple["keras.Operation", Callable[[Element], Element]]]:
    steps = keras_compat.leading_operations(model)
    if not steps and is_a(model, "keras", "Sequential"):
        steps = [(layer, layer) for layer in model.layers]
    for operation, call in steps:
        if is_a(operation, "keras", "Sequential", "Functional"):
            yield from _steps(operation)
        else:
            yield operation, call
