"""Are the verdicts right on a GPU? A starved, a copy-bound and a compute-bound case, on Keras' active backend.

Each verdict is held against the GPU's own utilization (nvidia-ml-py) and against a run of `fit` with no profiler.
The data is NumPy, so TensorFlow is needed only as a backend. On JAX and PyTorch, `dsource profile` is also run on
own_loop.py, starved and fed, which has no `fit` and imports neither Keras nor TensorFlow.

Usage: KERAS_BACKEND=jax python benchmarks/gpu_check.py
With `--device cpu` it rehearses the cases that need no GPU, at a smaller size.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np

from dsource import DsourceError
from dsource.profiling import profile
from dsource.profiling.consumers.devices import choose_device, gpu_counters, on_device

FIT_SECONDS = 4.0


def network(width, depth, shape):
    layers = [keras.layers.Conv2D(width, 3, padding="same", activation="relu") for _ in range(depth)]
    model = keras.Sequential(
        [keras.Input(shape), *layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
    )
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def batches(size, shape, delay):
    batch = np.random.default_rng(0).random((size, *shape), "float32"), np.arange(size) % 10

    def generate():
        for _ in itertools.count():
            time.sleep(delay)
            yield batch

    return generate


def ready_batches(size, shape):
    """Batches that cost nothing to make. TensorFlow would copy each of a generator's on the host first."""
    generate = batches(size, shape, 0)
    if keras.backend.backend() != "tensorflow":
        return generate
    import tensorflow as tf

    with tf.device("cpu:0"):
        dataset = tf.data.Dataset.from_tensors(next(generate())).repeat()
    return lambda: dataset


def cases(on_gpu):
    """(name, model, data, verdict, whether the copy is to blame)"""
    size, width, shape = (256, 512, (32, 32, 3)) if on_gpu else (32, 32, (32, 32, 3))
    yield "starved", network(16, 1, shape), batches(size, shape, 0.05), "input-bound", False
    if on_gpu:
        large = (512, 512, 3)
        yield "copy-bound", network(0, 0, large), ready_batches(64, large), "input-bound", True
    yield "compute-bound", network(width, 6, shape), batches(size, shape, 0), "compute-bound", False


def unprofiled(model, data, steps, utilization):
    """Milliseconds per step of `fit`, and the mean utilization over its second half."""
    model.fit(data(), steps_per_epoch=5, shuffle=False, verbose=0)
    readings, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            readings.append(utilization())

    def seconds(count):
        start = time.perf_counter()
        model.fit(data(), steps_per_epoch=count, shuffle=False, verbose=0)
        return time.perf_counter() - start

    # The difference of two runs leaves out what `fit` spends on starting.
    short = seconds(5)
    threading.Thread(target=watch, daemon=True).start()
    long = seconds(5 + steps)
    done.set()
    return (long - short) / steps * 1000, statistics.fmean(readings[len(readings) // 2 :])


def own_loops_hold(library, kind):
    """Profile own_loop.py starved and fed, and hold each result against the same loop with no profiler."""

    def output(*command):
        return subprocess.check_output([sys.executable, *map(str, command)])

    script, held = Path(__file__).with_name("own_loop.py"), True
    for case, delay, verdict in [("loop, starved", 0.2, "input-bound"), ("loop, fed", 0, "compute-bound")]:
        arguments = [library, kind, delay]
        report = json.loads(output("-m", "dsource.cli", "profile", script, "--json", "-", "--", *arguments, 100))
        real_ms = report["step_ms"]["real"]
        ratio = float(output(script, *arguments, max(10, round(FIT_SECONDS * 1000 / real_ms)))) / real_ms
        right = report["verdict"] == verdict and abs(ratio - 1) <= 0.1
        held &= right
        row = f"{case:<14} {report['verdict']:<14} {report['stall_fraction']:5.2f} {'':>11} {ratio:23.2f}"
        print(row, "ok" if right else "FAILED", flush=True)
    return held


def main(asked):
    # Or JAX would take most of the GPU's memory, and leave too little for the processes of the own loop.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = choose_device(asked)
    on_gpu, held = device.startswith("gpu"), True
    with gpu_counters(device) as counters, on_device(device):
        if on_gpu and not counters:
            raise DsourceError("The GPU's utilization cannot be read. Install nvidia-ml-py.")
        name, utilization = counters or ("the CPU (a rehearsal, not a GPU result)", lambda: float("nan"))
        print(f"{keras.backend.backend()} on {name}")
        print(f"{'case':<14} {'verdict':<14} {'stall':>5} {'utilization':>11} {'throughput / unprofiled':>23}")
        for case, model, data, verdict, blames_copy in cases(on_gpu):
            result = profile(data, model, device=device)
            fit_ms, busy = unprofiled(model, data, round(FIT_SECONDS * 1000 / result.step_ms.real), utilization)
            ratio = fit_ms / result.step_ms.real
            right = result.verdict == verdict and abs(ratio - 1) <= 0.1
            right &= blames_copy == bool(result.choke and result.choke.stage_id is None)
            if on_gpu:
                right &= busy >= 0.85 if verdict == "compute-bound" else busy <= 1 - result.stall_fraction / 2
            held &= right
            row = f"{case:<14} {result.verdict:<14} {result.stall_fraction:5.2f} {busy:11.2f} {ratio:23.2f}"
            print(row, "ok" if right else "FAILED", flush=True)
    if keras.backend.backend() != "tensorflow":
        held &= own_loops_hold(keras.backend.backend(), device.partition(":")[0])
    return 0 if held else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu")
    try:
        sys.exit(main(parser.parse_args().device))
    except DsourceError as error:
        parser.exit(2, f"Error: {error}\n")
