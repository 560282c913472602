"""The sample as a table of numbers with its targets, for the checks that ask what the features predict."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import Column, Epoch
from dsource.profiling.audit.labels import EXAMPLES_PER_CLASS, class_values

_SIDE, _MOST_COLUMNS = 10, 512


@dataclass(frozen=True)
class Target:
    column: Column
    values: np.ndarray  # one for each example of the sample: a class, or else a row of numbers
    is_class: bool


def targets_of(epoch: Epoch) -> list[Target]:
    """Return the labels that are classes or numbers, without those that are pictures."""
    sample, found = epoch.sample, []
    for path in sample.target_paths:
        column = epoch.columns[path]
        classes = class_values(column)
        if classes is not None and len(classes) == epoch.count:
            is_one_hot = bool(column["argmax"].size)
            if is_one_hot or len(np.unique(classes)) <= max(2, len(classes) / EXAMPLES_PER_CLASS):
                found.append(Target(column, classes[sample.positions], is_class=True))
                continue
        if path in sample.arrays and path not in sample.pictures:
            values = sample.arrays[path]
            found.append(Target(column, pixels.finite(values.reshape(len(values), -1)), is_class=False))
    return found


def feature_table(epoch: Epoch, paths: list[KeyPath]) -> np.ndarray:
    """Return a row of numbers for each example of the sample. A picture gives its coarse colours and edges."""
    parts = []
    for path in paths:
        values = pixels.finite(epoch.sample.arrays[path])
        if path in epoch.sample.pictures:
            planes = [values[..., channel] for channel in range(min(values.shape[-1], 3))]
            planes += [np.abs(np.diff(values.mean(axis=-1), axis=axis)) for axis in (1, 2)]
            values = np.stack([pixels.averaged(plane, _SIDE) for plane in planes], axis=1)
        parts.append(values.reshape(len(values), -1)[:, :_MOST_COLUMNS])
    return np.concatenate(parts, axis=1)[:, : 2 * _MOST_COLUMNS].astype(float)


class Components:
    """The main directions of a table whose columns are scaled alike."""

    def __init__(self, table: np.ndarray, most: int) -> None:
        self._mean, self._deviation = table.mean(axis=0), table.std(axis=0)
        self._deviation[self._deviation <= 1e-9 * np.abs(self._mean)] = np.inf
        scaled = (table - self._mean) / self._deviation
        size = table.shape[1]
        variances, axes = linalg.eigh(scaled.T @ scaled / len(table), subset_by_index=(max(0, size - most), size - 1))
        self._axes = axes[:, variances > 1e-6][:, ::-1]

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """Return the rows along those directions, the widest first."""
        return (table - self._mean) / self._deviation @ self._axes


def distinct_rows(epoch: Epoch) -> np.ndarray:
    """Return the rows of the sample without repeats, in which a model would find its own training examples."""
    return np.sort(np.unique(epoch.keys[epoch.sample.positions], return_index=True)[1])


def one_hot(classes: np.ndarray) -> np.ndarray:
    numbers = np.unique(classes, return_inverse=True)[1]
    return (numbers[:, None] == np.arange(numbers.max() + 1)).astype(np.float32)
