"""Ways around the noise, other than the clipped sum: each is refused, made private, or ends the guarantee."""

import csv
import math
import zipfile

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

from dsource import DsourceError
from dsource.models import PrivateModel, PythonLoss, per_example_norms, private_adapt
from dsource.models.privacy import statistics
from dsource.models.privacy.randomness import Randomness
from dsource.sources import from_path

TEXTS = np.array(["a cough", "a fever"] * 300 + ["member zz4711"], object)
NUMBERS = np.random.default_rng(0).normal([50_000, 0.01], [12_000, 0.002], (4000, 2)).astype("float32")


def private(*front, loss="mse", **options):
    options = {"clip_norm": 1, "noise_multiplier": 2, "accountant": "rdp", **options}
    model = PrivateModel(keras.Sequential([*front, layers.Dense(1)]), **options)
    model.compile("sgd", loss)
    return model


def one_step(model, x, **options):
    model.fit(x, np.ones(len(x)), steps_per_epoch=1, verbose=0, **options)
    return model


# adapt


class Centring(layers.Layer):
    def adapt(self, data):
        self.centre = data.mean(0)

    def call(self, x):
        return x - self.centre


@pytest.mark.parametrize(
    "make",
    [
        layers.Normalization,
        Centring,
        pytest.param(lambda: layers.Discretization(num_bins=3), marks=pytest.mark.tensorflow),
        pytest.param(lambda: layers.TextVectorization(output_mode="multi_hot"), marks=pytest.mark.tensorflow),
        pytest.param(lambda: layers.StringLookup(output_mode="one_hot"), marks=pytest.mark.tensorflow),
    ],
)
def test_an_adapted_layer_is_refused_unless_it_is_declared_public(make):
    layer = make()
    x = TEXTS if hasattr(layer, "get_vocabulary") else NUMBERS
    layer.adapt(x)
    with pytest.raises(DsourceError, match=rf"private_adapt.*public_statistics=\['{layer.name}'\]"):
        one_step(private(layer), x)
    model = one_step(private(layer, public_statistics=[layer.name]), x)
    assert model.epsilon() < math.inf
    model.public_statistics = False
    assert layer.name in model.no_guarantee


def test_statistics_that_the_constructor_was_given_are_public():
    model = private(keras.Input((2,)), layers.Normalization(mean=1, variance=2), layers.Normalization())
    assert one_step(model, NUMBERS).epsilon() < 9


@pytest.mark.tensorflow
def test_a_private_vocabulary_lacks_the_rare_word_and_is_charged_for(tmp_path):
    layer = layers.TextVectorization(output_mode="tf_idf")
    private_adapt(layer, TEXTS, epsilon=1)
    assert set(layer.get_vocabulary()) == {"[UNK]", "a", "cough", "fever"}
    model = private(keras.Input((), dtype="string"), layer, noise_multiplier=None, target_epsilon=2, accountant="pld")
    assert 0.99 < model.epsilon() <= 1.001
    one_step(model, TEXTS).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert not any(b"zz4711" in archive.read(name) for name in archive.namelist())
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [entry.purpose for entry in loaded.ledger] == [f"the vocabulary of {layer.name}", "training"]
    assert 1.99 < loaded.epsilon() == model.epsilon() <= 2


def test_private_moments_are_near_the_true_ones_and_a_later_adapt_is_noticed():
    layer = layers.Normalization()
    private_adapt(layer, NUMBERS, epsilon=2)
    scaled = np.asarray(layer(NUMBERS))
    np.testing.assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0], [1, 1]], atol=0.25)
    model = one_step(private(layer), NUMBERS)
    assert 2 < model.epsilon() < math.inf
    layer.adapt(NUMBERS)
    assert model.epsilon() == math.inf


def test_private_bins_share_the_rows_out_and_survive_a_file(tmp_path):
    layer, x = layers.Discretization(num_bins=4, output_mode="one_hot"), NUMBERS[:, :1]
    private_adapt(layer, x, epsilon=2)
    np.testing.assert_allclose(np.mean(layer(x), 0).ravel(), 0.25, atol=0.06)
    one_step(private(keras.Input((1,)), layer, layers.Flatten()), x).save(tmp_path / "m.keras")
    assert 2 < keras.saving.load_model(tmp_path / "m.keras").epsilon() < math.inf


def test_the_words_of_one_unit_show_no_more_often_than_delta():
    randomness = Randomness(0)
    for words in (1, 5, 500):
        shown = [bool(statistics.common_keys([range(words)], 1.0, 0.1, randomness, most=5)) for _ in range(500)]
        assert 0 < np.mean(shown) < 0.135


def test_a_source_that_one_example_could_renumber_is_refused(tmp_path):
    x, names = np.ones((6, 1)), ["b", "c", "b", "c", "b", "a"]
    np.savez(tmp_path / "d.npz", x=x, y=names)
    (tmp_path / "d.csv").write_text("town,label\nOslo,b\nOslo,c\nBergen,b\nBergen,c\n")
    for file, message in (("d.npz", "Give it class_names"), ("d.csv", "encodes a table privately")):
        with pytest.raises(DsourceError, match=message):
            private().fit(from_path(tmp_path / file))
    np.savez(tmp_path / "d.npz", x=x[:5], y=names[:5])
    assert private().fit(from_path(tmp_path / "d.npz"), verbose=0).history["epsilon"][0] < math.inf


# Exact metrics


@pytest.mark.parametrize(
    "make",
    [
        lambda: callbacks.EarlyStopping("gradient_norm", mode="min"),
        lambda: callbacks.ReduceLROnPlateau("loss"),
        lambda: callbacks.ModelCheckpoint("m.keras", "loss", save_best_only=True),
        lambda: callbacks.ModelCheckpoint("{loss:.3f}.keras"),
        lambda: callbacks.EarlyStopping("val_loss"),
        callbacks.TerminateOnNaN,
    ],
)
def test_a_callback_that_monitors_an_exact_metric_is_refused(linear, data, make):
    model = linear()
    with pytest.raises(DsourceError, match="measured on the training data"):
        model.fit(*data, validation_data=(data[0][:9], data[1][:9]), verbose=0, callbacks=[make()])
    assert model.ledger == ()


def test_exact_metrics_are_shown_but_not_written(linear, data, tmp_path):
    model, shown = linear(), []
    show = callbacks.LambdaCallback(on_epoch_end=lambda _, logs: shown.append(logs["loss"]))
    used = [show, callbacks.CSVLogger(tmp_path / "log.csv"), callbacks.ReduceLROnPlateau("val_loss")]
    model.fit(*data, epochs=2, validation_data=(data[0] + 1, data[1]), verbose=0, callbacks=used)
    assert shown == model.history.history["loss"] and model.no_guarantee is None
    model.fit(*data, verbose=0)
    assert not np.any(keras.tree.flatten(model.get_state_tree("numpy_array")["metrics_variables"]))
    with (tmp_path / "log.csv").open() as log:
        assert set(next(csv.reader(log))) == {"epoch", "epsilon", "val_loss"}


@pytest.mark.parametrize("control", ["stop_training", "learning_rate"])
def test_a_callback_that_steers_by_an_exact_metric_ends_the_guarantee(linear, data, control):
    class Steering(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.loss = dict(logs)["loss"]

        def on_epoch_end(self, epoch, logs=None):
            setattr(self.model if control == "stop_training" else self.model.optimizer, control, 2 + self.loss**2)

    model = linear()
    with pytest.warns(UserWarning, match="Steering has read an exact training metric"):
        model.fit(*data, verbose=0, callbacks=[Steering()])
    assert "steered" in model.no_guarantee


# State


def running_mean(self, x):
    self.mean = 0.99 * getattr(self, "mean", 0.0) + 0.01 * x.mean()
    return x - self.mean


def running_maximum(self, x):
    self.largest = max(getattr(self, "largest", 1.0), float(np.abs(x).max()))
    return x / self.largest


def filled_from_the_last(self, x):
    self.last = np.where(np.abs(x) > 2, getattr(self, "last", 0), x)
    return self.last


def counted(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * (self.calls % 7)


@pytest.mark.parametrize("change", [running_mean, running_maximum, filled_from_the_last, counted])
def test_a_source_or_loss_that_remembers_examples_is_refused(linear, recorded, data, change):
    class Remembering(recorded):
        def get_examples(self, mode, indices):
            return np.stack([change(self, self.x[index]) for index in indices]), self.y[indices]

        def gradient(self, scores, labels):
            return change(self, labels * 3)

    with pytest.raises(DsourceError, match=r"keeps state between examples|other values for an example alone"):
        linear().fit(Remembering(*data), batch_size=50, verbose=0)
    with pytest.raises(DsourceError, match="keeps state between examples"):
        linear(loss=PythonLoss(Remembering(*data).gradient)).fit(*data, batch_size=50, verbose=0)


def test_a_source_may_cache_and_augment_but_its_seed_is_ignored(linear, recorded, updates, data):
    class Augmenting(recorded):
        def get_examples(self, mode, indices):
            x = np.stack([self.cache.setdefault(index, self.x[index] * 2) for index in indices])
            return x + self.rng.normal(size=x.shape), self.y[indices]

    steps = []
    for _ in range(2):
        source, model = Augmenting(*data), linear(noise_multiplier=1e-9)
        source.cache, source.rng = {}, np.random.default_rng(0)
        steps.append(updates(model, source, batch_size=50))
        assert model.no_guarantee is None
    assert np.abs(steps[0] - steps[1]).max() > 1e-4


def test_any_other_loss_that_keeps_state_ends_the_guarantee(linear, data):
    class Scaling(PythonLoss):
        def checked_gradient(self, scores, labels):
            return running_mean(self, labels)

    model = linear(loss=Scaling(np.subtract))
    with pytest.warns(UserWarning, match=r"A step changed loss\[0\].mean"):
        model.fit(*data, verbose=0)
    assert "keeps state" in model.no_guarantee


@pytest.mark.tensorflow
def test_tensorflows_own_random_ops_ignore_their_seeds(updates):
    import tensorflow as tf

    def step():
        keras.utils.set_random_seed(0)
        shake = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1), (2,))
        return updates(private(keras.Input((2,)), shake, noise_multiplier=1e-9), np.ones((4, 2)), np.ones(4))

    assert np.abs(step() - step()).max() > 1e-6


# Losses that need the batch


def in_batch_softmax(labels, outputs):
    scores = outputs[:, :2] @ ops.transpose(outputs[:, 2:])
    return ops.logsumexp(scores, 1) - ops.diagonal(scores)


class Contrasting(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(in_batch_softmax(None, x)))
        return x


@pytest.mark.parametrize(
    ("last", "loss"),
    [(layers.UnitNormalization, keras.losses.Circle()), (layers.Identity, in_batch_softmax), (Contrasting, None)],
    ids=["circle", "two towers", "add_loss"],
)
def test_a_loss_that_needs_the_batch_is_refused(data, last, loss):
    network, labels = keras.Sequential([keras.Input((4,)), layers.Dense(4), last()]), np.arange(50) % 3
    with pytest.raises(DsourceError, match="needs the batch"):
        per_example_norms(network, loss, data[0], labels)
    model = PrivateModel(network, clip_norm=1, target_epsilon=1)
    model.compile("sgd", loss)
    with pytest.raises(DsourceError, match="needs the batch"):
        model.fit(data[0], labels, verbose=0)
    assert model.ledger == ()
