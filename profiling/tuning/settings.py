"""What the user allows the search."""

import numbers
from dataclasses import dataclass

import psutil

from dsource.errors import DsourceError
from dsource.machine import memory_limit
from dsource.units import to_bytes


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = 1
    steps_per_epoch: int | None = None  # if `fit` is given that
    memory_budget: float  # bytes, for what the rewrites add
    parallel_python: bool = True
    reorder: bool = False
    cache_python: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.epochs, numbers.Integral) or self.epochs < 1:
            raise DsourceError(f"epochs must be a whole number of at least 1, not {self.epochs!r}.")


def budget_in_bytes(size: float | str | None) -> float:
    """Return bytes, for a number or text such as `500MB`. None is a quarter of the free memory."""
    if size is None:
        return min(psutil.virtual_memory().available, memory_limit()[0]) / 4
    return to_bytes(size)
