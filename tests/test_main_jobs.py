"""Each main job once, from end to end. CI also runs this file on older stacks, and with XLA."""

import json
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import DsourceError
from dsource.models import PerExampleModel, PrivateModel, epsilon
from dsource.profiling import StallMonitor, check, optimize
from dsource.sources import TfdsSource

Dataset = tf.data.Dataset
X = np.random.default_rng(0).normal(size=(24, 3, 4)).astype("float32")
Y = np.arange(24) % 3
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SLOW_MAP = """\
import time, keras, numpy as np, tensorflow as tf
def load(index):
    time.sleep(0.01)
    return np.ones(4, "float32")
data = tf.data.Dataset.range(999).cache("store")
data = data.map(lambda i: (tf.ensure_shape(tf.numpy_function(load, [i], "float32"), [4]), i % 2))
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(data.batch(4).prefetch(2))
model.save("model.keras")
"""
WORKERS = """\
import multiprocessing, time, keras, numpy as np
class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 10**6  # So long that the profile need not time the workers' start again and again.
    def __getitem__(self, index):
        time.sleep(0.1)
        return np.ones((4, 4), "float32"), np.ones(4)
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(Pages(workers=1, use_multiprocessing=True))
"""
# What Windows or macOS lacks. The libraries come first, since their Linux builds need some of it.
WITHOUT_LINUX_CALLS = """\
import multiprocessing.pool, multiprocessing.popen_spawn_posix, multiprocessing.synchronize, os, signal, sys, time
import keras, psutil
for module, names in [
    (os, "pread fork register_at_fork sched_getaffinity killpg getuid"),
    (signal, "SIGURG SIGHUP pthread_kill"),
    (time, "pthread_getcpuclockid"),
]:
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = sys.modules["resource"] = None
sys.platform = "darwin"
"""


def profile_script(folder, script, prelude=""):
    (folder / "train.py").write_text(script)
    code = f"{prelude}\nfrom dsource.cli.main import run\nrun()"
    # A spawned worker imports the frameworks before its first batch, which a busy machine can make very slow.
    command = [sys.executable, "-c", code, "profile", "train.py", "--duration", "3", "--timeout", "10m", "--json", "-"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in folder.iterdir()] == ["train.py"]
    return json.loads(done.stdout)


def test_profile_names_the_slow_stage_and_writes_nothing(tmp_path):
    report = profile_script(tmp_path, SLOW_MAP)
    assert (report["verdict"], report["choke"]["stage"]) == ("input-bound", "map")
    assert report["choke"]["line"] in (3, 6)


@pytest.mark.skipif(sys.platform != "linux", reason="hides calls that only Linux has")
def test_profile_without_linux_calls_and_with_spawned_workers(tmp_path):
    report = profile_script(tmp_path, WORKERS, WITHOUT_LINUX_CALLS)
    assert (report["verdict"], report["choke"]["stage"]) == ("input-bound", "PyDataset")


def test_check_tells_a_frozen_order_from_a_fresh_one():
    examples = Dataset.from_tensor_slices((X, Y))
    frozen = examples.shuffle(24, seed=1).cache().batch(4)
    assert [finding.code for finding in check(frozen).findings] == ["frozen-order"]
    assert not check(examples.cache().shuffle(24, seed=1).batch(4)).findings


def test_optimize_rewrites_and_keeps_the_elements():
    def wait(number):
        return tf.ensure_shape(tf.numpy_function(lambda n: time.sleep(0.005) or n, [number], tf.int64), [])

    slow = Dataset.range(64).map(wait).batch(8).prefetch(1)
    fast = optimize(slow, duration=20)
    assert fast is not slow
    np.testing.assert_array_equal(np.concatenate(list(fast)), np.arange(64))


def network(*middle):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, "tanh"), *middle, keras.layers.Flatten(), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((3, 4)), *layers])


def test_the_monitor_sees_the_wait_in_each_epoch():
    def batches():
        for start in range(0, 24, 4):
            time.sleep(0.02)
            yield X[start : start + 4], Y[start : start + 4]

    data = Dataset.from_generator(batches, output_signature=(tf.TensorSpec((None, 3, 4)), tf.TensorSpec(None, "int64")))
    model, monitor = network(), StallMonitor()
    model.compile("sgd", "mse")
    history = model.fit(data.map(lambda x, _: (x, x[..., 0])), epochs=2, verbose=0, callbacks=[monitor]).history
    assert [epoch.steps for epoch in monitor.epochs] == [6, 6]
    assert monitor.epochs[1].waiting_seconds >= 0.02
    assert 0 < history["stall_fraction"][1] < 1


def mean_of_clipped_gradients(model, clip_norm):
    total = 0
    for x, y in zip(X, Y, strict=True):
        with tf.GradientTape() as tape:
            loss = LOSS(y[None], model(x[None]))
        gradient = np.concatenate([np.ravel(part) for part in tape.gradient(loss, model.trainable_variables)])
        total += gradient * min(1, clip_norm / np.linalg.norm(gradient))
    return total / len(X)


def one_step(model):
    before = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
    model.compile(keras.optimizers.SGD(1.0), LOSS)
    model.fit(X, Y, batch_size=len(X), verbose=0)
    return before - np.concatenate([np.ravel(weight) for weight in model.get_weights()])


@pytest.mark.parametrize("method", ["rules", "vectorized"])
def test_each_example_is_clipped(method):
    model = PerExampleModel(network(keras.layers.Conv1D(2, 2)), clip_norm=1.5, method=method)
    expected = mean_of_clipped_gradients(model, 1.5)
    np.testing.assert_allclose(one_step(model), expected, atol=1e-5)


def test_a_private_step_is_clipped_and_its_epsilon_is_saved(tmp_path):
    model = PrivateModel(network(), clip_norm=1.5, noise_multiplier=1e-4, delta=1e-3, accountant="rdp")
    expected = mean_of_clipped_gradients(model, 1.5)
    np.testing.assert_allclose(one_step(model), expected, atol=1e-4)
    model.save(tmp_path / "model.keras")
    spent = epsilon(sampling_rate=1, noise_multiplier=1e-4, steps=1, delta=1e-3, accountant="rdp")
    assert keras.saving.load_model(tmp_path / "model.keras").epsilon() == spent


def test_tensorflow_datasets_imports_beside_this_protobuf(tmp_path):
    with pytest.raises(DsourceError, match="no_such_data"):
        TfdsSource("no_such_data", data_dir=tmp_path)
