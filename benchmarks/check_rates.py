"""How often each statistical check finds its fault, and how often any check raises an alarm on sound data.

Each fault must be found in at least 90% of its runs, and at most 1% of all sound runs may get a finding or a suspicion.
A faulty run has only its own check turned on, to save time. A sound run has them all.

Usage: python benchmarks/check_rates.py FASHION_MNIST PHOTOGRAPHS [--seeds 20] [--sizes 400 800 1600] [--only WORD ...]

The first folder holds the IDX files. The second has a folder of small photographs for each class, with few copies
among them, such as a part of CIFAR-10's test set.
"""

import argparse
import gzip
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage, signal
from scipy.io import wavfile

from dsource.inputs import as_source
from dsource.profiling.audit.checker import Loop, Options, audit
from dsource.profiling.audit.evidence import Training
from dsource.profiling.audit.pixels import picked
from dsource.profiling.audit.registry import CHECKS
from dsource.profiling.audit.watch import Watched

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


class Examples(torch.utils.data.Dataset):
    def __init__(self, features: np.ndarray, labels: np.ndarray, load: Callable) -> None:
        self.features, self.labels, self.load = features, labels, load

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple:
        return self.load(self.features[index]), self.labels[index]


class Run:
    """One seed and size. Its methods return the features and labels, of which the last quarter is eval."""

    def __init__(self, fashion: Arrays, photographs: Arrays, seed: int, size: int) -> None:
        self.rng, self.size, self.cut = np.random.default_rng([seed, size]), size, size * 3 // 4
        rows = self.rng.choice(len(fashion[1]), size, replace=False)
        self.x, self.y = fashion[0][rows] / np.float32(255), fashion[1][rows].astype(int)
        rows = self.rng.choice(len(photographs[1]), size, replace=False)
        self.photos, self.subjects = photographs[0][rows] / np.float32(255), photographs[1][rows]
        self.alter: Callable | None = None
        self.load: Callable | None = None  # from a stored example to the one that a DataLoader hands out
        self.step: Callable | None = None  # of training, on a batch of tensors
        self.folder = tempfile.TemporaryDirectory()

    def codes(self, case: Callable, only: str | None) -> set[str]:
        with self.folder:
            features, labels = case(self)
            parts = [(features[rows], labels[rows]) for rows in (slice(self.cut), slice(self.cut, None))]
            train, held_out = Batches(parts[0], self.rng, self.alter), Batches(parts[1])
            if self.load:
                train, held_out = (self.loader(part, shuffle=part is parts[0]) for part in parts)
            ignored = tuple(code for code in CHECKS if only and code != only)
            options = Options(ignored, 200_000, "10m", "10m", progress=False, strict=False)
            watched = Watched()
            with watched.listening():
                if self.step:
                    with watched.training():
                        self.step(*map(torch.as_tensor, next(iter(train))))
                loop = Loop(as_source(train, validation_data=held_out), Training(watched=watched), None)
                result = audit([loop], "case", options)
        return {fault.code for fault in result.findings + result.suspicions}

    def loader(self, arrays: Arrays, *, shuffle: bool) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(Examples(*arrays, self.load), 50, shuffle=shuffle)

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


def leaked_photographs(run: Run) -> Arrays:
    """One eval photograph in 25 is a training one, a little zoomed and in other colours."""
    count = (run.size - run.cut) // 25
    zoomed = ndimage.zoom(run.photos[:count, 1:-1, 2:], (1, 32 / 30, 32 / 30, 1), order=1)
    run.photos[-count:], run.subjects[-count:] = zoomed**1.3 * [1, 0.9, 0.8], run.subjects[:count]
    return run.photos, run.subjects


def augmented_photographs(run: Run) -> Arrays:
    def alter(start: int, x: np.ndarray, y: np.ndarray) -> Arrays:
        return np.roll(x[:, :, :: run.rng.choice([1, -1])], run.rng.integers(-2, 3, 2), (1, 2)), y

    run.alter = alter
    return run.photos, run.subjects


def reviews(run: Run, *, numbered_apart: bool) -> Arrays:
    """Words in another mix in each split, of which three in each text tell its label."""
    labels, parts = run.y % 2, []
    for rows in (slice(run.cut), slice(run.cut, None)):
        common, count = run.rng.uniform(0.3, 3, 200) / np.arange(1, 201), len(labels[rows])
        telling = 200 + 20 * labels[rows, None] + run.rng.integers(20, size=(count, 3))
        words = run.rng.permuted(np.c_[run.rng.choice(200, (count, 17), p=common / common.sum()), telling], axis=1)
        if numbered_apart:
            words = np.argsort(np.argsort(-np.bincount(words.ravel())))[words]
        parts.append(words)
    return np.concatenate(parts), labels


def towns(run: Run, *, numbered_apart: bool) -> Arrays:
    features, town = run.noise((run.size, 4), 1), run.rng.integers(6, size=run.size)
    labels = features[:, 0] + np.linspace(-2, 2, 6)[town] + run.noise((run.size,), 1)
    if numbered_apart:
        town[run.cut :] = (town[run.cut :] + run.rng.integers(1, 6)) % 6
    return np.c_[features, town], labels


def scaled(run: Run, arrays: Arrays, *, to_range: bool, apart: bool) -> Arrays:
    """Scale a table's columns, or windows of one series with their labels."""
    features, labels = arrays
    is_series = features.shape[1] > 8
    values = np.c_[features, labels] if is_series else features
    parts = []
    for part in (values[: run.cut], values[run.cut :]):
        fitted = part if apart else values[: run.cut]
        if is_series:
            fitted = np.r_[fitted[:, 0], fitted[-1, 1:]]
        if to_range:
            parts.append((part - fitted.min(axis=0)) / np.ptp(fitted, axis=0))
        else:
            parts.append((part - fitted.mean(axis=0)) / fitted.std(axis=0))
    values = np.concatenate(parts)
    return (values[:, :-1], values[:, -1]) if is_series else (values, labels)


def brightened(run: Run, *, in_place: bool) -> Arrays:
    def load(picture: np.ndarray) -> np.ndarray:
        return np.multiply(picture, np.random.uniform(0.8, 1.2), out=picture if in_place else None)

    run.load = load
    return run.x, run.y


def cached(run: Run) -> Arrays:
    cache: dict[bytes, np.ndarray] = {}
    run.load = lambda picture: cache.setdefault(picture.tobytes(), picture * 2 - 1)
    return run.photos, run.subjects


def boxed(run: Run, *, on_photographs: bool, change: Callable | None = None) -> Arrays:
    """A garment at some place of a larger picture. `change` alters half of the training boxes."""
    scenes = np.zeros((run.size, 64, 64, 3), np.float32)
    if on_photographs:
        scenes = picked(run.photos, 64, 64).copy()
    corners = run.rng.integers(37, size=(run.size, 2))
    for scene, garment, (left, top) in zip(scenes, run.x, corners, strict=True):
        np.copyto(scene[top : top + 28, left : left + 28], garment, where=garment > 0.1)
    boxes = np.c_[corners, corners + 28].astype(np.float32)
    if change:
        boxes[: run.cut : 2] = change(boxes[: run.cut : 2])
    return scenes, boxes


def mirrored(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [64, 0, 64, 0]


def shrunk_masks(run: Run, order: int) -> Arrays:
    images, masks = run.masked()
    large = (picked(mask[None], 100, 100)[0, ..., 0] for mask in masks)
    return picked(images, 42, 42), np.stack([ndimage.zoom(mask, 0.42, "float32", order) for mask in large])


def voices(run: Run, *, resample: bool, spectrogram: bool = False) -> Arrays:
    for index, label in enumerate(run.y % 3):
        rate = int(run.rng.choice([8000, 16_000]))
        tune, loudness = (np.interp(np.linspace(0, 7, rate // 4), range(8), knots) for knots in run.rng.random((2, 8)))
        voice = loudness * np.sin(2 * np.pi * np.cumsum(200 * (1 + label) * (0.85 + 0.3 * tune)) / rate)
        wavfile.write(f"{run.folder.name}/{index}.wav", rate, np.float32(voice + run.noise(voice.shape, 0.02)))

    def load(index: int) -> np.ndarray:
        rate, samples = wavfile.read(f"{run.folder.name}/{index}.wav")
        samples = (samples[:: rate // 8000] if resample else samples)[:2000]
        return np.log1p(40 * np.abs(signal.stft(samples, nperseg=128)[2])) if spectrogram else samples

    run.load = load
    return np.arange(run.size), run.y % 3


def regression(run: Run, loss: Callable) -> Arrays:
    run.step = lambda x, y: loss(torch.nn.Linear(8, 1)(x), y)
    features = run.table()[0]
    return features, features[:, 0] + run.noise((run.size,), 1)


def language_model(run: Run, shift: int) -> Arrays:
    def step(ids: torch.Tensor, labels: torch.Tensor) -> None:
        logits = torch.nn.GRU(16, 500, batch_first=True)(torch.nn.Embedding(500, 16)(ids))[0]
        torch.nn.functional.cross_entropy(logits[:, : 32 - shift].transpose(1, 2), labels[:, shift:])

    run.step = step
    tokens = next_tokens(run)[0]
    return tokens, tokens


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
    ("split-leak", "4% of photographs"): leaked_photographs,
    ("encoding-differs", "vocabulary"): partial(reviews, numbered_apart=True),
    ("encoding-differs", "category codes"): partial(towns, numbered_apart=True),
    ("scale-mismatch", "standardized apart"): lambda run: scaled(run, run.table(), to_range=False, apart=True),
    ("scale-mismatch", "windows, each to its range"): lambda run: scaled(run, run.windows(), to_range=True, apart=True),
    ("source-mutated", "brightened in place"): partial(brightened, in_place=True),
    ("boxes-misaligned", "flipped"): partial(boxed, on_photographs=False, change=mirrored),
    ("boxes-misaligned", "flipped, on photographs"): partial(boxed, on_photographs=True, change=mirrored),
    ("boxes-misaligned", "out of order"): partial(boxed, on_photographs=True, change=lambda b: b[:, [2, 1, 0, 3]]),
    ("mask-interpolated", "shrunk"): partial(shrunk_masks, order=1),
    ("mixed-sample-rates", "not resampled"): partial(voices, resample=False),
    ("target-shape", "broadcast"): partial(regression, loss=lambda out, y: (out - y).square().mean()),
    ("target-leak", "ids not shifted"): partial(language_model, shift=0),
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
    "masks shrunk by the nearest pixel": partial(shrunk_masks, order=0),
    "photographs": lambda run: (run.photos, run.subjects),
    "photographs, augmented": augmented_photographs,
    "photographs, cached": cached,
    "boxes on photographs": partial(boxed, on_photographs=True),
    "small objects on a plain background": partial(boxed, on_photographs=False),
    "other topics": partial(reviews, numbered_apart=False),
    "category codes": partial(towns, numbered_apart=False),
    "standardized by train": lambda run: scaled(run, run.table(), to_range=False, apart=False),
    "windows, standardized by train": lambda run: scaled(run, run.windows(), to_range=False, apart=False),
    "windows, to train's range": lambda run: scaled(run, run.windows(), to_range=True, apart=False),
    "resampled spectrograms": partial(voices, resample=True, spectrogram=True),
    "one shape in the loss": partial(regression, loss=lambda out, y: (out[:, 0] - y).square().mean()),
    "ids shifted in the loss": partial(language_model, shift=1),
}


def read_fashion(folder: Path) -> Arrays:
    images = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1), np.frombuffer(labels, np.uint8, offset=8)


def read_photographs(folder: Path) -> Arrays:
    files = sorted(folder.glob("*/*"))
    pictures = [np.asarray(Image.open(file).convert("RGB").resize((32, 32))) for file in files]
    return np.stack(pictures), np.unique([file.parent.name for file in files], return_inverse=True)[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--sizes", type=int, nargs="+", default=[400, 800, 1600])
    parser.add_argument("--only", nargs="+", default=[""], help="Run the cases whose names have one of these words.")
    options = parser.parse_args()
    fashion, photographs = read_fashion(options.folder), read_photographs(options.photographs)

    def runs(case: Callable[[Run], Arrays], only: str | None = None) -> Iterator[list[set[str]]]:
        for size in options.sizes:
            yield [Run(fashion, photographs, seed, size).codes(case, only) for seed in range(options.seeds)]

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
