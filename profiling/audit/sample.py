"""What is kept of an epoch's values, in bounded memory: a sample, the first examples whole, and a sketch of each."""

import functools
import math

import numpy as np

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.rows import Rows, Shape

# The first examples are all kept, so that the same places of two epochs, or of two batches, can be compared.
OPENING = 512
MOST_EXAMPLES = 4096
_SAMPLE_BYTES, _SKETCH_BYTES, _ORIGINAL_BYTES = 64 * 2**20, 160 * 2**20, 64 * 2**20
_LONGEST_ROW = 32_768
_MOST_SIDE, _MOST_VALUES = 64, 4096
_LEAST_STEPS, _MOST_STEPS = 8, 512
_TARGET_NAMES = {"label", "labels", "target", "targets", "class", "y"}

Blocks = dict[KeyPath, list[np.ndarray]]  # consecutive examples of each column; empty for text, ragged or sparse ones


class Sample:
    """The opening of an epoch, and a random choice from the rest. Large pictures keep only some of their pixels.

    Attributes:
        left_out: The columns that are not numbers of one shape, or are too large.
        shapes: The shape of each column's first example, as it came.
    """

    def __init__(self, most: int) -> None:
        self.left_out: set[KeyPath] = set()
        self.shapes: dict[KeyPath, tuple[int, ...]] = {}
        self._parts: Blocks = {}
        self._picture_paths: set[KeyPath] = set()
        self._most, self._seen = most, 0
        self._positions = np.empty(0, int)
        self._draws = np.empty(0)  # the examples with the lowest are kept
        self._highest_draw = 1.0
        self._rng = np.random.default_rng(0)

    @property
    def arrays(self) -> dict[KeyPath, np.ndarray]:
        """The examples of each numeric column, with pictures as (count, height, width, channels)."""
        self._thin()
        return {path: parts[0] for path, parts in self._parts.items()}

    @property
    def positions(self) -> np.ndarray:
        """The place of each example in the epoch."""
        self._thin()
        return self._positions

    def add(self, blocks: Blocks, count: int) -> None:
        positions = self._seen + np.arange(count)
        draws = self._rng.random(count)
        draws[positions < OPENING] = positions[positions < OPENING] - OPENING
        if self._seen:  # Such a column is not in every element.
            self.left_out |= blocks.keys() ^ self._parts.keys()
        self._seen += count
        wanted = draws < self._highest_draw
        for path in blocks:
            examples = self._conformed(path, blocks[path], wanted)
            if examples is None:
                self.left_out.add(path)
            else:
                self._parts.setdefault(path, []).append(examples)
        self._parts = {path: parts for path, parts in self._parts.items() if path not in self.left_out}
        self._draws = np.concatenate([self._draws, draws[wanted]])
        self._positions = np.concatenate([self._positions, positions[wanted]])
        example_bytes = sum(parts[0][0].nbytes for parts in self._parts.values())
        self._most = min(self._most, max(1, _SAMPLE_BYTES // max(example_bytes, 1)))
        if len(self._draws) > 1.5 * self._most:  # Not each time, since it copies the whole sample.
            self._thin()

    def _thin(self) -> None:
        """Join the parts, and keep only as many examples as there is room for."""
        if len(self._draws) <= self._most and all(len(parts) == 1 for parts in self._parts.values()):
            return
        kept = np.sort(np.argsort(self._draws)[: self._most])
        self._draws, self._positions = self._draws[kept], self._positions[kept]
        self._parts = {path: [np.concatenate(parts)[kept]] for path, parts in self._parts.items()}
        if len(kept) == self._most:
            self._highest_draw = self._draws.max()

    def _conformed(self, path: KeyPath, blocks: list[np.ndarray], wanted: np.ndarray) -> np.ndarray | None:
        """Return the wanted examples in the shape of those kept so far, or None if the column cannot be kept."""
        if path in self.left_out or not blocks:
            return None
        self.shapes.setdefault(path, blocks[0].shape[1:])
        shape = None
        if path in self._parts:
            shape = self._parts[path][0].shape[1:]
        parts, start = [], 0
        for block in blocks:
            pictures = pixels.as_pictures(block)
            examples = block
            if pictures is not None:
                self._picture_paths.add(path)
                step = math.ceil(max(pictures.shape[1:3]) / _MOST_SIDE)
                if block.ndim < 4 and block[0].size <= _MOST_VALUES:  # It may yet prove to be no picture.
                    step = 1
                size = shape or [math.ceil(side / step) for side in pictures.shape[1:3]]
                if len(size) < 2:
                    return None
                examples = pixels.picked(pictures, size[0], size[1])
            elif not 0 < block[0].size <= _MOST_VALUES:
                return None
            shape = shape or examples.shape[1:]
            if examples.shape[1:] != shape:
                return None
            parts.append(examples[wanted[start : start + len(block)]])
            start += len(block)
        return np.concatenate(parts)

    @functools.cached_property
    def pictures(self) -> dict[KeyPath, np.ndarray]:
        """The columns that are pictures, whether features or labels."""
        found = {}
        for path, array in self.arrays.items():
            if path in self._picture_paths and array.ndim == 4 and pixels.is_smooth(array):
                found[path] = array
        return found

    @property
    def target_paths(self) -> list[KeyPath]:
        """The labels. In an element that is one dict, those are the entries with a name such as `label`."""
        paths = [*self.arrays, *self.left_out]
        labels = [path for path in paths if path[0] == "labels"]
        return labels or [path for path in paths if str(path[-1]).lower() in _TARGET_NAMES]

    @property
    def inputs(self) -> dict[KeyPath, np.ndarray]:
        """The features, without the targets."""
        targets = self.target_paths
        return {path: array for path, array in self.arrays.items() if path[0] == "features" and path not in targets}

    @property
    def input_pictures(self) -> dict[KeyPath, np.ndarray]:
        return {path: array for path, array in self.inputs.items() if path in self.pictures}

    def as_they_came(self, path: KeyPath) -> np.ndarray:
        """Return a column in its own shape, if it was only laid out as a picture and lost nothing."""
        array, shape = self.arrays[path], self.shapes[path]
        if len(shape) < 3 and array[0].size == math.prod(shape):
            return array.reshape(-1, *shape)
        return array


class Originals:
    """The first examples of the small columns, exactly as they came, whether their shapes vary or not."""

    def __init__(self) -> None:
        self.count = 0
        self._parts: dict[KeyPath, list[Rows]] = {}
        self._shapes: dict[KeyPath, list[Shape | None]] = {}
        self._bytes = 0

    def add(self, batches: dict[KeyPath, list[Rows]], count: int) -> None:
        if self._bytes > _ORIGINAL_BYTES:
            return
        for path, parts in batches.items():
            for rows in parts:
                if self.count < OPENING:
                    self._shapes.setdefault(path, []).extend([rows.shape] * len(rows.sizes))
                most = _LONGEST_ROW if len(rows.shape or ()) < 2 else _MOST_VALUES
                if rows.values.dtype.kind in "biuf" and rows.positions is None and rows.sizes.max() <= most:
                    self._parts.setdefault(path, []).append(rows)
                    self._bytes += rows.values.nbytes
        self.count += count

    @functools.cached_property
    def paths(self) -> list[KeyPath]:
        """The columns that were kept for every one of `count` examples. Ask only once the epoch is read."""
        return [path for path, parts in self._parts.items() if sum(len(rows.sizes) for rows in parts) == self.count]

    def rows(self, path: KeyPath) -> Rows:
        parts = self._parts[path]
        parts[:] = [Rows.joined(parts)]
        return parts[0]

    def dense(self, path: KeyPath) -> np.ndarray | None:
        """Return (count, *shape), or None if the column was not kept or has several shapes."""
        return self.rows(path).dense() if path in self.paths else None

    def shapes(self, path: KeyPath) -> list[Shape | None]:
        """Return the shape of each example in the opening, in any column."""
        return self._shapes.get(path, [])


class Sketches:
    """A thumbnail of every picture, and one number for each step of every sequence, until the memory for them is full.

    A table of numbers can have the shape of either, so a column may get both.
    """

    def __init__(self) -> None:
        self._thumbnails: Blocks = {}
        self._sequences: Blocks = {}
        self._bytes = 0

    def add(self, blocks: Blocks) -> None:
        for path, arrays in blocks.items():
            if path[0] != "features":
                continue
            for block in arrays:
                if self._bytes > _SKETCH_BYTES:
                    return
                pictures = pixels.as_pictures(block)
                if pictures is not None:
                    self._keep(self._thumbnails, path, pixels.thumbnails(pictures))
                if block.ndim in (2, 3) and max(block.shape[1:]) >= _LEAST_STEPS:
                    self._keep(self._sequences, path, _steps(block))

    def _keep(self, store: Blocks, path: KeyPath, sketches: np.ndarray) -> None:
        parts = store.setdefault(path, [])
        if not parts or parts[0].shape[1:] == sketches.shape[1:]:
            parts.append(sketches)
            self._bytes += sketches.nbytes

    def thumbnails(self, path: KeyPath) -> np.ndarray | None:
        return _joined(self._thumbnails.get(path))

    def sequences(self, path: KeyPath) -> np.ndarray | None:
        return _joined(self._sequences.get(path))


def _steps(block: np.ndarray) -> np.ndarray:
    """Return (count, steps), with the channels of a step added up. A short first axis is taken for the channels."""
    if block.ndim == 2:
        return pixels.finite(block[:, :_MOST_STEPS])
    if block.shape[1] < _LEAST_STEPS:
        block = block.swapaxes(1, 2)
    return pixels.finite(block[:, :_MOST_STEPS]).sum(axis=2, dtype=np.float64).astype(np.float32)


def _joined(parts: list[np.ndarray] | None) -> np.ndarray | None:
    if not parts:
        return None
    if len(parts) > 1:
        parts[:] = [np.concatenate(parts)]
    return parts[0]
