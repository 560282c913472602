"""Secret draws as ops. Each asks Python anew when it runs, so no trace, seed or variable can repeat one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsource.models.privacy.randomness import ANGLE_PER_INT32, UNIT_PER_WORD, Randomness, gaussian

Shapes = Sequence[Sequence[int]]


def noise_like(randomness: Randomness, shapes: Shapes, stddev: Callable[[], float]) -> list[Any]:
    """Independent float32 Gaussian noise of each shape. `stddev` is read whenever the ops run."""
    draw = noise_on_device if tf.config.list_logical_devices("GPU") else noise_on_host
    return draw(randomness, shapes, stddev)


def noise_on_host(randomness: Randomness, shapes: Shapes, stddev: Callable[[], float]) -> list[Any]:
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()

    def draw() -> list[np.ndarray]:
        flat = gaussian(randomness.generator("noise"), ends[-1], stddev())
        return [flat[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes, strict=False)]

    parts = tf.nest.flatten(tf.numpy_function(draw, [], [tf.float32] * len(shapes)))
    for part, shape in zip(parts, shapes, strict=True):
        part.set_shape(shape)
    return parts


def noise_on_device(randomness: Randomness, shapes: Shapes, stddev: Callable[[], float]) -> list[Any]:
    """What `gaussian` does, in ops, so that only a key and a counter cross to an accelerator."""
    size = sum(map(math.prod, shapes))

    def draw() -> tuple[np.ndarray, np.ndarray, np.float32]:
        secret = randomness.generator("noise").bit_generator.random_raw(3)
        return secret[:1], secret[1:], np.float32(stddev())

    key, counter, scale = tf.numpy_function(draw, [], [tf.uint64, tf.uint64, tf.float32])
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.constant([(size + 1) // 2], tf.int64),
        key=tf.ensure_shape(key, [1]),
        counter=tf.ensure_shape(counter, [2]),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int64,
    )
    uniform = (tf.abs(tf.cast(words, tf.float32)) + 1) * UNIT_PER_WORD
    radius = tf.sqrt(tf.abs(2 * tf.math.log(uniform))) * tf.ensure_shape(scale, [])
    angle = tf.cast(tf.bitwise.bitwise_and(words, 2**24 - 1), tf.float32) * (ANGLE_PER_INT32 * 2**8)
    flat = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], axis=0)
    return split(flat[:size], shapes)


def split(flat: Any, shapes: Shapes) -> list[Any]:
    parts = tf.split(flat, [math.prod(shape) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def microbatch_ids(randomness: Randomness, count: Any, microbatches: int) -> Any:
    """A microbatch for each example, independently, so that adding an example moves no other."""

    def draw(count: np.ndarray) -> np.ndarray:
        return randomness.generator("microbatches").integers(microbatches, size=int(count), dtype=np.int32)

    return tf.ensure_shape(tf.numpy_function(draw, [count], tf.int32), [None])


def example_seeds(randomness: Randomness, count: Any) -> Any:
    """Seeds for dropout and its like, which must be secret too.

    Masks go by place in the batch. Were they known, as from a public seed, adding one example would change the
    gradients of all that it pushes along.
    """

    def draw(count: np.ndarray) -> np.ndarray:
        return randomness.generator("layers").integers(2**31, size=(int(count), 2), dtype=np.int64)

    return tf.ensure_shape(tf.numpy_function(draw, [count], tf.int64), [None, 2])
