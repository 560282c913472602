"""Pictures with a mask for each, in parallel folders such as `images` and `masks`, or named like `7_mask.png`."""

import collections
import functools
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.folders.label_tables import Examples, listed_splits
from dsource.sources.images import opened, orientation_of, upright
from dsource.sources.labels import Labels
from dsource.sources.layout import Label
from dsource.sources.listing import Listing, folder_of, stem_of
from dsource.sources.summary import Summary
from dsource.spec import Spec

MAX_MASK_VALUES = 256
_MASK_WORD = re.compile("|".join(names.MASK_WORDS))
_FIRST_COLOUR = 2**32
_FOLDER_FILLERS = names.GENERIC_WORDS | {"ground", "class", "fine", "semantic", "binary", "map", "maps"}
_NAME_FILLERS = names.MASK_WORDS | names.PICTURE_WORDS | {"sat"}


def are_among(files: Sequence[str]) -> bool:
    """Return whether these are pictures with their masks. Where most have none, `mask` is one class among others."""
    pairs = _pairs(files)
    paired = [file for file, found in pairs.items() if found]
    splits = {names.split_of_path(folder_of(file)) for file in paired}
    unpaired = [file for file, found in pairs.items() if not found and names.split_of_path(folder_of(file)) in splits]
    return len(paired) > sum(not names.is_generic(folder_of(file).rpartition("/")[2]) for file in unpaired)


def find_examples(
    listing: Listing, files: Sequence[str], size: tuple[int, int], class_names: Sequence[str] | None, summary: Summary
) -> Examples:
    """Return the pictures, whose labels are class numbers of the shape (height, width, 1).

    The masks' grey values, palette numbers or colours are the classes, in sorted order. A JPEG mask has two.
    """
    pairs = _checked_pairs(listing, files)
    splits = listed_splits(listing, list(pairs), summary, preferred_folder="Segmentation")
    if splits is None:
        splits = {file: names.split_of_path(folder_of(file)) or "train" for file in pairs}
    paths = [listing.path_of(pairs[file][0]) if pairs[file] else "" for file in splits]
    summary.files.update(splits, *(pairs[file] for file in splits))
    summary.leave_out_files([file for file in files if file not in summary.files], "a mask with no picture")
    values = _values_in(list(filter(None, paths)))
    value_names = list(map(_value_text, values))
    summary.chose_unless_given(class_names=class_names)
    if class_names is not None and len(class_names) != len(values):
        raise DsourceError(
            f"The masks hold {len(values)} values ({names.listed(value_names, 8)}), but class_names has "
            f"{len(class_names)} names. Give one for each, in that order."
        )

    def read_masks(rows: np.ndarray) -> np.ndarray:
        masks = np.empty((len(rows), *size, 1), np.int32)
        for mask, row in zip(masks, rows, strict=True):
            mask[..., 0] = np.searchsorted(values, _mask_values(paths[row], size))
        return masks

    label = Label("a mask", "masks", Spec((*size, 1), "int32", class_names=class_names or value_names))
    return Examples.of(list(splits), splits.values(), Labels(label, np.array(paths) != "", read_masks), summary)


@functools.lru_cache(4096)
def _is_mask_folder(name: str) -> bool:
    words = set(names.own_words(name))
    return bool(words & names.MASK_WORDS) and words <= names.MASK_WORDS | _FOLDER_FILLERS


@functools.lru_cache(4096)
def _lies_among_masks(folder: str) -> bool:
    return any(map(_is_mask_folder, folder.split("/")))


def _is_mask(file: str) -> bool:
    """Return whether a file is named as a mask. `seg_train/cat/1.jpg` and `labels/cat/1.jpg` will match no picture."""
    name = file.rpartition("/")[2]
    words = names.own_words(stem_of(name)) if _MASK_WORD.search(name.lower()) else ()  # That is slow for all files.
    is_so_named = bool(words) and not {words[0], words[-1]}.isdisjoint(names.MASK_WORDS - {"target"})
    return is_so_named or _lies_among_masks(folder_of(file))


def _pair_key(file: str) -> tuple[str | None, tuple[str, ...], tuple[str, ...]]:
    """Return what a picture and its mask share: the split, the folders that name no role, and the rest of the name."""
    folders = [
        name for name in folder_of(file).split("/") if name and not names.is_generic(name) and not _is_mask_folder(name)
    ]
    words = [word.lower() for word in names.words_in(stem_of(file))]
    return (
        names.split_of_path(folder_of(file)),
        tuple(folders),
        tuple(word for word in words if word not in _NAME_FILLERS),
    )


def _pairs(files: Sequence[str]) -> dict[str, list[str]]:
    """Return the masks that could be each picture's."""
    masks = collections.defaultdict(list)
    for file in filter(_is_mask, files):
        masks[_pair_key(file)].append(file)
    if not masks:
        return {}
    # Masks may lie in one folder for all splits, or one level down, as in annotations/trimaps.
    by_name: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    for (_, _, name), found in masks.items():
        by_name[name] += found
    pictures = {file: _pair_key(file) for file in files if not _is_mask(file)}
    namesakes = collections.Counter(key[2] for key in pictures.values())
    pairs = {}
    for file, key in pictures.items():
        pairs[file] = masks.get(key, [])
        if not pairs[file] and namesakes[key[2]] == 1 and _could_hold_any_class(folder_of(file)):
            pairs[file] = by_name.get(key[2], [])
    return pairs


def _could_hold_any_class(folder: str) -> bool:
    """Return whether a folder is named like `train` or `CXR_png`, and unlike `no_mask`."""
    return any(
        names.is_generic(name) or names.GENERIC_WORDS.intersection(names.own_words(name)) for name in folder.split("/")
    )


def _checked_pairs(listing: Listing, files: Sequence[str]) -> dict[str, list[str]]:
    pairs = _pairs(files)
    if not any(pairs.values()):
        raise DsourceError(f"No picture in {listing} has a mask. Name them alike, in folders `images` and `masks`.")
    for file, found in pairs.items():
        if len(found) > 1:
            raise DsourceError(
                f"{file} has several masks: {names.listed(found, 3)}. Leave out all but one kind, as in "
                f"--set exclude={folder_of(found[-1]) or found[-1]}."
            )
    return pairs


def _mask_values(path: str, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return a mask's grey values or palette numbers. Colours are numbered past all of those."""
    with opened(path, path) as file:
        image = upright(file, orientation_of(file))
        if size:
            image = image.resize(size[::-1], Image.Resampling.NEAREST)
        if file.format == "JPEG":  # Compression blurs the edges.
            return (np.asarray(image.convert("L")) > 127) * 255
        if image.mode == "1":
            image = image.convert("L")
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int64)
        red, green, blue = np.moveaxis(np.asarray(image.convert("RGB"), np.int64), 2, 0)
        return np.where((red == green) & (green == blue), red, (red << 16 | green << 8 | blue) + _FIRST_COLOUR)


def _values_in(paths: Sequence[str]) -> np.ndarray:
    values = np.zeros(0, np.int64)
    for path in tqdm(paths, "Reading masks", delay=1, leave=False, disable=None):
        pixels = _mask_values(path).ravel()
        values = np.union1d(values, pixels[np.flatnonzero(np.diff(pixels, prepend=-1))])  # One of each run is enough.
        if len(values) > MAX_MASK_VALUES:
            raise DsourceError(
                f"With {path}, the masks are past the limit of {MAX_MASK_VALUES} values. Save them without smoothing, "
                "or pass --set task=classes if they are no masks."
            )
    return values


def _value_text(value: int) -> str:
    if value >= _FIRST_COLOUR:
        return f"#{value - _FIRST_COLOUR:06x}"
    return str(value)
