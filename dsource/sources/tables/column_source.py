"""Columns as a source: a dict of them for people and their own models, or one row of floats for any network."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.sources import names
from dsource.sources.encoding import LABEL_SCALE, EncodableSource, Scales
from dsource.sources.indexed import RowSource
from dsource.sources.labels import Labels
from dsource.sources.layout import Layout
from dsource.sources.tables.columns import Column, Numbers, Pictures, mean_and_deviation
from dsource.spec import Spec

if TYPE_CHECKING:
    from dsource.store.readings import Provenance

MAX_ENCODED_WIDTH = 100_000
_SHOWN_COLUMNS = 11
_LONG_TABLE, _BLOCK_ROWS, _BLOCK_VALUES = 50_000, 2**14, 2**21


@dataclasses.dataclass(frozen=True)
class Cells:
    """One mode's cells as the files have them, before any row has had a say in how another is read.

    Attributes:
        columns: All, or those of `feature_key` and the label. A text file's are text, and other files keep their types.
        decimal: The decimal mark, or None if no cell shows it.
    """

    columns: dict[str, pa.ChunkedArray]
    label_keys: tuple[str, ...] = ()
    decimal: str | None = "."


class ColumnSource(RowSource, EncodableSource):
    """Examples that are rows of some columns. With `is_bare`, the only column is an array, and not in a dict."""

    def __init__(
        self,
        layout: Layout,
        columns: Sequence[Column],
        rows: Mapping[str, np.ndarray],
        labels: Labels | None,
        name_of: Callable[[int], str],
        *,
        is_bare: bool,
        encode: bool | None,
        **options: Any,
    ) -> None:
        self._columns, self._is_bare = columns, is_bare and len(columns[0].specs) == 1
        self._applied_scales: Scales | None = None
        super().__init__(layout, self._feature_specs(), rows, labels, name_of, **options)
        kinds = {column.kind for column in columns}
        self.wants_encoding = encode is not False and kinds != {"picture"}
        if encode and self.wants_encoding:
            self._apply(self.scales)

    @abc.abstractmethod
    def cells(self, mode: Mode | str) -> Cells:
        """Return the mode's rows unparsed, in the order of `get_examples`."""

    @property
    def scales(self) -> Scales:
        """The training split's means and deviations, which standardize the numbers when they are encoded."""
        found = {column.key: (column.mean, column.deviation) for column in self._columns if isinstance(column, Numbers)}
        if self._labels and self.layout.task == "regression":
            amounts = self._labels.read(next(iter(self._rows.values())))
            found[LABEL_SCALE] = mean_and_deviation(amounts, np.arange(len(amounts)))[:2]
        return {key: (tuple(mean.tolist()), tuple(deviation.tolist())) for key, (mean, deviation) in found.items()}

    def encoded(self, scales: Scales | None = None) -> Self:
        """Return this source as `encode=True` makes it. `scales` are those of a table that a model was trained on."""
        source = copy.copy(self)
        source._apply(self.scales | (scales or {}))
        return source

    def feature_vis(self, features: Element) -> Element:
        if self._applied_scales is not None or self._is_bare:
            return super().feature_vis(features)
        shown = {column.key: column.shown(features) for column in self._columns[:_SHOWN_COLUMNS]}
        if len(self._columns) > _SHOWN_COLUMNS:
            shown[""] = f"and {names.counted(len(self._columns) - _SHOWN_COLUMNS, 'more column')}"
        return shown

    def label_vis(self, label: Element) -> Element:
        if self.layout.task == "regression":
            return f"{float(label):.7g}"
        return super().label_vis(label)

    def _provenance(self) -> "Provenance":
        found = super()._provenance()
        kinds = {column.key: "prose" if getattr(column, "is_prose", False) else column.kind for column in self._columns}
        # A missing number is read as the others' mean, and a category is numbered by the others.
        stands_alone = set(kinds.values()) <= {"text", "prose", "picture"} and (
            self._applied_scales is None or not self.scales
        )
        update: dict[str, object] = {"is_one_record_each": found.facts.is_one_record_each and stands_alone}
        if self._applied_scales is None and "picture" not in kinds.values() and not self._label_form.one_hot:
            update["columns"] = kinds
        return dataclasses.replace(found, facts=found.facts.model_copy(update=update))

    def _apply(self, scales: Scales) -> None:
        self._applied_scales = scales
        self.example_spec = elements.pack(self._feature_specs(), elements.unpack(self.example_spec)[1])

    def _feature_specs(self) -> Specs:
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
        return self._packed(specs)

    def _packed(self, features: dict[str, Element]) -> Element:
        if len(features) == 1 and (self._is_bare or self._applied_scales is not None):
            return next(iter(features.values()))
        return features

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

    def _read_features(self, rows: np.ndarray) -> Element:
        scales, features = self._applied_scales, {}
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
        return self._packed(features)

    def _read_labels(self, rows: np.ndarray) -> Element:
        if self._applied_scales is None or self._labels is None or self.layout.task != "regression":
            return super()._read_labels(rows)
        (mean,), (deviation,) = self._applied_scales[LABEL_SCALE]
        return ((self._labels.read(rows) - mean) / deviation).astype(np.float32)
