"""How a 2-D convolution's kernel moves over its images. Keras runs 1-D convolutions as 2-D ones."""

from dataclasses import dataclass

import tensorflow as tf

from dsource.models.rules.forms import merge_axes
from dsource.models.rules.registry import Use


@dataclass(frozen=True)
class Window:
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str


def channels_last(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Window]:
    """Both tensors as (examples, images, height, width, channels), with any explicit padding applied."""
    op = use.op
    order = (0, 2, 3, 1) if op.get_attr("data_format") == b"NCHW" else (0, 1, 2, 3)
    if order[1] != 1:
        images, gradient = (tf.transpose(tensor, [0, 1, 3, 4, 2]) for tensor in (images, gradient))
    padding = op.get_attr("padding").decode()
    if padding == "EXPLICIT":
        amounts = op.get_attr("explicit_paddings")
        images, padding = tf.pad(images, [[0, 0], *(amounts[2 * axis : 2 * axis + 2] for axis in order)]), "VALID"
    strides, dilations = (tuple(op.get_attr(name)[axis] for axis in order) for name in ("strides", "dilations"))
    return (images, gradient), Window(tuple(use.weight_shape), strides, dilations, padding)


def patches(images: tf.Tensor, window: Window) -> tf.Tensor:
    """What the kernel covers at each place: (examples × images, height, width, kernel's height × width × channels)."""
    sizes = [1, *window.kernel_shape[:2], 1]
    flat = merge_axes(images, 2, 1, 1, 1)
    return tf.image.extract_patches(flat, sizes, window.strides, window.dilations, window.padding)
