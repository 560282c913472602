"""The forward pass: a Keras model run without changing it, and each example's own loss."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import keras
import tensorflow as tf

from dsource import keras_compat
from dsource.keras_compat import CompiledLoss
from dsource.models.step.independence import is_row_wise, runs_in_python
from dsource.models.tensorflow.batches import Batch, Size, leaves, map_leaves, row_count, specs_of
from dsource.models.tensorflow.graphs import CUSTOM_GRADIENT, contains, map_examples, trace
from dsource.models.tensorflow.rewrites.layers import rewritten
from dsource.nest import Element


class Prediction(NamedTuple):
    """A model's outputs, with what Keras attaches to them held as tensors that survive slicing."""

    values: Element
    masks: list[tf.Tensor | None]
    logits: list[tf.Tensor | None]

    @classmethod
    def of(cls, outputs: Element) -> "Prediction":
        tensors = leaves(outputs)
        return cls(outputs, list(map(keras_compat.get_mask, tensors)), list(map(keras_compat.get_logits, tensors)))

    def outputs(self) -> Element:
        """Return the outputs, with their masks and logits attached again."""
        for tensor, mask, logits in zip(leaves(self.values), self.masks, self.logits, strict=True):
            keras_compat.set_mask(tensor, mask)
            if logits is not None:
                keras_compat.set_logits(tensor, logits)
        return self.values

    def floats(self) -> list[tf.Tensor]:
        """Return the tensors that a loss can have a gradient for."""
        return [tensor for tensor in leaves(self) if tensor.dtype.is_floating]


class Run(NamedTuple):
    prediction: Prediction
    penalties: list[tf.Tensor]
    """Activity penalties and other `add_loss` terms."""
    updates: list[tuple[keras.Variable, tf.Tensor]]
    """What the layers tried to assign."""


@dataclass(frozen=True)
class Network:
    model: keras.Model
    variables: list[keras.Variable]
    """Those to differentiate."""
    training: bool
    stand_ins: Mapping[int, tf.Variable] = field(default_factory=dict)
    """Read in place of the Keras variables with these ids."""
    for_batch: bool = False
    """Whether recurrent layers and fronts are rewritten for a batched pass."""
    is_private: bool = False

    @property
    def is_large(self) -> bool:
        """Whether tracing and optimizing its graph takes seconds."""
        return len(self.model.weights) > 64

    def source(self, variable: keras.Variable) -> tf.Variable:
        """Return the TensorFlow variable that a run on this replica reads."""
        value = self.stand_ins.get(id(variable), keras_compat.stored_value(variable))
        if isinstance(value, tf.distribute.DistributedValues):
            return value._get_on_device_or_primary()
        return value

    def run(self, x: Element, seeds: tf.Tensor | None) -> Run:
        """Call the model, with random draws that follow from the first of the seeds."""
        if seeds is None:
            seeds = tf.zeros([1, 2], tf.int64)
        # cuDNN's one op cannot be vectorized, and refuses the masks of the probe's examples and of blank ones.
        with (
            keras_compat.without_cudnn(self.model),
            rewritten(self.model, x, for_batch=self.for_batch, probed=self.stand_ins.keys()),
            _Scope(self, seeds[0]) as scope,
        ):
            outputs = self.model(x, training=self.training)
        return Run(Prediction.of(map_leaves(tf.convert_to_tensor, outputs)), scope.losses, scope.updates)

    def draw_seeds(self, examples: Size) -> tf.Tensor:
        """Return a seed for each example, from the model's own generator, so that seeding Keras seeds these too."""
        generator = next(iter(keras_compat.seed_generators(self.model)), None)
        seed = tf.cast(keras.random.randint((2,), 0, 2**31 - 1, seed=generator), tf.int64)
        replica = tf.distribute.get_replica_context()
        if replica:
            seed += tf.cast(replica.replica_id_in_sync_group, tf.int64)
        return tf.random.stateless_uniform([examples, 2], seed, 0, 2**31, tf.int64)


class _Scope(keras.StatelessScope):
    def __init__(self, network: Network, seed: tf.Tensor) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.network, self.seed, self.draws = network, seed, 0
        self.graph = tf.compat.v1.get_default_graph()
        self.updates: list[tuple[keras.Variable, tf.Tensor]] = []

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        if not keras_compat.is_seed_state(variable):
            return self.state_mapping.get(id(variable), self.network.source(variable))
        if tf.compat.v1.get_default_graph() is not self.graph:
            # Inside a loop of the model's own, our seed alone would repeat at every step. TensorFlow's draw alone
            # would follow the global seed, which private training must not.
            return (tf.random.uniform([2], 0, 2**31, tf.int64) + self.seed) % 2**31
        self.draws += 1
        return self.seed + tf.constant([0, self.draws], tf.int64)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if keras_compat.is_seed_state(variable):
            return
        self.updates.append(update)
        if variable.trainable:
            # After a real assignment, as in SpectralNormalization, the gradient is that of the new value.
            old = tf.convert_to_tensor(self.network.source(variable))
            value = tf.stop_gradient(value) + (old - tf.stop_gradient(old))
        super().add_update((variable, value))


Objective = Callable[[Batch, Prediction], list[tf.Tensor]]
"""Returns tensors of shape (examples,): the loss to differentiate, then any parts of it to report."""


def given_gradients(batch: Batch, prediction: Prediction) -> list[tf.Tensor]:
    """Return a loss of zero whose gradients with respect to the prediction are the tensors in `batch.y`."""
    total = tf.zeros([row_count(batch)])
    for tensor, gradient in zip(prediction.floats(), batch.y, strict=True):
        product = tf.cast(tensor, gradient.dtype) * gradient
        total += tf.cast(tf.reduce_sum(product, list(range(1, product.shape.rank))), total.dtype)
    return [total - tf.stop_gradient(total)]


def keras_objective(compiled: CompiledLoss) -> Objective:
    """Return the objective that gives each example the loss that Keras would, in a batch of that example alone."""
    total_and_parts = keras_compat.pair_losses(compiled, _example_losses, tf.init_scope)

    def objective(batch: Batch, prediction: Prediction) -> list[tf.Tensor]:
        if compiled.loss is None:
            return [tf.zeros([row_count(batch)], keras.config.floatx())]
        with _as_one_replica():
            total, parts = total_and_parts(batch.y, prediction.outputs(), batch.weight)
        if len(parts) > 1:
            return [total, *parts]
        return [total]

    return objective


def _example_losses(loss: keras.Loss, labels: Element, outputs: Element, weight: Element) -> tf.Tensor:
    if not is_row_wise(loss, outputs.shape.rank if tf.is_tensor(outputs) else 0):
        # It may reduce or normalize across the batch.
        return _each_alone(lambda y, own, w: loss(y, own.outputs(), w), labels, Prediction.of(outputs), weight)
    arguments = labels, outputs
    if not runs_in_python(loss):  # NumPy code indexes with labels, so there they keep their dtype.
        arguments = map_leaves(lambda tensor: keras.ops.convert_to_tensor(tensor, loss.dtype), arguments)
    values = loss.call(*arguments)
    masks = leaves([keras_compat.get_mask(outputs), keras_compat.get_mask(values)])
    if masks or values.shape.rank != 1 or loss.reduction == "mean_with_sample_weight":
        mask = masks[0] & masks[-1] if masks else None
        return _each_alone(lambda *row: keras_compat.reduce_loss(loss, *row), values, weight, mask)
    if weight is None:
        return values
    return values * tf.cast(tf.reshape(weight, tf.shape(values)), values.dtype)


def _each_alone(function: Callable[..., tf.Tensor], *arguments: Element) -> tf.Tensor:
    """Return, for each example, the sum of what `function` gives for a batch of that example alone."""

    def total(example: Element) -> tf.Tensor:
        return tf.reduce_sum(function(*example))[None]

    if leaves(arguments)[0].shape[0] == 1:
        return total(arguments)
    traced = trace(total, specs_of(arguments, 1))
    # vectorized_map drops custom gradients without a word.
    return map_examples(traced, arguments, vectorize=not contains(traced.graph, CUSTOM_GRADIENT))


@contextlib.contextmanager
def _as_one_replica() -> Iterator[None]:
    """Hide the strategy from the graph being traced, or Keras would divide losses by the number of replicas."""
    graph = tf.compat.v1.get_default_graph()
    stack, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = stack
