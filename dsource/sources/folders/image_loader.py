"""Loading picture files: with TensorFlow's decoders in a pipeline, and with Pillow elsewhere, to the same pixels."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import ImageFile

from dsource.machine import usable_cores
from dsource.sources.images import DEFAULT_SIZE, Decoding, is_deep, opened, orientation_of
from dsource.sources.lazy_tf import tf
from dsource.sources.preparation import rescaled

# Decoders are numbers, so that tensors can hold them. A JPEG's is the factor by which it shrinks as it decodes.
_JPEG_RATIOS = (8, 4, 2, 1)
_PILLOW, _PNG, _PNG_WITH_ALPHA = 0, 3, 5
DECODERS = sorted([_PILLOW, _PNG, _PNG_WITH_ALPHA, *_JPEG_RATIOS])
ADVICE = "Repair or remove such files, or pass --set skip_broken=true."
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# For a smaller picture, threads spend longer on waiting for Python's lock than they save.
_PIXELS_FOR_THREADS = 128 * 128


class ImageLoader:
    """Gives pictures of one size: float32 in [0, 1] with `rescale`, and otherwise uint8."""

    def __init__(self, decoding: Decoding, rescale: bool) -> None:
        self._decoding, self._rescale = decoding, rescale
        self._size, self._channels = decoding.size or DEFAULT_SIZE, decoding.channels or 3

    def of_bytes(self) -> ImageLoader:
        return ImageLoader(self._decoding, rescale=False)

    def choose_decoder(self, path: str, *, thorough: bool = False) -> int:
        """Raise BrokenImageError for a bad header or a cut-off file, and if `thorough` for any damage."""
        with opened(path, path) as image:
            decoder = self._fastest_decoder(image)
            ending = _ENDINGS.get(image.format or "")
            if ending and image.fp:
                image.fp.seek(-len(ending), os.SEEK_END)
                # Some cameras append data after the end, so a wrong ending is only a reason to look closer.
                thorough |= image.fp.read() != ending
            if thorough:
                self._decoding.decode(image)
        return decoder

    def read(self, paths: Sequence[str]) -> np.ndarray:
        images = np.empty((len(paths), *self._size, self._channels), np.uint8)

        def load(place: int) -> int:
            pixels = self._read_with_pillow(paths[place])
            images[place] = _stretched(pixels, self._size)
            return pixels.shape[0] * pixels.shape[1]

        rest = range(1, len(paths))
        if paths and load(0) >= _PIXELS_FOR_THREADS and len(rest) > 1:
            with ThreadPoolExecutor(usable_cores()) as pool:
                list(pool.map(load, rest))
        else:
            list(map(load, rest))
        return rescaled(images) if self._rescale else images

    def one_batch(self, paths: tf.Tensor, choices: tf.Tensor, decoders: list[int]) -> tf.data.Dataset:
        """Return a Dataset whose only element is these images. `choices` are positions in `decoders`."""
        no_autograph = tf.autograph.experimental.do_not_convert

        @no_autograph
        def load(path: tf.Tensor, choice: tf.Tensor) -> tf.Tensor:
            if len(decoders) == 1:
                return self._load(path, decoders[0])
            return tf.switch_case(choice, [functools.partial(self._load, path, decoder) for decoder in decoders])

        @no_autograph
        def refuse(path: tf.Tensor, choice: tf.Tensor) -> tf.Tensor:
            message = tf.strings.join([path, f" is broken or missing, or needs a greater bit_depth. {ADVICE}"])
            with tf.control_dependencies([tf.Assert(tf.size(path) < 0, [message])]):
                return tf.identity(tf.zeros((*self._size, self._channels), "float32" if self._rescale else "uint8"))

        @no_autograph
        def load_or_name(path: tf.Tensor, choice: tf.Tensor) -> tf.data.Dataset:
            file = tf.data.Dataset.from_tensors((path, choice))
            return file.map(load).ignore_errors().concatenate(file.map(refuse)).take(1)

        # Two batches are read at a time, each by half of the cores. AUTOTUNE would start afresh for every batch.
        calls = math.ceil((os.cpu_count() or 1) / 2)
        files, count = tf.data.Dataset.from_tensor_slices((paths, choices)), tf.size(paths, tf.int64)
        at_once = files.map(load, num_parallel_calls=calls if calls > 1 else None).batch(count, drop_remainder=True)
        # TensorFlow's decoders fail without naming the file, so a batch that fails is read again one by one.
        return at_once.ignore_errors().concatenate(files.flat_map(load_or_name).batch(count)).take(1)

    def _fastest_decoder(self, image: ImageFile.ImageFile) -> int:
        if image.format not in _ENDINGS or orientation_of(image) != 1 or "transparency" in image.info or is_deep(image):
            return _PILLOW
        if image.format == "JPEG" and image.mode in ("RGB", "L"):
            most = max(1, min(image.size) // max(self._size))
            return max(ratio for ratio in _JPEG_RATIOS if ratio <= most)
        if image.format == "PNG" and (image.mode == "L" or (image.mode in ("RGB", "P") and self._channels == 3)):
            return _PNG
        if image.format == "PNG" and image.mode == "RGBA" and self._channels == 3:
            return _PNG_WITH_ALPHA
        return _PILLOW

    def _load(self, path: tf.Tensor, decoder: int) -> tf.Tensor:
        if decoder == _PILLOW:
            pixels = tf.numpy_function(self._read_with_pillow, [path], tf.uint8, stateful=False)
            pixels = tf.ensure_shape(pixels, (None, None, self._channels))
        elif decoder in _JPEG_RATIOS:
            content = tf.io.read_file(path)
            pixels = tf.io.decode_jpeg(content, self._channels, ratio=decoder, dct_method="INTEGER_ACCURATE")
        elif decoder == _PNG:
            pixels = tf.io.decode_png(tf.io.read_file(path), self._channels)
        else:
            pixels = tf.cast(tf.io.decode_png(tf.io.read_file(path), 4), tf.float32)
            pixels = tf.round(255 - (255 - pixels[..., :3]) * pixels[..., 3:] / 255)
        # Whole values, so that a prepared store of bytes holds these very pixels.
        image = tf.math.rint(tf.image.resize(pixels, self._size))
        return image * np.float32(1 / 255) if self._rescale else tf.cast(image, tf.uint8)

    def _read_with_pillow(self, path: str | bytes) -> np.ndarray:
        with opened(os.fsdecode(path), os.fsdecode(path)) as file:
            image = self._decoding.decode(file)
            return np.asarray(image).reshape(image.height, image.width, self._channels)


def _stretched(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with the arithmetic of `tf.image.resize`, step for step. Pillow's bilinear filter also smooths."""
    height, width, channels = pixels.shape
    if (height, width) == size:
        return pixels
    above, below, down = _neighbours(height, size[0])
    left, right, across = _neighbours(width, size[1])
    across = np.repeat(across, channels)

    def blended(rows: np.ndarray) -> np.ndarray:
        lines = pixels[rows]
        first, second = (lines.take(columns, axis=1, mode="clip").reshape(len(rows), -1) for columns in (left, right))
        return _between(first.astype(np.float32), second.astype(np.float32), across)

    values = _between(blended(above), blended(below), down[:, None])
    return np.rint(values, out=values).reshape(*size, channels)


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Return `first + (second - first) * share`, in the memory of `second`."""
    second -= first
    second *= share
    second += first
    return second


@functools.lru_cache(256)
def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each pixel of a resized line, the two that it lies between and how far it is towards the second."""
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5)) * np.float32(old / new) - np.float32(0.5)
    first, second = (np.clip(rounded(places), 0, old - 1).astype(np.intp) for rounded in (np.floor, np.ceil))
    return first, second, places - np.floor(places)
