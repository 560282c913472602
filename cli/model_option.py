"""Turning `--model` into a Keras model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dsource.cli.scripts.loading import load_object, stopping_at_fit
from dsource.errors import DsourceError
from dsource.models.networks import DEFAULT_ACTIVATION, DEFAULT_WIDTHS, REFERENCE_NETWORKS

if TYPE_CHECKING:
    import keras

    from dsource.inputs import Inputs

MODEL_HELP = "mlp, lenet5, linear, a .keras file, or file.py:NAME for a model or a function or class that makes one."
DEMO_MODEL = "lenet5"


def resolve_model_name(name: str | None) -> str | None:
    """Return the name with a saved model's path made absolute, since a script may change the working folder."""
    if name is None or name in REFERENCE_NETWORKS:
        return name
    if name.endswith(".keras"):
        return str(Path(name).absolute())
    if ":" not in name:
        raise DsourceError(f"Unknown model {name!r}. Give {MODEL_HELP}")
    return name


def load_model(
    name: str, inputs: "Inputs", *, widths: Sequence[int] = DEFAULT_WIDTHS, activation: str = DEFAULT_ACTIVATION
) -> "keras.Model":
    """Return the model that `name` stands for, built and compiled for the data."""
    from dsource.models.data_sample import read_sample
    from dsource.models.prepare import make_ready, own_model, reference_network

    name = resolve_model_name(name) or name
    sample = read_sample(inputs, seconds=1)
    if name in REFERENCE_NETWORKS:
        model = reference_network(name, sample, widths=widths, activation=activation)
    else:
        model = own_model(name, load_model_object)
    make_ready(model, sample)
    return model


def load_model_object(reference: str) -> object:
    """Return what `file.py:NAME` names. A function that trains the model that it makes gives it untrained instead."""
    import keras

    item = load_object(reference)
    if callable(item) and not isinstance(item, keras.Layer):
        return stopping_at_fit(item, reference, lambda fit: fit.model)
    return item
