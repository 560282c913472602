"""The reference networks. They use only Keras' own layers, so they run and load on any backend."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dsource import DsourceError, Spec, keras_compat, nest
from dsource.nest import Element, KeyPath, Specs

if TYPE_CHECKING:
    import keras

REFERENCE_NETWORKS = ("mlp", "lenet5", "linear")
DEFAULT_WIDTHS = (128, 64)
DEFAULT_ACTIVATION = "relu"
_LENET_SIDE = 32
_MAX_CHANNELS = 4
_MIN_SIDE = 8
# A gigabyte of float32, before gradients and the optimizer's state.
_MAX_PARAMETERS = 250_000_000


def mlp(
    features: Element,
    outputs: int,
    *,
    widths: Sequence[int] = DEFAULT_WIDTHS,
    activation: str = DEFAULT_ACTIVATION,
    name: str = "mlp",
    **last_layer: object,
) -> "keras.Model":
    """Return dense layers on all numeric features, flattened and joined, with logits of shape (batch, outputs).

    `features` is a nest of `Spec` for one example. Entries of a dict that are not numbers are left out.
    """
    import keras

    try:
        keras.activations.get(activation)
    except ValueError:
        raise DsourceError(f"{activation!r} is not a Keras activation. Try relu, tanh or gelu.") from None
    specs = _keep(features, is_numeric)
    leaves = nest.flatten(specs)
    if not leaves or not all(map(is_numeric, leaves)):
        raise DsourceError(
            f"mlp needs dense numbers, but the features are {_describe(features)}. "
            "Convert them in the pipeline, or give your own model with --model file.py:name."
        )
    if any(None in spec.shape for spec in leaves):
        raise DsourceError(
            f"mlp needs features of one shape, but they vary: {_describe(specs)}. "
            "Pad or resize them in the pipeline, or use lenet5, which resizes images."
        )
    sizes = [sum(math.prod(spec.shape) for spec in leaves), *widths, outputs]
    parameters = sum(map(math.prod, itertools.pairwise(sizes)))
    if parameters > _MAX_PARAMETERS:
        raise DsourceError(
            f"mlp would have {parameters:,} weights, past the limit of {_MAX_PARAMETERS:,}. "
            "Use smaller features or widths."
        )

    inputs = _inputs(specs)
    rows = []
    for x, spec in zip(nest.flatten(inputs), leaves, strict=True):
        x = _scaled(x, spec)
        if len(x.shape) != 2:
            x = keras.layers.Flatten(data_format="channels_last")(x)
        rows.append(x)
    if len(rows) > 1:
        x = keras.layers.Concatenate()(rows)
    for width in widths:
        x = keras.layers.Dense(width, activation)(x)
    return _model(features, inputs, keras.layers.Dense(outputs, **last_layer)(x), name)


def linear(features: Element, outputs: int, *, has_bias: bool = True) -> "keras.Model":
    """Return `mlp` without hidden layers, starting from zero."""
    return mlp(features, outputs, widths=(), name="linear", use_bias=has_bias, kernel_initializer="zeros")


def lenet5(features: Element, outputs: int, *, any_size: bool = False) -> "keras.Model":
    """Return LeNet-5 on one image, resized to 32×32, with logits of shape (batch, outputs).

    The image may be grey or in colour, with channels last, first or absent, or a flattened square.
    Entries of a dict that are not images are left out. `any_size` accepts other heights and widths than the spec's.
    """
    import keras

    specs = _keep(features, is_image)
    leaves = nest.flatten(specs)
    if len(leaves) != 1 or not is_image(leaves[0]):
        raise DsourceError(
            f"lenet5 needs one image per example, but the features are {_describe(features)}. "
            "Use --model mlp, or give your own with --model file.py:name."
        )
    inputs = _inputs(nest.map_structure(_with_open_sides, specs) if any_size else specs)
    x = _channels_last(_scaled(nest.flatten(inputs)[0], leaves[0]))
    layout = {"data_format": "channels_last"}
    if tuple(x.shape[1:3]) != (_LENET_SIDE, _LENET_SIDE):
        x = keras.layers.Resizing(_LENET_SIDE, _LENET_SIDE, **layout)(x)
    for filters in (6, 16):
        x = keras.layers.Conv2D(filters, 5, activation="relu", use_bias=False, **layout)(x)
        x = keras.layers.MaxPool2D(2, **layout)(x)
    x = keras.layers.Flatten(**layout)(x)
    for width in (120, 84):
        x = keras.layers.Dense(width, "relu")(x)
    return _model(features, inputs, keras.layers.Dense(outputs)(x), "lenet5")


def _model(features: Element, inputs: Element, logits: "keras.KerasTensor", name: str) -> "keras.Model":
    import keras

    if len(nest.flatten(inputs)) < len(nest.flatten(features)):
        inputs = keras_compat.ignoring_other_keys(inputs)
    return keras.Model(inputs, logits, name=name)


def _keep(features: Element, wanted: Callable[[Spec], bool]) -> Element:
    """Return the nest without the dict entries that hold nothing wanted, which Keras ignores when it is called."""
    if isinstance(features, dict):
        kept = {key: _keep(value, wanted) for key, value in features.items()}
        return {key: value for key, value in kept.items() if value is not None} or None
    if nest.is_nested(features) or wanted(features):
        return features
    return None


def is_numeric(spec: Spec) -> bool:
    return spec.layout == "dense" and spec.dtype.kind != "O"


def is_image(spec: Spec) -> bool:
    shape = spec.shape
    if not is_numeric(spec):
        return False
    if len(shape) == 1:
        return unflattened(shape[0]) is not None
    if len(shape) == 3:
        return _is_channels(shape[2]) or _is_channels(shape[0])
    return len(shape) == 2 and all(side is None or side >= _MIN_SIDE for side in shape)


def _is_channels(size: int | None) -> bool:
    return size is not None and size <= _MAX_CHANNELS


def _with_open_sides(spec: Spec) -> Spec:
    if len(spec.shape) == 1:
        return spec
    if len(spec.shape) == 3 and not _is_channels(spec.shape[2]):
        return dataclasses.replace(spec, shape=(spec.shape[0], None, None))
    return dataclasses.replace(spec, shape=(None, None, *spec.shape[2:]))


def unflattened(size: int | None) -> tuple[int, int, int] | None:
    for channels in (1, 3):
        side = math.isqrt((size or 0) // channels)
        if side >= _MIN_SIDE and side * side * channels == size:
            return side, side, channels
    return None


def _channels_last(x: "keras.KerasTensor") -> "keras.KerasTensor":
    import keras

    shape = x.shape[1:]
    if len(shape) == 1:
        return keras.layers.Reshape(unflattened(shape[0]))(x)
    if len(shape) == 2:
        return keras.ops.expand_dims(x, -1)
    return x if _is_channels(shape[2]) else keras.layers.Permute((2, 3, 1))(x)


def _inputs(specs: Specs) -> Element:
    import keras

    def name(path: KeyPath) -> str | None:
        # Keras warns unless a dict's inputs are named after their keys.
        return path[0] if len(path) == 1 and isinstance(path[0], str) and "/" not in path[0] else None

    leaves = nest.flatten_with_paths(specs)
    return nest.pack_as(specs, (keras.Input(s.shape, dtype=s.dtype.name, name=name(path)) for path, s in leaves))


def _scaled(x: "keras.KerasTensor", spec: Spec) -> "keras.KerasTensor":
    """Return floats no larger than 1 where the range is known, since raw pixels make SGD diverge."""
    import keras

    low, high = spec.value_range or (0, {"uint8": 255, "uint16": 65535}.get(spec.dtype.name, 1))
    largest = max(abs(low), abs(high))
    if 1 < largest < math.inf:
        return keras.layers.Rescaling(1 / float(largest))(x)
    return x if spec.dtype.kind == "f" else keras.ops.cast(x, keras.config.floatx())


def _describe(features: Element) -> str:
    if isinstance(features, dict):
        return "{" + ", ".join(f"{key}: {_describe(value)}" for key, value in features.items()) + "}"
    if isinstance(features, (tuple, list)):
        return "(" + ", ".join(map(_describe, features)) + ")"
    kind = "text" if features.dtype.kind == "O" else features.dtype.name
    return f"{features.layout} {kind} {features.shape}".removeprefix("dense ")
