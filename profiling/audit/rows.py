"""One layout for dense, ragged, sparse and text arrays: all values in a line, and a count for each example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsource import elements

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Rows:
    values: np.ndarray
    sizes: np.ndarray
    positions: np.ndarray | None = None  # of sparse values, within their example

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        positions = [part.positions for part in parts if part.positions is not None]
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            np.concatenate(positions) if len(positions) == len(parts) else None,
        )

    def hashes(self) -> np.ndarray:
        """Trailing zeros do not count, so that an example is recognized however far its batch is padded."""
        ends = np.cumsum(self.sizes)
        starts = ends - self.sizes
        if self.values.dtype.kind in "OSUT":
            texts = [value if isinstance(value, str | bytes) else repr(value) for value in self.values.tolist()]
            found = [hash(tuple(filter(None, texts[a:b]))) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        else:
            spans = zip(starts.tolist(), ends.tolist(), strict=True)
            found = [hash(self.values[a:b].tobytes().rstrip(b"\0")) for a, b in spans]
        own = np.array(found, np.int64)
        return own if self.positions is None else own * 31 + Rows(self.positions, self.sizes).hashes()

    def length(self) -> int:
        """The count of numbers, or of characters."""
        if self.values.dtype.kind not in "OSUT":
            return self.values.size
        return sum(len(value) for value in self.values.tolist() if isinstance(value, str | bytes))

    def numbers(self) -> np.ndarray | None:
        """The values in a type that NumPy can compare, or None for text."""
        kind = self.values.dtype.kind
        if kind == "c":
            return np.abs(self.values)
        if kind == "V" or (kind == "f" and self.values.itemsize < 4):
            return self.values.astype(np.float32) if self.values.dtype.names is None else None
        return self.values.astype(np.uint8) if kind == "b" else self.values if kind in "iuf" else None

    def reduced(self, numbers: np.ndarray, operation: np.ufunc) -> np.ndarray:
        """One number for each example. An example without values takes its neighbour's, which adds no extreme."""
        if not numbers.size:
            return np.zeros(len(self.sizes), numbers.dtype)
        starts = np.cumsum(self.sizes) - self.sizes
        filled = self.sizes > 0
        with np.errstate(all="ignore"):
            found = operation.reduceat(numbers, starts[filled])
        return found[np.maximum(np.cumsum(filled) - 1, 0)]


def as_rows(leaf: Any, *, batched: bool) -> tuple[Rows, Shape]:
    """The rows of one array, and the shape of an example."""
    shape = elements.shape_of(leaf)
    count = (shape[0] or 0) if batched else 1
    example_shape = shape[1:] if batched else shape
    if isinstance(leaf, np.ndarray):
        return Rows(leaf.ravel(), np.full(count, leaf.size // max(count, 1))), example_shape
    if elements.is_ragged(leaf):
        values = leaf.flat_values.numpy()
        bounds = np.arange(count + 1) if batched else np.array([0, shape[0]])
        for splits in leaf.nested_row_splits:
            bounds = splits.numpy()[bounds]
        return Rows(values.reshape(-1), np.diff(bounds) * int(np.prod(values.shape[1:]))), example_shape
    if elements.is_sparse(leaf):
        indices, values = leaf.indices.numpy(), leaf.values.numpy()
    else:
        entries = leaf.tocsr().tocoo()
        indices, values = np.stack([entries.row, entries.col], axis=1), entries.data
    sizes = np.bincount(indices[:, 0], minlength=count) if batched else np.array([len(values)])
    inside = indices[:, 1:] if batched else indices
    return Rows(values, sizes, (inside + 1) @ 1_000_003 ** np.arange(inside.shape[1])), example_shape
