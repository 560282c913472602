"""Networks whose rows are not simply their examples get the right gradients, or fall back, or are refused."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from dsource import DsourceError
from dsource.models import PerExampleModel, per_example_gradients, per_example_norms
from dsource.sources.lazy_tf import tf

# Five is also the probe's usual batch size.
BATCH = 5
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
LABELS = np.arange(BATCH) % 3
SEQUENCES = np.random.default_rng(0).normal(size=(BATCH, 5, 4)).astype("float32")
TOKENS = np.array([[1, 2, 2, 6], [3, 0, 0, 0], [4, 4, 4, 4], [5, 1, 0, 0], [6, 5, 4, 3]], "int32")


class Apply(layers.Layer):
    """A function of the input and of weights of the given shapes."""

    def __init__(self, function, *shapes, initializer="random_normal", **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.own = [self.add_weight(shape=shape, initializer=initializer) for shape in shapes]

    def call(self, x):
        return self.function(x, *self.own)


def around(x, *middle):
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *middle, layers.Flatten(), layers.Dense(3)])


def time_major(x, kernel):
    rows = ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 4))
    return ops.transpose(ops.reshape(rows @ kernel, (5, -1, 3)), (1, 0, 2))


def positions_and_class_token(x, table, token):
    x = x + ops.take(table, ops.arange(5), axis=0)
    return ops.tanh(ops.concatenate([ops.broadcast_to(token, (ops.shape(x)[0], 1, 4)), x], 1))


def positive_rows_only(x, kernel):
    kept = x[..., 0] > 0
    return tf.scatter_nd(tf.where(kept), tf.boolean_mask(x, kept) @ kernel, tf.shape(x, tf.int64))


def trimmed_to_length(x, table):
    length = tf.reduce_max(tf.math.count_nonzero(x, 1, dtype=tf.int32))
    return tf.reduce_sum(tf.gather(table, x[:, :length]) * tf.cast(x[:, :length, None] > 0, tf.float32), 1)


@ops.custom_gradient
def limited_gradient(x):
    """Only gradients that are far larger than the probe's reach the limit."""

    def limited(*arguments, upstream=None):
        gradient = arguments[0] if upstream is None else upstream
        return gradient * 100 / ops.maximum(ops.sqrt(ops.sum(ops.square(gradient))), 100)

    return x * 1, limited


BATCHED, MAPPED = "one backward pass", "inside vectorized_map"
CASES = {
    "time-major fold": (SEQUENCES, lambda: [Apply(time_major, (4, 3), initializer="zeros")], BATCHED),
    "positions": (SEQUENCES, lambda: [Apply(positions_and_class_token, (9, 4), (1, 1, 4))], BATCHED),
    "tied embedding": (TOKENS, lambda: [Apply(lambda x, w: ops.take(w, x, 0) @ ops.transpose(w), (7, 4))], BATCHED),
    "low-rank kernel": (SEQUENCES, lambda: [Apply(lambda x, a, b: x @ (a @ b + 1), (4, 2), (2, 3))], BATCHED),
    "dilated": (SEQUENCES, lambda: [layers.Conv1D(2, 2, padding="causal", dilation_rate=2)], BATCHED),
    "frozen statistics": (SEQUENCES, lambda: [layers.Dense(2), layers.BatchNormalization(trainable=False)], BATCHED),
    "reversed batch": (SEQUENCES, lambda: [Apply(lambda x, w: (x[::-1] @ w)[::-1], (4, 3))], MAPPED),
    "batch size": (SEQUENCES, lambda: [Apply(lambda x, w: x @ w / ops.cast(ops.shape(x)[0], x.dtype), (4, 3))], MAPPED),
    "rare mixing": (
        SEQUENCES,
        lambda: [Apply(lambda x, w: x @ w / ops.maximum(ops.max(x), 1e6) * 1e6, (4, 3))],
        MAPPED,
    ),
    "activity penalty": (
        SEQUENCES,
        lambda: [layers.Dense(2, activity_regularizer="l1", kernel_regularizer="l2")],
        MAPPED,
    ),
    "computed kernel": (
        SEQUENCES,
        lambda: [Apply(lambda x, w: x @ ops.tanh(w), (4, 3))],
        "no rule for its use in Tanh",
    ),
    "sized by data": (SEQUENCES, lambda: [Apply(positive_rows_only, (4, 4))], "depends on the data"),
    "trimmed": (TOKENS, lambda: [Apply(trimmed_to_length, (256, 4))], "depends on the data"),
    "masked GRU": (TOKENS, lambda: [layers.Embedding(7, 3, mask_zero=True), layers.GRU(2)], BATCHED),
}


@pytest.mark.parametrize("name", CASES)
def test_auto_is_right_and_says_how(name, one_at_a_time, assert_close, norms_of):
    x, middle, reason = CASES[name]
    on_tensorflow = keras.backend.backend() == "tensorflow"
    if reason == "depends on the data" and not on_tensorflow:
        pytest.skip("Only TensorFlow has tensors whose size depends on the data.")
    network = around(x, *middle())
    expected = one_at_a_time(network, LOSS, x, LABELS)
    penalties = [0.02 * v.numpy() if v.regularizer else 0 for v in network.trainable_variables]
    before = network.get_weights()
    clip_norm = float(np.median(norms_of(expected)))
    model = PerExampleModel(network, clip_norm=clip_norm)
    model.compile(keras.optimizers.SGD(1.0), LOSS)
    model.train_on_batch(x, LABELS)

    factors = np.minimum(1, clip_norm / norms_of(expected)) / BATCH
    steps = [
        old - new for old, new, v in zip(before, network.get_weights(), network.weights, strict=True) if v.trainable
    ]
    assert_close(steps, [np.tensordot(factors, g, 1) + p for g, p in zip(expected, penalties, strict=True)])
    if on_tensorflow:
        assert reason in model.gradient_plan()[0].reason


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.twice, self.last, self.never = layers.Dense(4, "tanh"), layers.Dense(3), layers.Dense(2)

    def call(self, x):
        # Reads the batch size while tracing, so only a batch of known size can go through.
        return self.last(ops.reshape(self.twice(self.twice(x)), (x.shape[0], -1)))


def test_an_unbuilt_subclass_is_built(one_at_a_time, assert_close):
    model = Unbuilt()
    found = per_example_gradients(model, LOSS, SEQUENCES, LABELS)
    assert_close(found, one_at_a_time(model, LOSS, SEQUENCES, LABELS))


def test_a_custom_gradient_sees_one_example_at_a_time(one_at_a_time, assert_close):
    model = around(SEQUENCES, layers.Dense(2), Apply(limited_gradient))
    weight = np.full(BATCH, 1e3, "float32")
    found = per_example_gradients(model, LOSS, SEQUENCES, LABELS, sample_weight=weight)
    assert_close(found, one_at_a_time(model, LOSS, SEQUENCES, LABELS, weight))


@pytest.mark.tensorflow
def test_text_of_different_lengths(one_at_a_time, assert_close):
    text = np.array(["a b c", "b b", "c", "a", "c a b a"], object)
    split = layers.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=4)
    model = keras.Sequential([keras.Input((), dtype="string"), split, layers.Embedding(5, 2), layers.Flatten()])
    assert_close(per_example_gradients(model, LOSS, text, LABELS), one_at_a_time(model, LOSS, text, LABELS))


class Slopes(keras.Model):
    def __init__(self):
        super().__init__()
        self.field = layers.Dense(2, "tanh")

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            values = self.field(x)
        return tape.gradient(values, x)


@pytest.mark.tensorflow
def test_a_model_that_takes_a_gradient_of_its_own(one_at_a_time, assert_close):
    x, network = SEQUENCES[:, 0], Slopes()
    found = per_example_gradients(network, LOSS, x, LABELS)
    assert_close(found, one_at_a_time(network, LOSS, x, LABELS))
    model = PerExampleModel(network, clip_norm=1.0)
    model.compile("sgd", LOSS)
    model.train_on_batch(x, LABELS)


def test_a_method_that_cannot_apply_warns(one_at_a_time, norms_of):
    model = around(SEQUENCES, Apply(lambda x, w: x @ ops.tanh(w), (4, 3), name="squashed"))
    with pytest.warns(UserWarning, match="'rules' falls back to 'vectorized' for .*squashed"):
        found = per_example_norms(model, LOSS, SEQUENCES, LABELS, method="rules")
    np.testing.assert_allclose(found, norms_of(one_at_a_time(model, LOSS, SEQUENCES, LABELS)), rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_every_batch_normalization_is_named_with_a_replacement(method):
    model = around(SEQUENCES, layers.BatchNormalization(name="first"), layers.BatchNormalization(name="second"))
    with pytest.raises(DsourceError, match=r"(?s)'first'.*'second'.*GroupNormalization"):
        per_example_norms(model, LOSS, SEQUENCES, LABELS, method=method)
    wrapper = PerExampleModel(model, method=method)
    wrapper.compile("sgd", LOSS)
    with pytest.raises(DsourceError, match="'first'"):
        wrapper.fit(SEQUENCES, LABELS, verbose=0)
    assert not model.get_layer("first").moving_mean.numpy().any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x + w * ops.stop_gradient(ops.mean(x, 0)),
        lambda x, w: (x + w) / ops.maximum(ops.max(x), 50),
        lambda x, w: x + w + keras.random.shuffle(x, seed=1),
    ],
    ids=["behind a zero weight", "only for large inputs", "mixup"],
)
def test_a_layer_that_mixes_examples_is_refused_by_name(function):
    culprit = Apply(function, (4,), initializer="zeros", name="culprit")
    model = around(SEQUENCES, layers.Dense(4), layers.Dropout(0.2), culprit)
    with pytest.raises(DsourceError, match=r"'culprit' \(Apply\).*rest of its batch"):
        per_example_gradients(model, LOSS, SEQUENCES, LABELS)
    assert "call" not in vars(culprit)


def test_a_stateful_recurrent_layer_is_refused():
    model = keras.Sequential([keras.Input(batch_shape=SEQUENCES.shape), layers.GRU(3, stateful=True, name="memory")])
    with pytest.raises(DsourceError, match=r"'memory'.*stateful=False"):
        per_example_norms(model, LOSS, SEQUENCES, LABELS)
