"""Are the verdicts right on a GPU? A starved, a copy-bound and a compute-bound case, on Keras' active backend.

Each verdict is held against the GPU's own utilization (nvidia-ml-py) and against a run of `fit` with no profiler.
The data is NumPy, so TensorFlow is needed only as a backend. On JAX and PyTorch, `dsource profile` is also run on
own_loop.py, which has no `fit` and imports neither Keras nor TensorFlow: its account must put the time where runs
without a profiler do, though the steps are queued. `dsource tune` must prove a patch for starved_fit.py, which takes
three processes on the one GPU.

On TensorFlow and JAX it also checks private training: that one example moves the clipped sum by the clip norm, and how
long a step takes. Name an interpreter that has Opacus to time that beside it, on the same device.

Usage: KERAS_BACKEND=jax python benchmarks/gpu_check.py --opacus opacus-env/bin/python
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
from step_timing import BATCH_SIZE, EXAMPLES, NETWORKS, make_data, make_network, step_timer

from dsource import DsourceError
from dsource.models import PrivateModel
from dsource.profiling import profile
from dsource.profiling.consumers.devices import choose_device, gpu_counters, on_device

FIT_SECONDS = 4.0
USERS_ENVIRONMENT = dict(os.environ)
PARTS = ("verdicts", "account", "tune", "bound", "steps")
OPACUS_MODES = ("ghost", "hooks", "ew", "functorch")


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


def output(*arguments):
    """What a Python prints that has the user's own settings for the GPU's memory, and not this script's."""
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=USERS_ENVIRONMENT)


def accounts_hold(library, kind):
    """Profile own_loop.py, and hold each verdict and account against the same loop with no profiler."""
    script, held = Path(__file__).with_name("own_loop.py"), True
    fed_ms = float(output(script, library, kind, 0, 50))
    print(f"{'own loop':<22} {'verdict':<14} {'step share':>10} {'true':>5} {'throughput / unprofiled':>23}")
    for case, delay_in_steps, options in [
        ("starved", 4, []),
        ("fed", 0, []),
        ("fed, waits each step", 0, ["waits"]),
        ("hidden by the queue", 0.5, []),
    ]:
        arguments = [library, kind, delay_in_steps * fed_ms / 1000]
        report = json.loads(output("-m", "dsource", "profile", script, "--json", "-", "--", *arguments, 9999, *options))
        real_ms, machine = report["step_ms"]["real"], report["machine"]
        plain_ms = float(output(script, *arguments, max(10, round(FIT_SECONDS * 1000 / real_ms)), *options))
        training = [row for row in report["account"] if row["part"] not in ("start-up", "compile")]
        share = sum(row["share"] for row in training if row["part"] == "step") / sum(row["share"] for row in training)
        true_share = min(1.0, fed_ms / plain_ms) if delay_in_steps else 1.0
        right = abs(share - true_share) <= 0.1 and abs(plain_ms / real_ms - 1) <= 0.1
        right &= report["verdict"] == ("compute-bound" if true_share > 0.9 else "input-bound")
        if kind == "gpu":
            right &= None not in (machine["device_utilization"], machine["device_peak_bytes"], report["copy"])
        held &= right
        row = f"{case:<22} {report['verdict']:<14} {share:10.2f} {true_share:5.2f} {plain_ms / real_ms:23.2f}"
        print(row, "ok" if right else "FAILED", flush=True)
    return held


def tune_holds():
    report = json.loads(output("-m", "dsource", "tune", Path(__file__).with_name("starved_fit.py"), "--json", "-"))
    if not report["diff"]:
        print("tune proved no patch:", report["why_no_diff"], "FAILED", flush=True)
        return False
    print(f"tune proved a patch that reads {report['gain']:.1f}× as fast", "ok", flush=True)
    return True


def cancelling_terms():
    """Each example has two nearly equal positions with opposite errors, whose difference 10 bits would lose."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 16, 1, 256)).astype("float32")
    x, y = np.concatenate([x, x + 3e-3 * x[::-1]], axis=1), np.concatenate([y, -y], axis=1)
    return keras.Sequential([keras.Input((2, 256)), keras.layers.Dense(256, None, False, "zeros")]), x, y, "mse"


def moved_by_one_example(network, x, y, loss):
    """Return how far the last example, which is far past the clip norm, moves the clipped sum, in clip norms."""
    model = PrivateModel(network, clip_norm=1.0, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(1000.0), loss)  # So that the weights' own rounding hides nothing.
    before, sums = model.get_weights(), []
    for last_weight in (0, 1e6):
        weights = np.ones(y.shape[:2])  # One for each position, where there are several.
        weights[-1] = last_weight
        model.fit(x, y, sample_weight=weights, batch_size=len(x), verbose=0)
        steps = [np.ravel(old - new) for old, new in zip(before, model.get_weights(), strict=True)]
        sums.append(np.concatenate(steps).astype(np.float64) * len(x) / 1000)
        model.set_weights(before)
    return np.linalg.norm(sums[1] - sums[0])


def bounds_hold(names):
    print(f"{'network':<17} one example moves the sum by")
    set_ups, held = {"cancelling terms": cancelling_terms()}, True
    for name in names:
        built = make_network(name)
        x, y = make_data(built)
        set_ups[name] = built, x[:16], y[:16], keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for name, set_up in set_ups.items():
        moved = moved_by_one_example(*set_up)
        right = 0.99 <= moved <= 1.0002
        held &= right
        print(f"{name:<17} {moved:.5f} clip norms", "ok" if right else "FAILED", flush=True)
    return held


def opacus_ms(python, name, device):
    """Return the milliseconds of a step in Opacus' fastest mode, and that mode."""
    side = [python, Path(__file__).with_name("opacus_side.py"), str(BATCH_SIZE), str(EXAMPLES)]
    steps = 30 if device.startswith("gpu") else 2
    requests = [json.dumps([name, mode, count]) for mode in OPACUS_MODES for count in (2, steps)]
    answers = subprocess.check_output([*side, device.replace("gpu", "cuda")], input="\n".join(requests), text=True)
    after_warming_up = map(json.loads, answers.splitlines()[2::2])
    return min(zip(after_warming_up, OPACUS_MODES, strict=True))


def time_private_steps(names, device, opacus_python):
    for name in names:
        plain = make_network(name)
        private = PrivateModel(make_network(name), clip_norm=1.0, noise_multiplier=1.1, accountant="rdp")
        own, unclipped = (step_timer(model, make_data(plain))(30) for model in (private, plain))
        row = f"{name:<17} private step {own:.3g} ms, {own / unclipped:.2f}× plain Keras'"
        if opacus_python:
            theirs, mode = opacus_ms(opacus_python, name, device)
            row += f"; Opacus {theirs:.3g} ms ({mode}), {theirs / own:.2f}× as long"
        print(row, flush=True)


def verdicts_hold(device):
    on_gpu, held = device.startswith("gpu"), True
    with gpu_counters(keras.backend.backend(), device) as counters, on_device(device):
        if on_gpu and not counters:
            raise DsourceError("The GPU's utilization cannot be read. Install nvidia-ml-py.")
        name, utilization = counters or ("the CPU", lambda: float("nan"))
        print(f"Profiling on {name}")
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
    return held


def main(arguments):
    # Or JAX would take most of the GPU's memory, and leave too little for the own loop's and Opacus' processes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    device, held = choose_device(arguments.device), True
    print(f"{keras.backend.backend()} on {device}")
    if not device.startswith("gpu"):
        print("This is a rehearsal, not a GPU result.")
    if "verdicts" in arguments.only:
        held &= verdicts_hold(device)
    if "account" in arguments.only and keras.backend.backend() != "tensorflow":
        held &= accounts_hold(keras.backend.backend(), device.partition(":")[0])
    if "tune" in arguments.only:
        held &= tune_holds()
    if keras.backend.backend() == "torch":
        print("Private training is not checked: it needs the TensorFlow or JAX backend.")
        return 0 if held else 1
    with on_device(device):
        if "bound" in arguments.only:
            held &= bounds_hold(arguments.networks)
        if "steps" in arguments.only:
            time_private_steps(arguments.networks, device, arguments.opacus)
    return 0 if held else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS, help="For private training.")
    parser.add_argument("--opacus", metavar="PYTHON", help="An interpreter that can import opacus.")
    try:
        sys.exit(main(parser.parse_args()))
    except DsourceError as error:
        parser.exit(2, f"Error: {error}\n")
