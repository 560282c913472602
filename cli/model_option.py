"""Turning `--model` into a Keras model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dsource.cli.loading import load_object
from dsource.errors import DsourceError
from dsource.models.networks import DEFAULT_ACTIVATION, DEFAULT_WIDTHS, REFERENCE_NETWORKS

if TYPE_CHECKING:
    import keras

    from dsource import DataSource

MODEL_HELP = "mlp, lenet5, a .keras file, or file.py:NAME for a model or a function or class that makes one."


def load_model(
    name: str,
    source: "DataSource",
    *,
    mode: str = "train",
    batch_size: int | None = None,
    widths: Sequence[int] = DEFAULT_WIDTHS,
    activation: str = DEFAULT_ACTIVATION,
) -> "keras.Model":
    """The model that `name` stands for, built and compiled for the source's data."""
    from dsource.adapt import DEFAULT_BATCH_SIZE
    from dsource.models.data_sample import read_sample
    from dsource.models.prepare import make_ready, own_model, reference_network

    check_model_name(name)
    sample = read_sample(source, mode, batch_size or DEFAULT_BATCH_SIZE, seconds=1)
    if name in REFERENCE_NETWORKS:
        model = reference_network(name, sample, widths=widths, activation=activation)
    else:
        model = own_model(name, load_object)
    make_ready(model, sample)
    return model


def check_model_name(name: str) -> None:
    if name not in REFERENCE_NETWORKS and not name.endswith(".keras") and ":" not in name:
        raise DsourceError(f"Unknown model {name!r}. Give {MODEL_HELP}")
