"""The premise of DP-SGD, through the whole of `fit`: one example moves the clipped sum by at most the clip norm.

Only the set-ups in `NEED_TENSORFLOW` name a backend.
"""

import keras
import numpy as np
import pytest
from keras import layers, ops

from dsource import DataSource, DsourceError
from dsource.models import PerExampleModel, PrivateModel, PythonLoss, per_example_gradients
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.sampling import PoissonSampler, examples_of_arrays, examples_of_source
from dsource.models.step.uneven import masks_padding
from dsource.sources import ArraySource

# One more than a size that needs no fillers.
COUNT = 17
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Own(DataSource):
    """A user's source, which turns a list of examples into a batch with `collate`."""

    def __init__(self, examples, collate):
        self.examples, self.collate = examples, collate

    def get_inputs(self, mode, batch_size=None):
        raise NotImplementedError

    def get_epoch_length(self, mode):
        return len(self.examples)

    def get_examples(self, mode, indices):
        return self.collate([self.examples[index] for index in indices])


# Examples. The last of each set is unlike the others.


def vectors(rng):
    examples = [(rng.normal(size=4).astype("float32"), np.zeros(2, "float32")) for _ in range(COUNT)]
    return [*examples[1:], (examples[0][0] * 1e4, np.ones(2, "float32"))]


def sentences(rng):
    lengths = [*rng.integers(2, 6, COUNT - 1), 40]
    return [(rng.integers(1, 9, length), np.int64(length == 40)) for length in lengths]


def tagged_sentences(rng):
    return [(tokens, tokens % 2) for tokens, _ in sentences(rng)]


# Ways to give them to `fit`


def stacked(examples):
    return tuple(np.stack(column) for column in zip(*examples, strict=True))


def padded(examples):
    def pad(column):
        if not column[0].ndim:
            return np.stack(column)
        longest = max(map(len, column))
        return np.stack([np.pad(row, (longest - len(row), 0), constant_values=9) for row in column])

    return tuple(map(pad, zip(*examples, strict=True)))


def scaled_if_huge(examples):
    """Only batches larger than those on which a source is tested are scaled."""
    x, y = stacked(examples)
    if len(x) > 10 and np.abs(x).max() > 100:
        return x / np.abs(x).max(), y
    return x, y


def weighted_by_class(examples):
    x, y = stacked(examples)
    return x, y, np.where(y[:, 0] == 1, 1, 1e-3 + y.any() * (len(x) > 10)).astype("float32")


def sorted_by_length(examples):
    return padded(sorted(examples, key=lambda example: len(example[0])))


def own(collate):
    return lambda examples, folder: (Own(examples, collate),)


def arrays(examples, folder):
    return stacked(examples)


def subclass_of_ready_made(examples, folder):
    class Scaling(ArraySource):
        def _read(self, split, rows):
            return scaled_if_huge(list(zip(*super()._read(split, rows), strict=True)))

    return (Scaling(*stacked(examples)),)


def records(examples, folder):
    import tensorflow as tf

    from dsource.sources import TFRecordSource

    with tf.io.TFRecordWriter(str(folder / "train.tfrecord")) as writer:
        for tokens, label in examples:
            example = tf.train.Example()
            example.features.feature["x"].int64_list.value.extend(tokens)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    return (TFRecordSource(folder / "train.tfrecord"),)


# Networks


def dense(function=ops.tanh):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Lambda(function, (3,)), layers.Dense(2)])


def with_gradient(backward):
    """Return an identity whose gradient is `backward(upstream, x)`."""

    @ops.custom_gradient
    def identity(x):
        def gradient(*arguments, upstream=None):
            return backward(arguments[0] if upstream is None else upstream, x)

        return x * 1, gradient

    return identity


never_zero = with_gradient(lambda upstream, x: upstream + ops.sign(x))


@with_gradient
def spills_over_if_huge(upstream, x):
    """It mixes examples without a reduction, and only on data unlike any probe's."""
    return upstream + ops.cumsum(ops.where(ops.abs(x) > 500, x, 0), axis=0)[::-1] * 1e3


def in_a_function(function):
    import tensorflow as tf

    return tf.function(function, autograph=False)


def averaged(mask=False):
    body = [layers.Embedding(10, 3, mask_zero=mask), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    return keras.Sequential([keras.Input((None,), dtype="int64"), *body])


def tagger():
    return keras.Sequential([keras.Input((None,), dtype="int64"), layers.Embedding(10, 3), layers.Dense(2)])


# Losses


def balanced_in_python(scores, labels):
    return (scores - labels) * (1e-3 + labels.any())


def balanced(labels, scores):
    return ops.mean(ops.square(scores - labels), -1) * (1e-3 + ops.max(labels))


def centred(labels, scores):
    return ops.mean(ops.square(never_zero(scores) - 0.5 * ops.mean(scores, 0) - labels), -1)


class ScalingPythonLoss(PythonLoss):
    def call(self, labels, scores):
        return super().call(labels, scores) * (1e-3 + ops.max(labels))


def tags_in_python(scores, labels):
    return (scores - np.eye(2)[labels]) / labels.shape[1]


def filled_from_above(x):
    """It mixes rows only where a value is huge."""
    place = ops.arange(ops.shape(x)[0])
    is_source = (place[None] <= place[:, None]) & (ops.max(ops.abs(x), 1) > 500)[None]
    return x + ops.take(ops.where(ops.abs(x) > 500, x, 0), ops.max(ops.where(is_source, place[None], 0), 1), 0)


# Each gives the examples, how `fit` gets them, the network and the loss.
SET_UPS = {
    "layer that mixes rarely": (vectors, arrays, lambda: dense(filled_from_above), lambda: "mse"),
    "fixed seed": (vectors, arrays, lambda: dense(lambda x: keras.random.dropout(x, 0.3, seed=3)), lambda: "mse"),
    "gradient that is not zero for fillers": (vectors, arrays, lambda: dense(never_zero), lambda: "mse"),
    "gradient that mixes rarely": (vectors, arrays, lambda: dense(spills_over_if_huge), lambda: "mse"),
    "loss that reads the batch's labels": (vectors, own(weighted_by_class), dense, lambda: balanced),
    "loss that reads the batch's scores": (vectors, own(scaled_if_huge), dense, lambda: centred),
    "Python loss that reads the batch": (
        vectors,
        subclass_of_ready_made,
        dense,
        lambda: PythonLoss(balanced_in_python),
    ),
    "subclass of PythonLoss": (vectors, arrays, dense, lambda: ScalingPythonLoss(np.subtract)),
    "sorted and padded on the left": (sentences, own(sorted_by_length), lambda: averaged(True), lambda: LOGITS),
    "padded labels": (tagged_sentences, own(padded), tagger, lambda: PythonLoss(tags_in_python, per_position=True)),
}
NEED_TENSORFLOW = {
    "records without a mask": (sentences, records, averaged, lambda: LOGITS),
    "rare mixing inside a function": (
        vectors,
        arrays,
        lambda: dense(in_a_function(lambda x: x / ops.maximum(ops.max(ops.abs(x)), 1e3) * 1e3)),
        lambda: "mse",
    ),
}


def private(network, loss, **options):
    keras.utils.set_random_seed(0)
    model = PrivateModel(network(), **{"clip_norm": 1.0, "noise_multiplier": 1e-9, "accountant": "rdp", **options})
    model.compile(keras.optimizers.SGD(1.0), loss)
    return model


def clipped_sum(model, data, count, **options):
    """Take one step on all the examples, and then undo it."""
    before = model.get_weights()
    model.fit(*data, batch_size=count, verbose=0, **options)
    steps = [np.ravel(old - new) for old, new in zip(before, model.get_weights(), strict=True)]
    model.set_weights(before)
    return np.concatenate(steps) * (model.microbatches or count)


@pytest.mark.parametrize("name", [*SET_UPS, *NEED_TENSORFLOW])
def test_one_example_moves_the_sum_by_at_most_the_clip_norm(name, tmp_path):
    if name in NEED_TENSORFLOW and keras.backend.backend() != "tensorflow":
        pytest.skip("It needs TensorFlow.")
    draw, feed, network, loss = (SET_UPS | NEED_TENSORFLOW)[name]
    model, rng = private(network, loss()), np.random.default_rng(0)
    data_sets = [draw(rng) for _ in range(2)]
    for examples in data_sets[1:]:
        rng.shuffle(examples)
    sums = [clipped_sum(model, feed(examples, tmp_path), COUNT) for examples in data_sets]
    for examples, whole in zip(data_sets, sums, strict=True):
        unusual = int(np.argmax([np.abs(x).sum() for x, _ in examples]))
        for absent in (unusual, rng.integers(COUNT)):
            fewer = clipped_sum(model, feed(examples[:absent] + examples[absent + 1 :], tmp_path), COUNT - 1)
            assert 0 < np.linalg.norm(whole - fewer) <= 1.001
    assert model.no_guarantee is None


@pytest.mark.parametrize("kind", ["products", "lookups"])
def test_terms_that_cancel_leave_no_rounding_past_the_bound(kind):
    def network():
        first = layers.Dense(256, use_bias=False) if kind == "products" else layers.Embedding(99, 256)
        difference = layers.Lambda(lambda h: ops.sum(h[:, :20] * signs, 1) - ops.sum(h[:, 20:] * signs, 1), (256,))
        return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), first, difference])

    rng = np.random.default_rng(0)
    signs = rng.uniform(0.5, 1, (20, 1)).astype("float32")
    x, y = rng.normal(size=(9, 40, 256)).astype("float32"), rng.normal(size=(9, 256)).astype("float32")
    x[4], y[4] = np.tile(x[4, :20], (2, 1)) * 1e6, y[4] * 1e6
    if kind == "lookups":
        x = rng.integers(0, 3, (9, 40)).astype("int32")
        x[4], y[4] = 0, y[4] * 1e3
    model = private(network, lambda labels, outputs: ops.sum(labels * outputs, 1))
    more, fewer = clipped_sum(model, (x, y), 9), clipped_sum(model, (np.delete(x, 4, 0), np.delete(y, 4, 0)), 8)
    assert np.linalg.norm(more - fewer) <= 1.001


@pytest.mark.parametrize("memory_limit", [2**30, 2000])
@pytest.mark.parametrize("draw", [vectors, sentences])
def test_each_group_adds_its_mean_gradient_clipped_whatever_its_size(draw, memory_limit):
    examples = (draw(np.random.default_rng(0)) * 3)[::-1]
    groups = np.random.default_rng(0).permutation(["a"] * 40 + ["b"] * 3 + ["c"] * 3 + list("dddef"))
    network, loss, collate = (dense, "mse", stacked) if draw is vectors else (averaged, LOGITS, padded)
    model = private(network, loss, clip_norm=0.5, memory_limit=memory_limit)
    rows = []
    for example in examples:
        rows.append(np.concatenate([*map(np.ravel, per_example_gradients(model.network, loss, *stacked([example])))]))
    means = [np.mean(np.array(rows)[groups == name], 0) for name in set(groups)]
    expected = sum(mean * min(1, 0.5 / np.linalg.norm(mean)) for mean in means)
    np.testing.assert_allclose(clipped_sum(model, (Own(examples, collate),), 6, groups=groups), expected, atol=2e-4)
    assert (model.privacy_unit, model.ledger[0].sampling_rate, model.ledger[0].microbatched) == ("group", 1, False)
    with pytest.raises(DsourceError, match="unit of privacy was 'group'"):
        model.fit(Own(examples, collate), verbose=0)


def test_groups_are_sampled_whole():
    groups = np.random.default_rng(0).integers(0, 20, 90)
    sampler = PoissonSampler(examples_of_arrays((np.arange(90), groups, None), None), 1, Randomness(0), groups)
    batches = [sampler.draw() for _ in range(400)]
    for (rows, ids), numbers in batches:
        assert sorted(rows) == np.flatnonzero(np.isin(groups, ids)).tolist()
        assert len(set(zip(ids, numbers, strict=True))) == len(set(ids)) == len(set(numbers))
    assert np.mean([len(set(batch.numbers)) for batch in batches]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("options", [{"memory_limit": 1000}, {"microbatches": 10**6}], ids=["chunks", "microbatches"])
def test_examples_of_different_lengths_each_get_the_gradient_that_they_have_alone(options):
    examples = tagged_sentences(np.random.default_rng(0))[-6:]
    model = private(tagger, LOGITS, clip_norm=0.1, seed=0, **options)
    model.compile(keras.optimizers.SGD(float(model.microbatches or 1)), LOGITS, metrics=["accuracy"])
    table, kernel, bias = model.get_weights()
    expected = 0
    for tokens, tags in examples:
        scores = np.exp(table[tokens] @ kernel + bias)
        slopes = (scores / scores.sum(1, keepdims=True) - np.eye(2)[tags]) / len(tokens)
        parts = [np.eye(10)[tokens].T @ slopes @ kernel.T, table[tokens].T @ slopes, slopes.sum(0)]
        gradient = np.concatenate([part.ravel() for part in parts])
        expected += gradient * min(1, 0.1 / np.linalg.norm(gradient))
    found = clipped_sum(model, (Own(examples, padded),), 6) / (model.microbatches or 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert 0 <= model.history.history["accuracy"][0] <= 1


MASKED = {
    "mean": (lambda: [layers.Dense(3), layers.LayerNormalization(), layers.GlobalAveragePooling1D()], True),
    "recurrent": (lambda: [layers.LSTM(2)], True),
    "both ways": (lambda: [layers.Dropout(0.5), layers.Bidirectional(layers.SimpleRNN(2))], True),
    "convolution": (lambda: [layers.Conv1D(2, 3, padding="same"), layers.GlobalAveragePooling1D()], False),
    "normalized over time": (
        lambda: [layers.LayerNormalization(axis=1, center=False, scale=False), layers.GRU(2)],
        False,
    ),
    "zeros for masked steps": (lambda: [layers.GRU(2, zero_output_for_mask=True)], False),
    "backwards": (lambda: [layers.GRU(2, go_backwards=True)], True),
    "penalized": (lambda: [layers.Dense(2, activity_regularizer="l2"), layers.GlobalAveragePooling1D()], False),
}


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("name", MASKED)
def test_padding_is_left_on_only_where_a_mask_hides_it(name):
    body, is_hidden = MASKED[name]
    keras.utils.set_random_seed(0)
    network = keras.Sequential([layers.Embedding(10, 3, mask_zero=True), *body()])

    def results(tokens):
        outputs = network(np.array([tokens]))
        return np.append(outputs, [float(penalty) for penalty in network.losses])

    assert np.allclose(results([1, 2, 3]), results([1, 2, 3, 0, 0]), atol=1e-6) == is_hidden
    assert masks_padding(network, ({1: None}, {})) == is_hidden
    assert not masks_padding(network, ({1: None}, {1: None}))
    assert not masks_padding(averaged(mask=False), ({1: None}, {}))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: ((x - x.mean(0)) / (x.std(0) + 1e-6), y),
        lambda x, y: (x / np.abs(x).max(), y),
        lambda x, y: (x + x[::-1], y),
        lambda x, y: (x, y - y.mean()),
    ],
    ids=["standardized", "scaled", "mixed", "labels centred"],
)
def test_a_source_whose_values_follow_the_batch_is_refused(change):
    model = private(dense, "mse")
    source = Own(vectors(np.random.default_rng(0)), lambda examples: change(*stacked(examples)))
    with pytest.raises(DsourceError, match="other values for an example alone than in a batch"):
        model.fit(source, verbose=0)
    assert model.ledger == ()


def test_a_source_that_augments_at_random_is_not_refused():
    rng = np.random.default_rng(0)

    def flipped(examples):
        x, y = stacked(examples)
        return np.where(rng.random((len(x), 1)) < 0.5, x, x[:, ::-1]), y

    for _ in range(50):
        assert examples_of_source(Own(vectors(rng), flipped), None).length == COUNT


@pytest.mark.parametrize("wrapper", [PerExampleModel, PrivateModel])
def test_a_networks_own_step_is_dropped_with_a_warning(wrapper):
    class Stepping(keras.Sequential):
        def train_step(self, data):
            raise NotImplementedError

    options = {"clip_norm": 1.0}
    if wrapper is PrivateModel:
        options["noise_multiplier"] = 1.0
    patched = dense()
    patched.train_step = print
    for network in (Stepping([keras.Input((4,)), layers.Dense(2)]), patched):
        with pytest.warns(UserWarning, match="does not use the train_step of"):
            wrapper(network, **options)
