"""What the finite ready-made sources share: modes, shuffling, and checked random access."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dsource import elements, nest
from dsource.errors import MissingModeError
from dsource.inputs import checked_batch_size
from dsource.inputs.arrays import checked_indices, for_mode, numpy_batches
from dsource.keras_compat import is_tensorflow_wanted
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.construction import record_construction
from dsource.source import DataSource
from dsource.sources.summary import Summary
from dsource.spec import Spec

# Each mode reads the first of its splits that exists. A test split that lacks labels is `unlabeled`.
_SPLITS = {Mode.TRAIN: ("train",), Mode.EVAL: ("val", "test"), Mode.INFER: ("unlabeled", "test", "val", "train")}


def split_for(mode: Mode | str, available: Mapping[str, object], hint: str) -> str:
    for split in _SPLITS[Mode(mode)]:
        if split in available:
            return split
    raise MissingModeError(f"There is no data for the {mode} mode. {hint}")


class ShuffleSeeds:
    """A new seed for each data set, so that a seeded source repeats its runs but never an epoch's order."""

    def __init__(self, seed: int | None) -> None:
        self._is_seeded = seed is not None
        self._rng = np.random.default_rng(seed)

    def next(self) -> int | None:
        if not self._is_seeded:
            return None  # That leaves the order to TensorFlow's global seed.
        return int(self._rng.integers(1, 2**31))


class IndexedSource(DataSource):
    """A source whose splits (`train`, `val`, `test`) have known lengths and are read by index."""

    _missing_hint = "Add that split."
    _follows_batch_size = True
    _needs_tensorflow = True  # to read its files

    def __init__(self, lengths: Mapping[str, int], *, shuffle: bool, seed: int | None) -> None:
        self._lengths = dict(lengths)
        self._shuffle = shuffle
        self._seeds = ShuffleSeeds(seed)
        record_construction(self)  # That is the user's only line in this source's pipeline.

    def describe(self) -> str:
        """Return what was read: the format, each split's size, the features, the label and what was left out."""
        return self._summary.text(self._lengths, self.example_spec)

    def __str__(self) -> str:
        return self.describe()

    @functools.cached_property
    def _summary(self) -> Summary:
        """A source that opens files sets its own."""
        return Summary(type(self).__name__)

    @abc.abstractmethod
    def _read(self, split: str, rows: np.ndarray) -> Element:
        """Return the NumPy batch of these examples."""

    def _reader(self, split: str) -> Callable[[Element], Element]:
        """Return `_read` as a function for a Dataset's `map`."""
        import tensorflow as tf

        specs = nest.map_structure(Spec.batched, self._spec_of(split))
        leaves = nest.flatten(specs)

        def read(rows: np.ndarray) -> list[np.ndarray]:
            return nest.flatten(self._read(split, rows))

        @tf.autograph.experimental.do_not_convert
        def read_examples(indices: tf.Tensor) -> Element:
            dtypes = [tf.as_dtype(spec.dtype) for spec in leaves]
            values = nest.flatten(tf.numpy_function(read, [indices], dtypes, stateful=False))
            return nest.pack_as(specs, map(tf.ensure_shape, values, (spec.shape for spec in leaves)))

        return read_examples

    def _epoch(self, split: str, batch_size: int | None, *, shuffle: bool) -> Element:
        """Return the Dataset of a split's elements."""
        import tensorflow as tf

        rows = tf.data.Dataset.range(self._lengths[split])
        if shuffle:
            rows = rows.shuffle(self._lengths[split], seed=self._seeds.next())
        return self._pipeline(split, rows, batch_size)

    def _pipeline(self, split: str, rows: Element, batch_size: int | None) -> Element:
        """Return the Dataset of elements for a Dataset of indices. By default it calls `_read` for each batch."""
        import tensorflow as tf

        read_examples = self._reader(split)
        if batch_size:
            return rows.batch(batch_size).map(read_examples, num_parallel_calls=tf.data.AUTOTUNE)
        # Examples that are read together are padded to one size, which single examples must not be.
        together = 1 if any(None in spec.shape for spec in nest.flatten(self._spec_of(split))) else 32
        examples = rows.batch(together).map(read_examples, num_parallel_calls=tf.data.AUTOTUNE).unbatch()
        return examples.apply(tf.data.experimental.assert_cardinality(self._lengths[split]))

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        split = self._split(mode)
        length, shuffle = self._lengths[split], self._shuffle and mode is Mode.TRAIN
        if not is_tensorflow_wanted(even_on_other_backends=self._needs_tensorflow):
            rng = np.random.default_rng(self._seeds.next()) if shuffle else None
            read = functools.partial(self.get_examples, mode)
            return numpy_batches(read, length, batch_size, rng)
        import tensorflow as tf

        dataset = self._epoch(split, batch_size, shuffle=shuffle)
        if mode is Mode.INFER and elements.unpack(dataset.element_spec)[1] is not None:
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(lambda *parts: elements.pack(parts[0])))
        if batch_size:
            return dataset.prefetch(tf.data.AUTOTUNE)
        return dataset

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        specs = for_mode(mode, self._spec_of(self._split(mode)))
        if checked_batch_size(batch_size):
            return nest.map_structure(Spec.batched, specs)
        return specs

    def get_epoch_length(self, mode: Mode | str) -> int:
        return self._lengths[self._split(mode)]

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        split = self._split(mode)
        return for_mode(mode, self._read(split, checked_indices(indices, self._lengths[split])))

    @property
    def _reads_examples_apart(self) -> bool:
        """Whether an example is the same in any batch. `_read` may pad to the longest, but must do nothing else."""
        return not any(None in spec.shape for spec in nest.flatten(self.example_spec))

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        split = self._split(mode)
        return [f"{split}[{index}]" for index in range(self._lengths[split])]

    def _spec_of(self, split: str) -> Element:
        """Return the specs of one example. A split may lack the labels or the weights that another has."""
        return self.example_spec

    def _split(self, mode: Mode | str) -> str:
        return split_for(mode, self._lengths, self._missing_hint)
