"""Does a fix save the share that `profile` states? Each waste is profiled, then trained with and without its fix.

The stated share must be within 0.15 of the measured one, and the fixed run must no longer report that waste.
Needs PyTorch. Usage: python benchmarks/stated_shares.py [KIND ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Each script prints the wall time of its second epoch, or of both where the waste is compiling.
START = """
import sys, time
import numpy as np
fixed = sys.argv[1] == "fixed"
"""

FIT = """
model.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit)
starts, ends = [], []
note = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, logs: starts.append(time.perf_counter()),
    on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()),
)
model.fit(data, epochs=2, callbacks=[note], verbose=0)
print(ends[-1] - starts[0 if jit else 1])
"""

LOOP = """
weight = torch.zeros(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for epoch in range(2):
    start = time.perf_counter()
    for x in loader:
        (x @ weight).sum().backward()
        optimizer.step()
        time.sleep(0.02)
print(time.perf_counter() - start)
"""

INPUT = """
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1200
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(8)
loader = torch.utils.data.DataLoader(Rows(), 12, num_workers=8 * fixed, persistent_workers=fixed)
"""

EPOCH_START = """
import torch
connect = lambda worker: time.sleep(0.8)
rows = torch.ones(480, 8)
loader = torch.utils.data.DataLoader(rows, 8, num_workers=2, worker_init_fn=connect, persistent_workers=fixed)
"""

RECOMPILE = """
import keras
class Clips(keras.utils.PyDataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        length = 10 + index * 37 % 118
        if fixed:
            length = -(-length // 32) * 32
        return np.ones((8, length, 4), "float32"), np.zeros(8)
layers = [keras.layers.Dense(8), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2, "softmax")]
data, model, jit = Clips(), keras.Sequential([keras.Input((None, 4)), *layers]), True
"""

PADDING = """
import keras, tensorflow as tf
data = tf.data.Dataset.range(4000).map(lambda n: (tf.range(1, 20 + n * 7 % 80), n % 2)).cache()
data = data.padded_batch(32, None if fixed else ([400], [])).prefetch(2)
layers = [keras.layers.Embedding(100, 64), keras.layers.Conv1D(96, 5), keras.layers.GlobalMaxPooling1D()]
model, jit = keras.Sequential([keras.Input((None,), dtype="int64"), *layers, keras.layers.Dense(2, "softmax")]), False
"""

PREPROCESSING = """
import keras, tensorflow as tf
images = np.random.default_rng(0).random((8192, 32, 32, 3), "float32")
data = tf.data.Dataset.from_tensor_slices((images, np.zeros(8192))).batch(64).prefetch(2)
front = [] if fixed else [keras.layers.RandomRotation(0.1), keras.layers.RandomTranslation(0.1, 0.1)]
layers = [keras.layers.Conv2D(32, 3, 2, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]
model, jit = keras.Sequential([keras.Input((32, 32, 3)), *front, *layers]), False
"""

SCRIPTS = {
    "input": INPUT + LOOP,
    "epoch-start": EPOCH_START + LOOP,
    "recompile": RECOMPILE + FIT,
    "padding": PADDING + FIT,
    "preprocessing": PREPROCESSING + FIT,
}


def output(*arguments):
    return subprocess.check_output([sys.executable, *arguments], stderr=subprocess.DEVNULL)


def stated_shares(script, version):
    report = json.loads(output("-m", "dsource.cli", "profile", script, "--json", "-", "--", version))
    return {waste["kind"]: waste["share"] for waste in report["waste"]}


def main(kinds):
    print(f"{'waste':<14} {'stated':>6} {'saved':>6}  reported after the fix")
    held = True
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        for kind in kinds or SCRIPTS:
            script.write_text(START + SCRIPTS[kind])
            stated = stated_shares(script, "wasteful").get(kind, 0.0)
            saved = 1 - float(output(script, "fixed")) / float(output(script, "wasteful"))
            left = stated_shares(script, "fixed")
            held &= abs(stated - saved) <= 0.15 and kind not in left
            listed = ", ".join(f"{name} {share:.2f}" for name, share in left.items())
            print(f"{kind:<14} {stated:6.2f} {saved:6.2f}  {listed or 'nothing'}", flush=True)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
