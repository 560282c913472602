"""What training and scoring ask of a source whose examples no network can read as they are."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from dsource.source import DataSource

# For each column of numbers, the means and the standard deviations of its values in the training split.
Scales: TypeAlias = dict[str, tuple[tuple[float, ...], tuple[float, ...]]]
# The key of a label that is a quantity. No column has an empty name.
LABEL_SCALE = ""


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What a run stored about its data. `columns` has the categories of each, or None for one of another kind."""

    columns: Mapping[str, Sequence[str] | None]
    scales: Scales
    label_shape: tuple[int | None, ...] | None
    class_names: Sequence[str] | None


class EncodableSource(DataSource):
    """A source of columns or texts, which can also give each example as one row of floats.

    Attributes:
        wants_encoding: False if the user's own model is to get the columns as they are.
    """

    wants_encoding = True

    @property
    @abc.abstractmethod
    def scales(self) -> Scales:
        """The statistics by which numbers are standardized."""

    @abc.abstractmethod
    def encoded(self, scales: Scales | None = None) -> DataSource:
        """Return the same examples in the same order, each as one row of floats that depends on no other row."""
