"""Convolutions and transposed convolutions."""

from dataclasses import replace

import tensorflow as tf

from dsource.models.rules.forms import Dense, Form, dims, merge_axes
from dsource.models.rules.outer import Outer, gram_is_cheaper
from dsource.models.rules.registry import NoRule, Use, rule
from dsource.models.rules.windows import padded, patches

# Patches of so few channels are slow to gather.
FEW_CHANNELS = 2


@rule("Conv2D", slots=(1,))
def convolution(use: Use) -> Form:
    return _kernel_gradient(use, use.input(0), use.gradient)


@rule("Conv2DBackpropInput", slots=(1,))
def transposed_convolution(use: Use) -> Form:
    # It is the adjoint of a convolution, so its input and its output's gradient change places.
    return _kernel_gradient(use, use.gradient, use.input(2))


def _kernel_gradient(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> Form:
    tensors, window = padded(use, images, gradient)
    if tensors[0].shape[-1] != window.kernel_shape[2]:
        raise NoRule("it is the kernel of a grouped convolution")
    return Correlation(tensors, window)


class Correlation(Form):
    """Padded images and output gradients, both of shape (examples, terms, height, width, channels)."""

    def _dense(self) -> tf.Tensor:
        return replace(self, rearrangements=()).cheapest().dense()

    def cheapest(self) -> Form:
        images, gradient = self.tensors
        window, right = self.settings, merge_axes(gradient, 1, 3, 1)
        height, width, channels, filters = window.kernel_shape
        unit_steps = {*window.strides, *window.dilations} == {1}
        few_places = right.shape[1] is not None and gram_is_cheaper(right.shape[1], height * width * channels, filters)
        if channels <= FEW_CHANNELS and unit_steps and not few_places:
            return Dense((self._by_depthwise_convolutions(),), None, self.rearrangements)
        left = tf.ensure_shape(patches(images, gradient, window), [*right.shape[:2], height * width * channels])
        return Outer((left, right), None, (("reshape", window.kernel_shape), *self.rearrangements)).cheapest()

    def _by_depthwise_convolutions(self) -> tf.Tensor:
        """With the examples as channels, each filter's output gradient is a depthwise kernel for the images."""
        images, gradient = (tf.transpose(merge_axes(tensor, 2, 1, 1, 1), [3, 1, 2, 0]) for tensor in self.tensors)
        filters = tf.unstack(gradient, self.settings.kernel_shape[3])
        kernels = tf.stack([tf.nn.depthwise_conv2d(images, one[..., None], [1] * 4, "VALID") for one in filters])
        shape = [*dims(self.tensors[0])[:2], *self.settings.kernel_shape]
        return tf.reshape(tf.transpose(kernels, [4, 2, 3, 1, 0]), shape)
