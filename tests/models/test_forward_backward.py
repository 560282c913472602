import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from dsource import DsourceError
from dsource.models import ForwardBackward

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(a), tf.convert_to_tensor(b), rtol=1e-4, atol=1e-6)


def dense():
    return keras.Sequential([keras.Input((3,)), layers.Dense(5, "tanh"), layers.Dense(2)]), X


def masked_recurrent():
    stack = [keras.Input((3,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True), layers.GRU(2)]
    return keras.Sequential(stack), np.array([[1, 2, 0], [4, 4, 3]], "int32")


@pytest.mark.parametrize(("build", "jit_compile"), [(dense, False), (dense, True), (masked_recurrent, False)])
def test_a_models_variables_get_the_tapes_gradients(build, jit_compile):
    model, x = build()
    with tf.GradientTape() as tape:
        expected = model(x)
    split = ForwardBackward(model, jit_compile=jit_compile)
    outputs, saved = split.forward(x)
    gradients, variables = zip(*split.backward(saved, 2 * outputs).variables, strict=True)
    assert_close([outputs], [expected])
    assert all(a is b for a, b in zip(variables, model.trainable_variables, strict=True))
    assert_close(gradients, tape.gradient(expected, model.trainable_variables, 2 * expected))


def test_xla_refuses_to_save_a_loop():
    model, x = masked_recurrent()
    with pytest.raises(DsourceError, match="jit_compile=False"):
        ForwardBackward(model, jit_compile=True).forward(x)


def test_each_signature_is_traced_once_and_backward_does_not_run_forward():
    traces, runs = [], tf.Variable(0, trainable=False)

    def square(x):
        traces.append(x.shape)
        runs.assign_add(1)
        return x * x

    split = ForwardBackward(square)
    calls = [(x, split.forward(x)[1]) for x in (X, X[:2], X + 1, X[2:])]
    for x, saved in calls:
        assert_close(split.backward(saved, np.ones_like(x)).inputs, [2 * x])
    assert traces == [(4, 3), (2, 3)]
    assert runs.numpy() == 4


def test_backward_sees_the_random_draw_and_the_weights_of_its_forward():
    weight = tf.Variable(2.0)
    split = ForwardBackward(lambda x: x * weight * tf.random.uniform(tf.shape(x)))
    outputs, saved = split.forward(X)
    weight.assign(100.0)
    gradients = split.backward(saved, np.ones_like(X))
    assert_close(gradients.inputs, [outputs / X])
    ((gradient, variable),) = gradients.variables
    assert variable is weight
    assert_close([gradient], [np.sum(outputs) / 2])


@pytest.mark.parametrize("rest", [{}, {"square": None, "best": None}, {"best": np.zeros(4, "int64")}])
def test_missing_gradients_are_zeros_and_integer_outputs_are_skipped(rest):
    split = ForwardBackward(lambda x: {"best": tf.argmax(x, 1), "square": x * x, "triple": 3 * x})
    outputs, saved = split.forward(X)
    np.testing.assert_array_equal(outputs["best"], X.argmax(1))
    assert_close(split.backward(saved, {"triple": X, **rest}).inputs, [3 * X])
    assert_close(split.backward(saved, None).inputs, [0 * X])


def test_input_gradients_can_be_left_out():
    def product(a, others, scale=1):
        return a * others["b"] * scale

    args = (X, {"b": X + 1, "count": np.int32(3)})
    part = ForwardBackward(product, input_gradients=[1])
    saved = part.forward(*args, scale=2)[1]
    a, others = part.backward(saved, np.ones_like(X)).inputs
    assert a is None
    assert others["count"] is None
    assert_close([others["b"]], [2 * X])


def test_python_branches_on_tensors_and_ragged_inputs():
    def total(x, lengths):
        if tf.reduce_sum(lengths) > 0:
            return x * 2
        return x * 5

    split = ForwardBackward(total)
    for sign, slope in ((1, 2), (-1, 5)):
        saved = split.forward(X, sign * tf.ragged.constant([[1], [2, 3]]))[1]
        assert_close(split.backward(saved, X).inputs[:1], [slope * X])


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_tape_differentiates_through_a_call(in_graph):
    model, x = dense()
    split = ForwardBackward(lambda x: (model(x), tf.argmax(x, 1), x + 1))

    def gradients(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x * 2)[0] ** 2)
        return tape.gradient(loss, [x, *model.trainable_variables])

    found = (tf.function(gradients, autograph=False) if in_graph else gradients)(split, tf.constant(x))
    assert_close(found, gradients(lambda x: [model(x)], tf.constant(x)))


def test_an_eager_tape_records_one_operation():
    split, x = ForwardBackward(lambda x: tf.sin(tf.exp(x))), tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        outputs, saved = split.forward(x)
        recorded = split(x)
    assert all(tape.gradient(value, x) is None for value in tf.nest.flatten((outputs, saved)))
    assert_close([tape.gradient(recorded, x)], [np.cos(np.exp(X)) * np.exp(X)])


def test_what_would_give_a_wrong_gradient_is_refused():
    split, x = ForwardBackward(lambda x, scale=1.0: x**3 * scale), tf.constant(X)
    saved = split.forward(x)[1]
    with pytest.raises(DsourceError, match=r"shape \(4, 3\), but its gradient has the shape \(3,\)"):
        split.backward(saved, X[0])
    with pytest.raises(DsourceError, match="not nested like the outputs"):
        split.backward(saved, {"y": X})
    with pytest.raises(DsourceError, match="this object's forward"):
        ForwardBackward(tf.sin).backward(saved, X)
    with pytest.raises(DsourceError, match="by position"):
        split(x, scale=x)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = split(x)
        slope = inner.gradient(y, x)
    with pytest.raises(DsourceError, match="first derivatives only"):
        outer.gradient(slope, x)
