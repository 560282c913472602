"""Splitting a train step into its forward pass, backward pass and update, on the TensorFlow backend."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dsource.models.forward_backward import ForwardBackward
from dsource.profiling.consumers.keras_model import KerasConsumer
from dsource.profiling.reports.profile import StepParts

_SECONDS_EACH = 0.08


def split_step(consumer: KerasConsumer, batch: Any, step_ms: float) -> StepParts | None:
    """Each part is timed alone, and then they are scaled to add up to the step. None for a custom step."""
    model = consumer.model
    is_stock = type(model).train_step is keras.Model.train_step and not model.run_eagerly
    if not is_stock or not model.trainable_variables or model.distribute_strategy.num_replicas_in_sync > 1:
        return None

    def loss(batch: Any) -> Any:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        outputs = model(x, training=True) if model._call_has_training_arg else model(x)
        return model.compute_loss(x, y, outputs, weight)

    passes = ForwardBackward(
        loss, input_gradients=False, variables=model.trainable_variables, jit_compile=bool(model.jit_compile)
    )
    update = tf.function(
        lambda gradients: model.optimizer.apply(gradients, model.trainable_variables),
        autograph=False,
        jit_compile=bool(model.jit_compile),
    )
    with tf.device(consumer.device):
        value, saved = passes.forward(batch)
        one = tf.ones_like(value)
        gradients = [gradient for gradient, _ in passes.backward(saved, one).variables]
        parts = [
            _seconds(work, consumer.synchronize)
            for work in (lambda: passes.forward(batch), lambda: passes.backward(saved, one), lambda: update(gradients))
        ]
    forward, backward, updating = (part / sum(parts) * step_ms for part in parts)
    return StepParts(forward=forward, backward=backward, update=updating)


def _seconds(work: Callable[[], object], synchronize: Callable[[], None]) -> float:
    work()
    times: list[float] = []
    while sum(times) < _SECONDS_EACH:
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
