"""Arrays in memory, and those that stay on the disk and are read by slices."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.inputs import arrays
from dsource.modes import Mode
from dsource.nest import Data, Element, Specs
from dsource.sources.indexed import IndexedSource
from dsource.sources.labels import Labeling, stored_label
from dsource.sources.layout import Label, Layout, feature_kinds
from dsource.sources.listing import Listing
from dsource.sources.preparation import Preparation, checked_image_size
from dsource.sources.summary import Summary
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


@dataclass(frozen=True)
class Stored:
    """Each split's features, labels and weights, and where they were found.

    Attributes:
        format, files: As in `Layout`.
        feature_key, label_key: The arrays' names, if they have any.
        ids: Each split's names for its examples.
    """

    splits: Mapping[str, tuple[Element, Element, Element]]
    format: str
    listing: Listing | None = None
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    feature_key: str = ""
    label_key: str = ""
    class_names: Sequence[str] | None = None
    ids: Mapping[str, Sequence[str]] = field(default_factory=dict)


class ArraySource(IndexedSource):
    """NumPy arrays, or nests of them, with one row per example.

    Args:
        validation_data: The eval mode: `x`, `(x, y)` or `(x, y, weight)`.
        class_names: By default the class numbers. Labels that are text are numbered in sorted order.
        task: "classes", "multi_label" or "regression", for labels that could be more than one of them.
        rescale: Turn uint8 images into float32 in [0, 1] with a channel axis. Other features stay as they are.
        image_size: Resize images to this height and width.
        seed: Makes the sequence of training orders repeatable.
    """

    _missing_hint = "Pass validation_data for an eval mode."

    def __init__(
        self,
        features: Element,
        labels: Element = None,
        *,
        sample_weight: Element = None,
        validation_data: Data = None,
        class_names: Sequence[str] | None = None,
        task: str | None = None,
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
        stored = Stored({name: arrays.as_arrays(parts) for name, parts in splits.items()}, type(self).__name__)
        self._hold(stored, Labeling(None, task, class_names), preparation, Summary(), shuffle=shuffle, seed=seed)

    def _hold(
        self,
        stored: Stored,
        labeling: Labeling,
        preparation: Preparation,
        summary: Summary,
        *,
        shuffle: bool,
        seed: int | None,
    ) -> None:
        lengths = {name: arrays.count_rows(name, parts) for name, parts in stored.splits.items()}
        labeling = replace(labeling, class_names=labeling.class_names or stored.class_names)
        label, labels = _read_labels(stored, labeling, summary)
        self._arrays = {name: (x, labels.get(name), weights) for name, (x, _, weights) in stored.splits.items()}
        self._gatherers = {name: arrays.RowGatherer(parts) for name, parts in self._arrays.items()}
        self._ids, self._preparation = stored.ids, preparation
        self._stored_features, _, weights = _common_specs(self._arrays)
        features = nest.map_structure(preparation.feature_spec, self._stored_features)
        kinds = feature_kinds({stored.feature_key: self._stored_features} if stored.feature_key else features)
        layout = Layout(stored.format, lengths, kinds, label, files=stored.files).completed(summary, stored.listing)
        super().__init__(layout, features, one_hot=preparation.one_hot, shuffle=shuffle, seed=seed)
        self._specs = elements.unpack(self.example_spec)[:2]
        self.example_spec = elements.pack(*self._specs, weights)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return self._ids.get(self._split(mode)) or super().get_example_ids(mode)

    def feature_vis(self, features: Element) -> Element:
        stored = self._stored_features
        if self._preparation.flatten and isinstance(stored, Spec) and np.shape(features) == self._specs[0].shape:
            features = np.reshape(features, replace(self._preparation, flatten=False).feature_spec(stored).shape)
        return super().feature_vis(features)

    def _spec_of(self, split: str) -> Specs:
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
        features = nest.map_structure(self._preparation.feature, features, self._stored_features)
        labels = self._prepared_labels(labels)
        return elements.pack(features, labels, weights)


def _common_specs(splits: Mapping[str, Element]) -> Specs:
    (first_name, first), *others = splits.items()
    features, labels, weights = arrays.row_specs(first)
    for name, other in others:
        other_features, other_labels, _ = arrays.row_specs(other)
        if other_features != features or other_labels not in (None, labels):
            raise DsourceError(
                f"The {first_name} examples are {elements.pack(features, labels)}, but the {name} examples are "
                f"{elements.pack(other_features, other_labels)}. Give all splits the same shapes and dtypes."
            )
    return features, labels, weights


def _read_labels(stored: Stored, labeling: Labeling, summary: Summary) -> tuple[Label | None, dict[str, Element]]:
    """Return what the label is, and each split's labels in that form."""
    labels = {split: y for split, (_, y, _) in stored.splits.items() if y is not None}
    if not labels:
        return None, {}
    first, rows = next(iter(labels.values())), sum(nest.flatten(y)[0].shape[0] for y in labels.values())
    if nest.is_nested(first):

        def spec_of(spec: Spec, *arrays: Element) -> Spec:
            return stored_label(spec, arrays, "", Labeling(), summary, rows=rows).spec

        return Label("", None, nest.map_structure(spec_of, arrays.row_specs(first), *labels.values())), labels
    if labeling.class_names is None:
        labels = _as_class_numbers_or_names(labels, labeling.task, is_named=bool(stored.label_key))
    if any(map(arrays.is_text_column, labels.values())):
        summary.chose_unless_given(class_names=labeling.class_names)
        found = sorted({arrays.label_text(label) for y in labels.values() for label in y})
        labeling = replace(labeling, class_names=labeling.class_names or found)
        labels = {split: arrays.numbered_labels(y, labeling.class_names or ()) for split, y in labels.items()}
    spec = arrays.row_specs(next(iter(labels.values())))
    label = stored_label(spec, list(labels.values()), stored.label_key, labeling, summary, rows=rows)
    if label.task == "regression":
        labels = {split: as_dtype(y, label.spec.dtype) for split, y in labels.items()}
    return label, labels


def _as_class_numbers_or_names(labels: dict[str, Element], task: str | None, *, is_named: bool) -> dict[str, Element]:
    """Return integers for classes that are stored as floats, and text for those that cannot count from 0."""
    are_numbers = all(isinstance(y, np.ndarray) and y.size == len(y) and y.dtype.kind in "iuf" for y in labels.values())
    if not are_numbers or task not in (None, "classes"):
        return labels
    distinct = np.unique(np.concatenate([y.ravel() for y in labels.values()]))
    if task is None and not (is_named and distinct.tolist() == [-1, 1]):
        return labels
    if distinct[0] >= 0 and (distinct == np.round(distinct)).all():
        return {split: y.astype(np.int64) for split, y in labels.items()}
    return {split: np.char.mod("%.15g", y.ravel()).astype(object) for split, y in labels.items()}


def as_dtype(array: np.ndarray | SlicedArray, dtype: np.dtype) -> np.ndarray | SlicedArray:
    return replace(array, read_as=dtype) if isinstance(array, SlicedArray) else array.astype(dtype)
