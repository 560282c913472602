"""Layers without weights that split text, look tokens up or hash them, in a batched pass.

Their ops size tensors by the data of the whole batch, so no probe could show that they treat examples apart. Keras' own
encoders are known to, and take the batch at once. Any other layer that splits text gets one example at a time.
"""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from dsource import keras_compat
from dsource.models.step.uneven import hides_padding
from dsource.models.tensorflow.batches import leaves, map_leaves, specs_of
from dsource.models.tensorflow.graphs import SIZED_BY_DATA, is_random, kept_apart, map_examples, trace, with_nested
from dsource.nest import Element

_ENCODERS = (
    *(layers.StringLookup, layers.IntegerLookup, layers.Hashing, layers.HashedCrossing),
    *(layers.CategoryEncoding, layers.Discretization),
)
_ON_EACH_STRING = {
    *("Placeholder", "Const", "Identity", "StringLower", "StringUpper", "StringStrip", "StringJoin", "AddV2", "Add"),
    *("StaticRegexReplace", "RegexReplace", "UnicodeTranscode", "Substr"),
}


def is_encoder(layer: keras.Layer) -> bool:
    """Return whether the layer is one of Keras' own that encode each row, or each entry, by itself."""
    return type(layer) in _ENCODERS and not layer.sparse


def may_split_text(layer: keras.Layer) -> bool:
    """Return whether the layer is a leaf without weights. The layers inside another are judged one by one."""
    if type(layer) is layers.TextVectorization:
        return True
    return len(keras_compat.all_layers(layer)) == 1 and not layer.weights


def call_apart(layer: keras.Layer, call: Callable[..., Element], *arguments: Element, **options: Element) -> Element:
    """Call the layer, and vouch for its ops if each row of the output can only come from that row of the input."""
    is_plain_call = len(arguments) == 1 and not any(map(tf.is_tensor, leaves(options)))
    if not is_plain_call or not all(isinstance(leaf, tf.Tensor) and leaf.shape.rank for leaf in leaves(arguments)):
        return call(*arguments, **options)
    (inputs,) = arguments
    if is_encoder(layer) or (_splits_texts_apart(layer, inputs) and not _pads_to_longest(layer)):
        with kept_apart():
            outputs = call(inputs, **options)
        # The checks do see this op, and so an encoder that took a vector of examples for a single row.
        return tf.identity(outputs)
    if any(tensor.dtype == tf.string for tensor in leaves(inputs)):
        return _call_on_each_text(lambda texts: call(texts, **options), inputs)
    return call(inputs, **options)


def harmless_padder(model: keras.Layer) -> keras.Layer | None:
    """Return a first layer that pads texts to the batch's longest, if the layers after it are known to mask that."""
    if type(model) is not keras.Sequential or len(model.layers) < 2:
        return None
    first, *others = model.layers
    if _pads_to_longest(first) and hides_padding(others):
        return first
    return None


def call_padder(layer: keras.Layer, call: Callable[..., tf.Tensor], texts: tf.Tensor) -> tf.Tensor:
    """Call the `harmless_padder` on the whole batch."""
    if not _splits_texts_apart(layer, texts):
        return call(texts)
    with kept_apart():
        # One more zero keeps a batch of empty texts from failing, as no single text may decide that.
        return tf.pad(call(texts), [[0, 0], [0, 1]])


def _pads_to_longest(layer: keras.Layer) -> bool:
    if type(layer) is not layers.TextVectorization:
        return False
    settings = keras_compat.text_settings(layer)
    return settings.output_mode == "int" and not settings.output_sequence_length


def _splits_texts_apart(layer: keras.Layer, texts: tf.Tensor) -> bool:
    """Return whether the layer is a TextVectorization in which no text affects another's tokens."""
    if type(layer) is not layers.TextVectorization:
        return False
    settings = keras_compat.text_settings(layer)
    if not settings.is_dense or settings.split not in ("whitespace", "character"):
        return False
    if not callable(settings.standardize):
        return True
    graph = trace(settings.standardize, specs_of(texts)).graph
    return all(op.type in _ON_EACH_STRING for op in graph.get_operations())


def _call_on_each_text(call: Callable[[Element], Element], texts: Element) -> Element:
    """Loop over the examples if the layer needs it, and gives each a row of fixed shape."""
    one = trace(call, specs_of(texts, 1))
    ops, rows = list(with_nested(one.graph.get_operations())), leaves(one.structured_outputs)
    is_fixed = all(isinstance(row, tf.Tensor) and row.shape.rank and row.shape[1:].is_fully_defined() for row in rows)
    if not is_fixed or any(map(is_random, ops)) or not any(op.type in SIZED_BY_DATA for op in ops):
        return call(texts)
    with kept_apart():
        outputs = map_examples(one, texts, vectorize=False)
    return map_leaves(tf.identity, outputs)
