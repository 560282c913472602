"""No way of taking steps escapes the ledger, and nothing winds it back."""

import math
import pickle
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from dsource import DataSource, DsourceError
from dsource.models import PerExampleModel, PrivateModel, epsilon
from dsource.models.privacy.accounting import LedgerEntry, total_epsilon
from dsource.models.privacy.ledger import Ledger, Record
from dsource.models.privacy.settings import default_delta
from dsource.sources.lazy_tf import tf

SAMPLE = Path(__file__).with_name("private-0.1.keras")


def spent(rate, noise, steps):
    return epsilon(sampling_rate=rate, noise_multiplier=noise, steps=steps, delta=1e-5, accountant="rdp")


def steps_of(model):
    return sum(entry.steps for entry in model.ledger)


def on_step(action):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: action(step))


def interrupt_at(last):
    def interrupt(step):
        if step == last:
            raise KeyboardInterrupt

    return on_step(interrupt)


@pytest.fixture
def with_history(linear):
    def make(steps=7, **options):
        model = linear(loss="mse", **options)
        Ledger(model.network).add(Record(0.1, 1.5, steps))
        return model

    return make


def test_every_way_of_running_fit_is_counted(linear, recorded, data):
    model = linear()
    assert model.epsilon() == 0

    def taken(*arguments, **options):
        before = steps_of(model)
        model.fit(*arguments, **options, batch_size=20, verbose=0)
        assert steps_of(model) == int(model.optimizer.iterations)
        return steps_of(model) - before

    assert taken(*data, epochs=4) == 10
    assert model.history.history["epsilon"] == [spent(0.4, 2, steps) for steps in (3, 5, 8, 10)]
    assert taken(*data, epochs=4, initial_epoch=3) == 2
    assert taken(*data, epochs=2, steps_per_epoch=7) == 14
    assert taken(*data, epochs=1, initial_epoch=1) == 0
    assert taken(recorded(*data), validation_data=recorded(*data)) == 3
    assert {"val_loss", "epsilon"} <= set(model.history.history)
    assert taken(*data, callbacks=keras.callbacks.CallbackList(add_history=True, model=model)) == 3
    assert model.history.history["epsilon"] == [model.epsilon()]
    with pytest.raises(KeyboardInterrupt):
        taken(*data, callbacks=[interrupt_at(1)])
    assert model.ledger == (LedgerEntry(0.4, 2, 34, False),)

    assert taken(*data, validation_split=0.2) == 2
    assert model.ledger[-1] == LedgerEntry(0.5, 2, 2, False)
    assert model.epsilon(delta=1e-7) > model.epsilon() == total_epsilon(model.ledger, 1e-5, "rdp")


def test_a_callback_can_change_the_noise_between_steps(linear, data):
    model = linear(compile={"run_eagerly": True})
    model.fit(*data, batch_size=20, verbose=0, callbacks=[on_step(lambda step: setattr(model, "noise_multiplier", 3))])
    assert model.ledger == (LedgerEntry(0.4, 2, 1, False), LedgerEntry(0.4, 3, 2, False))


def test_training_stops_before_the_budget_even_inside_an_execution(linear, data):
    model = linear(target_epsilon=spent(0.1, 2, 17) + 1e-6, compile={"steps_per_execution": 4})
    with pytest.warns(UserWarning, match="stops 33 steps early"):
        history = model.fit(*data, batch_size=5, epochs=5, verbose=0).history
    assert steps_of(model) == int(model.optimizer.iterations) == 17
    assert history["epsilon"] == [spent(0.1, 2, 10), spent(0.1, 2, 17)]

    with pytest.raises(DsourceError, match="Not one step"):
        model.fit(*data, batch_size=5, verbose=0)
    with pytest.raises(DsourceError, match="target epsilon"):
        model.train_on_batch(*data)
    with pytest.raises(DsourceError, match="target epsilon"):
        model.fit(iter([data]), verbose=0)
    assert int(model.optimizer.iterations) == 17
    assert model.no_guarantee is None


def test_calibration_counts_a_backup_that_was_written_mid_epoch(linear, data, tmp_path):
    def fit(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=3)
        model.fit(*data, batch_size=5, epochs=3, verbose=0, callbacks=[backup, *callbacks])

    with pytest.raises(KeyboardInterrupt):
        fit(linear(noise_multiplier=3.0), interrupt_at(5))
    resumed = linear(noise_multiplier=None, target_epsilon=1.5)
    fit(resumed)
    assert resumed.ledger == (LedgerEntry(0.1, 3, 6, False), LedgerEntry(0.1, resumed.noise_multiplier, 30, False))
    assert 1.49 < resumed.epsilon() <= 1.5


def test_older_weights_do_not_rewind_it_and_files_carry_it(linear, data, tmp_path):
    model = linear(loss="mse")
    worsening = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(badness=epoch))
    stop = keras.callbacks.EarlyStopping("badness", mode="min", patience=2, restore_best_weights=True)
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    model.fit(*data, batch_size=10, epochs=9, verbose=0, callbacks=[worsening, stop, save])
    assert steps_of(model) == 15
    model.load_weights(tmp_path / "1.keras")
    assert steps_of(model) == 15

    loaded = keras.saving.load_model(tmp_path / "2.keras")
    assert loaded.epsilon() == spent(0.2, 2, 10)
    loaded.noise_multiplier = 4
    loaded.fit(*data, batch_size=25, verbose=0)
    assert loaded.ledger == (LedgerEntry(0.2, 2, 10, False), LedgerEntry(0.5, 4, 2, False))
    loaded.load_weights(tmp_path / "3.keras")
    assert loaded.ledger == (LedgerEntry(0.2, 2, 15, False), LedgerEntry(0.5, 4, 2, False))


@pytest.mark.parametrize(
    "kind", ["weights", "shards", "pickle", pytest.param("tf", marks=pytest.mark.tensorflow), "h5"]
)
def test_other_ways_of_saving_carry_it(with_history, linear, tmp_path, kind):
    model, other = with_history(), linear(loss="mse", noise_multiplier=9)
    if kind == "weights":
        model.save_weights(tmp_path / "m.weights.h5")
        other.load_weights(tmp_path / "m.weights.h5")
    elif kind == "shards":
        model.save_weights(tmp_path / "m.weights.json", max_shard_size=1)
        other.load_weights(tmp_path / "m.weights.json")
    elif kind == "pickle":
        other = pickle.loads(pickle.dumps(model))
    elif kind == "tf":
        tf.train.Checkpoint(model=other).restore(tf.train.Checkpoint(model=model).save(tmp_path / "m"))
    else:
        with pytest.raises(DsourceError, match=r"\.keras"):
            keras.saving.save_model(model, tmp_path / "m.h5")
        return
    assert other.ledger == model.ledger == (LedgerEntry(0.1, 1.5, 7, False),)


def test_it_follows_the_layers_and_not_their_config(with_history):
    model = with_history()
    options = {"clip_norm": 2, "noise_multiplier": 1}
    assert PrivateModel(model.network, **options).ledger == model.ledger
    with_new_head = keras.Sequential([keras.Input((4,)), model.network.layers[0], keras.layers.Dense(3)])
    assert PrivateModel(with_new_head, **options).ledger == model.ledger
    assert PrivateModel.from_config(model.get_config()).ledger == ()


def test_a_file_without_checksums_opens_whole_but_has_no_epsilon(data, tmp_path):
    model = keras.saving.load_model(SAMPLE)
    assert model.ledger == (LedgerEntry(0.1, 2.0, 10, False), LedgerEntry(0.2, 3.0, 5, True))
    assert (model.clip_norm, model.noise_multiplier, model.microbatches, model.delta) == (1.0, 3.0, 4, 1e-5)
    model.save(tmp_path / "again.keras")
    for opened in (model, keras.saving.load_model(tmp_path / "again.keras")):
        assert opened.epsilon() == math.inf
        assert "0.1.0" in opened.no_guarantee and ";" not in opened.no_guarantee


def test_a_file_with_checksums_keeps_its_epsilon():
    model = keras.saving.load_model(SAMPLE.with_name("private-checksums.keras"))
    assert (model.ledger, model.privacy_unit) == ((LedgerEntry(0.2, 2.0, 10, False),), "example")
    assert model.epsilon() == pytest.approx(1.6177, abs=1e-4)
    np.testing.assert_allclose(model.get_weights()[1], [-0.01253159])


def test_a_file_of_schema_2_keeps_its_unit_and_its_epsilon():
    model = keras.saving.load_model(SAMPLE.with_name("private-schema-2.keras"))
    assert (model.ledger, model.privacy_unit) == ((LedgerEntry(0.2, 2.0, 10, False),), "group")
    assert model.epsilon() == pytest.approx(1.6177, abs=1e-4)
    np.testing.assert_allclose(model.get_weights()[1], [-0.00414407], rtol=1e-5)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_merged_adapters_keep_the_guarantee(data, tmp_path, suffix):
    def make():
        body = [keras.layers.Embedding(9, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
        network = keras.Sequential([keras.Input((4,), dtype="int32"), *body])
        for layer in body[::2]:
            layer.enable_lora(1, 3)
        model = PrivateModel(network, clip_norm=1, noise_multiplier=2, accountant="rdp")
        model.compile("sgd", "mse")
        return model

    model, path = make(), tmp_path / f"m{suffix}"
    model.fit(np.abs(data[0]).astype("int32"), data[1], verbose=0)
    if suffix == ".keras":
        model.save(path)
        loaded = keras.saving.load_model(path)
    else:
        model.save_weights(path)
        loaded = make()
        loaded.load_weights(path)
    assert loaded.epsilon() == model.epsilon() < math.inf
    loaded.network.layers[0].lora_embeddings_a.assign(np.ones((9, 1)))
    assert loaded.epsilon() == math.inf


def test_the_default_delta_follows_the_number_of_examples(linear, tmp_path):
    model, x = linear(1, loss="mse"), np.zeros((300_000, 1), "float32")
    model.fit(x, x, batch_size=10, steps_per_epoch=1, verbose=0)
    model.save(tmp_path / "m.keras")
    assert model.delta == keras.saving.load_model(tmp_path / "m.keras").delta == 3e-7
    assert [default_delta(count) for count in (1, 10**4, 10**5, 10**6 + 1)] == [1e-5, 1e-5, 1e-6, 9e-8]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_weights_without_a_readable_ledger_have_no_guarantee(linear, data, tmp_path):
    model = linear(target_epsilon=9)
    PerExampleModel(linear().network).save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert model.epsilon() == math.inf
    with pytest.raises(DsourceError, match="without a readable privacy ledger"):
        model.fit(*data, verbose=0)

    for text, message in [('{"schema": 3}', "newer dsource"), ("[", "Cannot read")]:
        model = linear()
        with pytest.raises(DsourceError, match=message):
            Ledger(model.network).merge_json(text)
        assert model.epsilon() == math.inf


def test_formats_that_hold_no_ledger_end_the_guarantee(with_history, linear, tmp_path):
    trained, from_legacy, from_tree = with_history(), linear(), linear()
    keras.Sequential([keras.Input((4,)), trained.network]).save(tmp_path / "m.h5")
    from_legacy.load_weights(tmp_path / "m.h5")
    from_tree.set_state_tree({"trainable_variables": from_tree.get_state_tree()["trainable_variables"]})
    assert from_legacy.epsilon() == from_tree.epsilon() == math.inf


class StreamOnly(DataSource):
    def __init__(self, data):
        self.data = data

    def get_inputs(self, mode, batch_size=None):
        x, y = self.data
        return ((x[start:][:batch_size], y[start:][:batch_size]) for start in range(0, len(x), batch_size))


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_ready_made_batches_train_but_end_the_guarantee_for_good(linear, updates, data, tmp_path):
    model = linear(loss="mse")
    model.save_weights(tmp_path / "before.weights.h5")
    with pytest.warns(UserWarning, match="no privacy guarantee"):
        assert updates(model, StreamOnly(data), batch_size=25).all()
    assert model.history.history["epsilon"] == [math.inf]
    model.load_weights(tmp_path / "before.weights.h5")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.epsilon() == math.inf
    assert "did not sample" in loaded.no_guarantee


def test_a_batch_slipped_in_by_a_callback_ends_the_guarantee(linear, data):
    model = linear()
    model.fit(*data, batch_size=50, verbose=0, callbacks=[on_step(lambda step: model.train_on_batch(*data))])
    assert (int(model.optimizer.iterations), steps_of(model), model.epsilon()) == (2, 1, math.inf)


def test_a_fixed_seed_ends_the_guarantee_and_is_not_saved(linear, data, tmp_path):
    model = linear(loss="mse", seed=918273645)
    model.fit(*data, verbose=0)
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert not any(b"918273645" in archive.read(name) for name in archive.namelist())
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.epsilon() == math.inf
    assert "fixed seed" in loaded.no_guarantee


def test_class_weights_and_nested_inputs_reach_the_step(updates):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    outputs = keras.layers.Dense(1, None, False, "zeros")(keras.ops.concatenate([inputs["a"], inputs["b"]], 1))
    model = PrivateModel(keras.Model(inputs, outputs), clip_norm=1, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(1.0), keras.losses.BinaryCrossentropy(from_logits=True))
    x = {"a": np.array([[1.0], [0.0]]), "b": np.array([[0.0], [1.0]])}
    step = updates(model, x, np.array([0, 1]), class_weight={0: 0.5, 1: 100}, batch_size=2)[0]
    np.testing.assert_allclose(step * 2, [0.25, -1], atol=1e-6)
    assert "without noise" in model.no_guarantee


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_norm": None}, "clip_norm"),
        ({"noise_multiplier": None}, "target_epsilon"),
        ({"noise_multiplier": math.nan}, "noise_multiplier"),
        ({"target_epsilon": 0}, "target_epsilon"),
        ({"delta": 1}, "delta"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_are_named(linear, options, message):
    with pytest.raises(DsourceError, match=message):
        linear(**options)


def test_data_that_cannot_be_sampled_truly_is_refused(linear, recorded, data):
    model, (x, y) = linear(), data
    doubling = recorded(x, y)
    doubling.get_examples = lambda mode, indices: (x[indices * 2], y[indices * 2])
    for arguments, options, message in [
        ((x, y), {"batch_size": 51}, "more than the 50 examples"),
        ((x, y[1:]), {}, "one row per example"),
        ((x[:0], y[:0]), {}, "empty"),
        ((x, y.tolist()), {}, "np.asarray"),
        ((doubling,), {}, "exactly one row"),
        ((doubling, y), {}, "only the source"),
    ]:
        with pytest.raises(DsourceError, match=message):
            model.fit(*arguments, **options, verbose=0)
    model.delta = 0.02
    with pytest.warns(UserWarning, match="well below 0.02"):
        model.fit(x, y, epochs=0, verbose=0)
    assert model.ledger == ()


def test_an_overridden_step_is_refused(linear, data):
    class Mixing(PrivateModel):
        def train_step(self, data):
            return super().train_step((data[0] + data[0][::-1], data[1]))

    model = Mixing(linear().network, clip_norm=1, noise_multiplier=1)
    model.compile("sgd", "mse")
    with pytest.raises(DsourceError, match="overrides train_step"):
        model.fit(*data, verbose=0)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_a_source_that_yields_its_batches_is_validated_on_in_every_epoch(linear, recorded, data):
    model = linear(loss="mse")
    losses = model.fit(*data, epochs=2, validation_data=recorded(*data), verbose=0).history["val_loss"]
    assert len(losses) == 2
    assert losses[1] == pytest.approx(np.mean((data[0] @ model.get_weights()[0] - data[1]) ** 2), rel=1e-4)
