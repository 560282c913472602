"""A Keras model on the TensorFlow backend."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

from dsource import elements, nest
from dsource.modes import Mode
from dsource.profiling.consumers.keras_model import KerasConsumer


class TensorFlowConsumer(KerasConsumer):
    def step(self, batch: Any) -> None:
        strategy = self.model.distribute_strategy
        if strategy.num_replicas_in_sync > 1:
            self._run(batch, _shared_out(batch, strategy))
            return
        with tf.device(self.device):
            self._run(batch, batch)

    def _run(self, batch: Any, for_replicas: Any) -> None:
        self.step_function(batch)([for_replicas] if self.mode is Mode.INFER else iter([for_replicas]))

    def build(self, batch: Any) -> None:
        # As in `fit`: without a strategy, tracing the step builds everything.
        if self.model._distribute_strategy:
            with self.model.distribute_strategy.scope():
                self.model._symbolic_build(data_batch=batch)

    def synchronize(self) -> None:
        tf.test.experimental.sync_devices()

    def on_host(self, batch: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if elements.is_scipy_sparse(leaf):
                return data_adapter_utils.scipy_sparse_to_tf_sparse(leaf)
            return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf

        with tf.device("cpu:0"):
            return nest.map_structure(convert, batch)

    def uncopied(self, batch: Any) -> Any:
        """An eager tensor keeps each copy that was made of it. A new tensor on the same memory has none."""
        with tf.device("cpu:0"):
            return nest.map_structure(tf.identity, batch)

    def place(self, batch: Any) -> Any:
        with tf.device(self.device):
            return nest.map_structure(lambda leaf: leaf if leaf.dtype == tf.string else tf.identity(leaf), batch)

    def feed(self, batches: Iterable[Any]) -> Iterable[Any]:
        """`fit` reads Python data through a prefetching Dataset."""
        if isinstance(batches, tf.data.Dataset):
            return batches
        first = elements.peek(batches)
        # It insists on a tuple to start with, but then passes on any structure.
        adapter = GeneratorDataAdapter(iter([tuple(first)]))
        adapter.generator = lambda: batches
        adapter._output_signature = nest.map_structure(_of_any_size, data_adapter_utils.get_tensor_spec(first))
        return adapter.get_tf_dataset()

    def fetch(self, iterator: Any) -> Any:
        optional = iterator.get_next_as_optional()
        if not optional.has_value():
            raise StopIteration
        return optional.get_value()

    def peak_bytes(self) -> int | None:
        return tf.config.experimental.get_memory_info(self.device.upper())["peak"] if "gpu" in self.device else None


def _of_any_size(spec: Any) -> Any:
    return tf.TensorSpec([None] * spec.shape.rank, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _shared_out(batch: Any, strategy: tf.distribute.Strategy) -> Any:
    share = -(-(elements.batch_length(batch) or 0) // strategy.num_replicas_in_sync)

    def part(context: Any) -> Any:
        start = context.replica_id_in_sync_group * share
        return nest.map_structure(lambda leaf: leaf[start : start + share], batch)

    return strategy.experimental_distribute_values_from_function(part)
