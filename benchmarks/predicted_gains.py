"""Is the gain that `dsource tune --apply` reports within 15% of what its patch gives?

Each case is a slow pipeline in a copy of this file. The gain measured afresh comes from reading whole epochs of the
copy before and after the patch, with nothing of dsource in between. With --twice, a second run must change nothing.
The cases `loop` and `fit` are training scripts. Their gain end to end is held against whole runs of their training.

    python benchmarks/predicted_gains.py [--twice] [CASE ...]
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

Build = Callable[[], tf.data.Dataset]
TOLERANCE = 0.15
ROUNDS = 3
EPOCHS = {"decoding": 3, "filtering": 1, "parsing": 1, "waiting": 1}
FEATURES = {"values": tf.io.FixedLenFeature([32], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}
FOLDER = Path(__file__).parent  # of the copy, where its files are
TIMED = """
import time
{setup}
start = time.perf_counter()
{training}
print(time.perf_counter() - start)
"""
SCRIPTS = {
    "loop": TIMED.format(
        setup="""
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2048
    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((8,), float(index))
loader = torch.utils.data.DataLoader(Rows(), batch_size=32, shuffle=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)""",
        training="""
for epoch in range(5):
    for x in loader:
        model(x).mean().backward()
        time.sleep(0.01)  # A GPU's step leaves the cores free too.
        optimizer.step()""",
    ),
    "fit": TIMED.format(
        setup="""
import keras, numpy as np
class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        time.sleep(0.03)
        return np.ones((256, 512), "float32"), np.ones((256, 1), "float32")
model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(1024), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.0), "mse")""",
        training="model.fit(Batches(), epochs=5, verbose=0)",
    ),
}


def write_files(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(64):
        image = tf.image.resize(rng.uniform(0, 255, (24, 24, 3)), (448, 448))
        tf.io.write_file(str(folder / f"{index}.jpg"), tf.io.encode_jpeg(tf.cast(image, tf.uint8)))
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for index in range(30_000):
            features = {"values": {"float_list": {"value": [index] * 32}}, "label": {"int64_list": {"value": [index]}}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def photos() -> tf.data.Dataset:
    paths = [str(FOLDER / f"{index}.jpg") for index in range(64)]
    return tf.data.Dataset.from_tensor_slices((paths * 20, np.arange(64 * 20) % 4))


def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), channels=3), (32, 32)), label


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    example = tf.io.parse_example(record, FEATURES)
    return example["values"] / 255, example["label"]


def download(index: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(lambda key: time.sleep(0.02) or key, [index], tf.int64), ())


def decoding() -> tf.data.Dataset:
    return photos().map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(32)


def filtering() -> tf.data.Dataset:
    return photos().map(load, num_parallel_calls=tf.data.AUTOTUNE).filter(lambda image, label: label == 0).batch(8)


def parsing() -> tf.data.Dataset:
    return tf.data.TFRecordDataset(str(FOLDER / "rows.tfrecord")).map(parse).batch(256)


def waiting() -> tf.data.Dataset:
    return tf.data.Dataset.range(192).map(download, num_parallel_calls=tf.data.AUTOTUNE).batch(8)


def seconds(dataset: tf.data.Dataset, epochs: int) -> float:
    start = time.perf_counter()
    for _ in range(epochs):
        for _ in dataset:
            pass
    return time.perf_counter() - start


def measured_gain(old: Build, new: Build, epochs: int) -> float:
    """Return the gain from runs in turns. A quick run is repeated, since one pause would distort it."""
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(ROUNDS):
        for build, found in zip((old, new), times, strict=True):
            until = time.perf_counter() + 0.4
            while time.perf_counter() < until:
                found.append(seconds(build(), epochs))
    return statistics.median(times[0]) / statistics.median(times[1])


def training_seconds(script: Path) -> float:
    return float(subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True).stdout)


def holds(name: str, folder: Path, *, twice: bool) -> bool:
    copy = folder / f"{name}.py"
    copy.write_text(SCRIPTS.get(name) or Path(__file__).read_text())
    original = copy.with_stem(f"{name}_original")  # AutoGraph reads a function's lines when it is first traced.
    original.write_text(copy.read_text())
    target = [str(copy)] if name in SCRIPTS else [f"{copy}:{name}", f"--epochs={EPOCHS[name]}"]
    command = [sys.executable, "-m", "dsource.cli", "tune", *target, "--apply", "--json", "-"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if name in SCRIPTS:
        reported = report["end_to_end_gain"]
        gain = statistics.median(training_seconds(original) / training_seconds(copy) for _ in range(ROUNDS))
    else:
        reported = report["gain"]
        old, new = (runpy.run_path(str(path))[name] for path in (original, copy))
        gain = measured_gain(old, new, EPOCHS[name])
    error = reported / gain - 1
    rewrites = ", ".join(change["rewrite"] for change in report["changes"])
    print(
        f"{name}: {rewrites} in {report['search_seconds']:.0f} s; reported {reported:.2f}×, "
        f"measured {gain:.2f}× ({error:+.0%})"
    )
    if twice and json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["applied"]:
        print("  A second run changed it again.")
        return False
    return report["applied"] and abs(error) <= TOLERANCE


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--twice"] or [*EPOCHS, *SCRIPTS]
    with tempfile.TemporaryDirectory() as temporary:
        write_files(Path(temporary))
        results = [holds(name, Path(temporary), twice="--twice" in sys.argv) for name in names]
    print(f"{sum(results)} of {len(results)} hold")
    sys.exit(not all(results))
