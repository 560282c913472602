"""Ways to describe an example as a short vector. None of them sees a label, so none can memorize one."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from dsource import elements, nest
from dsource.models.networks import unflattened
from dsource.nest import Element

# From a batch of examples to a row of numbers for each.
Describe = Callable[[np.ndarray], np.ndarray]
Measures = dict[str, np.ndarray]  # such rows, by what they measure

_PATCH_SIDE, _FILTERS, _CLUSTERING_ROUNDS, _DIRECTIONS = 5, 64, 8, 12
# How much each measure counts in the distance between two pictures.
_MIXES = (
    {"patches": 0.6, "edges": 0.4},
    {"textures": 0.5, "colours": 0.5},
    {"patches": 0.45, "edges": 0.25, "textures": 0.2, "colours": 0.1},
)
_SHAPE_SIDE, _TEXTURE_SIDE = 32, 64
_COMPONENTS = 300
# The strongest directions are mostly lighting and outline. Damping them brings out what tells similar classes apart.
# A small sample has few directions that are more than noise.
_EXAMPLES_PER_DAMPED_COMPONENT = 50
_BATCH_SIZE, _MODEL_BATCH, _PICTURES_IN_CACHE = 128, 16, 4


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    describe: Describe
    sample_rows: np.ndarray  # what it makes of the sample that it was fitted to


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A model that describes examples."""

    name: str
    describe: Callable[[Element], np.ndarray]  # from a batch's features to a row for each example
    takes_pictures: bool = False  # alone, as (count, height, width, channels); otherwise all features as they come

    def __call__(self, features: Element) -> np.ndarray:
        starts = range(0, elements.batch_length(features) or 0, _MODEL_BATCH)
        parts = (slice(start, start + _MODEL_BATCH) for start in starts)
        batches = (nest.map_structure(operator.itemgetter(part), features) for part in parts)
        return np.concatenate([self.describe(batch) for batch in batches])


def describe_all(describe: Describe, examples: Sequence[np.ndarray]) -> np.ndarray:
    rows = []
    for start in range(0, len(examples), _BATCH_SIZE):
        rows.append(describe(np.stack(examples[start : start + _BATCH_SIZE]).astype(np.float32)))
    return np.concatenate(rows)


def resized_by_area(pictures: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return float32 pictures, of shape (count, height, width, channels), whose pixels average what they cover."""
    for axis, size in ((1, height), (2, width)):
        length = pictures.shape[axis]
        edges = np.arange(size + 1)[:, None] * length / size
        covered = np.diff(np.clip(edges - np.arange(length), 0, 1), axis=0) * size / length
        lines = np.moveaxis(pictures, axis, 0)
        means = sparse.csr_array(covered.astype(np.float32)) @ lines.reshape(length, -1).astype(np.float32, copy=False)
        pictures = np.moveaxis(means.reshape(size, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(pictures)


def descriptions(
    sample: np.ndarray, rng: np.random.Generator, *, are_features: bool, may_mirror: bool
) -> list[Description]:
    """Return the descriptions that may suit examples of the shape (values,) or (side, side, channels).

    A model's features are never a flattened picture, whatever their number.
    """
    flat = sample.reshape(len(sample), -1)
    mean, spread = flat.mean(axis=0), flat.std(axis=0)
    spread[spread == 0] = 1

    def values(batch: np.ndarray) -> np.ndarray:
        return batch.reshape(len(batch), -1) - mean

    def standardized(batch: np.ndarray) -> np.ndarray:
        return np.arcsinh(values(batch) / spread)  # A long tail would drown the other columns.

    if sample.ndim > 2:
        return [
            _compact("pixels", values, sample),
            *_picture_descriptions(sample, sample.shape[1:], rng, may_mirror=may_mirror),
        ]
    found = [_compact("standardized values", standardized, sample), _compact("values", values, sample)]
    square = unflattened(sample.shape[1])
    if square and not are_features:
        found += _picture_descriptions(sample, square, rng, may_mirror=may_mirror)
    return found


def _picture_descriptions(
    sample: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator, *, may_mirror: bool
) -> list[Description]:
    """Return each mix of measures as it is, and perhaps blind to mirroring, which suits objects but not letters."""
    measure = _PictureMeasures(sample, shape, rng)

    def either_way(batch: np.ndarray) -> Measures:
        return _mean(measure(batch), measure(batch, mirrored=True))

    plain = measure(sample)
    ways: list[tuple[str, Callable[[np.ndarray], Measures], Measures]] = [("", measure, plain)]
    if may_mirror:
        ways.append((", mirrored or not", either_way, _mean(plain, measure(sample, mirrored=True))))
    found = []
    for suffix, function, measures in ways:
        projections = {name: _projection(rows, damp=name != "colours") for name, rows in measures.items()}
        projected = {name: projections[name](rows) for name, rows in measures.items()}
        for mix in _MIXES:
            describe = functools.partial(_describe_mix, function, projections, mix)
            found.append(Description(" + ".join(mix) + suffix, describe, _mixed(projected, mix)))
    return found


class _PictureMeasures:
    """Measures a batch's small patches, edges, textures and colours, each in a grid of its own."""

    def __init__(self, sample: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> None:
        self._shape, self._low, self._span = shape, sample.min(), np.ptp(sample) or 1
        pixels = sample.reshape(-1, shape[2])
        self._is_grey = bool((pixels == pixels[:, :1]).all())
        sides = {min(shape[0], side) for side in (_SHAPE_SIDE, _TEXTURE_SIDE)}
        self._filters = {side: _patch_filters(self._pictures(sample, side), rng) for side in sorted(sides)}

    def __call__(self, batch: np.ndarray, *, mirrored: bool = False) -> Measures:
        if mirrored:
            batch = batch.reshape(-1, *self._shape)[:, :, ::-1]
        pictures = {side: self._pictures(batch, side) for side in self._filters}
        small, large = min(pictures), max(pictures)
        patches, textures, edges = [], [], []
        for start in range(0, len(batch), _PICTURES_IN_CACHE):
            part = slice(start, start + _PICTURES_IN_CACHE)
            responses = {side: _responses(pictures[side][part], filters) for side, filters in self._filters.items()}
            patches.append(_pooled(responses[small], 5))
            textures.append(_pooled(responses[large], 2))
            edges.append(_pooled(_edge_directions(pictures[small][part]), 8))
        return {
            "patches": np.concatenate(patches),
            "edges": np.concatenate(edges),
            "textures": np.concatenate(textures),
            "colours": _colours(pictures[small]),
        }

    def _pictures(self, batch: np.ndarray, side: int) -> np.ndarray:
        batch = (batch.reshape(-1, *self._shape) - self._low) / self._span
        if self._is_grey:
            batch = batch[..., :1]
        if self._shape[0] > side:
            batch = resized_by_area(batch, side, side)
        return batch


def _mean(one: Measures, other: Measures) -> Measures:
    return {name: (one[name] + other[name]) / 2 for name in one}


def _mixed(projected: Measures, mix: dict[str, float]) -> np.ndarray:
    return np.hstack([projected[name] * math.sqrt(share) for name, share in mix.items()])


def _describe_mix(
    measure: Callable[[np.ndarray], Measures],
    projections: dict[str, Describe],
    mix: dict[str, float],
    batch: np.ndarray,
) -> np.ndarray:
    measures = measure(batch)
    return _mixed({name: projections[name](measures[name]) for name in mix}, mix)


def _compact(name: str, describe: Describe, sample: np.ndarray) -> Description:
    full = describe(sample)
    project = _projection(full)
    return Description(name, lambda batch: project(describe(batch)), project(full))


def _projection(full: np.ndarray, *, damp: bool = False) -> Describe:
    """Return what cuts rows to their principal components in this sample, and scales them to a typical length of 1."""
    mean = full.mean(axis=0)
    scale = np.ptp(full, axis=0).max() or 1
    rows = (full - mean) / scale
    is_wide = rows.shape[1] > len(rows)
    variances, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    count = min(_COMPONENTS, *rows.shape)
    variances = np.maximum(variances[::-1][:count], 1e-6 * variances[-1] + 1e-12)
    axes = vectors[:, ::-1][:, :count].copy()
    if is_wide:
        axes = rows.T @ axes / np.sqrt(variances)
    if damp:
        axes /= np.sqrt(variances + variances[: math.ceil(len(rows) / _EXAMPLES_PER_DAMPED_COMPONENT)][-1])
    axes /= scale * (np.linalg.norm(rows @ axes, axis=1).mean() or 1)

    def project(described: np.ndarray) -> np.ndarray:
        components = (described - mean) @ axes
        if damp:
            components /= np.linalg.norm(components, axis=1, keepdims=True) + 1e-6
        return components

    return project


def _patch_filters(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the typical whitened patches of the pictures (Coates and Ng, 2012), and their negatives, as columns.

    The last row is a threshold.
    """
    windows = sliding_window_view(pictures, (_PATCH_SIDE, _PATCH_SIDE), axis=(1, 2))
    places = tuple(rng.integers(size, size=10_000) for size in windows.shape[:3])
    patches = np.moveaxis(windows[places], 1, 3).reshape(10_000, -1).astype(np.float64)
    patches -= patches.mean(axis=1, keepdims=True)
    patches /= np.sqrt(patches.var(axis=1, keepdims=True) + 1e-3)
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    whiten = axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-9) @ axes.T
    white = patches @ whiten
    lengths = np.linalg.norm(white, axis=1) + 1e-9
    chosen = rng.choice(len(patches), _FILTERS, p=lengths / lengths.sum())  # A blank patch makes no filter.
    centres = white[chosen] / lengths[chosen, None]
    for _ in range(_CLUSTERING_ROUNDS):
        likeness = white @ centres.T
        is_nearest = np.abs(likeness) == np.abs(likeness).max(axis=1, keepdims=True)
        centres += (likeness * is_nearest).T @ white
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-9
    filters = whiten @ centres.T
    filters -= filters.mean(axis=0)
    filters /= (patches @ filters).std() or 1
    signed = np.hstack([filters, -filters])
    return np.vstack([signed, np.full(2 * _FILTERS, -0.5)]).astype(np.float32)


def _responses(pictures: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return how much each place looks like each filter, whatever the contrast there."""
    stride, margin = math.ceil(pictures.shape[1] / _SHAPE_SIDE), (_PATCH_SIDE // 2,) * 2
    pictures = np.pad(pictures, [(0, 0), margin, margin, (0, 0)], "edge")
    # With the places last, each step works on long rows.
    windows = sliding_window_view(np.moveaxis(pictures, 3, 1), (_PATCH_SIDE, _PATCH_SIDE), axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride].transpose(4, 5, 1, 0, 2, 3)
    patches = np.ones((len(filters), math.prod(windows.shape[3:])), np.float32)
    values = patches[:-1]
    values.reshape(windows.shape)[:] = windows
    values -= values.mean(axis=0)
    values /= np.sqrt(np.einsum("ij,ij->j", values, values) / len(values) + 1e-3)
    matches = patches.T @ filters
    return np.maximum(matches, 0, out=matches).reshape(*windows.shape[3:], -1)


def _edge_directions(pictures: np.ndarray) -> np.ndarray:
    """Return the strength of the edge at each place, in one channel for each direction."""
    down, across = np.gradient(pictures.mean(axis=3, keepdims=True), axis=(1, 2))
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False, dtype=np.float32)
    strength = np.hypot(down, across) + 1e-9
    along = across * np.cos(angles) + down * np.sin(angles)
    return np.maximum(along - 0.8 * strength, 0) / np.sqrt(strength)


def _colours(pictures: np.ndarray) -> np.ndarray:
    """Return the root of each colour's share in each quarter of the picture."""
    count, side = pictures.shape[:2]
    levels = np.clip(pictures[..., :3] * 5, 0, 4).astype(np.int32)
    colours = 5 ** levels.shape[3]
    halves = np.arange(side) * 2 // side
    cells = 4 * np.arange(count)[:, None, None] + 2 * halves[:, None] + halves
    bins = cells * colours + levels @ 5 ** np.arange(levels.shape[3])
    return np.sqrt(np.bincount(bins.ravel(), minlength=count * 4 * colours).reshape(count, -1), dtype=np.float32)


def _pooled(maps: np.ndarray, cells: int) -> np.ndarray:
    """Return the root of each channel's mean in a grid of cells. They overlap, so a small shift changes little."""
    count, side = maps.shape[:2]
    places = (np.arange(side, dtype=np.float32) + 0.5) * cells / side - 0.5
    weights = np.maximum(1 - np.abs(places - np.arange(cells, dtype=np.float32)[:, None]), 0)
    rows = weights @ maps.reshape(count, side, -1)
    return np.sqrt(weights @ rows.reshape(count, cells, side, -1)).reshape(count, -1)
