import gzip
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dsource import DsourceError, Spec
from dsource.explain import explain
from dsource.sources import TFRecordSource, records
from dsource.sources.records import RecordFiles

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 6, 6, 3), np.uint8)


def example(**values):
    message = tf.train.Example()
    for key, value in values.items():
        items = value if isinstance(value, list) else [value]
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(items[0])]
        getattr(message.features.feature[key], kind).value.extend(items)
    return message.SerializeToString()


def write(path, serialized, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in serialized:
            writer.write(record)
    return path


@pytest.mark.parametrize("has_pread", [True, False])
def test_contract_over_plain_and_compressed_shards(tmp_path, keeps_contract, has_pread, monkeypatch):
    if not has_pread:  # As on Windows.
        monkeypatch.delattr("os.pread", raising=False)
    rows = [example(image=tf.io.encode_png(x).numpy(), label=i % 3, name=b"%d" % i) for i, x in enumerate(IMAGES)]
    write(tmp_path / "train-00000-of-00003", rows[:6])
    write(tmp_path / "train-00001-of-00003", rows[6:12], "GZIP")
    write(tmp_path / "train-00002-of-00003", rows[12:18], "ZLIB")
    write(tmp_path / "test.tfrecord.gz", rows[18:], "GZIP")
    source = TFRecordSource(tmp_path)
    keeps_contract(source)
    np.testing.assert_allclose(source.get_examples("train", range(18))[0], IMAGES[:18] / 255, rtol=1e-6)
    assert source.get_example_ids("train")[7].endswith("train-00001-of-00003 record 1")


def test_inferred_features(tmp_path, epoch):
    rows = [
        example(tokens=[1, 2, 3], size=[0.5, 1.5], text=b"ab", label=b"dog"),
        example(tokens=[4], size=[2.5, 3.5], text=b"cd", label=b"cat"),
    ]
    source = TFRecordSource(write(tmp_path / "a.tfrecord", rows), shuffle=False)
    features = {"tokens": [[1, 2, 3], [4, 0, 0]], "size": [[0.5, 1.5], [2.5, 3.5]], "text": [b"ab", b"cd"]}
    np.testing.assert_equal(epoch(source.get_inputs("train", 2)), (features, [1, 0]))
    assert [len(x["tokens"]) for x, _ in source.get_inputs("train")] == [3, 1]
    assert source.get_input_spec("train")[1].class_names == ("cat", "dog")


@pytest.mark.parametrize(
    "features",
    [
        None,
        {"image": Spec((6, 6, 3), "uint8"), "label": tf.io.FixedLenFeature((), tf.int64)},
        {"image": ((6, 6, 3), "uint8"), "label": ((), "int32")},
    ],
)
def test_raw_bytes(tmp_path, features):
    path = write(tmp_path / "a.tfrecord", [example(image=x.tobytes(), label=1) for x in IMAGES])
    x, _ = TFRecordSource(path, features=features, rescale=False).get_examples("train", range(24))
    np.testing.assert_array_equal(x, IMAGES)


def test_record_that_does_not_fit_is_named(tmp_path):
    path = write(tmp_path / "a.tfrecord", [example(v=[1.0, 2.0]), example(v=[1.0])])
    with pytest.raises(DsourceError, match=r"a\.tfrecord record 1 cannot be read.*Key: v"):
        TFRecordSource(path, features={"v": Spec((2,))}).get_examples("train", [0, 1])


def test_corruption_met_while_reading_is_named(tmp_path):
    path = write(tmp_path / "a.tfrecord", [example(v=float(i)) for i in range(9)])
    source = TFRecordSource(path)
    path.write_bytes(path.read_bytes()[:-6] + b"damage")
    with pytest.raises(tf.errors.OpError) as caught:
        list(source.get_inputs("train", 4))
    assert f"{path} record 8 is corrupt" in explain(caught.value)


@given(data=st.data(), compression=st.sampled_from([None, "GZIP", "ZLIB"]), cut=st.booleans())
def test_damage_never_passes_as_data(tmp_path, data, compression, cut):
    written = [b"first record", b"", b"third" * 20]
    path = write(tmp_path / "a.tfrecord", written, compression)
    content = bytearray(path.read_bytes())
    # A gzip header's first bytes after its signature are not data.
    place = data.draw(st.integers(45 if cut else 10, len(content) - 1))
    content[place] ^= 0x01
    path.write_bytes(content[:place] if cut else content)
    with pytest.raises(DsourceError, match=r"a\.tfrecord"):
        RecordFiles([path]).read(np.arange(3))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_vast_record_is_refused_from_its_header(tmp_path, pack):
    length = struct.pack("<Q", 2**40)
    (tmp_path / "a.tfrecord").write_bytes(pack(length + struct.pack("<I", records._checksum(length))))
    with pytest.raises(DsourceError, match="past the limit of 268,435,456"):
        TFRecordSource(tmp_path)


@pytest.mark.parametrize(("rows", "message"), [([], "empty"), ([b"\xff\xff\xff"], "not a tf.train.Example")])
def test_no_examples(tmp_path, rows, message):
    with pytest.raises(DsourceError, match=message):
        TFRecordSource(write(tmp_path / "a.tfrecord", rows))
