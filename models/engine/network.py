"""Runs a Keras model without changing it, with random draws that follow from a given seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from dsource.models.engine.batches import each, leaves


class Prediction(NamedTuple):
    """A model's outputs, with what Keras attaches to them held as tensors that survive slicing."""

    values: Any
    masks: list[tf.Tensor | None]
    logits: list[tf.Tensor | None]

    @classmethod
    def of(cls, outputs: Any) -> "Prediction":
        found = leaves(outputs)
        logits = [getattr(tensor, "_keras_logits", None) for tensor in found]
        return cls(outputs, [get_keras_mask(tensor) for tensor in found], logits)

    def outputs(self) -> Any:
        for tensor, mask, logits in zip(leaves(self.values), self.masks, self.logits, strict=True):
            set_keras_mask(tensor, mask)
            if logits is not None:
                tensor._keras_logits = logits
        return self.values

    def floats(self) -> list[tf.Tensor]:
        """The tensors that a loss can have a gradient for."""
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
    variables: Sequence[keras.Variable]
    """Those to differentiate."""
    training: bool
    stand_ins: Mapping[int, tf.Variable] = field(default_factory=dict)
    """Read in place of the Keras variables with these ids."""

    def source(self, variable: keras.Variable) -> tf.Variable:
        """The TensorFlow variable that a run on this replica reads."""
        value = self.stand_ins.get(id(variable), variable._value)
        return value._get_on_device_or_primary() if isinstance(value, tf.distribute.DistributedValues) else value

    def sources(self) -> list[tf.Variable]:
        return [self.source(variable) for variable in self.variables]

    def run(self, x: Any, seeds: tf.Tensor | None) -> Run:
        with _Scope(self, tf.zeros([2], tf.int64) if seeds is None else seeds[0]) as scope:
            outputs = self.model(x, training=self.training)
        return Run(Prediction.of(each(tf.convert_to_tensor, outputs)), scope.losses, scope.updates)


def draw_seeds(model: keras.Model, examples: int | tf.Tensor) -> tf.Tensor:
    """A seed for each example, from the model's own generator, so that seeding Keras seeds these too."""
    generators = (generator for layer in model._flatten_layers() for generator in layer._seed_generators)
    seed = tf.cast(keras.random.randint((2,), 0, 2**31 - 1, seed=next(generators, None)), tf.int64)
    if replica := tf.distribute.get_replica_context():
        seed += tf.cast(replica.replica_id_in_sync_group, tf.int64)
    return tf.random.stateless_uniform([examples, 2], seed, 0, 2**31, tf.int64)


class _Scope(keras.StatelessScope):
    def __init__(self, network: Network, seed: tf.Tensor) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.network, self.seed, self.draws = network, seed, 0
        self.graph = tf.compat.v1.get_default_graph()
        self.updates: list[tuple[keras.Variable, tf.Tensor]] = []

    def get_current_value(self, variable: keras.Variable) -> Any:
        if not _is_seed(variable):
            return self.state_mapping.get(id(variable), self.network.source(variable))
        if tf.compat.v1.get_default_graph() is not self.graph:
            # Inside a loop of the model's own, our seed alone would repeat at every step. TensorFlow's draw alone
            # would follow the global seed, which private training must not.
            return (tf.random.uniform([2], 0, 2**31, tf.int64) + self.seed) % 2**31
        self.draws += 1
        return self.seed + tf.constant([0, self.draws], tf.int64)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if _is_seed(variable):
            return
        self.updates.append(update)
        if variable.trainable:
            # After a real assignment, as in SpectralNormalization, the gradient is that of the new value.
            old = tf.convert_to_tensor(self.network.source(variable))
            value = tf.stop_gradient(value) + (old - tf.stop_gradient(old))
        super().add_update((variable, value))


def _is_seed(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"
