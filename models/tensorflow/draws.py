"""Secret draws as ops. Each asks Python anew when it runs, so no trace, seed or variable can repeat one."""

import contextlib
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import random_seed

from dsource.models.step.recipe import PrivateRecipe, SecretDraws
from dsource.models.tensorflow.batches import Size
from dsource.models.tensorflow.graphs import is_random
from dsource.patches import SharedPatch

Shapes = Sequence[Sequence[int]]
# Rows of 64 bytes can be split off a tensor without a copy.
_ROW = 16
# The first of the two seeds of each stateful random op in a private pass, by which it is known for one.
_OP_SEED = secrets.randbits(62)


class Noise(NamedTuple):
    """What one step adds to its sums."""

    cells: tf.Tensor
    """Of the length that `noise_size` gives."""
    grid: tf.Tensor
    """The two numbers of a `Grid`."""


def noise(recipe: PrivateRecipe, size: int) -> Noise:
    """Return ops that draw a step's noise. A sampled step draws its own beforehand."""
    cells, grid = tf.numpy_function(lambda: (recipe.noise(size), np.array(recipe.grid(size))), [], [tf.float32] * 2)
    return Noise(tf.ensure_shape(cells, [size]), tf.ensure_shape(grid, [2]))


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


@contextlib.contextmanager
def _with_secret_op_seeds() -> Iterator[None]:
    stock, random_seed.get_seed = random_seed.get_seed, lambda _: (_OP_SEED, secrets.randbits(62))
    try:
        yield
    finally:
        random_seed.get_seed = stock


# TensorFlow's own random ops hand out one stream, example after example. If its seed were known, one more example
# would change the draws of all those after it. The ops that are traced inside this block ignore every seed.
secret_op_seeds = SharedPatch(_with_secret_op_seeds).applied


def follows_known_seed(op: tf.Operation) -> bool:
    """Return whether it is a stateful random op that was traced with a seed, outside of `secret_op_seeds`."""
    if not is_random(op) or "seed2" not in op.node_def.attr:
        return False
    return op.get_attr("seed") != _OP_SEED and (op.get_attr("seed"), op.get_attr("seed2")) != (0, 0)
