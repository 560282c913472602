"""Digits that need no network, read the way a first attempt reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dsource.inputs import checked_batch_size
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.digits import drawn_digits
from dsource.sources.indexed import IndexedSource
from dsource.sources.labels import numbered
from dsource.sources.layout import Label, Layout, feature_kinds
from dsource.sources.lazy_tf import tf
from dsource.sources.preparation import checked_image_size
from dsource.spec import Spec


class DemoSource(IndexedSource):
    """Digit JPEGs, drawn once into the user's cache. The data is right and the pipeline is slow, on purpose."""

    _has_decoded_pictures = True

    def __init__(
        self, *, image_size: int | tuple[int, int] = 32, shuffle: bool = True, seed: int | None = None
    ) -> None:
        self._size = checked_image_size(image_size) or (32, 32)
        self._files = drawn_digits(["train"])  # A profile should not wait for the rest.
        self._drawn = {"train"}
        features = Spec((*self._size, 3), "float32", value_range=(0, 1))
        label = Label("", "classes", Spec((), "int64", class_names=numbered(10)))
        lengths = {split: len(labels) for split, (_, labels) in self._files.items()}
        layout = Layout("DemoSource", lengths, feature_kinds(features), label)
        super().__init__(layout, features, one_hot=False, shuffle=shuffle, seed=seed)

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> tf.data.Dataset:
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        paths, labels = self._files_of(self._split(mode))
        dataset = tf.data.Dataset.from_tensor_slices((paths, labels))
        if self._shuffle and mode is Mode.TRAIN:
            dataset = dataset.shuffle(len(paths), seed=self._next_seed())
        dataset = dataset.map(decode)
        dataset = dataset.map(self.resize)
        dataset = dataset.map(rescale)
        if mode is Mode.INFER:
            dataset = dataset.map(without_label)
        if batch_size:
            dataset = dataset.batch(batch_size)
        return dataset

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return list(self._files_of(self._split(mode))[0])

    def resize(self, image: tf.Tensor, label: Element) -> tuple[tf.Tensor, Element]:
        return tf.image.resize(image, self._size), label

    def _files_of(self, split: str) -> tuple[list[str], np.ndarray]:
        if split not in self._drawn:
            self._files[split] = drawn_digits([split])[split]
            self._drawn.add(split)
        return self._files[split]

    def _read(self, split: str, rows: np.ndarray) -> Element:
        paths, labels = self._files_of(split)
        images = np.empty((len(rows), *self._size, 3), np.float32)
        for place, row in enumerate(rows):
            images[place] = rescale(*self.resize(*decode(paths[row], None)))[0]
        return images, labels[rows]


def decode(path: tf.Tensor, label: Element) -> tuple[tf.Tensor, Element]:
    return tf.io.decode_jpeg(tf.io.read_file(path), channels=3), label


def rescale(image: tf.Tensor, label: Element) -> tuple[tf.Tensor, Element]:
    return image * np.float32(1 / 255), label


def without_label(image: tf.Tensor, label: Element) -> tf.Tensor:
    return image
