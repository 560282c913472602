"""What the finite ready-made sources share: modes, shuffling, and checked random access."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError, MissingModeError
from dsource.iterables import RegeneratedBatches
from dsource.modes import Mode
from dsource.source import DataSource, checked_batch_size
from dsource.spec import Spec

# Each mode reads the first of its splits that exists. A test split that lacks labels is `unlabeled`.
_SPLITS = {Mode.TRAIN: ("train",), Mode.EVAL: ("val", "test"), Mode.INFER: ("unlabeled", "test", "val", "train")}
_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "eval", "dev"),
    "test": ("test", "testing", "t10k"),
}


def split_named(word: str) -> str | None:
    """`train`, `val` or `test`, for a word that people use for one."""
    return next((split for split, words in _ALIASES.items() if word.lower() in words), None)


def split_for(mode: Mode | str, available: Mapping[str, Any], hint: str) -> str:
    for split in _SPLITS[Mode(mode)]:
        if split in available:
            return split
    raise MissingModeError(f"There is no data for the {mode} mode. {hint}")


def checked_indices(indices: Sequence[int], length: int) -> np.ndarray:
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise DsourceError(f"indices must be a flat list of whole numbers, not {rows.dtype} of shape {rows.shape}.")
    outside = rows[(rows < 0) | (rows >= length)]
    if outside.size:
        raise DsourceError(f"There is no example {outside[0]}: indices run from 0 to {length - 1}.")
    return rows.astype(np.int64)


class ShuffleSeeds:
    """A new seed for each data set, so that a seeded source repeats its runs but never an epoch's order."""

    def __init__(self, seed: int | None) -> None:
        self._rng = None if seed is None else np.random.default_rng(seed)

    def next(self) -> int | None:
        # None leaves the order to TensorFlow's global seed.
        return None if self._rng is None else int(self._rng.integers(1, 2**31))


class IndexedSource(DataSource):
    """A source whose splits (`train`, `val`, `test`) have known lengths and are read by index."""

    _missing_hint = "Add that split."

    def __init__(self, lengths: Mapping[str, int], *, shuffle: bool, seed: int | None) -> None:
        self._lengths = dict(lengths)
        self._shuffle = shuffle
        self._seeds = ShuffleSeeds(seed)

    @abc.abstractmethod
    def _read(self, split: str, rows: np.ndarray) -> Any:
        """The NumPy batch of these examples."""

    def _pipeline(self, split: str, rows: Any, batch_size: int | None) -> Any:
        """The Dataset of elements, from a Dataset of single indices. By default it calls `_read` for each batch."""
        import tensorflow as tf

        specs = nest.map_structure(Spec.batched, self._spec_of(split))
        leaves = nest.flatten(specs)

        @tf.autograph.experimental.do_not_convert
        def read_examples(indices: Any) -> Any:
            read = lambda rows: nest.flatten(self._read(split, rows))  # noqa: E731
            values = tf.numpy_function(read, [indices], [tf.as_dtype(spec.dtype) for spec in leaves], stateful=False)
            values = values if isinstance(values, list) else [values]
            return nest.pack_as(specs, map(tf.ensure_shape, values, (spec.shape for spec in leaves)))

        if batch_size:
            return rows.batch(batch_size).map(read_examples, num_parallel_calls=tf.data.AUTOTUNE)
        # Examples that are read together are padded to one size, which single examples must not be.
        together = 1 if any(None in spec.shape[1:] for spec in leaves) else 32
        examples = rows.batch(together).map(read_examples, num_parallel_calls=tf.data.AUTOTUNE).unbatch()
        return examples.apply(tf.data.experimental.assert_cardinality(self._lengths[split]))

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        split = self._split(mode)
        length, shuffle = self._lengths[split], self._shuffle and mode is Mode.TRAIN
        try:
            import tensorflow as tf
        except ImportError:
            rng = np.random.default_rng(self._seeds.next()) if shuffle else None
            return RegeneratedBatches(functools.partial(self._numpy_epoch, mode, batch_size, rng))
        rows = tf.data.Dataset.range(length)
        if shuffle:
            rows = rows.shuffle(length, seed=self._seeds.next())
        dataset = self._pipeline(split, rows, batch_size)
        if mode is Mode.INFER and elements.unpack(dataset.element_spec)[1] is not None:
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(lambda *parts: elements.pack(parts[0])))
        return dataset.prefetch(tf.data.AUTOTUNE) if batch_size else dataset

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        specs = self._spec_of(self._split(mode))
        if Mode(mode) is Mode.INFER:
            specs = elements.pack(elements.unpack(specs)[0])
        return nest.map_structure(Spec.batched, specs) if checked_batch_size(batch_size) else specs

    def get_epoch_length(self, mode: Mode | str) -> int:
        return self._lengths[self._split(mode)]

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        split = self._split(mode)
        batch = self._read(split, checked_indices(indices, self._lengths[split]))
        return elements.pack(elements.unpack(batch)[0]) if Mode(mode) is Mode.INFER else batch

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        split = self._split(mode)
        return [f"{split}[{index}]" for index in range(self._lengths[split])]

    def _spec_of(self, split: str) -> Any:
        """The specs of one example. A split may lack the labels or the weights that another has."""
        return self.example_spec

    def _split(self, mode: Mode | str) -> str:
        return split_for(mode, self._lengths, self._missing_hint)

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        return batch_size is not None

    def _numpy_epoch(self, mode: Mode, batch_size: int | None, rng: np.random.Generator | None) -> Iterator[Any]:
        length, size = self.get_epoch_length(mode), batch_size or 256
        order = np.arange(length) if rng is None else rng.permutation(length)
        for start in range(0, length, size):
            batch = self.get_examples(mode, order[start : start + size].tolist())
            yield from [batch] if batch_size else elements.examples_in(batch)
