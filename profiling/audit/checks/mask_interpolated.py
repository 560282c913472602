"""Masks in which resizing has made fractions, or classes, along the borders between regions."""

import numpy as np
from scipy import ndimage

from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.masks import MASK_NAMES, MaskedPictures, masks_in
from dsource.profiling.audit.registry import APPLIED, Fault, Outcomes, Suspicion, check, listed, out_of
from dsource.profiling.reports.record import Picture
from dsource.usercode import Line

_MOST_EXAMPLES = 256
_MOST_CLASS = 200  # Flat regions above it are the highlights of a picture, or a marker such as 255.
_RESAMPLES = r"(resize|interpolate|zoom|rotat|warp|affine)\w*\("
_BLENDS = rf"^(?!.*(nearest|order=0)).*{_RESAMPLES}"
# The mask is the call's first argument, or the object whose method it is.
_BLENDS_MASK = rf"(?={_BLENDS}).*({_RESAMPLES}(\w[\w.]*\()*[\w.\[']*{MASK_NAMES}|{MASK_NAMES}[\w\[\]()]*\.{_RESAMPLES})"


@check("mask-interpolated", follows_from=("source-mutated",))
def mask_interpolated(evidence: Evidence) -> Outcomes:
    for data in evidence.labelled:
        for masked in masks_in(data.sample):
            if masked.path in data.sample.target_paths or "mask" in path_name(masked.path).lower():
                yield APPLIED
                yield from _judge(evidence, data, masked)


def _judge(evidence: Evidence, data: ModeData, masked: MaskedPictures) -> Outcomes:
    masks, flat = np.round(masked.masks[:_MOST_EXAMPLES], 3), masked.flat[:_MOST_EXAMPLES]
    levels = [_levels(mask, is_flat) for mask, is_flat in zip(masks, flat, strict=True)]
    stray = np.stack([~np.isin(mask, own) for mask, own in zip(masks, levels, strict=True)])
    lowest, highest = ndimage.minimum_filter(masks, (1, 3, 3)), ndimage.maximum_filter(masks, (1, 3, 3))
    blended = stray & (lowest < masks) & (masks < highest)
    # A thin object is a stray value too, but it is not always between its neighbours, nor on most borders.
    if blended.sum() <= 0.75 * stray.sum():
        return
    affected = np.flatnonzero(blended.any(axis=(1, 2)))
    has_borders = np.any(lowest < highest, axis=(1, 2))
    # Shrinking blends only some pixels of a border, and the sample keeps only some of those. But it spares no mask.
    if blended.sum() < 0.15 * np.sum(lowest < highest) and len(affected) < max(4, 0.5 * has_borders.sum()):
        return
    invented = np.array([len(np.unique(masks[row][blended[row]])) for row in affected])
    is_fractional = masked.is_plain and np.mean(masks[blended] != np.round(masks[blended])) > 0.25
    if np.median(invented) < 2 and not is_fractional:  # One class may be drawn around another on purpose.
        return
    values, counts = np.unique(np.concatenate(levels), return_counts=True)
    classes = values[counts >= max(2, 0.02 * len(masks))]
    are_numbered = masked.is_plain and np.array_equal(classes, np.round(classes))
    line = _resizing_line(data)
    kind: type[Fault] = Suspicion
    if is_fractional and are_numbered and _loss_takes_class_numbers(evidence):
        kind = Fault
    elif not line and not (are_numbered and np.sum(classes <= _MOST_CLASS) > 2):
        return  # Between two classes, a fraction is a soft label.
    examples = listed(f"{value:g}" for value in np.unique(masks[affected[0]][blended[affected[0]]])[:4])
    yield kind(
        f"{out_of(len(affected), len(masks))} {data.mode} masks in {path_name(masked.path)} have values along their "
        f"borders that lie between those of the regions on either side, such as {examples} in a mask of "
        f"{listed(f'{value:g}' for value in levels[affected[0]])}.",
        'Resize and turn masks by the nearest pixel: `tf.image.resize(mask, size, "nearest")`, `Image.NEAREST` or '
        "`cv2.INTER_NEAREST`.",
        next(reversed(list(data.root.data_stages("map"))), None),
        data.mode,
        line or line_like(data, _BLENDS),
        Picture(
            caption="Images, their masks, and the pixels with invented values in red.",
            png=masked.drawn(affected[:8], blended[affected[:8]]),
        ),
    )


def _levels(mask: np.ndarray, is_flat: np.ndarray) -> np.ndarray:
    """Return the values that fill a region. A few equal pixels may also lie along a blended border."""
    values, counts = np.unique(mask[is_flat], return_counts=True)
    everywhere = np.sort(mask, axis=None)
    totals = np.searchsorted(everywhere, values, "right") - np.searchsorted(everywhere, values)
    return values[counts >= 0.2 * totals]


def _resizing_line(data: ModeData) -> Line | None:
    """Return the statement that resizes a mask by blending, unless the user also softens masks on purpose."""
    if line_like(data, rf"(blur|gaussian|smooth|soft|feather|pool).*{MASK_NAMES}|soft_?mask"):
        return None
    return line_like(data, _BLENDS_MASK)


def _loss_takes_class_numbers(evidence: Evidence) -> bool:
    loss = getattr(evidence.training.model, "loss", None)
    name = getattr(loss, "name", None) or getattr(loss, "__name__", loss)
    return name == "sparse_categorical_crossentropy"
