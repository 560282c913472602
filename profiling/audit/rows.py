"""One layout for dense, ragged, sparse and text arrays: all values in a line, and a count for each example."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dsource import elements
from dsource.nest import Element

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Rows:
    values: np.ndarray
    sizes: np.ndarray
    positions: np.ndarray | None = None  # of sparse values, within their example
    shape: Shape | None = None  # of an example, if the array is dense

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        sizes = np.concatenate([part.sizes for part in parts])
        positions = [part.positions for part in parts if part.positions is not None]
        if len({part.shape for part in parts}) == 1 and not positions:
            return cls(values, sizes, shape=parts[0].shape)
        if len(positions) < len(parts):
            return cls(values, sizes)
        return cls(values, sizes, np.concatenate(positions))

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "OSUT"

    def padded(self, count: int, width: int, filler: float) -> np.ndarray:
        """Return the first `count` examples as flat rows, cut or filled to at most `width` values."""
        sizes = self.sizes[:count]
        places = np.arange(max(1, min(width, sizes.max())))
        is_filled = places < sizes[:, None]
        table = np.full(is_filled.shape, filler, float)
        table[is_filled] = self.values[((np.cumsum(sizes) - sizes)[:, None] + places)[is_filled]]
        return table

    def hashes(self) -> np.ndarray:
        """Return a hash of each example. Trailing zeros do not count, since each batch is padded to its own length."""
        ends = np.cumsum(self.sizes)
        spans = zip((ends - self.sizes).tolist(), ends.tolist(), strict=True)
        if self.is_text:
            texts = [value if isinstance(value, str | bytes) else repr(value) for value in self.values.tolist()]
            found = [hash(tuple(filter(None, texts[start:end]))) for start, end in spans]
        else:
            found = [hash(self.values[start:end].tobytes().rstrip(b"\0")) for start, end in spans]
        hashes = np.array(found, np.int64)
        if self.positions is None:
            return hashes
        return hashes * 31 + Rows(self.positions, self.sizes).hashes()

    def length(self) -> int:
        """Return the count of numbers, or of characters."""
        if not self.is_text:
            return self.values.size
        return sum(len(value) for value in self.values.tolist() if isinstance(value, str | bytes))

    def numbers(self) -> np.ndarray | None:
        """Return the values in a type that NumPy can compare, or None for text."""
        kind = self.values.dtype.kind
        if kind == "c":
            return np.abs(self.values)
        if kind == "b":
            return self.values.astype(np.uint8)
        if (kind == "V" and self.values.dtype.names is None) or (kind == "f" and self.values.itemsize < 4):
            return self.values.astype(np.float32)
        if kind in "iuf":
            return self.values
        return None

    def dense(self) -> np.ndarray | None:
        """Return the numbers as (count, *shape), if they have one shape."""
        if self.shape is None:
            return None
        numbers = self.numbers()
        if numbers is None:
            return None
        return numbers.reshape(len(self.sizes), *(size or 0 for size in self.shape))

    def reduced(self, numbers: np.ndarray, operation: np.ufunc) -> np.ndarray:
        """Return one number for each example. One without values takes its neighbour's, which adds no extreme."""
        if not numbers.size:
            return np.zeros(len(self.sizes), numbers.dtype)
        starts = np.cumsum(self.sizes) - self.sizes
        filled = self.sizes > 0
        with np.errstate(all="ignore"):
            found = operation.reduceat(numbers, starts[filled])
        return found[np.maximum(np.cumsum(filled) - 1, 0)]


def as_rows(leaf: Element, *, batched: bool) -> tuple[Rows, Shape]:
    """Return the rows of one array, and the shape of an example."""
    shape = elements.shape_of(leaf)
    count, example_shape = 1, shape
    if batched:
        count, example_shape = shape[0] or 0, shape[1:]
    if isinstance(leaf, np.ndarray):
        return Rows(leaf.ravel(), np.full(count, leaf.size // max(count, 1)), shape=example_shape), example_shape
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
    sizes = np.array([len(values)])
    if batched:
        sizes, indices = np.bincount(indices[:, 0], minlength=count), indices[:, 1:]
    return Rows(values, sizes, (indices + 1) @ 1_000_003 ** np.arange(indices.shape[1])), example_shape
