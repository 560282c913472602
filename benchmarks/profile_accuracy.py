"""Are the profiler's numbers true? Each case is profiled, then run without the profiler.

The stall fraction must be within 0.04 of the unprofiled run's, and throughput within 10%.
The cases named fit-* have a real model, and `fit` as their name runs just those.
Usage: python benchmarks/profile_accuracy.py [CASE ...]
"""

import sys
import time

import keras
import numpy as np
import tensorflow as tf

from dsource.profiling import profile

BATCH_SIZE = 64
STEPS = 75
BATCH = (np.random.default_rng(0).random((BATCH_SIZE, 784), "float32"), np.arange(BATCH_SIZE) % 10)


def perfect():
    return tf.data.Dataset.from_tensors(BATCH).repeat()


def delayed(seconds, *, prefetch=0, every=1):
    """A pipeline that waits `seconds` for one batch in `every`."""

    def wait(index):
        time.sleep(seconds if index % every == every - 1 else 0)
        return index

    def fetch(index, batch):
        with tf.control_dependencies([tf.numpy_function(wait, [index], tf.int64)]):
            return tf.nest.map_structure(tf.identity, batch)

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    dataset = perfect().enumerate().map(fetch)
    return (dataset.prefetch(prefetch) if prefetch else dataset).with_options(options)


def network():
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((784,)), dense(1024, "relu"), dense(1024, "relu"), dense(10)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


# The pipeline, and the step: a wait in seconds, or None for a network trained by `fit`.
CASES = {
    "hidden": (lambda: delayed(0.006, prefetch=2), 0.010),
    "slight": (lambda: delayed(0.002), 0.010),
    "serial": (lambda: delayed(0.010), 0.010),
    "starved": (lambda: delayed(0.030, prefetch=2), 0.010),
    "deep-buffer": (lambda: delayed(0.015, prefetch=500), 0.010),
    "bursts": (lambda: delayed(0.200, every=25), 0.010),
    "fit-fed": (lambda: delayed(0.001, prefetch=2), None),
    "fit-halved": (lambda: delayed(0.015), None),
    "fit-starved": (lambda: delayed(0.060, prefetch=2), None),
}


def unprofiled_ms(dataset, step, model):
    """The time per step of a plain loop, or of `fit`, after its first step."""
    times = []
    if model:
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: times.append(time.perf_counter()))
        model.fit(dataset, steps_per_epoch=STEPS + 1, callbacks=[note], shuffle=False, verbose=0)
    else:
        for _ in zip(range(STEPS + 1), dataset, strict=False):
            time.sleep(step)
            times.append(time.perf_counter())
    return (times[-1] - times[0]) / STEPS * 1000


def both_ms(build, step, model):
    return unprofiled_ms(build(), step, model), unprofiled_ms(perfect(), step, model)


def main(names):
    print(f"{'case':<12} {'stall':>6} {'truth':>6} {'error':>6} {'throughput / unprofiled':>24}")
    held = True
    for name in [name for name in CASES if name.startswith(tuple(names) or "")]:
        build, step = CASES[name]
        model = None if step else network()
        # The unprofiled runs lie on both sides of the profile, and alternate, since a machine's speed drifts.
        runs = [both_ms(build, step, model) for _ in range(3 if model else 0)]
        result = profile(build, model, step_time=step)
        runs += [both_ms(build, step, model) for _ in range(3 if model else 1)]
        real, fed = np.mean(runs, axis=0)
        truth = max(0, 1 - fed / real)
        error, ratio = result.stall_fraction - truth, real / result.step_ms.real
        held &= abs(error) <= 0.04 and abs(ratio - 1) <= 0.1
        print(f"{name:<12} {result.stall_fraction:6.3f} {truth:6.3f} {error:+6.3f} {ratio:24.3f}", flush=True)
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
