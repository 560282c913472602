"""Whole numbers that are the floor of a Gaussian, by Marsaglia's rectangle-wedge-tail method.

Rectangles under the bell hold 99% of its area, in multiples of 2^-16. A table picks one, and 13 more bits pick a whole
number in it, so no arithmetic is rounded. What lies above the rectangles is drawn by rejection, in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dsource.models.step.noise import CELLS_PER_DEVIATION

RandomBytes = Callable[[int], np.ndarray]
"""Returns that many new bytes."""
_SLOTS, _COLUMN_WIDTH = 2**16, 2**13
# Whole numbers are exact in float32 up to 16 deviations. Less than 1e-32 of the bell lies beyond 12.
_COLUMNS = 12 * CELLS_PER_DEVIATION // _COLUMN_WIDTH
# The temporaries of this many values stay in the processor's cache.
_BLOCK = 2**15


class _Bell(NamedTuple):
    """The bell's right half in columns, from the tail inwards: a uniform float is finest near zero."""

    edges: np.ndarray  # the inner one of each column
    floors: np.ndarray  # the height up to which rectangles fill it
    gaps: np.ndarray  # from there to its highest point
    shares_of_gaps: np.ndarray  # cumulative
    rectangles: np.ndarray  # of both halves: the left edge for each slot, or NaN if the slot stands for what is above


def fill_with_gaussian(values: np.ndarray, random_bytes: RandomBytes) -> None:
    """Fill a float32 vector with the floors of independent Gaussians of deviation `CELLS_PER_DEVIATION`."""
    rectangles = _bell().rectangles
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        slots, offsets = random_bytes(4 * len(block)).view(np.uint16).reshape(2, -1)
        rectangles.take(slots, out=block, mode="wrap")
        block += (offsets & (_COLUMN_WIDTH - 1)).astype(np.float32)
    missing = np.flatnonzero(np.isnan(values))
    while len(missing):
        drawn = _above_rectangles(len(missing) * 3 // 2 + 8, random_bytes)[: len(missing)]
        values[missing[: len(drawn)]] = drawn
        missing = missing[len(drawn) :]


def uniform(random_bytes: RandomBytes, count: int) -> np.ndarray:
    """Return floats above 0 and up to 1, from 63 bits each."""
    words = random_bytes(8 * count).view(np.int64) & (2**63 - 1)
    return (words + 0.5) * 2.0**-63


def _above_rectangles(tries: int, random_bytes: RandomBytes) -> np.ndarray:
    """Return draws from the area between the rectangles and the bell. About three tries in four give one."""
    bell = _bell()
    which, across, up, side = uniform(random_bytes, 4 * tries).reshape(4, tries)
    columns = np.searchsorted(bell.shares_of_gaps, which)
    places = bell.edges[columns] + across * _COLUMN_WIDTH
    is_under_bell = bell.floors[columns] + up * bell.gaps[columns] < _density(places)
    return np.floor(np.copysign(places, side - 0.5)[is_under_bell])


def _density(places: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * np.square(places / CELLS_PER_DEVIATION)) / (CELLS_PER_DEVIATION * math.sqrt(2 * math.pi))


@functools.cache
def _bell() -> _Bell:
    edges = np.arange(_COLUMNS)[::-1] * float(_COLUMN_WIDTH)
    slot_height = 1 / (_SLOTS * _COLUMN_WIDTH)
    slots = (_density(edges + _COLUMN_WIDTH) / slot_height).astype(int)
    gaps = _density(edges) - slots * slot_height
    right_half = np.repeat(edges, slots)
    rectangles = np.full(_SLOTS, np.nan, np.float32)
    rectangles[: 2 * len(right_half)] = np.concatenate([right_half, -right_half - _COLUMN_WIDTH])
    areas = np.cumsum(gaps)
    return _Bell(edges, slots * slot_height, gaps, areas / areas[-1], rectangles)
