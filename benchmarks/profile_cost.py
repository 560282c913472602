"""What a profile costs: the time for `--help`, the time for a default run, and memory against the data's length.

Usage: python benchmarks/profile_cost.py
"""

import json
import subprocess
import sys
import tempfile
import time

from dsource.sources.digits import drawn_digits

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


def run(folder, *arguments):
    """Seconds after imports, and peak memory."""
    output = subprocess.check_output([sys.executable, "-c", RUN, *arguments], cwd=folder, stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def help_seconds(folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dsource.cli", "--help"], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    # The demo's files are drawn once for each user, so that is no part of a run.
    drawn_digits()
    with tempfile.TemporaryDirectory() as folder:
        helping = min(help_seconds(folder) for _ in range(3))
        demo, _ = run(folder, "demo")
        (_, short), (_, long) = (
            run(folder, "__main__:images", "--set", f"length={length}", "--step-time", "5ms")
            for length in (10**5, 10**8)
        )
    print(f"--help: {helping:.2f} s, {helping / 0.5:.2f} of the 0.5 s allowed")
    print(f"profile demo, after imports: {demo:.1f} s, {demo / 15:.2f} of the 15 s allowed")
    print(f"peak memory with 1000 times the examples: {long / short:.2f} times")
    return int(helping > 0.5 or demo > 15 or long / short > 1.2)


if __name__ == "__main__":
    sys.exit(main())
