"""Poisson batches from data with random access."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils

from dsource import DataSource, Mode, elements, nest
from dsource.errors import DsourceError, NoRandomAccessError
from dsource.models.privacy.randomness import Randomness, poisson_sample


class Examples:
    """`length` examples, which `read` fetches by index. `first` is a batch of one."""

    def __init__(self, length: int, read: Callable[[np.ndarray], Any], class_weight: Any, *, in_memory: bool) -> None:
        if length == 0:
            raise elements.empty_error()
        self.length, self.in_memory = length, in_memory
        self._read, self._class_weight = read, class_weight
        self.first = self.batch(np.zeros(1, np.int64))

    def batch(self, rows: np.ndarray) -> Any:
        if not len(rows):
            # Many a reader cannot stack no examples.
            return nest.map_structure(lambda part: part[:0], self.first)
        x, y, weights = elements.unpack(nest.map_structure(_dense, self._read(rows)))
        found = elements.batch_length((x, y, weights))
        if found != len(rows):
            raise DsourceError(
                f"Asked for {len(rows)} examples, get_examples returned {found or 'arrays of unequal lengths'}. "
                "The guarantee needs exactly one row for each index."
            )
        if self._class_weight is not None:
            if weights is not None or y is None or nest.is_nested(y):
                raise DsourceError("class_weight needs data with one label and no sample weights. Use sample weights.")
            weights = data_adapter_utils.class_weight_to_sample_weights(y, self._class_weight)
        return keras.tree.lists_to_tuples(elements.pack(x, y, weights))


def examples_of_arrays(arrays: tuple[Any, Any, Any], class_weight: Any) -> Examples:
    x, y, weights = arrays
    length = elements.batch_length(arrays)
    if length is None:
        shapes = [tuple(array.shape) for array in nest.flatten(arrays)]
        raise DsourceError(f"The arrays have the shapes {shapes}. Each needs one row per example.")
    if nest.is_nested(y) and weights is not None and not nest.is_nested(weights):
        weights = nest.map_structure(lambda _: arrays[2], y)
    sliceables = array_slicing.convert_to_sliceable((x, y, weights))

    def read(rows: np.ndarray) -> Any:
        return nest.map_structure(lambda part: _taken(part, rows), sliceables)

    return Examples(length, read, class_weight, in_memory=True)


def examples_of_source(source: DataSource, class_weight: Any) -> Examples | None:
    """None if the source has no random access."""
    try:
        source.get_examples(Mode.TRAIN, [0])
    except NoRandomAccessError:
        return None
    length = source.get_epoch_length(Mode.TRAIN)
    if length is None:
        raise DsourceError(
            f"{type(source).__name__} has get_examples but an unknown length. Poisson sampling needs get_epoch_length."
        )

    def read(rows: np.ndarray) -> Any:
        return elements.to_numpy(source.get_examples(Mode.TRAIN, rows.tolist()))

    return Examples(int(length), read, class_weight, in_memory=False)


def batch_spec(batch: Any) -> Any:
    """The signature of batches like this one, of any size."""
    return nest.map_structure(lambda part: tf.TensorSpec((None, *part.shape[1:]), tf.as_dtype(part.dtype)), batch)


class PoissonSampler:
    def __init__(self, examples: Examples, batch_size: int, randomness: Randomness) -> None:
        if batch_size > examples.length:
            raise DsourceError(
                f"The expected batch size, {batch_size:,}, is more than the {examples.length:,} examples. Lower it."
            )
        self.examples, self.batch_size, self._randomness = examples, batch_size, randomness
        self.rate = batch_size / examples.length

    def sample(self, purpose: str = "sampling") -> np.ndarray:
        return poisson_sample(self._randomness.generator(purpose), self.examples.length, self.rate)

    @contextlib.contextmanager
    def batches(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that returns the next batch. A source is read one batch ahead, during the step."""
        if self.examples.in_memory:
            yield lambda: self.examples.batch(self.sample())
            return
        with concurrent.futures.ThreadPoolExecutor(1, "dsource-sampler") as reader:
            ahead = [reader.submit(self.examples.batch, self.sample())]

            def next_batch() -> Any:
                ahead.append(reader.submit(self.examples.batch, self.sample()))
                return ahead.pop(0).result()

            yield next_batch

    def as_dataset(self, steps: int) -> Any:
        """An epoch of such batches, from which Keras learns its length and shapes. No step is taken on them."""
        dataset = tf.data.Dataset.from_generator(
            lambda: (self.examples.batch(self.sample("preview")) for _ in range(steps)),
            output_signature=batch_spec(self.examples.first),
        )
        return dataset.apply(tf.data.experimental.assert_cardinality(steps))


def _taken(sliceable: Any, rows: np.ndarray) -> Any:
    part = sliceable[rows]
    return part if elements.is_ragged(part) else sliceable.convert_to_numpy(part)


def _dense(part: Any) -> np.ndarray:
    if type(part) is np.ndarray:
        return part
    if elements.is_ragged(part):
        raise DsourceError("Per-example gradients need dense inputs. Pad ragged ones with `.to_tensor()` and a mask.")
    if elements.is_sparse(part):
        return tf.sparse.to_dense(tf.sparse.reorder(part)).numpy()
    return part.toarray() if elements.is_scipy_sparse(part) else np.asarray(part)
