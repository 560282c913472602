"""Frozen batch normalization in half the ops, since it makes up most of a pretrained network's graph."""

from collections.abc import Callable

import keras
import tensorflow as tf

from dsource.nest import Element


def is_frozen(layer: keras.Layer) -> bool:
    return type(layer) is keras.layers.BatchNormalization and layer.built and not layer.trainable


def scale_and_shift(
    layer: keras.Layer, call: Callable[..., tf.Tensor], inputs: tf.Tensor, **options: Element
) -> tf.Tensor:
    """Return what the layer's `call` does."""
    is_float32 = inputs.dtype == tf.float32 and layer.compute_dtype == layer.variable_dtype == "float32"
    if not is_float32 or not layer.scale or not layer.center or layer.axis not in (-1, inputs.shape.rank - 1):
        return call(inputs, **options)
    weights = layer.moving_mean, layer.moving_variance, layer.gamma, layer.beta
    mean, variance, gamma, beta = (tf.convert_to_tensor(weight.value) for weight in weights)
    scale = tf.math.rsqrt(variance + layer.epsilon) * gamma
    return tf.nn.bias_add(inputs * scale, beta - mean * scale)
