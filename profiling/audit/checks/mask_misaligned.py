"""Masks that are flipped, turned or cropped otherwise than their images."""

import numpy as np
from scipy import fft, ndimage

from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.masks import MASK_NAMES, MaskedPictures, masks_in
from dsource.profiling.audit.registry import APPLIED, CannotTell, Outcomes, Suspicion, check, out_of
from dsource.profiling.reports.record import Picture

_SIDE, _MOST_SHIFT, _TURN = 32, 8, 15
_LEAST_EXAMPLES, _LEAST_COUNT, _LEAST_SHARE = 16, 3, 0.005
# Correlations between the edges of an image and those of its mask.
_GOOD_FIT, _CLEARLY_BETTER = 0.4, 0.2
_CHANGES = "(flip|crop|rot|roll|shift|transl|zoom|affine|augment|::-1)"


@check("mask-misaligned", follows_from=("source-mutated",))
def mask_misaligned(evidence: Evidence) -> Outcomes:
    for data in evidence.labelled:
        for masked in masks_in(data.sample):
            yield APPLIED
            yield from _judge(data, masked)


def _judge(data: ModeData, masked: MaskedPictures) -> Outcomes:
    name = path_name(masked.path)
    borders = _borders(masked.masks)
    rows = np.flatnonzero(borders.any(axis=(1, 2)))
    if len(rows) < _LEAST_EXAMPLES:
        yield CannotTell(f"too few masks in {name} have an outline")
        return
    edges, outlines = _standardized(_edges(masked.images[rows])), _standardized(borders[rows])
    as_given, best = _fits(edges, outlines)
    by_chance = _fits(edges[:128], np.roll(outlines, len(rows) // 2 + 1, axis=0)[:128])[1]
    if np.median(best) < _GOOD_FIT or np.mean(best[:128] > by_chance) < 0.7:
        yield CannotTell(f"the outlines in {name} do not follow the images' edges closely enough")
        return
    # A faint object fits best in some other place by chance, but then it does not fit well.
    is_wrong = (best - as_given > _CLEARLY_BETTER) & (best >= max(_GOOD_FIT, 0.7 * np.median(best)))
    if is_wrong.any():
        loosely = _loose_fits(edges[is_wrong], masked.masks[rows[is_wrong]])
        is_wrong[is_wrong] = best[is_wrong] - loosely > _CLEARLY_BETTER / 2
    if is_wrong.sum() < max(_LEAST_COUNT, _LEAST_SHARE * len(rows)):
        return
    shown = rows[np.argsort((as_given - best) * is_wrong)[: min(8, is_wrong.sum())]]
    random = [stage for stage in data.root.data_stages("map") if stage.effects.draws]
    yield Suspicion(
        f"{out_of(is_wrong.sum(), len(rows))} {data.mode} masks in {name} fit their images far better once flipped, "
        f"turned or shifted: their outlines then correlate {best[is_wrong].mean():.2f} with the image's edges, and "
        f"{as_given[is_wrong].mean():.2f} as they are.",
        "Draw once for each example and apply that draw to both, or stack the image and the mask and augment them as "
        "one. Two layers with one seed drift apart in a parallel map.",
        next(reversed(random), None),
        data.mode,
        line_like(data, f"{_CHANGES}.*{MASK_NAMES}|{MASK_NAMES}.*{_CHANGES}", _CHANGES),
        Picture(
            caption="Images, their masks, and each mask's outline in red over its image.",
            png=masked.drawn(shown, borders[shown]),
        ),
    )


def _borders(masks: np.ndarray) -> np.ndarray:
    """Return where a mask changes. Which classes meet there does not matter."""
    steps = _steps(masks)
    return steps > 0.02 * steps.max(axis=(1, 2), keepdims=True)


def _edges(images: np.ndarray) -> np.ndarray:
    values = pixels.finite(images[..., :3])
    steps = sum(_steps(values[..., channel]) for channel in range(values.shape[-1]))
    return np.sqrt(steps)  # so that a few strong edges do not outweigh the rest


def _steps(planes: np.ndarray) -> np.ndarray:
    down, across = np.gradient(planes, axis=(1, 2))
    return np.abs(down) + np.abs(across)


def _standardized(planes: np.ndarray) -> np.ndarray:
    small = pixels.averaged(planes.astype(np.float32), _SIDE)
    return pixels.unit_rows(small).reshape(small.shape)


def _loose_fits(edges: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return how well each mask fits once grown or shrunk. A loosely drawn one fits better on one side if shifted."""
    fits = []
    for distance in (1, 2, 3):
        width = 2 * round(distance * max(masks.shape[1] / _SIDE, 1)) + 1
        for change in (ndimage.minimum_filter, ndimage.maximum_filter):
            outlines = _standardized(_borders(change(masks, (1, width, width))))
            fits.append(np.einsum("nij,nij->n", edges, outlines))
    return np.max(fits, axis=0)


def _fits(edges: np.ndarray, outlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how well each outline fits as it is, and at best after any flip with a shift or a turn."""
    as_given = np.einsum("nij,nij->n", edges, outlines)
    best = as_given
    spectra = fft.rfft2(edges)
    shifts = np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1)
    for flipped in (outlines, outlines[:, :, ::-1], outlines[:, ::-1], outlines[:, ::-1, ::-1]):
        shifted = fft.irfft2(spectra * fft.rfft2(flipped).conj())
        best = np.maximum(best, shifted[:, shifts[:, None], shifts].max(axis=(1, 2)))
    places = np.arange(_SIDE**2).reshape(_SIDE, _SIDE)
    # With the examples on the last axis, a turn moves whole rows.
    flat_edges, flat_outlines = (planes.reshape(len(planes), -1).T.copy() for planes in (edges, outlines))
    for angle in range(_TURN, 360, _TURN):
        turned = ndimage.rotate(places, angle, reshape=False, order=0, mode="nearest")
        for sources in (turned, turned[:, ::-1]):
            best = np.maximum(best, np.einsum("in,in->n", flat_edges, flat_outlines[sources.ravel()]))
    return as_given, best
