"""Synthetic examples and disturbed weights, on which a network shows whether it mixes examples.

No gradient rests on this test, since each example is computed alone. But alone, such a network is not the one that
its author meant, nor the one that `predict` runs.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import keras
import numpy as np

from dsource import nest
from dsource.keras_compat import all_layers
from dsource.models.jax.batches import Batch, along_examples, specs_of
from dsource.models.jax.network import Network, Values
from dsource.models.step import batch_losses
from dsource.models.step.independence import LayerCall, recording_layer_calls, refuse_mixing_layer
from dsource.nest import Element


def refuse_mixing(network: Network, batch: Batch, *, is_penalized: bool) -> None:
    """Refuse the network if changing the others moves an example's output, or if its loss needs the others."""
    rng, like = np.random.default_rng(0), batch.x
    # No other axis is as long as the batch, so none can pass for it.
    taken = {size for array in nest.flatten(like) for size in array.shape[1:]}
    size = next(size for size in itertools.count(5, 2) if size not in taken)
    values = [jnp.asarray(_disturbed(weight, rng)) for weight in network.weights]
    embeddings = [layer for layer in all_layers(network.model) if isinstance(layer, keras.layers.Embedding)]
    table_size = min([256, *(layer.input_dim for layer in embeddings)])
    predict = jax.jit(network.predict)

    def inputs(highest: int) -> Element:
        return jax.tree.map(lambda spec: _synthetic(spec, highest, rng), specs_of(like, size))

    for highest in (table_size, min(table_size, 5), 2):
        x, other_x = inputs(highest), inputs(highest)
        try:
            before = _as_numpy(predict(values, x))
        except Exception:  # It may take only batches of one, or only real data.
            continue
        if not all(np.isfinite(array).all() for array in before):
            continue
        # Large neighbours bring out thresholds and maxima over the batch.
        large = jax.tree.map(_enlarged, other_x)
        for kept, others in ((0, other_x), (size - 1, other_x), (1, other_x), (2, large)):
            changed = _keep_one(kept, x, others)
            if _differs(_row(before, kept, size), _row(predict(values, changed), kept, size)):
                refuse_mixing_layer(_first_to_mix(network, values, x, changed, kept))
        outputs = predict(values, x).values, predict(values, other_x).values
        batch_losses.refuse_batch_losses(network.loss, specs_of(batch.y, 1), *outputs)
        if is_penalized:
            batch_losses.refuse_batch_penalties(functools.partial(jax.jit(network.penalties), values), x, other_x)
        return


def _disturbed(weight: keras.Variable, rng: np.random.Generator) -> np.ndarray:
    """Return the value, with noise if it is trainable, since zeros and other symmetric starts would hide mixing."""
    value = np.asarray(weight.value)
    if not weight.trainable or not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    noise = rng.standard_normal(value.shape, np.float32)
    noise *= 0.5 * (float(np.std(value.ravel()[:10_000].astype(np.float32))) or 0.2)
    return np.asarray(value + noise, value.dtype)


def _synthetic(spec: jax.ShapeDtypeStruct, highest: int, rng: np.random.Generator) -> np.ndarray:
    """Return random inputs. The lower `highest`, the likelier that all are valid as indices and in a logarithm."""
    if spec.dtype == bool:
        return rng.random(spec.shape) < 0.5
    if jnp.issubdtype(spec.dtype, jnp.integer):
        return rng.integers(0, min(highest, np.iinfo(spec.dtype).max), spec.shape).astype(spec.dtype)
    if highest == 2:
        return rng.uniform(0.1, 1.9, spec.shape).astype(spec.dtype)
    return rng.normal(size=spec.shape).astype(spec.dtype)


def _enlarged(array: np.ndarray) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jnp.floating):
        return (array * 100).astype(array.dtype)
    return array


def _keep_one(kept: int, x: Element, others: Element) -> Element:
    def mixed(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(along_examples(np.arange(len(own)) == kept, own), own, other)

    return jax.tree.map(mixed, x, others)


def _as_numpy(arrays: Element) -> list[np.ndarray]:
    return [np.asarray(leaf, np.float64) for leaf in nest.flatten(arrays) if isinstance(leaf, jax.Array | np.ndarray)]


def _row(arrays: Element, row: int, size: int) -> list[np.ndarray]:
    return [array[row] for array in _as_numpy(arrays) if array.shape[:1] == (size,)]


def _differs(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    pairs = zip(one, other, strict=True)
    return not all(np.allclose(a, b, rtol=0, atol=1e-5 * np.abs(a).max(initial=0)) for a, b in pairs)


def _first_to_mix(network: Network, values: Values, x: Element, changed: Element, kept: int) -> keras.Layer:
    """Return the innermost layer whose input for the kept example is the same in both runs, but not its output."""
    size = len(nest.flatten(x)[0])
    calls = zip(_layer_calls(network, values, x), _layer_calls(network, values, changed), strict=False)
    for (layer, *one), (_, *other) in calls:
        inputs, outputs, other_inputs, other_outputs = (_row(part, kept, size) for part in (*one, *other))
        if inputs and not _differs(inputs, other_inputs) and _differs(outputs, other_outputs):
            return layer
    return network.model


def _layer_calls(network: Network, values: Values, x: Element) -> list[LayerCall]:
    with recording_layer_calls(network.model, is_eager=lambda arrays: not is_traced(arrays)) as calls:
        network.predict(*jax.device_put((values, x)))
    return calls


def is_traced(arrays: Element) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in nest.flatten(arrays))
