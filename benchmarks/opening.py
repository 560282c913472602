"""Opening, reading and preparing each format, on a small and a tenfold input. Times are seconds of CPU.

Needs openpyxl. Exits with 1 if any takes over 15 times as long on the tenfold input, or if opening 200,000 pictures
takes over 4 s. Names of formats as arguments choose among them.
"""

import csv
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import soundfile
from PIL import Image

from dsource.sources import from_path

MOST_GROWTH, MOST_SECONDS, LEAST_TIMED = 15, 4, 0.02
MANY_PICTURES = 200_000


def records(count: int) -> list[dict]:
    rng, tags = np.random.default_rng(0), ["road", "water", "road water"]
    return [
        {
            "v": value,
            "weight": f"{row % 997} kg",
            "month": f"20{row % 25:02}-03",
            "town": f"t{row % 30}",
            "tags": tags[row % 3],
        }
        for row, value in enumerate(rng.random(count).tolist())
    ]


def write_csv(folder: Path, count: int) -> None:
    with (folder / "d.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, records(1)[0])
        writer.writeheader()
        writer.writerows(records(count))


def write_workbook(folder: Path, count: int) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in [records(1)[0], *map(dict.values, records(count))]:
        sheet.append(list(row))
    workbook.save(folder / "d.xlsx")


def write_hdf5(folder: Path, count: int) -> None:
    with h5py.File(folder / "d.h5", "w") as file:
        file.update(x=np.zeros((count, 28, 28), "uint8"), y=np.arange(count) % 10)


def write_files(folder: Path, names: list[str], write) -> None:
    for place, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if place % 10_000:
            os.link(folder / names[place - 1], folder / name)
        else:
            write(folder / name)


def write_pictures(folder: Path, count: int) -> None:
    write_files(folder, [f"class{n % 10}/{n}.png" for n in range(count)], Image.new("RGB", (32, 32)).save)


def write_masks(folder: Path, count: int) -> None:
    names = [f"{kind}/{n}.png" for kind in ("images", "masks") for n in range(count)]
    write_files(folder, names, Image.new("L", (32, 32)).save)


def write_boxes(folder: Path, count: int) -> None:
    write_files(folder, [f"train/{n}.png" for n in range(count)], Image.new("RGB", (32, 32)).save)
    images = [{"id": n, "file_name": f"{n}.png", "width": 32, "height": 32} for n in range(count)]
    boxes = [{"image_id": n % count, "category_id": 1, "bbox": [1, 2, 3, 4]} for n in range(5 * count)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "instances_train.json").write_text(json.dumps(coco))


def write_sounds(folder: Path, count: int) -> None:
    names = [f"class{n % 10}/{n}.flac" for n in range(count)]
    write_files(folder, names, lambda path: soundfile.write(path, np.zeros(8000), 8000))


def write_texts(folder: Path, count: int) -> None:
    write_files(
        folder, [f"class{n % 10}/{n}.txt" for n in range(count)], lambda path: path.write_text("so it is " * 50)
    )


# How to write each, the examples in its small input, and its options.
FORMATS = {
    "csv": (write_csv, 20_000, {}),
    "json": (lambda folder, n: (folder / "data.json").write_text(json.dumps(records(n))), 20_000, {}),
    "parquet": (
        lambda folder, n: pa.parquet.write_table(pa.Table.from_pylist(records(n)), folder / "d.pq"),
        20_000,
        {},
    ),
    "workbook": (write_workbook, 3000, {}),
    "hdf5": (write_hdf5, 6000, {}),
    "pictures": (write_pictures, 500, {"image_size": 32}),
    "masks": (write_masks, 500, {"image_size": 32}),
    "boxes": (write_boxes, 500, {"image_size": 32}),
    "sounds": (write_sounds, 500, {}),
    "texts": (write_texts, 1000, {}),
}


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def read_all(source) -> None:
    length = source.get_epoch_length("train")
    for start in range(0, length, 256):
        source.get_examples("train", range(start, min(start + 256, length)))


def measure(write, count: int, options: dict) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "data")).mkdir()
        write(folder, count)
        source, opening = timed(from_path, folder, **options)
        reading, preparing = timed(read_all, source)[1], timed(source.prepare, Path(top, "store"))[1]
        return {
            "open": opening,
            "read": reading,
            "prepare": preparing,
            "open store": timed(from_path, Path(top, "store"))[1],
        }


def main() -> int:
    has_missed = False
    for name in sys.argv[1:] or FORMATS:
        write, count, options = FORMATS[name]
        measure(write, 60, options)  # for the imports
        small, large = (measure(write, size, options) for size in (count, 10 * count))
        print(
            f"{name:9}{10 * count:8,}", *(f"{step} {small[step]:.2f} → {large[step]:.2f}" for step in small), sep="   "
        )
        has_missed |= any(large[step] > MOST_GROWTH * max(LEAST_TIMED, small[step]) for step in small)
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), MANY_PICTURES)
        seconds = timed(from_path, folder)[1]
    print(f"Opening {MANY_PICTURES:,} pictures: {seconds:.1f} s (target {MOST_SECONDS}).")
    return int(has_missed or seconds > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
