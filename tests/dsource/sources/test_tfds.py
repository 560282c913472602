import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from dsource import DsourceError
from dsource.cli.guard.protection import guarding
from dsource.cli.target import load_target
from dsource.sources import TfdsSource


@pytest.fixture(scope="module", autouse=True)
def offline():
    """Every use of the public bucket starts with this path, so a test would fail before it reached out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(gcs_utils, "exists", lambda path: pytest.fail(f"looked for {path}"))
        yield


def prepare(folder, name, file_format):
    rng = np.random.default_rng(0)
    rows = [
        (
            i,
            {
                "image": rng.integers(0, 256, (8 + i, 9, 3), np.uint8),
                "label": i % 2,
                "meta": {"id": i, "words": [7] * i},
            },
        )
        for i in range(24)
    ]
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=["even", "odd"]),
        "meta": {"id": np.int64, "words": tfds.features.Sequence(np.int32)},
    }
    splits = {"train": rows[:18], "test": rows[18:]}
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "1.0.0", tfds.features.FeaturesDict(features), splits, "small", folder, file_format=file_format
    )


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("tfds")
    prepare(folder, "made_here", "tfrecord")
    return folder


@pytest.fixture
def guard():
    with guarding():
        yield


def test_contract(data_dir, keeps_contract, guard):
    source = load_target("tfds:made_here/small:1.0.0", {"data_dir": str(data_dir), "image_size": 6}, ()).source
    keeps_contract(source)
    assert source.get_input_spec("train")[1].class_names == ("even", "odd")


def test_folder_as_target_and_default_size(data_dir, guard):
    source = load_target(str(data_dir / "made_here/small/1.0.0"), {}, ()).source
    assert source.get_examples("eval", [0])[0].shape == (1, 256, 256, 3)


def test_keys_slices_and_padding(data_dir, epoch):
    options = {"feature_key": "meta", "label_key": "label", "eval_split": "train[50%:]"}
    source = TfdsSource("made_here/small", data_dir=data_dir, **options)
    features, labels = batch = epoch(source.get_inputs("eval", 9))
    reference = tfds.builder_from_directory(data_dir / "made_here/small/1.0.0").as_dataset(split="train[50%:]")
    assert sorted(features["id"]) == sorted(int(example["meta"]["id"]) for example in reference)
    np.testing.assert_equal((labels, (features["words"] == 7).sum(1)), (features["id"] % 2, features["id"]))
    np.testing.assert_equal(source.get_examples("eval", range(9)), batch)
    np.testing.assert_equal(epoch(source._streamed_inputs("eval", 9)), batch)
    np.testing.assert_equal(epoch(source._streamed_inputs("infer", 9)), epoch(source.get_inputs("infer", 9)))


def test_array_record_format(tmp_path, epoch):
    prepare(tmp_path, "other_format", "array_record")
    source = TfdsSource("other_format/small", data_dir=tmp_path, feature_key="meta/id")
    assert sorted(epoch(source.get_inputs("train", 4))[0]) == list(range(18))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("made_here/small:2.0.0", {}, "Did you mean made_here/small:1.0.0"),
        ("made_here/small", {"train_split": "dev"}, "no split 'dev'"),
        ("made_here/small", {"label_key": "kind"}, "no 'kind'"),
        ("not a name", {}, "NAME"),
    ],
)
def test_bad_input(data_dir, name, options, message):
    with pytest.raises(DsourceError, match=message):
        TfdsSource(name, data_dir=data_dir, download=False, **options)
