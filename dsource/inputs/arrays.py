"""Arrays in memory as data: checking them, and reading their rows in batches."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from dsource import elements, keras_compat, nest
from dsource.errors import DsourceError, MissingModeError
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.python.batches import ArrayBatches, RegeneratedBatches
from dsource.spec import Spec

# What Keras uses when none is given.
DEFAULT_BATCH_SIZE = 32
_ROWS_READ_TOGETHER = 256


def require_train(mode: Mode | str) -> None:
    """Refuse any other mode, for data that has no modes of its own."""
    if Mode(mode) is not Mode.TRAIN:
        raise MissingModeError(
            f"This data has no {mode} mode: a bare data set is the train mode. For others, give a DataSource, a "
            "function with a `mode` parameter, or a script that passes validation_data."
        )


class BareArrays:
    """Arrays that were given in place of a source. Each epoch has a new order, and text labels are numbered."""

    _follows_batch_size = True

    def __init__(self, data: Element, *, shuffle: bool) -> None:
        features, labels, weights = as_arrays(elements.unpack(data))
        self._length = count_rows("train", (features, labels, weights))
        self._shuffle = shuffle
        label_spec = row_specs(labels)
        if is_text_column(labels):
            class_names = sorted(set(map(label_text, labels)))
            labels = numbered_labels(labels, class_names)
            label_spec = Spec((), labels.dtype, class_names=class_names)
        self._arrays = elements.pack(features, labels, weights)
        self._spec = elements.pack(row_specs(features), label_spec, row_specs(weights))
        self._gather = RowGatherer(self._arrays)

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Iterable[Element]:
        require_train_or_infer(mode)
        if not keras_compat.is_tensorflow_wanted():
            rng = np.random.default_rng() if self._shuffle and mode == Mode.TRAIN else None
            read = functools.partial(self.get_examples, mode)
            return numpy_batches(read, self._length, batch_size, rng)
        import tensorflow as tf

        rows = tf.data.Dataset.range(self._length)
        if self._shuffle and mode == Mode.TRAIN:
            rows = rows.shuffle(self._length)
        dataset = self._gather(rows, batch_size, functools.partial(for_mode, mode))
        if batch_size:
            return dataset.prefetch(tf.data.AUTOTUNE)
        return dataset

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        require_train_or_infer(mode)
        specs = for_mode(mode, self._spec)
        if batch_size:
            return nest.map_structure(Spec.batched, specs)
        return specs

    def get_epoch_length(self, mode: Mode | str) -> int:
        require_train_or_infer(mode)
        return self._length

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        rows = checked_indices(indices, self.get_epoch_length(mode))
        return for_mode(mode, nest.map_structure(lambda array: array[rows], self._arrays))


def require_train_or_infer(mode: Mode | str) -> None:
    if Mode(mode) is not Mode.INFER:
        require_train(mode)


class FitArrays:
    """The arrays of a call to `fit`, batched by Keras' own adapter: by default, in the batches of that call."""

    def __init__(self, arrays: Element, *, batch_size: int | None, steps: int | None, shuffle: bool | str) -> None:
        self._arrays, self._shuffle = arrays, shuffle
        self._length = int(nest.flatten(arrays)[0].shape[0])
        if self._length == 0:
            raise elements.empty_error()
        if batch_size is None and steps:
            batch_size = math.ceil(self._length / steps)
        self.batch_size = batch_size or DEFAULT_BATCH_SIZE
        self._batcher(None)  # Keras refuses arrays of different lengths here.

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Iterable[Element]:
        import keras

        require_train(mode)
        if keras.backend.backend() == "tensorflow":
            return self._batcher(batch_size).get_tf_dataset()
        return ArrayBatches(self._batcher(batch_size))

    def get_epoch_length(self, mode: Mode | str) -> int:
        require_train(mode)
        return self._length

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        rows = checked_indices(indices, self.get_epoch_length(mode))
        return elements.pack(*self._read_rows(rows))

    @functools.cached_property
    def _read_rows(self) -> Callable[[np.ndarray], Element]:
        return keras_compat.row_reader(self._arrays, backend="numpy")

    def _batcher(self, batch_size: int | None) -> keras_compat.ArrayBatcher:
        return keras_compat.ArrayBatcher(self._arrays, batch_size=batch_size or self.batch_size, shuffle=self._shuffle)


class RowGatherer:
    """Turns a Dataset of indices into one of those rows of some arrays, which become tensors only once."""

    def __init__(self, arrays: Element) -> None:
        self._arrays = arrays

    @functools.cached_property
    def _tensors(self) -> Element:
        import tensorflow as tf

        with tf.device("CPU"):
            return nest.map_structure(tf.convert_to_tensor, self._arrays)

    def __call__(self, rows: Element, batch_size: int | None, prepare: Callable[[Element], Element]) -> Element:
        import tensorflow as tf

        tensors = self._tensors

        @tf.autograph.experimental.do_not_convert
        def gather_examples(indices: tf.Tensor) -> Element:
            return prepare(nest.map_structure(lambda tensor: tf.gather(tensor, indices), tensors))

        # Indices are batched, not examples, so that each step is one op on a whole batch.
        if batch_size:
            rows = rows.batch(batch_size)
        return rows.map(gather_examples)


def numpy_batches(
    read: Callable[[list[int]], Element], length: int, batch_size: int | None, rng: np.random.Generator | None
) -> RegeneratedBatches:
    """Return `numpy_epoch` for any number of epochs. If Keras is in use, its `fit` takes the result."""
    epoch = functools.partial(numpy_epoch, read, length, batch_size, rng)
    if not batch_size or not sys.modules.get("keras"):
        return RegeneratedBatches(epoch)
    from dsource.inputs.keras_batches import KerasBatches

    return KerasBatches(epoch, read, functools.partial(_epoch_order, length, rng), length, batch_size)


def _epoch_order(length: int, rng: np.random.Generator | None) -> np.ndarray:
    order = np.arange(length)
    if rng is not None:
        rng.shuffle(order)
    return order


def numpy_epoch(
    read: Callable[[list[int]], Element], length: int, batch_size: int | None, rng: np.random.Generator | None
) -> Iterator[Element]:
    """Yield one epoch without TensorFlow, in an order that `rng` shuffles. `read` gives the batch at some indices."""
    order = _epoch_order(length, rng)
    size = batch_size or _ROWS_READ_TOGETHER
    for start in range(0, length, size):
        batch = read(order[start : start + size].tolist())
        if batch_size:
            yield batch
        else:
            yield from elements.examples_in(batch)


def for_mode(mode: Mode | str, element: Element) -> Element:
    """Return an element or its specs, without labels and weights in the infer mode."""
    if Mode(mode) is Mode.INFER:
        return elements.pack(elements.unpack(element)[0])
    return element


def checked_indices(indices: Sequence[int], length: int) -> np.ndarray:
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise DsourceError(f"indices must be a flat list of whole numbers, not {rows.dtype} of shape {rows.shape}.")
    outside = rows[(rows < 0) | (rows >= length)]
    if outside.size:
        raise DsourceError(f"There is no example {outside[0]}: indices run from 0 to {length - 1}.")
    return rows.astype(np.int64)


def as_arrays(parts: Element) -> Element:
    """Return a nest of NumPy arrays that a model can read. As in Keras, a list of arrays is several inputs."""
    if parts is None:
        return None
    if isinstance(parts, Mapping):
        return {key: as_arrays(part) for key, part in parts.items()}
    is_several = isinstance(parts, list) and parts and all(np.ndim(part) and hasattr(part, "shape") for part in parts)
    if is_several or isinstance(parts, tuple):
        return tuple(map(as_arrays, parts))
    try:
        array = np.asarray(elements.to_array(parts))
    except ValueError:
        array = None
    if array is None or (array.dtype.kind == "O" and not all(isinstance(v, str | bytes) for v in array.flat)):
        raise DsourceError("An array holds objects or rows of different lengths. Give numbers or text of one shape.")
    if array.dtype.kind in "mMV" and array.dtype.name != "bfloat16":
        raise DsourceError(f"An array has the dtype {array.dtype}, which no model can read. Convert it to numbers.")
    if array.dtype.kind in "SUT":
        return array.astype(object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def count_rows(split: str, arrays: Element) -> int:
    length = elements.batch_length(arrays)
    if length is None:
        shapes = [array.shape for array in nest.flatten(arrays)]
        raise DsourceError(f"The {split} arrays have the shapes {shapes}. Each needs one row per example.")
    if length == 0:
        raise DsourceError(f"The {split} data is empty: its arrays have no rows.")
    return length


def row_specs(arrays: Element) -> Element:
    return nest.map_structure(lambda array: Spec(array.shape[1:], array.dtype), arrays)


def is_text_column(labels: Element) -> bool:
    return isinstance(labels, np.ndarray) and labels.dtype.kind == "O" and labels.ndim == 1


def label_text(label: str | bytes) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(label)


def numbered_labels(labels: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Return each text label's place in `class_names`."""
    numbers = {name: number for number, name in enumerate(class_names)}
    texts = [label_text(label) for label in labels]
    if unnamed := set(texts) - numbers.keys():
        raise DsourceError(f"The label {min(unnamed)!r} is not in class_names. Add it, or leave class_names out.")
    return np.array([numbers[text] for text in texts], np.int64)
