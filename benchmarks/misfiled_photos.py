"""How many misfiled pictures `dsource score FOLDER` puts first, with no model or size given.

Pictures of Zalando's Fashion-MNIST are saved as JPEGs of mixed sizes in five class folders, 5% in a wrong one.

python benchmarks/misfiled_photos.py [--only NAME ...] [--seeds 3]
"""

import argparse
import contextlib
import csv
import dataclasses
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from dsource.cli.main import main as dsource
from dsource.sources import IdxSource

MISFILED, TARGET = 0.05, 0.8


@dataclasses.dataclass(frozen=True)
class Case:
    classes: tuple[int, ...] | None = None  # None draws five for each seed
    sizes: tuple[int, ...] = (200,) * 5
    in_colour: bool = False
    has_target: bool = False


CASES = {
    "random-classes": Case(has_target=True),
    "first-five": Case((0, 1, 2, 3, 4), has_target=True),
    "last-five": Case((5, 6, 7, 8, 9), has_target=True),
    "look-alikes": Case((0, 2, 3, 4, 6)),  # T-shirt, pullover, dress, coat and shirt
    "colour": Case(in_colour=True),
    "small": Case(sizes=(20,) * 5),
    "imbalanced": Case(sizes=(600, 250, 100, 35, 15)),
}


def coloured(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the garment in a random colour, at a random place on a blotchy background."""
    top, left = rng.integers(0, 9, 2)
    grey = np.pad(picture, [(top, 8 - top), (left, 8 - left)])[..., None]
    blotches = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((36, 36))
    opacity = np.minimum(grey / 40, 1)
    return (opacity * grey * rng.uniform(0.3, 1, 3) + (1 - opacity) * np.asarray(blotches)).astype(np.uint8)


def write_folders(root: Path, case: Case, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> dict[str, int]:
    """Return the true class of each misfiled picture, by file name."""
    classes = case.classes or rng.choice(10, 5, replace=False).tolist()
    chosen = []
    for label, size in zip(classes, case.sizes, strict=True):
        (root / f"c{label}").mkdir(parents=True)
        chosen += rng.choice(np.flatnonzero(y == label), size, replace=False).tolist()
    misfiled = rng.choice(chosen, round(MISFILED * len(chosen)), replace=False).tolist()
    for index in chosen:
        label, picture = y[index], x[index]
        if index in misfiled:
            label = rng.choice([other for other in classes if other != label])
        if case.in_colour:
            picture = coloured(picture, rng)
        image = Image.fromarray(picture).resize(rng.integers(40, 320, 2).tolist())
        image.convert("RGB").save(root / f"c{label}" / f"{index}.jpg", quality=85)
    return {f"{index}.jpg": int(y[index]) for index in misfiled}


def measure(case: Case, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[float, float, float, float]:
    """Return the shares misfiled among the first, found in twice as many, rightly suggested, and predicted."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        misfiled = write_folders(Path("photos"), case, x, y, np.random.default_rng(seed))
        with contextlib.redirect_stdout(io.StringIO()):
            dsource(["score", "photos", "--count", "1", "--json", "result.json"], standalone_mode=False)
        result = json.loads(Path("result.json").read_text())
        with Path("dsource-scores.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        truths = [misfiled.get(Path(row["name"]).name) for row in rows]
    is_misfiled = np.array([truth is not None for truth in truths])
    suggested = [row["suggested"] == f"c{truth}" for row, truth in zip(rows, truths, strict=True) if truth is not None]
    count = len(misfiled)
    return is_misfiled[:count].mean(), is_misfiled[: 2 * count].sum() / count, np.mean(suggested), result["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="The folder of the IDX files.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    source = IdxSource(arguments.data, rescale=False)
    x, y = source.get_examples("train", list(range(source.get_epoch_length("train"))))
    met = True
    for name in arguments.only:
        runs = np.array([measure(CASES[name], x.reshape(-1, 28, 28), y, seed) for seed in range(arguments.seeds)])
        first, twice, suggested, accuracy = runs.mean(axis=0)
        each = " ".join(f"{share:.0%}" for share in runs[:, 0])
        print(
            f"{name}: {first:.0%} of the first 5% are misfiled ({each}). Of the misfiled, {twice:.0%} are in the first "
            f"10%, and {suggested:.0%} have their true class suggested. Accuracy {accuracy:.0%}.",
            flush=True,
        )
        if CASES[name].has_target and first < TARGET:
            met = False
    sys.exit(not met)


if __name__ == "__main__":
    main()
