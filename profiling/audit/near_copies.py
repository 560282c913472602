"""Searching one set of examples for altered copies of another's.

Only a fixed number of examples is searched for, so time and memory grow with the set that is searched.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage
from scipy.spatial import KDTree

from dsource.profiling.audit.pixels import unit_rows

_PROBES = 600
_DIMENSIONS, _CHUNK = 24, 4096
_MOST_SHIFT = 3  # pixels of a thumbnail: a tenth of the picture
_BLUR = 0.7
_NEIGHBOURS = 16
# Distances are 1 − correlation. With these limits about 2% of Fashion-MNIST's test pictures count as copies of its
# training pictures, whether 200 or 60,000 of those are searched.
_NEAR, _STANDS_OUT, _CROWDED = 0.1, 0.026, 0.004


@dataclass(frozen=True)
class Copies:
    """Of `tried` examples, those at `probes` have a copy in the searched set, at `partners`."""

    tried: int
    probes: np.ndarray
    partners: np.ndarray

    @property
    def share(self) -> float:
        return len(self.probes) / max(self.tried, 1)


def copied_pictures(wanted: np.ndarray, searched: np.ndarray) -> Copies:
    """Return which of the `wanted` thumbnails are in `searched`, whatever their brightness, noise, shift or flip.

    Plain shapes, such as trousers, have many close neighbours. So a neighbour counts as a copy only if it is far
    nearer than the next ones.
    """
    probes = _spread(len(wanted))
    views = np.stack(_views(wanted[probes]), axis=1)
    rows = np.arange(len(probes))
    (partners, near_views, near), (others, far_views, far) = _neighbours(views, searched)
    unexplained = _unexplained(views[rows, near_views], searched[partners])
    is_close = (unexplained < _STANDS_OUT * np.abs(far) ** 0.8) | (near < 0.03 * far)
    # Where all pictures are one pattern under noise, the further neighbour is as good a match.
    is_alone = _unexplained(views[rows, far_views], searched[others]) > np.maximum(_CROWDED, 3 * unexplained)
    is_copy = (near < _NEAR) & is_close & is_alone & ~_is_symmetric(wanted[probes])
    return Copies(len(probes), probes[is_copy], partners[is_copy])


class _Matches(NamedTuple):
    """A neighbour for each picture."""

    indices: np.ndarray
    views: np.ndarray  # the view of the picture that is most like it
    distances: np.ndarray


def _neighbours(views: np.ndarray, searched: np.ndarray) -> tuple[_Matches, _Matches]:
    """Return each picture's nearest neighbour, and its sixteenth. `views` is (pictures, views, side, side)."""
    typical = _blurred(searched[_spread(len(searched), 1000)])
    size = typical.shape[1]
    axes = linalg.eigh(typical.T @ typical, subset_by_index=(size - _DIMENSIONS, size - 1))[1]
    chunks = [_blurred(searched[start : start + _CHUNK]) @ axes for start in range(0, len(searched), _CHUNK)]
    tree = KDTree(np.concatenate(chunks), balanced_tree=False)
    count = min(_NEIGHBOURS, len(searched))
    nearest: list[tuple[int, int, float]] = []
    further: list[tuple[int, int, float]] = []
    for picture in views:
        rows = _blurred(picture)
        points = rows @ axes
        # An approximate search is enough, since a copy is much nearer than anything else.
        gaps, found = tree.query(points, eps=2)
        best = np.argsort(gaps)[:_NEIGHBOURS]
        candidates = np.union1d(found[best], tree.query(points[best[0]], k=count, eps=0.5)[1])
        distances = 1 - _blurred(searched[candidates]) @ rows.T
        order = np.argsort(distances.min(axis=1))
        for matches, place in ((nearest, order[0]), (further, order[count - 1])):
            matches.append((candidates[place], distances[place].argmin(), distances[place].min()))
    return _Matches(*map(np.array, zip(*nearest, strict=True))), _Matches(*map(np.array, zip(*further, strict=True)))


def _unexplained(pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the distance of each pair that is left after a slight shift, turn, zoom or blur, and apart from noise.

    Slight changes are nearly linear, so they are fitted by least squares (the tangent distance). Noise is left out
    by multiplying the remainders on the black and the white squares of a chessboard, which do not share it.
    """
    pictures, others = _standardized(pictures), _standardized(others)
    middle = (pictures + others) / 2
    down, across = np.gradient(middle, axis=(1, 2))
    x = np.linspace(-1, 1, middle.shape[1], dtype=np.float32)
    y = x[:, None]
    curvature = ndimage.correlate(middle, np.array([[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]))
    changes = [others, np.ones_like(others), down, across, down * x - across * y, down * y + across * x, curvature]
    terms = np.stack([_blur(change) for change in changes], axis=1)
    products = terms @ terms.swapaxes(1, 2) + 1e-5 * np.eye(len(changes))
    weights = np.linalg.solve(products, terms @ _blur(pictures)[..., None])
    remainder = pictures - (np.stack(changes, axis=1) * weights[..., None]).sum(axis=1)
    black = np.indices(middle.shape[1:]).sum(axis=0) % 2
    return 2 * np.sum(_blur(remainder * black) * _blur(remainder * (1 - black)), axis=1)


def _standardized(pictures: np.ndarray) -> np.ndarray:
    """Return the pictures scaled so that `_blur` makes unit rows of them."""
    rows = _blur(pictures)
    lengths = np.maximum(rows.std(axis=1) * rows.shape[1] ** 0.5, 1e-6)
    return (pictures - rows.mean(axis=1)[:, None, None]) / lengths[:, None, None]


def _is_symmetric(pictures: np.ndarray) -> np.ndarray:
    """Return which pictures look the same upside down. Drawn discs and boxes do, and they recur by themselves."""
    spectra = np.fft.rfft2(unit_rows(ndimage.gaussian_filter(pictures / 255, (0, 1, 1))).reshape(pictures.shape))
    return np.fft.irfft2(spectra * spectra).max(axis=(1, 2)) > 0.97


def _views(pictures: np.ndarray) -> list[np.ndarray]:
    """Return the pictures shifted, mirrored and turned in all the ways that a copy is looked for."""
    side = pictures.shape[1]
    padded = np.pad(pictures, [(0, 0), (_MOST_SHIFT,) * 2, (_MOST_SHIFT,) * 2], mode="edge")
    views = []
    for top, left in itertools.product(range(2 * _MOST_SHIFT + 1), repeat=2):
        down, right = top - _MOST_SHIFT, left - _MOST_SHIFT
        if max(abs(down), abs(right)) < _MOST_SHIFT or down * right == 0:
            view = padded[:, top : top + side, left : left + side]
            views += [view, view[:, :, ::-1]]
    for turns in (1, 2, 3):
        view = np.rot90(pictures, turns, axes=(1, 2))
        views += [view, view[:, :, ::-1]]
    return views


def _blur(pictures: np.ndarray) -> np.ndarray:
    """Return flat rows without the finest detail, which noise and resampling change, and without the border."""
    weights = _blur_weights(pictures.shape[1])
    return (weights @ pictures.astype(np.float32) @ weights.T).reshape(len(pictures), -1)


@functools.cache
def _blur_weights(side: int) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), _BLUR, axis=0)[2:-2]


def _blurred(pictures: np.ndarray) -> np.ndarray:
    return unit_rows(_blur(pictures))


def overlapping_windows(wanted: np.ndarray, searched: np.ndarray) -> tuple[Copies, int]:
    """Return the `wanted` sequences inside which one of `searched` starts and then runs alike, and the least shift.

    A window that starts earlier does not count: a sound split by time has those where its two parts meet.
    """
    length = min(wanted.shape[1], searched.shape[1])
    least = (length + 1) // 2
    if np.array_equal(wanted[:64], np.round(wanted[:64])):  # Short runs of tokens or counts recur by themselves.
        least = max(least, 16)
    starts = {hash(row.tobytes()): index for index, row in enumerate(searched[:, :least])}
    probes = _spread(len(wanted))
    found, partners, shifts = [], [], []
    for probe in probes:
        window = wanted[probe, :length]
        for shift in range(1, length - least + 1):
            partner = starts.get(hash(window[shift : shift + least].tobytes()))
            if partner is None or not np.array_equal(window[shift:], searched[partner, : length - shift]):
                continue
            if np.count_nonzero(np.diff(window[shift:])) >= least / 2:  # Padding and flat stretches are alike anyway.
                found.append(probe)
                partners.append(partner)
                shifts.append(shift)
            break
    return Copies(len(probes), np.array(found, int), np.array(partners, int)), min(shifts, default=length)


def _spread(count: int, most: int = _PROBES) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
