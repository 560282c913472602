"""Scoring with no model given: the examples are read once, kept small, and each is predicted from the others."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from dsource import DsourceError, elements, nest
from dsource.models import networks
from dsource.models.data_sample import DataSample
from dsource.models.scoring.classifier import predict_held_out
from dsource.models.scoring.features import Extractor, resized_by_area
from dsource.models.scoring.table import Scores
from dsource.models.task import infer_task
from dsource.nest import Batch, Element
from dsource.reading import working

MAX_EXAMPLES, MAX_BYTES, MAX_CLASSES = 200_000, 2**30, 1000
_MAX_OUTPUTS = 20_000_000  # examples times classes
_SIDES = ((5000, 64), (64_000, 32), (MAX_EXAMPLES, 16))  # up to so many pictures are kept at so many pixels a side
_MAX_CHANNELS = 4
_NO_CLASSES = "the labels are not one class for each example"
# A class is suggested when it is this likely to be the true one, given both the example and its label. It is high
# because people's mistakes are less regular than the estimate assumes.
_LEAST_PRECISION = 0.9


class UnsuitableError(Exception):
    """The classifier does not take this data. The message says why."""


class HeldExamples:
    """One pass over labelled data, in memory. The more pictures there are, the smaller each is kept."""

    def __init__(self, sample: DataSample, extractor: Extractor | None = None) -> None:
        x, y = sample.first_batch
        self._label_spec = sample.label_specs
        if not isinstance(y, np.ndarray) or y.ndim > 2:
            raise UnsuitableError(_NO_CLASSES)
        if getattr(self._label_spec, "multi_hot", False):
            raise UnsuitableError(_NO_CLASSES)
        self._class_numbers(sample.labels)  # Other labels are refused before the data is read.
        specs = nest.flatten(sample.feature_specs)
        self._places = [place for place, spec in enumerate(specs) if networks.is_numeric(spec)]
        pictures = [place for place, spec in enumerate(specs) if len(spec.shape) > 1 and networks.is_image(spec)]
        self._native_side = None
        if len(pictures) == 1:
            self._places = pictures
            shape = _channels_last(nest.flatten(x)[pictures[0]]).shape
            self._native_side = max(*shape[1:3], 8)
            if None in specs[pictures[0]].shape:
                self._native_side = _SIDES[0][1]
        elif extractor and extractor.takes_pictures:
            raise UnsuitableError("an example does not hold exactly one picture")
        elif not extractor and (not self._places or any(None in specs[place].shape for place in self._places)):
            raise UnsuitableError("the features are not dense numbers of one shape")
        self.extractor = extractor
        self.extracted: list[np.ndarray] = []  # a row for each example
        self._batches: list[Element] = []
        self.count = 0

    @property
    def side(self) -> int | None:
        """The height and width at which pictures are compared, or None if the features are no picture."""
        if self._native_side is None:
            return None
        return min(self._native_side, next(side for most, side in _SIDES if self.count <= most))

    def read(self, batches: Iterable[Element], total: int | None) -> None:
        """Add these batches to those already held."""
        before = self.count
        size = sum(map(_bytes_in, self._batches))
        with tqdm(total=total, desc="Reading", unit=" examples", leave=False, disable=None) as bar:
            for batch in map(elements.to_numpy, batches):
                if elements.unpack(batch)[2] is not None:
                    raise UnsuitableError("the examples have weights")
                side, length = self.side, elements.batch_length(batch) or 0
                self.count += length
                if max(self.count, total or 0) > MAX_EXAMPLES:
                    raise UnsuitableError(f"there are more than {MAX_EXAMPLES:,} examples")
                if self.side != side:
                    with working():
                        self._batches = list(map(self._shrunk, self._batches))
                    size = sum(map(_bytes_in, self._batches))
                self._batches.append(self._shrunk(batch))
                size += _bytes_in(self._batches[-1])
                if self.extractor:
                    with working():
                        self.extracted += list(self._extract(self.extractor, batch))
                    size += length * self.extracted[-1].nbytes
                if size > MAX_BYTES:
                    raise UnsuitableError("the examples take more than 1 GiB")
                bar.update(length)
        if self.count == before:
            raise elements.empty_error()

    def example(self, index: int) -> Element:
        for batch in self._batches:
            length = elements.batch_length(batch) or 0
            if index < length:
                return list(elements.examples_in(batch))[index]
            index -= length
        raise IndexError(index)

    def features(self) -> Iterator[np.ndarray]:
        """Yield each example's square picture with its channels last, or else all its numbers in a row."""
        for batch in self._batches:
            leaves = nest.flatten(elements.unpack(batch)[0])
            if self.side:
                yield from _resized(_channels_last(leaves[self._places[0]]), self.side, self.side)
                continue
            columns = [leaves[place].reshape(len(leaves[place]), -1) for place in self._places]
            yield from np.hstack(columns)

    def labels(self) -> np.ndarray:
        """Return each example's class number."""
        return self._class_numbers([elements.unpack(batch)[1] for batch in self._batches])

    def _class_numbers(self, batches: list[Element]) -> np.ndarray:
        if all(isinstance(y, np.ndarray) and y.ndim in (1, 2) and y.shape[1:] == batches[0].shape[1:] for y in batches):
            rows = np.concatenate(batches)
            rows = rows.reshape(len(rows), -1)
            kind = infer_task(self._label_spec, rows, is_whole_epoch=True).kind
            if kind == "one-hot":
                return rows.argmax(axis=1)
            if kind == "class ids" and rows.shape[1] == 1:
                return rows.ravel().astype(np.int64)
        raise UnsuitableError(_NO_CLASSES)

    def _extract(self, extractor: Extractor, batch: Batch) -> np.ndarray:
        features = elements.unpack(batch)[0]
        if extractor.takes_pictures:
            features = _channels_last(nest.flatten(features)[self._places[0]])
        return extractor(features)

    def _shrunk(self, batch: Batch) -> Element:
        """Return the batch with its pictures no larger than `side`, and laid out as the source draws them."""
        if self.side is None:
            return batch
        x, y, _ = elements.unpack(batch)
        leaves = nest.flatten(x)
        original = leaves[self._places[0]]
        pictures = _channels_last(original)
        small = _resized(pictures, min(pictures.shape[1], self.side), min(pictures.shape[2], self.side))
        if original.ndim == 3:
            small = small[..., 0]
        elif original.shape[3] > _MAX_CHANNELS:
            small = np.moveaxis(small, 3, 1)
        leaves[self._places[0]] = small
        return nest.pack_as(x, leaves), y


def score(held: HeldExamples, first: int, seed: int) -> tuple[Scores, str]:
    """Return the scores of the examples from `first` on, and what predicted them.

    The classifier learns from the examples before `first`, or from all if that is 0.
    """
    features, all_labels = held.extracted or list(held.features()), held.labels()
    pictures = list(held.features()) if held.extracted and held.side else features
    if len({values.shape for values in features}) > 1:
        raise UnsuitableError("the features vary in shape")
    classes, labels = np.unique(all_labels, return_inverse=True)
    if len(classes) > MAX_CLASSES or len(classes) * held.count > _MAX_OUTPUTS:
        raise UnsuitableError(f"{len(classes):,} classes are too many")

    # A picture's copies under one label count once, or they would vouch for each other.
    places: dict[object, int] = {}
    kept: list[int] = []
    place_of = np.full(held.count, -1)
    for index, values in enumerate(features):
        key: object = index
        if held.side and index < (first or held.count):
            key = hashlib.blake2b(pictures[index].tobytes(), digest_size=16).digest(), labels[index]
        if np.isfinite(values).all():
            place_of[index] = places.setdefault(key, len(kept))
            if place_of[index] == len(kept):
                kept.append(index)
    taught = [index for index in kept if index < (first or held.count)]
    if not taught:
        raise DsourceError("Every example has NaN or infinite features. `dsource check` finds where they come from.")
    distinct = [features[index] for index in kept]
    found = predict_held_out(distinct, labels[taught], len(classes), seed, are_features=bool(held.extracted))

    rows, labels = place_of[first:], labels[first:]
    chances = np.exp(found.log_probabilities[rows])
    loss = 0 - found.given(rows, labels)[np.arange(len(rows)), labels]
    # The gradient of a softmax layer is its error times its inputs, and a 1 for the bias.
    squared_error = np.square(chances - np.eye(len(classes))[labels]).sum(axis=1)
    self_influence = squared_error * (np.square(found.outputs[rows]).sum(axis=1) + 1)
    loss[rows < 0] = self_influence[rows < 0] = np.nan
    scores = Scores(loss, self_influence, classes[np.stack([labels, chances.argmax(axis=1)], axis=1)])
    agreement = scores.agreement()
    predicted = chances.argmax(axis=1)
    precision = np.exp(found.given(rows, labels, evenly=True))[np.arange(len(rows)), predicted]
    is_suggested = (rows >= 0) & (predicted != labels) & (precision > _LEAST_PRECISION)
    is_suggested &= bool(agreement and agreement.is_enough)
    model = f"a kernel classifier on {found.description}"
    if held.extractor:
        model = f"a kernel classifier on the features of {held.extractor.name}"
    elif held.side:
        model += f", from pictures of {held.side}×{held.side}"
    return dataclasses.replace(scores, is_suggested=is_suggested), model


def _bytes_in(batch: Batch) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in nest.flatten(batch))


def _channels_last(pictures: np.ndarray) -> np.ndarray:
    if pictures.ndim == 3:
        return pictures[..., None]
    if pictures.shape[3] > _MAX_CHANNELS:
        return np.moveaxis(pictures, 1, 3)
    return pictures


def _resized(pictures: np.ndarray, height: int, width: int) -> np.ndarray:
    if pictures.shape[1:3] == (height, width):
        return pictures
    resized = resized_by_area(pictures, height, width)
    if pictures.dtype.kind != "f":
        resized = np.rint(resized)
    return resized.astype(pictures.dtype, copy=False)
