"""The batched pass is taken only where every op is proved to keep examples apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dsource.models.tensorflow.batches import Batch
from dsource.models.tensorflow.graphs import trace
from dsource.models.tensorflow.rows import Unproved, prove_apart

SPEC = Batch(tf.TensorSpec([None, 4, 6]), seeds=tf.TensorSpec([None, 2], tf.int64))


def is_proved(function):
    def check(batch):
        prove_apart([function(batch.x, batch.seeds[0])], batch)

    try:
        trace(check, SPEC)
    except Unproved:
        return False
    return True


def size(x):
    return tf.shape(x)[0]


APART = {
    "folded": lambda x, _: tf.reshape(tf.reshape(x, [-1, 3]) @ tf.ones([3, 2]), [size(x), -1]),
    "folded with time first": lambda x, _: tf.reshape(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 6]), [4, -1, 6])[1],
    "attention": lambda x, _: tf.nn.softmax(tf.einsum("bsd,btd->bst", x, x)) @ x,
    "class token": lambda x, _: tf.concat([tf.tile(tf.ones([1, 1, 6]), [size(x), 1, 1]), x], 1),
    "dilated": lambda x, _: keras.ops.conv(x, tf.ones([2, 6, 1]), dilation_rate=2),
    "tensordot": lambda x, _: tf.tensordot(x, tf.ones([6, 2]), 1),
    "fresh draw": lambda x, seed: x * tf.random.stateless_uniform(tf.shape(x), seed),
    "function": lambda x, _: tf.function(lambda own: tf.nn.silu(own)[..., None, 1:])(x),
}
NOT_APART = {
    "place": lambda x, _: x * tf.cast(tf.range(size(x)), x.dtype)[:, None, None],
    "size": lambda x, _: x / tf.cast(size(x), x.dtype),
    "row above": lambda x, _: tf.gather(x, tf.argmax(x[:, 0], 1)),
    "pairs": lambda x, _: tf.matmul(x[:, 0], x[:, 0], transpose_b=True) @ x[:, 0],
    "reshaped for a transpose": lambda x, _: tf.transpose(tf.reshape(x, [24, -1])),
    "straddling": lambda x, _: tf.reshape(tf.reshape(x, [-1, 48]), [-1, 24]),
    "unfolded in the other order": lambda x, _: tf.reshape(tf.transpose(x, [1, 0, 2]), [size(x), 24]),
    "shifted": lambda x, _: tf.pad(x, [[1, 0], [0, 0], [0, 0]])[:-1],
    "fixed seed": lambda x, _: x * tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "shared draw": lambda x, seed: x * tf.random.stateless_uniform([4, 6], seed),
    "branch": lambda x, _: tf.cond(size(x) > 99, lambda: -x, lambda: x),
    "function": lambda x, _: tf.function(lambda own: tf.cumsum(own))(x),
}


@pytest.mark.parametrize("name", APART)
def test_ops_that_keep_rows_apart_are_proved_to(name):
    assert is_proved(APART[name])


@pytest.mark.parametrize("name", NOT_APART)
def test_ops_that_could_mix_rows_are_not(name):
    assert not is_proved(NOT_APART[name])


def whole(x, axis):
    return (slice(None),) * axis


MOVES = [
    lambda x, axis: tf.experimental.numpy.swapaxes(x, 0, axis),
    lambda x, axis: tf.cumsum(x, axis),
    lambda x, axis: x + tf.reduce_max(x, axis, keepdims=True),
    lambda x, axis: tf.reverse(x, [axis]),
    lambda x, axis: x[(*whole(x, axis), slice(None, None, -1))],
    lambda x, axis: tf.roll(x, 1, axis),
    lambda x, axis: tf.concat([x, x * x], axis),
    lambda x, axis: tf.reduce_sum(tf.stack([x, -x * x], axis), 2 - axis),
    lambda x, axis: tf.reshape(x, np.roll([-1, 2, 1], axis)),
    lambda x, axis: tf.nn.softmax(x, axis),
    lambda x, axis: tf.matmul(x, x, transpose_a=axis == 1, transpose_b=axis != 1),
    lambda x, axis: tf.gather(x, [0, 0], axis=axis),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.sampled_from([1, 2, 0])), min_size=1, max_size=4))
def test_whatever_is_proved_gives_each_example_what_it_gets_alone(moves):
    def function(x, _=None):
        for move, axis in moves:
            x = move(x, axis)
        return x

    try:
        if not is_proved(function):
            return
    except ValueError:  # The shapes do not fit.
        return
    x = tf.constant(np.random.default_rng(0).normal(size=(5, 4, 6)), tf.float32)
    np.testing.assert_allclose(function(x), tf.concat([function(row[None]) for row in x], 0), rtol=1e-3, atol=1e-3)
