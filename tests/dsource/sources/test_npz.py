import io
import zipfile

import numpy as np
import pytest

from dsource import DsourceError
from dsource.sources import NpzSource

X = np.random.default_rng(0).integers(0, 256, (18, 4, 4, 3), np.uint8)
Y = np.arange(18) % 2


def test_contract(tmp_path, keeps_contract):
    np.savez_compressed(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=X[:4], y_test=Y[:4], class_names=["no", "yes"])
    source = NpzSource(tmp_path / "a.npz")
    keeps_contract(source)
    assert source.get_input_spec("train")[1].class_names == ("no", "yes")


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"X": X, "y": Y}, {}),
        ({"arr_0": X, "arr_1": Y}, {}),
        ({"train_images": X, "train_labels": Y, "mean": X[0]}, {}),
        ({"trainX": X, "trainY": Y}, {}),
        ({"images": X, "labels": Y, "notes": np.array([{}])}, {}),
        ({"photo": X, "kind": Y, "id": Y}, {"feature_key": "photo", "label_key": "kind"}),
    ],
)
def test_usual_names(tmp_path, arrays, options):
    np.savez(tmp_path / "a.npz", **arrays)
    source = NpzSource(tmp_path / "a.npz", rescale=False, **options)
    np.testing.assert_equal(source.get_examples("train", range(18)), (X, Y))


def test_one_file_per_split(tmp_path):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    np.savez(tmp_path / "val.npz", x=X[:4], y=Y[:4])
    np.savez(tmp_path / "test.npz", x=X[:3])
    assert [NpzSource(tmp_path).get_epoch_length(mode) for mode in ("train", "eval", "infer")] == [18, 4, 3]


def test_never_unpickles(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.savez(tmp_path / "a.npz", x=np.array([Marker()]))
    with pytest.raises(DsourceError, match="pickled"):
        NpzSource(tmp_path / "a.npz")
    assert not (tmp_path / "unpickled").exists()


def test_header_that_promises_too_much(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 8)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DsourceError, match="promises"):
        NpzSource(tmp_path / "a.npz")


def test_truncated_file_and_unknown_key(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=X)
    with pytest.raises(DsourceError, match=r"no 'z'\. It has: x"):
        NpzSource(path, label_key="z")
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DsourceError, match=r"a\.npz is truncated"):
        NpzSource(path)


def test_prices_are_a_quantity_and_rows_of_flags_are_several_classes(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.arange(18) * 499 + 200)
    assert NpzSource(tmp_path / "a.npz").layout.task == "regression"
    np.savez(tmp_path / "a.npz", x=X, y=np.stack([Y, Y, 1 - Y], axis=1), class_names=["a", "b", "c"])
    assert NpzSource(tmp_path / "a.npz").get_input_spec("train")[1].multi_hot
