"""Refuses networks in which one example's output depends on other examples."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine.batches import each, leaves, specs, take, trace
from dsource.models.engine.probe import Probe
from dsource.models.rules.forms import along_examples

PROBLEM = "Per-example gradients are undefined where examples affect each other:"
NORMALIZE_ALONE = "GroupNormalization or LayerNormalization"


def refuse_stateful(model: keras.Model) -> None:
    _refuse(
        f"{_named(layer)} carries each row's state from batch to batch. Set stateful=False and pass initial_state."
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.RNN) and layer.stateful
    )


def refuse_batch_statistics(model: keras.Model, data_updated_layers: Collection[str]) -> None:
    _refuse(
        f"{_named(layer)} normalizes by the whole batch in training. "
        f"Replace it with {NORMALIZE_ALONE}, or freeze it with trainable=False."
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization) and layer.name in data_updated_layers and layer.trainable
    )


def refuse_mixing(probe: Probe, *, replayable: bool) -> None:
    """Keeps one example, changes the others, and looks at whether its output moves."""
    network, predict = probe.network, probe.predict
    if not replayable:
        network = replace(network, training=False)
        predict = trace(lambda x: network.run(x, probe.batch.seeds).prediction, specs(probe.batch.x, probe.size))
    x = probe.batch.x
    before = predict(x)
    if _differs(before, predict(x)):
        return  # It draws new numbers at each call, so a change would prove nothing.
    # Large neighbours bring out thresholds and maxima over the batch.
    large = each(lambda tensor: tensor * 100 if tensor.dtype.is_floating else tensor, probe.others)
    for kept, others in ((0, probe.others), (probe.size - 1, probe.others), (1, probe.others), (2, large)):
        mine = tf.range(probe.size) == kept
        changed = each(lambda own, other, mine=mine: tf.where(along_examples(mine, own), own, other), x, others)
        try:
            after = predict(changed)
        except tf.errors.OpError:
            continue
        if _differs(take(before, kept, kept + 1), take(after, kept, kept + 1)):
            culprit = _first_to_mix(network.model, lambda x: network.run(x, probe.batch.seeds), x, changed, kept)
            _refuse(
                [
                    f"{_named(culprit)} makes an example's output depend on the rest of its batch. "
                    f"Leave axis 0 out of what it reduces; to normalize, use {NORMALIZE_ALONE}."
                ]
            )


def depends_on_batch_size(probe: Probe) -> bool:
    """Whether an example's output is another in a batch of its own, with the random layers at rest."""
    network = replace(probe.network, training=False)
    last = probe.size - 1
    together = network.run(probe.batch.x, probe.batch.seeds).prediction
    alone = network.run(take(probe.batch.x, last, probe.size), probe.batch.seeds).prediction
    return _differs(take(together, last, probe.size), alone, probe.tolerance)


def _differs(one: Any, other: Any, tolerance: float = 1e-5) -> bool:
    for a, b in zip(leaves(one), leaves(other), strict=True):
        if a.shape != b.shape:
            return True
        if a.dtype.is_floating:
            a, b = (tf.cast(tensor, tf.float64).numpy() for tensor in (a, b))
            if not np.allclose(a, b, rtol=0, atol=tolerance * np.abs(a).max(initial=0)):
                return True
        elif not np.array_equal(a, b):
            return True
    return False


def _first_to_mix(model: keras.Model, run: Callable[[Any], Any], x: Any, changed: Any, kept: int) -> keras.Layer:
    """The innermost layer whose input for the kept example is the same in both runs, but not its output."""
    examples = leaves(x)[0].shape[0]

    def row(nest: Any) -> list[tf.Tensor]:
        tensors = (leaf for leaf in leaves(nest) if isinstance(leaf, tf.Tensor) and leaf.shape.rank)
        return [tensor[kept] for tensor in tensors if tensor.shape[0] == examples]

    calls = zip(_recorded_calls(model, run, x), _recorded_calls(model, run, changed), strict=False)
    for (layer, inputs, outputs), (_, other_inputs, other_outputs) in calls:
        if row(inputs) and not _differs(row(inputs), row(other_inputs)) and _differs(row(outputs), row(other_outputs)):
            return layer
    return model


def _recorded_calls(model: keras.Model, run: Callable[[Any], Any], x: Any) -> list[tuple[keras.Layer, Any, Any]]:
    calls = []

    def recording(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            if tf.executing_eagerly():
                calls.append((layer, (args, kwargs), outputs))
            return outputs

        return record

    with contextlib.ExitStack() as restore:
        for layer in model._flatten_layers(include_self=False):
            own = vars(layer)
            if "call" in own:
                restore.callback(own.update, call=own["call"])
            else:
                restore.callback(own.pop, "call")
            own["call"] = recording(layer, layer.call)
        run(x)
    return calls


def _named(layer: keras.Layer) -> str:
    return f"{layer.name!r} ({type(layer).__name__})"


def _refuse(problems: Any) -> None:
    if lines := [f"\n- {problem}" for problem in problems]:
        raise DsourceError(PROBLEM + "".join(lines))
