"""Arrays in memory, and those that stay on the disk and are read by slices."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.inputs import arrays
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.indexed import IndexedSource
from dsource.sources.prepare import Preparation, checked_image_size, class_spec
from dsource.spec import Spec


@dataclass(frozen=True)
class SlicedArray:
    """Shards that act as one array, of which only the rows that are indexed are read.

    Attributes:
        parts: Memory maps or HDF5 data sets, alike but for their lengths.
        rows: The rows of the parts that this array has, if not all.
        read_as: The dtype, if it is not the first part's.
    """

    parts: Sequence[Element]
    name: str
    rows: np.ndarray | None = None
    read_as: np.dtype | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        length = sum(map(len, self.parts)) if self.rows is None else len(self.rows)
        return (length, *self.parts[0].shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype.newbyteorder("=") if self.read_as is None else self.read_as

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self.rows is not None:
            rows = self.rows[rows]
        wanted, places = np.unique(rows, return_inverse=True)
        found = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, wanted, "right") - 1
        # A slice for each run of neighbours, since HDF5 is slow to read a list of rows.
        breaks = np.flatnonzero((np.diff(wanted) != 1) | (np.diff(owners) != 0)) + 1
        with reading(self.name):
            for run in filter(len, np.split(np.arange(len(wanted)), breaks)):
                first = wanted[run[0]] - starts[owners[run[0]]]
                found[run[0] : run[-1] + 1] = self.parts[owners[run[0]]][first : first + len(run)]
        return found[places]


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DsourceError(f"The array {name} cannot be read ({error}). Save it again, without plug-ins.") from None


class ArraySource(IndexedSource):
    """NumPy arrays, or nests of them, with one row per example.

    Args:
        validation_data: The eval mode: `x`, `(x, y)` or `(x, y, weight)`.
        class_names: By default the class numbers. Labels that are text are numbered in sorted order.
        rescale: Turn uint8 images into float32 in [0, 1] with a channel axis. Other features stay as they are.
        image_size: Resize images to this height and width.
        seed: Makes the sequence of training orders repeatable.
    """

    _missing_hint = "Pass validation_data for an eval mode."
    _prefers_dataset = False
    _ids: Mapping[str, Sequence[str]] = {}

    def __init__(
        self,
        features: Element,
        labels: Element = None,
        *,
        sample_weight: Element = None,
        validation_data: Element = None,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        flatten: bool = False,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        splits = {"train": (features, labels, sample_weight)}
        if validation_data is not None:
            splits["val"] = elements.unpack(validation_data)
        preparation = Preparation(checked_image_size(image_size), rescale, flatten, one_hot)
        self._hold(
            {name: arrays.as_arrays(parts) for name, parts in splits.items()},
            class_names,
            preparation,
            shuffle=shuffle,
            seed=seed,
        )

    def _hold(
        self,
        splits: Mapping[str, tuple[Element, Element, Element]],
        class_names: Sequence[str] | None,
        preparation: Preparation,
        *,
        shuffle: bool,
        seed: int | None,
    ) -> None:
        self._arrays = dict(splits)
        lengths = {name: arrays.count_rows(name, parts) for name, parts in self._arrays.items()}
        super().__init__(lengths, shuffle=shuffle, seed=seed)
        class_names = self._number_text_labels(class_names)
        self._preparation = preparation
        self._gatherers = {name: arrays.RowGatherer(parts) for name, parts in self._arrays.items()}

        (first_name, first), *others = self._arrays.items()
        features, labels, weights = arrays.row_specs(first)
        for name, other in others:
            other_features, other_labels, _ = arrays.row_specs(other)
            if other_features != features or other_labels not in (None, labels):
                raise DsourceError(
                    f"The {first_name} examples are {elements.pack(features, labels)}, but the {name} examples are "
                    f"{elements.pack(other_features, other_labels)}. Give all splits the same shapes and dtypes."
                )
        if labels is not None:
            all_labels = [parts[1] for parts in self._arrays.values() if parts[1] is not None]
            names = None if nest.is_nested(labels) else class_names
            labels = nest.map_structure(lambda spec, *columns: class_spec(spec, columns, names), labels, *all_labels)
        self._stored = features, labels
        self._specs = (
            nest.map_structure(preparation.feature_spec, features),
            nest.map_structure(preparation.label_spec, labels),
        )
        self.example_spec = elements.pack(*self._specs, weights)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return self._ids.get(self._split(mode)) or super().get_example_ids(mode)

    def feature_vis(self, features: Element) -> Element:
        stored = self._stored[0]
        if self._preparation.flatten and isinstance(stored, Spec) and np.shape(features) == self._specs[0].shape:
            features = np.reshape(features, replace(self._preparation, flatten=False).feature_spec(stored).shape)
        return super().feature_vis(features)

    def _spec_of(self, split: str) -> Element:
        _, labels, weights = arrays.row_specs(self._arrays[split])
        return elements.pack(self._specs[0], None if labels is None else self._specs[1], weights)

    def _read(self, split: str, rows: np.ndarray) -> Element:
        return self._prepare(nest.map_structure(lambda array: array[rows], self._arrays[split]))

    def _pipeline(self, split: str, rows: Element, batch_size: int | None) -> Element:
        if any(isinstance(array, SlicedArray) for array in nest.flatten(self._arrays[split])):
            return super()._pipeline(split, rows, batch_size)
        return self._gatherers[split](rows, batch_size, self._prepare)

    def _prepare(self, parts: Element) -> Element:
        features, labels, weights = parts
        features = nest.map_structure(self._preparation.feature, features, self._stored[0])
        labels = nest.map_structure(self._preparation.label, labels, self._stored[1])
        return elements.pack(features, labels, weights)

    def _number_text_labels(self, class_names: Sequence[str] | None) -> Sequence[str] | None:
        """Replace text labels by numbers in every split, and return the names of those numbers."""
        texts = {name: labels for name, (_, labels, _) in self._arrays.items() if arrays.is_text_column(labels)}
        if texts and class_names is None:
            class_names = sorted({arrays.label_text(label) for labels in texts.values() for label in labels})
        for name, labels in texts.items():
            features, _, weights = self._arrays[name]
            self._arrays[name] = features, arrays.numbered_labels(labels, class_names or ()), weights
        return class_names
