"""A prepared store against Keras' folder reader and against Grain with ArrayRecord, in interleaved rounds.

500×375 JPEGs are read shuffled at 224×224, in batches of 32. The files are in the system's cache for every reader.
Each ratio is the median of the rounds', after a first epoch. Needs grain.
Exits with 1 if a target is missed.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import grain
import keras
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from image_folder import epoch_seconds
from matplotlib.cbook import get_sample_data
from PIL import Image

from dsource.sources import from_path

COUNT, SIDE, BATCH, ROUNDS = 8192, 224, 32, 5
LEAST_SECONDS = 1.5
PLAIN, KERAS, FLOATS, GRAIN, BYTES = "ImageFolderSource", "Keras", "store, float32", "Grain, uint8", "store, uint8"
PREPARING = "preparing"


def write_photographs(folder: Path) -> None:
    """Cuts from the photograph of Grace Hopper that comes with Matplotlib."""
    photograph = Image.open(get_sample_data("grace_hopper.jpg"))
    for number in range(COUNT):
        path, top = folder / str(number % 8) / f"{number}.jpg", number % 225
        path.parent.mkdir(parents=True, exist_ok=True)
        photograph.crop((number % 12, top, number % 12 + 500, top + 375)).save(path, quality=92)


def grain_batches(store, path: str, threads: int):
    """The store's own bytes, in the uncompressed records of one example each that Grain's documentation advises."""
    if not Path(path).exists():
        writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
        for row in range(COUNT):
            pixels, label = store.get_examples("train", [row])
            writer.write(label.tobytes() + pixels.tobytes())
        writer.close()

    def parse(record: bytes):
        return np.frombuffer(record, np.uint8, offset=8).reshape(SIDE, SIDE, 3), np.frombuffer(record, np.int64, 1)[0]

    batches = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(path)).shuffle(seed=0).map(parse).batch(BATCH)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))


def mean_epoch_seconds(batches) -> float:
    """A quick reader goes on for several epochs, so that a hiccup weighs on it no more than on a slow one."""
    epochs = []
    while sum(epochs) < LEAST_SECONDS:
        epochs.append(epoch_seconds(batches))
    return statistics.mean(epochs)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        photos, store = Path(folder, "photos"), Path(folder, "store")
        write_photographs(photos)
        source = from_path(photos, image_size=SIDE)
        source.prepare(store)
        as_bytes = from_path(store, rescale=False)
        readers = {
            PLAIN: [source.get_inputs("train", BATCH)],
            KERAS: [keras.utils.image_dataset_from_directory(photos, image_size=(SIDE, SIDE), verbose=False)],
            FLOATS: [from_path(store).get_inputs("train", BATCH)],
            GRAIN: [grain_batches(as_bytes, f"{folder}/records", threads) for threads in (0, 2)],
            BYTES: [as_bytes.get_inputs("train", BATCH)],
        }
        first = {name: min(map(epoch_seconds, ways)) for name, ways in readers.items()}
        rounds = []
        for _ in range(ROUNDS):
            rounds.append({name: min(map(mean_epoch_seconds, ways)) for name, ways in readers.items()})
            shutil.rmtree(Path(folder, "again"), ignore_errors=True)
            start = time.perf_counter()
            source.prepare(Path(folder, "again"))
            rounds[-1][PREPARING] = time.perf_counter() - start
    for name in readers:
        usual = statistics.median(seconds[name] for seconds in rounds)
        print(f"{name:20}{COUNT / usual:8,.0f} pictures/s, and {COUNT / first[name]:,.0f} in the first epoch")

    def ratio(slower: str, faster: str) -> float:
        return statistics.median(seconds[slower] / seconds[faster] for seconds in rounds)

    floats, uint8, epochs = ratio(KERAS, FLOATS), ratio(GRAIN, BYTES), ratio(PREPARING, PLAIN)
    print(f"float32: {floats:.1f} times Keras (target 10). uint8: {uint8:.1f} times Grain (target 2).")
    print(f"Preparing: {epochs:.2f} epochs of the plain reader (target at most 2).")
    return int(floats < 10 or uint8 < 2 or epochs > 2)


if __name__ == "__main__":
    sys.exit(main())
