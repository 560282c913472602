"""One mode of a source: its data, what it declares, and the epochs that were watched."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dsource import elements, nest
from dsource.adapt import DEFAULT_BATCH_SIZE, BareSource, Delegate
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.pipeline.python.batches import OneShotBatches, PyDatasetBatches, RegeneratedBatches
from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.epoch import Epoch, Path, by_path
from dsource.profiling.audit.reader import Reader
from dsource.profiling.audit.registry import Place
from dsource.profiling.reports.audit import Reading
from dsource.source import DataSource, declared_spec
from dsource.spec import Spec
from dsource.usercode import library_of

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.pipeline import Pipeline, View


class ModeData:
    """Making one builds the mode's data. `open` and `watch` read it, and so belong under the watchdog."""

    reader: Reader

    def __init__(self, source: DataSource, mode: Mode, batch_size: int | None) -> None:
        self.mode = mode
        self.place: Place = _defined_at(getattr(source, "function", None))
        while isinstance(source, Delegate):
            source, mode = source.resolve(mode, batch_size)
        self.source, self.source_mode = source, mode
        self.is_bare = isinstance(source, BareSource)
        self.batch_size = batch_size or (None if self.is_bare else DEFAULT_BATCH_SIZE)
        self.inputs = source.get_inputs(mode, self.batch_size)
        if isinstance(self.inputs, Iterator):
            self.inputs = RegeneratedBatches(functools.partial(source.get_inputs, mode, self.batch_size), self.inputs)
        elif elements.is_py_dataset(self.inputs):
            self.inputs = PyDatasetBatches(self.inputs, shuffle=self.mode is Mode.TRAIN)
        original = getattr(self.inputs, "original", None)
        definitions = (source.get_inputs, getattr(original, "__getitem__", None), getattr(original, "__iter__", None))
        places = (*map(_defined_at, (*definitions, original)), self.place)
        self.place = next((place for place in places if place[0]), (None, None))
        self.pipeline: Pipeline | None = None
        self.epochs: list[Epoch] = []
        self.unread: str | None = None  # why there are no epochs
        self.endless = self.batched = self.used_up = False
        self.seconds = 0.0

    def open(self, reader: Reader) -> None:
        self.reader = reader
        if elements.is_tf_dataset(self.inputs):
            from dsource.profiling.audit.pipeline import Pipeline

            if any(elements.is_a(spec, "tensorflow", "DatasetSpec") for spec in nest.flatten(self.inputs.element_spec)):
                raise DsourceError(f"The {self.mode} data yields data sets, not arrays. Add a flat_map after window.")
            self.pipeline = Pipeline(self.inputs, reader)
            self.endless = tree.is_endless(self.pipeline.root)

    def watch(self, shared: dict[int, Any]) -> None:
        started, data = time.monotonic(), self.inputs
        if self.pipeline:
            from dsource.profiling.audit.harmless import UnreadableError

            try:
                data = self.pipeline.prepare(shared)
            except UnreadableError as reason:
                self.unread = f"the {self.mode} data was not read: {reason}"
                return
        self.batched = self.source._is_batched(self.source_mode, self.batch_size, data) or self._batches_scalars()
        self.epochs = self._read_epochs(data)
        self.seconds = time.monotonic() - started
        self.used_up = isinstance(data, OneShotBatches) or not self.epochs[-1].count
        if not self.first.count:
            batching = self.root and tree.batching(self.root)
            if self.mode is Mode.TRAIN or not (batching and batching.arguments.get("drop_remainder")):
                raise DsourceError(f"In the {self.mode} mode: {elements.empty_error()}")
            self.epochs, self.unread, self.used_up = [], f"the {self.mode} data is empty", False

    @property
    def root(self) -> Stage | None:
        return self.pipeline.root if self.pipeline else None

    @property
    def first(self) -> Epoch:
        return self.epochs[0]

    @functools.cached_property
    def plain(self) -> View | None:
        return self.pipeline.plain_view(self._read_epochs) if self.pipeline and self.epochs else None

    @functools.cached_property
    def raw(self) -> View | None:
        return self.pipeline.raw_view(self._read_epochs) if self.pipeline and self.epochs else None

    @property
    def identities(self) -> list[Epoch]:
        """The epochs in which an example best keeps its hash."""
        usable = self.plain and self.root and (self.plain.has_content or ordering.shuffles(self.root))
        return self.plain.epochs if usable and self.plain else self.epochs

    def one_more_epoch(self) -> Epoch:
        """Another of `identities`, for a tf.data pipeline."""
        assert self.pipeline
        is_plain = self.plain and self.identities is self.plain.epochs
        data = self.plain.dataset if self.plain and is_plain else self.pipeline.copy.datasets[self.pipeline.root]
        return self.reader.read(data, batched=self.batched, most=None if self.first.complete else self.first.count)

    @property
    def distortion(self) -> str | None:
        """Why the order that was read is not the order that training will see."""
        if not (self.pipeline and self.root and self.epochs):
            return self.unread
        shuffled_caches = [cache for cache in tree.stages(self.root, "cache") if ordering.shuffles(cache)]
        unfilled = not (self.first.complete or self.endless) and shuffled_caches
        return self.pipeline.copy.distortion or ("too little was read to fill the cache" if unfilled else None)

    @property
    def seen_all(self) -> bool:
        """Whether every example was read at least once."""
        if self.first.complete or not self.endless:
            return self.first.complete
        length = self.pass_length
        return self.first.count >= 2 * length if length else _starts_over(self.identities[0].whole_keys)

    @functools.cached_property
    def pass_length(self) -> int | None:
        """The examples in an epoch, or in one pass over endless data, where that is known without reading."""
        return (tree.pass_length(self.root) if self.root else None) or self.declared_length

    @functools.cached_property
    def declared_length(self) -> int | None:
        if self.is_bare or type(self.source).get_epoch_length is DataSource.get_epoch_length:
            return None
        with self._optional_for_infer():
            return self.source.get_epoch_length(self.source_mode)
        return None

    @functools.cached_property
    def declared(self) -> dict[Path, Spec]:
        """The declared specs of a batch, by the paths of `Epoch.columns`."""
        with self._optional_for_infer():
            return by_path(declared_spec(self.source, self.source_mode, self.batch_size))
        return {}

    def reading(self) -> Reading:
        first = self.first
        return Reading(
            mode=str(self.mode),
            examples=tuple(epoch.count for epoch in self.epochs),
            complete=first.complete,
            limit="endless" if self.endless else first.limit,
            epoch_length=first.count if first.complete else self.pass_length,
            batch_size=max(first.batch_sizes) if self.batched else None,
            seconds=round(self.seconds, 3),
        )

    def _read_epochs(self, data: Any) -> list[Epoch]:
        """Training never restarts endless data, so its epochs are read as one stream."""
        read = functools.partial(self.reader.read, data, batched=self.batched)
        if self.endless:
            return [read(most=self.pass_length and 2 * self.pass_length + 1024)]
        first = read(most=self.first.count if self.epochs and not self.first.complete else None)
        if not first.complete and not (self.root and self.root.length >= 0) and _has_no_length(self.inputs):
            overran = self.declared_length and first.count > 2 * self.declared_length
            self.endless = bool(overran) or _starts_over(first.whole_keys)
        if self.endless or isinstance(data, OneShotBatches):
            return [first]
        return [first, read(most=None if first.complete else first.count)]

    def _batches_scalars(self) -> bool:
        """Batches of scalars have the shapes of single vectors, but the tree tells them apart."""
        batching = self.root and tree.batching(self.root)
        return bool(batching and self.root and isinstance(batching.dataset.element_spec, tuple | dict))

    def _optional_for_infer(self) -> contextlib.AbstractContextManager[Any]:
        """Many sources are written with only train and eval in mind."""
        return contextlib.suppress(*((KeyError, ValueError, NotImplementedError) if self.mode is Mode.INFER else ()))


def _has_no_length(data: Any) -> bool:
    return not isinstance(data, list | tuple) and getattr(data, "num_batches", None) is None


def _starts_over(keys: np.ndarray) -> bool:
    """Whether a stream of examples that can be told apart has stopped bringing new ones."""
    start, half = keys[:32], len(keys) // 2
    return len(np.unique(start)) > 0.8 * len(start) and half > 0 and np.isin(keys[half:], keys[:half]).mean() > 0.99


def _defined_at(function: Any) -> Place:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) or getattr(function, "gi_code", None)
    return (code.co_filename, code.co_firstlineno) if code and library_of(code.co_filename) is None else (None, None)
