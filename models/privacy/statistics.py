"""Estimates from the data, each by the Gaussian mechanism: which keys are common, and where numbers lie.

Whoever calls one enters it in the ledger, as a step that takes every example.
"""

import collections
import math
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import stats

from dsource.models.privacy.randomness import Randomness

_Key = TypeVar("_Key", bound=Hashable)
MOST_KEYS_OF_A_UNIT = 100
MOMENT_STEPS = 3
# Bins of one octave on both sides of zero, which is in a narrow bin of its own.
_OCTAVES = 2.0 ** np.arange(-24, 49)
_OCTAVE_EDGES = np.concatenate([-_OCTAVES[::-1], _OCTAVES])
_ZOOMED_BINS = 12


def common_keys(
    keys_of_units: Iterable[Iterable[_Key]],
    noise_multiplier: float,
    delta: float,
    randomness: Randomness,
    most: int = MOST_KEYS_OF_A_UNIT,
) -> dict[_Key, float]:
    """Return the keys that many units have, with their noisy counts, commonest first.

    This is the weighted Gaussian set union of Gopi et al. (ICML 2020). A unit with k keys adds 1 / √k to each, for
    at most `most` keys. The chance that any key of one unit alone passes the threshold is at most `delta`.
    """
    counts: dict[_Key, float] = collections.defaultdict(float)
    for keys in keys_of_units:
        own = list(set(keys))
        if len(own) > most:
            own = sorted(own, key=lambda key: (zlib.crc32(repr(key).encode()), repr(key)))[:most]
        for key in own:
            counts[key] += len(own) ** -0.5
    noisy = randomness.noisy(np.array(list(counts.values())), noise_multiplier, moved=most)
    sizes = np.arange(1, most + 1)
    threshold = np.max(sizes**-0.5 + noise_multiplier * stats.norm.isf(delta / sizes))
    passed = [(key, float(count)) for key, count in zip(counts, noisy, strict=True) if count > threshold]
    # Equal counts must not show the order of the rows.
    return dict(sorted(passed, key=lambda pair: (-pair[1], repr(pair[0]))))


class Moments(NamedTuple):
    """For each column. Both are NaN for one that has too few numbers to show above the noise."""

    means: np.ndarray
    deviations: np.ndarray


def noisy_moments(
    values: np.ndarray, noise_multiplier: float, randomness: Randomness, units: np.ndarray | None = None
) -> Moments:
    """Return the mean and deviation of the bulk of each column, in `MOMENT_STEPS` steps. NaN marks a missing value.

    No range is known beforehand. A histogram of octaves finds one, a finer histogram narrows it, and the moments are
    those of the values cut to that. `units` numbers each row's group, whose rows then share one row's weight.
    """
    columns = values.shape[1]
    weights = np.full(len(values), columns**-0.5)
    if units is not None:
        weights /= np.bincount(units)[units]

    def noisy(totals: Sequence[object], moved_in_column: int) -> np.ndarray:
        return randomness.noisy(np.array(totals), noise_multiplier, moved=moved_in_column * columns)

    def filled_bins(edges: np.ndarray) -> np.ndarray:
        counts = [_histogram(column, own, weights) for column, own in zip(values.T, edges, strict=True)]
        # Noise alone lifts a bin of a column past this once in a hundred times.
        least = noise_multiplier * stats.norm.isf(0.01 / edges.shape[1])
        return noisy(counts, edges.shape[1]) > least

    edges = np.tile(_OCTAVE_EDGES, (columns, 1))
    filled = filled_bins(edges)
    has_numbers = filled.any(axis=1)
    edges = np.linspace(*_span(edges, filled), _ZOOMED_BINS + 1, axis=1)
    low, high = _span(edges, filled_bins(edges))
    # Half as wide again, since the tails' bins are too thin to show.
    middle, reach = (low + high) / 2, 0.75 * (high - low)

    sums = []
    for column, own_middle, own_reach in zip(values.T, middle, reach, strict=True):
        is_known = np.isfinite(column)
        scaled = np.clip((column[is_known] - own_middle) / own_reach, -1, 1)
        # These three have a length of at most 1.
        parts = np.full(len(scaled), 0.5), scaled / math.sqrt(2), scaled**2 - 0.5
        sums.append([weights[is_known] @ part for part in parts])
    halves, firsts, seconds = noisy(sums, 3).T
    counts = np.maximum(2 * halves, noise_multiplier)
    means = np.clip(math.sqrt(2) * firsts / counts, -1, 1)
    variances = np.clip(seconds / counts + 0.5 - means**2, noise_multiplier / counts, 1)
    found = middle + reach * means, reach * np.sqrt(variances)
    return Moments(*np.where(has_numbers, found, np.nan))


def _histogram(column: np.ndarray, edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
    is_inside = (column >= edges[0]) & (column < edges[-1])
    bins = np.searchsorted(edges, column[is_inside], "right") - 1
    return np.bincount(bins, weights[is_inside], minlength=len(edges) - 1)


def _span(edges: np.ndarray, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the outer edges of each row's filled bins, or of all its bins if none is filled."""
    rows = np.arange(len(edges))
    return edges[rows, filled.argmax(axis=1)], edges[rows, -1 - filled[:, ::-1].argmax(axis=1)]
