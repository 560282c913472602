"""Every private name of Keras that dsource uses, and so every difference between its versions.

Each function says what is wanted and imports Keras itself, so importing this file costs nothing.
"""

from __future__ import annotations

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from dsource import nest
from dsource.nest import Element

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf

# The module that defines `keras.Model`, for a hook that must wait until it is imported.
MODEL_MODULE = "keras.src.models.model"

# What `compile` takes as `loss`: a name, a function or a `keras.Loss`, or a nest of them.
LossArgument: TypeAlias = Any
Config: TypeAlias = dict[str, Any]
Logs: TypeAlias = dict[str, Element]
StepFunction: TypeAlias = Callable[[Element], Logs]
# For each step: the numbers of its first and last batch, and the iterator that it reads.
EpochSteps: TypeAlias = Iterator[tuple[int, int, Any]]


# Layers, variables and tensors


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model itself, then every layer in it at any depth."""
    return model._flatten_layers()


def takes_training(model: keras.Layer) -> bool:
    return model._call_has_training_arg


def functional_graph(model: keras.Layer) -> keras.Function | None:
    """Return the graph of a functional or built sequential model."""
    import keras

    graph = getattr(model, "_functional", None) or model
    if isinstance(graph, keras.Function):
        return graph
    return None


def producing_layer(tensor: keras.KerasTensor | None) -> keras.Operation | None:
    """Return the layer or operation that made a symbolic tensor."""
    return getattr(getattr(tensor, "_keras_history", None), "operation", None)


def pass_inputs_unchanged(layer: keras.Layer) -> None:
    """Stop Keras from converting or checking the arguments of the layer's calls."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def seed_generators(model: keras.Layer) -> list[keras.random.SeedGenerator]:
    return [generator for layer in all_layers(model) for generator in layer._seed_generators]


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def stored_value(variable: keras.Variable) -> Element:
    """Return the backend's own variable, whatever scope is active."""
    return variable._value


def tracker_class() -> type:
    """Return the class of the object in which a layer lists its variables, layers and metrics."""
    from keras.src.utils.tracking import Tracker

    return Tracker


def get_mask(tensor: Element) -> Element:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def set_mask(tensor: Element, mask: Element) -> None:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)


def get_logits(probabilities: Element) -> Element:
    """Return the logits that a softmax or sigmoid left on its output for the loss, or None."""
    return getattr(probabilities, "_keras_logits", None)


def set_logits(probabilities: Element, logits: Element) -> None:
    probabilities._keras_logits = logits


# Compiling and building


class CompiledLoss(NamedTuple):
    """A loss as `compile` was given it."""

    loss: LossArgument
    weights: Element = None
    output_names: Sequence[str] | None = None


def compiled_loss(model: keras.Model) -> CompiledLoss | None:
    loss = getattr(model, "_compile_loss", None)
    if loss is None:
        return None
    return CompiledLoss(loss._user_loss, loss._user_loss_weights, loss.output_names)


def compile_arguments(model: keras.Model) -> Config:
    """Return the arguments of the last `compile` as objects. `get_compile_config` would lose unregistered ones."""
    return {**model._compile_config.config, "optimizer": model.optimizer}


def require_compiled(model: keras.Model, method_name: str) -> None:
    model._assert_compile_called(method_name)


def track_losses(model: keras.Model, total: Element, of_outputs: Sequence[Element]) -> None:
    """Add to the logged `loss`, and to each output's own loss if there are several."""
    model._loss_tracker.update_state(total)
    if of_outputs:
        for metric, values in zip(model._compile_loss.metrics, of_outputs, strict=True):
            metric.update_state(values)


def builtin_loss_function(loss: keras.Loss) -> tuple[object, Config]:
    """Return the function that one of Keras' own loss classes calls, and its options. Other losses give None."""
    from keras.src.losses.losses import LossFunctionWrapper

    if isinstance(loss, LossFunctionWrapper) and type(loss).__module__.startswith("keras."):
        return loss.fn, loss._fn_kwargs
    return None, {}


def reduce_loss(loss: keras.Loss, values: Element, sample_weight: Element, mask: Element) -> Element:
    """Mask, weight and reduce the values as `loss` would its own."""
    from keras.src.losses.loss import reduce_weighted_values

    return reduce_weighted_values(values, sample_weight, mask, loss.reduction, loss.dtype)


def pair_losses(
    compiled: CompiledLoss,
    evaluate: Callable[[keras.Loss, Element, Element, Element], Element],
    build_scope: Callable[[], AbstractContextManager[object]],
) -> Callable[[Element, Element, Element], tuple[Element, list[Element]]]:
    """Return a function from labels, outputs and weights to the total loss and each output's part of it.

    Keras pairs each loss with its labels, output and weights, and `evaluate` takes the place of calling it.
    """
    import keras
    from keras.src.trainers.compile_utils import CompileLoss

    class Paired(CompileLoss):
        def build(self, y_true: Element, y_pred: Element) -> None:
            with build_scope():
                super().build(y_true, y_pred)

        @property
        def metrics(self) -> list[None]:
            return [None] * len(self._flat_losses)

        def _call_loss(self, loss: keras.Loss, y: Element, output: Element, weight: Element, name: str) -> Element:
            self.parts.append(keras.ops.cast(evaluate(loss, y, output, weight), self.dtype))
            return self.parts[-1]

        def total_and_parts(self, y: Element, outputs: Element, weights: Element) -> tuple[Element, list[Element]]:
            self.parts: list[Element] = []
            return self(y, outputs, weights), self.parts

    return Paired(compiled.loss, compiled.weights, output_names=compiled.output_names).total_and_parts


def is_ready_to_train(model: keras.Model) -> bool:
    """Return whether the layers, loss, metrics and optimizer are all built."""
    return not any(model._get_unbuilt_components())


def build_for_training(model: keras.Model, batch: Element) -> None:
    """Build the layers, loss, metrics and optimizer from the shapes of a batch, without running it."""
    model._symbolic_build(data_batch=batch)


def build_layers(model: keras.Layer, inputs: Element, *, training: bool) -> None:
    """Create the model's variables from a nest of `KerasTensor`s, without running it."""
    from keras.src.backend import compute_output_spec

    compute_output_spec(model, inputs, training=training)


def own_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    """Return the strategy under which a TensorFlow model was made, if any."""
    return model._distribute_strategy


class TensorFlowTrainerHooks:
    """A mixin, to list before `keras.Model`, with two hooks into how Keras runs steps on TensorFlow."""

    _jit_compile: bool

    def _adapt_step(self, step: StepFunction) -> tuple[StepFunction, bool]:
        """Return what to run for a train or test step, and whether XLA compiles the whole of it."""
        raise NotImplementedError

    def _build_under_strategy(self, batch: Element) -> None:
        """Build the model from one replica's batch, or the spec of it. The strategy's scope is open."""
        raise NotImplementedError

    def _make_function(self, step_function: StepFunction) -> Callable[..., Logs]:
        as_compiled = self._jit_compile
        step_function, self._jit_compile = self._adapt_step(step_function)
        try:
            return super()._make_function(step_function)  # type: ignore[misc]
        finally:
            self._jit_compile = as_compiled

    def _maybe_symbolic_build(self: keras.Model, iterator: Any = None, data_batch: Element = None) -> None:
        # Keras averages the replicas' first batches to learn their shapes, which fails for uneven or remote ones.
        if own_strategy(self) is None:
            return
        if iterator is not None:
            specs = iterator._distributed_dataset.element_spec
            data_batch = nest.map_structure(lambda spec: getattr(spec, "_value_specs", [spec])[0], specs)
        with self.distribute_strategy.scope():
            self._build_under_strategy(data_batch)


# Keras' global state


def settings_of_this_thread() -> Callable[[], None]:
    """Return a function that gives another thread this one's dtype policy and other settings."""
    from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER

    settings = dict(vars(GLOBAL_STATE_TRACKER))
    for name, value in settings.items():
        if type(value) is list:
            settings[name] = copy.copy(value)
    return lambda: vars(GLOBAL_STATE_TRACKER).update(settings)


def is_saving_legacy_h5() -> bool:
    from keras.src.backend.common import global_state

    return bool(global_state.get_global_attribute("use_legacy_config"))


# Data, read as `fit` reads it


def are_arrays(data: Element) -> bool:
    """Return whether `fit` would slice every leaf as an array."""
    from keras.src.trainers.data_adapters import array_data_adapter

    return array_data_adapter.can_convert_arrays(data)


def split_for_validation(arrays: Element, validation_split: float) -> tuple[Element, Element]:
    from keras.src.trainers.data_adapters import array_slicing

    return array_slicing.train_validation_split(arrays, validation_split)


def row_reader(arrays: Element, *, backend: str | None = None) -> Callable[[Sequence[int] | np.ndarray], Element]:
    """Return a function that takes rows of every array, as NumPy.

    Ragged tensors stay ragged, unless `backend="numpy"` has Keras convert the arrays first.
    """
    from keras.src.trainers.data_adapters import array_slicing

    sliceables = array_slicing.convert_to_sliceable(arrays, target_backend=backend)

    def take(sliceable: array_slicing.Sliceable, rows: Sequence[int] | np.ndarray) -> Element:
        if backend is None and isinstance(sliceable, array_slicing.TensorflowRaggedSliceable):
            return sliceable[rows]
        return sliceable.convert_to_numpy(sliceable[rows])

    return lambda rows: nest.map_structure(lambda sliceable: take(sliceable, rows), sliceables)


def class_to_sample_weights(labels: Element, class_weight: Mapping[int, float]) -> Element:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.class_weight_to_sample_weights(labels, class_weight)


class ArrayBatcher:
    """Batches `(x, y, sample_weight)` arrays with Keras' own adapter."""

    def __init__(self, arrays: Element, *, batch_size: int, shuffle: bool | str) -> None:
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

        self._adapter = ArrayDataAdapter(*arrays, batch_size=batch_size, shuffle=shuffle)
        self.num_batches: int = self._adapter.num_batches

    def get_tf_dataset(self) -> tf.data.Dataset:
        return self._adapter.get_tf_dataset()

    def get_numpy_iterator(self) -> Iterator[Element]:
        return iter(self._adapter.get_numpy_iterator())

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()


def py_dataset_epoch(dataset: keras.utils.PyDataset, *, epoch: int, shuffle: bool) -> Iterator[Element]:
    """Yield one epoch's batches, with the data set's workers and epoch hooks."""
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    # A new adapter for each pass, since one that was left early would start with its stale queue.
    adapter = PyDatasetAdapter(dataset, shuffle=shuffle)
    adapter._epoch = epoch
    try:
        adapter.on_epoch_begin()
        yield from adapter._get_iterator()
        adapter.on_epoch_end()
    except GeneratorExit:
        if adapter.enqueuer is not None and not sys.is_finalizing():
            # Stopping raises what the workers met in batches that nobody asked for.
            with suppress(Exception):
                adapter.enqueuer.stop()
        raise


def python_batches_as_dataset(
    batches: Iterable[Element], first: Sequence[Element], adjust_spec: Callable[[tf.TypeSpec], tf.TypeSpec]
) -> tf.data.Dataset:
    """Return the prefetching Dataset through which `fit` reads Python data. Its spec follows the `first` batches."""
    from keras.src.trainers.data_adapters import data_adapter_utils
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    # It insists on a tuple to start with, but then passes on any structure.
    adapter = GeneratorDataAdapter(iter([tuple(first)]))
    adapter.generator = lambda: batches
    adapter._output_signature = nest.map_structure(adjust_spec, data_adapter_utils.get_tensor_spec(first))
    return adapter.get_tf_dataset()


def scipy_to_tf_sparse(matrix: Element) -> tf.SparseTensor:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.scipy_sparse_to_tf_sparse(matrix)


# Inside a running `fit`


class RunningFit:
    """The callback list and the epoch iterator of a call to Keras' own `fit`."""

    def __init__(self, callbacks: keras.callbacks.CallbackList, epoch_iterator: Any) -> None:
        self.callbacks = callbacks
        self._epoch_iterator = epoch_iterator

    @property
    def runs_ahead_of_device(self) -> bool:
        """Whether Keras starts the next step without waiting for the last one's logs."""
        return self.callbacks._async_train

    @property
    def is_intercepted(self) -> bool:
        return "_enumerate_iterator" in vars(self._epoch_iterator)

    def intercept_epochs(self, wrap: Callable[[EpochSteps], EpochSteps]) -> None:
        """Pass each epoch's steps through `wrap`."""
        # Weakly, or the cycle would keep the pipeline's threads and buffers alive after `fit`.
        steps = weakref.WeakMethod(self._epoch_iterator._enumerate_iterator)
        self._epoch_iterator._enumerate_iterator = lambda: wrap(steps()())  # type: ignore[misc]


def running_fit() -> RunningFit | None:
    """Return the nearest `fit` on the stack, if it is Keras' own, which keeps these parts in local variables."""
    import keras

    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "fit":
        frame = frame.f_back
    if frame is None:
        return None
    callbacks, epoch_iterator = frame.f_locals.get("callbacks"), frame.f_locals.get("epoch_iterator")
    if isinstance(callbacks, keras.callbacks.CallbackList) and hasattr(epoch_iterator, "_enumerate_iterator"):
        return RunningFit(callbacks, epoch_iterator)
    return None


def has_stock_train_function(model: keras.Model) -> bool:
    """Return whether a TensorFlow model's `train_function` is the one that Keras makes."""
    code = getattr(model.train_function, "__code__", None)
    return "one_step_on_data" in getattr(code, "co_freevars", ())


def tracing_counter(model: keras.Model) -> Callable[[], int]:
    """Return a function that counts the traces of the `tf.function` behind `train_function`: 0 if there is none."""
    step = None
    if inspect.isfunction(model.train_function):
        step = inspect.getclosurevars(model.train_function).nonlocals.get("one_step_on_data")
    return getattr(getattr(step, "__wrapped__", None), "experimental_get_tracing_count", lambda: 0)


# The JAX backend


def jax_state(model: keras.Model, *, optimizer: bool, metrics: bool) -> Element:
    """Return the state that a step function takes: all weights, and the optimizer's and metrics' if asked."""
    return model._get_jax_state(
        trainable_variables=True, non_trainable_variables=True, optimizer_variables=optimizer, metrics_variables=metrics
    )


def jax_state_in_fit(model: keras.Model) -> Mapping[str, Sequence[Element]]:
    """Return the arrays that the latest step of an epoch produced, by kind. It is empty between epochs."""
    return getattr(model, "_jax_state", None) or {}


def distribute_jax_batch(batch: Element) -> Element:
    """Lay a batch out over the devices of the current `keras.distribution`."""
    from keras.src.backend.jax.trainer import _data_to_jax_arrays_on_devices

    return _data_to_jax_arrays_on_devices(batch)
