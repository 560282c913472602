"""Telling padding from other blanks in a batch, and cutting it off."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dsource import elements, nest
from dsource.nest import Batch, Element

# Sparse features and one-hot rows are blank throughout, and a sequence only past its end.
_MOST_BLANKS_INSIDE = 0.25
# A dark border lies on both sides of a picture, and padding on one.
_LEAST_FLUSH = 0.9
# Cutting less than this off cannot save a share worth listing.
_MOST_KEPT = 0.9


@dataclass(frozen=True)
class PaddedAxis:
    axis: int
    size: int
    longest: int  # of the examples, without their padding
    is_in_front: bool


@dataclass(frozen=True)
class Padded:
    """A NumPy batch with about the average amount of padding."""

    batch: Batch
    axes: tuple[PaddedAxis, ...]
    longest: int  # in any of the batches that were looked at

    def trimmed(self, round_up: Callable[[int], int] = int) -> Element:
        """Return the batch cut to its longest example. Masks, labels and weights of the same length are cut too."""
        return nest.map_structure(lambda leaf: self.trim(leaf, round_up) if _is_numeric(leaf) else leaf, self.batch)

    def trim(self, array: Element, round_up: Callable[[int], int] = int) -> Element:
        """Return one array of the batch, in any library's type, without the padding."""
        for padded in self.axes:
            if tuple(array.shape[padded.axis : padded.axis + 1]) == (padded.size,):
                kept = min(padded.size, round_up(padded.longest))
                start = (padded.size - kept) * padded.is_in_front
                array = array[(slice(None),) * padded.axis + (slice(start, start + kept),)]
        if isinstance(array, np.ndarray):
            return array.copy()
        return array.contiguous() if hasattr(array, "contiguous") else array


def find_padding(batches: Sequence[Element]) -> Padded | None:
    """Return a typical one of the NumPy batches, if they are padded well past their longest examples."""
    found = [_padded_axes(batch) for batch in batches]
    kept = [float(np.prod([axis.longest / axis.size for axis in axes])) for axes in found]
    mean = statistics.fmean(kept)
    typical = min(range(len(batches)), key=lambda index: abs(kept[index] - mean))
    if max(mean, kept[typical]) > _MOST_KEPT:
        return None
    longest = max(axis.longest for axes in found for axis in axes)
    return Padded(batches[typical], found[typical], longest)


def _is_numeric(leaf: Element) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size > 0


def _padded_axes(batch: Batch) -> tuple[PaddedAxis, ...]:
    """Return the padded axes of the features. Where several features share one, the longest of them decides."""
    axes: dict[tuple[int, int], PaddedAxis] = {}
    for leaf in filter(_is_numeric, nest.flatten(elements.unpack(batch)[0])):
        for axis in range(1, min(leaf.ndim, 3)):
            ends = [_padding_along(leaf, axis, is_in_front=is_in_front) for is_in_front in (False, True)]
            if any(ends):
                padded = min(filter(None, ends), key=lambda each: each.longest)
                known = axes.get((axis, padded.size), padded)
                axes[axis, padded.size] = max(known, padded, key=lambda each: each.longest)
    return tuple(axes.values())


def _padding_along(leaf: np.ndarray, axis: int, *, is_in_front: bool) -> PaddedAxis | None:
    size = leaf.shape[axis]
    values = np.moveaxis(leaf, axis, 1)
    if is_in_front:
        values = values[:, ::-1]
    candidates, counts = np.unique(values[:, -1], return_counts=True)
    is_used = (values != candidates[counts.argmax()]).reshape(len(leaf), size, -1).any(axis=2)
    is_used = is_used[is_used.any(axis=1)]
    if not len(is_used):
        return None
    lengths = size - is_used[:, ::-1].argmax(axis=1)
    is_dense = is_used.sum() >= (1 - _MOST_BLANKS_INSIDE) * lengths.sum()
    # Examples that all end at one place have a frame or unused columns, and not lengths of their own.
    is_ragged = len(lengths) == 1 or lengths.min() < lengths.max()
    if not (is_dense and is_ragged and is_used[:, 0].mean() >= _LEAST_FLUSH):
        return None
    return PaddedAxis(axis, size, int(lengths.max()), is_in_front)
