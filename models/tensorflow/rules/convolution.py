"""Plain, grouped, transposed and depthwise convolutions in 2-D and 3-D. Keras runs 1-D convolutions as 2-D ones."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from dsource.models.tensorflow.batches import Size, dims, merge_axes
from dsource.models.tensorflow.rules.forms import Cut, Dense, Form, Outer, Pieces, gram_is_cheaper
from dsource.models.tensorflow.rules.registry import NoRule, Use, rule

# Patches of so few channels are slow to gather.
_FEW_CHANNELS = 2


@dataclass(frozen=True)
class Window:
    """How the kernel moves over its images. Strides and dilations are along the spatial axes."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


@rule("Conv2D", "Conv3D", slots=(1,))
def convolution(use: Use) -> Form:
    return _kernel_gradient(use, use.input(0), use.gradient)


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", slots=(1,))
def transposed_convolution(use: Use) -> Form:
    # It is the adjoint of a convolution, so its input and its output's gradient change places.
    return _kernel_gradient(use, use.gradient, use.input(2))


def _kernel_gradient(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> Form:
    (images, gradient), window = _padded(use, images, gradient)
    *sides, channels, filters = window.kernel_shape
    if images.shape[-1] is None:
        raise NoRule("its convolution has an unknown number of channels")
    groups = images.shape[-1] // channels
    if groups == 1:
        return Correlation((images, gradient), window)
    width = filters // groups
    window = replace(window, kernel_shape=(*sides, channels, width))
    pieces = {}
    for group, tensors in enumerate(zip(tf.split(images, groups, -1), tf.split(gradient, groups, -1), strict=True)):
        pieces[Cut(len(sides) + 1, filters, group * width, (group + 1) * width)] = Correlation(tensors, window)
    return Pieces.of(pieces)


class Correlation(Form):
    """Padded images and output gradients, both of shape (examples, terms, *spatial axes, channels)."""

    def _dense(self) -> tf.Tensor:
        return replace(self, rearrangements=()).cheapest().dense()

    def cheapest(self) -> Form:
        images, gradient = self.tensors
        window = self.settings
        *sides, channels, filters = window.kernel_shape
        right, covered = merge_axes(gradient, 1, 1 + len(sides), 1), math.prod(sides) * channels
        unit_steps = {*window.strides, *window.dilations} == {1}
        few_places = right.shape[1] is not None and gram_is_cheaper(right.shape[1], covered, filters)
        if channels <= _FEW_CHANNELS and len(sides) == 2 and unit_steps and not few_places:
            return Dense((self._by_depthwise_convolutions(),), None, self.rearrangements)
        left = _patches(images, gradient, window)
        left.set_shape([*right.shape[:2], covered])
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
        images, gradient = (merge_axes(tf.transpose(tensor, [1, 2, 3, 0, 4]), 1, 1, 1, 2) for tensor in self.tensors)
        height, width, channels, multiplier = self.settings.kernel_shape
        shape, strides = [height, width, dims(images)[3], multiplier], [1, *self.settings.strides, 1]
        kernels = tf.nn.depthwise_conv2d_backprop_filter(images, shape, gradient, strides, "VALID")
        return tf.transpose(tf.reshape(kernels, [height, width, -1, channels, multiplier]), [2, 0, 1, 3, 4])


def _padded(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Window]:
    """Return both tensors as (examples, images, *spatial axes, channels), with the op's padding on the images."""
    op, rank = use.op, len(use.weight_shape)
    spatial = range(1, rank - 1)
    if op.get_attr("data_format").startswith(b"NC"):
        spatial = range(2, rank)
        images, gradient = (tf.transpose(tensor, [0, 1, *range(3, rank + 1), 2]) for tensor in (images, gradient))
    strides, dilations = (tuple(op.get_attr(name)[axis] for axis in spatial) for name in ("strides", "dilations"))
    window = Window(tuple(use.weight_shape), strides, dilations)
    amounts = []
    if op.get_attr("padding") == b"EXPLICIT":
        amounts = [op.get_attr("explicit_paddings")[2 * axis : 2 * axis + 2] for axis in spatial]
    elif op.get_attr("padding") == b"SAME":
        for axis, (places, size) in enumerate(zip(_sides(gradient), _sides(images), strict=True)):
            missing = (places - 1) * strides[axis] + (window.kernel_shape[axis] - 1) * dilations[axis] + 1 - size
            missing = tf.maximum(missing, 0) if tf.is_tensor(missing) else max(missing, 0)
            amounts.append([missing // 2, missing - missing // 2])
    if any(tf.is_tensor(after) or before or after for before, after in amounts):
        images = tf.pad(images, [[0, 0], [0, 0], *amounts, [0, 0]])
    return (images, gradient), window


def _sides(tensor: tf.Tensor) -> list[Size]:
    if tensor.shape[2:-1].is_fully_defined():
        return tensor.shape[2:-1].as_list()
    return dims(tensor)[2:-1]


def _patches(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    """Return what the kernel covers at each place: (examples, places, the kernel's sides × channels).

    Two gathers, of which the second moves whole kernel rows, take a third of the time of `extract_patches`.
    """
    axes = len(window.strides)
    if {*window.kernel_shape[:axes], *window.strides} == {1}:
        return merge_axes(images, 1, 1 + axes, 1)
    places, sizes = _sides(gradient), _sides(images)
    # NumPy adds no ops to the graph.
    arrays = tf.experimental.numpy if any(map(tf.is_tensor, places + sizes)) else np

    def covered(axis: int) -> tf.Tensor:
        offsets = np.arange(window.kernel_shape[axis], dtype=np.int32) * window.dilations[axis]
        return arrays.arange(places[axis], dtype=np.int32)[:, None] * window.strides[axis] + offsets

    strips = merge_axes(tf.gather(images, covered(axes - 1), axis=axes + 1), 1, 1, axes, 2)
    # For each place, the strips that its patch is made of.
    numbers, step = arrays.arange(places[-1], dtype=np.int32)[:, None], places[-1]
    for axis in reversed(range(axes - 1)):
        numbers = covered(axis)[:, None, :, None] * step + numbers[None, :, None, :]
        numbers = arrays.reshape(numbers, [-1, math.prod(window.kernel_shape[axis : axes - 1])])
        step *= sizes[axis]
    return merge_axes(tf.gather(strips, numbers, axis=2), 1, 2, 2)
