import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource import DsourceError, models
from dsource.keras_compat import set_mask
from dsource.models import HingeLoss, PerExampleModel, PythonLoss, check_gradient, hinge
from dsource.models.backend import own_errors_unwrapped
from dsource.sources.lazy_tf import tf

RNG = np.random.default_rng(0)
X = RNG.normal(size=(10, 3)).astype("float32")
Y = RNG.integers(0, 3, 10)
WEIGHTS = RNG.uniform(size=10).astype("float32")


@keras.saving.register_keras_serializable("tests")
def entropy(scores, labels):
    return np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, labels[..., None], -1)[..., 0]


@keras.saving.register_keras_serializable("tests")
def entropy_gradient(scores, labels):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) - np.eye(scores.shape[-1])[labels]


def keras_entropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def value_and_gradient(loss, labels, scores, weights=None, mask=None):
    if keras.backend.backend() == "jax":
        import jax

        def masked(scores):
            set_mask(scores, mask)
            return loss(labels, scores, weights)

        with own_errors_unwrapped():
            value, backward = jax.vjp(masked, jax.numpy.asarray(scores))
            return jax.block_until_ready([value, *backward(np.ones_like(value))])
    scores = tf.constant(scores)
    if mask is not None:
        scores._keras_mask = tf.constant(mask)
    with tf.GradientTape() as tape:
        tape.watch(scores)
        value = loss(labels, scores, weights)
    return [value, tape.gradient(value, scores)]


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def network():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(3)])


def trained(model, loss, **options):
    model.compile(keras.optimizers.SGD(0.5), loss, **options)
    model.fit(X, Y, sample_weight=WEIGHTS, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight", None])
def test_weights_and_reductions_follow_keras(reduction):
    loss = PythonLoss(entropy_gradient, entropy, reduction=reduction)
    expected = value_and_gradient(keras_entropy(reduction=reduction), Y, X, WEIGHTS)
    assert_close(value_and_gradient(loss, Y, X, WEIGHTS), expected)


def test_sequences_are_masked_per_position():
    scores, labels = X.reshape(2, 5, 3), Y.reshape(2, 5)
    found = value_and_gradient(
        PythonLoss(entropy_gradient, entropy, per_position=True), labels, scores, mask=labels > 0
    )
    assert_close(found, value_and_gradient(keras_entropy(), labels, scores, mask=labels > 0))
    with pytest.raises(DsourceError, match="per_position=True"):
        value_and_gradient(PythonLoss(entropy_gradient), labels, scores, mask=labels > 0)


def test_plain_keras_calls_the_gradient_once_per_batch_and_needs_no_value():
    sizes = []

    def gradient(scores, labels):
        sizes.append(len(scores))
        result = entropy_gradient(scores, labels)
        scores[:] = 0  # Must not reach the step's own tensors.
        return result

    assert_close(trained(network(), PythonLoss(gradient), jit_compile=False), trained(network(), keras_entropy()))
    assert sizes == [4, 4, 2]


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.tensorflow
def test_it_runs_between_the_compiled_forward_and_backward_graphs(in_graph):
    model = network()

    def gradients(function, loss):
        with tf.GradientTape() as tape:
            value = loss(Y, function(X))
        return tape.gradient(value, model.trainable_variables)

    step = tf.function(gradients, autograph=False) if in_graph else gradients
    found = step(models.ForwardBackward(model, jit_compile=True), PythonLoss(entropy_gradient))
    assert_close(found, gradients(model, keras_entropy()))


@pytest.mark.tensorflow
def test_plain_keras_with_xla_is_told_what_to_do():
    with pytest.raises(ValueError, match="Compile with jit_compile=False"):
        trained(network(), PythonLoss(entropy_gradient), jit_compile=True)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda scores, labels: scores[:, 0], r"returned the shape \(10,\) .* must return \(10, 3\)"),
        (lambda scores, labels: np.where(labels[:, None] == Y[0], np.nan, scores), "NaN or infinity for row 0"),
        (lambda scores, labels: None, "real numbers, but returned None"),
        (lambda scores, labels: {}["oops"], r"(?s)raised KeyError: 'oops'.*test_python_loss.py:\d+"),
    ],
)
def test_a_faulty_function_is_named_eagerly_and_in_a_graph(gradient, message):
    loss = PythonLoss(gradient)
    with pytest.raises(DsourceError, match=message):
        value_and_gradient(loss, Y, X)
    model = PerExampleModel(network())
    before = model.get_weights()
    model.compile("sgd", loss)
    with pytest.raises(DsourceError, match=message), own_errors_unwrapped():
        model.fit(X, Y, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    if keras.backend.backend() == "tensorflow":
        with pytest.raises(tf.errors.OpError, match=message):
            tf.function(lambda: value_and_gradient(loss, Y, X), autograph=False)()


def test_scores_that_overflowed_get_nan_back_and_spare_the_other_rows():
    scores = np.array([[np.inf, 0], [0, 0]], "float32")
    gradient = value_and_gradient(PythonLoss(lambda s, y: s + 2), Y[:2], scores)[1]
    np.testing.assert_array_equal(gradient, [[np.nan, np.nan], [1, 1]])


@pytest.mark.parametrize("make", [lambda: PythonLoss(entropy_gradient, entropy), lambda: HingeLoss(margin=2)])
def test_it_survives_a_keras_file(make, tmp_path):
    model = network()
    model.compile("sgd", make())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").loss
    assert_close(value_and_gradient(loaded, Y, X), value_and_gradient(model.loss, Y, X))


def test_an_unregistered_function_is_asked_for():
    def mine(scores, labels):
        return scores

    config = PythonLoss(mine).get_config()
    with pytest.raises(DsourceError, match="needs the function 'mine'"):
        PythonLoss.from_config(config)
    with keras.saving.custom_object_scope({"mine": mine}):
        assert PythonLoss.from_config(config).gradient is mine


@given(st.integers(0, 99), st.integers(1, 6), st.integers(2, 5), st.sampled_from(["ids", "column", "one-hot"]))
def test_hinge_matches_automatic_differentiation(seed, batch, classes, form):
    rng = np.random.default_rng(seed)
    scores, ids = rng.normal(size=(batch, classes)).astype("float32"), rng.integers(0, classes, batch)
    hot = np.eye(classes, dtype="float32")[ids]

    def reference(labels, scores, weights):
        own = keras.ops.sum(scores * hot, 1, keepdims=True)
        return keras.ops.sum(keras.ops.relu(1 + scores - own) * (1 - hot)) / batch

    labels = {"ids": ids, "column": ids[:, None].astype("float32"), "one-hot": hot}[form]
    assert_close(value_and_gradient(HingeLoss(), labels, scores), value_and_gradient(reference, labels, scores))
    assert check_gradient(HingeLoss(), scores, labels) < 1e-6


@pytest.mark.parametrize("labels", [Y + 1, Y - 1, Y + 0.5, np.ones((10, 3)), np.zeros((10, 2))])
def test_hinge_refuses_labels_that_name_no_class(labels):
    with pytest.raises(DsourceError, match="label"):
        HingeLoss()(labels, X)


def test_hinge_without_numba_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(hinge, "_compiled_kernel", hinge._compiled_kernel.__wrapped__)
    with pytest.raises(DsourceError, match=r"dsource\[numba\]"):
        HingeLoss()


def test_the_checker_accepts_right_gradients_and_kinks():
    assert check_gradient(PythonLoss(entropy_gradient, entropy), X, Y) < 1e-6
    assert check_gradient(HingeLoss(), [[1.0, 0.0, 0.0]], [0]) == 0


@pytest.mark.parametrize(
    ("gradient", "value", "message"),
    [
        (lambda s, y: -entropy_gradient(s, y), entropy, "sign is reversed"),
        (lambda s, y: entropy_gradient(s, y) / len(s), entropy, "Do not divide by the batch size"),
        (lambda s, y: entropy_gradient(s, y) * [1, 1.01, 1], entropy, r"gradient at scores\[\d, 1\]"),
        (entropy_gradient, lambda s, y: entropy(s - s.mean(0), y), "another example's value"),
        (entropy_gradient, None, "value function"),
    ],
)
def test_the_checker_finds_mistakes(gradient, value, message):
    with pytest.raises(DsourceError, match=message):
        check_gradient(PythonLoss(gradient, value), X, Y)


def counted(sizes):
    def gradient(scores, labels):
        sizes.append(len(scores))
        return entropy_gradient(scores, labels)

    return PythonLoss(gradient, entropy)


@pytest.fixture(scope="module")
def clipped_weights():
    return trained(PerExampleModel(network(), clip_norm=0.5, method="loop"), keras_entropy())


@pytest.mark.parametrize(
    ("method", "jit_compile"), [("rules", False), ("vectorized", False), ("loop", False), ("auto", True)]
)
def test_every_method_calls_the_gradient_once_per_batch(clipped_weights, method, jit_compile):
    sizes = []
    model = PerExampleModel(network(), clip_norm=0.5, method=method)
    assert_close(trained(model, counted(sizes), jit_compile=jit_compile), clipped_weights)
    if method == "loop" and keras.backend.backend() == "jax":  # There it is once for each chunk.
        assert sizes == [1] * 10
    else:
        assert sizes == [4, 4, 2]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(entropy(np.asarray(model(X)), Y).mean(), rel=1e-4)


def test_two_devices_give_one_devices_weights(clipped_weights, two_devices):
    with two_devices():
        assert_close(trained(network(), counted([])), trained(network(), keras_entropy()))
        assert_close(trained(PerExampleModel(network(), clip_norm=0.5), counted([])), clipped_weights)


@pytest.mark.tensorflow
def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "python-losses.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", page)), names)
    assert int(names["model"].optimizer.iterations) == 3
