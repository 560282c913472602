"""Each example's loss and squared gradient norm, averaged over checkpoints in one pass over the data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dsource import DsourceError, elements, nest
from dsource.keras_compat import CompiledLoss, compiled_loss
from dsource.models.scoring.checkpoints import Weights
from dsource.models.scoring.reading import in_chunks
from dsource.models.scoring.table import Scores, highest_first
from dsource.models.step.recipe import Clipping
from dsource.models.tensorflow.batches import Batch, as_batch, map_leaves, specs_of
from dsource.models.tensorflow.engine import Engine
from dsource.models.tensorflow.graphs import trace
from dsource.models.tensorflow.network import Network


def score(
    network: keras.Model,
    checkpoints: Sequence[Weights],
    batches: Iterable[Any],
    *,
    by: str,
    keep: int,
    advance: Callable[[float], object],
) -> tuple[Scores, dict[int, Any]]:
    """The scores, and the `keep` highest examples themselves by index. Changes the weights of `network`."""
    measure = _Measure(network)
    means, classes, top, start = [], [], [], 0
    for chunk in in_chunks(batches):
        totals = [np.zeros((2, elements.batch_length(batch) or 0)) for batch in chunk]
        for weights in checkpoints:
            network.set_weights(weights)
            for batch, total in zip(chunk, totals, strict=True):
                losses, norms, outputs = measure(batch)
                total += losses, np.square(norms, dtype=np.float64)
                advance(len(losses) / len(checkpoints))
                if weights is checkpoints[-1]:
                    classes.append(_classes(elements.unpack(batch)[1], outputs))
        for batch, total in zip(chunk, totals, strict=True):
            means.append(total / len(checkpoints))
            values = means[-1][0 if by == "loss" else 1]
            top += [(values[row], start + row, batch, row) for row in sorted(highest_first(values)[:keep].tolist())]
            top = [top[place] for place in sorted(highest_first(np.array([item[0] for item in top]))[:keep])]
            start += len(values)
    if not start:
        raise elements.empty_error()
    loss, self_influence = np.concatenate(means, axis=1)
    known = [part for part in classes if part is not None]
    examples = {index: _example(batch, row) for _, index, batch, row in top}
    return Scores(loss, self_influence, np.concatenate(known) if len(known) == len(classes) else None), examples


def check_has_example_losses(network: keras.Model) -> None:
    if network.loss is None or type(network).compute_loss is not keras.Model.compute_loss:
        raise DsourceError(
            "The model computes its own loss for a whole batch, so an example has none. Compile it with a loss."
        )
    if any(getattr(loss, "value", True) is None for loss in nest.flatten(network.loss)):
        raise DsourceError("The model's PythonLoss has a gradient but no value, so it cannot rank. Give it `value`.")


class _Measure:
    """Losses, gradient norms and outputs, as in inference: dropout would only add noise to a score."""

    def __init__(self, network: keras.Model) -> None:
        self._network = network
        self._spec: Any = None
        self._function: Any = None

    def __call__(self, element: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        batch = as_batch(elements.unpack(element))
        spec = specs_of(batch) if self._spec is None else map_leaves(_covering, self._spec, specs_of(batch))
        if spec != self._spec:
            self._spec, self._function = spec, self._traced(spec, batch)
        losses, norms, outputs = self._function(batch)
        return losses.numpy(), norms.numpy(), outputs

    def _traced(self, spec: Batch, sample: Batch) -> Any:
        network = self._network
        loss = compiled_loss(network) or CompiledLoss(None)
        engine = Engine(Network(network, network.trainable_variables, training=False), loss, spec, sample)

        def measure(batch: Batch) -> Any:
            report = engine.clipped_sum(engine.seeded(batch), Clipping(None)).rows
            return report.losses[0], report.norms, report.prediction.values

        return trace(measure, spec)


def _covering(one: tf.TensorSpec, other: tf.TensorSpec) -> tf.TensorSpec:
    return one.most_specific_common_supertype([other])


def _classes(labels: Any, outputs: Any) -> np.ndarray | None:
    """Rows of (label, prediction), if there is one class per example and one output per class."""
    if not isinstance(labels, np.ndarray) or not tf.is_tensor(outputs) or outputs.shape.rank != 2:
        return None
    examples, width = outputs.shape
    if width < 2 or labels.dtype.kind not in "biuf":
        return None
    if labels.shape == (examples, width) and labels.min() >= 0 and np.allclose(labels.sum(axis=1), 1, atol=0.01):
        labels = labels.argmax(axis=1)
    if labels.size != examples or (labels != np.round(labels)).any():
        return None
    return np.stack([labels.ravel().astype(np.int64), np.argmax(outputs.numpy(), axis=1)], axis=1)


def _example(batch: Any, row: int) -> Any:
    return next(example for place, example in enumerate(elements.examples_in(batch)) if place == row)
