"""A source's mode as the batches that `fit` takes."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from dsource import DataSource, Mode, elements, nest
from dsource.infer import infer_spec


@dataclasses.dataclass(frozen=True)
class Feed:
    dataset: tf.data.Dataset
    steps: int | None
    """Where an epoch is cut, or None to read to the data's end."""
    expected_steps: int | None
    is_endless: bool

    @property
    def is_unlabelled(self) -> bool:
        return elements.unpack(self.dataset.element_spec)[1] is None


def make_feed(source: DataSource, mode: Mode, batch_size: int, network: keras.Model, steps: int | None) -> Feed:
    data = source.get_inputs(mode, batch_size)
    is_batched = source._is_batched(mode, batch_size, data)
    dataset = data if elements.is_tf_dataset(data) else _from_python(data, is_batched)
    if not is_batched:
        dataset = dataset.batch(batch_size)
    count = int(dataset.cardinality())
    is_endless = count == tf.data.INFINITE_CARDINALITY or _is_endless_py_dataset(data)
    if count < 0 and (length := source.get_epoch_length(mode)):
        count = math.ceil(length / (elements.batch_length(elements.peek(dataset)[0]) or 1))
    elif count < 0 and is_batched:
        count = getattr(data, "num_batches", None) or count
    steps = steps or (count if is_endless and count > 0 else None)
    dataset = _with_checked_labels(dataset, network).prefetch(tf.data.AUTOTUNE)
    return Feed(dataset, steps, steps or (count if count > 0 else None), is_endless and steps is None)


def _is_endless_py_dataset(data: Any) -> bool:
    return elements.is_py_dataset(getattr(data, "original", None)) and data.num_batches is None


def _from_python(data: Any, is_batched: bool) -> tf.data.Dataset:
    """Keras takes a generator for one epoch only, and a Dataset for any number."""
    signature = nest.map_structure(
        lambda spec: tf.TensorSpec(spec.shape, tf.string if spec.dtype.kind in "OSU" else spec.dtype),
        keras.tree.lists_to_tuples(infer_spec(data, batched=is_batched)),
    )
    return tf.data.Dataset.from_generator(
        lambda: (keras.tree.lists_to_tuples(elements.to_numpy(element)) for element in data), output_signature=signature
    )


def _with_checked_labels(dataset: tf.data.Dataset, network: keras.Model) -> tf.data.Dataset:
    """On a GPU and under XLA, a class number that is out of range gives NaN or zero and no error."""
    outputs = list(getattr(network, "outputs", None) or ())
    if not isinstance(network.loss, keras.losses.SparseCategoricalCrossentropy) or len(outputs) != 1:
        return dataset
    options, classes = network.loss.get_config(), outputs[0].shape[-1]
    if options["ignore_class"] is not None or options["axis"] != -1 or classes is None:
        return dataset
    if elements.unpack(dataset.element_spec)[1] is None:
        return dataset
    message = (
        f"A label is outside the classes of the model, 0 to {classes - 1}. "
        "Fix the label, or declare every class with Spec(class_names=...)."
    )

    @tf.autograph.experimental.do_not_convert
    def check(*element: Any) -> Any:
        labels = tf.cast(nest.flatten(elements.unpack(element)[1])[0], "float64")
        is_class = (labels >= 0) & (labels < classes) & (labels == tf.round(labels))
        tf.debugging.Assert(tf.reduce_all(is_class), [f"DsourceError: {message}"])
        return element

    return dataset.map(check)
