"""Drawing the demo's files."""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from dsource.errors import DsourceError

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


def drawn_digits() -> dict[str, tuple[list[str], np.ndarray]]:
    """Each split's paths and labels. The files are drawn if the cache lacks any of them."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "dsource"
    names = {split: [f"{split}-{index:04}.jpg" for index in range(count)] for split, count in _COUNTS.items()}
    rng = np.random.default_rng(0)
    labels = {split: rng.permutation(np.arange(count, dtype=np.int64) % 10) for split, count in _COUNTS.items()}
    digits = {name: int(label) for split in names for name, label in zip(names[split], labels[split], strict=True)}
    folder = cache / _FOLDER
    present = {entry.name for entry in os.scandir(folder) if entry.stat().st_size} if folder.is_dir() else set()
    if missing := [(number, *item) for number, item in enumerate(digits.items()) if item[0] not in present]:
        try:
            _draw_all(missing, folder)
        except OSError as error:
            raise DsourceError(
                f"Cannot write the demo's files to {folder} ({error.strerror}). Set XDG_CACHE_HOME to a folder that "
                "you can write to."
            ) from None
    return {split: ([str(folder / name) for name in names[split]], labels[split]) for split in names}


def _draw_all(digits: list[tuple[int, str, int]], folder: Path) -> None:
    """Each file appears whole, and is the same whoever draws it, so interrupted and concurrent runs do no harm."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))

    def write(item: tuple[int, str, int]) -> None:
        seed, name, digit = item
        _draw(digit, np.random.default_rng(seed)).save(drafts / name, quality=85)
        (drafts / name).replace(folder / name)

    pool = ThreadPoolExecutor(2)
    try:
        done = pool.map(write, digits)
        for _ in tqdm(done, "Drawing the demo's digits", len(digits), leave=False, disable=None, file=sys.stderr):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
        shutil.rmtree(drafts, ignore_errors=True)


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
