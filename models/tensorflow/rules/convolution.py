"""Plain, transposed and depthwise 2-D convolutions. Keras runs 1-D convolutions as 2-D ones."""

from dataclasses import dataclass, replace

import tensorflow as tf

from dsource.models.tensorflow.batches import dims, merge_axes
from dsource.models.tensorflow.rules.forms import Dense, Form, Outer, gram_is_cheaper
from dsource.models.tensorflow.rules.registry import NoRule, Use, rule

# Patches of so few channels are slow to gather.
_FEW_CHANNELS = 2


@dataclass(frozen=True)
class Window:
    """How the kernel moves over its images. Strides and dilations are along height and width."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


@rule("Conv2D", slots=(1,))
def convolution(use: Use) -> Form:
    return _kernel_gradient(use, use.input(0), use.gradient)


@rule("Conv2DBackpropInput", slots=(1,))
def transposed_convolution(use: Use) -> Form:
    # It is the adjoint of a convolution, so its input and its output's gradient change places.
    return _kernel_gradient(use, use.gradient, use.input(2))


def _kernel_gradient(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> Form:
    tensors, window = _padded(use, images, gradient)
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
        if channels <= _FEW_CHANNELS and unit_steps and not few_places:
            return Dense((self._by_depthwise_convolutions(),), None, self.rearrangements)
        left = tf.ensure_shape(_patches(images, gradient, window), [*right.shape[:2], height * width * channels])
        return Outer((left, right), None, (("reshape", window.kernel_shape), *self.rearrangements)).cheapest()

    def _by_depthwise_convolutions(self) -> tf.Tensor:
        """Treat the examples as channels, so that each filter's output gradient is a depthwise kernel."""
        images, gradient = (tf.transpose(merge_axes(tensor, 2, 1, 1, 1), [3, 1, 2, 0]) for tensor in self.tensors)
        filters = tf.unstack(gradient, self.settings.kernel_shape[3])
        kernels = tf.stack([tf.nn.depthwise_conv2d(images, one[..., None], [1] * 4, "VALID") for one in filters])
        shape = [*dims(self.tensors[0])[:2], *self.settings.kernel_shape]
        return tf.reshape(tf.transpose(kernels, [4, 2, 3, 1, 0]), shape)


@rule("DepthwiseConv2dNative", slots=(1,))
def depthwise_convolution(use: Use) -> Form:
    tensors, window = _padded(use, use.input(0), use.gradient)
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
        shape, strides = [height, width, examples * channels, multiplier], [1, *self.settings.strides, 1]
        kernels = tf.nn.depthwise_conv2d_backprop_filter(images, shape, gradient, strides, "VALID")
        return tf.transpose(tf.reshape(kernels, [height, width, -1, channels, multiplier]), [2, 0, 1, 3, 4])


def _padded(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Window]:
    """Return both tensors as (examples, images, height, width, channels), with the op's padding on the images."""
    op, spatial = use.op, (1, 2)
    if op.get_attr("data_format") == b"NCHW":
        spatial = (2, 3)
        images, gradient = (tf.transpose(tensor, [0, 1, 3, 4, 2]) for tensor in (images, gradient))
    strides, dilations = (tuple(op.get_attr(name)[axis] for axis in spatial) for name in ("strides", "dilations"))
    window = Window(tuple(use.weight_shape), strides, dilations)
    if op.get_attr("padding") == b"VALID":
        return (images, gradient), window
    if op.get_attr("padding") == b"EXPLICIT":
        amounts = [op.get_attr("explicit_paddings")[2 * axis : 2 * axis + 2] for axis in spatial]
    else:
        amounts = []
        for axis in (0, 1):
            reach = (dims(gradient)[2 + axis] - 1) * strides[axis] + (window.kernel_shape[axis] - 1) * dilations[axis]
            missing = reach + 1 - dims(images)[2 + axis]
            missing = tf.maximum(missing, 0) if tf.is_tensor(missing) else max(missing, 0)
            amounts.append([missing // 2, missing - missing // 2])
    return (tf.pad(images, [[0, 0], [0, 0], *amounts, [0, 0]]), gradient), window


def _patches(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    """Return what the kernel covers at each place: (examples, places, kernel's height × width × channels).

    Two gathers, of which the second moves whole kernel rows, take a third of the time of `extract_patches`.
    """
    height, width = dims(gradient)[2:4]
    rows, columns = (
        tf.range(places)[:, None] * window.strides[axis] + tf.range(window.kernel_shape[axis]) * window.dilations[axis]
        for axis, places in enumerate((height, width))
    )
    strips = merge_axes(tf.gather(images, columns, axis=3), 1, 1, 2, 2)
    covered = tf.gather(strips, rows[:, None, :] * width + tf.range(width)[:, None], axis=2)
    return merge_axes(covered, 1, 3, 2)
