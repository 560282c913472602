"""Every private name of Keras that dsource uses, and so every difference between its versions.

Each function says what is wanted and imports Keras itself, so importing this file costs nothing. One whose private
part a newer Keras lacks raises MissingPartError, so that its caller can go on without it or say why it cannot.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import inspect
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf

# The module that defines `keras.Model`, for a hook that must wait until it is imported.
MODEL_MODULE = "keras.src.models.model"
# Likewise for `PyDataset`, and for `ImageDataGenerator` and its flows.
PY_DATASET_MODULE = "keras.src.trainers.data_adapters.py_dataset_adapter"
LEGACY_IMAGE_MODULE = "keras.src.legacy.preprocessing.image"

# What `compile` takes as `loss`: a name, a function or a `keras.Loss`, or a nest of them.
LossArgument: TypeAlias = Any
Config: TypeAlias = dict[str, Any]
Logs: TypeAlias = dict[str, Element]
StepFunction: TypeAlias = Callable[[Element], Logs]
# For each step: the number of its first batch, in later versions that of its last, and the iterator that it reads.
EpochSteps: TypeAlias = Iterator[tuple[Any, ...]]


class MissingPartError(DsourceError):
    """The installed Keras lacks a private part."""

    def __init__(self, part: str) -> None:
        version = sys.modules["keras"].__version__
        super().__init__(
            f"dsource needs a private part of Keras that version {version} lacks ({part}). "
            "It is tested with Keras 3.10 to 3.16: install one of those, or upgrade dsource."
        )


@contextmanager
def _private_parts() -> Iterator[None]:
    """Raise MissingPartError for a name that this very file fails to find. It also serves as a decorator."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        *_, innermost = traceback.extract_tb(error.__traceback__)
        if innermost.filename != __file__ or "keras" not in sys.modules:
            raise
        raise MissingPartError(str(error).partition(" (")[0]) from error


# Layers, variables and tensors


def type_name(value: object) -> str:
    """Return the name of its class for a message, which says so if that is one of Keras 2."""
    if any(base.__module__.startswith("tf_keras.") for base in type(value).__mro__):
        return f"{type(value).__name__} of Keras 2 (tf_keras); dsource needs Keras 3"
    return type(value).__name__


@_private_parts()
def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model itself, then every layer in it at any depth."""
    return model._flatten_layers()


@_private_parts()
def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's weights without those of the layers in it. A layer that is built frozen lists some twice."""
    variables = [*layer._trainable_variables, *layer._non_trainable_variables]
    return list({id(variable): variable for variable in variables}.values())


@_private_parts()
def takes_training(model: keras.Layer) -> bool:
    return model._call_has_training_arg


def functional_graph(model: keras.Layer) -> keras.Function | None:
    """Return the graph of a functional or built sequential model."""
    import keras

    graph = getattr(model, "_functional", None) or model
    if isinstance(graph, keras.Function):
        return graph
    return None


def ignoring_other_keys(inputs: Element) -> Element:
    """Return a functional model's `inputs` in the form that makes it ignore the other entries of a dict."""
    from keras.src.models import functional

    if hasattr(functional, "_match_expected_structure") or not isinstance(inputs, dict):
        return inputs
    # Older versions would pair the entries by position, but pick a list of inputs by name.
    if all(getattr(tensor, "name", None) == key for key, tensor in inputs.items()):
        return list(inputs.values())
    return inputs


@_private_parts()
def leading_operations(model: keras.Model) -> list[tuple[keras.Operation, Callable[[Element], Element]]]:
    """Return the operations that a model's only input goes through before any branch, each with a call of it."""
    graph = functional_graph(model)
    if graph is None or len(graph.inputs) != 1:
        return []

    def call(node: Any, value: Element) -> Element:
        arguments, options = node.arguments.fill_in({id(node.input_tensors[0]): value})
        return node.operation(*arguments, **options)

    nodes = [node for level in graph._nodes_by_depth.values() for node in level]
    chain: list[tuple[keras.Operation, Callable[[Element], Element]]] = []
    tensor = graph.inputs[0]
    while True:
        readers = [node for node in nodes if any(taken is tensor for taken in node.input_tensors)]
        if len(readers) != 1 or len(readers[0].input_tensors) != 1 or len(readers[0].outputs) != 1:
            return chain
        chain.append((readers[0].operation, functools.partial(call, readers[0])))
        tensor = readers[0].outputs[0]


def producing_layer(tensor: keras.KerasTensor | None) -> keras.Operation | None:
    """Return the layer or operation that made a symbolic tensor."""
    return getattr(getattr(tensor, "_keras_history", None), "operation", None)


def pass_inputs_unchanged(layer: keras.Layer) -> None:
    """Stop Keras from converting or checking the arguments of the layer's calls."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


@_private_parts()
def seed_generators(model: keras.Layer) -> list[keras.random.SeedGenerator]:
    return [generator for layer in all_layers(model) for generator in layer._seed_generators]


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def check_seed_states(model: keras.Layer) -> None:
    """Raise unless `is_seed_state` knows the model's generators. Private training must replace their draws."""
    if not all(is_seed_state(generator.state) for generator in seed_generators(model)):
        raise MissingPartError("the name of a seed generator's state")


@contextmanager
def without_cudnn(model: keras.Layer) -> Iterator[None]:
    """Inside the block, LSTM and GRU layers are made of ordinary ops on a GPU too."""
    settings = [(layer, layer.use_cudnn) for layer in all_layers(model) if getattr(layer, "use_cudnn", False)]
    for layer, _ in settings:
        layer.use_cudnn = False
    try:
        yield
    finally:
        for layer, setting in settings:
            layer.use_cudnn = setting


def has_stock_loop(layer: keras.Layer) -> bool:
    """Return whether it is a recurrent layer that runs its cell over the steps as Keras' own do."""
    from keras import layers

    loop = getattr(type(layer), "inner_loop", None)
    return any(loop is stock.inner_loop for stock in (layers.RNN, layers.LSTM, layers.GRU))


def dropout_masks(cell: keras.Layer, change: Callable[[Element], Element]) -> AbstractContextManager[None]:
    """Change the masks that a recurrent cell has drawn for this sequence, and return a block in which it uses those."""
    masks = []
    for part in all_layers(cell) if hasattr(cell, "_flatten_layers") else ():
        for name in ("_dropout_mask", "_recurrent_dropout_mask"):
            drawn = vars(part).get(name)
            if isinstance(drawn, list):
                masks.append((vars(part), name, drawn, [change(mask) for mask in drawn]))
            elif drawn is not None:
                masks.append((vars(part), name, drawn, change(drawn)))

    @contextmanager
    def in_use() -> Iterator[None]:
        for attributes, name, _, changed in masks:
            attributes[name] = changed
        try:
            yield
        finally:
            for attributes, name, drawn, _ in masks:
                attributes[name] = drawn

    return in_use()


def forget_dropout_masks(model: keras.Layer) -> None:
    """Drop the masks that recurrent cells keep if a call fails halfway. The next call would use them."""
    for layer in all_layers(model):
        if hasattr(layer, "reset_recurrent_dropout_mask"):
            layer.reset_dropout_mask()
            layer.reset_recurrent_dropout_mask()


class TextSettings(NamedTuple):
    standardize: str | Callable[[Element], Element] | None
    split: str | Callable[[Element], Element] | None
    output_mode: str
    output_sequence_length: int | None
    is_dense: bool


@_private_parts()
def text_settings(layer: keras.layers.TextVectorization) -> TextSettings:
    """Return the layer's settings. Its `get_config` would copy the vocabulary, and hide a function behind its name."""
    is_dense = not layer._ragged and not layer._lookup_layer.sparse
    return TextSettings(layer._standardize, layer._split, layer._output_mode, layer._output_sequence_length, is_dense)


@_private_parts()
def stored_value(variable: keras.Variable) -> Element:
    """Return the backend's own variable, whatever scope is active."""
    return variable._value


@_private_parts()
def store_value(variable: keras.Variable, value: Element) -> None:
    """Assign a tensor that is known to have the variable's shape and type, without the cost of checking that."""
    variable._direct_assign(value)


@_private_parts()
def tracker_class() -> type:
    """Return the class of the object in which a layer lists its variables, layers and metrics."""
    from keras.src.utils.tracking import Tracker

    return Tracker


@_private_parts()
def get_mask(tensor: Element) -> Element:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


@_private_parts()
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


@_private_parts()
def compiled_loss(model: keras.Model) -> CompiledLoss | None:
    if getattr(model, "loss", None) is None:
        return None
    loss = model._compile_loss
    return CompiledLoss(loss._user_loss, loss._user_loss_weights, loss.output_names)


@_private_parts()
def compile_arguments(model: keras.Model) -> Config:
    """Return the arguments of the last `compile` as objects. `get_compile_config` would lose unregistered ones."""
    return {**model._compile_config.config, "optimizer": model.optimizer}


@_private_parts()
def require_compiled(model: keras.Model, method_name: str) -> None:
    model._assert_compile_called(method_name)


@_private_parts()
def track_losses(model: keras.Model, total: Element, of_outputs: Sequence[Element], weights: Element = None) -> None:
    """Add to the logged `loss`, and to each output's own loss if there are several."""
    model._loss_tracker.update_state(total, weights)
    if of_outputs:
        for metric, values in zip(model._compile_loss.metrics, of_outputs, strict=True):
            metric.update_state(values, weights)


@_private_parts()
def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


@_private_parts()
def builtin_loss_function(loss: keras.Loss) -> tuple[object, Config]:
    """Return the function that one of Keras' own loss classes calls, and its options. Other losses give None."""
    from keras.src.losses.losses import LossFunctionWrapper

    if isinstance(loss, LossFunctionWrapper) and type(loss).__module__.startswith("keras."):
        return loss.fn, loss._fn_kwargs
    return None, {}


@_private_parts()
def reduce_loss(loss: keras.Loss, values: Element, sample_weight: Element, mask: Element) -> Element:
    """Mask, weight and reduce the values as `loss` would its own."""
    from keras.src.losses.loss import reduce_weighted_values

    return reduce_weighted_values(values, sample_weight, mask, loss.reduction, loss.dtype)


@_private_parts()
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
            self._flat_losses: list[Any] = [
                paired._replace(loss=functools.partial(self._part, paired.loss)) for paired in self._flat_losses
            ]

        @property
        def metrics(self) -> list[None]:
            return [None] * len(self._flat_losses)

        def _part(self, loss: keras.Loss, y: Element, output: Element, weight: Element) -> Element:
            self.parts.append(keras.ops.cast(evaluate(loss, y, output, weight), self.dtype))
            return self.parts[-1]

        def _call_loss(self, loss: Callable[..., Element], *arguments: Element) -> Element:
            return loss(*arguments[:3])  # Later versions of Keras would turn a DsourceError into their own.

        def total_and_parts(self, y: Element, outputs: Element, weights: Element) -> tuple[Element, list[Element]]:
            self.parts: list[Element] = []
            with _private_parts():
                total = self(y, outputs, weights)
            if total is not None and not self.parts:
                # The total would be the batch's loss, and every example's gradient wrong.
                raise MissingPartError("the list of a compiled model's losses")
            return total, self.parts

    return Paired(compiled.loss, compiled.weights, output_names=compiled.output_names).total_and_parts


@_private_parts()
def is_ready_to_train(model: keras.Model) -> bool:
    """Return whether the layers, loss, metrics and optimizer are all built."""
    parts = [*all_layers(model), model._compile_metrics, model._compile_loss, model.optimizer]
    return all(part.built for part in parts if part is not None)


@_private_parts()
def build_for_training(model: keras.Model, batch: Element) -> None:
    """Build the layers, loss, metrics and optimizer from the shapes of a batch, without running it."""
    model._symbolic_build(data_batch=batch)


@_private_parts()
def build_layers(model: keras.Layer, inputs: Element, *, training: bool) -> None:
    """Create the model's variables from a nest of `KerasTensor`s, without running it."""
    from keras.src.backend import compute_output_spec

    compute_output_spec(model, inputs, training=training)


@_private_parts()
def own_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    """Return the strategy under which a TensorFlow model was made, if any."""
    return model._distribute_strategy


class TensorFlowTrainerHooks:
    """A mixin, to list before `keras.Model`, with hooks into how Keras runs steps on TensorFlow."""

    _jit_compile: bool

    def _adapt_step(self, step: StepFunction) -> tuple[StepFunction, bool]:
        """Return what to run for a train or test step, and whether XLA compiles the whole of it."""
        raise NotImplementedError

    def _step_scope(self, step: StepFunction) -> AbstractContextManager[None]:
        """Return a context to be open whenever the traced step runs."""
        raise NotImplementedError

    def _build_under_strategy(self, batch: Element) -> None:
        """Build the model from one replica's batch, or the spec of it. The strategy's scope is open."""
        raise NotImplementedError

    def _make_function(self, step_function: StepFunction) -> Callable[..., Logs]:
        as_compiled = self._jit_compile
        adapted, self._jit_compile = self._adapt_step(step_function)
        try:
            function = super()._make_function(adapted)  # type: ignore[misc]
        finally:
            self._jit_compile = as_compiled

        @functools.wraps(function)
        def in_scope(iterator: Iterator[Element]) -> Logs:
            with self._step_scope(step_function):
                return function(iterator)

        return in_scope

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
    try:
        from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER
    except ImportError:  # Data can still be read under the default settings.
        return lambda: None

    settings = dict(vars(GLOBAL_STATE_TRACKER))
    for name, value in settings.items():
        if type(value) is list:
            settings[name] = copy.copy(value)
    return lambda: vars(GLOBAL_STATE_TRACKER).update(settings)


@_private_parts()
def is_saving_legacy_h5() -> bool:
    from keras.src.backend.common import global_state

    return bool(global_state.get_global_attribute("use_legacy_config"))


def is_loading_legacy_h5() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name.startswith("load_weights_from_hdf5_group") for frame, _ in frames)


# Data, read as `fit` reads it


@_private_parts()
def are_arrays(data: Element) -> bool:
    """Return whether `fit` would slice every leaf as an array."""
    from keras.src.trainers.data_adapters import array_data_adapter

    return array_data_adapter.can_convert_arrays(data)


@_private_parts()
def split_for_validation(arrays: Element, validation_split: float) -> tuple[Element, Element]:
    from keras.src.trainers.data_adapters import array_slicing

    return array_slicing.train_validation_split(arrays, validation_split)


@_private_parts()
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


@_private_parts()
def class_to_sample_weights(labels: Element, class_weight: Mapping[int, float]) -> Element:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.class_weight_to_sample_weights(labels, class_weight)


class ArrayBatcher:
    """Batches `(x, y, sample_weight)` arrays with Keras' own adapter."""

    @_private_parts()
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
    """Yield one epoch's batches, with the data set's workers and `on_epoch_begin`. The caller calls `on_epoch_end`."""
    with _private_parts():
        from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    # A new adapter for each pass, since one that was left early would start with its stale queue.
    adapter = PyDatasetAdapter(dataset, shuffle=shuffle)
    adapter._epoch = epoch
    try:
        adapter.on_epoch_begin()
        yield from adapter._get_iterator()
        if adapter.enqueuer is not None:
            adapter.enqueuer.stop()
    except GeneratorExit:
        if adapter.enqueuer is not None and not sys.is_finalizing():
            # Stopping raises what the workers met in batches that nobody asked for.
            with suppress(Exception):
                adapter.enqueuer.stop()
        raise


@_private_parts()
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


def is_tensorflow_wanted(*, even_on_other_backends: bool = False) -> bool:
    """Return False if TensorFlow is absent, or if Keras runs on another backend and nothing has imported it."""
    if "tensorflow" in sys.modules:
        return sys.modules["tensorflow"] is not None
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if "keras" in sys.modules:
        backend = sys.modules["keras"].backend.backend()
    return (even_on_other_backends or backend == "tensorflow") and importlib.util.find_spec("tensorflow") is not None


@_private_parts()
def for_every_epoch(batches: Iterable[Element], count: int | None) -> object:
    """Return data that `fit` reads anew in each epoch, of `count` batches if known. A generator would last for one."""
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    class Repeatable(GeneratorDataAdapter):
        num_batches = count

        def get_tf_dataset(self) -> tf.data.Dataset:
            self._first_batches = list(itertools.islice(batches, 2))
            return super().get_tf_dataset()

    adapter = Repeatable(iter([(None,)]))  # It insists on a tuple to start with.
    adapter.generator = lambda: batches
    return adapter


@_private_parts()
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
        return getattr(self.callbacks, "_async_train", True)

    @property
    def is_intercepted(self) -> bool:
        return "_enumerate_iterator" in vars(self._epoch_iterator)

    def intercept_epochs(self, wrap: Callable[[EpochSteps], EpochSteps]) -> None:
        """Pass each epoch's steps through `wrap`."""
        # Weakly, or the cycle would keep the pipeline's threads and buffers alive after `fit`.
        steps = weakref.WeakMethod(self._epoch_iterator._enumerate_iterator)
        self._epoch_iterator._enumerate_iterator = lambda: wrap(steps()())  # type: ignore[misc]


SHOULD_VALIDATE = "keras:Model._should_eval"
SHOULD_SAVE_ON_BATCH = "keras:callbacks.ModelCheckpoint._should_save_on_batch"
SAVE_CHECKPOINT = "keras:callbacks.ModelCheckpoint._save_model"


@_private_parts()
def intercept_all_epochs(
    set_attribute: Callable[[object, str, object], None],
    wrap: Callable[[EpochSteps, int | None, Callable[[], None]], EpochSteps],
) -> None:
    """Pass every pass of `fit`, `evaluate` and `predict` through `wrap(steps, their number, end_epoch)`."""
    from keras.src.trainers.epoch_iterator import EpochIterator

    original = EpochIterator._enumerate_iterator

    def enumerate_steps(iterator: Any) -> EpochSteps:
        batches = iterator.num_batches
        count = -(-batches // iterator.steps_per_execution) if batches and batches > 0 else None
        return wrap(original(iterator), count, iterator.data_adapter.on_epoch_end)

    set_attribute(EpochIterator, "_enumerate_iterator", enumerate_steps)


def take_back_jax_state(model: keras.Model) -> None:
    """Give a model its values again, if its `fit` on JAX was left half way."""
    if getattr(model, "_jax_state", None):
        (getattr(model, "jax_state_sync", None) or model.state_sync)()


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


def _step_behind(train_function: object) -> object:
    """Return the function of one batch inside the `train_function` that Keras makes on TensorFlow, or None."""
    if not inspect.isfunction(train_function):
        return None
    step = inspect.getclosurevars(inspect.unwrap(train_function)).nonlocals.get("one_step_on_data")
    if inspect.isfunction(step):  # Later versions wrap the `tf.function` once more.
        return getattr(step, "__wrapped__", step)
    return step


def has_stock_train_function(model: keras.Model) -> bool:
    """Return whether a TensorFlow model's `train_function` is the one that Keras makes."""
    return _step_behind(model.train_function) is not None


def tracing_counter(model: keras.Model) -> Callable[[], int]:
    """Return a function that counts the traces of the `tf.function` behind `train_function`: 0 if there is none."""
    return getattr(_step_behind(model.train_function), "experimental_get_tracing_count", lambda: 0)


def trace_as_fit_would(model: keras.Model, element_spec: Element) -> None:
    """Prepare a TensorFlow model for batches that are fetched in Python and handed to `train_function`.

    Older versions of Keras fetch inside the graph, and so trace the step once, for the data set's spec. Given
    batches, they would trace it for each batch's own shapes, unless that first trace is there to be reused.
    """
    import tensorflow as tf

    step = _step_behind(model.train_function)
    if step is None or not hasattr(step, "get_concrete_function"):
        return
    fetches_in_python = "get_next_as_optional" in inspect.unwrap(model.train_function).__code__.co_names
    has_optionals = any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(element_spec))
    if not fetches_in_python and not has_optionals:
        step.get_concrete_function(element_spec)


# The JAX backend

# What a step function returns in place of the state if it has assigned the variables. Keras then assigns none.
NO_JAX_STATE: tuple[list[Element], ...] = ([], [], [], [])


class JaxTrainerHooks:
    """A mixin, to list before `keras.Model`, for a `train_step` that takes a batch, compiles itself and assigns."""

    _jit_compile: bool
    train_function: object

    def make_train_function(self: keras.Model, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        as_compiled, self._jit_compile = self._jit_compile, False
        try:
            self.train_function = self._make_function(lambda state, data: (self.train_step(data), NO_JAX_STATE))
        finally:
            self._jit_compile = as_compiled

    def _purge_model_variables(self, *args: bool, **kwargs: bool) -> None:
        """Do nothing. Keras would empty the variables for the length of an epoch, and for good after an error."""

    def _get_jax_state(self: keras.Model, **options: bool) -> Element:
        """Give `evaluate` and `predict` copies. Their steps use up the arrays, so Ctrl-C would leave no weights."""
        import keras

        state = keras.Model._get_jax_state(self, **options)
        if options.get("purge_model_variables") and not options.get("optimizer_variables"):
            return keras.tree.map_structure(keras.ops.copy, state)
        return state


@contextmanager
def forgetting_jax_state(model: keras.Model) -> Iterator[None]:
    """After an interruption, keep Keras from assigning the used-up arrays of its last step to the variables."""
    try:
        yield
    finally:
        model._jax_state = None


@_private_parts()
def jax_state(model: keras.Model, *, optimizer: bool, metrics: bool) -> Element:
    """Return the state that a step function takes: all weights, and the optimizer's and metrics' if asked."""
    return model._get_jax_state(
        trainable_variables=True, non_trainable_variables=True, optimizer_variables=optimizer, metrics_variables=metrics
    )


def jax_state_in_fit(model: keras.Model) -> Mapping[str, Sequence[Element]]:
    """Return the arrays that the latest step of an epoch produced, by kind. It is empty between epochs."""
    return getattr(model, "_jax_state", None) or {}


@_private_parts()
def distribute_jax_batch(batch: Element) -> Element:
    """Lay a batch out over the devices of the current `keras.distribution`."""
    from keras.src.backend.jax import trainer

    if hasattr(trainer, "_distribute_data"):  # Its name in Keras 3.13 and earlier.
        return trainer._distribute_data(batch)
    return trainer._data_to_jax_arrays_on_devices(batch)
