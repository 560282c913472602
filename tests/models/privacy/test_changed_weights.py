"""The ledger describes only weights that it has seen, by whatever route others arrive."""

import math
from pathlib import Path

import keras
import numpy as np
import pytest

from dsource.models import PerExampleModel, PrivateModel
from dsource.models.privacy.callbacks import may_write_between_steps
from dsource.models.privacy.ledger import Ledger, Record

X = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
Y = X[:, :1]


def network():
    frozen = keras.layers.Dense(3, trainable=False)
    return keras.Sequential([keras.Input((4,)), frozen, keras.layers.Dense(1)])


def private(inner=None, optimizer="sgd", **options):
    model = PrivateModel(inner or network(), clip_norm=1.0, noise_multiplier=2.0, accountant="rdp", **options)
    model.compile(optimizer, "mse")
    return model


def fit(model, *callbacks, **options):
    model.fit(X, Y, batch_size=10, verbose=0, callbacks=list(callbacks), **options)


def with_history():
    """As if it had been trained, without the time that planning a step takes."""
    model = private()
    Ledger(model.network).begin_training()
    Ledger(model.network).add(Record(0.1, 1.5, 7))
    return model


def nudge(model, layer=-1):
    bias = model.network.layers[layer].bias
    bias.assign(bias + 1e-3)


def train_plainly(model, folder):
    model.network.compile("sgd", "mse")
    model.network.train_on_batch(X, Y)


def train_clipped(model, folder):
    other = PerExampleModel(model.network, clip_norm=1.0, method="loop")
    other.compile("sgd", "mse")
    other.train_on_batch(X, Y)


def load_into_network(model, folder):
    network().save_weights(folder / "other.weights.h5")
    model.network.load_weights(folder / "other.weights.h5")


def load_legacy_file(model, folder):
    keras.Sequential([keras.Input((4,)), network()]).save(folder / "other.h5")
    keras.saving.load_weights(model, folder / "other.h5")


ROUTES = {
    "assign": lambda model, folder: nudge(model),
    "assign to a frozen layer": lambda model, folder: nudge(model, 0),
    "set_weights": lambda model, folder: model.set_weights(network().get_weights()),
    "the network's own training": train_plainly,
    "the other wrapper": train_clipped,
    "load into the network": load_into_network,
    "keras.saving.load_weights": load_legacy_file,
}


@pytest.mark.parametrize("route", ROUTES)
def test_any_other_change_ends_the_guarantee_for_good(route, tmp_path):
    model = with_history()
    before = model.get_weights()
    ROUTES[route](model, tmp_path)
    model.save_weights(tmp_path / "m.weights.h5")
    model.set_weights(before)
    loaded = private()
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
    for each in (model, loaded, private(model.network)):
        assert each.epsilon() == math.inf
        assert each.no_guarantee == "its weights were changed outside of private training"


def test_loaded_weights_are_watched_too(tmp_path):
    with_history().save(tmp_path / "m.keras")
    for path in (tmp_path / "m.keras", Path(__file__).with_name("private-checksums.keras")):
        loaded = keras.saving.load_model(path)
        assert 0 < loaded.epsilon() < math.inf
        nudge(loaded)
        assert loaded.epsilon() == math.inf
    unasked = keras.saving.load_model(tmp_path / "m.keras")
    nudge(unasked)
    assert unasked.epsilon() == math.inf


def test_freezing_layers_after_training_changes_no_weight(tmp_path):
    model = with_history()
    model.network.layers[-1].trainable = False
    model.compile("sgd", "mse")
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").epsilon() == model.epsilon() < math.inf


@pytest.mark.parametrize("change", [np.negative, np.flipud, lambda kernel: kernel + np.eye(64, 510, 509)])
def test_large_weights_are_checked_whole(change):
    layer = keras.layers.Dense(510, use_bias=False)
    model = private(keras.Sequential([keras.Input((64,)), layer]))
    Ledger(model.network).begin_training()
    assert model.epsilon() == 0
    layer.kernel.assign(change(layer.kernel.numpy()))
    assert model.epsilon() == math.inf


def test_weights_before_the_first_step_are_public_unless_they_came_through_a_wrapper(tmp_path):
    model = private(target_epsilon=9)
    load_into_network(model, tmp_path)
    assert model.epsilon() == 0
    with pytest.warns(UserWarning, match="count as public"):
        fit(model)
    assert 0 < model.epsilon() < 9

    for route in (train_clipped, load_legacy_file):
        model = private()
        route(model, tmp_path)
        Ledger(model.network).begin_training()
        assert model.epsilon() == math.inf


@pytest.fixture(scope="module")
def planned():
    return private()


@pytest.fixture
def trained(planned, monkeypatch):
    """The same model for each test, so that its step is traced once, but with no history."""
    monkeypatch.setattr("dsource.models.privacy.ledger._RECORDS", {})
    monkeypatch.setattr("dsource.models.step.seen_weights._HISTORIES", {})
    return planned


HOOKS = ["on_epoch_begin", "on_train_batch_begin", "on_train_batch_end", "on_test_begin", "on_epoch_end"]


@pytest.mark.parametrize("hook", HOOKS)
def test_one_change_by_a_callback_is_not_lost_among_the_steps(trained, hook):
    calls = []

    def change_once(*_, **__):
        calls.append(hook)
        if len(calls) == 2:
            nudge(trained)

    fit(trained, keras.callbacks.LambdaCallback(**{hook: change_once}), epochs=3, validation_data=(X, Y))
    assert trained.epsilon() == math.inf


def test_going_back_to_weights_of_the_same_run_keeps_the_guarantee(trained, tmp_path):
    states = [trained.get_weights()]
    keep = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: states.append(trained.get_weights()))
    fit(trained, keep, epochs=2)
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=1)
    fit(trained, save)
    trained.network.save_weights(tmp_path / "network.weights.h5")
    spent = trained.epsilon()
    assert spent < math.inf
    for state in states:
        trained.set_weights(state)
        assert trained.epsilon() == spent
    trained.load_weights(tmp_path / "1-1.weights.h5")
    assert trained.epsilon() == spent
    trained.network.load_weights(tmp_path / "network.weights.h5")
    assert trained.epsilon() == spent


def test_a_network_that_an_eager_fit_builds_is_watched():
    model = private(keras.Sequential([keras.layers.Dense(1)]))
    model.compile("sgd", "mse", run_eagerly=True)
    fit(model)
    assert model.no_guarantee is None
    nudge(model)
    assert model.epsilon() == math.inf


def test_a_moving_average_of_the_weights_keeps_the_guarantee():
    model = private(optimizer=keras.optimizers.SGD(use_ema=True))
    fit(model, epochs=2)
    fit(model, keras.callbacks.SwapEMAWeights(swap_on_epoch=True), epochs=2, validation_data=(X, Y))
    assert model.no_guarantee is None
    fit(model, keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: nudge(model)))
    assert model.epsilon() == math.inf


def test_only_callbacks_that_can_reach_a_model_cost_a_check_at_every_step():
    class Own(keras.callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            pass

    losses, models = [], [network()]
    hooks = {
        lambda step, logs: losses.append(logs["loss"]): False,
        lambda step, logs: models[0].set_weights([]): True,
        lambda step, logs: [nudge(model) for model in losses]: True,
        models[0].train_on_batch: True,
    }
    for hook, expected in hooks.items():
        assert may_write_between_steps(keras.callbacks.LambdaCallback(on_train_batch_end=hook)) == expected
    assert may_write_between_steps(Own())
    assert not may_write_between_steps(keras.callbacks.ProgbarLogger())
