"""Grouped and channels-first convolutions, made of plain ones.

Keras hands both to XLA, which hides the kernel from the rules and compiles anew for each batch size. On a CPU its
gradient of a grouped convolution also took 10 to 50 times as long as these ops do.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

# Narrower groups share one convolution, whose kernel is zero between them.
_CHANNELS_PER_CONVOLUTION = 32


def goes_to_xla(layer: keras.Layer) -> bool:
    if type(layer) not in (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D) or not layer.built:
        return False
    return layer.groups > 1 or (layer.data_format == "channels_first" and not tf.config.list_logical_devices("GPU"))


def convolve(layer: keras.Layer, _: Callable[..., tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
    """Return what the layer's `call` does."""
    rank, padding = inputs.shape.rank, layer.padding
    if layer.data_format == "channels_first":
        inputs = tf.transpose(inputs, [0, *range(2, rank), 1])
    if padding == "causal":
        inputs, padding = (
            tf.pad(inputs, [[0, 0], [layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0], [0, 0]]),
            "valid",
        )
    outputs = []
    for own_inputs, kernel in _plain_parts(inputs, keras.ops.convert_to_tensor(layer.kernel), layer.groups):
        outputs.append(keras.ops.conv(own_inputs, kernel, layer.strides, padding, "channels_last", layer.dilation_rate))
    output = tf.concat(outputs, -1)
    if layer.use_bias:
        output = tf.nn.bias_add(output, keras.ops.convert_to_tensor(layer.bias))
    if layer.data_format == "channels_first":
        output = tf.transpose(output, [0, rank - 1, *range(1, rank - 1)])
    return layer.activation(output)


def _plain_parts(inputs: tf.Tensor, kernel: tf.Tensor, groups: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Return the inputs and kernels of plain convolutions, whose outputs side by side are the grouped one's."""
    most = max(1, _CHANNELS_PER_CONVOLUTION // kernel.shape[-2])
    joined = max(count for count in range(1, most + 1) if groups % count == 0)
    if joined == groups:
        return [(inputs, _block_diagonal(kernel, groups))]
    kernels = [_block_diagonal(own, joined) for own in tf.split(kernel, groups // joined, -1)]
    return list(zip(tf.split(inputs, len(kernels), -1), kernels, strict=True))


def _block_diagonal(kernel: tf.Tensor, groups: int) -> tf.Tensor:
    """Return the kernel of a plain convolution that equals one in `groups` groups."""
    if groups == 1:
        return kernel
    *window, channels, filters = kernel.shape
    blocks = np.kron(np.eye(groups), np.ones((channels, filters // groups)))
    return tf.tile(kernel, [1] * len(window) + [groups, 1]) * tf.constant(blocks, kernel.dtype)
