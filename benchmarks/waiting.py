"""How long each command and public function keeps its user waiting, on a small and on a tenfold input.

A command runs in a new process, and its time is also given as a multiple of TensorFlow's import. A function is timed
after a call on a tiny input, which pays for its imports. Exits with 1 if anything takes over 15 times as long on the
tenfold input. Words as arguments choose the rows that contain one of them.
"""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import dsource
from dsource import models, profiling, sources

MOST_GROWTH, LEAST_TIMED = 15, 0.02
ROWS, PICTURES = 10_000, 2000
SCRIPT = """
import glob, sys
import keras, tensorflow as tf

def load(path):
    return tf.cast(tf.io.decode_png(tf.io.read_file(path), 3), tf.float32)[:32, :32] / 255, 0

data = tf.data.Dataset.from_tensor_slices(glob.glob(sys.argv[1] + "/*/*.png")).map(load).batch(32)
model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
model.fit(data, epochs=10, verbose=0)
"""
ON_DATA = [
    "show {}",
    "check {}",
    "prepare {} --output out",
    "profile {} --step-time 1ms --json {}.json",
    "tune {}",
    "train {} --epochs 1 --output out",
    "train {} --epochs 1 --epsilon 3 --output out",
    "score {}",
    "score {} --epochs 1",
]
COMMANDS = [
    *(command.replace("{}", target) for command in ON_DATA for target in ("table.csv", "pictures")),
    *(f"{command} script.py -- pictures" for command in ("profile", "tune", "check", "show")),
    "report pictures.json --html report.html",
    "compare pictures.json pictures.json",
]


def write_inputs(folder: Path, times: int) -> None:
    rng = np.random.default_rng(0)
    lines = ["a,b,c,d,e,f,g,h,town,label"]
    for row in rng.normal(size=(times * ROWS, 8)):
        lines.append(",".join([*map("{:.4f}".format, row), f"t{rng.integers(12)}", "yes" if row[0] > 0 else "no"]))
    (folder / "table.csv").write_text("\n".join(lines))
    for number in range(times * PICTURES):
        path = folder / "pictures" / f"class{number % 2}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 128 + 127 * (number % 2), (32, 32, 3), "uint8")).save(path)
    (folder / "script.py").write_text(SCRIPT)


def process_seconds(arguments: list[str], folder: Path) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    start = time.perf_counter()
    ended = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if ended.returncode not in (0, int("check" in arguments)):  # which fails for a finding
        sys.exit(f"{arguments} failed:\n{ended.stderr}")
    return time.perf_counter() - start


def network(*first: keras.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((100,)), *first, keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray, loss: object = None, **options: object) -> None:
    model.compile("sgd", loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, batch_size=100, verbose=False, **options)


def mapped(x: np.ndarray, y: np.ndarray) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda row, label: (tf.tanh(row), label)).batch(100)


def python_loss() -> models.PythonLoss:
    return models.PythonLoss(
        lambda scores, labels: np.tanh(scores - labels.reshape(-1, 1)),
        lambda scores, labels: np.log(np.cosh(scores - labels.reshape(-1, 1))).sum(axis=1),
    )


def own_loop(x: np.ndarray, y: np.ndarray) -> None:
    for _ in profiling.ProfiledLoader(mapped(x, y)):
        time.sleep(0.001)


def forward_and_backward(x: np.ndarray, y: np.ndarray) -> None:
    passes = models.ForwardBackward(network(), input_gradients=False)
    for rows in np.split(x, len(x) // 100):
        scores, saved = passes.forward(rows)
        passes.backward(saved, scores)


def deep(x: np.ndarray) -> keras.Model:
    return network(*(keras.layers.BatchNormalization() for _ in range(len(x) // 500)))


LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# Each takes features and labels. `benchmarks/opening.py` has the sources that read files.
FUNCTIONS = {
    "ArraySource, an epoch": lambda x, y: sum(1 for _ in sources.ArraySource(x, y).get_inputs("train", 100)),
    "vis_inputs": lambda x, y: sources.ArraySource(x, y).vis_inputs(
        path=Path(tempfile.gettempdir(), "dsource-waiting.png")
    ),
    "dummy_inputs": lambda x, y: dsource.dummy_inputs(dsource.Spec(x.shape)),
    "check": lambda x, y: profiling.check(mapped(x, y), validation_data=mapped(x[::5] + 1, y[::5])),
    "profile": lambda x, y: profiling.profile(mapped(x, y), step_time="1ms"),
    "optimize": lambda x, y: profiling.optimize(mapped(x, y), epochs=3),
    "ProfiledLoader": own_loop,
    "fit, plain": lambda x, y: fit(network(), x, y),
    "fit, StallMonitor": lambda x, y: fit(network(), x, y, callbacks=[profiling.StallMonitor()]),
    "fit, HingeLoss": lambda x, y: fit(network(), x, y, models.HingeLoss()),
    "fit, PythonLoss": lambda x, y: fit(network(), x, y, python_loss()),
    "fit, PerExampleModel": lambda x, y: fit(models.PerExampleModel(network(), clip_norm=1), x, y),
    "fit, PrivateModel": lambda x, y: fit(models.PrivateModel(network(), clip_norm=1, target_epsilon=3), x, y),
    "per_example_gradients": lambda x, y: models.per_example_gradients(network(), LOSS, x[::10], y[::10]),
    "per_example_norms": lambda x, y: models.per_example_norms(network(), LOSS, x, y),
    "check_gradient": lambda x, y: models.check_gradient(python_loss(), x[::1000, :10], y[::1000]),
    "ForwardBackward": forward_and_backward,
    "private_adapt": lambda x, y: models.private_adapt(keras.layers.Normalization(), x, epsilon=1),
    "without_batch_statistics": lambda x, y: models.without_batch_statistics(deep(x)),
    "epsilon": lambda x, y: models.epsilon(sampling_rate=0.01, noise_multiplier=1, steps=len(x), delta=1e-6),
}


def call_seconds(function, rows: int) -> float:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 100)).astype("float32"), rng.integers(10, size=rows)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        function(x, y)
        return time.perf_counter() - start


def is_chosen(name: str) -> bool:
    return any(word in name for word in sys.argv[1:] or [""])


def main() -> int:
    growths = []

    def show(name: str, small: float, large: float, more: str = "") -> None:
        growths.append(large / max(small, LEAST_TIMED))
        print(f"{name:60}{small:7.2f} s{large:7.2f} s{more}", flush=True)

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        folders = Path(one), Path(other)
        write_inputs(folders[0], 1)
        write_inputs(folders[1], 10)
        importing = min(process_seconds(["-c", "import tensorflow"], folders[0]) for _ in range(2))
        print(f"{ROWS:,} rows and {PICTURES:,} pictures, and ten times that. TensorFlow's import: {importing:.1f} s.")
        for command in filter(is_chosen, COMMANDS):
            small, large = (process_seconds(["-m", "dsource", *command.split()], folder) for folder in folders)
            show(f"dsource {command}", small, large, f"{small / importing:7.1f}×{large / importing:6.1f}×")
    for name in filter(is_chosen, FUNCTIONS):
        call_seconds(FUNCTIONS[name], 1000)
        show(name, *(call_seconds(FUNCTIONS[name], rows) for rows in (ROWS, 10 * ROWS)))
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
