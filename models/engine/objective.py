"""Each example's loss, as Keras would reduce it in a batch of that example alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses import losses
from keras.src.losses.loss import reduce_weighted_values
from keras.src.trainers.compile_utils import CompileLoss

from dsource.models.engine.batches import Batch, count, each, leaves, map_examples
from dsource.models.engine.network import Prediction

Objective = Callable[[Batch, Prediction], list[tf.Tensor]]
"""Returns tensors of shape (examples,): the loss to differentiate, then any parts of it to report."""

# Keras' losses that treat each row on its own, unless their `axis` is the batch's.
ROW_WISE = (
    losses.binary_crossentropy,
    losses.binary_focal_crossentropy,
    losses.categorical_crossentropy,
    losses.categorical_focal_crossentropy,
    losses.categorical_hinge,
    losses.cosine_similarity,
    losses.huber,
    losses.kl_divergence,
    losses.log_cosh,
    losses.mean_absolute_error,
    losses.mean_absolute_percentage_error,
    losses.mean_squared_error,
    losses.mean_squared_logarithmic_error,
    losses.poisson,
    losses.sparse_categorical_crossentropy,
)


def runs_in_python(loss: Any) -> bool:
    return any(getattr(part, "runs_in_python", False) for part in tf.nest.flatten(loss))


def given_gradients(batch: Batch, prediction: Prediction) -> list[tf.Tensor]:
    """An objective of value zero whose gradients with respect to the prediction are the tensors in `batch.y`."""
    total = tf.zeros([count(batch)])
    for tensor, gradient in zip(prediction.floats(), batch.y, strict=True):
        product = tf.cast(tensor, gradient.dtype) * gradient
        total += tf.cast(tf.reduce_sum(product, list(range(1, product.shape.rank))), total.dtype)
    return [total - tf.stop_gradient(total)]


def keras_objective(loss: Any, loss_weights: Any, output_names: Any) -> Objective:
    """From the arguments of `compile`."""
    paired = _ExampleLosses(loss, loss_weights, output_names=output_names)

    def objective(batch: Batch, prediction: Prediction) -> list[tf.Tensor]:
        if loss is None:
            return [tf.zeros([count(batch)], keras.config.floatx())]
        parts: list[tf.Tensor] = []
        paired.parts = parts
        with _one_replica():
            total = paired(batch.y, prediction.outputs(), batch.weight)
        return [total, *parts] if len(parts) > 1 else [total]

    return objective


class _ExampleLosses(CompileLoss):
    """Keras pairs losses with outputs, labels and weights; only the reduction differs."""

    parts: list[tf.Tensor]

    def build(self, y_true: Any, y_pred: Any) -> None:
        with tf.init_scope():
            super().build(y_true, y_pred)

    @property
    def metrics(self) -> list[None]:
        return [None] * len(self._flat_losses)

    def _call_loss(self, loss: keras.Loss, labels: Any, outputs: Any, weight: Any, name: str) -> tf.Tensor:
        reduce = _reduce_rows if _is_row_wise(loss, outputs) else _reduce_alone
        self.parts.append(tf.cast(reduce(loss, labels, outputs, weight), self.dtype))
        return self.parts[-1]


def _is_row_wise(loss: keras.Loss, outputs: Any) -> bool:
    if runs_in_python(loss):
        return True
    if not isinstance(loss, losses.LossFunctionWrapper) or not type(loss).__module__.startswith("keras."):
        return False
    rank = outputs.shape.rank if tf.is_tensor(outputs) else 0
    return rank > 1 and any(loss.fn is known for known in ROW_WISE) and loss._fn_kwargs.get("axis", -1) % rank != 0


def _reduce_rows(loss: keras.Loss, labels: Any, outputs: Any, weight: tf.Tensor | None) -> tf.Tensor:
    """Calls the loss once for the whole batch."""
    if runs_in_python(loss):
        values = loss.call(labels, outputs)  # NumPy code indexes with labels, so they keep their dtype.
    else:
        values = loss.call(*each(lambda tensor: keras.ops.convert_to_tensor(tensor, loss.dtype), (labels, outputs)))
    masks = leaves([get_keras_mask(outputs), get_keras_mask(values)])
    if values.shape.rank == 1 and not masks and loss.reduction != "mean_with_sample_weight":
        return values if weight is None else values * tf.cast(tf.reshape(weight, tf.shape(values)), values.dtype)
    mask = masks[0] & masks[-1] if masks else None
    return _each_alone(lambda *row: reduce_weighted_values(*row, loss.reduction, loss.dtype), values, weight, mask)


def _reduce_alone(loss: keras.Loss, labels: Any, outputs: Any, weight: Any) -> tf.Tensor:
    """Calls the loss on each example, since it may reduce or normalize across the batch."""
    return _each_alone(lambda y, found, w: loss(y, found.outputs(), w), labels, Prediction.of(outputs), weight)


def _each_alone(function: Callable[..., tf.Tensor], *rows: Any) -> tf.Tensor:
    def total(example: Any) -> tf.Tensor:
        return tf.reduce_sum(function(*example))[None]

    return total(rows) if leaves(rows)[0].shape[0] == 1 else map_examples(total, rows)


@contextlib.contextmanager
def _one_replica() -> Iterator[None]:
    """Hides the strategy from the graph being traced, or Keras would divide losses by the number of replicas."""
    graph = tf.compat.v1.get_default_graph()
    stack, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = stack
