"""The networks on which private steps are compared, and a clock for their steps. It needs only Keras."""

import contextlib
import json
import subprocess
import sys
import time

import keras
import numpy as np
from keras import layers

NETWORKS = ("784-100-100-10", "lenet5", "784-1024-1024-10", "lstm", "transformer")
BATCH_SIZE, EXAMPLES = 256, 25_600
VOCABULARY, LENGTH, WIDTH = 1000, 32, 64


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:])

    def call(self, x):
        return x + self.table


def make_network(name):
    """Return the network that opacus_side.py builds under the same name."""
    if name in ("lstm", "transformer"):
        inputs = keras.Input((LENGTH,), dtype="int32")
        x = layers.Embedding(VOCABULARY, WIDTH)(inputs)
    else:
        x = inputs = keras.Input((32, 32, 1) if name == "lenet5" else (784,))
    widths = []
    if name == "lstm":
        x = layers.LSTM(2 * WIDTH)(x)
    elif name == "transformer":
        x = Positions()(x)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    elif name == "lenet5":
        for filters in (6, 16):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 5, activation="relu", use_bias=False)(x))
        x, widths = layers.Flatten()(x), [120, 84]
    else:
        widths = [int(width) for width in name.split("-")[1:-1]]
    for width in widths:
        x = layers.Dense(width, "relu")(x)
    return keras.Model(inputs, layers.Dense(10)(x))


def make_data(network):
    rng, (inputs,) = np.random.default_rng(0), network.inputs
    labels = rng.integers(10, size=EXAMPLES, dtype=np.int32)
    if inputs.dtype == "int32":
        return rng.integers(VOCABULARY, size=(EXAMPLES, LENGTH), dtype=np.int32), labels
    return rng.random((EXAMPLES, *inputs.shape[1:]), np.float32), labels


def step_timer(model, data):
    """Compile the model, and return a function that gives the median milliseconds of that many steps of `fit`.

    The median leaves out the steps that are compiled. Reading each step's loss waits for the step to end.
    """
    model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step_ms(steps):
        ends = []

        def note_end(step, logs):
            float(logs["loss"])
            ends.append(time.perf_counter())

        steps = min(steps + 1, EXAMPLES // BATCH_SIZE)
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note_end)
        model.fit(*data, batch_size=BATCH_SIZE, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[clock])
        return float(np.median(np.diff(ends))) * 1000

    return step_ms


@contextlib.contextmanager
def peer_process(name, command):
    """Start a peer's side of a comparison. Yield its versions, and a function that asks it for a step's time."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as side:

        def answer():
            return json.loads(side.stdout.readline() or sys.exit(f"{command[0]} could not run {name}."))

        def step_ms(*request):
            print(json.dumps(request), file=side.stdin, flush=True)
            return answer()

        yield answer(), step_ms
