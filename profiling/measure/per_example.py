"""A model's twin that takes per-example steps, so that the methods can be timed."""

import keras

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.models import PerExampleModel


def with_per_example_step(model: keras.Model, *, method: str, clip_norm: float | None) -> keras.Model:
    """Return a model with the same network, optimizer, loss and metrics."""
    if not model.compiled or keras_compat.compiled_loss(model) is None:
        raise DsourceError("--method and --clip-norm need a model that is compiled with a loss.")
    microbatches = getattr(model, "microbatches", None)
    network = model.network if isinstance(model, PerExampleModel) else model
    twin = PerExampleModel(network, clip_norm=clip_norm, microbatches=microbatches, method=method)
    twin.compile(**keras_compat.compile_arguments(model))
    return twin
