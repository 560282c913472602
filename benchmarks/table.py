"""TableSource on a CSV file of a million rows: opening it, and an epoch against tf.data's make_csv_dataset.

Both give shuffled batches of a dict of columns and a label. Each table is opened in a process of its own, whose memory
is counted from after its imports. Exits with 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from dsource.sources import TableSource

ROWS, BATCH_SIZES = 1_000_000, (32, 256)
MOST_SECONDS, MOST_MEMORY, LEAST_SPEEDUP, MOST_GROWTH = 5, 3, 5, 12


def write_table(path: Path, rows: int) -> None:
    """Twelve columns: an id, numbers with some missing, categories, a date and a label."""
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(rows)}
    columns |= {name: rng.normal(50, 20, rows).round(3) for name in ("income", "spent", "score", "rate")}
    columns |= {name: pa.array(rng.integers(90, size=rows), mask=rng.random(rows) < 0.05) for name in ("age", "visits")}
    columns |= {name: rng.choice([f"{name}{n}" for n in range(30)], rows) for name in ("town", "plan", "shop")}
    columns["joined"] = np.datetime64("2015-01-01") + rng.integers(3000, size=rows)
    columns["label"] = rng.integers(2, size=rows)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def measure_opening(path: str) -> None:
    pa.array([""])  # Arrow imports pandas at its first use, if that is installed.
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    TableSource(path)
    seconds = time.perf_counter() - start
    done.set()
    print(json.dumps([seconds, max(sizes) - sizes[0]]))


def epoch_seconds(dataset) -> float:
    start = time.perf_counter()
    for _ in dataset:
        pass
    return time.perf_counter() - start


def main() -> int:
    import tensorflow as tf

    met, costs = [], []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (ROWS // 10, ROWS):
            path = Path(folder, f"{rows}.csv")
            write_table(path, rows)
            seconds, memory = json.loads(subprocess.check_output([sys.executable, __file__, path]))
            size, source = path.stat().st_size, TableSource(path)
            print(f"{rows:,} rows, {size / 1e6:.0f} MB: opened in {seconds:.2f} s and {memory / size:.2f}× its size")
            costs.append((seconds, min(epoch_seconds(source.get_inputs("train", 256)) for _ in range(2))))
        met += [seconds <= MOST_SECONDS, memory <= MOST_MEMORY * size]
        growths = np.divide(costs[1], costs[0])
        print(f"Ten times the rows: {growths[0]:.1f}× the time to open, {growths[1]:.1f}× the time for an epoch")
        met.append(growths.max() <= MOST_GROWTH)
        for batch_size in BATCH_SIZES:
            ours = epoch_seconds(source.get_inputs("train", batch_size))
            theirs = epoch_seconds(
                tf.data.experimental.make_csv_dataset(str(path), batch_size, label_name="label", num_epochs=1)
            )
            print(
                f"Batches of {batch_size}: {ROWS / ours:,.0f} rows/s against {ROWS / theirs:,.0f}, {theirs / ours:.1f}×"
            )
            met.append(theirs / ours >= LEAST_SPEEDUP)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(measure_opening(sys.argv[1]) if sys.argv[1:] else main())
