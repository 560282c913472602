"""Arrays in memory as data: checking them, and reading their rows in batches."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dsource import elements, keras_compat, nest
from dsource.errors import DsourceError, MissingModeError
from dsource.inputs.indexed import Indexed
from dsource.modes import Mode
from dsource.nest import Data, Element, Specs
from dsource.pipeline.python.batches import ArrayBatches
from dsource.pipeline.sites import ARRAYS
from dsource.spec import Spec

# What Keras uses when none is given.
DEFAULT_BATCH_SIZE = 32
_ONLY_TRAIN = (
    "A bare data set is the train mode. For others, give a DataSource, a function with a `mode` parameter, or a "
    "script that passes validation_data."
)


def require_train(mode: Mode | str) -> None:
    """Refuse any other mode, for data that has no modes of its own."""
    if Mode(mode) is not Mode.TRAIN:
        raise MissingModeError(f"This data has no {mode} mode. {_ONLY_TRAIN}")


class Arrays(Indexed):
    """Arrays that were given in place of a source, or to `fit`.

    Attributes:
        fit_batch_size: Set for the arrays of a call to `fit`. Keras' own adapter then batches them, by default as in
            that call, so that their timing, their order and their dtypes are those of the real training.
    """

    _missing_hint = _ONLY_TRAIN
    _called = ARRAYS

    def __init__(self, data: Data, *, shuffle: bool | str, fit_batch_size: int | None = None) -> None:
        self.fit_batch_size, self._fit_shuffle = fit_batch_size, shuffle
        self._arrays = data
        self._specs: Specs = None  # Keras converts the arrays of `fit`, so only their batches show them.
        if not fit_batch_size:
            self._arrays, self._specs = _with_numbered_labels(data)
        self._gather = RowGatherer(self._arrays)
        super().__init__({"train": int(nest.flatten(self._arrays)[0].shape[0])}, shuffle=bool(shuffle), seed=None)

    @classmethod
    def of_fit(cls, arrays: Element, *, batch_size: int | None, steps: int | None, shuffle: bool | str) -> "Arrays":
        length = int(nest.flatten(arrays)[0].shape[0])
        if length == 0:
            raise elements.empty_error()
        if batch_size is None and steps:
            batch_size = math.ceil(length / steps)
        batch_size = batch_size or DEFAULT_BATCH_SIZE
        keras_compat.ArrayBatcher(arrays, batch_size=batch_size, shuffle=shuffle)  # It refuses unequal lengths.
        return cls(arrays, shuffle=shuffle, fit_batch_size=batch_size)

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        if not self.fit_batch_size:
            return super().get_inputs(mode, batch_size)
        import keras

        require_train(mode)
        size = batch_size or self.fit_batch_size
        batcher = keras_compat.ArrayBatcher(self._arrays, batch_size=size, shuffle=self._fit_shuffle)
        if keras.backend.backend() == "tensorflow":
            return batcher.get_tf_dataset()
        return ArrayBatches(batcher)

    def _spec_of(self, split: str) -> Specs:
        return self._specs

    def _read(self, split: str, rows: np.ndarray) -> Element:
        if self.fit_batch_size:
            return elements.pack(*self._read_as_keras_does(rows))
        return nest.map_structure(lambda array: array[rows], self._arrays)

    @functools.cached_property
    def _read_as_keras_does(self) -> Callable[[np.ndarray], Element]:
        return keras_compat.row_reader(self._arrays, backend="numpy")

    def _pipeline(self, split: str, rows: Element, batch_size: int | None) -> Element:
        return self._gather(rows, batch_size, lambda examples: examples)


def fit_batch_size(source: object) -> int | None:
    """Return the batch size of a call to `fit`, if the source is the arrays of one."""
    return source.fit_batch_size if isinstance(source, Arrays) else None


def _with_numbered_labels(data: Data) -> tuple[Element, Element]:
    """Return checked arrays with numbers for labels that are text, and the specs of one example."""
    features, labels, weights = as_arrays(elements.unpack(data))
    count_rows("train", (features, labels, weights))
    label_spec = row_specs(labels)
    if is_text_column(labels):
        class_names = sorted(set(map(label_text, labels)))
        labels = numbered_labels(labels, class_names)
        label_spec = Spec((), labels.dtype, class_names=class_names)
    return elements.pack(features, labels, weights), elements.pack(row_specs(features), label_spec, row_specs(weights))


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


def row_specs(arrays: Element) -> Specs:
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
