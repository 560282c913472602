"""Examples that are read by index: their modes, their shuffling, and their batches for tf.data or as NumPy."""

import abc
import collections
import functools
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from dsource import elements, keras_compat, nest
from dsource.errors import DsourceError, MissingModeError
from dsource.machine import usable_cores
from dsource.modes import Mode
from dsource.nest import Data, Element, Specs
from dsource.pipeline.python.batches import RegeneratedBatches
from dsource.spec import Spec

# Each mode reads the first of its splits that exists. A test split that lacks labels is `unlabeled`.
_SPLITS = {Mode.TRAIN: ("train",), Mode.EVAL: ("val", "test"), Mode.INFER: ("unlabeled", "test", "val", "train")}
_READ_TOGETHER = 32


class Indexed(abc.ABC):
    """Splits (`train`, `val`, `test`, `unlabeled`) of known lengths. A subclass reads the examples at some indices.

    Attributes:
        _missing_hint: How to get a mode that there is no split for.
        _prefers_dataset: Whether to give a Dataset on Keras' other backends too, if TensorFlow is installed.
        _avoids_tensorflow: Whether to give NumPy batches on every backend, unless TensorFlow is imported already.
        _has_decoded_pictures: Whether its pictures are resized bytes, which a store may round to bytes again.
        _rescales_bytes: Whether its features are bytes times 1 / 255. `_in_order` then gives the bytes themselves.
    """

    _missing_hint = "Add that split."
    _follows_batch_size = True
    _prefers_dataset = False
    _avoids_tensorflow = False
    _has_decoded_pictures = False
    _rescales_bytes = False

    def __init__(self, lengths: Mapping[str, int], *, shuffle: bool, seed: int | None) -> None:
        self._lengths = dict(lengths)
        self._shuffle = shuffle
        self._seeds = None if seed is None else np.random.default_rng(seed)

    @property
    @abc.abstractmethod
    def _called(self) -> str:
        """Its name in reports, which is one that the user has written or can type."""

    @abc.abstractmethod
    def _read(self, split: str, rows: np.ndarray) -> Element:
        """Return the NumPy batch of these examples. Only padding to the longest may depend on the other rows."""

    @abc.abstractmethod
    def _spec_of(self, split: str) -> Specs:
        """Return the specs of one example. A split may lack the labels or the weights that another has."""

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        split, shuffle = self._split(mode), self._shuffle and mode is Mode.TRAIN
        if not self._gives_dataset():
            return self._numpy_inputs(mode, batch_size, shuffle=shuffle)
        return self._for_mode(mode, self._epoch(split, batch_size, shuffle=shuffle), batch_size)

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Specs:
        specs = for_mode(mode, self._spec_of(self._split(mode)))
        if checked_batch_size(batch_size):
            return nest.map_structure(Spec.batched, specs)
        return specs

    def get_epoch_length(self, mode: Mode | str) -> int:
        return self._lengths[self._split(mode)]

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        split = self._split(mode)
        return for_mode(mode, self._read(split, _checked_indices(indices, self._lengths[split])))

    def _split(self, mode: Mode | str) -> str:
        for split in _SPLITS[Mode(mode)]:
            if split in self._lengths:
                return split
        raise MissingModeError(f"There is no data for the {mode} mode. {self._missing_hint}")

    def _varies_in_size(self, split: str) -> bool:
        return any(None in spec.shape for spec in nest.flatten(self._spec_of(split)))

    def _rows_at_once(self, split: str) -> int:
        """Return how many to read for a pass of single examples, which must not be padded to one another's size."""
        return 1 if self._varies_in_size(split) else _READ_TOGETHER

    def _next_seed(self) -> int | None:
        """Return a new seed for each data set, so that a seeded source repeats its runs but never an epoch's order."""
        if self._seeds is None:
            return None  # That leaves the order to TensorFlow's global seed.
        return int(self._seeds.integers(1, 2**31))

    def _gives_dataset(self) -> bool:
        if self._avoids_tensorflow and "tensorflow" not in sys.modules:
            return False
        return keras_compat.is_tensorflow_wanted(even_on_other_backends=self._prefers_dataset)

    def _in_order(self, split: str, start: int, size: int) -> Iterator[Element]:
        """Yield the NumPy batches from the example `start` on. Each core reads one ahead, so memory stays flat."""
        length, ahead = self._lengths[split], collections.deque[Future[Element]]()
        with ThreadPoolExecutor(usable_cores()) as pool:
            for first in range(start, length, size):
                ahead.append(pool.submit(self._read, split, np.arange(first, min(first + size, length))))
                if len(ahead) > usable_cores():
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    # As NumPy.

    def _numpy_inputs(self, mode: Mode, batch_size: int | None, *, shuffle: bool) -> RegeneratedBatches:
        split, seed = self._split(mode), self._next_seed()
        if seed is None and shuffle:
            seed = random.getrandbits(63)  # which follows Keras' `set_random_seed`, as a Dataset's order does
        rng = np.random.default_rng(seed)
        size = batch_size or self._rows_at_once(split)

        def draw_batches() -> list[np.ndarray]:
            order = np.arange(self._lengths[split])
            if shuffle:
                rng.shuffle(order)
            return np.split(order, range(size, len(order), size))

        def read(rows: np.ndarray) -> Element:
            return self.get_examples(mode, rows.tolist())

        def epoch() -> Iterator[Element]:
            for batch in map(read, draw_batches()):
                yield from [batch] if batch_size else elements.examples_in(batch)

        batches = RegeneratedBatches(epoch)
        if batch_size and sys.modules.get("keras"):
            batches = _for_keras(epoch, read, draw_batches, math.ceil(self._lengths[split] / batch_size))
        batches.called = self._called
        return batches

    # For tf.data.

    def _epoch(self, split: str, batch_size: int | None, *, shuffle: bool) -> Element:
        """Return the Dataset of a split's elements."""
        return self._pipeline(split, self._indices(split, shuffle=shuffle), batch_size)

    def _indices(self, split: str, *, shuffle: bool) -> Element:
        import tensorflow as tf

        rows = tf.data.Dataset.range(self._lengths[split])
        if shuffle:
            return rows.shuffle(self._lengths[split], seed=self._next_seed())
        return rows

    def _pipeline(self, split: str, rows: Element, batch_size: int | None) -> Element:
        """Return the Dataset of elements for a Dataset of indices. By default it calls `_read` for each batch."""
        import tensorflow as tf

        batches = rows.batch(batch_size or self._rows_at_once(split))
        batches = batches.map(self._reader(split), num_parallel_calls=tf.data.AUTOTUNE)
        if batch_size:
            return batches
        return batches.unbatch().apply(tf.data.experimental.assert_cardinality(self._lengths[split]))

    def _reader(self, split: str) -> Callable[[Element], Element]:
        """Return `_read` as a function for a Dataset's `map`."""
        return tensor_reader(functools.partial(self._read, split), self._spec_of(split))

    def _for_mode(self, mode: Mode, dataset: Data, batch_size: int | None) -> Element:
        import tensorflow as tf

        if mode is Mode.INFER and elements.unpack(dataset.element_spec)[1] is not None:
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(lambda *parts: elements.pack(parts[0])))
        if batch_size:
            return dataset.prefetch(tf.data.AUTOTUNE)
        return dataset


def tensor_reader(read: Callable[[np.ndarray], Element], example_specs: Specs) -> Callable[[Element], Element]:
    """Return a function of a tensor of indices, for one that reads NumPy batches of examples with these specs."""
    import tensorflow as tf

    specs = nest.map_structure(Spec.batched, example_specs)
    leaves = nest.flatten(specs)

    def read_leaves(rows: np.ndarray) -> list[np.ndarray]:
        return nest.flatten(read(rows))

    @tf.autograph.experimental.do_not_convert
    def read_examples(indices: tf.Tensor) -> Element:
        dtypes = [tf.as_dtype(spec.dtype) for spec in leaves]
        values = nest.flatten(tf.numpy_function(read_leaves, [indices], dtypes, stateful=False))
        return nest.pack_as(specs, map(tf.ensure_shape, values, (spec.shape for spec in leaves)))

    return read_examples


def for_mode(mode: Mode | str, element: Element) -> Element:
    """Return an element or its specs, without labels and weights in the infer mode."""
    if Mode(mode) is Mode.INFER:
        return elements.pack(elements.unpack(element)[0])
    return element


def checked_batch_size(batch_size: int | None) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise DsourceError(f"batch_size must be a positive whole number, or None for no batches, not {batch_size!r}.")
    return int(batch_size)


def _checked_indices(indices: Sequence[int], length: int) -> np.ndarray:
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise DsourceError(f"indices must be a flat list of whole numbers, not {rows.dtype} of shape {rows.shape}.")
    outside = rows[(rows < 0) | (rows >= length)]
    if outside.size:
        raise DsourceError(f"There is no example {outside[0]}: indices run from 0 to {length - 1}.")
    return rows.astype(np.int64)


def _for_keras(
    epoch: Callable[[], Iterator[Element]],
    read: Callable[[np.ndarray], Element],
    draw_batches: Callable[[], list[np.ndarray]],
    count: int,
) -> RegeneratedBatches:
    """Return batches that `fit` takes too. It asks for them by number, so each epoch's rows are drawn in advance."""
    import keras

    class NumberedBatches(RegeneratedBatches, keras.utils.PyDataset):
        num_batches = count

        def __init__(self) -> None:
            RegeneratedBatches.__init__(self, epoch)
            keras.utils.PyDataset.__init__(self)
            self._rows: list[np.ndarray] = []

        def __getitem__(self, number: int) -> Element:
            self._rows = self._rows or draw_batches()
            batch = read(self._rows[number])
            return batch if isinstance(batch, tuple) else (batch,)

        def on_epoch_end(self) -> None:
            self._rows = []

    return NumberedBatches()
