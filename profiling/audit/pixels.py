"""Arrays read as pictures: recognizing their layout, shrinking them, and drawing them as evidence."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 28
_LEAST_SIDE, _MOST_CHANNELS = 12, 4
TILE, _GAP = 84, 4


def as_pictures(examples: np.ndarray) -> np.ndarray | None:
    """Return examples as (count, height, width, channels), or None if their shape is not that of a picture."""
    shape = examples.shape[1:]
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        if side * side == shape[0] and side >= 2 * _LEAST_SIDE:
            return examples.reshape(-1, side, side, 1)
    elif len(shape) == 2 and min(shape) >= _LEAST_SIDE:
        return examples[..., None]
    elif len(shape) == 3:
        is_square = shape[1] == shape[2] != shape[0]
        if min(shape[1:]) >= _LEAST_SIDE and (shape[0] <= _MOST_CHANNELS or is_square):
            return np.moveaxis(examples, 1, -1)
        if min(shape[:2]) >= _LEAST_SIDE and shape[2] > 0:
            return examples
    return None


def is_smooth(pictures: np.ndarray) -> bool:
    """Return whether neighbours are alike in both directions, as in a picture and not in a table of that shape."""
    values = finite(pictures[:256])
    spread = values.var(axis=(1, 2)).mean()
    return all(np.mean(np.diff(values, axis=axis) ** 2) < 1.5 * spread for axis in (1, 2))


def finite(values: np.ndarray) -> np.ndarray:
    """Return the values as float32, with zero for those that `non-finite` reports and for absurdly large ones."""
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    values[~(np.abs(values) < 1e15)] = 0
    return values


def picked(pictures: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize by picking pixels, which invents no values."""
    if pictures.shape[1:3] == (height, width):
        return pictures
    rows = ((np.arange(height) + 0.5) * pictures.shape[1] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * pictures.shape[2] / width).astype(int)
    return pictures[:, rows[:, None], columns]


def averaged(planes: np.ndarray, side: int) -> np.ndarray:
    """Resize (count, height, width) to squares, each pixel being the mean of the area that it covers."""
    if planes.shape[1:] == (side, side):
        return planes
    return _area_weights(planes.shape[1], side) @ planes @ _area_weights(planes.shape[2], side).T


def _area_weights(old: int, new: int) -> np.ndarray:
    edges = np.arange(new + 1)[:, None] * old / new
    covered = np.clip(edges - np.arange(old), 0, 1)
    return (np.diff(covered, axis=0) * new / old).astype(np.float32)


def thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Return small grey squares of bytes, each stretched to the full range."""
    step = max(1, min(pictures.shape[1:3]) // (3 * THUMBNAIL_SIDE))
    grey = np.einsum("nhwc->nhw", finite(pictures[:, ::step, ::step]))
    return stretched(averaged(grey, THUMBNAIL_SIDE))


def stretched(examples: np.ndarray) -> np.ndarray:
    """Return bytes, with each example's lowest value at 0 and its highest at 255."""
    axes = tuple(range(1, examples.ndim))
    lifted = examples - examples.min(axis=axes, keepdims=True)
    lifted *= 255 / np.maximum(lifted.max(axis=axes, keepdims=True), 1e-20)
    return np.rint(lifted).astype(np.uint8)


def unit_rows(examples: np.ndarray) -> np.ndarray:
    """Return each example flat, centred and of length one, so that a dot product is a correlation."""
    rows = examples.reshape(len(examples), -1).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
    return rows


def in_colour(pictures: np.ndarray) -> np.ndarray:
    """Return grey planes or pictures as RGB bytes."""
    if pictures.ndim == 3:
        pictures = pictures[..., None]
    if pictures.shape[-1] < 3:
        pictures = pictures[..., :1].repeat(3, axis=-1)
    return stretched(finite(pictures[..., :3]))


def contact_sheet(rows: Sequence[np.ndarray | list[np.ndarray]]) -> str:
    """Return a PNG, in base64, with one row of tiles for each array of pictures."""
    pitch = TILE + _GAP
    sheet = Image.new("RGBA", (pitch * max(map(len, rows)) - _GAP, pitch * len(rows) - _GAP))
    for top, pictures in enumerate(rows):
        for left, picture in enumerate(pictures):
            tile = picked(in_colour(picture[None]), TILE, TILE)[0]
            sheet.paste(Image.fromarray(tile), (left * pitch, top * pitch))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
