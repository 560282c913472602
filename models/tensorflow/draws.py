"""Secret draws as ops. Each asks Python anew when it runs, so no trace, seed or variable can repeat one."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dsource.models.step.recipe import SecretDraws
from dsource.models.tensorflow.batches import Size

Shapes = Sequence[Sequence[int]]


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
    size = sum(map(math.prod, shapes))

    def draw() -> tuple[np.ndarray, np.ndarray, np.float32]:
        bits = secret.noise_key()
        return bits[:1], bits[1:], np.float32(stddev())

    key, counter, scale = tf.numpy_function(draw, [], [tf.uint64, tf.uint64, tf.float32])
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.constant([(size + 1) // 2], tf.int64),
        key=tf.ensure_shape(key, [1]),
        counter=tf.ensure_shape(counter, [2]),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int64,
    )
    uniform = (tf.abs(tf.cast(words, tf.float32)) + 1) * 2.0**-63
    radius = tf.sqrt(tf.abs(2 * tf.math.log(uniform))) * tf.ensure_shape(scale, [])
    angle = tf.cast(tf.bitwise.bitwise_and(words, 2**24 - 1), tf.float32) * (2 * math.pi / 2**24)
    flat = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], axis=0)
    return split(flat[:size], shapes)


def split(flat: tf.Tensor, shapes: Shapes) -> list[tf.Tensor]:
    parts = tf.split(flat, [math.prod(shape) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def microbatch_ids(secret: SecretDraws, examples: Size, microbatches: int) -> tf.Tensor:
    ids = tf.numpy_function(lambda count: secret.microbatch_ids(int(count), microbatches), [examples], tf.int32)
    return tf.ensure_shape(ids, [None])


def example_seeds(secret: SecretDraws, examples: Size) -> tf.Tensor:
    seeds = tf.numpy_function(lambda count: secret.example_seeds(int(count)), [examples], tf.int64)
    return tf.ensure_shape(seeds, [None, 2])
