"""`dsource train` and `dsource score` on NumPy data, in a process that never imports TensorFlow."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from dsource import DsourceError, Mode
from dsource.inputs import open_inputs
from dsource.models import PrivateModel, epsilon
from dsource.models.training.feeding import make_feed
from dsource.sources import ArraySource

DATA = """
import numpy as np
from dsource.sources import ArraySource

rng = np.random.default_rng(0)
y = np.arange(203) % 3
x = (rng.normal(size=(203, 4)) + 9 * np.eye(4)[y]).astype("float32")
y[7] = 0
source = ArraySource(x, y, class_names=["0", "1", "2"])


def examples():
    yield from zip(x, y)


def network():
    import keras

    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
"""
COMMANDS = """
import json, sys

from click.testing import CliRunner
from dsource.cli.main import main

results = [CliRunner().invoke(main, command.split()) for command in sys.argv[1:]]
assert "tensorflow" not in sys.modules
print(json.dumps([(result.exit_code, result.stdout, result.stderr + repr(result.exception)) for result in results]))
"""
PRIVATE = "train data.py:source --widths 4 --clip-norm 1 --noise-multiplier 2 --batch-size 29 --json - --output private"
OWN = "data.py:examples --model data.py:network --epochs 2 --seed 0 --json -"
RUNS = {
    # First, since the devices are fixed once JAX has run anything.
    "two devices": f"train {OWN} --devices 2 --output two",
    "one device": f"train {OWN} --output one",
    "private": f"{PRIVATE} --epochs 1 --devices 2",
    "resumed": f"{PRIVATE} --epochs 2 --resume",
    "score a run": "score data.py:source --model private --json -",
    "score a network": f"score {OWN}",
    "score held out": "score data.npz --json -",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "data.py").write_text(DATA)
    data = runpy.run_path(folder / "data.py")
    np.savez(folder / "data.npz", x_train=data["x"], y_train=data["y"])
    done = subprocess.run([sys.executable, "-c", COMMANDS, *RUNS.values()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(RUNS, json.loads(done.stdout), strict=True))


def test_train_and_score_need_no_tensorflow(results):
    def report(name):
        status, output, errors = results[name]
        assert status == 0, errors
        return json.loads(output)

    one, two = (report(name) for name in ("one device", "two devices"))
    assert [epoch["steps"] for epoch in one["history"]] == [epoch["steps"] for epoch in two["history"]] == [2, 2]
    weights = [keras.saving.load_model(run["model_file"]).get_weights()[0] for run in (one, two)]
    np.testing.assert_allclose(*weights, atol=1e-5)
    for name, steps in (("private", 7), ("resumed", 14)):
        expected = epsilon(sampling_rate=1 / 7, noise_multiplier=2, steps=steps, delta=1e-5)
        assert report(name)["privacy"]["epsilon"] == pytest.approx(expected)
    for name in ("score a network", "score held out"):
        assert report(name)["top"][0]["index"] == 7

    # A few noisy steps learn too little to find the wrong label, so the scores are held against the saved model.
    model = keras.saving.load_model(report("resumed")["model_file"])
    assert isinstance(model, PrivateModel)
    data = np.load(Path(report("score a run")["csv_file"]).with_name("data.npz"))
    predicted = model.predict(data["x_train"], verbose=0).argmax(1)
    top = report("score a run")["top"]
    assert len(top) > 1
    assert [row["predicted"] for row in top] == [predicted[row["index"]] for row in top]


def test_a_label_that_is_no_class_stops_the_batches():
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy())
    with open_inputs(ArraySource(np.ones((4, 1)), np.arange(4), shuffle=False), Mode.TRAIN, 3) as inputs:
        batches = iter(make_feed(inputs, inputs.loader.original, 3, None).for_network(network).dataset)
    assert next(batches)[1].tolist() == [0, 1, 2]
    with pytest.raises(DsourceError, match="outside the classes of the model, 0 to 2"):
        next(batches)


def test_keras_takes_a_ready_made_sources_batches_without_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    x = np.arange(10, dtype="float32")[:, None]
    source = ArraySource(x, np.arange(10) % 2, validation_data=(x, np.arange(10) % 2), seed=0)
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    network.compile(keras.optimizers.SGD(0.0), "mae")
    batches = source.get_inputs("train", 4)
    history = network.fit(batches, epochs=2, validation_data=source.get_inputs("eval", 4), verbose=0).history
    assert history["loss"] + history["val_loss"] == pytest.approx([4] * 4)
    np.testing.assert_array_equal(network.predict(source.get_inputs("infer", 4), verbose=0), x)
    first = batches[0][0]
    batches.on_epoch_end()
    assert not np.array_equal(batches[0][0], first)
