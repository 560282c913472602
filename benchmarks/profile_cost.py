"""What a profile costs: the time for `--help`, for the demo and for a slow step, and memory against the data's length.

Usage: python benchmarks/profile_cost.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = """
import json, resource, sys, time
import keras, tensorflow as tf
from dsource.cli.main import main

def images(length):
    data = tf.data.Dataset.range(length).map(lambda n: (tf.fill((32, 32, 3), tf.cast(n % 9, tf.float32)), n % 10))
    return data.cache().shuffle(256).batch(32).prefetch(2)

start = time.perf_counter()
main(["profile", *sys.argv[1:]], standalone_mode=False)
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""

SLOW_STEP = """
import time
import keras, numpy as np, tensorflow as tf

class Wait(keras.Layer):
    def call(self, x):
        return x + tf.reshape(tf.numpy_function(lambda: time.sleep(8) or np.float32(0), [], tf.float32), ())

    def compute_output_shape(self, shape):
        return shape

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), Wait(), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(tf.data.Dataset.from_tensor_slices((np.ones((640, 8), "float32"), np.ones(640))).batch(32).prefetch(2))
"""


def run(folder, *arguments):
    """Seconds after imports, and peak memory."""
    output = subprocess.check_output([sys.executable, "-c", RUN, *arguments], cwd=folder, stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def help_seconds(folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dsource.cli", "--help"], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def slow_step(folder):
    """Seconds for the whole command, and its verdict, with a step of 8 s."""
    Path(folder, "slow_step.py").write_text(SLOW_STEP)
    start = time.perf_counter()
    command = [sys.executable, "-m", "dsource.cli", "profile", "slow_step.py", "--json", "-"]
    report = json.loads(subprocess.check_output(command, cwd=folder))
    return time.perf_counter() - start, report["verdict"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        helping = min(help_seconds(folder) for _ in range(3))
        os.environ["XDG_CACHE_HOME"] = str(Path(folder, "cache"))  # The first run has to draw the demo's files.
        (first, _), (later, _) = run(folder, "demo"), run(folder, "demo")
        slow, verdict = slow_step(folder)
        (_, short), (_, long) = (
            run(folder, "__main__:images", "--set", f"length={length}", "--step-time", "5ms")
            for length in (10**5, 10**8)
        )
    print(f"--help: {helping:.2f} s, {helping / 0.5:.2f} of the 0.5 s allowed")
    print(f"profile demo, after imports: {first:.1f} s, {first / 8:.2f} of the 8 s allowed; {later:.1f} s again")
    print(f"a step of 8 s, whole command: {verdict} in {slow:.0f} s, {slow / 60:.2f} of the 60 s allowed")
    print(f"peak memory with 1000 times the examples: {long / short:.2f} times")
    return int(helping > 0.5 or max(first, later) > 8 or slow > 60 or verdict != "compute-bound" or long / short > 1.2)


if __name__ == "__main__":
    sys.exit(main())
