"""A store that `prepare` wrote, as a source."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.sources import names
from dsource.sources.indexed import IndexedSource, LazyNames
from dsource.sources.labels import Labels
from dsource.sources.layout import Label, Layout, feature_kinds
from dsource.sources.listing import Listing, existing
from dsource.sources.summary import Summary
from dsource.sources.tables.column_source import Cells, ColumnSource
from dsource.sources.tables.columns import Categories, Column, Numbers, Texts
from dsource.store.format import MappedLeaf, in_structure, name_reader, read_manifest
from dsource.store.origin import changes_since


class _Store:
    """The mapped arrays of each split, in the structure of an element."""

    def __init__(self, path: str | os.PathLike[str], *, rescale: bool, allow_stale: bool) -> None:
        self.folder = path.root if isinstance(path, Listing) else existing(path)
        self.manifest, summary = read_manifest(self.folder), Summary()
        self._check_origin(summary, allow_stale=allow_stale)
        self.arrays, self.names = {}, {}
        for name, split in self.manifest.splits.items():
            features = nest.flatten(elements.unpack(in_structure(split.structure, list(range(len(split.leaves)))))[0])
            leaves = [
                MappedLeaf(self.folder / name, leaf, split.length, rescale=rescale or place not in features)
                for place, leaf in enumerate(split.leaves)
            ]
            self.arrays[name] = in_structure(split.structure, leaves)
            if split.ids:
                self.names[name] = name_reader(self.folder / name, split.ids, split.length)
        self.specs = nest.map_structure(lambda leaf: leaf.spec, self.arrays)
        features, labels, _ = elements.unpack(next(iter(self.specs.values())))
        facts, splits = self.manifest.facts, self.manifest.splits
        summary.chosen_by_data.update(facts.chosen_by_data)
        self.layout = Layout(
            f"a store of {self.manifest.origin.target}",
            {name: split.length for name, split in splits.items()},
            facts.columns or feature_kinds(features),
            None if labels is None else Label(facts.label_origin, facts.task, labels),
            root=self.folder,
            files={name: [f"{name}/{leaf.file}" for leaf in split.leaves] for name, split in splits.items()},
            is_one_record_each=facts.is_one_record_each,
        ).completed(summary)

    def _check_origin(self, summary: Summary, *, allow_stale: bool) -> None:
        changes = changes_since(self.manifest.origin)
        if changes.is_gone:  # as when a store is copied to another machine
            summary.warn("The files that the store came from are not here, so it may be out of date.")
        elif changes.data and allow_stale:
            summary.warn(f"The store is stale: {names.listed(changes.data, 3)}.")
        elif changes.data:
            raise DsourceError(
                f"The store {self.folder} is stale: {names.listed(changes.data, 3)}. Prepare it again, or pass "
                "--set allow_stale=true to read it as it is."
            )
        if changes.code:
            summary.warn(f"The store may be stale: {names.listed(changes.code, 3)} has changed since it made the data.")


class StoredSource(IndexedSource):
    """A folder that `prepare` wrote. Examples that differ in size are padded to the largest in their batch.

    Args:
        rescale: Give pictures as they were prepared, or else as the uint8 that they are stored as.
        allow_stale: Read the store even if the files that it came from have changed.
    """

    _missing_hint = "The data had none when it was prepared."

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rescale: bool = True,
        one_hot: bool = False,
        allow_stale: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        self._store = store = _Store(path, rescale=rescale, allow_stale=allow_stale)
        features = elements.unpack(next(iter(store.specs.values())))[0]
        super().__init__(store.layout, features, one_hot=one_hot, shuffle=shuffle, seed=seed)
        self.example_spec = self._spec_of(next(iter(store.specs)))

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        split = self._split(mode)
        if split not in self._store.names:
            return super().get_example_ids(mode)
        return LazyNames(np.arange(self._lengths[split]), self._store.names[split])

    def _spec_of(self, split: str) -> Specs:
        features, labels, weights = elements.unpack(self._store.specs[split])
        return elements.pack(features, nest.map_structure(self._label_form.label_spec, labels), weights)

    def _read(self, split: str, rows: np.ndarray) -> Element:
        features, labels, weights = elements.unpack(
            nest.map_structure(lambda leaf: leaf[rows], self._store.arrays[split])
        )
        return elements.pack(features, self._prepared_labels(labels), weights)


class StoredColumns(ColumnSource):
    """The store of a table or of texts. It is held in memory and encoded as they are."""

    _missing_hint = StoredSource._missing_hint

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        encode: bool | None = None,
        one_hot: bool = False,
        allow_stale: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        store = _Store(path, rescale=True, allow_stale=allow_stale)
        lengths = store.layout.splits
        starts = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist(), strict=False))
        rows = {split: starts[split] + np.arange(lengths[split]) for split in lengths}
        parts = {split: elements.unpack(store.arrays[split]) for split in lengths}
        first_features = next(iter(parts.values()))[0]

        def joined(*leaves: MappedLeaf) -> np.ndarray:
            return np.concatenate([leaf[np.arange(n)] for leaf, n in zip(leaves, lengths.values(), strict=True)])

        def name_of(row: int) -> str:
            split = next(split for split in reversed(starts) if starts[split] <= row)
            return store.names[split](row - starts[split])

        self._values = nest.map_structure(joined, *(features for features, _, _ in parts.values()))
        specs, is_bare = nest.map_structure(lambda leaf: leaf.spec, first_features), not nest.is_nested(first_features)
        if is_bare:
            (key,) = store.manifest.facts.columns
            self._values, specs = {key: self._values}, {key: specs}
        train, labels = next(iter(rows.values())), None
        columns = [_column(key, kind, self._values, specs, train) for key, kind in store.manifest.facts.columns.items()]
        if store.layout.label:  # The split with no labels comes last, so no row's number is moved.
            values = np.concatenate([y[np.arange(lengths[split])] for split, (_, y, _) in parts.items() if y])
            labels = Labels(store.layout.label, np.ones(len(values), bool), values.__getitem__)
        options = {"one_hot": one_hot, "shuffle": shuffle, "seed": seed}
        super().__init__(store.layout, columns, rows, labels, name_of, is_bare=is_bare, encode=encode, **options)

    def cells(self, mode: Mode | str) -> Cells:
        rows = self._rows[self._split(mode)]
        arrays = {key: pa.array(values[rows].tolist()) for key, values in self._values.items()}
        texts = {key: array.cast(pa.string()) for key, array in arrays.items() if pa.types.is_binary(array.type)}
        return Cells({key: pa.chunked_array([array]) for key, array in (arrays | texts).items()})


def _column(key: str, kind: str, values: Mapping[str, np.ndarray], specs: Specs, train: np.ndarray) -> Column:
    if kind in ("text", "prose"):
        return Texts(key, pa.chunked_array([values[key]], pa.binary()), is_prose=kind == "prose")
    if kind == "category":
        known = list(specs[key].class_names[:-1])
        return Categories(key, known, np.where(values[key] < len(known), values[key], -1), train)
    return Numbers(key, np.where(values.get(f"{key} (missing)", False), np.nan, values[key]), train, kind)


def source_class(listing: Listing) -> type[IndexedSource]:
    return StoredColumns if read_manifest(listing.root).facts.columns else StoredSource
