"""What StallMonitor costs, and whether its stall fraction is the true one.

    KERAS_BACKEND=jax python benchmarks/monitor_overhead.py [cost] [accuracy]

Its cost is below the difference between two fits, so it is switched on and off every few steps within one.
The truth is 1 - dummy / real, from fits without it.
"""

import itertools
import sys
import time
import warnings
from unittest import mock

import keras
import numpy as np

from dsource.profiling import StallMonitor
from dsource.profiling.monitor.feed import Feed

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
    def on_epoch_begin(self, epoch, logs=None):
        self.began, self.marks = time.perf_counter(), []

    def on_train_batch_begin(self, batch, logs=None):
        self.marks.append(time.perf_counter())

    def on_epoch_end(self, epoch, logs=None):
        self.epoch = time.perf_counter() - self.began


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


def print_cost(model, block=10, pairs=100):
    monitored_epoch = Feed.epoch

    def in_turn(feed, plain):
        monitored = monitored_epoch(feed, plain)
        for steps in (monitored, plain) * pairs + (plain,):
            yield from itertools.islice(steps, block)

    with mock.patch.object(Feed, "epoch", in_turn):
        marks = fit(model, quick_data(block * (2 * pairs + 1)), StallMonitor()).marks
    monitored, plain = np.diff(marks[::block]).reshape(pairs, 2).T / block
    overheads = monitored / plain - 1
    low, high = np.percentile(np.median(np.random.default_rng(0).choice(overheads, (999, pairs)), axis=1), (2.5, 97.5))
    print(f"step of {np.median(plain) * 1e3:.2f} ms: overhead {np.median(overheads):+.1%} ({low:+.1%} to {high:+.1%})")


def print_accuracy(model, steps=60):
    step = fit(model, quick_data(steps)).epoch / steps
    for load, times in ((time.sleep, 0.5), (time.sleep, 2), (hold_the_lock, 2)):
        data, monitor = Batches(steps, load, times * step), StallMonitor()
        truth = max(0.0, 1 - fit(model, quick_data(steps)).epoch / fit(model, data).epoch)
        fit(model, data, monitor)
        logged = monitor.epochs[0].stall_fraction
        print(f"{load.__name__} for {times} steps of {step * 1e3:.1f} ms: logged {logged:.2f}, true {truth:.2f}")
        for finding in monitor.findings:
            print(f"  with the warning {finding.code}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = sys.argv[1:] or ["cost", "accuracy"]
    print(keras.backend.backend())
    if "cost" in parts:
        print_cost(mlp(100))
    if "accuracy" in parts:
        print_accuracy(mlp(512))
