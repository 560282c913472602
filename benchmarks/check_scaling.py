"""How `check` scales: ten times the data should take at most twelve times the time.

All of Fashion-MNIST, with the search for near copies, should take at most 15 s and 2 GB, and raise no alarm.

Usage: python benchmarks/check_scaling.py [FOLDER OF FASHION-MNIST IDX FILES]
"""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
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


def fashion(folder: Path) -> None:
    """Check 6,000 pictures and then all of them, and print the time and the process's peak memory."""
    images, labels = IdxSource(folder).get_examples("train", range(SMALL))
    sources = {"6,000 pictures": arrays(images, labels)["data"], "all": IdxSource(folder)}
    for name, data in sources.items():
        started, cpu_started = time.perf_counter(), time.process_time()
        audit = check(data, duration="10m")
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes.
        alarms = [fault.code for fault in audit.findings + audit.suspicions]
        print(f"Fashion-MNIST, {name}: {elapsed:.1f} s ({cpu:.1f} s of CPU), {peak / 1e9:.2f} GB, alarms: {alarms}")


def main() -> None:
    if sys.argv[1:]:  # Alone, so that the peak is its own.
        fashion(Path(sys.argv[1]))
        return
    for build in (arrays, augmented_pipeline):
        seconds(build, 700)
        small, large = seconds(build, SMALL), seconds(build, LARGE)
        print(f"{build.__name__}: {SMALL:,} in {small:.2f} s, {LARGE:,} in {large:.2f} s: {large / small:.1f} times")


if __name__ == "__main__":
    main()
