"""Each kind of waste in a real run, with its line. Planted delays are far larger than anything that load could add."""

import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import Mode
from dsource.inputs import open_inputs
from dsource.pipeline.construction import watch_constructors
from dsource.pipeline.python.batches import PyDatasetBatches
from dsource.profiling import profile
from dsource.profiling.consumers.on_tensorflow import TensorFlowConsumer
from dsource.profiling.measure.front_layers import front_calls
from dsource.profiling.measure.profiler import Settings, run_profile
from dsource.profiling.measure.waste import Training

Dataset, layers = tf.data.Dataset, keras.layers


def nap(value, seconds=0.01):
    time.sleep(seconds)
    return value


def slow(value):
    return tf.ensure_shape(tf.numpy_function(nap, [value], tf.int64), ())


class Slow(keras.Layer):
    """Takes a millisecond for each position along the second axis."""

    def call(self, x):
        pause = tf.numpy_function(lambda length: nap(np.float32(0), length / 1000), [tf.shape(x)[1]], tf.float32)
        return x + tf.reshape(pause, ())

    def compute_output_shape(self, shape):
        return shape


def compiled(model, **options):
    model.compile("sgd", "mse", **options)
    return model


def top(result):
    return result.waste[0].kind, result.waste[0].source


def test_a_slow_input_is_named_by_its_line_in_python_and_only_with_a_step():
    def build():
        return Dataset.range(10_000).map(slow).batch(4)

    # Long enough for further rounds to outweigh one that a busy machine has spoilt.
    assert top(profile(build, step_time="2ms", duration=3)) == ("input", "time.sleep(seconds)")
    assert profile(build, duration=0.2).waste == ()


def test_a_late_shuffle_holds_back_the_epoch():
    def build():
        batches = Dataset.range(50).map(slow).batch(2)
        return batches.shuffle(100)

    result = profile(build, step_time="30ms", duration=1)
    assert top(result) == ("epoch-start", "return batches.shuffle(100)")
    assert ".shuffle(50) straight after range" in result.waste[0].fix


def test_a_generator_that_sets_itself_up_each_epoch_is_named_by_that_line():
    def rows():
        time.sleep(0.5)
        yield from range(20)

    def build():
        return Dataset.from_generator(rows, output_signature=tf.TensorSpec((), tf.int64)).batch(2)

    assert top(profile(build, step_time="5ms", duration=0.2)) == ("epoch-start", "time.sleep(0.5)")


def test_a_hook_at_the_end_of_an_epoch_that_was_not_reached_counts():
    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return nap(np.zeros((2, 2)), 0.002)

        def on_epoch_end(self):
            time.sleep(1.5)

    assert profile(Rows(), step_time="10ms", duration=0.3).waste[0].kind == "epoch-start"


def test_an_epoch_hook_runs_after_the_last_step_and_not_on_the_thread_that_prefetches():
    events = []

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return np.zeros((2, 2)), np.zeros(2)

        def on_epoch_end(self):
            events.append(threading.current_thread())

    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    fed = TensorFlowConsumer(model, Mode.TRAIN, "cpu:0").feed(PyDatasetBatches(Rows(), shuffle=False))
    for _ in range(2):
        events.extend("step" for _ in fed)
    assert events == ["step", "step", "step", threading.current_thread()] * 2


@pytest.mark.parametrize(("epochs", "is_cold"), [(3, True), (500, False)])
def test_a_cache_that_steps_per_epoch_leaves_unfilled_is_timed_cold(epochs, is_cold):
    with open_inputs(lambda: Dataset.range(1000).map(slow).batch(2).cache()) as inputs:
        result = run_profile(inputs, None, Settings(duration=0.4, training=Training(epochs, steps_per_epoch=20)))
    assert (result.stages[1].own_ms is not None) == is_cold


def test_a_cache_that_take_cuts_short_is_to_be_moved_and_not_added():
    def build():
        rows = Dataset.range(50_000).map(lambda n: tf.sort(tf.random.stateless_normal([20_000], [n, 0])))
        return rows.batch(4).cache().take(50)

    advice = profile(build, duration=0.4).choke.advice
    assert any("move it after the `take`" in idea for idea in advice)
    assert not any(".cache(" in idea for idea in advice)


def sequences(longest):
    return Dataset.range(2000).map(lambda n: (tf.ones((n * 7 % longest + 1, 1)), 1.0))


@pytest.mark.parametrize("pooling", [layers.GlobalMaxPool1D, layers.Flatten])
def test_padding_is_waste_if_the_model_can_do_without_it(pooling):
    def build():
        examples = sequences(5)
        return examples.padded_batch(4, ([100, 1], []))

    inputs = keras.Input((100, 1))
    model = compiled(keras.Model(inputs, layers.Dense(1)(pooling()(Slow()(layers.Dense(1)(inputs))))))
    result = profile(build, model, duration=0.5)
    if pooling is layers.Flatten:
        assert result.waste == ()
    else:
        assert top(result) == ("padding", "return examples.padded_batch(4, ([100, 1], []))")
        assert "Any keras.Input needs None" in result.waste[0].fix
    assert model.input_spec[0].shape == (None, 100, 1)


def test_a_step_that_compiles_for_each_length_is_recompiling():
    def build():
        return sequences(300).padded_batch(2)

    model = keras.Sequential([keras.Input((None, 1)), layers.GlobalMaxPool1D(), layers.Dense(1)])
    result = profile(build, compiled(model, jit_compile=True), duration=0.5)
    assert top(result) == ("recompile", "return sequences(300).padded_batch(2)")
    call = result.waste[0].fix.partition("batch with ")[2].partition(". The last")[0]
    fixed = eval(f"sequences(300){call}")  # The fix, as typed.
    assert len({x.shape[1] for x, _ in fixed}) == 4


def test_the_costliest_front_layer_is_named_where_it_is_made_and_the_model_is_left_as_it_was():
    with watch_constructors():
        cheap = layers.GaussianNoise(0.1)
        costly = Slow()
    model = compiled(keras.Sequential([keras.Input((60,)), keras.Sequential([cheap, costly]), layers.Dense(1)]))
    before = [variable.numpy() for variable in model.variables]
    result = profile(Dataset.from_tensors((tf.ones((2, 60)), tf.ones(2))).repeat(), model, duration=0.5)
    assert top(result) == ("preprocessing", "costly = Slow()")
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert "call" not in vars(costly)
    assert "train_step" not in vars(model)


def test_the_front_ends_at_the_first_weights_of_each_input_even_if_they_are_frozen():
    left, right = keras.Input((4,)), keras.Input((4,))
    first = layers.Dense(4, trainable=False)(layers.GaussianNoise(0.1, name="left")(left))
    first = layers.GaussianNoise(0.1)(layers.Dense(4)(layers.GaussianNoise(0.1)(first)))
    second = layers.Normalization(mean=0, variance=1, name="right")(right)
    model = keras.Model([left, right], layers.Dense(1)(layers.Add()([first, second])))
    calls = front_calls(model, [tf.ones((2, 4)), tf.ones((2, 4))], training=True)
    assert sorted(call.layer.name for call in calls) == ["left", "right"]
