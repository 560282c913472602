"""A Keras model on the TensorFlow backend."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from dsource import elements, keras_compat, nest
from dsource.models.forward_backward import ForwardBackward
from dsource.modes import Mode
from dsource.nest import Batch, Element
from dsource.pipeline.python.batches import Batches, PyDatasetBatches, RegeneratedBatches
from dsource.profiling.consumers.keras_model import KerasConsumer
from dsource.profiling.probes.tfdata.stand_in import instant_dataset
from dsource.profiling.reports.profile import StepParts

_SECONDS_FOR_A_PART = 0.08


class TensorFlowConsumer(KerasConsumer):
    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        self.prefetch_advice = (
            f'End a tf.data pipeline with .apply(tf.data.experimental.prefetch_to_device("/{device}")). It must be '
            "the last stage, and fit adds more for class_weight: yield (x, y, sample_weight) instead."
        )

    def step(self, batch: Batch) -> None:
        strategy = self.model.distribute_strategy
        if strategy.num_replicas_in_sync > 1:
            self._run(batch, shared_out(batch, strategy))
            return
        with tf.device(self.device):
            self._run(batch, batch)

    def _run(self, batch: Batch, for_replicas: Element) -> None:
        self.step_function(batch)([for_replicas] if self.mode is Mode.INFER else iter([for_replicas]))

    def traced(self, function: Callable[..., Element]) -> Callable[..., Element]:
        return tf.function(function, autograph=False)

    def build(self, batch: Batch) -> None:
        # As in `fit`: without a strategy, tracing the step builds everything.
        if keras_compat.own_strategy(self.model):
            with self.model.distribute_strategy.scope():
                keras_compat.build_for_training(self.model, batch)

    def synchronize(self) -> None:
        tf.test.experimental.sync_devices()

    def on_host(self, batch: Batch) -> Element:
        def convert(leaf: Element) -> Element:
            if elements.is_scipy_sparse(leaf):
                return keras_compat.scipy_to_tf_sparse(leaf)
            if isinstance(leaf, np.ndarray):
                return tf.constant(leaf)
            return leaf

        with tf.device("cpu:0"):
            return nest.map_structure(convert, batch)

    def uncopied(self, batch: Batch) -> Element:
        # An eager tensor keeps each copy that was made of it. A new tensor on the same memory has none.
        with tf.device("cpu:0"):
            return nest.map_structure(tf.identity, batch)

    def place(self, batch: Batch) -> Element:
        with tf.device(self.device):
            return nest.map_structure(lambda leaf: leaf if leaf.dtype == tf.string else tf.identity(leaf), batch)

    def is_placed(self, batch: Batch) -> bool:
        places = [getattr(leaf, "backing_device", "").lower() for leaf in nest.flatten(batch)]
        return all(place.endswith(self.device) for place in places)

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        if isinstance(batches, tf.data.Dataset):
            return batches
        if isinstance(batches, Batches) and isinstance(batches.original, tf.data.Dataset):
            return batches.original  # One whose stages cannot be seen. A detour through Python would slow it.
        if not isinstance(batches, PyDatasetBatches):
            return _prefetched(batches)
        # `fit` calls `on_epoch_end` after the last step. On the prefetching thread, it would slow the steps before.
        dataset = _prefetched(RegeneratedBatches(batches.epoch_without_end_hook).unconverted())

        def epoch() -> Iterator[Element]:
            iterator = iter(dataset)
            while (optional := iterator.get_next_as_optional()).has_value():
                yield optional.get_value()
            batches.original.on_epoch_end()

        return RegeneratedBatches(epoch).unconverted()

    def instant_feed(self, batches: Iterable[Element]) -> tf.data.Dataset:
        return instant_dataset()

    def fetch(self, iterator: Iterator[Element]) -> Element:
        if not isinstance(iterator, tf.data.Iterator):
            return next(iterator)
        optional = iterator.get_next_as_optional()
        if not optional.has_value():
            raise StopIteration
        return optional.get_value()

    def split_step(self, batch: Batch, step_ms: float) -> StepParts | None:
        """Time each part of a stock train step alone, and scale them to add up to `step_ms`."""
        model = self.model
        variables, jit_compile = model.trainable_variables, bool(model.jit_compile)
        is_stock = self.mode is Mode.TRAIN and type(model).train_step is keras.Model.train_step
        if not is_stock or model.run_eagerly or not variables or model.distribute_strategy.num_replicas_in_sync > 1:
            return None
        options = {"training": True} if keras_compat.takes_training(model) else {}

        def loss(batch: Batch) -> tf.Tensor:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            return model.compute_loss(x, y, model(x, **options), weight)

        passes = ForwardBackward(loss, input_gradients=False, variables=variables, jit_compile=jit_compile)
        update = tf.function(
            lambda gradients: model.optimizer.apply(gradients, variables), autograph=False, jit_compile=jit_compile
        )
        with tf.device(self.device):
            value, saved = passes.forward(batch)
            one = tf.ones_like(value)
            gradients = [gradient for gradient, _ in passes.backward(saved, one).variables]
            forward = self._seconds(lambda: passes.forward(batch))
            backward = self._seconds(lambda: passes.backward(saved, one))
            updating = self._seconds(lambda: update(gradients))
        scale = step_ms / (forward + backward + updating)
        return StepParts(forward=forward * scale, backward=backward * scale, update=updating * scale)

    def _seconds(self, run: Callable[[], object]) -> float:
        run()
        times: list[float] = []
        while sum(times) < _SECONDS_FOR_A_PART:
            self.synchronize()
            start = time.perf_counter()
            run()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def _prefetched(batches: Iterable[Element]) -> tf.data.Dataset:
    return keras_compat.python_batches_as_dataset(batches, elements.peek(batches), _of_any_size)


def _of_any_size(spec: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(spec, tf.TensorSpec):
        return tf.TensorSpec([None] * spec.shape.rank, spec.dtype)
    return spec


def shared_out(batch: Batch, strategy: tf.distribute.Strategy) -> Element:
    """Return the batch divided among the strategy's replicas."""
    share = math.ceil((elements.batch_length(batch) or 0) / strategy.num_replicas_in_sync)

    def part(context: tf.distribute.experimental.ValueContext) -> Element:
        start = context.replica_id_in_sync_group * share
        return nest.map_structure(lambda leaf: leaf[start : start + share], batch)

    return strategy.experimental_distribute_values_from_function(part)
