"""Applies the rewrites to a model's layers, and takes them off again."""

import contextlib
import functools
from collections.abc import Collection, Iterator

import keras
import tensorflow as tf

from dsource.keras_compat import all_layers, forget_dropout_masks, has_stock_loop
from dsource.models.step.adapters import factors_apart
from dsource.models.step.stand_ins import standing_in
from dsource.models.tensorflow.batches import leaves
from dsource.models.tensorflow.rewrites import convolution, fronts, normalization, probing, recurrent
from dsource.nest import Element


def needs_batch_rewrites(model: keras.Layer, x: Element) -> bool:
    """Return whether `rewritten` may do more for a batched pass than for another."""
    return _has_text(x) or any(has_stock_loop(layer) or fronts.is_encoder(layer) for layer in all_layers(model))


@contextlib.contextmanager
def rewritten(model: keras.Layer, x: Element, *, for_batch: bool, probed: Collection[int]) -> Iterator[None]:
    """Apply the rewrites inside the block. Those `for_batch` need a graph, so eager calls go without them.

    On the probe, `probed` holds the ids of the variables that it differentiates. Otherwise it is empty.
    """
    takes_text, padder = _has_text(x), fronts.harmless_padder(model)
    with contextlib.ExitStack() as undo:
        undo.callback(forget_dropout_masks, model)
        undo.enter_context(factors_apart(model))
        for layer in all_layers(model):
            if convolution.goes_to_xla(layer):
                undo.enter_context(standing_in(layer, "call", convolution.convolve))
            elif normalization.is_frozen(layer):
                undo.enter_context(standing_in(layer, "call", normalization.scale_and_shift))
            elif for_batch and not tf.executing_eagerly():
                if has_stock_loop(layer):
                    undo.enter_context(standing_in(layer, "inner_loop", recurrent.run_cell))
                elif recurrent.slices_its_gates(layer):
                    undo.enter_context(standing_in(layer, "call", recurrent.gru_step))
                elif layer is padder:
                    undo.enter_context(standing_in(layer, "call", fronts.call_padder))
                elif fronts.is_encoder(layer) or (takes_text and layer is not model and fronts.may_split_text(layer)):
                    undo.enter_context(standing_in(layer, "call", fronts.call_apart))
            if probed and layer is padder:
                undo.enter_context(standing_in(layer, "call", probing.repeat_tokens))
            if probed and probing.refuses_unknown_tokens(layer):
                undo.enter_context(standing_in(layer, "call", probing.look_up_known_tokens))
            if probed and probing.has_stored_statistics(layer):
                skip = not any(id(weight) in probed for weight in layer.weights)
                normalize = functools.partial(probing.normalize_each_example, skip=skip)
                undo.enter_context(standing_in(layer, "call", normalize))
        yield


def _has_text(x: Element) -> bool:
    return any(tensor.dtype == tf.string for tensor in leaves(x))
