import keras
import numpy as np
import pytest

from dsource import DsourceError, MissingModeError
from dsource.sources import ArraySource

IMAGES = np.random.default_rng(0).integers(0, 256, (23, 6, 6), np.uint8)
LABELS = np.arange(23) % 3


@pytest.mark.parametrize("options", [{}, {"image_size": 4, "flatten": True, "one_hot": True}])
def test_contract(keeps_contract, options):
    keeps_contract(ArraySource(IMAGES, LABELS, validation_data=(IMAGES[:7], LABELS[:7]), **options))


def test_images_are_rescaled_unless_kept_raw():
    x, _ = ArraySource(IMAGES, LABELS).get_examples("train", [4])
    np.testing.assert_allclose(x[0, ..., 0], IMAGES[4] / 255, rtol=1e-6)
    np.testing.assert_array_equal(ArraySource(IMAGES, rescale=False).get_examples("train", [4]), IMAGES[4:5])


def test_nested_features_weights_and_text_labels(epoch):
    source = ArraySource({"a": [1.0, 2.0], "b": ["x", "y"]}, ["dog", "cat"], sample_weight=[3, 4], shuffle=False)
    np.testing.assert_equal(epoch(source.get_inputs("train", 2)), ({"a": [1, 2], "b": [b"x", b"y"]}, [1, 0], [3, 4]))
    assert source.get_input_spec("train")[1].class_names == ("cat", "dog")


def test_a_seed_repeats_runs_but_not_epochs(epoch):
    first, second = (ArraySource(np.arange(50), seed=1) for _ in range(2))
    order = epoch(first.get_inputs("train", 50)).tolist()
    assert order == epoch(second.get_inputs("train", 50)).tolist()
    assert order != epoch(first.get_inputs("train", 50)).tolist()


def test_missing_eval_mode():
    with pytest.raises(MissingModeError, match="validation_data"):
        ArraySource(IMAGES).get_inputs("eval")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ArraySource(IMAGES, LABELS[:5]), "one row per example"),
        (lambda: ArraySource(IMAGES[:0]), "empty"),
        (lambda: ArraySource([[1, 2], [3]]), "different lengths"),
        (lambda: ArraySource(IMAGES, LABELS, class_names=["a", "b"]), "2 names"),
        (lambda: ArraySource(IMAGES, validation_data=IMAGES[:, :3]), "same shapes"),
        (lambda: ArraySource(IMAGES, image_size=(9000, 9000)), "limit"),
        (lambda: ArraySource(IMAGES).get_examples("train", [23]), "no example 23"),
        (lambda: ArraySource(IMAGES).get_inputs("train", 0), "batch_size"),
        (lambda: ArraySource(IMAGES).get_inputs("test"), "not a mode"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(DsourceError, match=message):
        attempt()


def test_numpy_batches_follow_the_global_seed_and_still_differ_by_epoch(monkeypatch):
    monkeypatch.setattr("dsource.keras_compat.is_tensorflow_wanted", lambda **_: False)

    def two_epochs():
        keras.utils.set_random_seed(1)
        batches = ArraySource(np.arange(50.0)[:, None], np.arange(50) % 2).get_inputs("train", 50)
        return [next(iter(batches))[0].ravel().tolist() for _ in range(2)]

    first, second = two_epochs()
    assert first != second
    assert two_epochs() == [first, second]
