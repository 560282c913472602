import keras
import numpy as np
import pytest


def _one_at_a_time(model, loss, x, y, weight=None, variables=None, training=True):
    """The definition: the backend's own gradient of plain Keras, on a batch of each example alone."""
    variables = variables or model.trainable_variables

    def value(x, y, weight):
        return loss(y, model(x, training=training), *([] if weight is None else [weight]))

    if keras.backend.backend() == "jax":
        import jax

        def stateless(values, example):
            with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True) as scope:
                return value(*example) + sum(scope.losses)

        def gradients(example, compiled=jax.jit(jax.grad(stateless))):  # noqa: B008
            return compiled([variable.value for variable in variables], example)
    else:
        import tensorflow as tf

        def gradients(example):
            sources = [variable.value for variable in variables]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                total = value(*keras.tree.map_structure(lambda t: t if t is None else tf.constant(t), example))
                total += sum(term for layer in model._flatten_layers() for term in layer._losses)
            return map(tf.convert_to_tensor, tape.gradient(total, sources, unconnected_gradients="zero"))

    rows = []
    for i in range(len(keras.tree.flatten(x)[0])):
        example = keras.tree.map_structure(lambda t, i=i: t if t is None else t[i : i + 1], (x, y, weight))
        rows.append(list(map(np.asarray, gradients(example))))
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
