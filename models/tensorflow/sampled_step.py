"""What private training needs of TensorFlow: a step traced once for every batch size, and its ties to `fit`."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.framework.ops import EagerTensor

from dsource import nest
from dsource.errors import DsourceError
from dsource.interpreter import collector_paused
from dsource.keras_compat import Logs
from dsource.models.step.recipe import PrivateRecipe, SecretDraws
from dsource.models.tensorflow.batches import slice_rows, specs_of
from dsource.models.tensorflow.draws import Noise, noise_size
from dsource.models.tensorflow.graphs import (
    called_with,
    optimizer_options,
    runs_on_eigen,
    trace,
    with_nested,
)
from dsource.models.tensorflow.kernels import WithOneDnn
from dsource.models.tensorflow.precision import full_float32
from dsource.models.tensorflow.trainer import Trainer
from dsource.nest import Batch, Element

# Less is drawn in the time that waking another thread takes.
_WORTH_A_THREAD = 2**14
# With this expected size, one sample in 3,000 is empty.
_HARDLY_EVER_EMPTY = 8
# Optimizing a graph of more ops in full takes seconds, for a step that is no faster.
_MANY_OPS = 2000
_SLOW_OPTIMIZERS = {
    "constant_folding": RewriterConfig.OFF,
    "shape_optimization": RewriterConfig.OFF,
    "arithmetic_optimization": RewriterConfig.OFF,
    "loop_optimization": RewriterConfig.OFF,
    "memory_optimization": RewriterConfig.NO_MEM_OPT,
}
_Step = Callable[[Element, Noise], Logs]


class _NoiseAhead:
    """Draws the next step's noise on another thread, while this step runs. Each draw is handed out at most once."""

    def __init__(self, draws: SecretDraws, size: int) -> None:
        self._draws, self._size = draws, size
        self._process: int | None = None
        self._drawn: list[tf.Tensor] = []

    @contextlib.contextmanager
    def for_step(self) -> Iterator[tf.Tensor]:
        if self._size < _WORTH_A_THREAD:
            yield self._draw()
            return
        if self._process != os.getpid():
            # A forked process must not use its parent's noise, and does not inherit the thread.
            self._process, self._drawn = os.getpid(), []
            self._thread = ThreadPoolExecutor(1, "dsource-noise")
        noise = self._drawn.pop() if self._drawn else self._draw()
        upcoming = self._thread.submit(self._draw)
        yield noise
        self._drawn.append(upcoming.result())

    def _draw(self) -> tf.Tensor:
        return _as_tensor(self._draws.noise(self._size))


class SampledStep:
    """One update from one Poisson batch. Whoever calls it enters the step in the ledger first."""

    @staticmethod
    def takes_every_core() -> bool:
        return runs_on_eigen()

    @collector_paused()  # Tracing makes many objects, and none is garbage.
    def __init__(self, model: Trainer, recipe: PrivateRecipe, first_batch: Batch, key: object) -> None:
        self.key = key  # What the graph was made for.
        self._model, self._shapes, self._noise_multiplier = model, _example_shapes(first_batch), math.nan
        self._recipe = replace(recipe, noise_multiplier=lambda: self._noise_multiplier)
        self._noise_size = noise_size([variable.shape for variable in model.trainable_variables])
        self._noise = _NoiseAhead(recipe.draws, self._noise_size)
        _keep_freed_memory()
        self._at_most = _usual_limit(model, recipe)
        self._for_any: _Step = lambda batch, noise: self._step(batch, noise, None)
        self._for_usual: _Step = lambda batch, noise: self._step(batch, noise, self._at_most)
        self._options = optimizer_options(meta_optimizer_iterations=RewriterConfig.ONE)
        if not model.run_eagerly:
            self._for_any = tf.function(self._for_any, autograph=False, reduce_retracing=True)
            self._for_usual = self._traced_for(first_batch)

    def _traced_for(self, first_batch: Batch) -> _Step:
        """Trace the step for examples like these. The result skips TensorFlow's slow check of its arguments."""

        def step(parts: list[tf.Tensor], noise: Noise) -> Logs:
            return self._step(nest.pack_as(first_batch, parts), noise, self._at_most)

        noise_spec = Noise(tf.TensorSpec([self._noise_size]), tf.TensorSpec([2]))
        traced = trace(step, specs_of(nest.flatten(first_batch)), noise_spec)
        if len(list(with_nested(traced.graph.get_operations()))) > _MANY_OPS:
            self._options = optimizer_options(meta_optimizer_iterations=RewriterConfig.ONE, **_SLOW_OPTIMIZERS)
        if self._at_most and self._model._brings_kernels(first_batch, self._recipe):
            faster = WithOneDnn(traced)
            return lambda batch, noise: faster([*nest.flatten(batch), *noise])
        return lambda batch, noise: traced._call_flat([*nest.flatten(batch), *noise], traced.captured_inputs)

    def __call__(self, batch: Batch, noise_multiplier: float) -> Logs:
        self._noise_multiplier = noise_multiplier
        # The first graph saves a look-up. The other function traces again if, say, sequences are of another length.
        function = self._for_usual if self._is_usual(batch) else self._for_any
        tensors = nest.map_structure(_as_tensor, batch)
        grid = _as_tensor(np.array(self._recipe.grid(self._noise_size)))
        with full_float32(), called_with(self._options), self._noise.for_step() as cells:
            return function(tensors, Noise(cells if noise_multiplier else tf.zeros_like(cells), grid))

    def _is_usual(self, batch: Batch) -> bool:
        if self._at_most and not 0 < len(nest.flatten(batch)[0]) <= self._at_most:
            return False
        return _example_shapes(batch) == self._shapes

    def _step(self, batch: Batch, noise: Noise, at_most: int | None) -> Logs:
        strategy = self._model.distribute_strategy

        def own_part(replica: tf.distribute.experimental.ValueContext) -> Element:
            """Split the one sample among the replicas, whose parts may be empty."""
            size = tf.shape(nest.flatten(batch)[0])[0]
            place, replicas = replica.replica_id_in_sync_group, replica.num_replicas_in_sync
            return slice_rows(batch, size * place // replicas, size * (place + 1) // replicas)

        @tf.autograph.experimental.do_not_convert
        def on_replica(part: Element) -> Logs:
            return self._model._take_step(part, self._recipe, noise, at_most)

        parts = batch
        if strategy.num_replicas_in_sync > 1:
            parts = strategy.experimental_distribute_values_from_function(own_part)
        logs = strategy.run(on_replica, args=(parts,))
        return {name: strategy.experimental_local_results(value)[0] for name, value in logs.items()}


def _as_tensor(array: np.ndarray) -> tf.Tensor:
    """Do what `tf.constant` does, without its first copy. Nothing writes to a step's arrays afterwards."""
    return EagerTensor(array, "")


def _keep_freed_memory() -> None:
    """Make the C library keep the blocks that a step frees, instead of fetching them page by page in the next one.

    glibc keeps blocks up to the size of the largest that it has freed, if that is under 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def _usual_limit(model: Trainer, recipe: PrivateRecipe) -> int | None:
    """Return a size that a sample hardly ever passes, or None if samples, or replicas' parts, may well be empty."""
    expected, multiple = recipe.expected_size or 0, recipe.size_multiple
    if expected < _HARDLY_EVER_EMPTY or not multiple or model.distribute_strategy.num_replicas_in_sync > 1:
        return None
    return math.ceil((expected + 6 * math.sqrt(expected)) / multiple) * multiple


def _example_shapes(batch: Batch) -> list[object]:
    return [(part.shape[1:], part.dtype) for part in nest.flatten(batch)]


def as_train_function(take_steps: Callable[[Iterator[Element]], Logs]) -> Callable[..., Element]:
    """Return the function itself, which already has the form of a `train_function`."""
    return take_steps


def epoch_for_keras(batches: Callable[[], Iterator[Element]], first_batch: Batch, steps: int) -> tf.data.Dataset:
    """Return data from which Keras' `fit` learns an epoch's length and shapes. No step is taken on it."""
    specs = nest.flatten(specs_of(first_batch))

    @tf.autograph.experimental.do_not_convert
    def draw(_: tf.Tensor) -> Element:
        parts = tf.numpy_function(lambda: nest.flatten(next(batches())), [], [spec.dtype for spec in specs])
        return nest.pack_as(first_batch, map(tf.ensure_shape, nest.flatten(parts), (spec.shape for spec in specs)))

    # `from_generator` would make the C library give freed memory back at once, which slows every later step.
    return tf.data.Dataset.range(steps).map(draw)


def check_private_devices(model: Trainer) -> None:
    """Refuse a strategy under which the steps would not be the ones that the ledger describes."""
    strategy = model.distribute_strategy
    is_default = strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
    if not is_default and type(strategy) not in (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy):
        name = type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        raise DsourceError(
            f"PrivateModel cannot keep its guarantee under {name}: it needs one process to draw "
            "each batch, add the noise once and count the steps. Use MirroredStrategy, or no strategy."
        )


class CheckpointText(tf.train.experimental.PythonState):
    """As an attribute of a model, it puts a text into TensorFlow's checkpoints, and takes it out again."""

    def __init__(self, save: Callable[[], str], restore: Callable[[str | bytes], None]) -> None:
        self._save, self._restore = save, restore

    def serialize(self) -> str:
        return self._save()

    def deserialize(self, string_value: str | bytes) -> None:
        self._restore(string_value)
