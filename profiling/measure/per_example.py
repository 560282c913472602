"""A model's twin that takes per-example steps, so that the methods can be timed."""

from typing import Any

import keras

from dsource.errors import DsourceError
from dsource.models import PerExampleModel


def with_per_example_step(model: Any, *, method: str, clip_norm: float | None) -> keras.Model:
    """The same network, optimizer, loss and metrics."""
    if not model.compiled or model._compile_loss is None:
        raise DsourceError("--method and --clip-norm need a model that is compiled with a loss.")
    microbatches = getattr(model, "microbatches", None)
    network = model.network if isinstance(model, PerExampleModel) else model
    twin = PerExampleModel(network, clip_norm=clip_norm, microbatches=microbatches, method=method)
    metrics = model._compile_metrics
    twin.compile(
        model.optimizer,
        model._compile_loss._user_loss,
        loss_weights=model._compile_loss._user_loss_weights,
        metrics=metrics and metrics._user_metrics,
        weighted_metrics=metrics and metrics._user_weighted_metrics,
        jit_compile=model.jit_compile,
    )
    return twin
