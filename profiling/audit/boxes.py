"""Recognizing bounding boxes beside a picture, in any of the usual forms, and how well they fit what it shows."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.sample import OPENING

SIDE = 32
_MOST_BOXES = 64
CORNERS = "left, top, right, bottom"
# Each turns a box's four numbers into left, top, right and bottom.
FORMS = {
    CORNERS: np.eye(4),
    "top, left, bottom, right": np.eye(4)[[1, 0, 3, 2]],
    "left, top, width, height": np.array([[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]),
    "centre, width, height": np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
}


@dataclass(frozen=True)
class Scenes:
    """The first pictures that have a box. Places that only pad are NaN."""

    path: KeyPath
    images: np.ndarray  # (count, height, width, channels), perhaps thinned
    sizes: np.ndarray  # (count, 2): the true width and height
    numbers: np.ndarray  # (count, boxes, 4), as they came

    @property
    def is_in_pixels(self) -> bool:
        return bool(np.nanquantile(np.abs(self.numbers), 0.9) > 2)

    def corners(self, form: str) -> np.ndarray:
        """Return left, top, right and bottom as shares of the picture, if the numbers have this form."""
        corners = self.numbers @ FORMS[form]
        return corners / np.tile(self.sizes, 2)[:, None] if self.is_in_pixels else corners

    @functools.cached_property
    def salience(self) -> np.ndarray:
        """How much each place stands out, from 0 to 1: by its colour against the usual one, or by an edge."""
        both = self._cues[0] + self._cues[1]
        return np.minimum(2 * both / np.maximum(both.max(axis=(1, 2), keepdims=True), 1e-20), 1)

    def likeness_to_objects(self, form: str) -> np.ndarray:
        """Return how much each place looks like those inside the boxes.

        It is a linear model with a few weights, which cannot memorize a picture, and learns even if half the boxes
        are wrong. What is usual at a place is taken off first, so it does not learn where boxes tend to be.
        """
        areas = covered(self.corners(form)).ravel()
        weights = np.linalg.solve(self._products, self._terms @ areas)
        return (weights @ self._terms).reshape(-1, SIDE, SIDE)

    @functools.cached_property
    def _cues(self) -> list[np.ndarray]:
        """How unusual each place's colour is, its edges, its grain, its saturation, and each channel."""
        values = pixels.finite(self.images[..., :3])
        planes = np.stack([pixels.averaged(values[..., channel], SIDE) for channel in range(values.shape[-1])])
        unusual = np.abs(planes - np.median(planes, axis=(2, 3), keepdims=True)).sum(axis=0)
        edges = np.hypot(*np.gradient(planes, axis=(2, 3))).sum(axis=0)
        grain = pixels.averaged(np.abs(np.diff(np.diff(values.mean(axis=3), axis=1), axis=2)), SIDE)
        return [unusual, edges, grain, np.ptp(planes, axis=0), *planes]

    @functools.cached_property
    def _terms(self) -> np.ndarray:
        cues = np.stack([pixels.unit_rows(cue).reshape(cue.shape) for cue in [self.salience, *self._cues]])
        terms = np.concatenate([cues, ndimage.uniform_filter(cues, (1, 1, 5, 5))])
        return (terms - terms.mean(axis=1, keepdims=True)).reshape(len(terms), -1)

    @functools.cached_property
    def _products(self) -> np.ndarray:
        return self._terms @ self._terms.T + 0.01 * len(self.images) * np.eye(len(self._terms), dtype=np.float32)

    def drawn(self, rows: np.ndarray, corners: np.ndarray) -> str:
        """Return a sheet of these pictures, with their boxes in red."""
        side = pixels.TILE
        images = pixels.picked(pixels.in_colour(self.images[rows]), side, side).copy()
        for image, boxes in zip(images, corners[rows], strict=True):
            for box in np.clip(boxes[~np.isnan(boxes[:, 0])] * side, 0, side - 1).astype(int):
                (left, right), (top, bottom) = sorted(box[0::2]), sorted(box[1::2])
                image[top : bottom + 1, [left, right]] = image[[top, bottom], left : right + 1] = (255, 40, 40)
        return pixels.contact_sheet([images])


def scenes_in(epoch: Epoch) -> Iterator[Scenes]:
    """Yield each column that has four numbers a row, or five with a class, beside a picture."""
    sample, originals = epoch.sample, epoch.originals
    picture = next(iter(sample.input_pictures), None)
    if picture is None:
        return
    shapes = originals.shapes(picture)[: min(len(sample.positions), OPENING)]
    for path in originals.paths:
        shape = epoch.columns[path].shape
        if path in sample.pictures or len(shape) not in (1, 2) or shape[-1] not in (4, 5) or not shapes:
            continue
        numbers = originals.rows(path).padded(len(shapes), _MOST_BOXES * shape[-1], np.nan)
        if numbers.shape[1] % shape[-1]:
            continue
        numbers = _without_classes(numbers.reshape(len(shapes), -1, shape[-1]))
        is_padding = np.all(numbers == numbers[..., :1], axis=2) | ~np.isfinite(numbers).all(axis=2)
        numbers[is_padding] = np.nan
        rows = np.flatnonzero(~is_padding.all(axis=1))
        if len(np.unique(numbers[~is_padding])) > 8:  # One-hot rows and flags have few values.
            sizes = np.array([_size_of(shape) for shape in shapes])
            yield Scenes(path, sample.pictures[picture][rows], sizes[rows], numbers[rows])


@functools.cache
def _size_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    pictures = pixels.as_pictures(np.broadcast_to(0, (1, *shape)))
    return (1, 1) if pictures is None else pictures.shape[2:0:-1]


def _without_classes(numbers: np.ndarray) -> np.ndarray:
    if numbers.shape[2] == 4:
        return numbers
    is_first = len(np.unique(numbers[..., 0])) < len(np.unique(numbers[..., -1]))
    return numbers[..., 1:] if is_first else numbers[..., :4]


def covered(corners: np.ndarray) -> np.ndarray:
    """Return how much of each place lies in a box, as (count, SIDE, SIDE). The corners may be in either order."""
    ends = np.sort(np.nan_to_num(corners).reshape(*corners.shape[:2], 2, 2), axis=2) * SIDE
    inside = np.clip(ends[..., None] - np.arange(SIDE), 0, 1).astype(np.float32)
    across, down = np.moveaxis(inside[:, :, 1] - inside[:, :, 0], 2, 0)
    return np.minimum(down.swapaxes(1, 2) @ across, 1)


def fits(salience: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the correlation of each picture's salience with the area of its boxes."""
    return np.sum(pixels.unit_rows(salience) * pixels.unit_rows(areas), axis=1)
