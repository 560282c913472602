"""ImageFolderSource against keras.utils.image_dataset_from_directory, on the same files, in interleaved rounds.

Both give shuffled batches of 32 float images. dsource also rescales them, which Keras leaves to the model.
Exits with 1 if dsource reads any of the folders more slowly, beyond noise.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from PIL import Image

from dsource.sources import ImageFolderSource

ROUNDS = 3
# Where both wait for the same decoder, they differ by less than two runs of one do.
NOISE = 0.05
# Format, width and height of the files, side of the output, number of files.
CASES = [
    ("jpg", (1600, 1200), 256, 96),
    ("jpg", (500, 375), 256, 1536),
    ("jpg", (500, 375), 32, 512),
    ("png", (256, 256), 256, 1024),
    ("png", (32, 32), 32, 2048),
]


def write_folder(folder: Path, suffix: str, size: tuple[int, int], count: int) -> None:
    """Smooth shapes with some grain, which compress about as a photograph does."""
    rng = np.random.default_rng(0)
    for label in range(8):
        shapes = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        grain = rng.integers(-6, 7, (size[1], size[0], 1))
        first = folder / str(label) / f"0.{suffix}"
        first.parent.mkdir()
        Image.fromarray(np.clip(np.asarray(shapes) + grain, 0, 255).astype(np.uint8)).save(first, quality=90)
        for number in range(1, count // 8):
            first.with_stem(str(number)).write_bytes(first.read_bytes())


def epoch_seconds(dataset) -> float:
    start = time.perf_counter()
    for _ in dataset:
        pass
    return time.perf_counter() - start


def compare(folder: str, side: int) -> tuple[list[float], list[float]]:
    """Seconds to build each data set, and each one's fewest seconds for an epoch."""
    builders = (
        lambda: ImageFolderSource(folder, image_size=side).get_inputs("train", 32),
        lambda: keras.utils.image_dataset_from_directory(folder, image_size=(side, side), verbose=False),
    )
    datasets, setups = [], []
    for build in builders:
        start = time.perf_counter()
        datasets.append(build())
        setups.append(time.perf_counter() - start)
        epoch_seconds(datasets[-1])
    rounds = [[epoch_seconds(dataset) for dataset in datasets] for _ in range(ROUNDS)]
    return setups, [min(times) for times in zip(*rounds, strict=True)]


def main() -> int:
    print(f"{'files':<16}{'output':>7}{'dsource':>11}{'Keras':>11}{'ratio':>8}   set-up, dsource and Keras")
    ratios = []
    for suffix, size, side, count in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), suffix, size, count)
            setups, (ours, theirs) = compare(folder, side)
        ratios.append(theirs / ours)
        files = f"{size[0]}×{size[1]} {suffix}"
        speeds = f"{count / ours:>9,.0f}/s{count / theirs:>9,.0f}/s{ratios[-1]:>7.2f}×"
        print(f"{files:<16}{side:>7}{speeds}   {setups[0]:.2f} s, {setups[1]:.2f} s for {count} files", flush=True)
    return int(min(ratios) < 1 - NOISE)


if __name__ == "__main__":
    sys.exit(main())
