"""Rounding batch sizes up with filler examples of weight zero.

TensorFlow's CPU kernels are generated for each shape that they meet, and Poisson batches come in a hundred sizes.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from dsource import nest
from dsource.models.engine.batches import Batch, count, each, with_blanks
from dsource.models.engine.objective import runs_in_python


def obeys_weights(loss: Any, batch: Batch) -> bool:
    """Whether a weight of zero surely makes an example's loss zero, and a weight of one changes nothing."""
    if any(map(nest.is_nested, (loss, batch.y, batch.weight))) or batch.y is None or runs_in_python(loss):
        return False
    if isinstance(loss, keras.Loss):
        return type(loss).__call__ is keras.Loss.__call__ and loss.reduction != "mean_with_sample_weight"
    return loss is not None  # Keras wraps a name or a function in a Loss of its own.


def padded(batch: Batch, expected_size: int) -> tuple[Any, Any, Any]:
    """Sizes spread by the root of the expected one, so a multiple of about that leaves a handful."""
    multiple = 2 ** int(math.log2(expected_size) / 2)
    size = count(batch)
    fillers = -size % multiple
    weight = tf.ones([size], keras.config.floatx()) if batch.weight is None else batch.weight
    # Copies of the last example, since a vocabulary or a loss may refuse zeros. An empty batch gets none.
    rows = tf.minimum(tf.range(size + fillers), size - 1)
    x, y = each(lambda part: tf.gather(part, rows), (batch.x, batch.y))
    return x, y, with_blanks(weight, fillers)
