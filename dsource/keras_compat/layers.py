"""Layers, their variables, and what Keras notes on tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from dsource.keras_compat.missing import MissingPartError, private_parts
from dsource.nest import Element

if TYPE_CHECKING:
    import keras

# The module that defines `keras.Model`, for a hook that must wait until it is imported.
MODEL_MODULE = "keras.src.models.model"


def type_name(value: object) -> str:
    """Return the name of its class for a message, which says so if that is one of Keras 2."""
    if any(base.__module__.startswith("tf_keras.") for base in type(value).__mro__):
        return f"{type(value).__name__} of Keras 2 (tf_keras); dsource needs Keras 3"
    return type(value).__name__


@private_parts()
def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model itself, then every layer in it at any depth."""
    return model._flatten_layers()


@private_parts()
def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's weights without those of the layers in it. A layer that is built frozen lists some twice."""
    variables = [*layer._trainable_variables, *layer._non_trainable_variables]
    return list({id(variable): variable for variable in variables}.values())


@private_parts()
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


@private_parts()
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


@private_parts()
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


@private_parts()
def text_settings(layer: keras.layers.TextVectorization) -> TextSettings:
    """Return the layer's settings. Its `get_config` would copy the vocabulary, and hide a function behind its name."""
    is_dense = not layer._ragged and not layer._lookup_layer.sparse
    return TextSettings(layer._standardize, layer._split, layer._output_mode, layer._output_sequence_length, is_dense)


@private_parts()
def stored_value(variable: keras.Variable) -> Element:
    """Return the backend's own variable, whatever scope is active."""
    return variable._value


@private_parts()
def store_value(variable: keras.Variable, value: Element) -> None:
    """Assign a tensor that is known to have the variable's shape and type, without the cost of checking that."""
    variable._direct_assign(value)


@private_parts()
def tracker_class() -> type:
    """Return the class of the object in which a layer lists its variables, layers and metrics."""
    from keras.src.utils.tracking import Tracker

    return Tracker


@private_parts()
def get_mask(tensor: Element) -> Element:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


@private_parts()
def set_mask(tensor: Element, mask: Element) -> None:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)


def get_logits(probabilities: Element) -> Element:
    """Return the logits that a softmax or sigmoid left on its output for the loss, or None."""
    return getattr(probabilities, "_keras_logits", None)


def set_logits(probabilities: Element, logits: Element) -> None:
    probabilities._keras_logits = logits
