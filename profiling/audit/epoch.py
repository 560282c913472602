"""What is kept of an epoch: a hash and a few numbers for each example, never the examples themselves."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from dsource import elements, nest
from dsource.profiling.audit.rows import Rows, Shape, as_rows

Limit = Literal["examples", "time", "memory", "endless"]
Path = tuple[Any, ...]
_ROLES = ("features", "labels", "weights")
_CHUNK_EXAMPLES, _CHUNK_VALUES = 1024, 4_000_000
_SAMPLED_PER_EXAMPLE = 16


@dataclass
class Column:
    """One array of the elements. Its path starts with `features`, `labels` or `weights`."""

    path: Path
    forms: dict[tuple[Shape, np.dtype], int] = field(default_factory=dict)  # each with its first example
    parts: dict[str, list[np.ndarray]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.forms))[1]

    @property
    def shape(self) -> Shape:
        return next(iter(self.forms))[0]

    def __getitem__(self, measure: str) -> np.ndarray:
        """By example: `low`, `high`, and for labels `sum`, `argmax` and `text`. `sample` is drawn from all values."""
        parts = self.parts.get(measure, [])
        parts[:] = [np.concatenate(parts)] if len(parts) > 1 else parts
        return parts[0] if parts else np.empty(0)

    def non_finite(self) -> np.ndarray:
        """The examples that hold a NaN or an infinity."""
        return np.flatnonzero(~(np.isfinite(self["low"]) & np.isfinite(self["high"])))

    def add(self, rows: Rows, rng: np.random.Generator) -> None:
        numbers, count = rows.numbers(), len(rows.sizes)
        width = int(rows.sizes[0]) if np.all(rows.sizes == rows.sizes[0]) else 0
        found = {}
        if numbers is not None:
            found["low"] = rows.reduced(numbers, np.minimum)
            found["high"] = found["low"] if width == 1 else rows.reduced(numbers, np.maximum)
            if self.path[0] == "features":
                most = count * _SAMPLED_PER_EXAMPLE
                chosen = slice(None) if numbers.size <= most else rng.integers(numbers.size, size=most)
                found["sample"] = numbers[chosen].copy()
            elif width > 1 and rows.positions is None:
                found["sum"] = rows.reduced(numbers, np.add)
                found["argmax"] = numbers.reshape(count, width).argmax(axis=1)
        elif self.path[0] == "labels" and width == 1:
            found["text"] = np.array([_short_text(value) for value in rows.values.tolist()], object)
        for measure, values in found.items():
            self.parts.setdefault(measure, []).append(values)


class Epoch:
    """Elements go in by `add`. They are summarized in chunks, as NumPy is slow on one small batch at a time."""

    def __init__(self, *, batched: bool) -> None:
        self.batched = batched
        self.count = 0
        self.limit: Limit | None = None  # what stopped the reading before the end
        self.feature_values = 0  # numbers, or characters of text
        self.batch_sizes: list[int] = []
        self.columns: dict[Path, Column] = {}
        self._pending: dict[Path, list[Rows]] = {}
        self._pending_examples = self._pending_values = 0
        self._hashes: list[np.ndarray] = []
        self._rng = np.random.default_rng(0)

    @property
    def complete(self) -> bool:
        return self.limit is None

    @property
    def keys(self) -> np.ndarray:
        """A hash of each example's features."""
        return self._all_hashes[0]

    @property
    def whole_keys(self) -> np.ndarray:
        """A hash of each example with its labels and weights."""
        return self._all_hashes[1]

    @property
    def batch_numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.batch_sizes)), self.batch_sizes)

    def of_role(self, role: str) -> list[Column]:
        return [column for path, column in self.columns.items() if path[0] == role]

    def add(self, element: Any) -> None:
        leaves = by_path(elements.to_numpy(element))
        length = elements.batch_length(list(leaves.values())) if self.batched else None
        if length == 0:
            return
        if leaves.keys() != self._pending.keys():
            self.flush()
        for path, leaf in leaves.items():
            rows, shape = as_rows(leaf, batched=length is not None)
            column = self.columns.get(path) or self.columns.setdefault(path, Column(path))
            column.forms.setdefault((shape, rows.values.dtype), self.count)
            size = rows.length()
            if size < _CHUNK_VALUES:
                # It may wait for the next batch, for which a generator may fill the same array again.
                rows = replace(rows, values=rows.values.copy())
            self._pending.setdefault(path, []).append(rows)
            self._pending_values += size
        self.batch_sizes.append(length or 1)
        self.count += length or 1
        self._pending_examples += length or 1
        if self._pending_examples >= _CHUNK_EXAMPLES or self._pending_values >= _CHUNK_VALUES:
            self.flush()

    def flush(self) -> None:
        hashes = np.zeros((2, self._pending_examples), np.int64)
        for path, parts in self._pending.items():
            rows = Rows.joined(parts)
            self.columns[path].add(rows, self._rng)
            self.feature_values += rows.length() if path[0] == "features" else 0
            affected = slice(0 if path[0] == "features" else 1, None)
            hashes[affected] = hashes[affected] * 1_000_003 + rows.hashes()
        self._hashes.append(hashes)
        self._pending, self._pending_examples, self._pending_values = {}, 0, 0

    @functools.cached_property
    def _all_hashes(self) -> np.ndarray:
        self.flush()
        self._hashes = [np.concatenate(self._hashes, axis=1)]
        return self._hashes[0]


def by_path(element: Any) -> dict[Path, Any]:
    """The leaves of an element, or of its specs."""
    parts = zip(_ROLES, elements.unpack(element), strict=True)
    return dict(pair for role, part in parts for pair in nest.flatten_with_paths(part, (role,)))


def path_name(path: Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def _short_text(value: object) -> str:
    return (value[:100].decode(errors="replace") if isinstance(value, bytes) else str(value))[:100]
