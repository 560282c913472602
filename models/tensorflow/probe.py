"""Synthetic examples and disturbed weights, on which a network shows whether it mixes examples."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from dsource.keras_compat import all_layers
from dsource.models.step.independence import LayerCall, recording_layer_calls, refuse_mixing_layer
from dsource.models.tensorflow import batches
from dsource.models.tensorflow.batches import Batch, leaves, map_leaves, slice_rows, specs_of
from dsource.models.tensorflow.graphs import Traced, trace
from dsource.models.tensorflow.network import Network, Prediction
from dsource.nest import Element

# Tried in turn for axes of unknown size.
_OPEN_SIZES = (16, 64, 256)


@dataclass(frozen=True)
class Probe:
    network: Network
    size: int
    batch: Batch
    """Its `y` holds a random gradient for each output, so that no loss is called and no label needs making up."""
    other_x: Element
    spec: Batch
    predict: Traced
    """The batched forward pass for inputs of this size, always with the same seeds."""
    tolerance: float
    predictions: tuple[Prediction, Prediction]
    """For `batch.x` and for `other_x`."""


def make_probes(network: Network, spec: Batch, sample_x: Element) -> Iterator[Probe]:
    """Yield probes, with examples shaped like `sample_x`'s, that the network gives finite outputs for, if any."""
    rng, layers = np.random.default_rng(0), all_layers(network.model)
    sample_x = map_leaves(_without_single_steps, sample_x, spec.x)
    # No other axis is as long as the batch, so none can pass for it.
    taken = {size for tensor in leaves(spec.x) for size in tensor.shape}
    size = next(size for size in itertools.count(5, 2) if size not in taken)
    weights = {id(variable): variable for variable in (*network.model.trainable_variables, *network.variables)}
    network = replace(network, stand_ins={key: _disturbed(variable, rng) for key, variable in weights.items()})
    seeds = map_leaves(lambda _: tf.constant(rng.integers(0, 2**31, (size, 2))), spec.seeds)
    as_written = replace(network, for_batch=False)
    predict = trace(lambda x: as_written.run(x, seeds).prediction, specs_of(spec.x, size))
    gradient_specs = [tf.TensorSpec([None, *tensor.shape[1:]]) for tensor in predict.structured_outputs.floats()]
    spec = Batch(spec.x, gradient_specs, None, spec.seeds)
    tolerance = 0.1 if any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers) else 2e-3
    table_size = min([256, *(layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding))])

    def inputs(open_size: int, highest: int) -> Element:
        def one(like: tf.TensorSpec) -> tf.Tensor:
            return _synthetic([size, *(length or open_size for length in like.shape[1:])], like.dtype, highest, rng)

        return map_leaves(one, sample_x)

    for open_size in _OPEN_SIZES:
        for highest in (table_size, min(table_size, 5), 2):
            x, other_x = inputs(open_size, highest), inputs(open_size, highest)
            try:
                predictions = predict(x), predict(other_x)
            except tf.errors.OpError:
                continue
            outputs, other_outputs = (prediction.floats() for prediction in predictions)
            if all(np.isfinite(_as_numpy(tensor)).all() for tensor in outputs + other_outputs):
                gradients = [tf.constant(rng.standard_normal(tensor.shape, np.float32)) for tensor in outputs]
                yield Probe(
                    network, size, Batch(x, gradients, None, seeds), other_x, spec, predict, tolerance, predictions
                )
        if batches.has_fixed_examples(sample_x):
            return


def _without_single_steps(sample: tf.TensorSpec, spec: tf.TensorSpec) -> tf.TensorSpec:
    """Open each axis that may vary but is 1 long in the sample, which would hide how it is folded into the batch."""
    shape = sample.shape.as_list()
    for axis, size in enumerate(spec.shape):
        if size is None and shape[axis] == 1:
            shape[axis] = None
    return tf.TensorSpec(shape, sample.dtype)


def _disturbed(variable: keras.Variable, rng: np.random.Generator) -> tf.Variable:
    """Return a copy with noise, since zeros, ones and other symmetric starting values would hide a wrong gradient."""
    value = variable.numpy()
    noise = rng.standard_normal(value.shape, np.float32)
    noise *= 0.5 * (float(np.std(value.ravel()[:10_000].astype(np.float32))) or 0.2)
    return tf.Variable((value + noise).astype(value.dtype, copy=False))


def _synthetic(shape: list[int], dtype: tf.DType, highest: int, rng: np.random.Generator) -> tf.Tensor:
    """Return random inputs. The lower `highest`, the likelier that all are valid as indices and in a logarithm."""
    if dtype == tf.string:
        return tf.strings.as_string(rng.integers(0, highest, shape))
    if dtype.is_floating and highest == 2:
        return tf.cast(rng.uniform(0.1, 1.9, shape), dtype)
    if dtype.is_floating:
        return tf.cast(rng.normal(size=shape), dtype)
    values = rng.integers(0, 2 if dtype.is_bool else min(highest, dtype.max), shape)
    if len(shape) > 1:
        # Each row starts with a token and one ends in padding, so that masks hide some steps but never all.
        values[..., 0] = np.maximum(values[..., 0], highest > 1)
        values[1, ..., 1 + shape[-1] // 2 :] = 0
    return tf.cast(values, dtype)


def refuse_mixing(probe: Probe, *, replayable: bool) -> None:
    """Keep one example, change the others, and refuse the network if that example's output moves."""
    network, predict, x, seeds = probe.network, probe.predict, probe.batch.x, probe.batch.seeds
    before = probe.predictions[0]
    if not replayable:
        network = replace(network, training=False)
        predict = trace(lambda x: network.run(x, seeds).prediction, specs_of(x, probe.size))
        before = predict(x)
    if _differs(before, predict(x)):
        return  # It draws new numbers at each call, so a change would prove nothing.
    # Large neighbours bring out thresholds and maxima over the batch.
    large = map_leaves(lambda tensor: tensor * 100 if tensor.dtype.is_floating else tensor, probe.other_x)
    for kept, others in ((0, probe.other_x), (probe.size - 1, probe.other_x), (1, probe.other_x), (2, large)):
        changed = _keep_one(kept, x, others)
        try:
            after = predict(changed)
        except tf.errors.OpError:
            continue
        if _differs(slice_rows(before, kept, kept + 1), slice_rows(after, kept, kept + 1)):
            refuse_mixing_layer(_first_to_mix(network, probe.batch, changed, kept))


def _as_numpy(tensor: tf.Tensor) -> np.ndarray:
    """Return floats of at least 32 bits, without a copy if they are. A language model's outputs are large."""
    return np.asarray(tensor if tensor.dtype.size >= 4 else tf.cast(tensor, tf.float32))


def _keep_one(kept: int, x: Element, others: Element) -> Element:
    is_kept = tf.range(batches.row_count(x)) == kept
    return map_leaves(lambda own, other: tf.where(batches.along_examples(is_kept, own), own, other), x, others)


def _differs(one: Element, other: Element) -> bool:
    for a, b in zip(leaves(one), leaves(other), strict=True):
        if a.shape != b.shape:
            return True
        if a.dtype.is_floating:
            a, b = _as_numpy(a), _as_numpy(b)
            if not np.allclose(a, b, rtol=0, atol=1e-5 * np.abs(a).max(initial=0)):
                return True
        elif not np.array_equal(a, b):
            return True
    return False


def _first_to_mix(network: Network, batch: Batch, changed: Element, kept: int) -> keras.Layer:
    """Return the innermost layer whose input for the kept example is the same in both runs, but not its output."""

    def row(nest: Element) -> list[tf.Tensor]:
        tensors = [leaf for leaf in leaves(nest) if isinstance(leaf, tf.Tensor) and leaf.shape.rank]
        return [tensor[kept] for tensor in tensors if tensor.shape[0] == batches.row_count(batch)]

    calls = zip(_layer_calls(network, batch.x, batch.seeds), _layer_calls(network, changed, batch.seeds), strict=False)
    for (layer, inputs, outputs), (_, other_inputs, other_outputs) in calls:
        if row(inputs) and not _differs(row(inputs), row(other_inputs)) and _differs(row(outputs), row(other_outputs)):
            return layer
    return network.model


def _layer_calls(network: Network, x: Element, seeds: tf.Tensor | None) -> list[LayerCall]:
    with recording_layer_calls(network.model, is_eager=lambda _: tf.executing_eagerly()) as calls:
        network.run(x, seeds)
    return calls
