"""Convolutions and transposed convolutions."""

import math

import tensorflow as tf

from dsource.models.rules.forms import Form, dims, merge_axes, reshape
from dsource.models.rules.outer import Outer
from dsource.models.rules.registry import NoRule, Use, rule
from dsource.models.rules.windows import channels_last, patches


@rule("Conv2D", slots=(1,))
def convolution(use: Use) -> Form:
    return _kernel_gradient(use, use.input(0), use.gradient)


@rule("Conv2DBackpropInput", slots=(1,))
def transposed_convolution(use: Use) -> Form:
    # It is the adjoint of a convolution, so its input and its output's gradient change places.
    return _kernel_gradient(use, use.gradient, use.input(2))


def _kernel_gradient(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> Form:
    tensors, window = channels_last(use, images, gradient)
    if tensors[0].shape[-1] != window.kernel_shape[2]:
        raise NoRule("it is the kernel of a grouped convolution")
    return Correlation(tensors, window)


class Correlation(Form):
    """Images correlated with output gradients, both of shape (examples, terms, height, width, channels)."""

    def _dense(self) -> tf.Tensor:
        return self._as_outer().dense()

    def cheapest(self) -> Form:
        outer = self._as_outer()
        return Outer(outer.tensors, None, outer.rearrangements + self.rearrangements).cheapest()

    def _as_outer(self) -> Outer:
        images, gradient = self.tensors
        shape = self.settings.kernel_shape
        right = merge_axes(gradient, 1, 3, 1)
        left = reshape(patches(images, self.settings), [*dims(right)[:2], math.prod(shape[:3])])
        return Outer((left, right)).reshaped(shape)
