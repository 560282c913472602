"""One mode of the data as the batches that a Keras step takes."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Self

import keras
import tensorflow as tf

from dsource import DsourceError, Spec, elements, nest
from dsource.inputs import Inputs
from dsource.nest import Element
from dsource.pipeline import lengths

_OWN_MESSAGE = re.compile(r"(?s)DsourceError: (.*?)(?:\nTraceback|\n\nTraceback|\]\n|\n\t \[\[)")


@dataclasses.dataclass(frozen=True)
class Feed:
    dataset: tf.data.Dataset
    steps: int | None  # where an epoch is cut, or None to read to the data's end
    expected_steps: int | None
    is_endless: bool

    @property
    def is_unlabelled(self) -> bool:
        return elements.unpack(self.dataset.element_spec)[1] is None

    def for_network(self, network: keras.Model) -> Self:
        """Return the feed with prefetching, and with a check that its labels are classes of the network."""
        dataset = self.dataset
        classes = _class_count(network)
        if classes and not self.is_unlabelled:
            dataset = _with_checked_labels(dataset, classes)
        return dataclasses.replace(self, dataset=dataset.prefetch(tf.data.AUTOTUNE))


def make_feed(inputs: Inputs, data: Iterable[Element], batch_size: int, steps: int | None) -> Feed:
    """Return `data` in batches, unread. It is the copy in `inputs` or, for real training, what that is a copy of."""
    dataset = data
    if not elements.is_tf_dataset(data):
        # Keras takes a generator for one epoch only, and a Dataset for any number.
        specs = keras.tree.lists_to_tuples(inputs.inferred_spec(batched=inputs.is_batched))
        dataset = tf.data.Dataset.from_generator(
            lambda: map(keras.tree.lists_to_tuples, data), output_signature=nest.map_structure(_tensor_spec, specs)
        )
    if not inputs.is_batched:
        dataset = tf.data.Dataset.batch(dataset, batch_size)
    count = _batches_in_epoch(inputs, batch_size)
    is_endless = lengths.is_endless(inputs.root)
    if is_endless:
        steps = steps or count
    return Feed(dataset, steps, steps or count, is_endless and not steps)


@contextlib.contextmanager
def own_errors_unwrapped() -> Iterator[None]:
    """Raise what a Python loss or the label check says, which TensorFlow wraps in pages of its own."""
    try:
        yield
    except tf.errors.OpError as error:
        own = _OWN_MESSAGE.search(error.message)
        if own is None:
            raise
        raise DsourceError(own[1].strip()) from error


def _batches_in_epoch(inputs: Inputs, batch_size: int) -> int | None:
    count = lengths.finite_length(inputs.root)
    if count and inputs.is_batched:
        return count
    examples = count or inputs.declared_length()
    if not examples:
        return None
    if inputs.is_batched:
        batch_size = elements.batch_length(inputs.peek()[0]) or 1
    return math.ceil(examples / batch_size)


def _tensor_spec(spec: Spec) -> tf.TensorSpec:
    if spec.dtype.kind in "OSU":
        return tf.TensorSpec(spec.shape, tf.string)
    return tf.TensorSpec(spec.shape, spec.dtype)


def _class_count(network: keras.Model) -> int | None:
    """Return the number of outputs, if the loss takes every label as the number of one."""
    outputs = list(getattr(network, "outputs", None) or ())
    if not isinstance(network.loss, keras.losses.SparseCategoricalCrossentropy) or len(outputs) != 1:
        return None
    options = network.loss.get_config()
    if options["ignore_class"] is not None or options.get("axis", -1) != -1:
        return None
    return outputs[0].shape[-1]


def _with_checked_labels(dataset: tf.data.Dataset, classes: int) -> tf.data.Dataset:
    """On a GPU and under XLA, a class number that is out of range gives NaN or zero and no error."""
    message = (
        f"A label is outside the classes of the model, 0 to {classes - 1}. "
        "Fix the label, or declare every class with Spec(class_names=...)."
    )

    @tf.autograph.experimental.do_not_convert
    def check(*element: Element) -> Element:
        labels = tf.cast(nest.flatten(elements.unpack(element)[1])[0], "float64")
        is_class = (labels >= 0) & (labels < classes) & (labels == tf.round(labels))
        tf.debugging.Assert(tf.reduce_all(is_class), [f"DsourceError: {message}"])
        return element

    return dataset.map(check)
