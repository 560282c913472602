"""A few synthetic examples and a disturbed copy of the weights, on which a plan is tried before it is trusted."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dsource.models.engine.batches import Batch, each, leaves, specs, trace
from dsource.models.engine.network import Network, Prediction

# Tried in turn for axes of unknown size.
OPEN_SIZES = (16, 64, 256)


@dataclass(frozen=True)
class Probe:
    network: Network
    batch: Batch
    """Its `y` holds a random gradient for each output, so that no loss is called and no label needs making up."""
    others: Any
    """More inputs like `batch.x`."""
    spec: Batch
    predict: Callable[[Any], Prediction]
    """The batched forward pass for inputs of this size, always with the same seeds."""
    tolerance: float

    @property
    def size(self) -> int:
        return leaves(self.batch.x)[0].shape[0]


def probes(network: Network, spec: Batch, sample_shapes: Any) -> Iterator[Probe]:
    """Probes that the network runs on and gives finite outputs for. There may be none."""
    rng = np.random.default_rng(0)
    # No other axis is as long as the batch, so none can pass for it.
    taken = {size for tensor in leaves(spec.x) for size in tensor.shape}
    size = next(size for size in itertools.count(5, 2) if size not in taken)
    weights = {id(variable): variable for variable in (*network.model.trainable_variables, *network.variables)}
    disturbed = replace(network, stand_ins={key: _disturbed(variable, rng) for key, variable in weights.items()})
    seeds = tf.constant(rng.integers(0, 2**31, (size, 2))) if spec.seeds is not None else None
    forward = trace(lambda x: disturbed.run(x, seeds).prediction, specs(spec.x, size))
    tables = [layer.input_dim for layer in network.model._flatten_layers() if isinstance(layer, keras.layers.Embedding)]
    coarse = any(layer.compute_dtype in ("float16", "bfloat16") for layer in network.model._flatten_layers())

    open_sizes = OPEN_SIZES[: 1 if all(shape[1:].is_fully_defined() for shape in leaves(sample_shapes)) else None]
    for open_size, highest in itertools.product(open_sizes, (min([*tables, 256]), min([*tables, 5]), 2)):
        x, others = (_inputs(spec.x, sample_shapes, size, open_size, highest, rng) for _ in range(2))
        try:
            outputs, other_outputs = forward(x).floats(), forward(others).floats()
        except tf.errors.OpError:
            continue
        if all(np.isfinite(tf.cast(tensor, tf.float64)).all() for tensor in outputs + other_outputs):
            gradients = [tf.constant(rng.normal(size=tensor.shape), tf.float32) for tensor in outputs]
            y_spec = specs([tf.TensorSpec(tensor.shape) for tensor in forward.structured_outputs.floats()])
            batch = Batch(x, gradients, None, seeds)
            yield Probe(
                disturbed, batch, others, Batch(spec.x, y_spec, None, spec.seeds), forward, 0.1 if coarse else 2e-3
            )


def _inputs(spec: Any, shapes: Any, size: int, open_size: int, highest: int, rng: np.random.Generator) -> Any:
    def one(tensor: tf.TensorSpec, shape: tf.TensorShape) -> tf.Tensor:
        return _synthetic(tf.TensorShape([size, *(n or open_size for n in shape[1:])]), tensor.dtype, highest, rng)

    return each(one, spec, shapes)


def _disturbed(variable: keras.Variable, rng: np.random.Generator) -> tf.Variable:
    """Zeros, ones and other symmetric starting values would hide a wrong gradient."""
    value = variable.numpy()
    noise = rng.standard_normal(value.shape, np.float32)
    noise *= 0.5 * (float(np.std(value.ravel()[:10_000].astype(np.float32))) or 0.2)
    return tf.Variable((value + noise).astype(value.dtype, copy=False))


def _synthetic(shape: tf.TensorShape, dtype: tf.DType, highest: int, rng: np.random.Generator) -> tf.Tensor:
    """The lower `highest`, the likelier it is that every value is a valid index and a valid input to a logarithm."""
    if dtype == tf.string:
        return tf.strings.as_string(rng.integers(0, highest, shape))
    if dtype.is_floating:
        return tf.cast(rng.uniform(0.1, 1.9, shape) if highest == 2 else rng.normal(size=shape), dtype)
    values = rng.integers(0, 2 if dtype.is_bool else min(highest, dtype.max), shape)
    if shape.rank > 1:
        # Each row starts with a token and one ends in padding, so that masks hide some steps but never all.
        values[..., 0] = np.maximum(values[..., 0], highest > 1)
        values[1, ..., 1 + shape[-1] // 2 :] = 0
    return tf.cast(values, dtype)
