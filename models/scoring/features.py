"""Ways to describe an example as a short vector. None of them sees a label, so none can memorize one."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from dsource.models.networks import unflattened

# From a batch of examples to a row of numbers for each.
Describe = Callable[[np.ndarray], np.ndarray]

_PATCH_SIDE, _FILTERS, _DIRECTIONS = 5, 64, 12
_SHAPE_SIDE, _TEXTURE_SIDE = 32, 64
_COMPONENTS = 300
# The strongest directions are mostly lighting and outline. Damping them brings out what tells similar classes apart.
# A small sample has few directions that are more than noise.
_EXAMPLES_PER_DAMPED_COMPONENT = 50
_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    describe: Describe
    sample_rows: np.ndarray  # what it makes of the sample that it was fitted to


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


def descriptions(sample: np.ndarray, rng: np.random.Generator) -> list[Description]:
    """Return the descriptions that may suit examples of the shape (values,) or (side, side, channels)."""
    flat = sample.reshape(len(sample), -1)
    mean, spread = flat.mean(axis=0), flat.std(axis=0)
    spread[spread == 0] = 1

    def values(batch: np.ndarray) -> np.ndarray:
        return batch.reshape(len(batch), -1) - mean

    def standardized(batch: np.ndarray) -> np.ndarray:
        return np.arcsinh(values(batch) / spread)  # A long tail would drown the other columns.

    if sample.ndim > 2:
        return [_compact("pixels", values, sample), *_picture_descriptions(sample, sample.shape[1:], rng)]
    found = [_compact("standardized values", standardized, sample), _compact("values", values, sample)]
    square = unflattened(sample.shape[1])
    if square:
        found += _picture_descriptions(sample, square, rng)
    return found


def _picture_descriptions(sample: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> list[Description]:
    low, span = sample.min(), np.ptp(sample) or 1
    pixels = sample.reshape(-1, shape[2])
    is_grey = bool((pixels == pixels[:, :1]).all())

    def pictures(batch: np.ndarray, side: int) -> np.ndarray:
        batch = (batch.reshape(-1, *shape) - low) / span
        if is_grey:
            batch = batch[..., :1]
        if shape[0] > side:
            batch = resized_by_area(batch, side, side)
        return batch

    shape_filters = _patch_filters(pictures(sample, _SHAPE_SIDE), rng)
    texture_filters = _patch_filters(pictures(sample, _TEXTURE_SIDE), rng)

    def patches(batch: np.ndarray) -> np.ndarray:
        return _pooled(_responses(pictures(batch, _SHAPE_SIDE), shape_filters), 6)

    def edges(batch: np.ndarray) -> np.ndarray:
        return _pooled(_edge_directions(pictures(batch, _SHAPE_SIDE)), 8)

    def textures(batch: np.ndarray) -> np.ndarray:
        return _pooled(_responses(pictures(batch, _TEXTURE_SIDE), texture_filters), 2)

    def colours(batch: np.ndarray) -> np.ndarray:
        levels = np.clip(pictures(batch, _SHAPE_SIDE)[..., :3] * 5, 0, 4).astype(np.int32)
        bins = levels @ 5 ** np.arange(levels.shape[3])
        return _pooled(np.eye(5 ** levels.shape[3], dtype=np.float32)[bins], 2)

    fine = _compact("patches", patches, sample, damp=True), _compact("edges", edges, sample, damp=True)
    coarse = _compact("textures", textures, sample, damp=True), _compact("colours", colours, sample)
    return [_joined(*fine), _joined(*coarse), _joined(*fine, *coarse)]


def _joined(*parts: Description) -> Description:
    def describe(batch: np.ndarray) -> np.ndarray:
        return np.hstack([part.describe(batch) for part in parts]) / math.sqrt(len(parts))

    rows = np.hstack([part.sample_rows for part in parts]) / math.sqrt(len(parts))
    return Description(" + ".join(part.name for part in parts), describe, rows)


def _compact(name: str, describe: Describe, sample: np.ndarray, *, damp: bool = False) -> Description:
    """Return `describe` cut to its principal components in the sample, and scaled to a typical length of 1."""
    full = describe_all(describe, list(sample))
    mean = full.mean(axis=0)
    scale = np.ptp(full, axis=0).max() or 1
    rows = (full - mean) / scale
    variances, vectors = np.linalg.eigh(rows @ rows.T)
    count = min(_COMPONENTS, *rows.shape)
    variances = np.maximum(variances[::-1][:count], 1e-6 * variances[-1] + 1e-12)
    axes = rows.T @ vectors[:, ::-1][:, :count] / np.sqrt(variances)
    if damp:
        axes /= np.sqrt(variances + variances[: math.ceil(len(rows) / _EXAMPLES_PER_DAMPED_COMPONENT)][-1])
    axes /= scale * (np.linalg.norm(rows @ axes, axis=1).mean() or 1)

    def project(described: np.ndarray) -> np.ndarray:
        components = (described - mean) @ axes
        if damp:
            components /= np.linalg.norm(components, axis=1, keepdims=True) + 1e-6
        return components

    return Description(name, lambda batch: project(describe(batch)), project(full))


def _patch_filters(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return convolution filters that are whitened patches of the pictures (Coates, Lee and Ng, 2011)."""
    windows = sliding_window_view(pictures, (_PATCH_SIDE, _PATCH_SIDE), axis=(1, 2))
    places = tuple(rng.integers(size, size=10_000) for size in windows.shape[:3])
    patches = np.moveaxis(windows[places], 1, 3).reshape(10_000, -1).astype(np.float64)
    patches -= patches.mean(axis=1, keepdims=True)
    patches /= np.sqrt(patches.var(axis=1, keepdims=True) + 1e-3)
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    whiten = axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-9) @ axes.T
    lengths = np.linalg.norm(patches @ whiten, axis=1) + 1e-9
    chosen = rng.choice(len(patches), _FILTERS, p=lengths / lengths.sum())  # A blank patch makes no filter.
    filters = whiten @ whiten @ patches[chosen].T / lengths[chosen]
    filters /= (patches @ filters).std() or 1
    return filters.reshape(_PATCH_SIDE, _PATCH_SIDE, -1, _FILTERS).astype(np.float32)


def _responses(pictures: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return how much each place looks like each filter, or like its negative, whatever the contrast there."""
    stride, margin = math.ceil(pictures.shape[1] / _SHAPE_SIDE), (_PATCH_SIDE // 2,) * 2
    pictures = np.pad(pictures, [(0, 0), margin, margin, (0, 0)], "edge")
    box = np.full((*filters.shape[:3], 1), 1 / filters[..., 0].size, np.float32)
    ops = keras.ops
    variance = ops.conv(pictures**2, box, stride, data_format="channels_last")
    variance -= ops.conv(pictures, box, stride, data_format="channels_last") ** 2
    matches = ops.conv(pictures, np.concatenate([filters, -filters], axis=3), stride, data_format="channels_last")
    return np.asarray(ops.relu(matches * ops.rsqrt(ops.abs(variance) + 1e-3) - 0.5))


def _edge_directions(pictures: np.ndarray) -> np.ndarray:
    """Return the strength of the edge at each place, in one channel for each direction."""
    down, across = np.gradient(pictures.mean(axis=3, keepdims=True), axis=(1, 2))
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False, dtype=np.float32)
    strength = np.hypot(down, across) + 1e-9
    along = across * np.cos(angles) + down * np.sin(angles)
    return np.maximum(along - 0.8 * strength, 0) / np.sqrt(strength)


def _pooled(maps: np.ndarray, cells: int) -> np.ndarray:
    """Return the root of each channel's mean in a grid of cells. They overlap, so a small shift changes little."""
    count, side = maps.shape[:2]
    places = (np.arange(side, dtype=np.float32) + 0.5) * cells / side - 0.5
    weights = np.maximum(1 - np.abs(places - np.arange(cells, dtype=np.float32)[:, None]), 0)
    rows = weights @ maps.reshape(count, side, -1)
    return np.sqrt(weights @ rows.reshape(count, cells, side, -1)).reshape(count, -1)
