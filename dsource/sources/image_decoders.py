"""The fastest decoder that reads a file rightly: TensorFlow's for plain JPEG and PNG, and Pillow for the rest."""

import functools
import os
from typing import Any

import numpy as np

from dsource.sources.images import is_upright, opened, to_pixels

# A JPEG decoder can shrink by these factors as it goes, and they name its variants.
_JPEG_RATIOS = (8, 4, 2, 1)
PILLOW, PNG, PNG_WITH_ALPHA = 0, 3, 5
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


def choose_decoder(path: str, size: tuple[int, int], channels: int, *, thorough: bool) -> int:
    """Raises BrokenImageError for a bad header or a cut-off file, and if `thorough` for any damage."""
    with opened(path, path) as image:
        decoder, ending = PILLOW, _ENDINGS.get(image.format or "")
        if ending and is_upright(image) and "transparency" not in image.info:
            if image.format == "JPEG" and image.mode in ("RGB", "L"):
                most = max(1, min(image.height // size[0], image.width // size[1]))
                decoder = next(ratio for ratio in _JPEG_RATIOS if ratio <= most)
            elif image.format == "PNG" and image.mode in ("RGB", "L", "P"):
                decoder = PNG
            elif image.format == "PNG" and image.mode == "RGBA" and channels == 3:
                decoder = PNG_WITH_ALPHA
        if ending:
            assert image.fp is not None
            image.fp.seek(-len(ending), os.SEEK_END)
            # Some cameras append data after the end, so a wrong ending is only a suspicion.
            thorough = image.fp.read() != ending or thorough
        if thorough:
            to_pixels(image, channels, size)
    return decoder


def load_image(path: Any, decoder: Any, *, among: list[int], size: tuple[int, int], channels: int) -> Any:
    """Float pixels from 0 to 255 at `size`. `decoder` is a tensor that holds a position in `among`."""
    import tensorflow as tf

    branches = [functools.partial(_load, path, kind, size, channels) for kind in among]
    return branches[0]() if len(branches) == 1 else tf.switch_case(decoder, branches)


def read_with_pillow(path: bytes, size: tuple[int, int], channels: int) -> np.ndarray:
    with opened(os.fsdecode(path), os.fsdecode(path)) as image:
        return to_pixels(image, channels, size)


def _load(path: Any, decoder: int, size: tuple[int, int], channels: int) -> Any:
    import tensorflow as tf

    if decoder == PILLOW:
        read = functools.partial(read_with_pillow, size=size, channels=channels)
        pixels = tf.ensure_shape(tf.numpy_function(read, [path], tf.uint8, stateful=False), (None, None, channels))
    elif decoder in _JPEG_RATIOS:
        # Smoothing the colour planes is wasted on an image that is about to be resized.
        pixels = tf.io.decode_jpeg(tf.io.read_file(path), channels, ratio=decoder, fancy_upscaling=False)
    else:
        pixels = tf.io.decode_png(tf.io.read_file(path), 4 if decoder == PNG_WITH_ALPHA else channels)
    image = tf.image.resize(pixels, size)
    if decoder == PNG_WITH_ALPHA:
        image = 255 - (255 - image[..., :3]) * (image[..., 3:] * np.float32(1 / 255))
    return image
