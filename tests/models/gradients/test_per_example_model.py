from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from dsource import DsourceError
from dsource.models import PerExampleModel
from dsource.models.step.noise import CELLS_PER_DEVIATION
from dsource.models.step.recipe import PrivateRecipe
from dsource.sources.lazy_tf import tf

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
X = np.random.default_rng(0).normal(size=(11, 4)).astype("float32")
TOKENS = np.random.default_rng(0).integers(0, 4, (11, 5))
Y = np.arange(11) % 3


def small(*middle, dtype=None):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(5, "tanh", dtype=dtype)
    return keras.Sequential([keras.Input((4,)), hidden, *middle, layers.Dense(3, dtype=dtype)])


def embedding():
    keras.utils.set_random_seed(0)
    middle = [layers.Embedding(4, 3), layers.Flatten(), layers.Dense(3, kernel_regularizer="l2")]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *middle])


def one_step(model, x=X, y=Y, loss=LOSS, **options):
    """The gradients that one step applies, and its logs."""
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), loss, **options)
    logs = {name: float(value) for name, value in model.train_on_batch(x, y, return_dict=True).items()}
    return [old - new for old, new in zip(before, model.get_weights(), strict=True)], logs


@pytest.mark.parametrize(
    ("options", "compiling"),
    [
        ({"method": "rules"}, {"steps_per_execution": 2}),
        ({"method": "vectorized", "microbatches": 3}, {}),
        ({"method": "loop", "memory_limit": 2000}, {}),
        ({}, {"jit_compile": True}),
    ],
)
def test_without_clipping_it_follows_plain_keras(options, compiling, assert_close):
    plain, model = embedding(), PerExampleModel(embedding(), **options)
    histories = []
    for one in (plain, model):
        one.compile(keras.optimizers.Adam(0.05), LOSS, metrics=["accuracy"], **(compiling if one is model else {}))
        fit = one.fit(TOKENS, Y, 4, 2, verbose=0, shuffle=False, class_weight={0: 2.0, 1: 0.5, 2: 1.0})
        histories.append(fit.history)
    assert_close(model.get_weights(), plain.get_weights())
    assert set(histories[1]) == {"loss", "accuracy", "gradient_norm"}
    for name, values in histories[0].items():
        np.testing.assert_allclose(histories[1][name], values, rtol=1e-4)
    np.testing.assert_allclose(model.evaluate(TOKENS, Y, verbose=0), plain.evaluate(TOKENS, Y, verbose=0), rtol=1e-4)


def test_xla_clips_repeated_rows_alike(assert_close):
    plain, compiled = (
        one_step(PerExampleModel(embedding(), clip_norm=0.1), TOKENS, jit_compile=j)[0] for j in (False, True)
    )
    assert_close(compiled, plain)


def test_named_outputs_with_loss_weights_and_state_follow_plain_keras(assert_close):
    def network():
        keras.utils.set_random_seed(0)
        x = keras.Input((4,))
        hidden = layers.SpectralNormalization(layers.Dense(4))(x)
        return keras.Model(x, [layers.Dense(3, name="kind")(hidden), layers.Dense(4, name="copy")(hidden)])

    plain, model, y = network(), PerExampleModel(network()), {"kind": Y, "copy": X}
    options = {"loss": {"kind": LOSS, "copy": "mse"}, "loss_weights": {"kind": 1.0, "copy": 0.3}}
    (expected, plain_logs), (found, logs) = (one_step(one, X, y, **options) for one in (plain, model))
    assert_close(found, expected)
    assert {name: logs[name] for name in plain_logs} == pytest.approx(plain_logs, rel=1e-4)


@pytest.mark.parametrize(("microbatches", "memory_limit"), [(None, 1000), (4, 2**30), (2, 1000), (20, 2**30)])
def test_the_update_is_the_mean_of_the_clipped_gradients(
    microbatches, memory_limit, one_at_a_time, norms_of, assert_close
):
    network = small()
    ids = np.arange(11) * (microbatches or 11) // 11
    pooled = [np.stack([g[ids == i].mean(0) for i in ids]) for g in one_at_a_time(network, LOSS, X, Y)]
    norms = norms_of(pooled)
    clip_norm = (norms.min() + norms.max()) / 2
    model = PerExampleModel(network, clip_norm=clip_norm, microbatches=microbatches, memory_limit=memory_limit)
    found, logs = one_step(model)
    assert_close(found, [np.tensordot(np.minimum(1, clip_norm / norms), g, 1) / 11 for g in pooled])
    assert (logs["gradient_norm"], logs["clipped_share"]) == pytest.approx(
        (norms.mean(), (norms > clip_norm).mean()), 1e-4
    )


class Squashed(layers.Layer):
    """Has no rule, so a network with it needs two methods at once."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        return x * keras.ops.tanh(self.scale)


@pytest.mark.parametrize("extra", [[], [Squashed]])
def test_the_norm_and_the_sum_come_from_one_draw(extra):
    model = PerExampleModel(small(layers.Dropout(0.5), *(layer() for layer in extra)), clip_norm=0.01)
    found, _ = one_step(model, X[:1], Y[:1])
    assert np.sqrt(sum((part**2).sum() for part in found)) == pytest.approx(0.01, rel=1e-3)


def test_mixed_precision_clips_unscaled_gradients_and_skips_an_overflow(assert_close):
    expected, expected_logs = one_step(PerExampleModel(small(), clip_norm=1.5))
    network = small(dtype="mixed_float16")
    network.dtype_policy = "mixed_float16"
    model = PerExampleModel(network, clip_norm=1.5)
    found, logs = one_step(model)
    assert_close(found, expected, 1e-2)
    assert logs == pytest.approx(expected_logs, rel=1e-2)
    assert model.gradient_plan()[0].reason.endswith(("over the batch", "dot_general"))

    before = model.get_weights()
    model.optimizer.dynamic_scale.assign(2.0**30)
    model.train_on_batch(X, Y)
    np.testing.assert_equal(model.get_weights(), before)
    assert model.optimizer.dynamic_scale.numpy() == 2.0**29


class NumpySquaredError(keras.Loss):
    runs_in_python = True

    def __init__(self):
        super().__init__()
        self.batches = []

    def call(self, labels, outputs):
        def difference(labels, outputs):
            self.batches.append(outputs)
            return outputs - labels

        error = tf.ensure_shape(tf.numpy_function(difference, [labels, outputs], tf.float32), outputs.shape)
        return tf.reduce_sum(tf.stop_gradient(error) * (2 * outputs - tf.stop_gradient(2 * outputs - error)), 1)


@pytest.mark.parametrize(
    ("options", "jit_compile"),
    [
        ({}, False),
        ({"memory_limit": 500}, False),
        ({}, True),
        ({"method": "vectorized"}, False),
        ({"method": "loop"}, False),
    ],
)
@pytest.mark.tensorflow
def test_a_python_loss_is_called_once_with_the_draws_of_the_backward_pass(options, jit_compile):
    network = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False)])
    kernel, loss = network.get_weights()[0], NumpySquaredError()
    (found,), logs = one_step(
        PerExampleModel(network, **options), X, np.zeros((11, 1), "float32"), loss, jit_compile=jit_compile
    )
    (outputs,) = loss.batches
    # The loss is a square in the kernel, so kernel · gradient is twice the loss only if both saw the same masks.
    assert (kernel * found).sum() == pytest.approx(2 * (outputs**2).mean(), rel=1e-4)
    assert logs["loss"] == pytest.approx((outputs**2).mean(), rel=1e-4)


class KnownDraws:
    def noise(self, size):
        return np.full(size, 10 * CELLS_PER_DEVIATION, "float32")

    def microbatch_ids(self, examples, microbatches):
        return np.arange(examples, dtype="int32") % 2 * 2


class Guarded(PerExampleModel):
    def train_step(self, data):
        return self._take_step(data, PrivateRecipe(self.clip_norm, self.microbatches, KnownDraws(), lambda: 1, 5))


@pytest.mark.parametrize(("microbatches", "memory_limit"), [(None, 2**30), (3, 2**30), (3, 1000)])
def test_a_private_recipe_drops_nan_adds_noise_and_takes_empty_batches(
    microbatches, memory_limit, one_at_a_time, norms_of, assert_close
):
    network, x = small(), X.copy()
    x[3] = np.nan
    gradients = [np.nan_to_num(g) for g in one_at_a_time(network, LOSS, x, Y)]
    if microbatches:
        gradients = [np.stack([g[::2].mean(0), g[1::2].mean(0)]) for g in gradients]
    factors = 0.1 / np.maximum(norms_of(gradients), 0.1)
    model = Guarded(network, clip_norm=0.1, microbatches=microbatches, memory_limit=memory_limit)
    model.compile(keras.optimizers.SGD(1.0, loss_scale_factor=64), LOSS)
    step = model.train_step
    if keras.backend.backend() == "tensorflow":
        step = tf.function(step, input_signature=[(tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64))])
    before = model.get_weights()
    step((x, Y))
    step((x[:0], Y[:0]))
    found = [(microbatches or 5) * (old - new) - 2 for old, new in zip(before, model.get_weights(), strict=True)]
    assert_close(found, [np.tensordot(factors, g, 1) for g in gradients], 1e-3)


def test_saving_keeps_the_options_and_the_optimizer(tmp_path, assert_close):
    model = PerExampleModel(small(), clip_norm=0.5, microbatches=2)
    model.compile("adam", LOSS)
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, loaded):
        one.train_on_batch(X, Y)
    assert_close(loaded.get_weights(), model.get_weights(), 1e-6)


def test_saving_keeps_an_optimizer_that_is_shared_with_the_network(tmp_path, assert_close):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    network.compile("adam", "mse")
    model = PerExampleModel(network, clip_norm=1.0)
    model.compile(network.optimizer, "mse")
    model.train_on_batch(np.ones((3, 2)), np.ones((3, 2)))
    model.save(tmp_path / "model.keras")

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer is loaded.network.optimizer
    assert_close(*([v.numpy() for v in each.optimizer.variables] for each in (loaded, model)))


@pytest.mark.tensorflow
def test_export_serves_the_network(tmp_path):
    x = np.ones((3, 2), "float32")
    model = PerExampleModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), clip_norm=1.0)
    model.export(str(tmp_path), verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(x), model(x), rtol=1e-6)


def test_a_network_with_its_own_compute_loss_is_refused():
    class Distilled(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    with pytest.raises(DsourceError, match="Distilled overrides compute_loss"):
        PerExampleModel(Distilled([keras.layers.Dense(1)])).compile("sgd", "mse")


def test_a_stored_model_opens():
    model = keras.saving.load_model(Path(__file__).with_name("per_example_model_v1.keras"))
    assert (type(model), model.clip_norm, model.microbatches, model.method) == (PerExampleModel, 0.5, 2, "rules")
    assert model.optimizer.iterations.numpy() == 1
    np.testing.assert_allclose(model(np.array([[1.0, 2.0]])), [[5.5]])


@pytest.mark.parametrize(
    "options", [{"clip_norm": 0}, {"clip_norm": np.nan}, {"microbatches": 1.5}, {"memory_limit": 0}]
)
def test_bad_options(options):
    with pytest.raises(DsourceError, match=next(iter(options))):
        PerExampleModel(small(), **options)


def test_a_summed_loss_gets_a_warning():
    with pytest.warns(UserWarning, match="update is the mean"):
        PerExampleModel(small()).compile("sgd", keras.losses.MeanSquaredError(reduction="sum"))


def test_a_recurrent_network_trains_with_xla_as_without(assert_close):
    def step(jit_compile):
        keras.utils.set_random_seed(0)
        network = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(4, 2), layers.SimpleRNN(3)])
        return one_step(PerExampleModel(network, clip_norm=0.1, method="loop"), TOKENS, jit_compile=jit_compile)[0]

    assert_close(step(True), step(False))
