import gc
import sys
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from dsource import DsourceError
from dsource.models import PerExampleModel, per_example_gradients, per_example_norms
from dsource.sources.lazy_tf import tf

METHODS = ["rules", "vectorized", "loop"]
LOSS = keras.losses.SparseCategoricalCrossentropy()
X = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")
Y = np.arange(7) % 3
WEIGHT = np.linspace(0, 2, 7, dtype="float32")


def small(*middle):
    return keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), *middle, layers.Dense(3, "softmax")])


@pytest.mark.filterwarnings("error:method=")
@pytest.mark.parametrize("method", METHODS)
def test_masks_weights_and_chunks(method, one_at_a_time, assert_close):
    tokens = np.array([[1, 2, 2], [3, 0, 0], [4, 4, 0], [0, 0, 0], [2, 1, 3]])
    embedding = layers.Embedding(5, 3, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, layers.Dense(3, "softmax")])
    for x in (tokens, tokens[:, :2]):
        found = per_example_gradients(model, LOSS, x, x % 3, sample_weight=WEIGHT[2:], method=method, memory_limit=1000)
        assert_close(found, one_at_a_time(model, LOSS, x, x % 3, WEIGHT[2:]))


def test_dicts_of_inputs_outputs_and_losses(one_at_a_time, norms_of):
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    joined = layers.Dense(3)(inputs["a"]) * layers.Dense(3)(inputs["b"])
    model = keras.Model(inputs, {"class": layers.Softmax()(joined), "mask": layers.Dense(4, "sigmoid")(joined)})
    # Dice is normalized by the whole batch, so it has to be called on each example.
    losses, x = {"class": LOSS, "mask": keras.losses.Dice()}, {"a": X, "b": X[::-1]}
    y = {"class": Y, "mask": (X > 0).astype("float32")}
    expected = one_at_a_time(model, lambda y, out: sum(losses[k](y[k], out[k]) for k in losses), x, y)
    np.testing.assert_allclose(per_example_norms(model, losses, x, y), norms_of(expected), rtol=1e-4)


def test_chosen_frozen_and_unused_variables(one_at_a_time, assert_close):
    spare = layers.Lambda(lambda x: x)
    unused = spare.add_weight(shape=(2,))
    model = small(layers.BatchNormalization(), spare)
    model.layers[0].trainable = False
    chosen = [model.layers[0].kernel, unused, model.layers[1].gamma]
    found = per_example_gradients(model, LOSS, X, Y, variables=chosen, training=False)
    assert_close(found, one_at_a_time(model, LOSS, X, Y, variables=chosen, training=False))


class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.mark.parametrize(
    ("method", "layer"),
    [
        *((method, lambda: layers.Dropout(0.5)) for method in METHODS),
        ("auto", lambda: layers.Dropout(0.5, (1, 64))),
        pytest.param("auto", Noise, marks=pytest.mark.tensorflow),
    ],
    ids=[*METHODS, "one mask for the batch", "stateful op"],
)
def test_each_example_gets_its_own_draw(method, layer):
    model = keras.Sequential([keras.Input((64,)), layer(), layers.Dense(1)])
    first, second = (
        per_example_gradients(model, "mse", np.ones((4, 64)), np.full(4, 9), method=method)[0] for _ in "12"
    )
    assert len({np.asarray(row > 0).tobytes() + np.asarray(row < 0).tobytes() for row in [*first, *second]}) == 8


def test_plans_once_works_in_a_function_and_leaves_the_model_alone(one_at_a_time, norms_of):
    calls = []
    model = small(layers.Lambda(lambda x: calls.append(1) or x))
    weights, expected = model.get_weights(), norms_of(one_at_a_time(model, LOSS, X, Y))
    compiled = sys.modules["jax"].jit if keras.backend.backend() == "jax" else tf.function
    in_function = compiled(lambda x, y: per_example_norms(model, LOSS, x, y))
    np.testing.assert_allclose(in_function(X, Y), expected, rtol=1e-4)
    calls.clear()
    for size in (7, 3, 0):
        found = per_example_norms(model, keras.losses.SparseCategoricalCrossentropy(), X[:size], Y[:size])
        np.testing.assert_allclose(found, expected[:size], rtol=1e-4)
    assert not calls
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_plan_does_not_keep_its_model_alive():
    model = small()
    per_example_norms(model, LOSS, X, Y)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ghost"}, "Choose one of: auto"),
        ({"y": Y[:3]}, r"same number of examples, but hold \[3, 7\]"),
        ({"variables": [keras.Variable(1.0, name="stranger")]}, "stranger is not a floating-point weight"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(DsourceError, match=message):
        per_example_gradients(small(), LOSS, **{"x": X, "y": Y, **options})


@pytest.mark.tensorflow
def test_ragged_input_is_refused():
    with pytest.raises(DsourceError, match="Pad ragged"):
        per_example_gradients(small(), LOSS, tf.ragged.constant([[1.0], []]), Y)


def test_another_backend_is_refused(monkeypatch):
    model = small()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    for use in (lambda: per_example_norms(model, LOSS, X, Y), lambda: PerExampleModel(model)):
        with pytest.raises(DsourceError, match=r"'torch'.*KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax"):
            use()
