"""How many wrong labels `dsource score` finds: 10% of Zalando's Fashion-MNIST labels are flipped at random.

python benchmarks/label_errors.py
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from dsource.sources import IdxSource

FLIPPED, INSPECTED, CLASSES = 0.1, 0.2, 10
TARGETS = {"loss": 0.95, "self_influence": 0.80}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="The folder of the IDX files.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-model", action="store_true", help="Score by held-out predictions, and not with mlp.")
    arguments = parser.parse_args()
    source = IdxSource(arguments.data)
    length = source.get_epoch_length("train")
    x, y = source.get_examples("train", list(range(length)))
    rng = np.random.default_rng(arguments.seed)
    flipped = rng.choice(length, int(FLIPPED * length), replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, CLASSES, len(flipped))) % CLASSES

    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "flipped.npz"), x_train=x, y_train=y)
        score = ["score", "flipped.npz", "--seed", str(arguments.seed), "--output", "scores.csv"]
        if not arguments.no_model:
            score += ["--model", "mlp"]
        subprocess.run([sys.executable, "-m", "dsource.cli", *score], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        table = np.genfromtxt(Path(folder, "scores.csv"), delimiter=",", names=True)

    met = []
    for column, target in TARGETS.items():
        top = table["index"][np.argsort(-table[column])[: int(INSPECTED * length)]]
        found = np.isin(flipped, top).mean()
        print(f"The top {INSPECTED:.0%} by {column} holds {found:.1%} of the flipped labels; target {target:.0%}")
        met.append(found >= target)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
