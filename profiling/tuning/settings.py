"""What the user allows the search."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from dsource.errors import DsourceError
from dsource.machine import memory_limit
from dsource.pipeline.construction import Caller
from dsource.units import to_bytes
from dsource.usercode import Line


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = 1
    steps_per_epoch: int | None = None  # if `fit` is given that
    epochs_line: Line | None = None  # of the script's own loop over them, inside which it is suspended
    memory_budget: float  # bytes, for what the rewrites add
    parallel_python: bool = True
    reorder: bool = False
    cache_python: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.epochs, numbers.Integral) or self.epochs < 1:
            raise DsourceError(f"epochs must be a whole number of at least 1, not {self.epochs!r}.")

    def runs_each_epoch(self, callers: Iterable[Caller]) -> bool:
        """Return whether one of these calls is inside the script's loop over its epochs."""
        if self.epochs_line is None:
            return False
        for caller in callers:
            code = caller.frame.f_code
            holds_loop = self.epochs_line in (Line(code.co_filename, number or 0) for *_, number in code.co_lines())
            if holds_loop and caller.line > self.epochs_line.number:
                return True
        return False


def budget_in_bytes(size: float | str | None) -> float:
    """Return bytes, for a number or text such as `500MB`. None is a quarter of the free memory."""
    if size is None:
        return min(psutil.virtual_memory().available, memory_limit()[0]) / 4
    return to_bytes(size)
