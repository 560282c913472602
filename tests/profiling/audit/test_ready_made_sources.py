import struct

import h5py
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dsource import sources
from dsource.profiling import assert_sound

RNG = np.random.default_rng(0)
# Sorted by class, as files often are, so that a source which shuffles badly fails.
SPLITS = {
    name: (RNG.integers(256, size=(count, 8, 8), dtype="uint8"), np.sort(np.arange(count) % 3).astype("uint8"))
    for name, count in (("train", 72), ("test", 21))
}


def arrays(folder):
    return sources.ArraySource(*SPLITS["train"], validation_data=SPLITS["test"], one_hot=True)


def idx(folder):
    for name, (images, labels) in SPLITS.items():
        (folder / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, *images.shape) + images.tobytes())
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + labels.tobytes())
    return sources.IdxSource(folder, image_size=12, seed=1)


def npz(folder):
    parts = {f"{role}_{name}": array for name, pair in SPLITS.items() for role, array in zip("xy", pair, strict=True)}
    np.savez(folder / "data.npz", **parts)
    return sources.NpzSource(folder / "data.npz")


def image_folder(folder):
    for name, pair in SPLITS.items():
        for number, (image, label) in enumerate(zip(*pair, strict=True)):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / name / str(label) / f"{number}.png")
    return sources.ImageFolderSource(folder, image_size=8)


def tfrecord(folder):
    for name, pair in SPLITS.items():
        with tf.io.TFRecordWriter(str(folder / f"{name}.tfrecord")) as writer:
            for image, label in zip(*pair, strict=True):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(tf.io.encode_png(image[..., None]).numpy())
                example.features.feature["label"].int64_list.value.append(int(label))
                writer.write(example.SerializeToString())
    return sources.TFRecordSource(folder)


def tfds(folder):
    import tensorflow_datasets as tfds

    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(8, 8, 1)), "label": tfds.features.ClassLabel(num_classes=3)}
    )
    splits = {
        name: [(row, {"image": images[row, ..., None], "label": int(labels[row])}) for row in range(len(labels))]
        for name, (images, labels) in SPLITS.items()
    }
    tfds.dataset_builders.store_as_tfds_dataset("tiny", "1.0.0", features, splits, "small", folder)
    return sources.TfdsSource("tiny", data_dir=folder, download=False)


def table(folder):
    for name, (images, labels) in SPLITS.items():
        rows = [f"{x[0, 0] or ''},{x[0, 1] / 7},{'abc'[x[0, 2] % 3]},{y}" for x, y in zip(images, labels, strict=True)]
        (folder / f"{name}.csv").write_text("\n".join(["count,size,kind,label", ",1,a,0", *rows]))
    return sources.TableSource(folder)


def hdf5(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for name, (images, labels) in SPLITS.items():
            file[f"{name}/images"], file[f"{name}/labels"] = images, labels
    return sources.from_path(folder)


BUILDERS = {
    "ArraySource": arrays,
    "DemoSource": lambda folder: sources.DemoSource(),
    "IdxSource": idx,
    "ImageFolderSource": image_folder,
    "NpzSource": npz,
    "TFRecordSource": tfrecord,
    "TableSource": table,
    "TfdsSource": tfds,
    "from_path": hdf5,
}


@pytest.mark.parametrize("name", sources.__all__)
def test_ready_made_source_is_sound(name, kit, tmp_path, monkeypatch):
    if name == "TfdsSource":
        from tensorflow_datasets.core.utils import gcs_utils

        # It would otherwise look for the data set in its public bucket.
        monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    audit = assert_sound(BUILDERS[name](tmp_path), batch_size=8, max_examples=200, duration=3600, timeout=3600)
    assert [reading.mode for reading in audit.readings] == ["train", "eval"]
    assert {"spec-mismatch", "frozen-order", "poor-mixing", "scale-mismatch"} <= set(audit.passed)


def test_fashion_mnist_is_sound(fashion_mnist):
    audit = assert_sound(sources.IdxSource(fashion_mnist), batch_size=500, duration=3600, timeout=3600)
    assert (audit.readings[0].examples, audit.skipped) == ((60_000, 60_000), ())


def test_a_folder_that_is_read_in_part_keeps_its_length(tmp_path):
    audit = assert_sound(image_folder(tmp_path), batch_size=8, max_examples=16, duration=3600, timeout=3600)
    assert (audit.readings[0].complete, audit.readings[0].epoch_length) == (False, 72)
