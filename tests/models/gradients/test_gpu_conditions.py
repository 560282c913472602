"""What Keras and TensorFlow do differently on a GPU, forced on the CPU."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from dsource.models import PerExampleModel, PrivateModel, per_example_gradients, per_example_norms

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
X, Y = np.random.default_rng(0).normal(size=(6, 4)).astype("float32"), np.arange(6) % 3
TOKENS = np.array([[1, 2, 2], [3, 0, 0], [4, 4, 4], [0, 0, 0], [2, 0, 1], [1, 1, 0]], "int32")
SETTINGS = tf.config.experimental


def fit_per_example(network):
    model = PerExampleModel(network, clip_norm=1.0)
    model.compile("sgd", LOSS, jit_compile=False)
    model.fit(X, Y, verbose=0)


def fit_privately(network):
    model = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.0, accountant="rdp")
    model.compile("sgd", LOSS)
    model.fit(X, Y, verbose=0)


@pytest.mark.parametrize(
    ("work", "users_setting"),
    [
        (lambda network: per_example_norms(network, LOSS, X, Y), True),
        (fit_per_example, True),
        (fit_privately, True),
        (fit_privately, False),
    ],
)
def test_tensor_float_32_is_off_whenever_the_network_runs_and_is_then_as_it_was(work, users_setting, request):
    seen = []

    def note_setting():
        seen.append(SETTINGS.tensor_float_32_execution_enabled())
        return np.float32(1)

    watcher = layers.Lambda(lambda x: x * tf.ensure_shape(tf.numpy_function(note_setting, [], tf.float32), []), (3,))
    network = keras.Sequential([keras.Input((4,)), layers.Dense(3), watcher])
    request.addfinalizer(lambda: SETTINGS.enable_tensor_float_32_execution(True))
    SETTINGS.enable_tensor_float_32_execution(users_setting)
    work(network)
    assert set(seen) == {False}
    assert SETTINGS.tensor_float_32_execution_enabled() == users_setting


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("recurrent", [lambda: layers.GRU(2), lambda: layers.Bidirectional(layers.LSTM(2))])
def test_recurrent_layers_stay_off_cudnn(recurrent, monkeypatch, one_at_a_time, assert_close):
    layer = recurrent()
    network = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(5, 2, mask_zero=True), layer])
    labels = Y % 2
    expected = one_at_a_time(network, LOSS, TOKENS, labels)
    monkeypatch.setattr(sys.modules["keras.src.backend.tensorflow.rnn"], "_is_gpu_available", lambda: True)
    assert_close(per_example_gradients(network, LOSS, TOKENS, labels, method="loop"), expected)
    # The user's own calls still get it.
    own_graph = tf.function(network).get_concrete_function(TOKENS).graph
    assert any(op.type.startswith("CudnnRNN") for op in own_graph.get_operations())
