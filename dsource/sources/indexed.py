"""What the ready-made sources share: each has a `Layout`, and reads its examples by index."""

import abc
import copy
import itertools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import numpy as np

from dsource import elements, nest, sources
from dsource.inputs.indexed import Indexed
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.pipeline.construction import record_construction
from dsource.source import DataSource
from dsource.sources.encoding import Recorded
from dsource.sources.labels import Labels, options_for_recorded
from dsource.sources.layout import Layout
from dsource.sources.preparation import Preparation

if TYPE_CHECKING:
    from dsource.store.readings import Provenance

_LABEL_OPTIONS = ("class_names", "task")
_AnySource = TypeVar("_AnySource")


class IndexedSource(Indexed, DataSource):
    """A source that reads what its `layout` says. `features` are the specs of one example's features."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        source = super().__new__(cls)
        source._arguments = args, options
        return source

    def __init__(self, layout: Layout, features: Element, *, one_hot: bool, shuffle: bool, seed: int | None) -> None:
        super().__init__(layout.splits, shuffle=shuffle, seed=seed)
        self.layout = layout
        self._label_form = Preparation(one_hot=one_hot)
        self._stored_label: Element = layout.label.spec if layout.label else None
        self.example_spec = elements.pack(features, nest.map_structure(self._label_form.label_spec, self._stored_label))
        record_construction(self)  # That is the user's only line in this source's pipeline.

    @property
    def _called(self) -> str:
        is_only_for_from_path = is_ready_made(self) and type(self).__name__ not in sources.__all__
        return "from_path" if is_only_for_from_path else type(self).__name__

    def describe(self) -> str:
        """Return what was read: the format, each split's size, the features, the label and what was left out."""
        return str(self.layout)

    def __str__(self) -> str:
        return self.describe()

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        split = self._split(mode)
        return [f"{split}[{index}]" for index in range(self._lengths[split])]

    def reopened(self, **options: Any) -> Self:
        """Return the same files, opened with some options changed."""
        args, given = self._arguments
        return type(self)(*args, **given | options)

    def as_recorded(self, recorded: Recorded) -> Self:
        """Return the source as it was when a run was trained on it, where the defaults have changed since."""
        options = self._options_for(recorded) if is_ready_made(self) else {}
        return self.reopened(**options) if options else self

    def _options_for(self, recorded: Recorded) -> dict[str, object]:
        return options_for_recorded(self.layout.label, recorded)

    def _provenance(self) -> "Provenance":
        """Return what a store of this source keeps beside the examples."""
        from dsource.store.format import Facts
        from dsource.store.readings import Provenance

        layout, (args, options) = self.layout, self._arguments
        about_labels = tuple(option for option in layout.chosen_by_data if option in _LABEL_OPTIONS)
        facts = Facts(
            is_one_record_each=layout.is_one_record_each and about_labels == layout.chosen_by_data,
            label_origin=layout.label.origin if layout.label else "",
            task=layout.task,
            chosen_by_data=about_labels,
        )
        if layout.root is None:
            return Provenance(facts, layout.format)
        files = [f"{layout.root}{os.sep}{file}" for file in itertools.chain(*layout.files.values(), layout.other_files)]
        given = args[0] if args else options.get("path", options.get("name"))
        is_folder = isinstance(given, str | os.PathLike) and Path(given).expanduser().is_dir()
        shown = {key: repr(value) for key, value in options.items() if key not in ("shuffle", "seed")}
        return Provenance(facts, str(given), shown, files, layout.root if is_folder else None)

    def _own_size(self) -> tuple[int, int] | None:
        """Return the height and width of the largest picture, if all are smaller than a default that they get."""
        return None

    @property
    def _reads_examples_apart(self) -> bool:
        """Whether an example is the same in any batch."""
        return not any(map(self._varies_in_size, self._lengths))

    def _spec_of(self, split: str) -> Specs:
        if split == "unlabeled":
            return elements.pack(elements.unpack(self.example_spec)[0])
        return self.example_spec

    def _prepared_labels(self, labels: Element) -> Element:
        return nest.map_structure(self._label_form.label, labels, self._stored_label)


class RowSource(IndexedSource):
    """Examples that are numbered across all splits, as the rows of a table or the files of a folder are.

    Args:
        rows: The numbers of each split's examples.
        name_of: Gives the name of the example with a number.
    """

    def __init__(
        self,
        layout: Layout,
        features: Element,
        rows: Mapping[str, np.ndarray],
        labels: Labels | None,
        name_of: Callable[[int], str],
        **options: Any,
    ) -> None:
        super().__init__(layout, features, **options)
        self._rows, self._labels, self._name_of = rows, labels, name_of

    @abc.abstractmethod
    def _read_features(self, rows: np.ndarray) -> Element: ...

    def _read_labels(self, rows: np.ndarray) -> Element:
        assert self._labels is not None
        return nest.map_structure(_as_declared, self._prepared_labels(self._labels.read(rows)), self.example_spec[1])

    def _read(self, split: str, rows: np.ndarray) -> Element:
        rows = self._rows[split][rows].astype(np.intp)
        if self._labels is None or split == "unlabeled":
            return self._read_features(rows)
        return self._read_features(rows), self._read_labels(rows)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return LazyNames(self._rows[self._split(mode)], self._name_of)


class LazyNames(Sequence[str]):
    """The names of some rows, each made when it is asked for."""

    def __init__(self, rows: np.ndarray, name_of: Callable[[int], str]) -> None:
        self._rows, self._name_of = rows, name_of

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self._name_of, self._rows[index]))
        return self._name_of(self._rows[index])


def is_ready_made(source: object) -> bool:
    """Return whether a source is one of dsource's own. A user's subclass may have changed how it opens and reads."""
    return isinstance(source, IndexedSource) and type(source).__module__.startswith("dsource.")


def for_inspection(source: _AnySource, *, at_own_size: bool = True) -> _AnySource:
    """Return a source for a command that only looks at examples. A ready-made one then imports no TensorFlow.

    `at_own_size` spares small pictures the stretching to a default size, where there is no model that they must fit.
    """
    if not isinstance(source, IndexedSource) or not is_ready_made(source):
        return source
    size = source._own_size() if at_own_size else None
    with warnings.catch_warnings(action="ignore"):  # They were raised the first time.
        inspected = source.reopened(image_size=size) if size else copy.copy(source)
    inspected._avoids_tensorflow = True
    return inspected


def note_on_stretching(source: object) -> str | None:
    """Return how to spare the work, if a source stretches small pictures to a size that nobody asked for."""
    size = source._own_size() if isinstance(source, IndexedSource) and is_ready_made(source) else None
    if size is None:
        return None
    height, width = size
    return (
        f"Note: pictures of up to {height}×{width} are stretched to the default size. "
        f"--set image_size={height},{width} keeps them as they are, which is quicker."
    )


def _as_declared(values: np.ndarray, spec: Specs) -> np.ndarray:
    return values.astype(spec.dtype, copy=False)
