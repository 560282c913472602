"""Boxes that are flipped, shifted or scaled otherwise than their pictures, or have corners out of order or bounds."""

from collections.abc import Iterator

import numpy as np

from dsource.nest import KeyPath
from dsource.profiling.audit.boxes import CORNERS, FORMS, SIDE, Scenes, covered, fits, scenes_in
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check, out_of
from dsource.profiling.reports.record import Picture

_LEAST_EXAMPLES, _LEAST_COUNT = 16, 3
_CLEARLY_BETTER, _GOOD_FIT = 0.25, 0.3  # correlations
_SCALES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 4 / 3, 3 / 2, 2, 3, 4)
_OVERSHOOT = 0.1  # of the picture. People's boxes, and those of objects that are partly hidden, pass its edge a little.
_TOGETHER = (
    "Apply each flip, crop and resize to the picture and its boxes together, from one draw. A flip also swaps the "
    "left corner with the right."
)
_CHANGES = "(flip|crop|rot|roll|shift|transl|zoom|affine|resize|pad|::-)"
_LINES = (f"{_CHANGES}.*box|box.*{_CHANGES}", r"box\w*\[.*\] [-+*/]?= ", _CHANGES)


@check("boxes-misaligned", follows_from=("source-mutated",))
def boxes_misaligned(evidence: Evidence) -> Outcomes:
    forms: dict[KeyPath, str] = {}  # Eval must have the form that train has.
    for data in evidence.labelled:
        for scenes in scenes_in(data.first):
            is_named = "box" in path_name(scenes.path).lower()
            if not is_named and scenes.path not in data.sample.target_paths:
                continue
            shown = _form_by_pictures(scenes)
            form = forms.get(scenes.path) or _stated_form(data, scenes) or shown
            if form is None and not (is_named or line_like(data, "box")):
                continue
            yield APPLIED
            if form:
                forms[scenes.path] = form
            faults = list(_impossible(data, scenes, form))
            if faults:
                yield from faults
            elif len(scenes.images) < _LEAST_EXAMPLES:
                yield CannotTell(f"too few pictures have boxes in {path_name(scenes.path)}")
            elif form and shown and _mean_fit(scenes, shown) > max(_mean_fit(scenes, form) + 0.125, _GOOD_FIT):
                yield _suspicion(data, scenes, form, f"fit their pictures as {shown}, where {form} is expected")
            else:
                yield from _misplaced(data, scenes, form or _most_possible(scenes), is_form_shown=bool(shown))


def _stated_form(data: ModeData, scenes: Scenes) -> str | None:
    """Pixels under `boxes`, beside `labels`, are corners for dsource's sources, torchvision and Keras' detectors."""
    has_labels = (*scenes.path[:-1], "labels") in data.first.columns
    is_stated = scenes.path[-1] == "boxes" and has_labels and scenes.is_in_pixels
    return CORNERS if is_stated and not line_like(data, r"yxyx|xywh") else None


def _mean_fit(scenes: Scenes, form: str) -> float:
    return float(fits(scenes.likeness_to_objects(form), covered(scenes.corners(form))).mean())


def _form_by_pictures(scenes: Scenes) -> str | None:
    """Return the form in which the boxes fit their own pictures best, if clearly better than they fit others."""
    gains = {}
    for form in FORMS:
        areas, objects = covered(scenes.corners(form)), scenes.likeness_to_objects(form)
        own, others = _fits_either_way(objects, areas), _fits_either_way(_others(objects), areas)
        gain = own - others
        if len(gain) >= _LEAST_EXAMPLES and gain.mean() > max(0.03, 4 * gain.std() / np.sqrt(len(gain))):
            gains[form] = own.mean() + _mean_fit(scenes, form)
    return max(gains, key=gains.__getitem__, default=None)


def _fits_either_way(salience: np.ndarray, areas: np.ndarray) -> np.ndarray:
    return np.max([fits(salience, each) for each in (areas, areas[:, :, ::-1], areas[:, ::-1])], axis=0)


def _others(salience: np.ndarray, trial: int = 0) -> np.ndarray:
    return np.roll(salience, len(salience) // 3 + trial, axis=0)


def _wrong_corners(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which boxes have their corners out of order, and which are far out of bounds."""
    out_of_order = np.any(corners[..., 2:] < corners[..., :2] - 1e-6, axis=2)
    return out_of_order, np.any((corners < -_OVERSHOOT) | (corners > 1 + _OVERSHOOT), axis=2)


def _most_possible(scenes: Scenes) -> str:
    return min(FORMS, key=lambda form: np.logical_or(*_wrong_corners(scenes.corners(form))).sum())


def _impossible(data: ModeData, scenes: Scenes, form: str | None) -> Iterator[Fault]:
    likeliest = form or _most_possible(scenes)
    corners = scenes.corners(likeliest)
    out_of_order, outside = _wrong_corners(corners)
    total = int(np.sum(~np.isnan(corners[..., 0])))
    kind = Fault if form and out_of_order.any() else Suspicion
    wrong, what = out_of_order, "have their corners out of order"
    if not out_of_order.any() or (not form and out_of_order.sum() < outside.sum()):
        wrong, what = outside, "lie far outside their picture"
    if wrong.sum() < (1 if kind is Fault else max(_LEAST_COUNT, 0.05 * total)):
        return
    row, place = np.argwhere(wrong)[0]
    numbers = ", ".join(f"{value:.4g}" for value in scenes.numbers[row, place])
    width, height = scenes.sizes[row]
    yield kind(
        f"{out_of(wrong.sum(), total)} {data.mode} boxes in {path_name(scenes.path)} {what} when read as {likeliest}, "
        f"such as ({numbers}) in a picture of {width}×{height}.",
        _TOGETHER,
        mode=data.mode,
        line=line_like(data, *_LINES),
        picture=_picture(scenes, likeliest, np.flatnonzero(wrong.any(axis=1))),
    )


def _misplaced(data: ModeData, scenes: Scenes, form: str, *, is_form_shown: bool) -> Outcomes:
    corners, count = scenes.corners(form), len(scenes.images)
    areas, objects = covered(corners), scenes.likeness_to_objects(form)
    is_plain, is_beside = _on_plain_backgrounds(scenes.salience, corners)
    rows = np.flatnonzero(is_beside)
    # Among real photographs, a few have an unmarked subject on a plain background.
    if len(rows) >= max(_LEAST_COUNT, (0.02 if is_plain.mean() > 0.8 else 0.15) * count):
        what = f"are beside their objects in {out_of(len(rows), count)} pictures, and would cover them if flipped, "
        yield _suspicion(data, scenes, form, f"{what}shifted or scaled", rows)
        return
    for name, moved in (("mirrored", areas[:, :, ::-1]), ("turned upside down", areas[:, ::-1])):
        rows = np.flatnonzero(_is_better(objects, moved, areas))
        by_chance = np.mean([_is_better(_others(objects, trial), moved, areas).sum() for trial in range(8)])
        if len(rows) > max(1.25 * by_chance + 4 * np.sqrt(by_chance + 1), 0.03 * count):
            what = f"fit far better once {name} in {out_of(len(rows), count)} pictures, where chance gives"
            yield _suspicion(data, scenes, form, f"{what} {by_chance:.0f}", rows)
            return
    if not is_form_shown:
        yield CannotTell(f"the boxes in {path_name(scenes.path)} do not stand out enough in their pictures")


def _is_better(salience: np.ndarray, moved: np.ndarray, areas: np.ndarray) -> np.ndarray:
    return fits(salience, moved) > np.maximum(fits(salience, areas) + _CLEARLY_BETTER, _GOOD_FIT)


def _on_plain_backgrounds(salience: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return in which pictures the boxes can be moved to hold nearly all that stands out, and in which they must be."""
    marked = np.maximum(salience - 0.35, 0)
    marked /= np.maximum(marked.sum(axis=(1, 2), keepdims=True), 1e-9)
    margin = np.array([-1, -1, 1, 1]) / SIDE  # An object's edge stands out on both its sides.
    areas = covered(corners + margin)
    as_given = np.sum(marked * areas, axis=(1, 2))
    best = as_given
    padded = (2 * SIDE, 2 * SIDE)
    spectra = np.fft.rfft2(marked, padded)
    for flipped in (areas, areas[:, :, ::-1], areas[:, ::-1], areas[:, ::-1, ::-1]):
        best = np.maximum(best, np.fft.irfft2(spectra * np.fft.rfft2(flipped, padded).conj()).max(axis=(1, 2)))
    for scale in _SCALES:
        held = np.sum(marked * covered(corners * scale + margin), axis=(1, 2))
        is_tight = fits(salience, covered(corners * scale)) > 0.6  # Any box holds all once it is large enough.
        best = np.maximum(best, held * is_tight)
    is_plain = best > 0.85
    return is_plain, is_plain & (as_given < 0.65 * best)


def _suspicion(data: ModeData, scenes: Scenes, form: str, what: str, rows: np.ndarray | None = None) -> Suspicion:
    return Suspicion(
        f"The {data.mode} boxes in {path_name(scenes.path)} {what}.",
        _TOGETHER if rows is not None else f"Convert the boxes to {form}.",
        mode=data.mode,
        line=line_like(data, *_LINES),
        picture=_picture(scenes, form, np.arange(len(scenes.images)) if rows is None else rows),
    )


def _picture(scenes: Scenes, form: str, rows: np.ndarray) -> Picture:
    png = scenes.drawn(rows[:8], scenes.corners(form))
    return Picture(caption=f"Pictures with their boxes, read as {form}.", png=png)
