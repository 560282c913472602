"""Layers with LoRA, run so that each factor is an ordinary weight with a rule of its own.

Keras multiplies the two factors into a whole kernel first. Each example would then need a gradient of that size.
"""

import contextlib
from collections.abc import Callable, Iterator

import keras
from keras import layers, ops

from dsource.keras_compat import all_layers
from dsource.models import keras_parts
from dsource.models.step.stand_ins import standing_in
from dsource.nest import Element


@contextlib.contextmanager
def factors_apart(model: keras.Layer) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in all_layers(model):
            if getattr(layer, "lora_enabled", False) and layer.quantization_mode is None:
                if type(layer).call in (layers.Dense.call, layers.EinsumDense.call):
                    undo.enter_context(standing_in(layer, "call", _multiply))
                elif type(layer).call is layers.Embedding.call:
                    undo.enter_context(standing_in(layer, "call", _look_up))
        yield


def _multiply(layer: keras.Layer, call: Callable[..., Element], inputs: Element, **options: Element) -> Element:
    equation = getattr(layer, "equation", None)
    if equation and not equation.endswith(equation.partition("->")[0][-1]):
        return call(inputs, **options)  # The kernel's last axis, which the second factor makes, is not the output's.

    def times(kernel: keras.Variable) -> Element:
        kernel = ops.cast(kernel, layer.compute_dtype)
        return ops.einsum(equation, inputs, kernel) if equation else ops.matmul(inputs, kernel)

    outputs = times(keras_parts.base_weight(layer)) + _widened(layer, times(layer.lora_kernel_a), layer.lora_kernel_b)
    if layer.bias is not None:
        outputs = ops.add(outputs, layer.bias)
    return outputs if layer.activation is None else layer.activation(outputs)


def _look_up(layer: keras.Layer, _: Callable[..., Element], inputs: Element) -> Element:
    def rows(table: keras.Variable) -> Element:
        return ops.cast(ops.take(table, ops.cast(inputs, "int32"), axis=0), layer.compute_dtype)

    added = _widened(layer, rows(layer.lora_embeddings_a), layer.lora_embeddings_b)
    return rows(keras_parts.base_weight(layer)) + added


def _widened(layer: keras.Layer, narrow: Element, second_factor: keras.Variable) -> Element:
    return ops.matmul(narrow * (layer.lora_alpha / layer.lora_rank), ops.cast(second_factor, layer.compute_dtype))
