"""Turning stored features and labels into what a model trains on, and the limits on their size."""

import dataclasses
import functools
import math
import sys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from dsource import machine
from dsource.errors import DsourceError
from dsource.infer import IMAGE_CHANNELS
from dsource.nest import Element
from dsource.sources.lazy_tf import tf
from dsource.spec import Spec

# 8,192 × 8,192, which as RGB takes 200 MB to decode.
MAX_PIXELS = 2**26


def checked_image_size(image_size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if image_size is None:
        return None
    sizes = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sizes) != 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise DsourceError(f"image_size must be a height and a width, such as 32,32, not {image_size!r}.")
    height, width = np.array(sizes).tolist()
    check_pixels((height, width), "image_size")
    return height, width


def check_pixels(size: Sequence[int], what: str) -> None:
    if len(size) == 2 and size[0] * size[1] > MAX_PIXELS:
        raise DsourceError(
            f"{what}: {size[0]}×{size[1]} is past the limit of {MAX_PIXELS:,} pixels for one image. Make it smaller."
        )


def check_array_size(shape: Sequence[int], size: int, what: str) -> None:
    """Refuse an array of `size` bytes whose images are too large, or that does not fit in memory."""
    check_pixels(shape[1:3], what)
    check_memory(size, what, share="half")  # because the pipeline keeps a copy of its own


def check_memory(size: float, what: object, *, share: str = "a quarter") -> None:
    """Refuse data of `size` bytes that would be held in memory, if it takes more than this share of it."""
    memory, owner = _memory_limit()
    limit = memory // {"half": 2, "a quarter": 4}[share]
    if size > limit:
        raise DsourceError(
            f"{what} takes the data past the limit of {share} of this {owner}'s memory ({limit:,} bytes). Give fewer "
            "files, or store the data as TFRecord, .npy or image files, which are read as they are needed."
        )


@functools.cache
def _memory_limit() -> tuple[int, str]:
    return machine.memory_limit()


def is_image(spec: Spec) -> bool:
    """Return whether a spec of one example is that of a stored picture: bytes in rows and columns."""
    return spec.dtype == np.uint8 and _has_image_shape(spec)


def _has_image_shape(spec: Spec) -> bool:
    shaped = len(spec.shape) == 2 or (len(spec.shape) == 3 and spec.shape[2] in IMAGE_CHANNELS)
    return shaped and spec.layout == "dense"


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Options for features and labels. A `value` is an array or a tensor, and `stored` is the spec of one example."""

    image_size: tuple[int, int] | None = None
    rescale: bool = True
    flatten: bool = False
    one_hot: bool = False

    def feature_spec(self, stored: Spec) -> Spec:
        spec = stored
        if self._resizes(stored) or self._rescales(stored):
            shape = (*(self.image_size or stored.shape[:2]), *(stored.shape[2:] or (1,)))
            spec = dataclasses.replace(spec, shape=shape)
        if self._rescales(stored):
            spec = Spec(spec.shape, "float32", value_range=(0, 1))
        if self.flatten and spec.shape:
            if None in spec.shape:
                raise DsourceError("Features of different sizes cannot be flattened. Give image_size too.")
            spec = dataclasses.replace(spec, shape=(math.prod(size or 0 for size in spec.shape),))
        return spec

    def feature(self, value: Element, stored: Spec) -> Element:
        if (self._resizes(stored) or self._rescales(stored)) and len(stored.shape) == 2:
            value = value[..., None]
        if self._resizes(stored):
            value = self._resize(value, stored)
        if self._rescales(stored):
            value = rescaled(value)
        if self.flatten and stored.shape:
            inner = len(dataclasses.replace(self, flatten=False).feature_spec(stored).shape)
            shape = [-1] * (len(value.shape) - inner) + list(self.feature_spec(stored).shape)
            if isinstance(value, np.ndarray):
                return value.reshape(shape)
            return tf.reshape(value, shape)
        return value

    def label_spec(self, stored: Spec) -> Spec:
        if not self.one_hot or stored.one_hot or stored.multi_hot:
            return stored
        if stored.class_names is None:
            raise DsourceError("one_hot needs labels that are class numbers, counted from 0. Leave it out.")
        shape = stored.shape
        if shape == (1,):
            shape = ()
        return Spec((*shape, len(stored.class_names)), "float32", class_names=stored.class_names)

    def label(self, value: Element, stored: Spec) -> Element:
        if not self.one_hot or stored.one_hot or stored.multi_hot:
            return value
        if stored.shape != (1,):
            value = value[..., None]
        return _cast(_cast(value, "int64") == np.arange(len(stored.class_names or ())), "float32")

    def _rescales(self, stored: Spec) -> bool:
        return self.rescale and is_image(stored)

    def _resizes(self, stored: Spec) -> bool:
        is_float_image = stored.dtype.kind == "f" and _has_image_shape(stored)
        return self.image_size is not None and (is_float_image or is_image(stored))

    def _resize(self, value: Element, stored: Spec) -> Element:
        size = self.image_size or ()
        if isinstance(value, np.ndarray) and not value.size:
            return np.zeros((0, *size, value.shape[-1]), stored.dtype)
        if isinstance(value, np.ndarray) and not sys.modules.get("tensorflow"):
            return _resized_by_pillow(value, size)
        shrinks = any(old is None or old > new for old, new in zip(stored.shape, size, strict=False))
        resized = tf.image.resize(value, size, antialias=shrinks)
        resized = tf.saturate_cast(tf.round(resized), tf.uint8) if is_image(stored) else tf.cast(resized, stored.dtype)
        if isinstance(value, np.ndarray):
            return resized.numpy()
        return resized


def rescaled(pixels: Element) -> Element:
    """Return bytes as float32 in [0, 1]."""
    if isinstance(pixels, np.ndarray):
        return np.multiply(pixels, np.float32(1 / 255), dtype=np.float32)
    return tf.cast(pixels, tf.float32) * np.float32(1 / 255)


def _resized_by_pillow(images: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a batch with the filter that TensorFlow uses too: bilinear, and smoothed where it shrinks."""
    resized = np.empty((len(images), *size, images.shape[3]), np.float32)
    for place, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[place, ..., channel].astype(np.float32))
        resized[place, ..., channel] = np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR))
    if images.dtype == np.uint8:
        resized = np.rint(resized)
    return resized.astype(images.dtype)


def _cast(value: Element, dtype: str) -> Element:
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    return tf.cast(value, dtype)
