"""Searching one set of pictures for altered copies of another's, and weighing the evidence for each pair.

A picture's outline, which is its lowest frequencies, finds its nearest neighbours. Each is then laid over it. Pictures
of one kind look alike without being copies, so the evidence is only the fine detail that the picture shares with its
best match and with none of the further ones.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from dsource.profiling.audit.pixels import THUMBNAIL_SIDE, unit_rows

# The evidence is in units like standard deviations. Different garments of Fashion-MNIST reach LIKELY about once in
# 200 pictures, and SURE about once in 1,000. Four fifths of CIFAR-10's published copies pass SURE.
LIKELY, SURE = 11.5, 15.0

_SIDE = THUMBNAIL_SIDE
_NEIGHBOURS, _GROUPS = 20, 256
# The neighbours that stand for "any such picture", by rank, and how much the evidence against them counts. The nearest
# are left out because train may hold several copies, and the second set allows for many.
_RIVALS = ((slice(4, 16), 1.0), (slice(12, 20), 0.75))
_MOST_PAIRS, _MOST_PAIRS_IN_ALL_VIEWS = 10**9, 4 * 10**7
_MOST_WEIGHED = 1000
_PLAIN_VIEWS = 2  # as it is, and mirrored
_HIGHEST_FREQUENCY = 8
_CHUNK = 16


@dataclass(frozen=True)
class Matches:
    """The pictures at `probes` are most like those at `partners` of the searched set. The likeliest copy is first."""

    tried: int
    probes: np.ndarray
    partners: np.ndarray
    evidence: np.ndarray

    def above(self, least: float) -> "Matches":
        kept = self.evidence > least
        return Matches(self.tried, self.probes[kept], self.partners[kept], self.evidence[kept])


class _Neighbours(NamedTuple):
    """Each is (pictures, neighbours), with the nearest first."""

    indices: np.ndarray
    views: np.ndarray  # the view of the picture that is most like it
    likeness: np.ndarray


def best_matches(wanted: np.ndarray, searched: np.ndarray) -> Matches:
    """Match the `wanted` thumbnails with `searched` ones, whatever their brightness, noise, zoom, shift or flip."""
    probes = np.random.default_rng(0).permutation(len(wanted))[: _MOST_PAIRS // len(searched)]
    near = _neighbours(wanted[probes], searched)
    standing_out = (1 - near.likeness[:, -1]) / (1.01 - near.likeness[:, 0])
    weighed = np.argsort(-standing_out)[:_MOST_WEIGHED]
    partners, evidence = np.empty(len(weighed), int), np.empty(len(weighed))
    for start in range(0, len(weighed), _CHUNK):
        part = slice(start, start + _CHUNK)
        rows = weighed[part]
        pictures = wanted[probes[rows]].astype(np.float32)
        best, evidence[part] = _weigh(pictures, searched[near.indices[rows]], near.views[rows])
        partners[part] = near.indices[rows, best]
    order = np.argsort(-evidence)
    return Matches(len(probes), probes[weighed][order], partners[order], evidence[order])


def likely_share(wanted: np.ndarray, searched: np.ndarray) -> float:
    """Return about what share of the `wanted` thumbnails is likely to have a copy in `searched`."""
    matches = best_matches(wanted[:200], searched)
    return len(matches.above(LIKELY).probes) / matches.tried


def _neighbours(wanted: np.ndarray, searched: np.ndarray) -> _Neighbours:
    """Compare outlines. Shifts and turns take twelve times as long, so they are tried only on the first pictures."""
    group_size = -(-len(searched) // _GROUPS)
    groups = -(-len(searched) // group_size)
    outlines = np.concatenate([_outlines(part) for part in np.array_split(searched, len(searched) // 4096 + 1)])
    padded = np.pad(outlines, [(0, -len(outlines) % group_size), (0, 0)])
    found = []
    for start in range(0, len(wanted), _CHUNK):
        views = _views()[0]
        if start * len(searched) > _MOST_PAIRS_IN_ALL_VIEWS:
            views = views[:_PLAIN_VIEWS]
        pictures = wanted[start : start + _CHUNK].reshape(-1, _SIDE**2)
        rows = _outlines(pictures[:, views].reshape(-1, _SIDE, _SIDE))
        by_view = (rows @ padded.T).reshape(len(pictures), len(views), -1)
        likeness = by_view.max(axis=1)
        likeness[:, len(searched) :] = -2
        # The best of each group stands for it, which is many times faster than sorting and loses few neighbours.
        grouped = likeness.reshape(len(pictures), groups, -1)
        leaders = grouped.argmax(axis=2) + np.arange(groups) * group_size
        order = np.argsort(-np.take_along_axis(likeness, leaders, 1))[:, :_NEIGHBOURS]
        indices = np.take_along_axis(leaders, order, 1)
        best_views = np.take_along_axis(by_view, indices[:, None], 2).argmax(axis=1)
        found.append((indices, best_views, np.take_along_axis(likeness, indices, 1)))
    return _Neighbours(*map(np.concatenate, zip(*found, strict=True)))


def _outlines(pictures: np.ndarray) -> np.ndarray:
    rows = pictures.reshape(len(pictures), -1).astype(np.float32) @ _outline_axes()
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-3)


@functools.cache
def _outline_axes() -> np.ndarray:
    """Return cosine waves that fade towards the border. The slowest count least, as they are mostly lighting."""
    fading = np.sqrt(np.hanning(_SIDE + 2)[1:-1])
    steps = np.arange(_HIGHEST_FREQUENCY + 1)
    waves = np.cos(np.pi * np.outer(steps, np.arange(_SIDE) + 0.5) / _SIDE) * fading
    waves[0] /= np.sqrt(2)
    pairs = [pair for pair in itertools.product(steps, steps) if 0 < np.hypot(*pair) <= _HIGHEST_FREQUENCY]
    axes = np.stack([np.outer(waves[down], waves[across]).ravel() for down, across in pairs])
    axes *= np.linalg.norm(pairs, axis=1, keepdims=True) ** 0.7
    weights = np.outer(fading, fading).ravel() ** 2
    return (axes - np.outer(axes.sum(axis=1), weights / weights.sum())).T.astype(np.float32)  # blind to brightness


@functools.cache
def _views() -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels that each shifted, mirrored or turned view takes, and those that take such a view back."""
    places = np.arange(_SIDE**2).reshape(_SIDE, _SIDE)

    def shifted(pixels: np.ndarray, down: int, right: int) -> np.ndarray:
        return np.pad(pixels, 2, "edge")[2 + down : 2 + down + _SIDE, 2 + right : 2 + right + _SIDE]

    pairs = []
    for down, right in itertools.product((0, -2, 2), repeat=2):
        pairs.append((shifted(places, down, right), shifted(places, -down, -right)))
        pairs.append((shifted(places, down, right)[:, ::-1], shifted(places[:, ::-1], -down, -right)))
    for turned in (np.rot90(places, turns) for turns in (1, 2, 3)):
        pairs += [(view, np.argsort(view, axis=None).reshape(view.shape)) for view in (turned, turned[:, ::-1])]
    there, back = np.array(pairs).reshape(len(pairs), 2, -1).swapaxes(0, 1)
    return there, back


def _weigh(pictures: np.ndarray, neighbours: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of each picture's neighbours matches it best, and the evidence that it is a copy."""
    count = len(pictures)
    upright = np.take_along_axis(neighbours.reshape(count, _NEIGHBOURS, -1), _views()[1][views], 2)
    laid_over = _aligned(upright.reshape(-1, _SIDE, _SIDE).astype(np.float32), pictures.repeat(_NEIGHBOURS, axis=0))
    own, others = _detail(pictures), _detail(laid_over).reshape(count, _NEIGHBOURS, -1)
    ranks = np.argsort(-np.einsum("np,nkp->nk", own, others))
    others = np.take_along_axis(others, ranks[..., None], 1)
    pair = np.stack([own, others[:, 0]], axis=1)
    evidence = np.max([weight * _shared_apart_from(pair, others[:, rivals]) for rivals, weight in _RIVALS], axis=0)
    return ranks[:, 0], evidence * ~_is_symmetric(pictures)


def _shared_apart_from(pair: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """Return Fisher's z of each pair's correlation, once all that the rivals explain is taken from both.

    Only the pixels that hold detail count as observations, so a small object on a plain background proves little.
    """
    products = rivals @ rivals.swapaxes(1, 2) + 1e-3 * np.eye(rivals.shape[1], dtype=np.float32)
    rest = pair - np.linalg.solve(products, rivals @ pair.swapaxes(1, 2)).swapaxes(1, 2) @ rivals
    rest /= np.linalg.norm(rest, axis=2, keepdims=True) + 0.002  # What is left of a common shape is only rounding.
    correlation = np.sum(rest[:, 0] * rest[:, 1], axis=1)
    energy = np.square(rest).sum(axis=1)
    observations = energy.sum(axis=1) ** 2 / (np.square(energy).sum(axis=1) + 1e-12)
    return np.arctanh(np.clip(correlation, 0, 0.998)) * np.sqrt(observations)


def _aligned(moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Return `moving` after the affine change that best lays it over `fixed` (Lucas and Kanade), coarse to fine."""
    middle = (_SIDE - 1) / 2
    places = np.indices((_SIDE, _SIDE), np.float32).reshape(2, -1)
    terms = np.concatenate([np.ones_like(places[:1]), (places - middle) / middle])
    change = np.zeros((len(moving), 2, 3), np.float32)
    moved = moving
    for blur in (1.5, 1.0, 0.7):
        goal, current = (_standardized(_band(pictures, blur, 4)) for pictures in (fixed, moved))
        slopes = np.stack(np.gradient((goal + current) / 2, axis=(1, 2)), axis=1).reshape(len(moving), 2, 1, -1)
        effects = (slopes * (terms * _inside().ravel())).reshape(len(moving), 6, -1)
        products = effects @ effects.swapaxes(1, 2) + 0.5 * np.eye(6, dtype=np.float32)
        change += np.linalg.solve(products, effects @ (goal - current).reshape(len(moving), -1, 1)).reshape(-1, 2, 3)
        moved = _sampled(moving, np.clip(places + change @ terms, 0, _SIDE - 1.001))
    return moved


def _sampled(pictures: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Interpolate each picture at its own (2, pixels) places. SciPy takes several times as long for a stack."""
    whole = places.astype(np.int32)
    down, across = (places - whole.astype(np.float32)).swapaxes(0, 1)
    corners = whole[:, 0] * _SIDE + whole[:, 1] + _SIDE**2 * np.arange(len(pictures))[:, None]
    pixels = pictures.ravel()
    top = pixels[corners] * (1 - across) + pixels[corners + 1] * across
    bottom = pixels[corners + _SIDE] * (1 - across) + pixels[corners + _SIDE + 1] * across
    return (top + down * (bottom - top)).reshape(pictures.shape)


def _detail(pictures: np.ndarray) -> np.ndarray:
    """Return the fine detail as unit rows, without the very finest, which noise and resampling change."""
    return unit_rows(_band(pictures, 0.6, 1.5) * _inside())


def _band(pictures: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    return _blur(fine) @ pictures @ _blur(fine).T - _blur(coarse) @ pictures @ _blur(coarse).T


def _standardized(pictures: np.ndarray) -> np.ndarray:
    return pictures / (pictures.std(axis=(1, 2), keepdims=True) + 1e-3)


@functools.cache
def _blur(width: float) -> np.ndarray:
    return scipy.ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), width, axis=0, mode="nearest")


@functools.cache
def _inside() -> np.ndarray:
    """Return 0 for the border, which a shift or a zoom fills with other pixels, and 1 for the rest."""
    return np.pad(np.ones((_SIDE - 4, _SIDE - 4), np.float32), 2)


def _is_symmetric(pictures: np.ndarray) -> np.ndarray:
    """Return which pictures look the same upside down. Drawn discs and boxes do, and they recur by themselves."""
    spectra = np.fft.rfft2(unit_rows(_blur(1.0) @ pictures @ _blur(1.0).T).reshape(pictures.shape))
    return np.fft.irfft2(spectra * spectra).max(axis=(1, 2)) > 0.97
