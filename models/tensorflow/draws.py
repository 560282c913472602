"""Secret draws as ops. Each asks Python anew when it runs, so no trace, seed or variable can repeat one."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dsource.models.step.recipe import SecretDraws
from dsource.models.tensorflow.batches import Size

Shapes = Sequence[Sequence[int]]
# Rows of 64 bytes can be split off a tensor without a copy.
_ROW = 16


def noise_like(secret: SecretDraws, shapes: Shapes, stddev: Callable[[], float]) -> list[tf.Tensor]:
    """Return independent float32 Gaussian noise of each shape. `stddev` is read whenever the ops run."""
    if tf.config.list_logical_devices("GPU"):
        return noise_on_device(secret, shapes, stddev)
    return noise_on_host(secret, shapes, stddev)


def noise_on_host(secret: SecretDraws, shapes: Shapes, stddev: Callable[[], float]) -> list[tf.Tensor]:
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()

    def draw() -> list[np.ndarray]:
        parts = np.split(secret.noise(ends[-1], stddev()), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    parts = tf.nest.flatten(tf.numpy_function(draw, [], [tf.float32] * len(shapes)))
    for part, shape in zip(parts, shapes, strict=True):
        part.set_shape(shape)
    return parts


def noise_on_device(secret: SecretDraws, shapes: Shapes, stddev: Callable[[], float]) -> list[tf.Tensor]:
    """Do the host's Box–Muller transform in ops, so that only a key and a counter cross to an accelerator."""
    size = noise_size(shapes)

    def draw() -> tuple[np.ndarray, np.ndarray, np.float32]:
        bits = secret.noise_key()
        return bits[:1], bits[1:], np.float32(stddev())

    key, counter, scale = tf.numpy_function(draw, [], [tf.uint64, tf.uint64, tf.float32])
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.constant([size // 2], tf.int64),
        key=tf.ensure_shape(key, [1]),
        counter=tf.ensure_shape(counter, [2]),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int64,
    )
    uniform = (tf.abs(tf.cast(words, tf.float32)) + 1) * 2.0**-63
    radius = tf.sqrt(tf.abs(2 * tf.math.log(uniform))) * tf.ensure_shape(scale, [])
    angle = tf.cast(tf.bitwise.bitwise_and(words, 2**24 - 1), tf.float32) * (2 * math.pi / 2**24)
    flat = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], axis=0)
    return split(flat, shapes)


def noise_size(shapes: Shapes) -> int:
    """Return how many values `split` takes, which is a few more than the shapes hold."""
    return _ROW * sum(map(_rows, shapes))


def split(flat: tf.Tensor, shapes: Shapes) -> list[tf.Tensor]:
    """Return a tensor of each shape. No value is in two of them."""
    parts = []
    for rows, shape in zip(tf.split(tf.reshape(flat, [-1, _ROW]), list(map(_rows, shapes))), shapes, strict=True):
        size = math.prod(shape)
        if size % _ROW:
            rows = tf.slice(tf.reshape(rows, [-1]), [0], [size])
        parts.append(tf.reshape(rows, shape))
    return parts


def _rows(shape: Sequence[int]) -> int:
    return math.ceil(math.prod(shape) / _ROW)


def microbatch_ids(secret: SecretDraws, examples: Size, microbatches: int) -> tf.Tensor:
    ids = tf.numpy_function(lambda count: secret.microbatch_ids(int(count), microbatches), [examples], tf.int32)
    return tf.ensure_shape(ids, [None])


def example_seeds(secret: SecretDraws, examples: Size) -> tf.Tensor:
    seeds = tf.numpy_function(lambda count: secret.example_seeds(int(count)), [examples], tf.int64)
    return tf.ensure_shape(seeds, [None, 2])
