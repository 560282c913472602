"""The private names of Keras that only `models` needs."""

import keras
import numpy as np
from keras import layers

from dsource.nest import Element

LOOKUPS = (layers.StringLookup, layers.IntegerLookup)


def is_validation_in_fit(evaluate_options: dict[str, object]) -> bool:
    return bool(evaluate_options.get("_use_cached_eval_dataset"))


def base_weight(layer: keras.Layer) -> keras.Variable:
    """Return the kernel or the table of a layer with LoRA, without the factors' product."""
    return layer._embeddings if isinstance(layer, layers.Embedding) else layer._kernel


def lookup_of(layer: keras.Layer) -> keras.Layer:
    """Return the layer that holds a TextVectorization's vocabulary, or any other layer itself."""
    if isinstance(layer, layers.TextVectorization):
        return layer._lookup_layer
    return layer


def tokens_of(layer: keras.layers.TextVectorization, texts: Element) -> list[list[bytes]]:
    """Return each text's tokens, as the layer would look them up."""
    tokens = layer._preprocess(texts)
    if hasattr(tokens, "to_list"):
        return tokens.to_list()
    return tokens.numpy().reshape(len(texts), -1).tolist()


def learnt_statistics(layer: keras.Layer) -> list[Element] | None:
    """Return what one of Keras' layers holds that its constructor was not given, or None if there is nothing."""
    if isinstance(layer, LOOKUPS):
        if layer._has_input_vocabulary or not layer.lookup_table.size():
            return None
        return layer.get_vocabulary(include_special_tokens=False)
    if isinstance(layer, layers.Normalization) and layer.input_mean is None and layer.built:
        mean, variance = layer.adapt_mean.numpy(), layer.adapt_variance.numpy()
        if mean.any() or (variance != 1).any():
            return [mean.tolist(), variance.tolist()]
    if isinstance(layer, layers.Discretization) and np.size(getattr(layer, "summary", 0)) > 1:
        return np.asarray(layer.summary).tolist()
    return None
