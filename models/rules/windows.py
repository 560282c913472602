"""How a 2-D convolution's kernel moves over its images. Keras runs 1-D convolutions as 2-D ones."""

from dataclasses import dataclass

import tensorflow as tf

from dsource.models.rules.forms import dims, merge_axes
from dsource.models.rules.registry import Use


@dataclass(frozen=True)
class Window:
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Along height and width."""
    dilations: tuple[int, ...]


def padded(use: Use, images: tf.Tensor, gradient: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Window]:
    """Both tensors as (examples, images, height, width, channels), with the op's padding applied to the images."""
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


def patches(images: tf.Tensor, gradient: tf.Tensor, window: Window) -> tf.Tensor:
    """What the kernel covers at each place: (examples, places, kernel's height × width × channels).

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
