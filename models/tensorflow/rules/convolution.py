"""Plain, grouped, transposed and depthwise convolutions in 2-D and 3-D. Keras runs 1-D convolutions as 2-D ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from dsource.models.step.clipping import gram_is_cheaper
from dsource.models.tensorflow.batches import Size, dims, merge_axes
from dsource.models.tensorflow.rules.forms import Cut, Dense, Form, Outer, Pieces
from dsource.models.tensorflow.rules.registry import NoRule, Use, rule
from dsource.models.tensorflow.rules.timing import fastest

# Patches of so few channels are slow to gather. With that many places, it pays to time other ways.
_FEW_CHANNELS, _MANY_PLACES = 8, 100
# Up to here a depthwise kernel's patches are small, and TensorFlow's own op took up to 100 times as long as they do.
_FEW_PLACES = 64
# Patches with this many values for each filter are not worth transposing.
_TALL = 4
# The products that joining wastes grow with the number of places joined.
_MOST_JOINED = 4


@dataclass(frozen=True)
class Window:
    """How the kernel moves over its images. Strides and dilations are along the spatial axes."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


_Way = Callable[[tf.Tensor, tf.Tensor, Window], tf.Tensor]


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
        places = gradient.shape[1:-1].num_elements()
        if places and not gram_is_cheaper(places, math.prod(sides) * channels, filters):
            kernels = _quickest_way(images, gradient, window)(images, gradient, window)
            return replace(Dense.of(kernels), rearrangements=self.rearrangements)
        return Outer(_factors(images, gradient, window), None, (("reshape", window.kernel_shape), *self.rearrangements))


def _quickest_way(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> _Way:
    """Return a function that builds each example's gradient, of shape (examples, *kernel's shape)."""
    *sides, channels, _ = window.kernel_shape
    has_unit_steps = {*window.strides, *window.dilations} == {1}
    if channels > _FEW_CHANNELS or not has_unit_steps or gradient.shape[1:-1].num_elements() < _MANY_PLACES:
        return _by_patches
    ways = [_by_patches]
    if _neighbours(gradient.shape[-2], sides[-1]) > 1:
        ways.insert(0, _by_wide_patches)
    if channels <= 2 and len(sides) == 2 and images.shape[1] == 1:
        ways.append(_by_depthwise_convolutions)
    return fastest(ways, (images, gradient), window)


def _factors(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the patch and the output's gradient at each place."""
    left, right = _patches(images, gradient, window), merge_axes(gradient, 1, 1 + len(window.strides), 1)
    left.set_shape([*right.shape[:2], math.prod(window.kernel_shape[:-1])])
    return left, right


def _by_patches(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    left, right = _factors(images, gradient, window)
    if left.shape[2] > _TALL * right.shape[2]:
        # The product transposes its first factor, so that had better be the small one.
        kernels = tf.transpose(tf.matmul(right, left, transpose_a=True), [0, 2, 1])
    else:
        kernels = tf.matmul(left, right, transpose_a=True)
    return tf.reshape(kernels, [-1, *window.kernel_shape])


def _by_depthwise_convolutions(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    """Treat the examples as channels, so that each filter's output gradient is a depthwise kernel."""
    images, gradient = (tf.transpose(tf.squeeze(tensor, 1), [3, 1, 2, 0]) for tensor in (images, gradient))
    filters = tf.unstack(tf.expand_dims(gradient, -1), window.kernel_shape[3])
    kernels = tf.stack([tf.nn.depthwise_conv2d(images, one, [1] * 4, "VALID") for one in filters])
    return tf.reshape(tf.transpose(kernels, [4, 2, 3, 1, 0]), [-1, *window.kernel_shape])


def _by_wide_patches(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    """Treat a few neighbours in a row as one place with more filters, so that they share one wider patch."""
    *others, width, channels, filters = window.kernel_shape
    joined = _neighbours(gradient.shape[-2], width)
    wide = replace(
        window,
        kernel_shape=(*others, width + joined - 1, channels, joined * filters),
        strides=(*window.strides[:-1], joined),
    )
    gradient = tf.reshape(gradient, [-1, *gradient.shape[1:-2], gradient.shape[-2] // joined, joined * filters])
    kernels = tf.reshape(_by_patches(images, gradient, wide), [-1, wide.kernel_shape[-3] * channels, joined * filters])
    parts = [
        tf.slice(kernels, [0, shift * channels, shift * filters], [-1, width * channels, filters])
        for shift in range(joined)
    ]
    return tf.reshape(tf.add_n(parts), [-1, *window.kernel_shape])


def _neighbours(places_in_row: int, kernel_width: int) -> int:
    """Return how many places to join: as many as divide the row evenly, within the limits."""
    return max(count for count in range(1, min(kernel_width, _MOST_JOINED) + 1) if places_in_row % count == 0)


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
        places = self.tensors[1].shape[1:-1].num_elements()
        if places and places <= _FEW_PLACES:
            return self._from_patches(places)
        return self._from_one_op()

    def _from_patches(self, places: int) -> tf.Tensor:
        images, gradient = self.tensors
        height, width, channels, multiplier = self.settings.kernel_shape
        patches = tf.reshape(_patches(images, gradient, self.settings), [-1, places, height * width, channels, 1])
        products = patches * tf.reshape(gradient, [-1, places, 1, channels, multiplier])
        return tf.reshape(tf.reduce_sum(products, 1), [-1, *self.settings.kernel_shape])

    def _from_one_op(self) -> tf.Tensor:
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
    return dims(tensor, start=2)[:-1]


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
