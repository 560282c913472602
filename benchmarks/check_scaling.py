"""How `check` scales: ten times the data should take at most twelve times the time.

Usage: python benchmarks/check_scaling.py [FOLDER OF FASHION-MNIST IDX FILES]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dsource.profiling import check
from dsource.sources import ArraySource, IdxSource

SMALL, LARGE = 6_000, 60_000


def arrays(images: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    cut = len(images) * 6 // 7
    return {"data": ArraySource(images[:cut], labels[:cut], validation_data=(images[cut:], labels[cut:]))}


def augmented_pipeline(images: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    def scale(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(image, tf.float32) / 255, label

    def flip(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.image.random_flip_left_right(image), label

    cut = len(images) * 6 // 7
    train = tf.data.Dataset.from_tensor_slices((images[:cut], labels[:cut])).shuffle(cut).batch(64)
    held_out = tf.data.Dataset.from_tensor_slices((images[cut:], labels[cut:])).batch(64)
    return {"data": train.map(scale).map(flip), "validation_data": held_out.map(scale)}


def seconds(build: Callable[..., dict[str, Any]], count: int) -> float:
    rng = np.random.default_rng(0)
    arguments = build(rng.integers(256, size=(count, 28, 28, 1), dtype="uint8"), rng.integers(10, size=count))
    started = time.perf_counter()
    audit = check(**arguments, duration="10m")
    elapsed = time.perf_counter() - started
    assert not audit.findings and all(reading.complete for reading in audit.readings), audit
    return elapsed


def main() -> None:
    for build in (arrays, augmented_pipeline):
        seconds(build, 700)
        small, large = seconds(build, SMALL), seconds(build, LARGE)
        print(f"{build.__name__}: {SMALL:,} in {small:.2f} s, {LARGE:,} in {large:.2f} s: {large / small:.1f} times")
    for folder in sys.argv[1:]:
        started = time.perf_counter()
        audit = check(IdxSource(folder))
        read = ", ".join(f"{reading.mode} {reading.examples}" for reading in audit.readings)
        print(f"{folder}: {len(audit.findings)} findings in {time.perf_counter() - started:.1f} s; read {read}")


if __name__ == "__main__":
    main()
