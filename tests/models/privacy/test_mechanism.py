"""Each step is the sampled Gaussian mechanism that the ledger says it is."""

import types

import keras
import numpy as np
import pytest
from scipy import stats

from dsource import DsourceError
from dsource.models import PrivateModel
from dsource.models.backend import check_private_devices
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.sampling import Examples
from dsource.sources.lazy_tf import tf


def clipped(gradients, bound):
    return gradients * np.minimum(1, bound / np.linalg.norm(gradients, axis=-1, keepdims=True))


@pytest.fixture
def sampled(monkeypatch):
    """The rows of each batch that training reads."""
    found, read = [], Examples.batch

    def batch(examples, rows):
        found.append(list(rows))
        return read(examples, rows)

    monkeypatch.setattr(Examples, "batch", batch)
    return found


def test_updates_are_clipped_sums_over_the_expected_size(linear, recorded, sampled, updates, data):
    """In chunks, with empty batches among them, and on one trace."""
    source = recorded(*data)
    model = linear(noise_multiplier=0, clip_norm=0.8, seed=1, memory_limit=100)
    model.gradient_plan(*data)  # Or Keras may read a batch to build the model.
    steps = updates(model, source, batch_size=2)
    batches = filter(None, sampled)
    assert len(steps) == model.ledger[0].steps == int(model.optimizer.iterations) == 25
    assert not all(step.any() for step in steps)
    for step in steps[steps.any(axis=1)]:
        rows = next(batches)
        np.testing.assert_allclose(step, clipped(data[0][rows] * data[1][rows], 0.8).sum(0) / 2, atol=1e-5)
    assert len(set(map(len, sampled))) > 3
    if keras.backend.backend() == "tensorflow":
        assert model._sampled_step._for_any.experimental_get_tracing_count() == 0  # The first graph served every size.


def test_one_extreme_example_moves_the_sum_by_at_most_the_bound(linear, updates, data):
    model = linear(noise_multiplier=0, clip_norm=0.5)
    x, y = data

    def total(extreme, weight):
        """The batch is all the data, in which a weight of zero stands for an absent example."""
        model.set_weights([np.zeros((4, 1))])
        features = np.vstack([x, np.full((1, 4), extreme, "float32")])
        weights = np.append(np.ones(50), weight)
        return updates(model, features, np.vstack([y, [[1]]]), sample_weight=weights, batch_size=51)[0] * 51

    without = total(0, 0)
    for extreme, weight in [(1e3, 1), (1e15, 1), (1, 1e12), (-1, -1e12)]:
        assert np.linalg.norm(total(extreme, weight) - without) == pytest.approx(0.5, rel=1e-4)
    for extreme, weight in [(1e30, 1), (np.inf, 1), (np.nan, 1), (1, np.nan)]:
        np.testing.assert_allclose(total(extreme, weight), without, atol=1e-5)


@pytest.mark.parametrize("memory_limit", [2**30, 100])
def test_microbatches_are_clipped_whole_and_divided_by_their_number(linear, updates, data, monkeypatch, memory_limit):
    # The fourth stays empty.
    monkeypatch.setattr(Randomness, "microbatch_ids", lambda self, count, _: np.arange(count, dtype="int32") % 3)
    model = linear(noise_multiplier=0, clip_norm=0.2, microbatches=4, memory_limit=memory_limit)
    x, y = data
    y[0] = 1
    means = np.stack([(x * y)[start::3].mean(0) for start in range(3)])
    ordinary = updates(model, x, y, batch_size=50)[0] * 4
    np.testing.assert_allclose(ordinary, clipped(means, 0.2).sum(0), atol=5e-5)
    assert model.ledger[0].microbatched

    x[0] = -1e9 * means[0]
    assert 0.2 < np.linalg.norm(updates(model, x, y, batch_size=50)[0] * 4 - ordinary) <= 0.4 + 1e-5
    x[0] = np.nan
    assert np.linalg.norm(updates(model, x, y, batch_size=50)[0] * 4 - ordinary) <= 0.4 + 1e-5


class WithSpare(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(2000, 5)
        self.spare = self.add_weight(shape=(2000, 5))
        self.frozen = self.add_weight(shape=(10,), trainable=False)

    def call(self, ids):
        return 0 * self.table(ids)


def test_noise_has_the_stated_deviation_on_every_weight_and_is_never_repeated(updates):
    network = WithSpare()
    ids, labels = np.zeros(10, "int32"), np.zeros((10, 5), "float32")
    network(ids)
    model = PrivateModel(network, clip_norm=0.5, noise_multiplier=3.0, accountant="rdp")
    model.compile(keras.optimizers.SGD(1.0, loss_scale_factor=64.0), "mse")
    steps = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        steps.extend(updates(model, ids, labels, batch_size=2))
    is_trainable = np.concatenate([np.full(np.prod(weight.shape), weight.trainable) for weight in model.weights])
    assert not np.array(steps)[:, ~is_trainable].any()
    noise = np.array(steps)[:, is_trainable].reshape(20, 10_000)
    np.testing.assert_allclose(noise.std(axis=1), 0.5 * 3.0 / 2, rtol=0.05)
    assert noise.std() == pytest.approx(0.75, rel=0.01)
    assert stats.kstest(noise.ravel() / 0.75, "norm").statistic < 0.008
    assert np.abs(np.corrcoef(noise) - np.eye(20)).max() < 0.07


def test_settings_that_change_reach_the_noise_and_the_ledger_together(linear, updates):
    model = linear(10_000)
    blank = np.zeros((8, 10_000), "float32"), np.zeros((8, 1), "float32")

    def deviation(batch_size):
        return pytest.approx(updates(model, *blank, batch_size=batch_size, steps_per_epoch=1).std(), rel=0.05)

    assert deviation(4) == 2 / 4
    model.noise_multiplier = 5
    assert deviation(4) == 5 / 4
    model.clip_norm = 0.1
    assert deviation(2) == 0.5 / 2
    model.microbatches = 5
    assert deviation(2) == 0.5 / 5
    assert [tuple(vars(entry).values())[:4] for entry in model.ledger] == [
        (0.5, 2, 1, False),
        (0.5, 5, 1, False),
        (0.25, 5, 1, False),
        (0.25, 5, 1, True),
    ]


def test_global_seeds_fix_neither_batches_nor_dropout(recorded, sampled, updates):
    network = keras.Sequential([keras.Input((200,)), keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(1)])
    model = PrivateModel(network, clip_norm=1, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(1.0), "mae")
    source = recorded(np.ones((200, 200), "float32"), np.full((200, 1), 1e6, "float32"))
    state = [variable.numpy() for variable in network.variables]
    batches, masks = [], []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        model.fit(source, batch_size=100, steps_per_epoch=1, verbose=0)
        batches.append(sampled[-2])
    for _ in range(2):
        keras.utils.set_random_seed(0)
        for variable, value in zip(network.variables, state, strict=True):
            variable.assign(value)
        masks.append(updates(model, source.x[:1], source.y[:1], batch_size=1)[0] == 0)
    assert batches[0] != batches[1]
    assert 40 < (masks[0] != masks[1]).sum() < 160


def test_global_seeds_do_not_fix_dropout_inside_a_loop(updates):
    class Cell(keras.Layer):
        state_size = 1

        def __init__(self):
            super().__init__()
            self.dropout, self.dense = keras.layers.Dropout(0.5), keras.layers.Dense(1)

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x, states, training=False):
            total = states[0] + self.dense(self.dropout(x, training=training))
            return total, [total]

    masks = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        network = keras.Sequential([keras.Input((2, 200)), keras.layers.RNN(Cell())])
        model = PrivateModel(network, clip_norm=1, noise_multiplier=0, method="loop")
        model.compile(keras.optimizers.SGD(1.0), "mae")
        x, y = np.ones((1, 2, 200), "float32"), np.full((1, 1), 1e6, "float32")
        masks.append(updates(model, x, y, batch_size=1)[0] == 0)
    assert 30 < (masks[0] != masks[1]).sum() < 130


def test_two_replicas_take_the_step_of_one_device(linear, updates, data, two_devices):
    """With the same seed, so that the batches and the noise are the same. Some replicas' shares are empty."""
    alone = linear(seed=3)
    with two_devices():
        mirrored = linear(seed=3)
        steps = updates(mirrored, *data, batch_size=3)
    np.testing.assert_allclose(steps, updates(alone, *data, batch_size=3), atol=1e-5)
    assert mirrored.ledger == alone.ledger
    kernel = mirrored.trainable_variables[0].value
    if keras.backend.backend() == "jax":
        first, second = (shard.data for shard in kernel.addressable_shards)
    else:
        first, second = mirrored.distribute_strategy.experimental_local_results(kernel)
    np.testing.assert_array_equal(first, second)


def test_two_replicas_clip_each_microbatch_whole_and_add_noise_once(linear, updates, two_devices):
    x = np.zeros((200, 10_000), "float32")
    x[:, 0] = 50
    with two_devices():
        model = linear(10_000, microbatches=3, noise_multiplier=0.01)
        step = updates(model, x, np.ones((200, 1), "float32"), batch_size=200)[0]
    assert step[0] == pytest.approx(1, abs=0.03)
    assert step[1:].std() == pytest.approx(0.01 / 3, rel=0.05)


@pytest.mark.tensorflow
def test_other_strategies_are_refused(linear):
    with tf.distribute.experimental.CentralStorageStrategy().scope(), pytest.raises(DsourceError, match="CentralSt"):
        linear()
    # A real one would change this process's collective ops for later tests.
    with pytest.raises(DsourceError, match="MultiWorkerMirroredStrategy"):
        strategy = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)
        check_private_devices(types.SimpleNamespace(distribute_strategy=strategy))


def test_optimizers_that_change_what_a_step_is_are_refused(linear):
    with pytest.raises(DsourceError, match="gradient_accumulation_steps"):
        linear(compile={"optimizer": keras.optimizers.SGD(gradient_accumulation_steps=2)})
    with pytest.raises(DsourceError, match="loss_scale_factor"):
        linear(compile={"optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())})


@pytest.mark.tensorflow
def test_xla_is_turned_off(linear):
    with pytest.warns(UserWarning, match="without XLA"):
        assert not linear(compile={"jit_compile": True}).jit_compile


def test_weights_too_coarse_to_keep_the_bound_are_refused(data):
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, dtype="bfloat16")])
    model = PrivateModel(network, clip_norm=1, noise_multiplier=1)
    model.compile("sgd", "mse")
    with pytest.raises(DsourceError, match="mixed_bfloat16"):
        model.fit(*data, verbose=0)
    assert model.ledger == ()


class RunningMean(keras.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.9 * self.mean + 0.1 * keras.ops.mean(x))
        return x


@pytest.mark.parametrize("layer", [RunningMean, keras.layers.BatchNormalization])
def test_layers_that_learn_from_the_data_are_refused_before_any_step(layer, data):
    network = keras.Sequential([keras.Input((4,)), layer(name="watcher"), keras.layers.Dense(1)])
    before = network.get_weights()
    model = PrivateModel(network, clip_norm=1, noise_multiplier=1)
    model.compile("sgd", "mse")
    with pytest.raises(DsourceError, match="'watcher'"):
        model.fit(*data, verbose=0)
    np.testing.assert_equal(network.get_weights(), before)
    assert model.epsilon() == 0
