"""Different pictures that carry the same noise, which shows a repeated random state whatever the loader is."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dsource.profiling.audit import pixels
from dsource.profiling.audit.evidence import ModeData
from dsource.profiling.audit.sample import OPENING

_LEAST_PAIRS, _MOST_PAIRS = 32, 256
_ALIKE = 0.1


@dataclass(frozen=True)
class SharedNoise:
    between: str  # the places whose pictures share it
    correlation: float
    png: str


def shared_noise(data: ModeData) -> SharedNoise | None:
    """Compare the grain of the pictures at the same place in two epochs, and in two batches that follow each other."""
    path = next(iter(data.sample.input_pictures), None)
    if path is None:
        return None
    first = data.sample.pictures[path][:OPENING]
    pairs = {}
    if len(data.epochs) > 1 and data.epochs[1].sample.arrays.get(path, first[0]).shape[1:] == first.shape[1:]:
        pairs["in two epochs"] = first, data.epochs[1].sample.arrays[path]
    size = data.first.batch_sizes[0]
    pairs["in two batches that follow each other"] = first, first[size:]
    for between, (ours, theirs) in pairs.items():
        count = min(len(ours), len(theirs), _MOST_PAIRS)
        if count >= _LEAST_PAIRS:
            found = _compare(pixels.finite(ours[:count]), pixels.finite(theirs[:count]), between)
            if found:
                return found
    return None


def _compare(ours: np.ndarray, theirs: np.ndarray, between: str) -> SharedNoise | None:
    grain, other_grain = _grain(ours), _grain(theirs)
    alike = _likeness(np.sign(grain), np.sign(other_grain))
    # With two workers only every second pair of batches shares a state, so the better part of the pairs counts.
    rows = np.argsort(-alike)[: len(alike) * 2 // 5]
    shuffled = np.abs(_likeness(np.sign(grain), np.roll(np.sign(other_grain), 1, axis=0)))
    if alike[rows].min() < _ALIKE + np.quantile(shuffled, 0.9):
        return None
    # One picture that comes twice has one grain too, as have the frames of a film. But then the rest is alike as well.
    coarse = [ndimage.gaussian_filter(pictures, (0, 2, 2, 0)) for pictures in (ours, theirs)]
    if np.median(_likeness(*coarse)[rows]) > 0.5 * np.median(alike[rows]) + 0.15:
        return None
    shown = rows[:8]
    sheet = [ours[shown], theirs[shown], np.sign(grain[shown]), np.sign(other_grain[shown])]
    return SharedNoise(between, float(np.median(alike[rows])), pixels.contact_sheet(sheet))


def _grain(pictures: np.ndarray) -> np.ndarray:
    """Return the finest detail, which is mostly noise where there is any."""
    return np.diff(np.diff(pictures, axis=1), axis=2)


def _likeness(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the correlation of each pair, without what all pictures have in common."""
    return np.sum(pixels.unit_rows(ours - ours.mean(axis=0)) * pixels.unit_rows(theirs - theirs.mean(axis=0)), axis=1)
