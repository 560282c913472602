"""Loading image files with the fastest right decoder: TensorFlow's for plain JPEG and PNG, and else Pillow's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from dsource.sources.images import is_upright, opened, to_pixels
from dsource.sources.lazy_tf import tf

# Decoders are numbers, so that tensors can hold them. A JPEG's is the factor by which it shrinks as it decodes.
_JPEG_RATIOS = (8, 4, 2, 1)
_PILLOW, _PNG, _PNG_WITH_ALPHA = 0, 3, 5
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
ADVICE = "Repair or remove such files, or pass --set skip_broken=true."


class ImageLoader:
    """Gives images of one size: float32 in [0, 1] with `rescale`, and otherwise uint8."""

    def __init__(self, size: tuple[int, int], channels: int, rescale: bool) -> None:
        self._size, self._channels, self._rescale = size, channels, rescale
        self._dtype = "float32" if rescale else "uint8"

    def choose_decoder(self, path: str, *, thorough: bool) -> int:
        """Raise BrokenImageError for a bad header or a cut-off file, and if `thorough` for any damage."""
        with opened(path, path) as image:
            decoder = self._fastest_decoder(image)
            ending = _ENDINGS.get(image.format or "")
            if ending and image.fp:
                image.fp.seek(-len(ending), os.SEEK_END)
                # Some cameras append data after the end, so a wrong ending is only a reason to look closer.
                thorough |= image.fp.read() != ending
            if thorough:
                to_pixels(image, self._channels, self._size)
        return decoder

    def read(self, paths: Sequence[str], decoders: np.ndarray) -> np.ndarray:
        images = np.empty((len(paths), *self._size, self._channels), self._dtype)
        for place, path in enumerate(paths):
            name = tf.constant(os.fsencode(path))
            try:
                images[place] = self._traced_load(name, int(decoders[place]))
            except tf.errors.OpError:
                self.choose_decoder(path, thorough=True)  # to name the damage, if Pillow finds it too
                images[place] = self._traced_load(name, _PILLOW)
        return images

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
            message = tf.strings.join([path, f" is broken or missing. {ADVICE}"])
            with tf.control_dependencies([tf.Assert(tf.size(path) < 0, [message])]):
                return tf.identity(tf.zeros((*self._size, self._channels), self._dtype))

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

    def _fastest_decoder(self, image: Image.Image) -> int:
        if image.format not in _ENDINGS or not is_upright(image) or "transparency" in image.info:
            return _PILLOW
        if image.format == "JPEG" and image.mode in ("RGB", "L"):
            most = max(1, min(image.height // self._size[0], image.width // self._size[1]))
            return max(ratio for ratio in _JPEG_RATIOS if ratio <= most)
        if image.format == "PNG" and image.mode in ("RGB", "L", "P"):
            return _PNG
        if image.format == "PNG" and image.mode == "RGBA" and self._channels == 3:
            return _PNG_WITH_ALPHA
        return _PILLOW

    @functools.cached_property
    def _traced_load(self) -> Callable[[tf.Tensor, int], tf.Tensor]:
        return tf.function(self._load, autograph=False)

    def _load(self, path: tf.Tensor, decoder: int) -> tf.Tensor:
        if decoder == _PILLOW:
            pixels = tf.numpy_function(self._read_with_pillow, [path], tf.uint8, stateful=False)
            pixels = tf.ensure_shape(pixels, (None, None, self._channels))
        elif decoder in _JPEG_RATIOS:
            # Smoothing the colour planes is wasted on an image that is about to be resized.
            pixels = tf.io.decode_jpeg(tf.io.read_file(path), self._channels, ratio=decoder, fancy_upscaling=False)
        else:
            pixels = tf.io.decode_png(tf.io.read_file(path), 4 if decoder == _PNG_WITH_ALPHA else self._channels)
        image = tf.image.resize(pixels, self._size)
        if decoder == _PNG_WITH_ALPHA:
            image = 255 - (255 - image[..., :3]) * (image[..., 3:] * np.float32(1 / 255))
        if self._rescale:
            return image * np.float32(1 / 255)
        return tf.cast(tf.round(image), tf.uint8)

    def _read_with_pillow(self, path: bytes) -> np.ndarray:
        with opened(os.fsdecode(path), os.fsdecode(path)) as image:
            return to_pixels(image, self._channels, self._size)
