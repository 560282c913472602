"""Depthwise convolutions, which are also the first half of separable ones."""

import tensorflow as tf

from dsource.models.rules.forms import Form, dims, merge_axes
from dsource.models.rules.registry import NoRule, Use, rule
from dsource.models.rules.windows import padded


@rule("DepthwiseConv2dNative", slots=(1,))
def depthwise_convolution(use: Use) -> Form:
    tensors, window = padded(use, use.input(0), use.gradient)
    if set(window.dilations) != {1}:
        raise NoRule("its depthwise convolution is dilated inside the op")
    return DepthwiseCorrelation(tensors, window)


class DepthwiseCorrelation(Form):
    """Images and output gradients, both of shape (examples, terms, height, width, channels)."""

    def cheapest(self) -> Form:
        return self.explicit()

    def _dense(self) -> tf.Tensor:
        # Channels never meet in a depthwise convolution, so the examples can be treated as more channels.
        examples = dims(self.tensors[0])[0]
        images, gradient = (merge_axes(tf.transpose(tensor, [1, 2, 3, 0, 4]), 1, 1, 1, 2) for tensor in self.tensors)
        height, width, channels, multiplier = self.settings.kernel_shape
        kernels = tf.nn.depthwise_conv2d_backprop_filter(
            images,
            [height, width, examples * channels, multiplier],
            gradient,
            [1, *self.settings.strides, 1],
            "VALID",
        )
        return tf.transpose(tf.reshape(kernels, [height, width, -1, channels, multiplier]), [2, 0, 1, 3, 4])
