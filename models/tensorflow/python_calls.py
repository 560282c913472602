"""Calling a loss's Python functions from a graph, and getting their errors back."""

import contextlib
import re
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.nest import Element

_Function = Callable[[np.ndarray, np.ndarray], np.ndarray]
_OWN_MESSAGE = re.compile(r"(?s)DsourceError: (.*?)(?:\nTraceback|\n\nTraceback|\]\n|\n\t \[\[)")


def losses_from_python(
    value: _Function | None, gradient: _Function, scores: Element, labels: Element, *, axes: slice, joins_mapped: bool
) -> tf.Tensor:
    """Return the losses, which have these axes of the scores, with `gradient` as their derivative.

    `joins_mapped` has no effect here: the engine runs a Python loss on the whole batch before it maps anything.
    """
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise DsourceError(
            "XLA cannot compile a loss that runs in Python. Compile with jit_compile=False, "
            "or wrap the network in PerExampleModel or ForwardBackward, which compile around the loss."
        )
    labels = tf.convert_to_tensor(labels)

    @tf.custom_gradient
    def losses(scores: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        if value is None:
            values = tf.zeros(tf.shape(scores)[axes], scores.dtype)
        else:
            values = tf.numpy_function(value, [scores, labels], scores.dtype)

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            rows = tf.numpy_function(gradient, [scores, labels], scores.dtype)
            upstream = tf.convert_to_tensor(upstream)
            padding = tf.ones(tf.rank(scores) - tf.rank(upstream), tf.int32)
            scaled = rows * tf.reshape(upstream, tf.concat([tf.shape(upstream), padding], 0))
            return tf.ensure_shape(scaled, scores.shape)

        return tf.ensure_shape(values, scores.shape[axes]), backward

    return losses(scores)


@contextlib.contextmanager
def own_errors_unwrapped() -> Iterator[None]:
    """Raise what a Python loss or a check in a pipeline says, which TensorFlow wraps in pages of its own."""
    try:
        yield
    except tf.errors.OpError as error:
        own = _OWN_MESSAGE.search(error.message)
        if own is None:
            raise
        raise DsourceError(own[1].strip()) from error
