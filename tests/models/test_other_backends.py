"""What takes a second process, since Keras has one backend in each."""

import importlib.util
import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest

from dsource.models import PrivateModel, epsilon

RESUME = """
import json, keras, numpy as np
from dsource.models import PrivateModel

model = keras.saving.load_model("first.keras")
print(json.dumps(model.epsilon()))
model.fit(np.ones((50, 4), "float32"), np.ones((50, 1), "float32"), batch_size=10, verbose=0)
model.save("second.keras")
"""


def run_on(backend, code, folder):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"It needs {backend}.")
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.filterwarnings("error:PrivateModel runs without XLA")
def test_a_private_run_goes_to_the_other_backend_and_back(tmp_path):
    def spent(steps):
        return pytest.approx(epsilon(sampling_rate=0.2, noise_multiplier=2, steps=steps, delta=1e-5, accountant="rdp"))

    # Normalization counts in an integer whose width differs between the backends.
    body = [keras.layers.Normalization(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = PrivateModel(
        keras.Sequential([keras.Input((4,)), *body]), clip_norm=1, noise_multiplier=2, accountant="rdp"
    )
    model.compile("adam", "mse")
    model.fit(np.ones((50, 4), "float32"), np.ones((50, 1), "float32"), batch_size=10, verbose=0)
    model.save(tmp_path / "first.keras")
    other = {"tensorflow": "jax", "jax": "tensorflow"}[keras.backend.backend()]
    assert json.loads(run_on(other, RESUME, tmp_path)) == spent(5)

    back = keras.saving.load_model(tmp_path / "second.keras")
    assert (back.epsilon(), int(back.optimizer.iterations)) == (spent(10), 10)
    assert not np.array_equal(back.get_weights()[-1], model.get_weights()[-1])


def test_pytorch_gets_a_clear_message(tmp_path):
    code = """
import keras
from dsource import DsourceError
from dsource.models import PrivateModel, per_example_norms

network = keras.Sequential([keras.layers.Dense(1)])
for use in (lambda: PrivateModel(network, clip_norm=1), lambda: per_example_norms(network, "mse", [1], [1])):
    try:
        use()
    except DsourceError as error:
        print(error)
"""
    assert run_on("torch", code, tmp_path).count("TensorFlow or JAX backend, but the") == 2
