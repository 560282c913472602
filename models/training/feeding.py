"""One mode of the data as the batches that a Keras step takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from dsource import DsourceError, Spec, elements, keras_compat, nest
from dsource.inputs import Inputs
from dsource.keras_compat import Config
from dsource.nest import Batch, Element
from dsource.pipeline import lengths

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

ClassWeight = Mapping[int, float] | None


@dataclasses.dataclass(frozen=True)
class _NumpyBatches:
    """The data on a backend that needs no tf.data. It can be read any number of times."""

    data: Iterable[Element]
    batch_size: int | None  # if the data comes as single examples
    length: int | None  # in batches, if that is certain
    classes: int | None = None
    class_weight: ClassWeight = None

    def __iter__(self) -> Iterator[Element]:
        batches: Iterator[Element] = map(elements.to_numpy, self.data)
        if self.batch_size:
            batches = _stacked(batches, self.batch_size)
        for batch in batches:
            if self.classes:
                labels = nest.flatten(elements.unpack(batch)[1])[0]
                if not np.isin(labels, np.arange(self.classes)).all():
                    raise DsourceError(_bad_label_message(self.classes))
            yield with_class_weights(batch, self.class_weight)


@dataclasses.dataclass(frozen=True)
class Feed:
    dataset: "tf.data.Dataset | _NumpyBatches"
    steps: int | None  # where an epoch is cut, or None to read to the data's end
    expected_steps: int | None
    is_endless: bool
    is_unlabelled: bool

    def for_network(self, network: "keras.Model") -> Self:
        """Return the feed with prefetching, and with a check that its labels are classes of the network."""
        dataset, classes = self.dataset, None
        if not self.is_unlabelled:
            classes = _class_count(network)
        if isinstance(dataset, _NumpyBatches):  # JAX's step runs on while the next batch is made.
            return dataclasses.replace(self, dataset=dataclasses.replace(dataset, classes=classes))
        import tensorflow as tf

        if classes:
            dataset = _with_checked_labels(dataset, classes)
        return dataclasses.replace(self, dataset=dataset.prefetch(tf.data.AUTOTUNE))

    def read(self) -> Iterator[Element]:
        """Yield the batches of one pass."""
        if isinstance(self.dataset, _NumpyBatches):
            yield from self.dataset
            return
        from dsource.models.backend import own_errors_unwrapped

        with own_errors_unwrapped():
            yield from self.dataset

    def fit_arguments(self, class_weight: ClassWeight) -> Config:
        arguments = {"x": self.dataset, "class_weight": class_weight, "steps_per_epoch": self.steps, "shuffle": False}
        if not isinstance(self.dataset, _NumpyBatches):
            return arguments
        weighted = dataclasses.replace(self.dataset, class_weight=class_weight)
        return arguments | {"x": keras_compat.for_every_epoch(weighted, weighted.length), "class_weight": None}


def make_feed(
    inputs: Inputs, data: Iterable[Element], batch_size: int, steps: int | None, *, for_keras: bool = True
) -> Feed:
    """Return `data` in batches, unread. It is the copy in `inputs` or, for real training, what that is a copy of."""
    count = _batches_in_epoch(inputs, batch_size)
    is_endless = lengths.is_endless(inputs.root)
    if is_endless:
        steps = steps or count
    uses_tf_data = _keras_takes_datasets() if for_keras else elements.is_tf_dataset(data)
    if uses_tf_data:
        dataset = _as_dataset(inputs, data, batch_size)
        labels = elements.unpack(dataset.element_spec)[1]
    else:
        length = lengths.finite_length(inputs.root) and count
        dataset = _NumpyBatches(data, None if inputs.is_batched else batch_size, length)
        labels = elements.unpack(inputs.peek()[0])[1]
    return Feed(dataset, steps, steps or count, is_endless and not steps, is_unlabelled=labels is None)


def _keras_takes_datasets() -> bool:
    import keras

    return keras.backend.backend() == "tensorflow"


def with_class_weights(batch: Batch, class_weight: ClassWeight) -> Element:
    if not class_weight:
        return batch
    import keras

    x, y, weights = elements.unpack(batch)
    if weights is not None:
        raise DsourceError("The script passes fit class_weight for data that has sample weights. Give one of them.")
    return x, y, keras.ops.convert_to_tensor(keras_compat.class_to_sample_weights(y, class_weight))


def _stacked(examples: Iterator[Element], batch_size: int) -> Iterator[Element]:
    def stack(*parts: np.ndarray) -> np.ndarray:
        if len({part.shape for part in parts}) > 1:
            raise DsourceError("The examples differ in shape, so they cannot be batched. Pad them, or yield batches.")
        return np.stack(parts)

    while True:
        group = list(itertools.islice(examples, batch_size))
        if not group:
            return
        yield nest.map_structure(stack, *group)


def _as_dataset(inputs: Inputs, data: Iterable[Element], batch_size: int) -> "tf.data.Dataset":
    import keras
    import tensorflow as tf

    def tensor_spec(spec: Spec) -> tf.TensorSpec:
        if spec.dtype.kind in "OSU":
            return tf.TensorSpec(spec.shape, tf.string)
        return tf.TensorSpec(spec.shape, spec.dtype)

    dataset = data
    if not elements.is_tf_dataset(data):
        # Keras takes a generator for one epoch only, and a Dataset for any number.
        specs = keras.tree.lists_to_tuples(inputs.inferred_spec(batched=inputs.is_batched))
        dataset = tf.data.Dataset.from_generator(
            lambda: map(keras.tree.lists_to_tuples, data), output_signature=nest.map_structure(tensor_spec, specs)
        )
    if not inputs.is_batched:
        dataset = tf.data.Dataset.batch(dataset, batch_size)
    return dataset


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


def _class_count(network: "keras.Model") -> int | None:
    """Return the number of outputs, if the loss takes every label as the number of one."""
    import keras

    outputs = list(getattr(network, "outputs", None) or ())
    if not isinstance(network.loss, keras.losses.SparseCategoricalCrossentropy) or len(outputs) != 1:
        return None
    options = network.loss.get_config()
    if options["ignore_class"] is not None or options.get("axis", -1) != -1:
        return None
    return outputs[0].shape[-1]


def _bad_label_message(classes: int) -> str:
    return (
        f"A label is outside the classes of the model, 0 to {classes - 1}. "
        "Fix the label, or declare every class with Spec(class_names=...)."
    )


def _with_checked_labels(dataset: "tf.data.Dataset", classes: int) -> "tf.data.Dataset":
    """On a GPU and under XLA, a class number that is out of range gives NaN or zero and no error."""
    import tensorflow as tf

    @tf.autograph.experimental.do_not_convert
    def check(*element: Element) -> Element:
        labels = tf.cast(nest.flatten(elements.unpack(element)[1])[0], "float64")
        is_class = (labels >= 0) & (labels < classes) & (labels == tf.round(labels))
        tf.debugging.Assert(tf.reduce_all(is_class), [f"DsourceError: {_bad_label_message(classes)}"])
        return element

    return dataset.map(check)
