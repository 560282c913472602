"""Turning `--model` into a Keras model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dsource.errors import DsourceError
from dsource.models.networks import DEFAULT_ACTIVATION, DEFAULT_WIDTHS

if TYPE_CHECKING:
    import keras

    from dsource import DataSource
    from dsource.models.data_sample import DataSample

MODEL_HELP = "mlp, lenet5, a .keras file, or file.py:NAME for a model or a function or class that makes one."
REFERENCE_NETWORKS = ("mlp", "lenet5")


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
    from dsource.models.prepare import make_ready

    check_model_name(name)
    sample = read_sample(source, mode, batch_size or DEFAULT_BATCH_SIZE, seconds=1)
    model = find_model(name, sample, widths=widths, activation=activation)
    make_ready(model, sample)
    return model


def check_model_name(name: str) -> None:
    if name not in REFERENCE_NETWORKS and not name.endswith(".keras") and ":" not in name:
        raise DsourceError(f"Unknown model {name!r}. Give {MODEL_HELP}")


def find_model(name: str, sample: "DataSample", **mlp_options: Any) -> "keras.Model":
    from dsource.cli.target import load_object
    from dsource.models.prepare import as_model, reference_network
    from dsource.models.saving import load_saved

    if name in REFERENCE_NETWORKS:
        return reference_network(name, sample, **mlp_options)
    return load_saved(name) if name.endswith(".keras") else as_model(load_object(name), name)
