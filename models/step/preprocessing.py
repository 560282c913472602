"""The preprocessor of a KerasHub task, which turns raw texts or pictures into what its network takes.

A task applies it in its own `fit`, `evaluate` and `predict`, and not in a call. So a wrapper has to do the same.
"""

import math
from collections.abc import Callable

import keras
import numpy as np

from dsource import DsourceError, elements, keras_compat, nest
from dsource.nest import Batch, Element

_KERAS_BATCH_SIZE = 32


def has_preprocessor(network: keras.Layer) -> bool:
    return getattr(network, "preprocessor", None) is not None and hasattr(network, "preprocess_samples")


def treats_examples_apart(network: keras.Layer) -> bool:
    """Return whether the preprocessor is all KerasHub's own, which pads to a fixed length and mixes no examples."""
    parts = keras_compat.all_layers(network.preprocessor)
    return all(type(part).__module__.startswith("keras_hub.") for part in parts)


def preprocessed(network: keras.Layer, batch: Batch) -> Element:
    """Return the NumPy batch that the network takes for a raw one."""
    x, y, weights = elements.unpack(batch)
    x = nest.map_structure(lambda part: _as_text(part.tolist()) if part.dtype.kind in "OSU" else part, x)
    return elements.to_numpy(network.preprocess_samples(x, y, weights))


def _as_text(texts: Element) -> Element:
    if isinstance(texts, list):
        return list(map(_as_text, texts))
    return texts.decode() if isinstance(texts, bytes) else texts


def as_arrays(data: Element) -> Element:
    """Return arrays for lists of texts or labels, which a task takes as one array each. A data set stays as it is."""
    if isinstance(data, dict):
        return {key: as_arrays(part) for key, part in data.items()}
    if isinstance(data, tuple):
        return tuple(map(as_arrays, data))
    if isinstance(data, list):
        return np.array(data, object if data and isinstance(data[0], str | bytes) else None)
    return np.asarray(data) if hasattr(data, "__array__") else data


def row_reader(arrays: Element) -> Callable[[np.ndarray], Element]:
    """Return a function that takes rows of every array. Keras' own takes no text on JAX."""
    return lambda rows: nest.map_structure(lambda array: array[rows], arrays)


def preprocessed_batches(
    network: keras.Layer, data: Element, batch_size: int | None, *, shuffle: bool = False
) -> Element:
    """Return raw `(x, y, sample_weight)`, in arrays or with a Dataset as `x`, as a data set for the network."""
    if elements.is_tf_dataset(data[0]):
        return data[0].map(network.preprocess_samples)
    arrays, size = as_arrays(data), batch_size or _KERAS_BATCH_SIZE
    if not elements.batch_length(arrays):
        raise DsourceError("A task with a preprocessor takes a tf.data.Dataset, or arrays or lists of one length.")
    read, order = row_reader(arrays), np.arange(elements.batch_length(arrays) or 0)

    class Batches(keras.utils.PyDataset):
        def __len__(self) -> int:
            return math.ceil(len(order) / size)

        def __getitem__(self, number: int) -> Element:
            batch = preprocessed(network, read(order[number * size : (number + 1) * size]))
            return batch if isinstance(batch, tuple) else (batch,)

        def on_epoch_begin(self) -> None:
            if shuffle:
                np.random.shuffle(order)

    return Batches()
