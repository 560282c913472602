"""What the finite ready-made sources share."""

import functools
from collections.abc import Mapping, Sequence

from dsource.inputs.indexed import Indexed
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.construction import record_construction
from dsource.source import DataSource
from dsource.sources.summary import Summary


class IndexedSource(Indexed, DataSource):
    """A source whose splits (`train`, `val`, `test`) have known lengths and are read by index."""

    _prefers_dataset = True

    def __init__(self, lengths: Mapping[str, int], *, shuffle: bool, seed: int | None) -> None:
        super().__init__(lengths, shuffle=shuffle, seed=seed)
        record_construction(self)  # That is the user's only line in this source's pipeline.

    def describe(self) -> str:
        """Return what was read: the format, each split's size, the features, the label and what was left out."""
        return self._summary.text(self._lengths, self.example_spec)

    def __str__(self) -> str:
        return self.describe()

    @functools.cached_property
    def _summary(self) -> Summary:
        return Summary(type(self).__name__)

    @property
    def _reads_examples_apart(self) -> bool:
        return not any(map(self._varies_in_size, self._lengths))

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        split = self._split(mode)
        return [f"{split}[{index}]" for index in range(self._lengths[split])]

    def _spec_of(self, split: str) -> Element:
        return self.example_spec
