import random

import keras
import numpy as np
import pytest
import tensorflow as tf

CODE = "frozen-augmentation"


def stateless_jitter(example, seed):
    image, label = example
    return image + tf.random.stateless_normal(tf.shape(image), [seed, 0], stddev=0.05), label


def python_jitter(image, label):
    noisy = tf.numpy_function(lambda x: x + np.random.normal(0, 0.05, x.shape).astype("f"), [image], tf.float32)
    return tf.ensure_shape(noisy, image.shape), label


def test_names_the_map_and_the_cache(kit):

    @kit.watched
    def data():
        augmented = kit.train().map(kit.jitter)
        return augmented.cache().shuffle(400).batch(20)

    finding = kit.only(CODE, data)
    assert finding.source == "augmented = kit.train().map(kit.jitter)"
    assert finding.file == __file__
    assert f"`cache` on line {finding.line + 1}" in finding.message
    assert "256 of 256" in finding.message


def test_keras_layer_before_a_cache(kit):
    flip = keras.layers.RandomFlip("horizontal")
    kit.only(CODE, kit.train().map(lambda x, y: (flip(x), y)).cache().shuffle(400).batch(20))


def test_python_callback_before_a_cache(kit):
    kit.only(CODE, kit.train().map(python_jitter).cache().shuffle(400).batch(20))


def test_generator_before_a_cache(kit):
    def rows():
        return ((x + np.random.normal(0, 0.05, x.shape), y) for x, y in zip(kit.x[:100], kit.y, strict=False))

    data = tf.data.Dataset.from_generator(rows, output_signature=kit.train().element_spec)
    kit.only(CODE, data.cache().shuffle(100).batch(20))


def test_live_augmentation_does_not_excuse_frozen(kit):
    kit.only(CODE, kit.train().map(kit.jitter).cache().repeat().shuffle(400).map(kit.jitter).batch(20))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x + np.random.normal(0, 0.05, x.shape),
        lambda x: x[::-1] if random.random() < 0.5 else x,
        lambda x: x + np.random.default_rng().normal(0, 0.05),
        lambda x: x + np.random.default_rng(3).normal(0, 0.05, x.shape),
        lambda x, rng=np.random.default_rng(0): tf.image.rot90(x, int(rng.integers(4))),  # noqa: B008
        tf.function(lambda x: x * np.random.uniform(0.9, 1.1)),
    ],
    ids=["numpy", "coin", "new-generator", "seeded-generator", "outer-generator", "tf-function"],
)
def test_draws_at_trace_time(kit, draw):
    data = kit.shuffled().map(lambda x, y: (draw(x), y)).batch(20)
    state = np.random.get_state()[1].copy(), random.getstate()
    assert "when it is traced" in kit.only(CODE, data).message
    assert np.array_equal(state[0], np.random.get_state()[1])
    assert state[1] == random.getstate()


@pytest.mark.parametrize("calls", [None, 2])
def test_global_seed_restarts_the_draws(kit, calls):
    tf.random.set_seed(0)
    data = kit.train().map(kit.jitter, num_parallel_calls=calls).shuffle(400).batch(20)
    assert "set_seed" in kit.only(CODE, data).message


def test_stateless_ops_with_the_same_seeds(kit):
    kit.only(
        CODE, tf.data.Dataset.zip(kit.train(), tf.data.Dataset.random(1)).map(stateless_jitter).shuffle(400).batch(20)
    )


def test_fresh_randomness_is_sound(kit):
    flip = keras.layers.RandomFlip("horizontal")
    seeds = tf.data.Dataset.random(1, rerandomize_each_iteration=True)
    kit.assert_sound(kit.train().cache().shuffle(400).map(kit.jitter).batch(20).map(lambda x, y: (flip(x), y)))
    kit.assert_sound(kit.train().map(python_jitter).shuffle(400).batch(20))
    kit.assert_sound(tf.data.Dataset.zip(kit.train(), seeds).map(stateless_jitter).shuffle(400).batch(20))


def test_a_global_seed_is_sound_after_a_shuffle_under_repeat_or_with_keras_layers(kit):
    tf.random.set_seed(0)
    flip = keras.layers.RandomFlip()
    kit.assert_sound(kit.shuffled().map(kit.jitter).batch(20))
    kit.assert_sound(kit.train().map(kit.jitter).shuffle(400).repeat().batch(20))
    kit.assert_sound(kit.train().map(lambda x, y: (flip(x), y)).shuffle(400).batch(20))


def test_deliberate_constants_are_sound(kit):
    table = np.random.default_rng().normal(size=(64, 16)).astype("f")

    def project(x, y):
        inside = np.random.default_rng(0).normal(size=(16, 16)).astype("f")
        return (tf.reshape(x, (1, 64)) @ table @ inside)[0], y

    kit.assert_sound(kit.train().map(project).cache().shuffle(400).batch(20), kit.held_out().map(project).batch(20))


def test_made_up_data_and_label_noise_may_be_cached(kit):
    made_up = tf.data.Dataset.range(400).map(lambda i: (tf.random.normal([8]), i % 10))
    kit.assert_sound(made_up.cache().shuffle(400).batch(20), False)
    noisy = kit.train().map(lambda x, y: (x, tf.where(tf.random.uniform([]) < 0.1, tf.constant(0, tf.int64), y)))
    kit.assert_sound(noisy.cache().shuffle(400).batch(20))


def test_closures_that_changed_since_tracing_are_sound(kit):
    data = kit.shuffled()
    for factor in (2.0, 0.5):
        data = data.map(lambda x, y: (x * factor, y))  # noqa: B023
    kit.assert_sound(data.batch(20))
