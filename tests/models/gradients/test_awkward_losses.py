"""Losses that cannot simply be vectorized over the examples still get the right gradients."""

import keras
import numpy as np
import pytest
from keras import ops

from dsource.models import PerExampleModel, PythonLoss, per_example_gradients
from dsource.sources.lazy_tf import tf

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
Y = np.array([[1, 2, 0], [3, 0, 0], [1, 1, 2], [2, 1, 0]], "float32")
SQUARES = PythonLoss(lambda scores, labels: 2 * (scores - labels))


@ops.custom_gradient
def straight_through(scores):
    return ops.round(scores), lambda *gradient, upstream=None: gradient[0] if gradient else upstream


def squares(labels, scores):
    return ops.mean(ops.square(labels - scores))


def rounded(labels, scores):
    return squares(labels, straight_through(scores))


def trimmed(labels, scores):
    length = tf.math.count_nonzero(labels, dtype=tf.int32)
    return squares(labels[:, :length], scores[:, :length])


LOSSES = {
    "custom gradient": rounded,
    "Python loss inside a function": lambda labels, scores: SQUARES(labels, scores) + squares(labels, scores),
    "py_function": lambda labels, scores: tf.reshape(tf.py_function(squares, [labels, scores], tf.float32), []),
    "boolean mask": lambda labels, scores: squares(labels[labels > 0], scores[labels > 0]),
    "trimmed": trimmed,
}


def dense():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_match_one_example_at_a_time(name, one_at_a_time, assert_close):
    if name in ("py_function", "boolean mask", "trimmed") and keras.backend.backend() != "tensorflow":
        pytest.skip("It needs TensorFlow.")
    model = dense()
    assert_close(per_example_gradients(model, LOSSES[name], X, Y), one_at_a_time(model, LOSSES[name], X, Y))


def test_a_custom_gradient_under_xla(one_at_a_time, assert_close):
    model = PerExampleModel(dense())
    expected, before = one_at_a_time(model.network, rounded, X, Y), model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), rounded, jit_compile=True)
    model.train_on_batch(X, Y)
    steps = [old - new for old, new in zip(before, model.get_weights(), strict=True)]
    assert_close(steps, [gradients.mean(0) for gradients in expected])


class Scaled(keras.losses.MeanSquaredError):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, labels, scores):
        return self.factor * super().call(labels, scores)


def test_losses_that_differ_outside_their_config_do_not_share_a_plan(assert_close):
    model = dense()
    once, twice = (per_example_gradients(model, Scaled(factor), X, Y, method="loop") for factor in (1, 2))
    assert_close(twice, [2 * gradient for gradient in once])


def test_ctc(one_at_a_time, assert_close):
    model = keras.Sequential([keras.Input((3, 1)), keras.layers.Dense(4)])
    arguments = (model, keras.losses.CTC(), X[..., None], Y[:, :1].astype("int32"))
    assert_close(per_example_gradients(*arguments, method="loop"), one_at_a_time(*arguments))


@pytest.mark.parametrize("reads_a_weight", [False, True])
def test_a_python_loss_beside_a_function(reads_a_weight, one_at_a_time, assert_close):
    inputs, second = keras.Input((3,)), keras.layers.Dense(3, bias_initializer="ones")
    model = keras.Model(inputs, [keras.layers.Dense(3)(inputs), second(inputs)])

    def scaled(labels, scores):
        return squares(labels, scores * (second.bias if reads_a_weight else 2.0))

    def both(labels, scores):
        return SQUARES(labels[0], scores[0]) + scaled(labels[1], scores[1])

    found = per_example_gradients(model, [SQUARES, scaled], X, [Y, Y], method="vectorized")
    assert_close(found, one_at_a_time(model, both, X, [Y, Y]))
