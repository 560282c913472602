"""What the sources with one file for each example share: the files' names, and their labels."""

from collections.abc import Sequence

import numpy as np

from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.folders.label_tables import Examples
from dsource.sources.indexed import IndexedSource
from dsource.sources.listing import Listing
from dsource.sources.prepare import Preparation
from dsource.spec import Spec


class FilesSource(IndexedSource):
    """Files that each hold one example's features, of the spec `features`."""

    _missing_hint = "The modes read the folders train, val and test, each with one folder per class."

    def __init__(
        self, listing: Listing, examples: Examples, features: Spec, *, one_hot: bool, shuffle: bool, seed: int | None
    ) -> None:
        self._paths = {split: [listing.path_of(file) for file in files] for split, files in examples.files.items()}
        super().__init__(
            {split: len(paths) for split, paths in self._paths.items() if paths}, shuffle=shuffle, seed=seed
        )
        self._labels, self._label_spec = examples.labels, examples.label_spec
        self._preparation = Preparation(one_hot=one_hot)
        self.example_spec = self._feature_spec = features
        if self._label_spec:
            self.example_spec = features, self._preparation.label_spec(self._label_spec)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        return list(self._paths[self._split(mode)])

    def _spec_of(self, split: str) -> Element:
        if split in self._labels:
            return self.example_spec
        return self._feature_spec

    def _with_labels(self, features: np.ndarray, split: str, rows: np.ndarray) -> Element:
        if split not in self._labels or not self._label_spec:
            return features
        return features, self._preparation.label(self._labels[split][rows], self._label_spec)
