"""In a random layout of any format, each example is read once, in its own split, with its own label.

The format's class, called itself, comes to the same layout as `from_path`.

An example's features are its number, so what is read shows where it came from.
"""

import csv
import dataclasses
import functools
import struct
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import wavfile

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.models.privacy.sampling import examples_of_source
from dsource.sources import array_files, from_path, npz

SPLIT_NAMES = {
    "train": ["train", "Training", "trainset", "TRAIN_data"],
    "eval": ["val", "Validation", "dev", "testset"],
}
CLASSES = ["bus", "car", "toy train", "Zug é", "contest"]


@dataclasses.dataclass
class Part:
    name: str
    numbers: np.ndarray
    labels: np.ndarray

    def examples(self):
        return zip(self.numbers.tolist(), [CLASSES[label] for label in self.labels], strict=True)

    def shards(self, count):
        pieces = zip(np.array_split(self.numbers, count), np.array_split(self.labels, count), strict=True)
        return [Part(f"{self.name}-{n:05}-of-{count:05}", *piece) for n, piece in enumerate(pieces)]


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def pixels(numbers):
    return np.asarray(numbers, "uint8")[..., None, None] * np.ones((2, 2), "uint8")


def save_picture(path, number):
    Image.fromarray(pixels(number)).save(made(path.with_suffix(".png")))


def save_text(path, number):
    made(path.with_suffix(".txt")).write_text(str(number))


def save_sound(path, number):
    wavfile.write(made(path.with_suffix(".wav")), 8000, np.full(4, number / 255, "float32"))


def class_folders(root, parts, draw, save):
    order = draw(
        st.sampled_from(["{0}/{1}", "{0}/{0}/{1}", "{0}/{1}/day {2}", "{1}/{0}"][: 4 if len(parts) > 1 else 3])
    )
    for part in parts:
        for number, label in part.examples():
            save(root / order.format(part.name, label, number % 2) / str(number), number)


def label_table(root, parts, draw):
    suffix = draw(st.sampled_from(["", ".png"]))
    for part in parts:
        for place, number in enumerate(part.numbers):  # Every split has the same names.
            save_picture(root / part.name / f"p{place}", number)
        rows = [(f"p{place}{suffix}", label) for place, (_, label) in enumerate(part.examples())]
        with made(root / f"{part.name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "label"), *draw(st.permutations(rows))])


def masks(root, parts, draw):
    order, suffix = draw(st.sampled_from(["{0}/{1}", "{1}/{0}"])), draw(st.sampled_from(["", "_mask"]))
    for part in parts:
        for place, (number, label) in enumerate(zip(part.numbers, part.labels, strict=True)):
            save_picture(root / order.format(part.name, "images") / str(place), number)
            save_picture(root / order.format(part.name, "masks") / f"{place}{suffix}", label)


def arrays(root, parts, draw):
    x, y = draw(st.sampled_from([("x", "y"), ("Images", "Labels"), ("data", "target")]))
    kind = draw(st.sampled_from(["npy", "npz", "shards", "h5", "groups"]))
    named = {(key, p.name): value for p in parts for key, value in ((x, pixels(p.numbers)), (y, p.labels))}
    if kind == "npy":
        for (key, split), value in named.items():
            np.save(made(root / f"{key}_{split}.npy"), value)
    elif kind == "npz":
        np.savez(made(root / "d.npz"), **{f"{split}_{key}": value for (key, split), value in named.items()})
    elif kind == "shards":
        for shard in (shard for part in parts for shard in part.shards(2)):
            np.savez(made(root / f"{shard.name}.npz"), **{x: pixels(shard.numbers), y: shard.labels})
    else:
        with h5py.File(made(root / "d.h5"), "w") as file:
            file.update({{"h5": "_", "groups": "/"}[kind].join(name[::-1]): value for name, value in named.items()})


def idx(root, parts, draw):
    for part in parts:
        for kind, array in ("images-idx3", pixels(part.numbers)), ("labels-idx1", part.labels.astype("uint8")):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            made(root / f"{part.name.split('_')[0]}-{kind}-ubyte").write_bytes(header + array.tobytes())


def records(root, parts, draw):
    for shard in (shard for part in parts for shard in part.shards(draw(st.integers(1, 2)))):
        with tf.io.TFRecordWriter(str(made(root / shard.name))) as writer:
            for number, label in shard.examples():
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.append(number / 255)
                example.features.feature["label"].bytes_list.value.append(label.encode())
                writer.write(example.SerializeToString())


def tables(root, parts, draw):
    label, separator = draw(st.sampled_from(["label", "Target", "class"])), draw(st.sampled_from([None, *",;\t"]))
    files = {
        s.name: [(n / 255, name) for n, name in s.examples()] for p in parts for s in p.shards(draw(st.integers(1, 2)))
    }
    header = ["v", label]
    if len(parts) > 1 and draw(st.booleans()):
        rows = [(n / 255, name, part.name) for part in parts for n, name in part.examples()]
        files, header = {"all": draw(st.permutations(rows))}, [*header, "split"]
    for name, rows in files.items():
        if separator is None:
            pq.write_table(pa.table(list(zip(*rows, strict=True)), header), made(root / f"{name}.parquet"))
            continue
        with made(root / f"{name}.csv").open(
            "w", newline="", encoding=draw(st.sampled_from(["utf-8", "utf-8-sig"]))
        ) as file:
            above = draw(st.sampled_from([[], [["A title"], []]]))
            csv.writer(file, delimiter=separator).writerows([*above, header, *rows, *above[1:]])


WRITERS = {
    "pictures": functools.partial(class_folders, save=save_picture),
    "texts": functools.partial(class_folders, save=save_text),
    "sounds": functools.partial(class_folders, save=save_sound),
    **{writer.__name__: writer for writer in (label_table, masks, arrays, idx, records, tables)},
}


def read(source, mode):
    """Return the number and the class of each example."""
    names, found = source.get_input_spec(mode)[1].class_names, []
    for features, label in elements.examples_in(source.get_examples(mode, range(source.get_epoch_length(mode)))):
        value, name = nest.flatten(features)[0].flat[0], names[label.flat[0]]
        number = int(value) if isinstance(value, bytes) else round(float(value) * 255)
        found.append((number, CLASSES[int(name)] if name.isdigit() else name))
    return sorted(found)


@pytest.mark.filterwarnings("error::dsource.sources.summary.ReadingWarning")
@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=10)
@given(data=st.data())
def test_each_example_is_read_once_in_its_split_with_its_label(tmp_path, kind, data):
    draw, parts = data.draw, {}
    classes = draw(st.integers(2, len(CLASSES)))
    for start, mode in zip((1, 101), ["train", "eval"][: draw(st.integers(1, 2))], strict=False):
        labels = np.array([*range(classes), *draw(st.lists(st.integers(0, classes - 1), min_size=2, max_size=5))])
        parts[mode] = Part(draw(st.sampled_from(SPLIT_NAMES[mode])), start + np.arange(len(labels)), labels)
    top = Path(tempfile.mkdtemp(dir=tmp_path))
    root = top / draw(st.sampled_from([".", "archive", "pets v2/pets v2"]))
    WRITERS[kind](root, list(parts.values()), draw)
    for litter in draw(st.sets(st.sampled_from([".DS_Store", "README.txt", "__MACOSX/._0.png", "stats.csv"]))):
        made(root / litter).write_text("mean,std\n1,2\n")
    options = {"image_size": 2} if kind in ("pictures", "label_table", "masks") else {}
    source = from_path(top, **options)
    by_class = type(source)(top, **options)
    assert by_class.layout == source.layout
    assert {mode: read(by_class, mode) for mode in parts} == {mode: read(source, mode) for mode in parts}
    assert {mode: read(source, mode) for mode in parts} == {mode: list(part.examples()) for mode, part in parts.items()}


def test_texts_and_sounds_of_any_length_are_the_same_alone_and_in_a_batch(tmp_path):
    for number in range(1, 5):
        made(tmp_path / f"texts/{CLASSES[number % 2]}/{number}.txt").write_text(" ".join(CLASSES[:number]))
        wavfile.write(made(tmp_path / f"sounds/{CLASSES[number % 2]}/{number}.wav"), 8000, np.ones(number, "float32"))
    texts = from_path(tmp_path / "texts")
    for source in texts, texts.encoded(), from_path(tmp_path / "sounds"):
        alone = [source.get_examples("train", [row])[0][0] for row in range(4)]
        np.testing.assert_equal(list(source.get_examples("train", range(4))[0]), alone)


def test_sounds_are_sampled_for_private_training_only_at_a_length_and_rate_that_were_given(tmp_path):
    for number in range(1, 5):
        wavfile.write(made(tmp_path / f"{CLASSES[number % 2]}/{number}.wav"), 8000, np.ones(number, "float32"))
    with pytest.raises(DsourceError, match="Set seconds yourself"):
        examples_of_source(from_path(tmp_path, sample_rate=8000), None)
    assert examples_of_source(from_path(tmp_path, sample_rate=8000, seconds=1), None).first[0].shape == (1, 8000)


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5"])
def test_large_arrays_are_read_by_slices(tmp_path, monkeypatch, keeps_contract, suffix):
    for module in array_files, npz:
        monkeypatch.setattr(module, "SLICED_BYTES", 10)
    x, y = pixels(np.arange(30)), np.arange(30) % 3
    for name, rows in {"train_0": slice(12), "train_1": slice(12, 24), "val": slice(24, 30)}.items():
        if suffix == "npy":
            np.save(tmp_path / f"x_{name}", x[rows]), np.save(tmp_path / f"y_{name}", y[rows])
        elif suffix == "npz":
            np.savez(tmp_path / name, x=x[rows], y=y[rows])
        else:
            with h5py.File(tmp_path / f"{name}.h5", "w") as file:
                file.update(x=x[rows], y=y[rows])
    source = from_path(tmp_path)
    assert not isinstance(source._arrays["train"][0], np.ndarray)
    keeps_contract(source)
    rows = [23, 11, 12, 11, 0]
    features, labels = source.get_examples("train", rows)
    assert (np.rint(features[:, 0, 0, 0] * 255).tolist(), labels.tolist()) == (rows, y[rows].tolist())


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("a.flac", "PCM_24"), ("a.mp3", None), ("a.ogg", None), ("a.wav", "ULAW"), ("a.wav", "IMA_ADPCM")],
)
def test_every_kind_of_sound_file_gives_the_same_tone(tmp_path, name, subtype):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 2) / rate)

    soundfile.write(tmp_path / name, np.stack([tone(16_000)] * 2, axis=1), 16_000, subtype)
    (sound,) = from_path(tmp_path, sample_rate=8000, seconds=0.5).get_examples("train", [0])
    assert np.abs(sound - tone(8000)).mean() < 0.02


def test_a_sound_that_was_cut_off_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(800), 8000)
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:900])
    with pytest.raises(DsourceError, match="ends early"):
        from_path(tmp_path)


def test_hdf5_splits_behind_links_are_read_once(tmp_path):
    arrays = {"x": pixels([1, 2, 3]), "y": [0, 1, 0]}
    with h5py.File(tmp_path / "test.h5", "w") as file:
        file.update(arrays)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_group("train").update(arrays)
        file.update({"val": h5py.SoftLink("/train"), "test": h5py.ExternalLink("test.h5", "/"), "train/up": file})
    for path in tmp_path / "all.h5", tmp_path:
        assert from_path(path).layout.splits == {"train": 3, "val": 3, "test": 3}
    (tmp_path / "test.h5").rename(tmp_path / "moved")
    with pytest.raises(DsourceError, match=r"test in all\.h5 is a link to test\.h5, which is missing"):
        from_path(tmp_path / "all.h5")
