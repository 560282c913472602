"""Reading an epoch, and keeping a hash and a few numbers for each example, and a bounded sample of their values."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from dsource import elements, nest
from dsource.machine import memory_in_use
from dsource.nest import Batch, Element, KeyPath
from dsource.profiling.audit.rows import Rows, Shape, as_rows
from dsource.profiling.audit.sample import MOST_EXAMPLES, OPENING, Blocks, Originals, Sample, Sketches
from dsource.reading import LimitedPass

Measure = Literal["low", "high", "sum", "argmax", "text", "sample"]
Keeping = Literal["nothing", "opening", "sample"]
_ROLES = ("features", "labels", "weights")
_CHUNK_EXAMPLES, _CHUNK_VALUES = 1024, 4_000_000
_SAMPLED_PER_EXAMPLE = 16


@dataclass
class Column:
    """One array of the elements. Its path starts with `features`, `labels` or `weights`."""

    path: KeyPath
    forms: dict[tuple[Shape, np.dtype], int] = field(default_factory=dict)  # each with its first example
    parts: dict[Measure, list[np.ndarray]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.forms))[1]

    @property
    def shape(self) -> Shape:
        return next(iter(self.forms))[0]

    def __getitem__(self, measure: Measure) -> np.ndarray:
        """Return a value for each example, or a `sample` of all. Only labels have `sum`, `argmax` and `text`."""
        parts = self.parts.get(measure, [])
        if not parts:
            return np.empty(0)
        if len(parts) > 1:
            parts[:] = [np.concatenate(parts)]
        return parts[0]

    def non_finite(self) -> np.ndarray:
        """Return the examples that hold a NaN or an infinity."""
        return np.flatnonzero(~(np.isfinite(self["low"]) & np.isfinite(self["high"])))

    def add(self, rows: Rows, rng: np.random.Generator) -> None:
        numbers, count = rows.numbers(), len(rows.sizes)
        width = 0
        if np.all(rows.sizes == rows.sizes[0]):
            width = int(rows.sizes[0])
        found: dict[Measure, np.ndarray] = {}
        if numbers is not None:
            found["low"] = rows.reduced(numbers, np.minimum)
            found["high"] = rows.reduced(numbers, np.maximum)
            if self.path[0] == "features":
                found["sample"] = _sample(numbers, count * _SAMPLED_PER_EXAMPLE, rng)
            elif width > 1 and rows.positions is None:
                found["sum"] = rows.reduced(numbers, np.add)
                found["argmax"] = numbers.reshape(count, width).argmax(axis=1)
        elif self.path[0] == "labels" and width == 1:
            found["text"] = np.array([_short_text(value) for value in rows.values.tolist()], object)
        for measure, values in found.items():
            self.parts.setdefault(measure, []).append(values)


class Epoch:
    """Elements go in by `add`. They are summarized in chunks, as NumPy is slow on one small batch at a time."""

    def __init__(self, *, batched: bool, keeping: Keeping = "nothing") -> None:
        self.batched, self._keeping = batched, keeping
        self.sample = Sample(MOST_EXAMPLES if keeping == "sample" else OPENING)
        self.sketches, self.originals = Sketches(), Originals()
        self._lists_examples = False
        self.count = 0
        self.limit: Literal["examples", "time", "memory"] | None = None  # what stopped the reading before the end
        self.feature_values = 0  # numbers, or characters of text
        self.batch_sizes: list[int] = []
        self.columns: dict[KeyPath, Column] = {}
        self._pending: dict[KeyPath, list[Rows]] = {}
        self._pending_examples = self._pending_values = 0
        self._hashes: list[np.ndarray] = []
        self._rng = np.random.default_rng(0)

    @property
    def count_to_match(self) -> int | None:
        """Where to stop a pass that is to be compared with this one."""
        if self.complete:
            return None
        return self.count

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

    def count_absent_from(self, other: "Epoch", *, whole: bool = False) -> int:
        """Return how many of the examples did not come in `other`: by their features, or `whole` with their labels."""
        if whole:
            return int(np.sum(~np.isin(self.whole_keys, other.whole_keys)))
        return int(np.sum(~np.isin(self.keys, other.keys)))

    def of_role(self, role: str) -> list[Column]:
        return [column for path, column in self.columns.items() if path[0] == role]

    def add(self, element: Element) -> None:
        element = elements.to_numpy(element)
        leaves, length = by_path(element), None
        if self.batched:
            length = elements.batch_length(list(leaves.values()))
        examples = []
        labels = elements.unpack(element)[1]
        has_records = isinstance(labels, tuple | list) and all(isinstance(part, Mapping) for part in labels)
        if self.batched and (length is None or has_records or self._lists_examples):
            examples = _listed_examples(element)
        if examples:
            self._lists_examples = True
            for example in examples:
                self._add_leaves(by_path(example), None)
            self.batch_sizes.append(len(examples))
        elif length != 0:
            self._add_leaves(leaves, length)
            self.batch_sizes.append(length or 1)

    def _add_leaves(self, leaves: dict[KeyPath, Element], length: int | None) -> None:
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
        self.count += length or 1
        self._pending_examples += length or 1
        if self._pending_examples >= _CHUNK_EXAMPLES or self._pending_values >= _CHUNK_VALUES:
            self.flush()

    def flush(self) -> None:
        hashes = np.zeros((2, self._pending_examples), np.int64)
        blocks: Blocks = {}
        for path, parts in self._pending.items():
            rows = Rows.joined(parts)
            if self._keeping != "nothing":
                blocks[path] = _dense_blocks([rows]) or _dense_blocks(parts)
            self.columns[path].add(rows, self._rng)
            affected = hashes[1:]
            if path[0] == "features":
                affected = hashes
                self.feature_values += rows.length()
            affected[:] = affected * 1_000_003 + rows.hashes()
        if blocks:
            self._keep(blocks)
        self._hashes.append(hashes)
        self._pending, self._pending_examples, self._pending_values = {}, 0, 0

    def _keep(self, blocks: Blocks) -> None:
        self.sample.add(blocks, self._pending_examples)
        if self._keeping == "sample":
            self.sketches.add(blocks)
            self.originals.add(self._pending, self._pending_examples)
        elif self.count >= OPENING:
            self._keeping = "nothing"

    @functools.cached_property
    def _all_hashes(self) -> np.ndarray:
        self.flush()
        self._hashes = [np.concatenate(self._hashes, axis=1)]
        return self._hashes[0]


@dataclass(frozen=True)
class EpochReader:
    """Reads epochs within limits on examples, time and memory."""

    max_examples: int
    duration: float
    allowance: int
    on_examples: Callable[[int], object] = int
    memory_at_start: int = field(default_factory=memory_in_use)

    def read(
        self, data: Iterable[Element], *, batched: bool, most: int | None = None, keeping: Keeping = "nothing"
    ) -> Epoch:
        epoch = Epoch(batched=batched, keeping=keeping)
        most = min(most or self.max_examples, self.max_examples)
        one_pass = LimitedPass(data, seconds=self.duration, memory=self._most_memory)
        for element in one_pass:
            if epoch.count >= most:
                epoch.limit = "examples"
                break
            before = epoch.count
            epoch.add(element)
            self.on_examples(epoch.count - before)
        if one_pass.limit in ("time", "memory"):
            epoch.limit = one_pass.limit
        epoch.flush()
        return epoch

    def _most_memory(self, in_use: int) -> float:
        """The limit is for what could not be forecast, such as a generator's cache. Every pass gets a little room."""
        return max(self.memory_at_start + 1.25 * self.allowance, in_use + self.allowance / 8)


def by_path(element: Element) -> dict[KeyPath, Element]:
    """Return the leaves of an element, or of its specs."""
    leaves: dict[KeyPath, Element] = {}
    for role, part in zip(_ROLES, elements.unpack(element), strict=True):
        leaves.update(nest.flatten_with_paths(part, (role,)))
    return leaves


def _listed_examples(batch: Batch) -> list[Element]:
    """Return the examples of a batch that lists them instead of stacking them, as those for detection do."""
    if isinstance(batch, tuple) and batch and all(isinstance(part, Mapping) for part in batch):
        return list(batch) if all(part.keys() == batch[0].keys() for part in batch) else []
    features, labels, _ = elements.unpack(batch)
    has_items = isinstance(features, tuple | list) or (isinstance(features, np.ndarray) and features.ndim > 1)
    if has_items and isinstance(labels, tuple | list) and len(features) == len(labels):
        return list(zip(features, labels, strict=True))
    return []


def path_name(path: KeyPath) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _dense_blocks(parts: list[Rows]) -> list[np.ndarray]:
    """Return the examples of each part, or nothing if any part has none that are dense numbers."""
    blocks = []
    for part in parts:
        block = part.dense()
        if block is None:
            return []
        blocks.append(block)
    return blocks


def _sample(numbers: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    if numbers.size <= most:
        return numbers.copy()
    return numbers[rng.integers(numbers.size, size=most)]


def _short_text(value: object) -> str:
    if isinstance(value, bytes):
        return value[:100].decode(errors="replace")
    return str(value)[:100]
