"""Recurrent layers, grouped convolutions and fronts go through one batched pass, and give the right gradients."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.eager import context

from dsource.models import PerExampleModel, PrivateModel, per_example_gradients
from dsource.models.gradients import _measurers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
LABELS = np.arange(4) % 3
TOKENS = np.array([[1, 2, 2], [3, 0, 0], [0, 4, 4], [5, 0, 1]], "int32")
TEXTS = np.array([["a b c"], ["B b"], [""], ["c a zebra a b"]], object)
BATCHED = "from one backward pass over the batch"


def floats(*shape):
    return np.random.default_rng(0).normal(size=(4, *shape)).astype("float32")


def around(x, *middle, shape=None):
    start = keras.Input(shape or x.shape[1:], dtype=x.dtype.name.replace("object", "string"))
    return keras.Sequential([start, *middle, layers.Flatten(), layers.Dense(3)])


def assert_batched(reasons):
    assert all(BATCHED in reason for reason in reasons), reasons


def reasons_of_only_plan(network):
    (measurer,) = _measurers[network].values()
    ((engine, _),) = measurer._engines.values()
    return [choice.reason for choice in engine.plan.choices]


@pytest.fixture
def plan_of_right_step(one_at_a_time, assert_close, norms_of):
    """Check a clipped step against one example at a time, and the layers. Return the plan's reasons."""

    def check(network, x):
        expected, before = one_at_a_time(network, LOSS, x, LABELS), [v.numpy() for v in network.trainable_variables]
        clip_norm = float(np.median(norms_of(expected)))
        model = PerExampleModel(network, clip_norm=clip_norm)
        model.compile(keras.optimizers.SGD(1.0), LOSS)
        model.train_on_batch(tf.nest.map_structure(tf.constant, x), LABELS)
        factors = np.minimum(1, clip_norm / norms_of(expected)) / len(LABELS)
        steps = [old - new.numpy() for old, new in zip(before, network.trainable_variables, strict=True)]
        assert_close(steps, [np.tensordot(factors, gradients, 1) for gradients in expected])
        assert not any({"call", "inner_loop"} & set(vars(own)) for own in network._flatten_layers())
        return [choice.reason for choice in model.gradient_plan()]

    return check


class OwnCell(layers.Layer):
    """Its output is no state, and has another size."""

    state_size, output_size = 2, 3

    def __init__(self, change=ops.tanh):
        super().__init__()
        self.change, self.inner, self.outer = change, layers.Dense(2), layers.Dense(3)

    def build(self, shape):
        self.inner.build((None, shape[-1] + 2))
        self.outer.build((None, 2))

    def call(self, inputs, states):
        state = self.change(self.inner(ops.concatenate([inputs, states[0]], -1)))
        return self.outer(state), [state]


RECURRENT = {
    "bidirectional": lambda: [layers.Bidirectional(layers.LSTM(2, return_sequences=True))],
    "backwards": lambda: [layers.GRU(2, reset_after=False, go_backwards=True, return_sequences=True)],
    "gated": lambda: [layers.GRU(2, return_sequences=True, zero_output_for_mask=True)],
    "stacked cells": lambda: [layers.RNN([layers.SimpleRNNCell(3), layers.LSTMCell(2)])],
    "own cell": lambda: [layers.RNN(OwnCell(lambda state: (1 - state) * ops.sum(state, -1, keepdims=True) - state))],
}


@pytest.mark.parametrize("name", RECURRENT)
def test_masked_recurrent_layers(name, plan_of_right_step):
    network = around(TOKENS, layers.Embedding(6, 3, mask_zero=True), *RECURRENT[name]())
    assert_batched(plan_of_right_step(network, TOKENS))


def test_an_encoder_and_decoder_of_any_length(one_at_a_time, assert_close):
    start = keras.Input((None, 2))
    encoded, state = layers.GRU(3, return_sequences=True, return_state=True)(start)
    network = keras.Model(start, layers.SimpleRNN(3)(encoded, initial_state=state))
    for x in (floats(1, 2), floats(4, 2)):
        found = per_example_gradients(network, LOSS, x, LABELS)
        assert_close(found, one_at_a_time(network, LOSS, x, LABELS))
    assert_batched(reasons_of_only_plan(network))


def test_each_example_keeps_its_own_recurrent_dropout():
    network = around(floats(3, 32), layers.LSTM(2, dropout=0.5, recurrent_dropout=0.2))
    kernels = per_example_gradients(network, LOSS, floats(3, 32), LABELS)[0].numpy()
    assert_batched(reasons_of_only_plan(network))
    dropped = kernels[:, :, 0] == 0  # At every step, or the gradient would not be zero.
    assert 0.3 < dropped.mean() < 0.7
    assert len({row.tobytes() for row in dropped}) == 4


def test_a_gru_drops_the_same_inputs_at_every_step():
    network = around(floats(3, 32), layers.GRU(2, dropout=0.5))
    kernels = per_example_gradients(network, LOSS, floats(3, 32), LABELS)[0].numpy()
    assert_batched(reasons_of_only_plan(network))
    assert 0.3 < (kernels[:, :, 0] == 0).mean() < 0.7


def test_a_cell_that_depends_on_the_number_of_rows_stays_in_its_loop(plan_of_right_step):
    cell = OwnCell(lambda state: state / ops.cast(ops.shape(state)[0], state.dtype))
    assert not any(
        BATCHED in reason for reason in plan_of_right_step(around(floats(3, 2), layers.RNN(cell)), floats(3, 2))
    )


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((5, 4, 48), lambda: layers.Conv2D(8, (3, 2), strides=2, padding="same", groups=4)),
        (
            (4, 7),
            lambda: layers.Conv1D(6, 2, padding="causal", dilation_rate=2, groups=2, data_format="channels_first"),
        ),
        ((3, 4, 3, 4), lambda: layers.Conv3D(2, 2, groups=2)),
    ],
    ids=["2-D", "1-D with channels first", "3-D"],
)
def test_grouped_convolutions(shape, layer, plan_of_right_step):
    x = floats(*shape)
    assert_batched(plan_of_right_step(around(x, layer()), x))


def split_and_hash(texts):
    words = tf.strings.split(texts[:, 0])
    return tf.strings.to_hash_bucket_fast(words, 6).to_tensor(shape=[None, 4])


def mixes_if_long(texts):
    """Only texts that are longer than the probe's show that it mixes examples."""
    lengths = tf.strings.split(texts[:, 0]).row_lengths()
    return tf.ensure_shape(tf.maximum(lengths, tf.reduce_max(lengths) - 2)[:, None], [None, 1])


FRONTS = {
    "words": lambda: layers.TextVectorization(
        standardize=tf.strings.lower, vocabulary=[*"abc"], output_sequence_length=4
    ),
    "counts": lambda: layers.TextVectorization(vocabulary=["a", "b", "a b"], ngrams=2, output_mode="count"),
    "own split": lambda: layers.Lambda(split_and_hash, (4,), dtype="int64"),
    "would mix": lambda: layers.Lambda(mixes_if_long, (1,), dtype="int64"),
}


@pytest.mark.parametrize("name", FRONTS)
def test_text_is_split_outside_the_pass(name, plan_of_right_step):
    network = around(TEXTS, FRONTS[name](), layers.Embedding(6, 2))
    assert_batched(plan_of_right_step(network, TEXTS))


def test_padding_to_the_longest_text_keeps_examples_apart(plan_of_right_step):
    split = layers.TextVectorization(vocabulary=["a", "b", "c"])
    network = around(TEXTS, split, layers.Embedding(5, 2), layers.GlobalAveragePooling1D())
    assert not any(BATCHED in reason for reason in plan_of_right_step(network, np.where(TEXTS == "", "a", TEXTS)))


def test_padding_to_the_longest_text_is_batched_where_it_is_masked(plan_of_right_step):
    split = layers.TextVectorization(vocabulary=["a", "b", "c"])
    network = around(TEXTS, split, layers.Embedding(5, 2, mask_zero=True), layers.SimpleRNN(2))
    assert_batched(plan_of_right_step(network, np.where(TEXTS == "", "a", TEXTS)))


def test_lookups_and_hashes_of_a_table(plan_of_right_step):
    x = {"colour": np.array([["red"], ["blue"], ["red"], ["green"]], object), "codes": TOKENS.astype("int64") + 500}
    inputs = {
        "colour": keras.Input((1,), dtype="string", name="colour"),
        "codes": keras.Input((3,), dtype="int64", name="codes"),
    }
    encoded = [
        layers.StringLookup(vocabulary=["red", "green", "blue"], num_oov_indices=0, output_mode="one_hot")(
            inputs["colour"]
        ),
        layers.IntegerLookup(vocabulary=[501, 502, 504], output_mode="multi_hot")(inputs["codes"]),
        layers.Hashing(4, output_mode="count")(inputs["codes"]),
    ]
    joined = ops.concatenate([ops.cast(part, "float32") for part in encoded], -1)
    assert_batched(plan_of_right_step(keras.Model(inputs, layers.Dense(3)(joined)), x))


@pytest.mark.parametrize("trainable", [False, True])
def test_stored_statistics_that_do_not_fit_the_probe(trainable, plan_of_right_step):
    x, norm = floats(4) * 1e-3, layers.BatchNormalization(epsilon=1e-9, trainable=trainable)
    start = keras.Input((4,))
    scaled = norm(layers.Dense(4, use_bias=False)(start), training=False)
    norm.set_weights([[1, 2, -1, 0.5], [0, 1, 0.5, -1], [1e-3, 0, -2e-3, 0], [1e-6, 2e-6, 1e-6, 4e-6]] * np.ones(4))
    network = keras.Model(start, layers.Dense(3, "tanh")(scaled))
    assert_batched(plan_of_right_step(network, x))


def test_a_private_step_leaves_the_programs_settings_as_they_were():
    options = context.context().function_call_options
    model = PrivateModel(around(floats(2)), clip_norm=1.0, noise_multiplier=1.0, accountant="rdp")
    model.compile("sgd", LOSS)
    model.fit(floats(2), LABELS, batch_size=4, verbose=0)
    assert gc.isenabled()
    assert context.context().function_call_options is options


def test_planning_a_large_network_shows_its_stages(capsys):
    frozen = [layers.Dense(2, trainable=False) for _ in range(32)]
    per_example_gradients(around(floats(2), *frozen), LOSS, floats(2), LABELS)
    assert "Planning per-example gradients: checking on made-up examples" in capsys.readouterr().err
