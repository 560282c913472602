"""Image files as people really have them, read with Pillow."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from dsource.errors import DsourceError
from dsource.sources.prepare import MAX_PIXELS, check_pixels
from dsource.spec import Spec

# The content decides the format, whatever the name. Pillow's other formats include some that run programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
DEFAULT_SIZE = (256, 256)


class BrokenImageError(DsourceError):
    """An image that cannot be read."""


def starts_like_image(data: bytes) -> bool:
    bmp = data[:2] == b"BM" and data[6:10] == bytes(4)
    return data.startswith(_SIGNATURES) or data[8:12] == b"WEBP" or bmp


@contextlib.contextmanager
def opened(file: str | os.PathLike[str] | IO[bytes], name: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image and check its header. Whatever fails inside the block is blamed on `name`."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_pixels(image.size, name)
            yield image
    except DsourceError as error:
        raise BrokenImageError(str(error)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BrokenImageError(f"{name} is past the limit of {MAX_PIXELS:,} pixels for one image.") from None
    except UnidentifiedImageError:
        raise BrokenImageError(
            f"{name} is broken, or is no JPEG, PNG, BMP, GIF, WebP, TIFF, PPM or AVIF image."
        ) from None
    # Pillow's decoders raise many kinds.
    except Exception as error:
        raise BrokenImageError(f"{name} is broken: {getattr(error, 'strerror', None) or error}.") from None


def common_spec(images: Sequence[bytes], image_size: tuple[int, int] | None) -> Spec:
    """Return the spec to decode these files to: grey if all are, and their own size if they share one."""
    sizes, grey = set(), True
    for data in images:
        # Reading a broken image will name its place.
        with contextlib.suppress(DsourceError), opened(io.BytesIO(data), "") as image:
            sizes.add(image.size[::-1])
            grey = grey and (image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"))
    if len(sizes) == 1 and not image_size:
        image_size = sizes.pop()
    return Spec((*(image_size or DEFAULT_SIZE), 1 if grey else 3), "uint8")


def is_upright(image: Image.Image) -> bool:
    return "exif" not in image.info or image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def to_pixels(image: Image.Image, channels: int, at_least: tuple[int, int]) -> np.ndarray:
    """Return upright uint8 pixels, (height, width, 1 or 3), on white where transparent.

    A large image is shrunk by a whole factor towards `at_least`, which is much cheaper than decoding it all.
    """
    image.draft(None, (max(at_least), max(at_least)))
    image.load()
    # Cameras write damaged EXIF data around sound pictures.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535
        if image.mode == "F":
            white = 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    factor = min(image.height // at_least[0], image.width // at_least[1])
    if factor > 1:
        image = image.reduce(factor)
    return np.asarray(image).reshape(image.height, image.width, channels)


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)).reshape(*size, -1)
