"""Is each gain that `dsource tune` predicts within 15% of what typing its edits gives?

Each case is a slow pipeline, which takes the set of edits that have been typed into it. The gain measured afresh
comes from reading whole epochs of those pipelines, with nothing of dsource in between.

    python benchmarks/predicted_gains.py [CASE ...]
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from dsource import Mode
from dsource.profiling.tuning.settings import Settings, budget_in_bytes
from dsource.profiling.tuning.tuner import Request, tune

Build = Callable[[], tf.data.Dataset]
TOLERANCE = 0.15
ROUNDS = 5
FOLDER = tempfile.TemporaryDirectory()
FEATURES = {"values": tf.io.FixedLenFeature([32], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}


@functools.cache
def photos() -> tuple[list[str], np.ndarray]:
    rng = np.random.default_rng(0)
    paths = [str(Path(FOLDER.name, f"{index}.jpg")) for index in range(64)]
    for path in paths:
        image = tf.image.resize(rng.uniform(0, 255, (24, 24, 3)), (448, 448))
        tf.io.write_file(path, tf.io.encode_jpeg(tf.cast(image, tf.uint8)))
    return paths * 20, np.arange(64 * 20) % 4


@functools.cache
def records() -> str:
    path = str(Path(FOLDER.name, "rows.tfrecord"))
    with tf.io.TFRecordWriter(path) as writer:
        for index in range(30_000):
            features = {"values": {"float_list": {"value": [index] * 32}}, "label": {"int64_list": {"value": [index]}}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), channels=3), (32, 32)), label


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    example = tf.io.parse_example(record, FEATURES)
    return example["values"] / 255, example["label"]


def download(index: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(lambda key: time.sleep(0.02) or key, [index], tf.int64), ())


def decoding(typed: set[str]) -> tf.data.Dataset:
    data = tf.data.Dataset.from_tensor_slices(photos()).map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(32)
    return data.cache() if ".cache()" in typed else data


def filtering(typed: set[str]) -> tf.data.Dataset:
    data = tf.data.Dataset.from_tensor_slices(photos())
    if "filter-first" in typed:
        data = data.filter(lambda path, label: label == 0)
        data = data.prefetch(tf.data.AUTOTUNE) if "prefetch" in typed else data
        return data.map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(8)
    return data.map(load, num_parallel_calls=tf.data.AUTOTUNE).filter(lambda image, label: label == 0).batch(8)


def parsing(typed: set[str]) -> tf.data.Dataset:
    data = tf.data.TFRecordDataset(records())
    return data.batch(256).map(parse) if "batch-first" in typed else data.map(parse).batch(256)


def waiting(typed: set[str]) -> tf.data.Dataset:
    calls = next((n for n in (32, 128) if f"num_parallel_calls={n}, use_unbounded_threadpool=True" in typed), None)
    data = tf.data.Dataset.range(192)
    return data.map(download, num_parallel_calls=calls or tf.data.AUTOTUNE, use_unbounded_threadpool=bool(calls)).batch(
        8
    )


# The pipeline, its epochs, and the seconds of a training step if the gain end to end is to be judged too.
CASES: dict[str, tuple[Callable[[set[str]], tf.data.Dataset], int, float | None]] = {
    "decoding": (decoding, 3, 0.008),
    "filtering": (filtering, 1, None),
    "parsing": (parsing, 1, None),
    "waiting": (waiting, 1, None),
}


def seconds(dataset: tf.data.Dataset, epochs: int, step: float | None) -> float:
    start = time.perf_counter()
    for _ in range(epochs):
        for _ in dataset:
            if step:
                time.sleep(step)
    return time.perf_counter() - start


def measured_gain(old: Build, new: Build, epochs: int, step: float | None) -> float:
    """Return the gain from runs in turns. A quick run is repeated, since one pause would distort it."""
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(ROUNDS if step is None else 3):
        for build, found in zip((old, new), times, strict=True):
            until = time.perf_counter() + 0.4
            while time.perf_counter() < until:
                found.append(seconds(build(), epochs, step))
    print(f"    runs took {' and '.join(f'{min(found):.2f} to {max(found):.2f} s' for found in times)}")
    return statistics.median(times[0]) / statistics.median(times[1])


def holds(name: str) -> bool:
    build, epochs, step_time = CASES[name]
    settings = Settings(epochs=epochs, memory_budget=budget_in_bytes(None))
    request = Request(
        name=name, settings=settings, mode=Mode.TRAIN, batch_size=None, step_time=step_time, duration=60, timeout=30
    )
    tuning = tune(lambda: build(set()), request)
    print(f"{name}: {tuning.before_ms:.2f} to {tuning.after_ms:.2f} ms a batch, found in {tuning.search_seconds:.0f} s")
    typed: set[str] = set()
    errors = []
    for change in tuning.changes:
        before, typed = typed, typed | {change.rewrite, *(edit.code for edit in change.edits if edit.code)}
        for what, predicted, step in (("input", change.gain, None), ("end to end", change.end_to_end_gain, step_time)):
            if predicted:
                gain = measured_gain(functools.partial(build, before), functools.partial(build, typed), epochs, step)
                errors.append(predicted / gain - 1)
                print(
                    f"  {change.rewrite}, {what}: predicted {predicted:.2f}×, measured {gain:.2f}× ({errors[-1]:+.0%})"
                )
    return bool(errors) and max(map(abs, errors)) <= TOLERANCE


if __name__ == "__main__":
    results = [holds(name) for name in sys.argv[1:] or CASES]
    print(f"{sum(results)} of {len(results)} within {TOLERANCE:.0%}")
    sys.exit(not all(results))
