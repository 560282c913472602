"""Image files as people really have them, read with Pillow."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dsource.errors import DsourceError
from dsource.sources.preparation import MAX_PIXELS, check_pixels
from dsource.sources.summary import Summary
from dsource.spec import Spec

# The content decides the format, whatever the name. Pillow's other formats include some that run programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
DEFAULT_SIZE = (256, 256)
_USUAL_DEPTHS = (8, 10, 12, 14)
# What makes a picture upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BrokenImageError(DsourceError):
    """An image that cannot be read."""


def starts_like_image(data: bytes) -> bool:
    bmp = data[:2] == b"BM" and data[6:10] == bytes(4)
    return data.startswith(_SIGNATURES) or data[8:12] == b"WEBP" or bmp


@contextlib.contextmanager
def opened(file: str | bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image by its path or its content, and check its header. What fails in the block is blamed on `name`."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image:
            check_pixels(image.size, "its size")
            yield image
    except DsourceError as error:
        raise BrokenImageError(f"{name}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BrokenImageError(f"{name} is past the limit of {MAX_PIXELS:,} pixels for one image.") from None
    except UnidentifiedImageError:
        raise BrokenImageError(
            f"{name} is broken, or is no JPEG, PNG, BMP, GIF, WebP, TIFF, PPM or AVIF image."
        ) from None
    # Pillow's decoders raise many kinds.
    except Exception as error:
        raise BrokenImageError(f"{name} is broken: {getattr(error, 'strerror', None) or error}.") from None


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How image files become uint8 pixels: upright, and on white where transparent. `fitted` settles what is None.

    Attributes:
        bit_depth: How many of the bits in a 16-bit file are in use, which says what value is white.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise DsourceError(f"channels must be 1 (grey) or 3 (colour), not {self.channels!r}.")
        if self.bit_depth not in (None, *range(1, 17)):
            raise DsourceError(f"bit_depth must be from 1 to 16, not {self.bit_depth!r}.")

    @property
    def spec(self) -> Spec:
        return Spec((*(self.size or DEFAULT_SIZE), self.channels), "uint8")

    def fitted(self, sample: Iterable[bytes | str], summary: Summary) -> "Decoding":
        """Return the decoding for files like these: grey if all are, and at their own size if they share one."""
        sizes, is_grey, brightest = set(), True, None
        for file in sample:
            # Reading a broken image will name its place.
            with contextlib.suppress(DsourceError), opened(file, "") as image:
                sizes.add(upright_size(image))
                is_grey = is_grey and (image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"))
                if self.bit_depth is None and is_deep(image) and (brightest or 0) < 2**14:
                    brightest = max(brightest or 0, int(_deep_values(image).max()))
        summary.chose_unless_given(image_size=self.size, channels=self.channels)
        bit_depth = self.bit_depth or 16
        if brightest is not None:
            summary.chose_unless_given(bit_depth=None)
            bit_depth = next((bits for bits in _USUAL_DEPTHS if brightest < 2**bits), 16)
            if bit_depth < 16:
                summary.remarks.append(f"The 16-bit pictures use {bit_depth} bits. For more, pass --set bit_depth=16.")
        own_size = sizes.pop() if len(sizes) == 1 else DEFAULT_SIZE
        return Decoding(self.size or own_size, self.channels or (1 if is_grey else 3), bit_depth)

    def decode_all(self, files: Sequence[bytes], name_of: Callable[[int], str]) -> np.ndarray:
        """Return a batch of the images that these bytes hold, smoothly resized."""
        height, width = self.size or DEFAULT_SIZE
        images = np.empty((len(files), height, width, self.channels or 3), np.uint8)
        for place, file in enumerate(files):
            with opened(file, name_of(place)) as image:
                resized = self.decode(image).resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
                images[place] = np.asarray(resized).reshape(images.shape[1:])
        return images

    def decode(self, file: ImageFile.ImageFile) -> Image.Image:
        """Return the image in the mode L or RGB. A large JPEG shrinks as it decodes, which is much cheaper."""
        mode, side = "L" if self.channels == 1 else "RGB", max(self.size or DEFAULT_SIZE)
        image: Image.Image = file
        orientation = orientation_of(file)
        file.draft(mode, (side, side))
        if is_deep(file) or file.mode == "F":
            image = self._as_bytes(file)
        image.load()
        image = upright(image, orientation)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)

    def _as_bytes(self, image: ImageFile.ImageFile) -> Image.Image:
        if image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            white = 1 if values.max() <= 1 else 255
        else:
            values, white = _deep_values(image), 2 ** (self.bit_depth or 16) - 1
            if white < values.max() < 2**16:
                raise DsourceError(
                    f"it has values up to {values.max()}, where {white} is white. Set a greater bit_depth."
                )
        return Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation, where 1 is upright. Pillow turns a TIFF file by itself."""
    # Cameras write damaged EXIF data around sound pictures.
    with contextlib.suppress(Exception):
        if "exif" in image.info and image.format != "TIFF":
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the height and the width."""
    return image.size if orientation_of(image) in (5, 6, 7, 8) else image.size[::-1]


def is_deep(image: ImageFile.ImageFile) -> bool:
    """Return whether a file that is not yet decoded has more than 8 bits for each value."""
    return image.mode.startswith("I") or (image.format == "PNG" and any(tile.args == "RGB;16B" for tile in image.tile))


def _deep_values(image: ImageFile.ImageFile) -> np.ndarray:
    if image.mode.startswith("I") or image.fp is None:
        return np.asarray(image)
    # Pillow keeps only the high bytes of 16-bit colour. Told that they come in the other order, it keeps the low ones.
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()), formats=["PNG"])
    twin.tile = [tile._replace(args="RGB;16L") for tile in twin.tile]
    return np.asarray(image, np.uint16) << 8 | np.asarray(twin)
