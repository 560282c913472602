import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import Spec
from dsource.profiling import check
from dsource.sources import ArraySource

IMAGE, LABEL = Spec((8, 8, 1), "float32", value_range=(0, 1)), Spec((), "int64", class_names=list("abcdefghij"))


def test_non_finite_names_the_first_stage_and_the_example(kit):
    kit.x += 0.1
    kit.x[123, 0, 0] = 0

    @kit.watched
    def data():
        data = kit.shuffled().map(lambda x, y: (x * 2, y))
        data = data.map(lambda x, y: (x / x * x / 2, y))
        return data.batch(20).map(lambda x, y: (x + 0, y))

    finding = kit.only("non-finite", data)
    assert "x / x" in finding.source
    assert "1 of 400 train examples" in finding.message
    assert "example 123" in finding.message


def test_non_finite_in_the_files_gives_the_name_of_the_example(kit):
    kit.x[77, 2, 2] = np.inf
    (finding,) = check(ArraySource(kit.x, kit.y), duration=3600).findings
    assert "example 77 (train[77])" in finding.message


def test_non_finite_labels_in_numpy_batches(kit):
    targets = np.where(np.arange(100) == 42, np.nan, 0.5)
    finding = kit.only("non-finite", None, [(kit.x[400:], targets)])
    assert finding.message == "labels is not finite in 1 of 100 eval examples, first as NaN in example 42 of the epoch."


def test_nan_that_is_filled_in_is_sound(kit):
    kit.x[5] = np.nan
    kit.assert_sound(kit.shuffled().map(lambda x, y: (tf.where(tf.math.is_nan(x), 0.0, x), y)).batch(20))


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        (lambda x, y: (x[:4], y), "shape (4, 8, 1)"),
        (lambda x, y: (tf.cast(x, tf.float64), y), "is float64"),
        (lambda x, y: (x * 255, y), "range (0, 1) in 100 of 100"),
        (lambda x, y: (x, y + 1), "10 classes"),
        (lambda x, y: x, "has features, but the spec declares features, labels"),
    ],
    ids=["shape", "dtype", "range", "label", "structure"],
)
def test_spec_mismatch(kit, change, evidence):
    assert (
        evidence in kit.only("spec-mismatch", None, kit.held_out().map(change).batch(20), spec=(IMAGE, LABEL)).message
    )


def test_one_hot_rows_of_zeros(kit):
    train = kit.shuffled().map(lambda x, y: (x, tf.one_hot(y + 1, 10))).batch(20)
    kit.only("spec-mismatch", train, False, spec=(IMAGE, Spec((10,), class_names=LABEL.class_names)))


def test_epoch_length(kit):
    assert "400 examples, but 450" in kit.only("spec-mismatch", lengths={"train": 450, "eval": 100}).message
    lengths = {"train": 400, "eval": 100}
    kit.assert_sound(kit.shuffled().batch(32, drop_remainder=True), spec=(IMAGE, LABEL), lengths=lengths)
    kit.assert_sound(kit.shuffled().repeat().batch(20), spec=(IMAGE, LABEL), lengths=lengths)


@pytest.mark.parametrize(
    "rescale",
    [lambda x: x * 255, lambda x: x * 2 - 1, lambda x: x - 0.5, tf.image.per_image_standardization],
    ids=["255", "symmetric", "centred", "standardized"],
)
def test_scale_mismatch_names_the_stage_where_the_modes_part(kit, rescale):

    @kit.watched
    def data():
        data = kit.shuffled().map(kit.jitter)
        data = data.map(lambda x, y: (rescale(x), y))
        return data.batch(20).map(lambda x, y: (x[:, ::-1], y))

    assert "rescale(x)" in kit.only("scale-mismatch", data).source


def test_eval_that_is_not_rescaled(kit):
    pixels = (kit.x * 255).astype("uint8")
    train = kit.shuffled(pixels).map(lambda x, y: (tf.cast(x, tf.float32) / 255, y)).batch(20)
    kit.only("scale-mismatch", train, kit.held_out(pixels).batch(20))


def test_strong_augmentation_is_on_the_same_scale(kit):
    brighten = keras.layers.RandomBrightness(0.4, value_range=(0, 1))
    noisy = kit.shuffled().batch(20).map(lambda x, y: (brighten(x) + tf.random.normal(tf.shape(x), stddev=0.3), y))
    kit.assert_sound(noisy)


def test_columns_that_drift_or_have_outliers_are_on_the_same_scale(kit):
    rng = np.random.default_rng(2)
    table = {"day": np.arange(500.0), "income": rng.lognormal(0, 2.5, 500), "id": np.arange(500) ** 3}
    kit.assert_sound(kit.shuffled(table).batch(20), kit.held_out(table).batch(20))
