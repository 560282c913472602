"""Does the account of `profile` match the whole run? Each script is profiled, and then run to its end, unprofiled.

A script times its own parts, which gives the truth. Each share must be within 0.04 and the length within 15%. The steps
that `profile` times must be under 3% slower than unprofiled ones, and a run of hours must be answered within 20 s of
its start-up. Needs PyTorch. Usage: python benchmarks/forecast.py [SCRIPT ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

START = """
import collections, contextlib, json, sys, time
began, spent, epochs = time.perf_counter(), collections.Counter(), int(sys.argv[1])
@contextlib.contextmanager
def part(name):
    start = time.perf_counter()
    yield
    spent[name] += time.perf_counter() - start
"""
END = """
print(json.dumps({"seconds": time.perf_counter() - began, "spent": spent}))
"""

OWN_LOOP = """
import numpy as np, torch
torch.set_num_threads(1)
class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 6400
    def __getitem__(self, index):
        wave = np.random.default_rng(index).normal(size=8192)
        return torch.tensor(np.abs(np.fft.rfft(wave))[:512], dtype=torch.float32), index % 10
train = torch.utils.data.DataLoader(Clips(), 32, shuffle=True)
held_out = [(torch.randn(32, 512), torch.zeros(32, dtype=torch.long))] * 500
model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.Adam(model.parameters())
spent["start-up"] = time.perf_counter() - began
for epoch in range(epochs):
    for number, (x, y) in enumerate(train):
        with part("step"):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        if number % 20 == 19:
            with part("loop"):
                np.savez_compressed("weights.npz", model[0].weight.detach().numpy()[:512])
    with part("validation"), torch.no_grad():
        for x, y in held_out:
            model(x)
spent["input"] = time.perf_counter() - began - sum(spent.values())
"""

FIT = """
import keras, numpy as np
class Timed(keras.callbacks.ModelCheckpoint):
    def on_train_begin(self, logs=None):
        spent["start-up"] = time.perf_counter() - began
    def on_test_begin(self, logs=None):
        self.start = time.perf_counter()
    def on_test_end(self, logs=None):
        spent["validation"] += time.perf_counter() - self.start
    def on_train_batch_end(self, batch, logs=None):
        with part("callback"):
            super().on_train_batch_end(batch, logs)
x, y = np.random.default_rng(0).random((19_200, 16, 16, 3), "float32"), np.zeros(19_200)
layers = [keras.layers.Conv2D(32, 3), keras.layers.Flatten(), keras.layers.Dense(64), keras.layers.Dense(2, "softmax")]
model = keras.Sequential([keras.Input((16, 16, 3)), *layers])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, 64, epochs, verbose=0, validation_data=(x, y), callbacks=[Timed("m.keras", save_freq=40)])
"""

# It prints the mean of its steps in milliseconds.
STEPS = """
import time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.Adam(model.parameters())
batches = [torch.randn(32, 512)] * 600
start = time.perf_counter()
for x in batches:
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
print((time.perf_counter() - start) / len(batches) * 1000)
"""

SCRIPTS = {"own-loop": (OWN_LOOP, 15), "fit": (FIT, 15)}
_TURNS = 5


def output(folder, *arguments):
    return json.loads(subprocess.check_output([sys.executable, *arguments], cwd=folder, stderr=subprocess.DEVNULL))


def profile(folder, *arguments):
    return output(folder, "-m", "dsource", "profile", "train.py", "--json", "-", "--", *arguments)


def share_of(report, part, key="share"):
    return sum(row[key] for row in report["account"] if row["part"] == part)


def compare(folder, name):
    script, epochs = SCRIPTS[name]
    Path(folder, "train.py").write_text(START + script + END)
    report, truth = profile(folder, str(epochs)), output(folder, "train.py", str(epochs))
    errors = {part: share_of(report, part) - seconds / truth["seconds"] for part, seconds in truth["spent"].items()}
    length = report["run_seconds"] / truth["seconds"]
    start = time.perf_counter()
    long = profile(folder, "10000")
    answer = time.perf_counter() - start - share_of(long, "start-up", "seconds")
    print(f"{name}: {truth['seconds']:.0f} s, forecast {length:.2f} times that")
    print("  shares off by " + ", ".join(f"{part} {error:+.3f}" for part, error in errors.items()))
    print(f"  a run of {long['run_seconds'] / 3600:.0f} hours was answered {answer:.0f} s after its start-up")
    return max(map(abs, errors.values())) <= 0.04 and abs(length - 1) <= 0.15 and answer <= 20


def overhead(folder):
    Path(folder, "train.py").write_text(STEPS)
    ratios = [profile(folder)["step_ms"]["real"] / output(folder, "train.py") for _ in range(_TURNS)]
    print(
        f"timed steps against unprofiled ones: {statistics.median(ratios):.3f}, {min(ratios):.3f} to {max(ratios):.3f}"
    )
    return statistics.median(ratios) < 1.03


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        held = [overhead(folder) if name == "steps" else compare(folder, name) for name in names or [*SCRIPTS, "steps"]]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
