"""A folder of images per class."""

from __future__ import annotations

import dataclasses
import os
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from dsource import nest
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.image_loader import ADVICE, ImageLoader
from dsource.sources.images import DEFAULT_SIZE, BrokenImageError, starts_like_image
from dsource.sources.indexed import IndexedSource
from dsource.sources.layout import children, existing, is_clutter, split_in
from dsource.sources.lazy_tf import tf
from dsource.sources.prepare import Preparation, checked_image_size
from dsource.spec import Spec

_UNBATCHED_TOGETHER = 32
_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "pbm", "avif"}
_SUFFIXES.add("heic")  # It cannot be read, and is listed so that it is refused aloud and not passed over.

Classes = dict[str | None, list[str]]  # Each class's files. Images that have no class are under None.


@dataclasses.dataclass(frozen=True)
class _Files:
    paths: list[str]
    decoders: np.ndarray
    labels: np.ndarray | None


class ImageFolderSource(IndexedSource):
    """One folder of images per class, with or without train, val and test folders above them.

    Args:
        channels: 3 for colour or 1 for grey, whatever the files hold.
        class_names: The class folders in the order of their numbers. By default they are sorted.
        rescale: float32 in [0, 1], or else uint8.
        skip_broken: Decode every file once, and leave out those that fail. `skipped` then lists them.
    """

    _missing_hint = "The modes read the folders train, val and test, each with one folder per class."

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        image_size: int | tuple[int, int] = DEFAULT_SIZE,
        channels: int = 3,
        class_names: Sequence[str] | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        skip_broken: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        if channels not in (1, 3):
            raise DsourceError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")
        size = checked_image_size(image_size) or DEFAULT_SIZE
        self._loader = ImageLoader(size, channels, rescale)
        self._preparation = Preparation(rescale=rescale, one_hot=one_hot)
        listing = _list_images(existing(path))
        names = _class_names(listing, class_names)
        problems: dict[str, str] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            self._files = {split: self._scan(found, names, skip_broken, problems) for split, found in listing.items()}
        self.skipped = list(problems)
        lengths = {split: len(files.paths) for split, files in self._files.items() if files.paths}
        _report_broken(list(problems.values()), skipping=skip_broken and bool(lengths))
        super().__init__(lengths, shuffle=shuffle, seed=seed)
        self._label = Spec((), "int64", class_names=names or None)
        self.example_spec = self._image = self._preparation.feature_spec(Spec((*size, channels), "uint8"))
        if names:
            self.example_spec = self._image, self._preparation.label_spec(self._label)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return list(self._files[self._split(mode)].paths)

    def _scan(self, classes: Classes, names: Sequence[str], thorough: bool, problems: dict[str, str]) -> _Files:
        """Choose a decoder for each file. Broken files go into `problems` instead."""
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
        class_of = {path: name for name, paths in classes.items() for path in paths}
        decoders = {}
        for path in tqdm(class_of, "Reading image headers", delay=1, leave=False, disable=None):
            try:
                decoders[path] = self._loader.choose_decoder(path, thorough=thorough)
            except BrokenImageError as error:
                problems[path] = str(error)
        labels = None
        if None not in classes:
            labels = np.array([numbers[class_of[path]] for path in decoders], np.int64)
        return _Files(list(decoders), np.array(list(decoders.values()), np.int32), labels)

    def _spec_of(self, split: str) -> Element:
        if self._files[split].labels is None:
            return self._image
        return self.example_spec

    def _pipeline(self, split: str, rows: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
        files = self._files[split]
        decoders, positions = np.unique(files.decoders, return_inverse=True)
        paths, choices = tf.constant([os.fsencode(path) for path in files.paths]), tf.constant(positions, tf.int32)
        labels = nest.map_structure(tf.constant, files.labels)

        @tf.autograph.experimental.do_not_convert
        def read_batch(indices: tf.Tensor) -> tf.data.Dataset:
            images = self._loader.one_batch(tf.gather(paths, indices), tf.gather(choices, indices), decoders.tolist())
            if labels is None:
                return images
            batch_labels = self._preparation.label(tf.gather(labels, indices), self._label)
            return tf.data.Dataset.zip(images, tf.data.Dataset.from_tensors(batch_labels))

        batches = rows.batch(batch_size or _UNBATCHED_TOGETHER)
        dataset = batches.interleave(read_batch, cycle_length=2, num_parallel_calls=2)
        if batch_size:
            return dataset.apply(tf.data.experimental.assert_cardinality(batches.cardinality()))
        return dataset.unbatch().apply(tf.data.experimental.assert_cardinality(len(files.paths)))

    def _read(self, split: str, rows: np.ndarray) -> Element:
        files = self._files[split]
        images = self._loader.read([files.paths[row] for row in rows], files.decoders[rows])
        if files.labels is None:
            return images
        return images, self._preparation.label(files.labels[rows], self._label)


def _class_names(listing: dict[str, Classes], given: Sequence[str] | None) -> list[str]:
    found = {name for classes in listing.values() for name in classes if name is not None}
    if given is None:
        return sorted(found)
    unnamed = sorted(found - set(map(str, given)))
    if unnamed:
        raise DsourceError(f"The class folder {unnamed[0]!r} is not in class_names. Add it, or leave class_names out.")
    return list(map(str, given))


def _report_broken(problems: list[str], *, skipping: bool) -> None:
    if not problems:
        return
    files = "file" if len(problems) == 1 else "files"
    text = "\n  ".join([f"{len(problems)} broken {files}:", *problems[:5]])
    if len(problems) > 5:
        text += "\n  ..."
    if not skipping:
        raise DsourceError(f"Found {text}\n{ADVICE}")
    warnings.warn(f"Skipped {text}", stacklevel=3)


def _list_images(root: Path) -> dict[str, Classes]:
    if not root.is_dir():
        raise DsourceError(f"{root} is a file. Give the folder that holds one folder of images per class.")
    root = _unwrapped(root)
    splits = {split: _classes_in(folder) for split, folder in _split_folders(root).items()}
    splits = {split: classes for split, classes in splits.items() if classes}
    if not splits:
        raise DsourceError(
            f"Found no data in {root}. A folder may hold one folder of images per class, IDX files, .npz files or "
            "TFRecord files."
        )
    if None in splits.get("test", {}) and any(None not in classes for classes in splits.values()):
        splits["unlabeled"] = splits.pop("test")
    return splits


def is_image_file(path: str) -> bool:
    _, dot, suffix = path.rpartition(os.sep)[2].rpartition(".")
    if dot:
        return suffix.lower() in _SUFFIXES
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return starts_like_image(file.read(16))


def _loose_images(folder: Path) -> list[str]:
    return [str(entry) for entry in children(folder) if not entry.is_dir() and is_image_file(str(entry))]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not is_clutter(entry.name))


def _unwrapped(folder: Path) -> Path:
    """Step into the only subfolder while it holds folders and no images, as unpacking an archive often leaves it."""
    inner = _subfolders(folder)
    if len(inner) != 1 or inner[0].is_symlink() or split_in(inner[0].name):
        return folder
    if _subfolders(inner[0]) and not _loose_images(inner[0]):
        return _unwrapped(inner[0])
    return folder


def _split_folders(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    named = [folder for folder in folders if split_in(folder.name)]
    splits = {str(split_in(folder.name)): folder for folder in named}
    # `train` beside `bus` and `car` is a class, unless it holds classes itself.
    if not any(map(_subfolders, named)) and not (named and len(splits) == len(folders)):
        return {"train": root}
    if len(splits) < len(named):
        names = ", ".join(folder.name for folder in named)
        raise DsourceError(f"{root} has two folders for one split among {names}. Rename or move one of them.")
    for split, folder in splits.items():
        inner = _subfolders(folder)
        if len(inner) == 1 and split_in(inner[0].name) == split:  # such as train/train
            splits[split] = inner[0]
    return splits


def _classes_in(folder: Path) -> Classes:
    classes: Classes = {}
    for inner in _subfolders(folder):
        files = _images_under(inner)
        if files:
            # macOS stores accents decomposed, and other systems composed.
            name = unicodedata.normalize("NFC", os.fsencode(inner.name).decode(errors="replace"))
            classes.setdefault(name, []).extend(files)
    loose = _loose_images(folder)
    if loose and not classes:
        return {None: loose}
    if loose:
        warnings.warn(f"{len(loose)} images in no class folder are left out, such as {loose[0]}.", stacklevel=2)
    return classes


def _images_under(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise DsourceError(f"Cannot list {error.filename}: {error.strerror}.")

    files: list[str] = []
    seen = {os.path.realpath(folder.parent)}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        real = os.path.realpath(parent)
        if real in seen:  # A link leads in a circle, or to a folder that was listed.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        files += filter(is_image_file, (f"{parent}{os.sep}{name}" for name in sorted(names) if not is_clutter(name)))
    return files
