"""Recognizing segmentation masks: pictures that are made of flat regions, beside a picture that is not."""

import functools
from dataclasses import dataclass

import numpy as np

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.sample import Sample

_MOST_EXAMPLES = 1024
_FLAT_SHARE = 0.5
MASK_NAMES = r"(mask|seg|label|target|annot|\b(y|m|gt)\b)"


@dataclass(frozen=True)
class MaskedPictures:
    path: KeyPath
    images: np.ndarray  # (count, height, width, channels)
    masks: np.ndarray  # (count, height, width), one number for each pixel
    is_plain: bool  # whether that is the mask's own number, and not a code for several channels

    @functools.cached_property
    def flat(self) -> np.ndarray:
        return _flat(self.masks)

    def drawn(self, rows: np.ndarray, marked: np.ndarray) -> str:
        """Return a sheet of these examples: the images, their masks, and the images with `marked` pixels in red."""
        images = pixels.picked(pixels.in_colour(self.images[rows]), *marked.shape[1:])
        overlaid = images.copy()
        overlaid[marked] = 0.3 * overlaid[marked] + (178, 20, 20)
        return pixels.contact_sheet([images, self.masks[rows], overlaid])


def masks_in(sample: Sample) -> list[MaskedPictures]:
    """Return each column that looks like a mask, with the first picture among the features."""
    rows = slice(None, None, -(-len(sample.positions) // _MOST_EXAMPLES))
    planes = {path: _one_plane(pictures[rows]) for path, pictures in sample.pictures.items()}
    flatness = {path: _flat(plane).mean() for path, plane in planes.items()}
    image = min(sample.input_pictures, key=lambda path: flatness[path], default=None)
    if image is None:
        return []
    found = []
    for path, plane in planes.items():
        if path != image and flatness[path] >= _FLAT_SHARE and _has_regions(plane):
            images = sample.pictures[image][rows]
            # A target that holds the picture's own kind of values is a frame or a reconstruction.
            is_frame = images.shape == sample.pictures[path][rows].shape and flatness[image] > flatness[path] - 0.02
            if not is_frame:
                found.append(MaskedPictures(path, images, plane, sample.pictures[path].shape[-1] == 1))
    return found


def _one_plane(pictures: np.ndarray) -> np.ndarray:
    """Return one number for each pixel, which differs between the classes of a one-hot or coloured mask."""
    return pixels.finite(pictures) @ np.arange(1, pictures.shape[-1] + 1, dtype=np.float32)


def _flat(planes: np.ndarray) -> np.ndarray:
    """Return which pixels are the corner of a square of four equal ones."""
    corner = planes[:, :-1, :-1]
    tolerance = 1e-5 * np.abs(corner)
    is_flat = np.ones(corner.shape, bool)
    for neighbour in (planes[:, 1:, :-1], planes[:, :-1, 1:], planes[:, 1:, 1:]):
        is_flat &= np.abs(neighbour - corner) <= tolerance
    return np.pad(is_flat, [(0, 0), (0, 1), (0, 1)])


def _has_regions(planes: np.ndarray) -> bool:
    """Return whether the foreground is flat too, as it is not in a photograph on a plain background."""
    is_foreground = planes != planes.min(axis=(1, 2), keepdims=True)
    return bool(is_foreground.any() and _flat(planes)[is_foreground].mean() > 0.15)
