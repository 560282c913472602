"""Making a network with BatchNormalization fit for per-example gradients."""

import math
from typing import Literal

import keras
from keras import layers

from dsource import DsourceError, keras_compat

# Of Wu and He's GroupNormalization (ECCV 2018).
_MOST_GROUPS = 32


def without_batch_statistics(network: keras.Model, how: Literal["auto", "freeze", "replace"] = "auto") -> keras.Model:
    """Return the network with no layer that normalizes by the batch. Call it before wrapping or compiling.

    `freeze` keeps each BatchNormalization with the statistics that it has, which suits a pretrained network.
    `replace` puts GroupNormalization in its place, in a new model that shares all other layers. `auto` freezes the
    layers that have learnt statistics and replaces the others.
    """
    if how not in ("auto", "freeze", "replace"):
        raise DsourceError(f"how is 'auto', 'freeze' or 'replace', not {how!r}.")
    found = _batch_normalizations(network)
    replaced = [layer for layer in found if how == "replace" or (how == "auto" and not _has_learnt(layer))]
    if replaced:
        network = _with_group_normalization(network, replaced)
    for layer in _batch_normalizations(network):
        layer.trainable = False
    return network


def _batch_normalizations(network: keras.Model) -> list[keras.Layer]:
    return [layer for layer in keras_compat.all_layers(network) if isinstance(layer, layers.BatchNormalization)]


def _has_learnt(layer: keras.Layer) -> bool:
    return layer.built and bool(layer.moving_mean.numpy().any() or (layer.moving_variance.numpy() != 1).any())


def _with_group_normalization(network: keras.Model, replaced: list[keras.Layer]) -> keras.Model:
    def swapped(layer: keras.Layer) -> keras.Layer:
        if not any(layer is own for own in replaced):
            return layer
        channels = layer.moving_mean.shape[0]
        # In a group of one value, as after a Dense layer, nothing would be left.
        groups = math.gcd(channels, _MOST_GROUPS) if layer.input_spec.ndim > 2 else 1
        options = {"epsilon": layer.epsilon, "center": layer.center, "scale": layer.scale}
        return layers.GroupNormalization(groups, layer.axis, **options, name=layer.name, dtype=layer.dtype_policy)

    if keras_compat.functional_graph(network) is not None:
        network = keras.models.clone_model(network, clone_function=swapped, recursive=True)
    left = [layer.name for layer in _batch_normalizations(network) if any(layer is own for own in replaced)]
    if left:
        raise DsourceError(
            f"{left[0]!r} cannot be replaced, since it is not in the graph of a built Sequential or functional model. "
            "Write GroupNormalization in its place there, or pass how='freeze'."
        )
    return network
