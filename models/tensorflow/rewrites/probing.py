"""Stand-ins, on the probe alone, for layers that are known to treat examples apart but expect real data."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from dsource import keras_compat
from dsource.nest import Element


def refuses_unknown_tokens(layer: keras.Layer) -> bool:
    is_lookup = type(layer) in (layers.StringLookup, layers.IntegerLookup)
    return is_lookup and not layer.num_oov_indices and not layer.invert


def look_up_known_tokens(layer: keras.Layer, call: Callable[..., Element], inputs: Element) -> Element:
    """Call a lookup on tokens of its vocabulary in place of the probe's made-up ones, which it would refuse."""
    if not isinstance(inputs, tf.Tensor):
        return call(inputs)
    with tf.init_scope():
        tokens = layer.get_vocabulary(include_special_tokens=False)[:256]
    known = tf.constant(tokens, layer.lookup_table.key_dtype)
    if inputs.dtype != tf.string:
        inputs = tf.strings.as_string(inputs)
    return call(tf.gather(known, tf.strings.to_hash_bucket_fast(inputs, known.shape[0])))


def repeat_tokens(layer: keras.Layer, call: Callable[..., tf.Tensor], texts: tf.Tensor) -> tf.Tensor:
    """Call a TextVectorization, and give each of the probe's texts the same number of tokens, but more than one."""
    return tf.tile(call(texts)[:, :1], [1, 3])


def has_stored_statistics(layer: keras.Layer) -> bool:
    return type(layer) is layers.BatchNormalization and layer.built


def normalize_each_example(
    layer: keras.Layer, call: Callable[..., tf.Tensor], inputs: tf.Tensor, *, skip: bool, **options: Element
) -> tf.Tensor:
    """Call a BatchNormalization on inputs that fit its statistics, or `skip` it and return inputs of size 1.

    The probe's inputs and weights do not. In a deep network the misfit grows from layer to layer, until activations
    saturate and no gradient is left to compare.
    """
    squares = tf.square(tf.cast(tf.stop_gradient(inputs), tf.float32))
    scale = tf.math.rsqrt(tf.reduce_mean(squares, list(range(1, inputs.shape.rank)), keepdims=True) + 1e-6)
    if skip:
        return inputs * tf.cast(scale, inputs.dtype)
    shape = [1] * inputs.shape.rank
    shape[layer.axis] = -1
    variance, mean = (keras_compat.stored_value(own) for own in (layer.moving_variance, layer.moving_mean))
    with tf.init_scope():
        spread, mean = ((variance.numpy() + layer.epsilon) ** 0.5).reshape(shape), mean.numpy().reshape(shape)
    return call(inputs * tf.cast(scale * spread, inputs.dtype) + mean, **options)
