"""Columns as a source: a dict of them for people and their own models, or one row of floats for any network."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self, overload

import numpy as np

from dsource import nest
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.encoding import LABEL_SCALE, EncodableSource, Scales
from dsource.sources.indexed import IndexedSource
from dsource.sources.prepare import Preparation
from dsource.sources.tables.columns import Column, Numbers, Pictures, mean_and_deviation
from dsource.spec import Spec

MAX_ENCODED_WIDTH = 100_000
_SHOWN_COLUMNS = 11
_LONG_TABLE, _BLOCK_ROWS, _BLOCK_VALUES = 50_000, 2**14, 2**21


@dataclasses.dataclass(frozen=True)
class Content:
    """What a source of columns has read.

    Attributes:
        splits: The places of each split's rows in the columns and labels.
        name_of: Gives the name of the row at a place.
        is_bare: Whether the only column is given as an array, and not in a dict.
    """

    columns: Sequence[Column]
    splits: Mapping[str, np.ndarray]
    labels: tuple[np.ndarray, Spec] | None
    name_of: Callable[[int], str]
    is_bare: bool


class ColumnSource(IndexedSource, EncodableSource):
    """Examples that are rows of some columns."""

    _prefers_dataset = False

    def __init__(
        self, content: Content, *, encode: bool | None, one_hot: bool, shuffle: bool, seed: int | None
    ) -> None:
        super().__init__({split: len(rows) for split, rows in content.splits.items()}, shuffle=shuffle, seed=seed)
        self._columns, self._rows, self._labels = content.columns, content.splits, content.labels
        self._name_of, self._is_bare = content.name_of, content.is_bare and len(content.columns[0].specs) == 1
        self._preparation = Preparation(one_hot=one_hot)
        self._applied_scales: Scales | None = None
        kinds = {column.kind for column in self._columns}
        self.wants_encoding = encode is not False and kinds != {"picture"}
        self.uses_statistics = not kinds <= {"picture", "text"} or LABEL_SCALE in self.scales
        if encode and self.wants_encoding:
            self._applied_scales = self.scales
        self._declare_specs()

    @property
    def scales(self) -> Scales:
        """The training split's means and deviations, which standardize the numbers when they are encoded."""
        found = {column.key: (column.mean, column.deviation) for column in self._columns if isinstance(column, Numbers)}
        if self._labels and self._labels[1].class_names is None:
            found[LABEL_SCALE] = mean_and_deviation(self._labels[0], next(iter(self._rows.values())))[:2]
        return {key: (tuple(mean.tolist()), tuple(deviation.tolist())) for key, (mean, deviation) in found.items()}

    def encoded(self, scales: Scales | None = None) -> Self:
        """Return this source as `encode=True` makes it. `scales` are those of a table that a model was trained on."""
        source = copy.copy(self)
        source._applied_scales = self.scales | (scales or {})
        source._declare_specs()
        return source

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return _Names(self._rows[self._split(mode)], self._name_of)

    def feature_vis(self, features: Element) -> Element:
        if self._applied_scales is not None or self._is_bare:
            return super().feature_vis(features)
        shown = {column.key: column.shown(features) for column in self._columns[:_SHOWN_COLUMNS]}
        if len(self._columns) > _SHOWN_COLUMNS:
            shown[""] = f"and {names.counted(len(self._columns) - _SHOWN_COLUMNS, 'more column')}"
        return shown

    def label_vis(self, label: Element) -> Element:
        if self._labels and self._labels[1].class_names is None:
            return f"{float(label):.7g}"
        return super().label_vis(label)

    def _declare_specs(self) -> None:
        specs = {key: spec for column in self._columns for key, spec in column.specs.items()}
        if self._applied_scales is not None:
            width = sum(column.width for column in self._columns)
            if width > MAX_ENCODED_WIDTH:
                raise DsourceError(
                    f"An encoded row would have {width:,} values, past the limit of {MAX_ENCODED_WIDTH:,}. "
                    "Choose fewer columns with --set feature_key=A,B."
                )
            specs = {column.key: specs[column.key] for column in self._columns if isinstance(column, Pictures)}
            specs["encoded"] = Spec((width,), "float32", value_range=(-np.inf, np.inf))
        self.example_spec = self._feature_specs = self._packed(specs)
        if self._labels:
            self.example_spec = self._feature_specs, self._preparation.label_spec(self._labels[1])

    def _packed(self, features: dict[str, Element]) -> Element:
        if len(features) == 1 and (self._is_bare or self._applied_scales is not None):
            return next(iter(features.values()))
        return features

    def _spec_of(self, split: str) -> Element:
        if split == "unlabeled":
            return self._feature_specs
        return self.example_spec

    def _epoch(self, split: str, batch_size: int | None, *, shuffle: bool) -> Element:
        """Read a long table in blocks, since tf.data spends longer on shuffling one index than NumPy on a whole row."""
        length, leaves = self._lengths[split], nest.flatten(self._spec_of(split))
        row_values = sum(math.prod(size or 1 for size in spec.shape) for spec in leaves)
        batches_in_block = min(_BLOCK_ROWS, _BLOCK_VALUES // row_values) // (batch_size or 1)
        if length < _LONG_TABLE or not batch_size or batches_in_block < 2:
            return super()._epoch(split, batch_size, shuffle=shuffle)
        import tensorflow as tf

        @tf.autograph.experimental.do_not_convert
        def shuffle_rows(seed: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(tf.range(length, dtype=tf.int64), tf.stack([seed, seed]))

        if shuffle:
            order = tf.data.Dataset.random(self._next_seed(), rerandomize_each_iteration=True).take(1).map(shuffle_rows)
        else:
            order = tf.data.Dataset.from_tensors(np.arange(length))
        blocks = order.rebatch(batches_in_block * batch_size).map(self._reader(split)).prefetch(1)
        return blocks.rebatch(batch_size).apply(tf.data.experimental.assert_cardinality(math.ceil(length / batch_size)))

    def _read(self, split: str, rows: np.ndarray) -> Element:
        rows, scales, features = self._rows[split][rows].astype(np.intp), self._applied_scales, {}
        for column in self._columns:
            if scales is None or isinstance(column, Pictures):
                features.update(column.read(rows))
        if scales is not None:
            # In the order of their names, so that a model still fits a file whose columns were moved.
            columns = sorted(self._columns, key=lambda column: column.key)
            ends = np.cumsum([column.width for column in columns])
            features["encoded"] = np.zeros((len(rows), ends[-1]), np.float32)
            for column, end in zip(columns, ends, strict=True):
                column.encode(rows, scales, features["encoded"][:, end - column.width : end])
        if self._labels is None or split == "unlabeled":
            return self._packed(features)
        labels, spec = self._labels[0][rows].astype(self._labels[1].dtype), self._labels[1]
        if scales is not None and spec.class_names is None:
            (mean,), (deviation,) = scales[LABEL_SCALE]
            labels = ((labels - mean) / deviation).astype(np.float32)
        return self._packed(features), self._preparation.label(labels, spec)


class _Names(Sequence[str]):
    """The names of some rows, each made when it is asked for."""

    def __init__(self, rows: np.ndarray, name_of: Callable[[int], str]) -> None:
        self._rows, self._name_of = rows, name_of

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self._name_of, self._rows[index]))
        return self._name_of(self._rows[index])
