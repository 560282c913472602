"""What StallMonitor costs, and whether its stall fraction is the true one.

    KERAS_BACKEND=jax python benchmarks/monitor_overhead.py

Cost: the median step of short fits with and without it, in turn. Truth: 1 - dummy / real, from fits without it.
"""

import statistics
import time

import keras
import numpy as np

from dsource.profiling import StallMonitor

BATCH = np.random.default_rng(0).random((256, 784), "float32"), np.zeros(256, "int32")


class Batches(keras.utils.PyDataset):
    def __init__(self, count, load=None, seconds=0.0):
        super().__init__()
        self.count, self.load, self.seconds = count, load, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.load:
            self.load(self.seconds)
        return BATCH


class Stopwatch(keras.callbacks.Callback):
    """Times the steps of an epoch from its sixth, which leaves out the start of the pipeline."""

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 5:
            self.warm = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        now = time.perf_counter()
        self.epoch, self.step = now - self.began, (now - self.warm) / (self.params["steps"] - 5)


def hold_the_lock(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def mlp(width):
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(width, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(quick_data(8), verbose=0, shuffle=False)
    return model


def quick_data(count):
    if keras.backend.backend() != "tensorflow":
        return Batches(count)
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(BATCH).repeat(count)


def fit(model, data, *callbacks):
    watch = Stopwatch()
    model.fit(data, verbose=0, shuffle=False, callbacks=[watch, *callbacks])
    return watch


def print_cost(model, rounds=30):
    data, ratios, steps = quick_data(80), [], []
    for turn in range(rounds):
        order = (True, False) if turn % 2 else (False, True)
        step = {watched: fit(model, data, *[StallMonitor()] * watched).step for watched in order}
        ratios.append(step[True] / step[False])
        steps.append(step[False])
    error = statistics.stdev(ratios) / rounds**0.5
    print(f"step {statistics.median(steps) * 1e3:.2f} ms: overhead {statistics.median(ratios) - 1:+.1%} ± {error:.1%}")


def print_accuracy(model, steps=60):
    dummy = min((fit(model, quick_data(steps)) for _ in range(2)), key=lambda watch: watch.epoch)
    for load, times in ((time.sleep, 0.5), (time.sleep, 2), (hold_the_lock, 2)):
        data, monitor = Batches(steps, load, times * dummy.step), StallMonitor()
        truth = max(0.0, 1 - dummy.epoch / fit(model, data).epoch)
        fit(model, data, monitor)
        logged = monitor.epochs[0].stall_fraction
        print(f"{load.__name__} for {times} steps of {dummy.step * 1e3:.1f} ms: logged {logged:.2f}, true {truth:.2f}")


if __name__ == "__main__":
    print(keras.backend.backend())
    print_cost(mlp(100))
    print_accuracy(mlp(512))
