"""Pictures with a mask for each, in parallel folders such as `images` and `masks`, or named like `7_mask.png`."""

import collections
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.folders.files_source import FilesSource
from dsource.sources.folders.label_tables import Examples, listed_splits
from dsource.sources.folders.pictures import picture_files, stored_spec
from dsource.sources.images import DEFAULT_SIZE, opened, resized, to_pixels
from dsource.sources.listing import LABELED, Claim, Format, Listing, Paths, folder_of, list_files, stem_of
from dsource.sources.prepare import Preparation
from dsource.sources.summary import Summary
from dsource.spec import Spec

MAX_MASK_VALUES = 256
_FIRST_COLOUR = 2**32
_FOLDER_FILLERS = names.GENERIC_WORDS | {"ground", "class", "fine", "semantic", "binary", "map", "maps"}
_NAME_FILLERS = names.MASK_WORDS | names.PICTURE_WORDS | {"sat"}


class MaskFolderSource(FilesSource):
    """Pictures whose labels are masks of class numbers, of the shape (height, width, 1).

    The masks' grey values, palette numbers or colours are the classes, in sorted order. A JPEG mask has two. The
    options are ImageFolderSource's.
    """

    _missing_hint = "The modes read the folders train, val and test, each with its images and masks."
    _prefers_dataset = False

    def __init__(
        self,
        path: Paths,
        *,
        image_size: int | tuple[int, int] = DEFAULT_SIZE,
        channels: int = 3,
        class_names: Sequence[str] | None = None,
        rescale: bool = True,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, self._stored = list_files(path), stored_spec(image_size, channels)
        self._summary = Summary("pictures with masks")
        self._size, self._channels = (self._stored.shape[0] or 0, self._stored.shape[1] or 0), channels
        files, masks = _pairs_by_split(listing, self._summary)
        self._summary.label = "a mask"
        self._masks = {
            split: [listing.path_of(masks[file]) for file in files[split]] for split in files if split != "unlabeled"
        }
        self._values = _values_in([path for paths in self._masks.values() for path in paths])
        if class_names is not None and len(class_names) != len(self._values):
            raise DsourceError(
                f"The masks hold {len(self._values)} values ({names.listed(list(map(_value_text, self._values)), 8)}), "
                f"but class_names has {len(class_names)} names. Give one for each, in that order."
            )
        self._rescaling = Preparation(rescale=rescale)
        features = self._rescaling.feature_spec(self._stored)
        super().__init__(listing, Examples(files, {}, None), features, one_hot=False, shuffle=shuffle, seed=seed)
        class_names = class_names or list(map(_value_text, self._values))
        self.example_spec = features, Spec((*self._size, 1), "int32", class_names=class_names)

    def _spec_of(self, split: str) -> Element:
        if split in self._masks:
            return self.example_spec
        return self._feature_spec

    def _read(self, split: str, rows: np.ndarray) -> Element:
        pictures = np.empty((len(rows), *self._size, self._channels), np.uint8)
        masks = np.empty((len(rows), *self._size, 1), np.int32)
        for place, row in enumerate(rows):
            path = self._paths[split][row]
            with opened(path, path) as image:
                pictures[place] = resized(to_pixels(image, self._channels, self._size), self._size)
            if split in self._masks:
                masks[place, ..., 0] = np.searchsorted(self._values, _mask_values(self._masks[split][row], self._size))
        if split not in self._masks:
            return self._rescaling.feature(pictures, self._stored)
        return self._rescaling.feature(pictures, self._stored), masks


@functools.lru_cache(4096)
def _is_mask_folder(name: str) -> bool:
    words = set(names.own_words(name))
    return bool(words & names.MASK_WORDS) and words <= names.MASK_WORDS | _FOLDER_FILLERS


def _is_mask(file: str) -> bool:
    """Return whether a file is named as a mask. `seg_train/cat/1.jpg` and `labels/cat/1.jpg` will match no picture."""
    words = names.own_words(stem_of(file))
    is_so_named = bool(words) and not {words[0], words[-1]}.isdisjoint(names.MASK_WORDS - {"target"})
    return is_so_named or any(map(_is_mask_folder, folder_of(file).split("/")))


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


def _pairs_by_split(listing: Listing, summary: Summary) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return each split's pictures, and the mask of each that has one."""
    everything = picture_files(listing)
    pairs = _pairs(everything)
    masks = {file: found[0] for file, found in pairs.items() if found}
    if not masks:
        raise DsourceError(f"No picture in {listing} has a mask. Name them alike, in folders `images` and `masks`.")
    for file, found in pairs.items():
        if len(found) > 1:
            raise DsourceError(
                f"{file} has several masks: {names.listed(found, 3)}. Leave out all but one kind, as in "
                f"--set exclude={folder_of(found[-1]) or found[-1]}."
            )
    splits = listed_splits(listing, list(pairs), summary)
    if splits is None:
        splits = {file: names.split_of_path(folder_of(file)) or "train" for file in pairs}
    with_masks = {splits[file] for file in masks if file in splits}
    files, bare = collections.defaultdict(list), []
    for file, split in splits.items():
        if file in masks:
            files[split].append(file)
        elif split not in with_masks and split != "train":
            files["unlabeled"].append(file)
        else:
            bare.append(file)
    summary.leave_out_files(bare, "no mask")
    summary.files.update(splits, masks.values())
    summary.leave_out_files([file for file in everything if file not in summary.files], "a mask with no picture")
    return names.train_first(files), masks


def _mask_values(path: str, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return a mask's grey values or palette numbers. Colours are numbered past all of those."""
    with opened(path, path) as file:
        image = ImageOps.exif_transpose(file)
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
                "or pass --set format=pictures if they are no masks."
            )
    return values


def _value_text(value: int) -> str:
    if value >= _FIRST_COLOUR:
        return f"#{value - _FIRST_COLOUR:06x}"
    return str(value)


def _claim(listing: Listing) -> Claim:
    files = picture_files(listing)
    pairs = _pairs(files)
    paired = [file for file, found in pairs.items() if found]
    splits = {names.split_of_path(folder_of(file)) for file in paired}
    # Where most pictures have no mask, `mask` or `target` is one class among others.
    unpaired = [file for file, found in pairs.items() if not found and names.split_of_path(folder_of(file)) in splits]
    if len(paired) <= sum(not names.is_generic(folder_of(file).rpartition("/")[2]) for file in unpaired):
        return Claim([])
    return Claim([*files, *listing.ending_in(["txt", "csv"])], LABELED)


FORMAT = Format("masks", _claim, MaskFolderSource)
