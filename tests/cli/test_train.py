import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from dsource import DsourceError, models
from dsource.cli.main import main
from dsource.models.saving import load_saved
from dsource.models.training.checkpoints import list_checkpoints

SAMPLE_RUN = Path(__file__).parent / "samples" / "run-schema-1"
USER_FILE = """
import os, signal
import keras, numpy as np, tensorflow as tf
from dsource.models import PythonLoss
from dsource.sources import ArraySource

X = np.random.default_rng(0).normal(size=(41, 3)).astype("float32")
Y = X.argmax(1)

def arrays():
    return ArraySource(X, Y, validation_data=(X[:9], Y[:9]), shuffle=False)

def declared():
    return ArraySource(X, Y, class_names=["a", "b", "c"])

def killed_while_saving_epoch_3():
    rename = os.rename
    def die(draft, final):
        if str(final).endswith("epoch-0003"):
            os.kill(os.getpid(), signal.SIGKILL)
        rename(draft, final)
    os.rename = die
    return arrays()

examples = tf.data.Dataset.from_tensor_slices((X, Y))
endless = examples.repeat().batch(8)
numpy_batches = [({"x": X[i : i + 16]}, Y[i : i + 16]) for i in range(0, 41, 16)]
def generator():
    yield from numpy_batches
once = generator()

class Forever(keras.utils.PyDataset):
    num_batches = None
    def __getitem__(self, index):
        return X, Y
forever = Forever()

def cached(mode):
    return examples.cache(f"{mode}-cache").batch(8)

def late_class(mode):
    return tf.data.Dataset.from_tensor_slices((X, Y + (mode == "eval"))).batch(16)

class Shift(keras.layers.Layer):
    def call(self, x):
        return x + 1

class NoConfig(keras.Model):
    def __init__(self, offset):
        super().__init__()
        self.shift, self.dense = Shift(), keras.layers.Dense(3)
    def call(self, x):
        return self.dense(self.shift(x))

def own_model():
    model = NoConfig(object())
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model

built = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer="zeros")])
no_value = PythonLoss(lambda scores, labels: scores - np.eye(3)[labels])
broken = PythonLoss(lambda scores, labels: scores[labels + 100])
"""


@pytest.fixture(scope="module")
def user_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("user") / "train_inputs.py"
    path.write_text(USER_FILE)
    return path


@pytest.fixture
def invoke(user_file, tmp_path, monkeypatch):
    """Runs `dsource train`, where `@name` is an object of the user's file."""
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(main, ["train", *line.replace("@", f"{user_file}:").split()])


@pytest.fixture
def train(invoke):
    def run(line):
        result = invoke(f"{line} --json -")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


def weights(run):
    return np.concatenate([w.ravel() for w in list_checkpoints(run)[-1].load_network().get_weights()])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


SMALL = "--widths 4 --batch-size 8 --seed 1"


def test_it_learns_validates_and_keeps_every_epoch(invoke):
    result = invoke(f"@arrays {SMALL} --epochs 6 --lr 0.1 --output run --json result.json")
    report = json.loads(Path("result.json").read_text())
    assert (report["schema"], report["kind"]) == (1, "train")
    assert report["metrics"]["val_loss"] < report["history"][0]["metrics"]["val_loss"] / 2
    assert [epoch["steps"] for epoch in report["history"]] == [6] * 6
    assert "Epoch 6/6" in result.stderr and "s/step" in result.stderr
    assert result.stdout.startswith("After epoch 6: accuracy")
    checkpoints = list_checkpoints("run")
    assert [(c.epoch, round(c.learning_rate, 6)) for c in checkpoints] == [(n, 0.1) for n in range(1, 7)]
    np.testing.assert_array_equal(load_saved("run/model.keras").weights[0], checkpoints[-1].load_network().weights[0])

    before = contents("run")
    again = invoke("@arrays --output run")
    assert again.exit_code == 2 and "--resume" in again.stderr
    for flags, message in [("--widths 5", "--widths cannot change"), ("--momentum 0", "turn momentum on or off")]:
        assert message in invoke(f"@arrays --output run --resume --epochs 7 {flags}").stderr
    assert "had no noise" in invoke("@arrays --output run --resume --clip-norm 1 --epsilon 1").stderr
    assert contents("run") == before


def test_a_run_killed_while_saving_resumes_to_the_same_weights(train, user_file):
    flags = f"{SMALL} --epochs 4"
    command = [sys.executable, "-m", "dsource.cli", "train", f"{user_file}:killed_while_saving_epoch_3"]
    killed = subprocess.run([*command, *flags.split(), "--output", "run"], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert [checkpoint.epoch for checkpoint in list_checkpoints("run")] == [1, 2]

    report = train("@arrays --output run --resume")
    assert (report["resumed_after_epoch"], len(report["history"])) == (2, 4)
    assert not list(Path("run").glob(".*"))
    train(f"@arrays {flags} --output whole --resume")
    np.testing.assert_allclose(weights("run"), weights("whole"), atol=1e-6)


def test_a_stored_run_opens_and_resumes(train, invoke):
    shutil.copytree(SAMPLE_RUN, "run")
    assert list_checkpoints("run")[0].load_network().output_shape == (None, 3)
    report = train("@arrays --output run --resume --epochs 2 --lr 0.5")
    assert [epoch["learning_rate"] for epoch in report["history"]] == pytest.approx([0.02, 0.5])

    Path("run/epoch-0002/network.keras").write_bytes(b"PK")
    assert "delete that epoch's folder" in invoke("@arrays --output run --resume").stderr
    Path("run/epoch-0002/state.json").write_text('{"schema": 2}')
    with pytest.raises(DsourceError, match="newer dsource"):
        list_checkpoints("run")


def test_clipping_bounds_the_update(train):
    flags = "@arrays --widths 4 --seed 1 --epochs 1 --momentum 0"
    train(f"{flags} --lr 1e-12 --output start")
    report = train(f"{flags} --lr 1 --clip-norm 0.01 --microbatches 1 --output clipped")
    assert np.linalg.norm(weights("clipped") - weights("start")) == pytest.approx(0.01, rel=1e-3)
    assert report["metrics"]["clipped_share"] == 1


def test_the_hinge_loss_gives_the_same_weights_on_two_devices(train, invoke):
    flags = f"@arrays {SMALL} --epochs 1 --loss hinge"
    train(f"{flags} --output plain")
    result = invoke(f"{flags} --method vectorized --devices 2 --output two")
    assert result.exit_code == 0 and "2 logical CPU devices" in result.stderr, result.stderr
    np.testing.assert_allclose(weights("two"), weights("plain"), atol=1e-5)
    assert train("@arrays --output two --resume --epochs 2")["settings"]["devices"] == 2


def test_a_model_made_outside_the_strategy_is_copied_to_the_devices(train):
    history = train("@arrays --model @built --devices 2 --epochs 2 --lr 0.5")["history"]
    assert history[1]["metrics"]["val_loss"] < history[0]["metrics"]["val_loss"]


def test_a_model_and_a_loss_that_keras_cannot_save_still_resume(train):
    first = train("@arrays --model @own_model --loss @no_value --epochs 1 --output run")
    assert first["model_file"].endswith("model.weights.h5")
    assert "loss" not in first["metrics"], "a loss without a value has no number to report"
    train("@arrays --output run --resume --epochs 2")
    assert list_checkpoints("run")[-1].state.iterations == 2
    assert list_checkpoints("run")[-1].learning_rate == pytest.approx(0.001), "Adam's own"


def test_a_script_brings_its_model_data_and_epochs(train):
    Path("script.py").write_text(f"{USER_FILE}\nown_model().fit(X, Y, batch_size=10, epochs=2, validation_split=0.25)")
    history = train("script.py --clip-norm 1")["history"]
    assert [epoch["steps"] for epoch in history] == [3, 3]
    assert {"val_loss", "gradient_norm"} <= set(history[0]["metrics"])


@pytest.mark.parametrize(
    ("target", "steps"),
    [("@examples", 6), ("@endless --steps-per-epoch 4", 4), ("@numpy_batches", 3), ("@generator", 3)],
)
def test_any_kind_of_data_trains_for_several_epochs(train, target, steps):
    assert [epoch["steps"] for epoch in train(f"{target} {SMALL} --epochs 2")["history"]] == [steps, steps]


def test_epsilon_covers_every_part_of_a_resumed_run_and_the_seed_does_not_fix_the_noise(train):
    flags = f"@declared {SMALL} --epochs 1 --clip-norm 1 --noise-multiplier 3 --delta 1e-3"
    first = train(f"{flags} --output run")["privacy"]
    expected = models.epsilon(sampling_rate=8 / 41, noise_multiplier=3, steps=6, delta=1e-3)
    assert first["epsilon"] == pytest.approx(expected, rel=1e-3)
    train(f"{flags} --output twin")
    assert np.abs(weights("run") - weights("twin")).max() > 1e-3

    second = train("@declared --output run --resume --epochs 2 --noise-multiplier 5 --batch-size 21")["privacy"]
    ledger = load_saved("run/model.keras").ledger
    assert [(entry.noise_multiplier, entry.steps) for entry in ledger] == [(3, 6), (5, 2)]
    third = train("@declared --model run/model.keras --epochs 1 --batch-size 21")["privacy"]
    assert first["epsilon"] < second["epsilon"] < third["epsilon"]


def test_training_fills_the_users_caches(train):
    train(f"@cached {SMALL} --epochs 1")
    assert sorted(path.name for path in Path().glob("*.index")) == ["eval-cache.index", "train-cache.index"]


def test_a_scripts_arrays_are_sampled_for_private_training(train):
    Path("script.py").write_text(f"{USER_FILE}\nown_model().fit(X, Y, batch_size=8)")
    privacy = train("script.py --epochs 1 --clip-norm 1 --noise-multiplier 3 --delta 1e-3")["privacy"]
    expected = models.epsilon(sampling_rate=8 / 41, noise_multiplier=3, steps=6, delta=1e-3)
    assert privacy["epsilon"] == pytest.approx(expected, rel=1e-3)


def test_a_budget_chooses_the_noise_and_a_stream_gets_no_guarantee(train, invoke):
    assert 0.9 < train(f"@declared {SMALL} --epochs 2 --clip-norm 1 --epsilon 1")["privacy"]["epsilon"] <= 1
    stream = invoke(f"@examples {SMALL} --epochs 1 --clip-norm 1 --noise-multiplier 1")
    assert "No privacy guarantee" in stream.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("@arrays --resume", "Add --output"),
        ("@arrays --epsilon 0.1", "too few for their labels to show"),
        ("@arrays --microbatches 2", "--microbatches needs clipping"),
        ("@arrays --delta 0.1", "belongs to private training"),
        ("@arrays --lr nan", "not a finite number"),
        ("@arrays --widths 4,0", "0 is not in the range"),
        ("@arrays --model @built --widths 4", "only to --model mlp"),
        ("@arrays --activation rellu", "not a Keras activation"),
        ("@arrays --loss hinje", "Unknown loss"),
        ("@arrays --model @own_model --momentum 0.5", "own optimizer, Adam"),
        ("@arrays --lr 1e30 --batch-size 8", "Lower --lr"),
        ("@arrays --loss @broken", "Error: The loss's gradient function <lambda> raised IndexError"),
        ("@endless", "Give --steps-per-epoch"),
        ("@forever", "Give --steps-per-epoch"),
        ("@once", "can be read only once"),
        ("@late_class", "Error: A label is outside the classes of the model, 0 to 2."),
    ],
)
def test_bad_input_gets_a_short_message(invoke, line, message):
    result = invoke(line)
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.split("Error: ", 1)[1]) < 400


def test_a_run_remembers_its_options_and_refuses_data_that_has_changed(train, invoke):
    images, kinds = np.zeros((12, 4, 4), "uint8"), np.array(["cat", "dog"] * 6)
    np.savez("d.npz", x=images, kind=kinds, y=np.arange(12))
    train(f"d.npz --set label_key=kind --set image_size=2,2 {SMALL} --epochs 1 --output run")
    assert train("d.npz --output run --resume --epochs 2")["resumed_after_epoch"] == 1
    scored = CliRunner().invoke(main, ["score", "d.npz", "--model", "run", "-n", "1", "--json", "-"])
    assert json.loads(scored.stdout)["top"][0]["label"] in ("cat", "dog"), scored.stderr

    before = contents("run")
    assert "was (2, 2, 1) and is now (3, 3, 1)" in invoke("d.npz --set image_size=3 --output run --resume").stderr
    np.savez("d.npz", x=images, kind=np.array(["cat", "fox"] * 6))
    assert "gained 'fox' and lost 'dog'" in invoke("d.npz --output run --resume").stderr
    assert "gained 'fox'" in CliRunner().invoke(main, ["score", "d.npz", "--model", "run"]).stderr
    assert contents("run") == before
