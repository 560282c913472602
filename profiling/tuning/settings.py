"""What the user allows the search."""

import numbers
import re
from dataclasses import dataclass

import psutil

from dsource.errors import DsourceError
from dsource.profiling.audit.machine import memory_limit

DEFAULT_DURATION = 60.0
DEFAULT_TIMEOUT = 30.0
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4, "": 0}


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = 1
    memory_budget: float  # bytes, for what the rewrites add
    parallel_python: bool = True
    reorder: bool = False
    cache_python: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.epochs, numbers.Integral) or self.epochs < 1:
            raise DsourceError(f"epochs must be a whole number of at least 1, not {self.epochs!r}.")


def to_bytes(size: float | str | None) -> float:
    """Bytes, from a number or text such as `500MB` or `4GiB`. None is a quarter of the free memory."""
    if size is None:
        return min(psutil.virtual_memory().available, memory_limit()[0]) / 4
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if not match:
        raise DsourceError(f"{size!r} is not an amount of memory. Write it like 500MB or 4GiB.")
    return float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""]
