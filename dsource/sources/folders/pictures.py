"""Picture files: in a folder for each class, with a table of their labels, or with masks or boxes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.inputs.indexed import tensor_reader
from dsource.keras_compat import is_tensorflow_wanted
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.sources import names, values
from dsource.sources.folders import box_files, boxes, masks
from dsource.sources.folders.classes import has_class_folders
from dsource.sources.folders.image_loader import ADVICE, DECODERS, ImageLoader
from dsource.sources.folders.label_tables import Examples, FileIndex, claim_with_tables, file_column, find_examples
from dsource.sources.images import DEFAULT_SIZE, BrokenImageError, Decoding, opened, starts_like_image, upright_size
from dsource.sources.indexed import RowSource
from dsource.sources.labels import Labeling
from dsource.sources.lazy_tf import tf
from dsource.sources.listing import LABELED, Claim, Listing, Paths, list_files, suffix_of
from dsource.sources.preparation import Preparation, checked_image_size
from dsource.sources.summary import Summary
from dsource.sources.tables.sheets import read_head, tables_in
from dsource.spec import Spec

_UNBATCHED_TOGETHER = 32
# Opening checks the header of each picture, unless there are more than this. Each is then checked when it is read.
MOST_CHECKED = 10_000
_READ_AHEAD = 4  # batches, so that decoding goes on while a store waits for the disk
_SAMPLE = 500
_UNCHECKED = -1
_SMALL_LABELS = 2**26
_DRAWN_TASKS = ("masks", "boxes")
_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "pbm", "avif"}
_SUFFIXES.add("heic")  # It cannot be read, and is listed so that it is refused aloud and not passed over.


class ImageFolderSource(RowSource):
    """Pictures, with or without train, val and test folders. Their folders, a table, masks or boxes label them.

    Args:
        channels: 3 for colour or 1 for grey, whatever the files hold.
        bit_depth: How many bits of a 16-bit picture are in use. By default the brightest in a sample shows it.
        class_names: The classes in the order of their numbers. By default they are sorted.
        class_level: How many folders below `path` the classes are, or 0 for none. By default the layout shows it.
        task: "classes", "multi_label", "regression", "masks" or "boxes", where the files allow more than one.
        label_key, encoding: For a table that names the files, as in TableSource.
        max_boxes: The number that each picture's boxes are padded to. By default the most that any has.
        rescale: float32 in [0, 1], or else uint8.
        skip_broken: Decode every file once, and leave out those that fail. `skipped` then lists them.
    """

    _missing_hint = "The modes read the folders train, val and test, each with one folder per class."

    def __init__(
        self,
        path: Paths,
        *,
        image_size: int | tuple[int, int] = DEFAULT_SIZE,
        channels: int = 3,
        bit_depth: int | None = None,
        class_names: Sequence[str] | None = None,
        class_level: int | None = None,
        label_key: str | Sequence[str] | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        max_boxes: int | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        skip_broken: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, summary = list_with_named_pictures(path, exclude), Summary()
        size, labeling = checked_image_size(image_size) or DEFAULT_SIZE, Labeling(label_key, task, class_names)
        files = _all_pictures(listing)
        task = _task_of(listing, files, labeling, class_level, summary)
        if task in _DRAWN_TASKS and one_hot:
            raise DsourceError(f"one_hot does not apply to {task}. Leave it out.")
        if task == "masks":
            examples = masks.find_examples(listing, files, size, class_names, summary)
        elif task == "boxes":
            examples = boxes.find_examples(listing, files, size, class_names, max_boxes, summary)
        else:
            examples = find_examples(listing, files, labeling, class_level, encoding, summary)
        self._paths = list(map(listing.path_of, examples.files))
        self._sample = examples.sample(_SAMPLE)
        decoding = Decoding(size, channels, bit_depth).fitted(map(self._paths.__getitem__, self._sample), summary)
        self._loader = ImageLoader(decoding, rescale)
        self._rescales_bytes = rescale
        self._decoders = np.full(len(self._paths), _UNCHECKED, np.int32)
        examples = self._without_broken_files(examples, summary, skip_broken=skip_broken)

        features = Preparation(rescale=rescale).feature_spec(decoding.spec)
        kind = f"pictures with {task}" if task in _DRAWN_TASKS else "pictures"
        self._prefers_dataset = kind == "pictures"
        layout = examples.layout(kind, features).completed(summary, listing)
        options = {"one_hot": one_hot, "shuffle": shuffle, "seed": seed}
        super().__init__(layout, features, examples.rows, examples.labels, self._paths.__getitem__, **options)

    def _without_broken_files(self, examples: Examples, summary: Summary, *, skip_broken: bool) -> Examples:
        rows, problems = np.concatenate(list(examples.rows.values())), {}
        if len(rows) > MOST_CHECKED and not skip_broken:
            rows = self._sample
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            for row in tqdm(rows.tolist(), "Checking pictures", delay=1, leave=False, disable=None):
                try:
                    self._decoders[row] = self._loader.choose_decoder(self._paths[row], thorough=skip_broken)
                except BrokenImageError as error:
                    problems[row] = str(error)
        self.skipped = [self._paths[row] for row in problems]
        if not problems:
            return examples
        count = names.counted(len(problems), "broken file")
        if not skip_broken or len(problems) == len(rows):
            raise DsourceError("\n  ".join([f"Found {count}:", *list(problems.values())[:5]]) + f"\n{ADVICE}")
        summary.warn(f"Skipped {count}: {names.listed(self.skipped, 5)}.")
        sound = {split: rows[~np.isin(rows, list(problems))] for split, rows in examples.rows.items()}
        return dataclasses.replace(examples, rows={split: rows for split, rows in sound.items() if len(rows)})

    def _own_size(self) -> tuple[int, int] | None:
        if "image_size" in self._arguments[1]:
            return None
        sizes = set()
        for row in np.intersect1d(self._sample, np.concatenate(list(self._rows.values()))):
            with opened(self._paths[row], self._paths[row]) as image:
                sizes.add(upright_size(image))
        height, width = np.max(list(sizes or [DEFAULT_SIZE]), axis=0).tolist()
        if max(height, width) >= max(DEFAULT_SIZE):
            return None
        return height, width

    def _read_features(self, rows: np.ndarray) -> Element:
        return self._loader.read([self._paths[row] for row in rows])

    def _in_order(self, split: str, start: int, size: int) -> Iterator[Element]:
        """TensorFlow's decoders are the faster, and need no lock. They are worth its import only for many pictures."""
        if self._rescales_bytes:
            of_bytes = copy.copy(self)
            of_bytes._loader, of_bytes._rescales_bytes = self._loader.of_bytes(), False
            return of_bytes._in_order(split, start, size)
        is_worth_importing = self._lengths[split] - start > MOST_CHECKED and is_tensorflow_wanted()
        if not is_worth_importing and not sys.modules.get("tensorflow"):
            return super()._in_order(split, start, size)
        batches = self._pipeline(split, tf.data.Dataset.range(start, self._lengths[split]), min(size, 256))
        return batches.prefetch(_READ_AHEAD).as_numpy_iterator()

    def _checked_decoders(self, rows: np.ndarray) -> np.ndarray:
        for row in rows[self._decoders[rows] == _UNCHECKED]:
            self._decoders[row] = self._loader.choose_decoder(self._paths[row])
        return self._decoders[rows]

    def _streamed_inputs(self, mode: Mode | str, batch_size: int | None = None) -> tf.data.Dataset:
        """Return a pipeline for remote workers, which could not run the Python that checks a file as it is read."""
        self._checked_decoders(self._rows[self._split(mode)])
        return self.get_inputs(mode, batch_size)

    def _pipeline(self, split: str, rows: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
        own = self._rows[split]
        paths, known = tf.constant([os.fsencode(self._paths[row]) for row in own]), self._decoders[own]
        decoders = DECODERS if _UNCHECKED in known else np.unique(known).tolist()
        is_labeled = self._labels is not None and split != "unlabeled"

        def choices(indices: np.ndarray) -> np.ndarray:
            return np.searchsorted(decoders, self._checked_decoders(own[indices])).astype(np.int32)

        def labels(indices: np.ndarray) -> Element:
            return self._read_labels(own[indices])

        # What is known and small becomes a constant, which leaves no Python in the pipeline.
        choices_of = _looked_up(choices, len(own), Spec((), "int32"), is_constant=_UNCHECKED not in known)
        if is_labeled:
            is_small = (
                self.layout.task not in _DRAWN_TASKS
                and len(own) * math.prod(self.example_spec[1].shape) < _SMALL_LABELS
            )
            labels_of = _looked_up(labels, len(own), self.example_spec[1], is_constant=is_small)

        @tf.autograph.experimental.do_not_convert
        def read_batch(indices: tf.Tensor) -> tf.data.Dataset:
            images = self._loader.one_batch(tf.gather(paths, indices), choices_of(indices), decoders)
            if not is_labeled:
                return images
            return tf.data.Dataset.zip(images, tf.data.Dataset.from_tensors(labels_of(indices)))

        batches = rows.batch(batch_size or _UNBATCHED_TOGETHER)
        dataset = batches.interleave(read_batch, cycle_length=2, num_parallel_calls=2)
        if batch_size:
            return dataset.apply(tf.data.experimental.assert_cardinality(batches.cardinality()))
        return dataset.unbatch().apply(tf.data.experimental.assert_cardinality(self._lengths[split]))


def _looked_up(
    read: Callable[[np.ndarray], Element], length: int, spec: Specs, *, is_constant: bool
) -> Callable[[tf.Tensor], Element]:
    if not is_constant:
        return tensor_reader(read, spec)
    return functools.partial(tf.gather, tf.constant(read(np.arange(length))))


def _task_of(
    listing: Listing, files: Sequence[str], labeling: Labeling, class_level: int | None, summary: Summary
) -> str | None:
    """Return `masks` or `boxes` if the files have those, and no option or class folder says otherwise."""
    if labeling.task or labeling.key is not None or class_level is not None:
        return labeling.task
    if masks.are_among(files):
        return "masks"
    found = box_files.find(listing, files)
    if not found.files:
        return None
    if not has_class_folders(listing, files):
        return "boxes"
    summary.leave_out_files(found.files, "boxes, beside class folders; for them, pass --set task=boxes")
    return None


def picture_files(listing: Listing) -> list[str]:
    """Return the files that are named as pictures are, or that have no suffix and begin like one."""
    others = {file for file in listing.ending_in([""]) if not _begins_like_picture(listing.root / file)}
    return [file for file in listing.ending_in({*_SUFFIXES, ""}) if file not in others]


def list_with_named_pictures(path: Paths, exclude: str | Sequence[str]) -> Listing:
    """List a path, and also the pictures in its folder if it is one table whose cells are their file names."""
    listing = list_files(path)
    if listing.is_chosen and len(listing.files) == 1 and tables_in(listing) and _could_have_pictures(listing.root):
        with contextlib.suppress(DsourceError):  # A table that cannot be read is refused when it is opened.
            head = read_head(listing, listing.files[0])
            cells = [cell for column in head.table.columns for cell in values.as_text(column[:3]).to_pylist() if cell]
            has_only_ids = head.table.num_columns == 2 and any(
                names.is_generic(folder.name) for folder in listing.root.iterdir() if folder.is_dir()
            )
            if has_only_ids or any(suffix_of(cell) in _SUFFIXES for cell in cells):
                files = picture_files(list_files(listing.root))
                if files and file_column(head, FileIndex(files)):
                    listing = dataclasses.replace(listing, files=listing.files + files)
    return list_files(listing, exclude)


def _could_have_pictures(folder: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entry.is_dir() or suffix_of(entry.name) in _SUFFIXES for entry in entries)
    return False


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


def claim(listing: Listing) -> Claim:
    files = picture_files(listing)
    if len(files) == len(listing.files):
        return Claim(files, LABELED)  # No other format has a claim to outweigh.
    if files and (masks.are_among(files) or box_files.find(listing, files).files):
        return Claim([*files, *listing.ending_in(["txt", "csv", "json", "xml", "data"])], LABELED)
    return claim_with_tables(listing, files)
