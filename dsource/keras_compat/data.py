"""Data, read as `fit` reads it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dsource import nest
from dsource.keras_compat.missing import private_parts
from dsource.nest import Element

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf

# The modules that define `PyDataset`, and `ImageDataGenerator` and its flows, for hooks that wait for their import.
PY_DATASET_MODULE = "keras.src.trainers.data_adapters.py_dataset_adapter"
LEGACY_IMAGE_MODULE = "keras.src.legacy.preprocessing.image"


@private_parts()
def are_arrays(data: Element) -> bool:
    """Return whether `fit` would slice every leaf as an array."""
    from keras.src.trainers.data_adapters import array_data_adapter

    return array_data_adapter.can_convert_arrays(data)


@private_parts()
def split_for_validation(arrays: Element, validation_split: float) -> tuple[Element, Element]:
    from keras.src.trainers.data_adapters import array_slicing

    return array_slicing.train_validation_split(arrays, validation_split)


@private_parts()
def row_reader(arrays: Element, *, backend: str | None = None) -> Callable[[Sequence[int] | np.ndarray], Element]:
    """Return a function that takes rows of every array, as NumPy.

    Ragged tensors stay ragged, unless `backend="numpy"` has Keras convert the arrays first.
    """
    from keras.src.trainers.data_adapters import array_slicing

    sliceables = array_slicing.convert_to_sliceable(arrays, target_backend=backend)

    def take(sliceable: array_slicing.Sliceable, rows: Sequence[int] | np.ndarray) -> Element:
        if backend is None and isinstance(sliceable, array_slicing.TensorflowRaggedSliceable):
            return sliceable[rows]
        return sliceable.convert_to_numpy(sliceable[rows])

    return lambda rows: nest.map_structure(lambda sliceable: take(sliceable, rows), sliceables)


@private_parts()
def class_to_sample_weights(labels: Element, class_weight: Mapping[int, float]) -> Element:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.class_weight_to_sample_weights(labels, class_weight)


class ArrayBatcher:
    """Batches `(x, y, sample_weight)` arrays with Keras' own adapter."""

    @private_parts()
    def __init__(self, arrays: Element, *, batch_size: int, shuffle: bool | str) -> None:
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

        self._adapter = ArrayDataAdapter(*arrays, batch_size=batch_size, shuffle=shuffle)
        self.num_batches: int = self._adapter.num_batches

    def get_tf_dataset(self) -> tf.data.Dataset:
        return self._adapter.get_tf_dataset()

    def get_numpy_iterator(self) -> Iterator[Element]:
        return iter(self._adapter.get_numpy_iterator())

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()


def py_dataset_epoch(dataset: keras.utils.PyDataset, *, epoch: int, shuffle: bool) -> Iterator[Element]:
    """Yield one epoch's batches, with the data set's workers and `on_epoch_begin`. The caller calls `on_epoch_end`."""
    with private_parts():
        from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    # A new adapter for each pass, since one that was left early would start with its stale queue.
    adapter = PyDatasetAdapter(dataset, shuffle=shuffle)
    adapter._epoch = epoch
    try:
        adapter.on_epoch_begin()
        yield from adapter._get_iterator()
        if adapter.enqueuer is not None:
            adapter.enqueuer.stop()
    except GeneratorExit:
        if adapter.enqueuer is not None and not sys.is_finalizing():
            # Stopping raises what the workers met in batches that nobody asked for.
            with suppress(Exception):
                adapter.enqueuer.stop()
        raise


@private_parts()
def python_batches_as_dataset(
    batches: Iterable[Element], first: Sequence[Element], adjust_spec: Callable[[tf.TypeSpec], tf.TypeSpec]
) -> tf.data.Dataset:
    """Return the prefetching Dataset through which `fit` reads Python data. Its spec follows the `first` batches."""
    from keras.src.trainers.data_adapters import data_adapter_utils
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    # It insists on a tuple to start with, but then passes on any structure.
    adapter = GeneratorDataAdapter(iter([tuple(first)]))
    adapter.generator = lambda: batches
    adapter._output_signature = nest.map_structure(adjust_spec, data_adapter_utils.get_tensor_spec(first))
    return adapter.get_tf_dataset()


@private_parts()
def for_every_epoch(batches: Iterable[Element], count: int | None) -> object:
    """Return data that `fit` reads anew in each epoch, of `count` batches if known. A generator would last for one."""
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    class Repeatable(GeneratorDataAdapter):
        num_batches = count

        def get_tf_dataset(self) -> tf.data.Dataset:
            self._first_batches = list(itertools.islice(batches, 2))
            return super().get_tf_dataset()

    adapter = Repeatable(iter([(None,)]))  # It insists on a tuple to start with.
    adapter.generator = lambda: batches
    return adapter


@private_parts()
def scipy_to_tf_sparse(matrix: Element) -> tf.SparseTensor:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.scipy_sparse_to_tf_sparse(matrix)
