"""A folder of images per class."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from dsource import elements
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.sources.files import existing
from dsource.sources.image_decoders import PILLOW, choose_decoder, load_image
from dsource.sources.image_listing import Classes, list_images
from dsource.sources.images import DEFAULT_SIZE, BrokenImageError
from dsource.sources.indexed import IndexedSource
from dsource.sources.prepare import Preparation, checked_image_size
from dsource.spec import Spec

_UNBATCHED_TOGETHER = 32
_ADVICE = "Repair or remove such files, or pass --set skip_broken=true."
_UNREADABLE = f" is broken or missing. {_ADVICE}"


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
        self._size, self._channels = checked_image_size(image_size) or DEFAULT_SIZE, channels
        self._preparation = Preparation(rescale=rescale, one_hot=one_hot)
        listing = list_images(existing(path))
        names = _class_names(listing, class_names)
        self.skipped: list[str] = []
        problems: list[str] = []
        self._files = {split: self._scan(classes, names, skip_broken, problems) for split, classes in listing.items()}
        lengths = {split: len(files.paths) for split, files in self._files.items() if files.paths}
        _report(problems, skip_broken and bool(lengths))
        super().__init__(lengths, shuffle=shuffle, seed=seed)
        self._label = Spec((), "int64", class_names=names or None)
        self.example_spec = elements.pack(
            self._preparation.feature_spec(Spec((*self._size, channels), "uint8")),
            self._preparation.label_spec(self._label) if names else None,
        )

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return list(self._files[self._split(mode)].paths)

    def _scan(self, classes: Classes, names: Sequence[str], thorough: bool, problems: list[str]) -> _Files:
        numbers = {name: number for number, name in enumerate(names)}
        listed = [(path, numbers.get(name or "")) for name, paths in classes.items() for path in paths]
        paths, decoders, labels = [], [], []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            for path, label in tqdm(
                listed, "Reading image headers", delay=1, leave=False, disable=None, file=sys.stderr
            ):
                try:
                    decoders.append(choose_decoder(path, self._size, self._channels, thorough=thorough))
                except BrokenImageError as error:
                    problems.append(str(error))
                    self.skipped.append(path)
                    continue
                paths.append(path)
                labels.append(label)
        return _Files(paths, np.array(decoders, np.int32), None if None in classes else np.array(labels, np.int64))

    def _spec_of(self, split: str) -> Any:
        return elements.unpack(self.example_spec)[0] if self._files[split].labels is None else self.example_spec

    def _pipeline(self, split: str, rows: Any, batch_size: int | None) -> Any:
        import tensorflow as tf

        files, spec = self._files[split], elements.unpack(self.example_spec)[0]
        among, positions = np.unique(files.decoders, return_inverse=True)
        paths, decoders = tf.constant([os.fsencode(path) for path in files.paths]), tf.constant(positions, tf.int32)
        labels = None if files.labels is None else tf.constant(files.labels)

        # Two batches are read at a time, each by half of the cores. AUTOTUNE would start afresh for every batch.
        calls = -(-(os.cpu_count() or 1) // 2)
        plain = tf.autograph.experimental.do_not_convert
        load = plain(lambda path, decoder: self._load(path, decoder, among.tolist()))

        @plain
        def load_or_name(path: Any, decoder: Any) -> Any:
            file = tf.data.Dataset.from_tensors((path, decoder))
            return file.map(load).ignore_errors().concatenate(file.map(refuse)).take(1)

        @plain
        def refuse(path: Any, decoder: Any) -> Any:
            with tf.control_dependencies([tf.Assert(tf.size(path) < 0, [tf.strings.join([path, _UNREADABLE])])]):
                return tf.identity(tf.zeros(spec.shape, spec.dtype))

        @plain
        def read_batch(indices: Any) -> Any:
            chosen = tf.data.Dataset.from_tensor_slices((tf.gather(paths, indices), tf.gather(decoders, indices)))
            size = tf.size(indices, tf.int64)
            at_once = chosen.map(load, num_parallel_calls=calls if calls > 1 else None).batch(size, drop_remainder=True)
            # TensorFlow's decoders fail without naming the file, so a batch that fails is read again one by one.
            images = at_once.ignore_errors().concatenate(chosen.flat_map(load_or_name).batch(size)).take(1)
            if labels is None:
                return images
            batch_labels = self._preparation.label(tf.gather(labels, indices), self._label)
            return tf.data.Dataset.zip(images, tf.data.Dataset.from_tensors(batch_labels))

        batches = rows.batch(batch_size or _UNBATCHED_TOGETHER)
        dataset = batches.interleave(read_batch, cycle_length=2, num_parallel_calls=2)
        count = batches.cardinality() if batch_size else len(files.paths)
        return (dataset if batch_size else dataset.unbatch()).apply(tf.data.experimental.assert_cardinality(count))

    def _load(self, path: Any, decoder: Any, among: list[int]) -> Any:
        import tensorflow as tf

        image = load_image(path, decoder, among=among, size=self._size, channels=self._channels)
        return image * np.float32(1 / 255) if self._preparation.rescale else tf.cast(tf.round(image), tf.uint8)

    @functools.cached_property
    def _load_one(self) -> Any:
        import tensorflow as tf

        return tf.function(lambda path, decoder: self._load(path, None, [decoder]), autograph=False)

    def _read(self, split: str, rows: np.ndarray) -> Any:
        import tensorflow as tf

        files, spec = self._files[split], elements.unpack(self.example_spec)[0]
        images = np.empty((len(rows), *spec.shape), spec.dtype)
        for place, row in enumerate(rows):
            path = tf.constant(os.fsencode(files.paths[row]))
            try:
                images[place] = self._load_one(path, int(files.decoders[row]))
            except tf.errors.OpError:
                choose_decoder(files.paths[row], self._size, self._channels, thorough=True)
                images[place] = self._load_one(path, PILLOW)
        labels = None if files.labels is None else self._preparation.label(files.labels[rows], self._label)
        return elements.pack(images, labels)


def _class_names(listing: dict[str, Classes], given: Sequence[str] | None) -> list[str]:
    found = {name for classes in listing.values() for name in classes if name is not None}
    if given is None:
        return sorted(found)
    if unnamed := found - set(map(str, given)):
        raise DsourceError(
            f"The class folder {min(unnamed)!r} is not in class_names. Add it, or leave class_names out."
        )
    return list(map(str, given))


def _report(problems: list[str], skipping: bool) -> None:
    if not problems:
        return
    count = f"{len(problems)} broken {'file' if len(problems) == 1 else 'files'}"
    listed = "".join(f"\n  {problem}" for problem in problems[:5]) + ("\n  ..." if len(problems) > 5 else "")
    if not skipping:
        raise DsourceError(f"Found {count}:{listed}\n{_ADVICE}")
    warnings.warn(f"Skipped {count}:{listed}", stacklevel=3)
