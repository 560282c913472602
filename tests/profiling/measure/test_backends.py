"""Profiling on whichever Keras backend is active, with NumPy batches. These need no TensorFlow."""

import importlib.util
import json
import os
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
from click.testing import CliRunner

from dsource import DataSource, DsourceError
from dsource.cli.main import main
from dsource.profiling import Profile, profile

RANDOM = np.random.default_rng(0)
BATCH = (RANDOM.normal(size=(8, 4)).astype("float32"), RANDOM.integers(3, size=8))


def small_model():
    layers = [
        keras.Input((4,)),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1, seed=1),
        keras.layers.Dense(3),
    ]
    model = keras.Sequential(layers)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


class Remote(DataSource):
    def get_inputs(self, mode, batch_size=None):
        for _ in range(1000):
            time.sleep(0.08)
            yield BATCH[0] if mode == "infer" else BATCH


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        sum(number * number for number in range(200_000))
        return BATCH


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    return [variable.numpy().tolist() for variable in variables], model.optimizer.built, model.train_function


def test_a_starved_model_is_input_bound_at_the_line_that_waits():
    result = profile(Remote(), small_model(), duration=3)
    assert (result.verdict, result.machine.backend) == ("input-bound", keras.backend.backend())
    assert (result.choke.cause, result.choke.source) == ("io", "time.sleep(0.08)")
    assert result.scaling.workers > 1
    assert Profile.from_dict(json.loads(result.to_json())) == result


def test_a_python_loop_is_blamed_on_the_lock():
    result = profile(Pages(), duration=2)
    assert (result.verdict, result.choke.stage, result.choke.function) == ("input-only", "PyDataset", "Pages")
    assert result.choke.source.startswith("sum(number")
    assert result.batch_size == 8


@pytest.mark.parametrize("trained", [False, True])
def test_the_model_is_left_as_it_was_and_trains_the_same(trained):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(small_model())
        if trained:
            models[-1].fit(*BATCH, shuffle=False, verbose=0)
    before = state_of(models[0])
    profile([BATCH] * 50, models[0], duration=0.2)
    assert state_of(models[0]) == before
    logs = [model.fit(*BATCH, shuffle=False, verbose=0).history for model in models]
    assert logs[0] == logs[1]
    assert state_of(models[0])[0] == state_of(models[1])[0]


@pytest.mark.parametrize("mode", ["eval", "infer"])
def test_other_modes_time_their_own_step(mode):
    result = profile(Remote(), small_model(), mode=mode, duration=0.3)
    assert result.mode == mode
    assert result.step_ms.real > result.step_ms.dummy > 0


def test_a_model_that_does_not_fit_is_an_error_and_is_unharmed():
    model = small_model()
    before = state_of(model)
    with pytest.raises(DsourceError, match="does not fit the data"):
        profile([(np.zeros((8, 5), "float32"), BATCH[1])] * 3, model, duration=0.2)
    assert state_of(model) == before


def test_running_out_of_memory_is_not_blamed_on_the_data():
    def allocate(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9663676416 bytes.")

    model = small_model()
    model.train_step = allocate
    with pytest.raises(DsourceError, match=r"^The step ran out of memory\. Use a smaller batch"):
        profile([BATCH] * 3, model, duration=0.2)


def test_a_model_that_the_command_builds_can_train(tmp_path):
    data, report = tmp_path / "data.py", tmp_path / "report.json"
    data.write_text("import numpy\ndef batches(): return [(numpy.ones((8, 4), 'float32'), numpy.arange(8))] * 9")
    options = ["--model", "mlp", "--device", "cpu", "--duration", "0.2", "--json", str(report)]
    result = CliRunner().invoke(main, ["profile", f"{data}:batches", *options])
    assert result.exit_code == 0, result.output
    assert json.loads(report.read_text())["step_ms"]["dummy"] > 0


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(DsourceError, match="There is no gpu:99"):
        profile([BATCH], small_model(), device="gpu:99")


def test_a_short_generator_is_spent_slowly():
    result = profile((BATCH for _ in range(100)), step_time="5ms", duration=2)
    assert result.step_ms.dummy >= 5
    assert result.epoch_length is None


def test_a_stuck_generator_times_out_at_its_line(release):
    def stuck():
        yield BATCH
        release.wait()

    with pytest.raises(DsourceError, match=r"(?s)No batch arrived for 1 s.*release\.wait\(\)"):
        profile(stuck, timeout=1)


def test_a_pytorch_data_loader():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, BATCH)), batch_size=3)
    result = profile(loader, small_model(), duration=0.5)
    assert (result.stages[0].stage, result.epoch_length, result.batch_size) == ("TensorDataset", 8, 3)


def test_numpy_batches_never_import_tensorflow(tmp_path):
    code = """
import sys, numpy
import dsource.models.networks
from dsource.profiling import profile
from dsource.profiling.render.profile import render_profile
render_profile(profile([numpy.zeros((2, 2))] * 9, step_time="1ms", duration=0.1))
sys.exit("tensorflow" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_with_tensorflow_blocked(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    code = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy
from dsource.profiling import profile
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
print(profile([(numpy.ones((2, 2)), numpy.ones((2, 1)))] * 9, model, duration=0.1).machine.backend)
"""
    environment = os.environ | {"KERAS_BACKEND": backend}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == backend


CONSUMER = """
import keras, numpy, threading
from dsource.modes import Mode
from dsource.pipeline.python.batches import Batches
from dsource.profiling import profile
model = keras.Sequential([keras.Input((37,)), keras.layers.Dense(41)])
model.compile("adam", "mse")
batch = keras.ops.ones((2, 37)), keras.ops.ones((2, 41))
before = model.get_weights()
"""
ON_BACKEND = {
    "jax": """
import jax
from dsource.profiling.consumers.on_jax import JaxConsumer
consumer = JaxConsumer(model, Mode.TRAIN, "cpu:0")
with consumer.borrowing():
    (fed,) = consumer.feed(Batches([list(batch)]))
    assert fed[0] is batch[0] and consumer.is_placed(fed)
    for _ in range(3):
        consumer.step(fed)
    assert sum(array.shape == (37, 41) for array in jax.live_arrays()) == 3, "the kernel, and Adam's two"
    consumer.synchronize()
    assert (model.get_weights()[0] != before[0]).any()
""",
    "torch": """
from dsource.profiling.consumers.on_torch import TorchConsumer
assert "non_blocking" not in TorchConsumer.prefetch_advice
assert next(iter(TorchConsumer(model, Mode.TRAIN, "cpu:0").feed(Batches([batch]))))[0] is batch[0]
threads, step = set(), model.train_step
model.train_step = lambda batch: threads.add(threading.current_thread().name) or step(batch)
profile([batch] * 9, model, duration=0.1)
assert threads == {"MainThread"}, "fit's steps pay for the main thread's heap"
""",
}


@pytest.mark.parametrize("backend", ON_BACKEND)
def test_steps_hold_their_state_and_batches_as_in_fit(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    code = f"{CONSUMER}{ON_BACKEND[backend]}assert (model.get_weights()[0] == before[0]).all()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
