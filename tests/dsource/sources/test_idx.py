import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource import DsourceError
from dsource.sources import IdxSource
from dsource.sources.idx import read_idx

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 5, 5), np.uint8)
LABELS = (np.arange(20) % 4).astype(np.uint8)


def idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:6])))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS[:6])))
    return tmp_path


def test_contract(folder, keeps_contract):
    keeps_contract(IdxSource(folder))


def test_raw_values(folder):
    np.testing.assert_equal(IdxSource(folder, rescale=False).get_examples("eval", [3]), (IMAGES[[3], ..., None], [3]))


def test_fashion_mnist_has_its_names(fashion_mnist):
    source = IdxSource(fashion_mnist)
    assert (source.get_epoch_length("train"), source.get_epoch_length("eval")) == (60_000, 10_000)
    assert source.get_input_spec("eval")[1].class_names[9] == "Ankle boot"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx(IMAGES)[:-1], "truncated"),
        (idx(IMAGES)[:9], "inside its header"),
        (idx(IMAGES) + b"more", "holds more"),
        (idx(IMAGES[:19]), "19 images.*20 labels"),
        (idx(IMAGES, (2**32 - 1, 2**16, 2**16)), "promises"),
        (gzip.compress(idx(IMAGES, (2**31, 28, 28))), "promises"),
        (gzip.compress(idx(IMAGES, (21, 5, 5))), "holds only 500"),
        (gzip.compress(idx(IMAGES))[:-20], "truncated or corrupt"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(LABELS), "swapped"),
    ],
    ids=range(10),
)
def test_bad_file_is_named(folder, content, message):
    (folder / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(DsourceError, match=f"train-images.*{message}"):
        IdxSource(folder)


def test_missing_labels(folder):
    (folder / "train-labels.idx1-ubyte").unlink()
    with pytest.raises(DsourceError, match="no labels file"):
        IdxSource(folder)
    assert IdxSource(folder, labeled=False).get_examples("train", [0]).shape == (1, 5, 5, 1)


def test_a_file_chooses_between_sets(folder):
    (folder / "letters-train-images-idx3-ubyte").write_bytes(idx(IMAGES[:3]))
    (folder / "letters-train-labels-idx1-ubyte").write_bytes(idx(LABELS[:3]))
    with pytest.raises(DsourceError, match="several"):
        IdxSource(folder)
    assert IdxSource(folder / "letters-train-images-idx3-ubyte").get_epoch_length("train") == 3


@given(length=st.integers(0, len(idx(IMAGES)) - 1), zipped=st.booleans())
def test_any_cut_is_refused(tmp_path, length, zipped):
    cut = idx(IMAGES)[:length]
    (tmp_path / "cut").write_bytes(gzip.compress(cut) if zipped else cut)
    with pytest.raises(DsourceError, match="truncated"):
        read_idx(tmp_path / "cut")
