"""Pictures in a folder for each class, or with a table of their labels."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.folders.files_source import FilesSource
from dsource.sources.folders.image_loader import ADVICE, ImageLoader
from dsource.sources.folders.label_tables import FileIndex, Labeling, claim_with_tables, file_column, find_examples
from dsource.sources.images import DEFAULT_SIZE, BrokenImageError, starts_like_image
from dsource.sources.lazy_tf import tf
from dsource.sources.listing import Claim, Format, Listing, Paths, list_files, suffix_of
from dsource.sources.prepare import Preparation, checked_image_size
from dsource.sources.summary import Summary
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.sheets import TABLE_SUFFIXES, read_sheet
from dsource.sources.tables.values import as_text
from dsource.spec import Spec

_UNBATCHED_TOGETHER = 32
_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "pbm", "avif"}
_SUFFIXES.add("heic")  # It cannot be read, and is listed so that it is refused aloud and not passed over.


class ImageFolderSource(FilesSource):
    """One folder of images per class, with or without train, val and test folders, or images with a table of labels.

    Args:
        channels: 3 for colour or 1 for grey, whatever the files hold.
        class_names: The classes in the order of their numbers. By default they are sorted.
        class_level: How many folders below `path` the classes are, or 0 for none. By default the layout shows it.
        label_key, task, encoding: For a table that names the files, as in TableSource.
        rescale: float32 in [0, 1], or else uint8.
        skip_broken: Decode every file once, and leave out those that fail. `skipped` then lists them.
    """

    def __init__(
        self,
        path: Paths,
        *,
        image_size: int | tuple[int, int] = DEFAULT_SIZE,
        channels: int = 3,
        class_names: Sequence[str] | None = None,
        class_level: int | None = None,
        label_key: str | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        rescale: bool = True,
        one_hot: bool = False,
        skip_broken: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        stored = stored_spec(image_size, channels)
        self._loader = ImageLoader(checked_image_size(image_size) or DEFAULT_SIZE, channels, rescale)
        self._summary = Summary("pictures")
        listing = list_files(path)
        labeling = Labeling(class_names, class_level, label_key, task, encoding)
        examples = find_examples(listing, _all_pictures(listing), self._summary, labeling)
        problems: dict[str, str] = {}
        self._decoders = {}
        for split, files in examples.files.items():
            decoders = self._scan(list(map(listing.path_of, files)), skip_broken, problems)
            is_sound = decoders >= 0
            self._decoders[split] = decoders[is_sound]
            examples.files[split] = [file for file, keep in zip(files, is_sound, strict=True) if keep]
            if split in examples.labels:
                examples.labels[split] = examples.labels[split][is_sound]
        self.skipped = list(problems)
        self._report_broken(list(problems.values()), skipping=skip_broken and any(examples.files.values()))
        features = Preparation(rescale=rescale).feature_spec(stored)
        super().__init__(listing, examples, features, one_hot=one_hot, shuffle=shuffle, seed=seed)

    def _scan(self, paths: list[str], thorough: bool, problems: dict[str, str]) -> np.ndarray:
        """Return a decoder for each file. A broken file gets -1, and goes into `problems`."""
        decoders = np.full(len(paths), -1, np.int32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            for place, path in enumerate(tqdm(paths, "Reading image headers", delay=1, leave=False, disable=None)):
                try:
                    decoders[place] = self._loader.choose_decoder(path, thorough=thorough)
                except BrokenImageError as error:
                    problems[path] = str(error)
        return decoders

    def _report_broken(self, problems: list[str], *, skipping: bool) -> None:
        if not problems:
            return
        count = names.counted(len(problems), "broken file")
        if not skipping:
            raise DsourceError("\n  ".join([f"Found {count}:", *problems[:5]]) + f"\n{ADVICE}")
        self._summary.warn(f"Skipped {count}: {names.listed(self.skipped, 5)}.")

    def _pipeline(self, split: str, rows: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
        decoders, positions = np.unique(self._decoders[split], return_inverse=True)
        paths, choices = tf.constant(list(map(os.fsencode, self._paths[split]))), tf.constant(positions, tf.int32)
        labels = nest.map_structure(tf.constant, self._labels.get(split))

        @tf.autograph.experimental.do_not_convert
        def read_batch(indices: tf.Tensor) -> tf.data.Dataset:
            images = self._loader.one_batch(tf.gather(paths, indices), tf.gather(choices, indices), decoders.tolist())
            if labels is None or self._label_spec is None:
                return images
            batch_labels = self._preparation.label(tf.gather(labels, indices), self._label_spec)
            return tf.data.Dataset.zip(images, tf.data.Dataset.from_tensors(batch_labels))

        batches = rows.batch(batch_size or _UNBATCHED_TOGETHER)
        dataset = batches.interleave(read_batch, cycle_length=2, num_parallel_calls=2)
        if batch_size:
            return dataset.apply(tf.data.experimental.assert_cardinality(batches.cardinality()))
        return dataset.unbatch().apply(tf.data.experimental.assert_cardinality(self._lengths[split]))

    def _read(self, split: str, rows: np.ndarray) -> Element:
        images = self._loader.read([self._paths[split][row] for row in rows], self._decoders[split][rows])
        return self._with_labels(images, split, rows)


def stored_spec(image_size: int | Sequence[int] | None, channels: int) -> Spec:
    if channels not in (1, 3):
        raise DsourceError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")
    return Spec((*(checked_image_size(image_size) or DEFAULT_SIZE), channels), "uint8")


def picture_files(listing: Listing) -> list[str]:
    """Return the files that are named as pictures are, or that have no suffix and begin like one."""
    return [
        file
        for file in listing.ending_in({*_SUFFIXES, ""})
        if suffix_of(file) or _begins_like_picture(listing.root / file)
    ]


def with_pictures_named_by_table(listing: Listing, exclude: str | Sequence[str]) -> Listing:
    """Return the listing, with the pictures in its folder if it is one table whose cells are their file names."""
    if not listing.is_chosen or len(listing.ending_in(TABLE_SUFFIXES)) != 1 or len(listing.files) != 1:
        return listing
    with contextlib.suppress(DsourceError):  # A table that cannot be read is refused when it is opened.
        head = read_sheet(listing, listing.files[0], Dialect(), Summary(is_silent=True), head_only=True)
        cells = [cell for column in head.table.columns for cell in as_text(column[:3]).to_pylist() if cell]
        has_only_ids = head.table.num_columns == 2 and any(
            names.is_generic(folder.name) for folder in listing.root.iterdir() if folder.is_dir()
        )
        if has_only_ids or any(suffix_of(cell) in _SUFFIXES for cell in cells):
            files = picture_files(list_files(listing.root, exclude))
            if files and file_column(head, FileIndex(files)):
                return dataclasses.replace(listing, files=listing.files + files)
    return listing


def _begins_like_picture(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return starts_like_image(file.read(16))
    return False


def _all_pictures(listing: Listing) -> list[str]:
    files = picture_files(listing)
    if not files:
        raise DsourceError(f"Found no data in {listing}: it holds no pictures. Check the path.")
    if len(listing.files) == 1 and listing.is_chosen:
        raise DsourceError(f"{listing} is one image. Give the folder that holds one folder of images per class.")
    return files


def _claim(listing: Listing) -> Claim:
    return claim_with_tables(listing, picture_files(listing))


FORMAT = Format("pictures", _claim, ImageFolderSource)
