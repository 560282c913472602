"""Time and peak memory of a clipped step through `fit`, against plain Keras, at batch 256.

    python benchmarks/clipping.py [--network NAME]... [--method NAME]... [--only time|memory]

Times are medians over rounds in which the methods take turns. Each memory figure is the peak resident size of a
process of its own, so it includes TensorFlow itself.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import click
import keras
import numpy as np
import tensorflow as tf
from keras import layers

from dsource.models import PerExampleModel
from dsource.models.methods import METHODS

BATCH = 256
CLASSES = 10


def mlp(width):
    hidden = [layers.Dense(width, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)])


def lenet5():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, padding="same", activation="relu"),
            layers.MaxPool2D(),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(120, "relu"),
            layers.Dense(84, "relu"),
            layers.Dense(CLASSES),
        ]
    )


def embedding_classifier(rows=50_000, length=64, width=64):
    return keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            layers.Embedding(rows, width),
            layers.GlobalAveragePooling1D(),
            layers.Dense(width, "relu"),
            layers.Dense(CLASSES),
        ]
    )


class Positions(layers.Layer):
    def build(self, shape):
        self.table = layers.Embedding(*shape[1:])
        self.table.build()

    def call(self, x):
        return x + self.table(keras.ops.arange(x.shape[1]))


def transformer(rows=10_000, length=32, width=64, heads=4, blocks=2):
    tokens = keras.Input((length,), dtype="int32")
    x = Positions()(layers.Embedding(rows, width)(tokens))
    for _ in range(blocks):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        widened = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(widened))
    return keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


NETWORKS = {
    "mlp": lambda: mlp(100),
    "lenet5": lenet5,
    "wide-mlp": lambda: mlp(1024),
    "embedding": embedding_classifier,
    "transformer": transformer,
}


def prepared(name, method, optimizer):
    """A compiled model and an endless stream of batches, whose size is open as it is for real data."""
    network = NETWORKS[name]()
    rng, shape = np.random.default_rng(0), (4 * BATCH, *network.input_shape[1:])
    tables = [layer.input_dim for layer in network.layers if isinstance(layer, layers.Embedding)]
    x = rng.integers(0, tables[0], shape, "int32") if tables else rng.random(shape, "float32")
    batches = tf.data.Dataset.from_tensor_slices((x, rng.integers(0, CLASSES, len(x)))).batch(BATCH).cache().repeat()
    model = network if method == "plain" else PerExampleModel(network, clip_norm=1.0, method=method)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model, batches


def step_seconds(model, batches, steps):
    """From the end of the first step, so that starting `fit` does not count."""
    ends = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            ends.append(time.perf_counter())

    model.fit(batches, steps_per_epoch=steps + 1, verbose=0, shuffle=False, callbacks=[Clock()])
    return (ends[-1] - ends[0]) / steps


def times(name, methods, optimizer, rounds):
    runs = {method: prepared(name, method, optimizer) for method in methods}
    steps = {method: max(1, round(0.3 / step_seconds(*run, 2))) for method, run in runs.items()}
    samples = [{method: step_seconds(*run, steps[method]) for method, run in runs.items()} for _ in range(rounds)]
    return {method: 1e3 * statistics.median(sample[method] for sample in samples) for method in methods}


def peak_megabytes(name, method, optimizer):
    step_seconds(*prepared(name, method, optimizer), 3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(function, *arguments):
    """In a fork, which is safe because this process imports TensorFlow but never starts it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


@click.command(help=__doc__)
@click.option("--network", "names", multiple=True, type=click.Choice(list(NETWORKS)), default=list(NETWORKS))
@click.option("--method", "methods", multiple=True, type=click.Choice(METHODS), default=METHODS)
@click.option("--only", type=click.Choice(["time", "memory"]))
@click.option("--optimizer", default="sgd", show_default=True, help="The cheapest optimizer hides the least.")
@click.option("--rounds", default=5, show_default=True)
def main(names, methods, only, optimizer, rounds):
    methods = ("plain", *methods)
    for name in names:
        columns = {}
        if only != "memory":
            columns["ms"] = apart(times, name, methods, optimizer, rounds)
        if only != "time":
            columns["MB"] = {method: apart(peak_megabytes, name, method, optimizer) for method in methods}
        for method in methods:
            cells = (f"{row[method]:9.2f} {unit} {row[method] / row['plain']:6.2f}x" for unit, row in columns.items())
            print(f"{name:12} {method:11}", *cells, flush=True)


if __name__ == "__main__":
    main()
