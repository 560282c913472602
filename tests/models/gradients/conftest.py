import keras
import numpy as np
import pytest
import tensorflow as tf


def _one_at_a_time(model, loss, x, y, weight=None, variables=None, training=True):
    """The definition: plain eager Keras on a batch of each example alone."""
    sources = [variable.value for variable in variables or model.trainable_variables]
    rows = []
    for i in range(len(tf.nest.flatten(x)[0])):
        x_i, y_i, w_i = keras.tree.map_structure(
            lambda t, i=i: t if t is None else tf.constant(t[i : i + 1]), (x, y, weight)
        )
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = loss(y_i, model(x_i, training=training), *([] if w_i is None else [w_i]))
            value += sum(term for layer in model._flatten_layers() for term in layer._losses)
        gradients = tape.gradient(value, sources, unconnected_gradients="zero")
        rows.append([tf.convert_to_tensor(gradient).numpy() for gradient in gradients])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _norms(gradients):
    return np.sqrt(sum((np.reshape(g, (len(g), -1)).astype("float64") ** 2).sum(1) for g in gradients))


def _assert_close(found, expected, tolerance=1e-4):
    scale = max(np.abs(part).max() for part in expected)
    assert scale > 0
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
        assert a.shape == b.shape


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def one_at_a_time():
    return _one_at_a_time


@pytest.fixture(scope="session")
def norms_of():
    return _norms


@pytest.fixture(scope="session")
def assert_close():
    return _assert_close
