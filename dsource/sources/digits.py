"""Drawing the demo's files."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.files import atomic_path

# Change the folder's name with the drawing, so that old files are never mixed in.
_FOLDER = "demo-1"
_COUNTS = {"train": 2000, "val": 400}
# Large enough that decoding one batch takes several times a LeNet step.
_SIDE = 448


def _arc(x: float, y: float, width: float, height: float, start: float, end: float) -> list[tuple[float, float]]:
    angles = np.radians(np.linspace(start, end, 10))
    return list(zip(x + width * np.cos(angles), y - height * np.sin(angles), strict=True))


# One stroke each, in a box from −1 to 1 with y downwards.
_STROKES = (
    _arc(0, 0, 0.6, 1, 90, 270) + _arc(0, 0, 0.6, 1, 270, 450),
    [(-0.35, -0.6), (0.1, -1), (0.1, 1)],
    [*_arc(0, -0.5, 0.55, 0.5, 160, -40), (-0.6, 1), (0.65, 1)],
    _arc(-0.05, -0.52, 0.52, 0.48, 150, -90) + _arc(-0.05, 0.48, 0.62, 0.52, 90, -150),
    [(0.3, 1), (0.3, -1), (-0.7, 0.4), (0.7, 0.4)],
    [(0.55, -1), (-0.4, -1), *_arc(-0.05, 0.38, 0.62, 0.62, 135, -145)],
    _arc(0.35, 0.4, 0.9, 1.4, 90, 180) + _arc(0, 0.45, 0.55, 0.55, 180, 540),
    [(-0.6, -1), (0.65, -1), (-0.2, 1)],
    _arc(0, -0.54, 0.48, 0.46, -90, 270) + _arc(0, 0.46, 0.6, 0.54, 90, 450),
    _arc(0, -0.45, 0.55, 0.55, 360, 0) + _arc(-0.35, -0.4, 0.9, 1.4, 0, -90),
)


def drawn_digits(needed: Collection[str] = ("train", "val")) -> dict[str, tuple[list[str], np.ndarray]]:
    """Return each split's paths and labels, after drawing the files of the `needed` ones that the cache lacks."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "dsource" / _FOLDER
    rng = np.random.default_rng(0)
    splits = {}
    digits: list[tuple[Path, int]] = []
    numbers: list[int] = []
    for split, count in _COUNTS.items():
        paths = [folder / f"{split}-{index:04}.jpg" for index in range(count)]
        labels = rng.permutation(np.arange(count, dtype=np.int64) % 10)
        splits[split] = list(map(str, paths)), labels
        if split in needed:
            numbers += range(len(digits), len(digits) + count)
        digits += zip(paths, labels.tolist(), strict=True)
    try:
        _draw_missing(digits, numbers, folder)
    except OSError as error:
        raise DsourceError(
            f"Cannot write the demo's files to {folder} ({error.strerror}). Set XDG_CACHE_HOME to a folder that "
            "you can write to."
        ) from None
    return splits


def _draw_missing(digits: list[tuple[Path, int]], numbers: list[int], folder: Path) -> None:
    """Each file appears whole, and is the same whoever draws it, so interrupted and concurrent runs do no harm."""

    def write(number: int) -> None:
        path, digit = digits[number]
        with atomic_path(path) as draft:
            _draw(digit, np.random.default_rng(number)).save(draft, quality=85)

    missing = [number for number in numbers if not digits[number][0].exists() or not digits[number][0].stat().st_size]
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(2)
    try:
        list(tqdm(pool.map(write, missing), "Drawing the demo's digits", len(missing), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def _draw(digit: int, rng: np.random.Generator) -> Image.Image:
    points = np.array(_STROKES[digit])
    points = points + 0.08 * np.sin(points[:, ::-1] * rng.uniform(1, 3) + rng.uniform(0, 6.3, 2))
    turn, slant = rng.normal(0, 0.15), rng.normal(0, 0.12)
    shape = np.array([[np.cos(turn), np.sin(turn)], [slant - np.sin(turn), np.cos(turn)]]) * rng.uniform(0.24, 0.34, 2)
    pixels = (points @ shape + 0.5 + rng.uniform(-0.07, 0.07, 2)) * _SIDE
    image = Image.new("RGB", (_SIDE, _SIDE), tuple(rng.integers(0, 70, 3).tolist()))
    pen = ImageDraw.Draw(image)
    for ends in rng.uniform(0, _SIDE, (12, 4)).tolist():
        pen.line(ends, tuple(rng.integers(0, 110, 3).tolist()), 3)
    ink, radius = tuple(rng.integers(170, 256, 3).tolist()), int(rng.integers(13, 23))
    pen.line(pixels.ravel().tolist(), ink, 2 * radius)
    for x, y in pixels.tolist():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), ink)
    return image
