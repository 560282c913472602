import keras
import numpy as np
import pytest
import tensorflow as tf

ALL = slice(None)


def test_a_split_after_a_reshuffle_leaks(kit):
    mixed = kit.rows(ALL).shuffle(500)
    finding = kit.only("split-leak", mixed.take(400).map(kit.jitter).batch(20), mixed.skip(400).batch(20))
    assert "cuts a new split" in finding.message


def test_a_small_buffer_leaks_a_few_examples(kit):
    def mixed():
        return kit.rows(ALL).shuffle(6, seed=1)

    kit.only("split-leak", mixed().take(400).shuffle(400).batch(20), mixed().skip(400).batch(20))


def test_fixed_shuffles_without_a_seed_leak_if_built_twice(kit):
    def mixed():
        return kit.rows(ALL).shuffle(500, reshuffle_each_iteration=False)

    kit.only("split-leak", mixed().take(400).shuffle(400).batch(20), mixed().skip(400).batch(20))


HIDDEN = {
    "plain": lambda kit, ds: ds.shuffle(400).batch(20),
    "noise": lambda kit, ds: ds.map(kit.jitter).filter(lambda x, y: y >= 0).shuffle(400).batch(20),
    "crop": lambda kit, ds: ds.shuffle(400).map(lambda x, y: (tf.image.random_crop(x, (6, 6, 1)), y)).batch(20),
    "scaling": lambda kit, ds: ds.shuffle(400).batch(20).map(lambda x, y: (x * 1.01, y)),
    "endless": lambda kit, ds: ds.repeat().shuffle(400).map(kit.jitter).batch(20),
    "oversampled": lambda kit, ds: ds.repeat(3).shuffle(1200).batch(20),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_overlapping_slices_leak(kit, name):
    finding = kit.only("split-leak", HIDDEN[name](kit, kit.train()), kit.rows(slice(385, 485)).batch(20))
    assert finding.message.startswith("15 of 100 distinct eval examples")


@pytest.mark.parametrize("seed", [None, 1])
def test_a_fixed_split_is_sound(kit, seed, tmp_path):
    data = kit.rows(ALL).map(lambda x, y: (x * 2, y)).cache(str(tmp_path / "cache"))
    mixed = data.shuffle(500, seed=seed, reshuffle_each_iteration=False)
    kit.assert_sound(mixed.take(400).shuffle(400).map(kit.jitter).batch(20), mixed.skip(400).batch(20))
    assert list(tmp_path.iterdir()) == []


def test_a_seeded_split_that_both_halves_cache_is_sound(kit):
    kit.x[:4] = kit.x[4:8]
    train, held_out = (kit.rows(ALL).shuffle(500, seed=1) for _ in range(2))
    kit.assert_sound(train.take(400).cache().shuffle(400).batch(20), held_out.skip(400).cache().batch(20))


def test_a_split_of_a_shuffled_cache_is_sound_once_that_is_filled(kit):
    mixed = kit.rows(ALL).shuffle(500).cache()
    assert len(list(mixed)) == 500
    kit.assert_sound(mixed.take(400).shuffle(400).map(kit.jitter).batch(20), mixed.skip(400).batch(20))


def test_a_few_duplicates_are_only_noted(kit):
    kit.x[400:402] = kit.x[:2]
    assert "2 of 100" in kit.assert_sound().notes[0]


@pytest.mark.parametrize("values", [2, 5, 8, 20])
def test_tables_with_equal_rows_are_sound(kit, values):
    table = np.random.default_rng(1).integers(values, size=(500, 3)).astype("f")
    kit.assert_sound(kit.shuffled(table).batch(20), kit.held_out(table).batch(20))


def test_equal_indices_into_other_arrays_are_sound(kit):
    def load(x, y):
        return tf.data.Dataset.range(len(x)).shuffle(len(x)).map(lambda i: (tf.gather(x, i), tf.gather(y, i)))

    train = load(kit.x[:400], kit.y[:400]).map(kit.jitter)
    kit.assert_sound(train.batch(20), load(kit.x[400:], kit.y[400:]).batch(20))


@pytest.mark.parametrize("start", [400, 350])
def test_text_ragged_and_sparse_features(kit, start):
    def features(x, y):
        tokens = tf.cast(tf.boolean_mask(x, x > 0.5) * 1000, tf.int32)
        parts = {"text": tf.strings.as_string(tf.reduce_sum(x)), "tokens": tokens, "set": tf.sparse.from_dense(x)}
        return parts, y, tf.constant(1.0)

    train = kit.shuffled().map(features).ragged_batch(20)
    held_out = kit.rows(slice(start, None)).map(features).ragged_batch(20)
    assert kit.codes(train, held_out) == ([] if start == 400 else ["split-leak"])


def test_classes_only_in_eval(kit):
    finding = kit.only("class-coverage", kit.train().filter(lambda x, y: y < 8).shuffle(400).batch(20))
    assert finding.message.endswith(": 8, 9.")
    one_hot = np.eye(10)[np.where(np.arange(500) < 400, kit.y % 9, kit.y)]
    kit.only("class-coverage", kit.shuffled(y=one_hot).batch(20), kit.held_out(y=one_hot).batch(20))


def test_rare_classes_are_sound(kit):
    kit.y[[3, 410, 411, 420]] = 10, 10, 10, 11
    assert "by chance" in kit.assert_sound().notes[0]


def test_sorted_data_that_is_read_in_part_has_no_verdict_on_coverage(kit):
    audit = kit.check(kit.train(y=np.sort(kit.y[:400])).shuffle(8).batch(20), max_examples=100)
    assert "class-coverage" in {skipped.code for skipped in audit.skipped}
    assert [finding.code for finding in audit.findings] == ["poor-mixing"]
    assert (audit.readings[0].examples, audit.readings[0].limit, audit.readings[0].epoch_length) == (
        (100, 100),
        "examples",
        400,
    )


@pytest.mark.parametrize("seed", [None, 0])
def test_augmented_eval(kit, seed):
    tf.random.set_seed(seed)
    flip = lambda x, y: (tf.image.random_flip_left_right(x), y)  # noqa: E731
    assert "same input twice" in kit.only("eval-unstable", None, kit.held_out().map(flip).batch(20)).message


def test_eval_that_is_a_new_sample_each_time(kit):
    kit.only("eval-unstable", None, kit.held_out().shuffle(100).take(50).batch(20))


def test_eval_that_python_augments(kit):
    class Noisy:
        def __iter__(self):
            yield kit.x[400:] + np.random.normal(0, 0.01, (100, 8, 8, 1)), kit.y[400:]

    kit.only("eval-unstable", None, Noisy())


def test_drop_remainder(kit):
    finding = kit.only("eval-unstable", None, kit.held_out().filter(lambda x, y: y >= 0).batch(32, drop_remainder=True))
    assert finding.message.startswith("4 of 100")
    kit.only("eval-unstable", None, kit.held_out().batch(128, drop_remainder=True))
    kit.assert_sound(kit.shuffled().batch(32, drop_remainder=True), kit.held_out().batch(20, drop_remainder=True))


def test_stable_eval_may_be_shuffled_padded_and_have_idle_augmentation(kit):
    flip = keras.layers.RandomFlip()

    def tokens(x, y):
        x = flip(x, training=False) + tf.random.normal(tf.shape(x), stddev=0.0)
        return tf.boolean_mask(x, x > 0.2), y

    train, held_out = (ds.map(tokens).shuffle(400) for ds in (kit.train(), kit.held_out()))
    padding = (-1.0, np.int64(0))
    kit.assert_sound(train.padded_batch(20, padding_values=padding), held_out.padded_batch(20, padding_values=padding))
