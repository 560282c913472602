"""Planning runs eagerly and unobserved, even when it is asked for in the middle of a trace."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import keras
import tensorflow as tf
from keras.src.backend import compute_output_spec
from tensorflow.python import pywrap_tfe

from dsource.errors import DsourceError
from dsource.models.engine.batches import Batch, each


def in_isolation(function: Callable[[], None]) -> None:
    """Graphs, tapes, strategies and Keras' scopes all belong to a thread, so a new thread is free of them."""
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(function).result()
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise DsourceError(
            "Per-example gradients trace the model and the loss into a graph, but Python code in them branches on or "
            f"iterates over a tensor. Use keras.ops.cond or keras.ops.where there.\n{error}"
        ) from error


@contextlib.contextmanager
def building() -> Iterator[None]:
    """`tf.init_scope`, except that tapes still record: a model's `call` may take a gradient of its own."""
    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def build_if_needed(model: keras.Model, batch: Batch, *, training: bool) -> None:
    """Creates the model's variables without running it."""
    if not all(layer.built for layer in model._flatten_layers()):
        x = each(lambda tensor: keras.KerasTensor((1, *tensor.shape[1:]), tensor.dtype.name), batch.x)
        with building():
            compute_output_spec(model, x, training=training)
