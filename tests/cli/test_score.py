import csv
import itertools
import json
import sys
import threading
import time
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from PIL import Image

from dsource import DataSource
from dsource.cli.main import main
from dsource.models import PrivateModel

FLIPPED = [3, 150, 299]


class Points(DataSource):
    """Three far-apart clusters, with a few wrong labels."""

    def __init__(self):
        self.y = np.arange(300) % 3
        self.x = (3 * np.eye(3)[self.y] + np.random.default_rng(0).normal(0, 0.3, (300, 3))).astype("float32")
        self.y[FLIPPED] = (self.y[FLIPPED] + 1) % 3
        self.drawn = []

    def get_inputs(self, mode, batch_size=None):
        dataset = tf.data.Dataset.from_tensor_slices((self.x, self.y)).shuffle(300)
        return dataset.batch(batch_size) if batch_size else dataset

    def get_epoch_length(self, mode):
        return 300

    def get_examples(self, mode, indices):
        return self.x[indices], self.y[indices]

    def get_example_ids(self, mode):
        return [f"$point_{index}$" for index in range(300)]

    def feature_vis(self, features):
        self.drawn.append(features)
        return lambda axes: axes.set_facecolor("#ff00ff")


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The user's module, whose objects the command finds as `user:NAME`."""
    module = types.ModuleType("user")
    module.points = Points()
    module.model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(3)])
    module.model.compile(keras.optimizers.SGD(0.3, 0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    monkeypatch.setitem(sys.modules, "user", module)
    monkeypatch.chdir(tmp_path)
    return module


def run(command, status=0):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == status, result.output
    return result


def read(path="dsource-scores.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def expected(points, checkpoints):
    """Softmax regression has both scores in closed form."""
    losses, squares = [], []
    for kernel, bias in checkpoints:
        chances = np.exp(points.x.astype(float) @ kernel + bias)
        chances /= chances.sum(axis=1, keepdims=True)
        losses.append(-np.log(chances[np.arange(300), points.y]))
        squares.append(((chances - np.eye(3)[points.y]) ** 2).sum(axis=1) * ((points.x**2).sum(axis=1) + 1))
    return np.mean(losses, axis=0), np.mean(squares, axis=0)


def assert_scores(rows, losses, squares):
    indices = [int(row["index"]) for row in rows]
    assert sorted(indices) == list(range(300))
    np.testing.assert_allclose([float(row["loss"]) for row in rows], losses[indices], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose([float(row["self_influence"]) for row in rows], squares[indices], rtol=1e-3, atol=1e-6)


def test_an_untrained_model_is_trained_briefly_and_left_as_it_was(user):
    before = user.model.get_weights()
    result = json.loads(run("score user:points --model user:model -n 3 --batch-size 30 --seed 0 --json -").stdout)
    assert (result["schema"], result["examples"], result["checkpoints"], result["trained_epochs"]) == (1, 300, 5, 5)
    assert sorted(row["index"] for row in result["top"]) == FLIPPED
    first = read()[0]
    index = int(first["index"])
    assert (first["name"], first["predicted"]) == (f"$point_{index}$", str(index % 3))
    assert first["label"] == str(user.points.y[index])
    np.testing.assert_array_equal(user.points.drawn, user.points.x[[row["index"] for row in result["top"]]])
    assert (np.asarray(Image.open("dsource-scores.png").convert("RGB")) == (255, 0, 255)).all(axis=-1).mean() > 0.1
    np.testing.assert_equal(user.model.get_weights(), before)
    assert int(user.model.optimizer.iterations) == 0


def test_a_run_is_scored_at_each_of_its_checkpoints(user):
    run("train user:points --model user:model --epochs 2 --output run")
    run("score user:points --model run --by self-influence -o scores.csv")
    checkpoints = [keras.saving.load_model(file).get_weights() for file in Path("run").glob("epoch-*/network.keras")]
    losses, squares = expected(user.points, checkpoints)
    assert_scores(read("scores.csv"), losses, squares)
    assert int(read("scores.csv")[0]["index"]) == squares.argmax()
    assert Path("scores.png").exists()


def test_a_stream_is_scored_at_saved_weights_in_one_pass(user):
    Path("weights").mkdir()
    checkpoints = [[np.eye(3) * size, np.arange(3.0)] for size in (0.5, 1)]
    for weights, name in zip(checkpoints, ("epoch-9.weights.h5", "epoch-10.keras"), strict=True):
        user.model.set_weights(weights)
        (user.model.save if name.endswith(".keras") else user.model.save_weights)(f"weights/{name}")
    user.points.x[7] = np.nan
    user.stream = tf.data.Dataset.from_tensor_slices((user.points.x, user.points.y)).batch(4)
    result = run("score user:stream --model user:model --checkpoints weights")
    assert "NaN or infinite scores: 1" in result.stdout
    assert "Warning" not in result.stderr
    assert read()[0]["index"] == "7"
    assert_scores(read(), *expected(user.points, checkpoints))


def test_the_weight_files_of_a_private_model_are_scored(user):
    user.private = PrivateModel(user.model, clip_norm=1, noise_multiplier=1)
    user.private.compile("sgd", user.model.loss)
    Path("weights").mkdir()
    checkpoints = [[np.eye(3) * size, np.arange(3.0)] for size in (0.5, 1)]
    for epoch, weights in enumerate(checkpoints):
        user.model.set_weights(weights)
        user.private.save_weights(f"weights/{epoch}.weights.h5")
    assert "name the model too" in run("score user:points --checkpoints weights", status=2).stderr
    run("score user:points --model user:private --checkpoints weights -n 1")
    assert_scores(read(), *expected(user.points, checkpoints))
    assert user.private.no_guarantee is None

    keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)]).save_weights("weights/2.weights.h5")
    assert "Cannot load" in run("score user:points --model user:private --checkpoints weights", status=2).stderr


def test_a_reference_network_on_a_shuffled_stream_warns_about_its_indices(user):
    user.stream = user.points.get_inputs("train", 30)
    result = run("score user:stream --model mlp --epochs 1")
    assert "changes from pass to pass" in result.stderr
    assert len(read()) == 300


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_no_cache_or_snapshot_is_filled_or_deleted(user, mode):
    Path("stores").mkdir()
    Path("stores/train_0.lockfile").write_text("held by a live run")
    examples = tf.data.Dataset.from_tensor_slices((user.points.x, user.points.y))
    user.stored = lambda mode: examples.cache(f"stores/{mode}").snapshot(f"stores/snapshot-{mode}").batch(100)
    run(f"score user:stored --model user:model --epochs 2 --mode {mode} -n 1")
    assert len(read()) == 300
    assert [path.name for path in Path("stores").iterdir()] == ["train_0.lockfile"]


@pytest.mark.parametrize("kind", ["dataset", "generator"])
@pytest.mark.parametrize("stuck_at", [2, 5, 8], ids=["sample", "training", "scoring"])
def test_a_stall_anywhere_names_the_users_line(user, release, kind, stuck_at):
    calls = itertools.count(1)

    def fetch(start):
        if next(calls) == stuck_at:
            release.wait()
        return user.points.x[start : start + 100], user.points.y[start : start + 100]

    def batch(start):
        x, y = tf.numpy_function(fetch, [start], ["float32", "int64"])
        return tf.ensure_shape(x, (100, 3)), tf.ensure_shape(y, (100,))

    user.dataset = tf.data.Dataset.range(0, 300, 100).map(tf.autograph.experimental.do_not_convert(batch))
    user.generator = lambda: map(fetch, range(0, 300, 100))
    if kind == "generator" and stuck_at > 2:
        stuck_at += 4  # Its shapes are read first.
    before = user.model.get_weights()
    result = run(f"score user:{kind} --model user:model --epochs 1 --timeout 0.5s", status=2)
    assert "No batch arrived" in result.stderr
    assert "release.wait()" in result.stderr
    assert not list(Path().iterdir())
    np.testing.assert_equal(user.model.get_weights(), before)


def test_a_stuck_get_examples_names_its_line(user, release):
    user.points.get_examples = lambda mode, indices: release.wait()
    result = run("score user:points --timeout 0.3s", status=2)
    assert "release.wait()" in result.stderr


def test_a_slow_step_is_no_stall(user, hold_timeouts):
    is_slow = threading.Event()
    hold_timeouts(is_slow.is_set)

    def slow_to_trace(labels, logits):
        if tf.inside_function():
            is_slow.set()
            time.sleep(0.9)
            is_slow.clear()
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    user.model.compile("sgd", slow_to_trace)
    user.stream = user.points.get_inputs("train", 300)
    run("score user:stream --model user:model --epochs 1 --timeout 0.6s -n 1")
    assert len(read()) == 300


def test_a_model_that_was_made_under_a_strategy_is_trained_and_scored(user):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        user.model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
        user.model.compile(keras.optimizers.SGD(0.3, 0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    run("score user:points --model user:model --batch-size 30 --epochs 2 -n 1")
    assert sorted(int(row["index"]) for row in read()[:3]) == FLIPPED


def test_brief_training_takes_the_steps_that_fit_would(user):
    Path("script.py").write_text(
        "import user\nuser.model.fit(user.stream, steps_per_epoch=2, class_weight={0: 3.0, 1: 0.5, 2: 1.0})"
    )
    user.model.layers[0].rate = 0
    user.stream = tf.data.Dataset.from_tensor_slices((user.points.x, user.points.y)).batch(60)
    run("score script.py --epochs 2 -n 1")
    checkpoints = []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: checkpoints.append(user.model.get_weights()))
    options = {"steps_per_epoch": 2, "class_weight": {0: 3.0, 1: 0.5, 2: 1.0}, "shuffle": False, "verbose": 0}
    user.model.fit(user.stream, epochs=2, callbacks=[keep], **options)
    losses, _ = expected(user.points, checkpoints)
    rows = read()
    indices = [int(row["index"]) for row in rows]
    assert sorted(indices) == list(range(120))
    np.testing.assert_allclose([float(row["loss"]) for row in rows], losses[indices], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("user:points --model nothing", "Unknown model"),
        ("user:points --model empty", "holds no checkpoints"),
        ("user:points --model user:model --checkpoints empty", "no .keras or .weights.h5"),
        ("user:points --model empty --epochs 2", "--epochs"),
        ("user:points -o scores.png", "would both go"),
        ("user:points --picture scores.txt", "picture format"),
        ("user:endless --model user:model", "endless"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(user, arguments, message):
    Path("empty").mkdir()
    user.endless = user.points.get_inputs("train", 30).repeat()
    assert message in run(f"score {arguments}", status=2).stderr
    assert [path.name for path in Path().iterdir()] == ["empty"]
