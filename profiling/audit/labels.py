"""Labels read as classes, where they are that: integers, one-hot rows, or names."""

from dataclasses import dataclass

import numpy as np

from dsource.nest import KeyPath
from dsource.profiling.audit.epoch import Column, Epoch
from dsource.spec import Spec

EXAMPLES_PER_CLASS = 4


@dataclass(frozen=True)
class Classes:
    column: Column
    values: np.ndarray  # the class of each example
    names: tuple[str, ...] | None

    def name_of(self, value: int | str) -> str:
        if self.names and not isinstance(value, str) and 0 <= value < len(self.names):
            return f"{value} ({self.names[value]})"
        return str(value)


def classes_in(epoch: Epoch, declared: dict[KeyPath, Spec]) -> dict[KeyPath, Classes]:
    found = {}
    for column in epoch.of_role("labels"):
        names = getattr(declared.get(column.path), "class_names", None)
        values = class_values(column)
        if values is None or len(values) != epoch.count:
            continue
        # Whole numbers that seldom repeat are a quantity, such as a price.
        repeat = len(np.unique(values)) <= max(2, len(values) / EXAMPLES_PER_CLASS)
        if names or repeat or column["argmax"].size:
            found[column.path] = Classes(column, values, names)
    return found


def class_values(column: Column) -> np.ndarray | None:
    if column["text"].size:
        return column["text"].astype(str)
    shapes = {shape for shape, _ in column.forms}
    high = column["high"]
    if not high.size or column.non_finite().size:
        return None
    if shapes <= {(), (1,)}:
        if np.all(high == np.round(high)) and np.abs(high).max() < 2**62:
            return high.astype(np.int64)
        return None
    # Smoothed and mixed rows count, as long as one class leads.
    is_one_hot = len(shapes) == 1 and len(column.shape) == 1 and column["sum"].size and column["low"].min() >= 0
    if is_one_hot and np.allclose(column["sum"], 1, atol=0.02) and np.mean(high >= 0.5) > 0.9:
        return column["argmax"]
    return None
