"""How often each statistical check finds its fault, and how often any check raises an alarm on sound data.

Each fault must be found in at least 90% of its runs, and at most 1% of all sound runs may get a finding or a suspicion.
A faulty run has only its own check turned on, to save time. A sound run has them all.

Usage: python benchmarks/check_rates.py FOLDER_OF_FASHION_MNIST [--seeds 20] [--sizes 400 800 1600] [--only WORD ...]
"""

import argparse
import gzip
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from dsource.profiling import check
from dsource.profiling.audit.pixels import picked
from dsource.profiling.audit.registry import CHECKS

Arrays = tuple[np.ndarray, np.ndarray]


class Batches:
    """Arrays in batches of 50. With a generator, they get a new order in each epoch, and `alter` is given a seed."""

    def __init__(self, arrays: Arrays, rng: np.random.Generator | None = None, alter: Callable | None = None) -> None:
        self.arrays, self.rng, self.alter = arrays, rng, alter

    def __iter__(self) -> Iterator[Arrays]:
        features, labels = self.arrays
        order = np.arange(len(labels))
        if self.rng:
            self.rng.shuffle(order)
        for start in range(0, len(order), 50):
            batch = features[order[start : start + 50]], labels[order[start : start + 50]]
            if self.alter:
                batch = self.alter(start, *batch)
            yield batch


class Run:
    """One seed and size. Its methods return the features and labels, of which the last quarter is eval."""

    def __init__(self, fashion: Arrays, seed: int, size: int) -> None:
        self.rng, self.size, self.cut = np.random.default_rng([seed, size]), size, size * 3 // 4
        rows = self.rng.choice(len(fashion[1]), size, replace=False)
        self.x, self.y = fashion[0][rows] / np.float32(255), fashion[1][rows].astype(int)
        self.alter: Callable | None = None

    def codes(self, case: Callable, only: str | None) -> set[str]:
        features, labels = case(self)
        train = Batches((features[: self.cut], labels[: self.cut]), self.rng, self.alter)
        held_out = Batches((features[self.cut :], labels[self.cut :]))
        ignored = [code for code in CHECKS if only and code != only]
        audit = check(train, validation_data=held_out, ignore=ignored, duration="10m")
        return {fault.code for fault in audit.findings + audit.suspicions}

    def noise(self, shape: tuple[int, ...], deviation: float) -> np.ndarray:
        return deviation * self.rng.standard_normal(shape, np.float32)

    def leaking(self, alter: Callable[[np.ndarray], np.ndarray]) -> Arrays:
        """A quarter of eval is altered training pictures."""
        count = (self.size - self.cut) // 4
        self.x[-count:], self.y[-count:] = alter(self.x[:count]), self.y[:count]
        return self.x, self.y

    def table(self, noise: float = 1) -> Arrays:
        features = self.noise((self.size, 8), 1)
        return features, (features[:, 0] + self.noise((self.size,), noise) > 0).astype(int)

    def windows(self, memory: float = 0.8) -> Arrays:
        series = np.convolve(self.noise((self.size + 223,), 1), memory ** np.arange(200), "valid")
        return series[np.arange(self.size)[:, None] + np.arange(24)], series[24:]

    def coloured(self) -> np.ndarray:
        return (self.x * 0.7 + 0.2) * (self.rng.uniform(0.8, 1, (self.size, 1, 1, 3)) * [1, 0.9, 0.8]).astype("float32")

    def masked(self) -> Arrays:
        """Noisy pictures, and masks that give their smoothed outlines a class."""
        masks = (ndimage.gaussian_filter(self.x, (0, 0.7, 0.7, 0)) > 0.12) * (self.y + 1)[:, None, None, None]
        return self.x + self.noise(self.x.shape, 0.03), masks.astype("uint8")


def through_pillow(pictures: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    changed = [change(Image.fromarray(np.uint8(255 * picture[..., 0]))) for picture in pictures]
    return np.stack(changed)[..., None] / 255


def as_jpeg(image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=40)
    return Image.open(file)


def shuffled_windows(run: Run) -> Arrays:
    order = run.rng.permutation(run.size)
    features, labels = run.windows()
    return features[order], labels[order]


def same_noise_each_epoch(run: Run) -> Arrays:
    run.alter = lambda start, x, y: (x + np.random.default_rng(start).normal(0, 0.05, x.shape), y)
    return run.x, run.y


def shuffled_labels(arrays: Arrays, run: Run) -> Arrays:
    return arrays[0], run.rng.permutation(arrays[1])


def eval_lacks_a_class(run: Run) -> Arrays:
    missing = run.rng.integers(1, 7)
    keep = (np.arange(run.size) < run.cut) | (run.y != missing)
    run.y[run.cut :] -= run.y[run.cut :] > missing
    return run.x[keep], run.y[keep]


def target_in_a_column(run: Run) -> Arrays:
    features, labels = run.table()
    features[:, 5] = (labels - labels.mean()) / labels.std()
    return features, labels


def target_in_the_window(run: Run) -> Arrays:
    features = run.windows()[0]
    return features, features[:, -1]


def moved_masks(run: Run, move: Callable[[np.ndarray], np.ndarray]) -> Arrays:
    images, masks = run.masked()
    chosen = run.rng.random(run.size) < 0.25
    masks[chosen] = move(masks[chosen])
    return images, masks


def enlarged_masks(run: Run, order: int, dtype: str) -> Arrays:
    images, masks = run.masked()
    enlarged = [ndimage.zoom(mask[..., 0], 1.5, dtype, order) for mask in masks]
    return picked(images, 42, 42), np.stack(enlarged)


def reversed_in_eval(run: Run) -> Arrays:
    pictures = run.coloured()
    pictures[run.cut :] = pictures[run.cut :, ..., ::-1]
    return pictures, run.y


def twice_over(run: Run) -> Arrays:
    rows = np.concatenate([np.arange(run.cut) // 2, np.arange(run.cut, run.size)])
    return run.x[rows], run.y[rows]


def noisy_labels(run: Run) -> Arrays:
    return run.x, np.where(run.rng.random(run.size) < 0.5, run.rng.integers(10, size=run.size), run.y)


def augmented(run: Run) -> Arrays:
    run.alter = lambda start, x, y: (x[:, :, :: run.rng.choice([1, -1])] + run.noise(x.shape, 0.05), y)
    return run.x, np.eye(10)[run.y]


def oversampled(run: Run) -> Arrays:
    is_rare = run.y < 2
    drawn = run.rng.choice(run.cut, run.cut, p=(1 + 3 * is_rare[: run.cut]) / (run.cut + 3 * is_rare[: run.cut].sum()))
    rows = np.concatenate([drawn, np.arange(run.cut, run.size)])
    return run.x[rows], is_rare[rows].astype(int)


def next_tokens(run: Run) -> Arrays:
    tokens = run.rng.zipf(1.5, (run.size, 33)) % 500
    return tokens[:, :-1], tokens[:, 1:]


def interaction(run: Run) -> Arrays:
    features = run.table()[0]
    return features, (features[:, 0] * features[:, 1] > 0).astype(int)


def loose_masks(run: Run) -> Arrays:
    images, masks = run.masked()
    return images, ndimage.maximum_filter(masks, (1, 3, 3, 1))


def soft_masks(run: Run) -> Arrays:
    images, masks = run.masked()
    return images, ndimage.gaussian_filter(np.float32(masks > 0), (0, 0.6, 0.6, 0))


FAULTS: dict[tuple[str, str], Callable[[Run], Arrays]] = {
    ("split-leak", "noised"): lambda run: run.leaking(lambda x: np.clip(0.9 * x + run.noise(x.shape, 0.05), 0, 1)),
    ("split-leak", "shifted, flipped"): lambda run: run.leaking(lambda x: np.roll(x, (1, 2), (1, 2))[:, :, ::-1]),
    ("split-leak", "re-encoded"): lambda run: run.leaking(lambda x: through_pillow(x, as_jpeg)),
    ("split-leak", "resized"): lambda run: run.leaking(
        lambda x: through_pillow(x, lambda image: image.resize((20, 20)).resize((28, 28)))
    ),
    ("split-leak", "windows"): shuffled_windows,
    ("frozen-augmentation", "noise"): same_noise_each_epoch,
    ("repeated-examples", "twice"): twice_over,
    ("labels-unrelated", "pictures"): lambda run: shuffled_labels((run.x, run.y), run),
    ("labels-unrelated", "table"): lambda run: shuffled_labels(run.table(), run),
    ("class-numbering", "a class missing"): eval_lacks_a_class,
    ("target-leak", "column"): target_in_a_column,
    ("target-leak", "window"): target_in_the_window,
    ("mask-misaligned", "flipped"): lambda run: moved_masks(run, lambda masks: masks[:, :, ::-1]),
    ("mask-misaligned", "shifted"): lambda run: moved_masks(run, lambda masks: np.roll(masks, 3, axis=2)),
    ("mask-interpolated", "fractions"): lambda run: enlarged_masks(run, 1, "float32"),
    ("mask-interpolated", "classes"): lambda run: enlarged_masks(run, 1, "uint8"),
    ("rescaled-twice", "pipeline"): lambda run: (run.x / 127.5 - 1, run.y),
    ("channel-order", "eval"): reversed_in_eval,
}
SOUND: dict[str, Callable[[Run], Arrays]] = {
    "half the labels random": noisy_labels,
    "augmented, one-hot": augmented,
    "autoencoder": lambda run: (run.x + run.noise(run.x.shape, 0.1), run.x),
    "normalized colours, channels first": lambda run: (np.moveaxis((run.coloured() - 0.45) / 0.22, -1, 1), run.y),
    "oversampled": oversampled,
    "strong feature": lambda run: run.table(noise=0.05),
    "weak feature": lambda run: run.table(noise=2),
    "interaction": interaction,
    "forecast": Run.windows,
    "next tokens": next_tokens,
    "masks by the nearest pixel": lambda run: enlarged_masks(run, 0, "uint8"),
    "loosely drawn masks": loose_masks,
    "soft masks": soft_masks,
}


def read_fashion(folder: Path) -> Arrays:
    images = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1), np.frombuffer(labels, np.uint8, offset=8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--sizes", type=int, nargs="+", default=[400, 800, 1600])
    parser.add_argument("--only", nargs="+", default=[""], help="Run the cases whose names have one of these words.")
    options = parser.parse_args()
    fashion = read_fashion(options.folder)

    def runs(case: Callable[[Run], Arrays], only: str | None = None) -> Iterator[list[set[str]]]:
        for size in options.sizes:
            yield [Run(fashion, seed, size).codes(case, only) for seed in range(options.seeds)]

    print(f"Runs of {options.seeds} with an alarm, at sizes {options.sizes}")
    holds, false_alarms = True, []
    for (code, name), case in FAULTS.items():
        if any(word in f"{code}: {name}" for word in options.only):
            counts = [sum(code in codes for codes in by_seed) for by_seed in runs(case, code)]
            rate = np.mean(counts) / options.seeds
            holds &= bool(rate >= 0.9)
            print(f"{code}: {name}: {counts}, {rate:.0%}", flush=True)
    for name, case in SOUND.items():
        if any(word in f"sound: {name}" for word in options.only):
            by_size = list(runs(case))
            alarms = [codes for by_seed in by_size for codes in by_seed]
            false_alarms += alarms
            counts = [sum(map(bool, by_seed)) for by_seed in by_size]
            print(f"sound: {name}: {counts}", *sorted(set().union(*alarms)), flush=True)
    alarmed = sum(map(bool, false_alarms))
    print(f"False alarms: {alarmed} in {len(false_alarms)} sound runs")
    return int(not holds or alarmed > 0.01 * len(false_alarms))


if __name__ == "__main__":
    sys.exit(main())
