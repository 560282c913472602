import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource.profiling import check


class Batches:
    """NumPy batches, in the order that `order()` gives for each epoch."""

    def __init__(self, x, y, order, noise=0.0):
        self.x, self.y, self.order, self.noise = x, y, order, noise

    def __iter__(self):
        for rows in self.order().reshape(-1, 20):
            yield self.x[rows] + np.random.normal(0, self.noise, self.x[rows].shape).astype("f"), self.y[rows]


def shards(kit, count):
    x, y = (tf.constant(part[:400].reshape(count, -1, *part.shape[1:])) for part in (kit.x, kit.y))
    return lambda index: tf.data.Dataset.from_tensor_slices((x[index], y[index]))


FROZEN_ORDER = {
    "cache": lambda kit: kit.shuffled().cache().batch(20),
    "cached-batches": lambda kit: kit.shuffled().batch(20).cache().prefetch(2),
    "no-reshuffle": lambda kit: kit.train().shuffle(400, reshuffle_each_iteration=False).batch(20),
    "augmented": lambda kit: kit.shuffled().cache().map(kit.jitter).batch(20),
    "endless": lambda kit: kit.shuffled().cache().repeat().batch(32),
    "numpy": lambda kit: Batches(kit.x, kit.y, lambda: np.random.default_rng(0).permutation(400)),
    "numpy-augmented": lambda kit: Batches(kit.x, kit.y, lambda: np.random.default_rng(0).permutation(400), 0.01),
}
FROZEN_BATCHES = {
    "shuffle-last": lambda kit: kit.train().batch(20).shuffle(20),
    "cached": lambda kit: kit.shuffled().batch(20).cache().shuffle(20),
    "augmented": lambda kit: kit.train().map(kit.jitter).batch(20).shuffle(20),
    "endless": lambda kit: kit.train().batch(20).shuffle(20).repeat(),
    "numpy": lambda kit: Batches(kit.x, kit.y, lambda: np.random.permutation(np.arange(400).reshape(20, 20))),
}
SOUND = {
    "seeded": lambda kit: kit.train().shuffle(400, seed=1).batch(20),
    "twice": lambda kit: kit.shuffled().cache().shuffle(400).batch(20).shuffle(4),
    "rebatched": lambda kit: kit.shuffled().batch(20).cache().unbatch().shuffle(400).batch(20),
    "endless": lambda kit: kit.train().repeat().shuffle(400).batch(20),
    "small-buffer": lambda kit: kit.train().shuffle(30).batch(20),
    "shuffled-files": lambda kit: (
        tf.data.Dataset.range(8).shuffle(8).interleave(shards(kit, 8), 3).shuffle(40).batch(20)
    ),
    "only-files": lambda kit: tf.data.Dataset.range(8).shuffle(8).interleave(shards(kit, 8), 2).batch(20),
    "one-batch": lambda kit: kit.shuffled().batch(400),
    "numpy": lambda kit: Batches(kit.x, kit.y, lambda: np.random.permutation(400), 0.01),
}


@pytest.mark.parametrize("name", FROZEN_ORDER)
def test_frozen_order(kit, name):
    assert kit.codes(FROZEN_ORDER[name](kit)) == ["frozen-order"]


@pytest.mark.parametrize("name", FROZEN_BATCHES)
def test_frozen_batches(kit, name):
    assert "100% of the pairs" in kit.only("frozen-batches", FROZEN_BATCHES[name](kit)).message


@pytest.mark.parametrize("name", SOUND)
def test_sound_orders(kit, name):
    kit.assert_sound(SOUND[name](kit))


def test_windows_of_one_stream_are_examples_and_not_batches():
    audit = check(tf.data.Dataset.range(2000).batch(20).shuffle(100), duration=3600)
    assert (audit.findings, audit.readings[0].examples) == ((), (100, 100))


def test_global_seed_freezes_a_shuffle_inside_a_function(kit):
    tf.random.set_seed(0)
    read = shards(kit, 4)
    kit.only("frozen-order", tf.data.Dataset.range(4).flat_map(lambda index: read(index).shuffle(100)).batch(20))


def test_data_that_never_shuffles_is_a_fault_only_if_it_is_for_training(kit):
    data = kit.train().batch(20)
    assert kit.codes(data) == ["frozen-order"]
    bare = check(data)
    assert bare.findings == ()
    assert "for training, shuffle" in bare.notes[0]


@pytest.mark.parametrize("reshuffles", [False, True])
def test_py_dataset_must_reshuffle_its_examples(kit, reshuffles):
    class Rows(keras.utils.PyDataset):
        order = np.arange(400)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            rows = self.order[20 * index : 20 * index + 20]
            return kit.x[rows], kit.y[rows]

        def on_epoch_end(self):
            if reshuffles:
                self.order = np.random.permutation(400)

    findings = check(Rows()).findings
    assert [(one.code, one.source) for one in findings] == (
        [] if reshuffles else [("frozen-batches", "def __getitem__(self, index):")]
    )


@pytest.mark.parametrize(
    "encode",
    [lambda y: y, lambda y: np.eye(10, dtype="f")[y], lambda y: (y > 4).astype("f")[:, None], lambda y: y.astype("S")],
    ids=["integers", "one-hot", "binary", "names"],
)
def test_poor_mixing(kit, encode):
    labels = encode(np.concatenate([np.sort(kit.y[:400]), kit.y[400:]]))
    held_out = kit.held_out(y=labels).batch(20)
    assert "holds 16 of 400" in kit.only("poor-mixing", kit.train(y=labels).shuffle(16).batch(20), held_out).message
    kit.assert_sound(kit.train(y=labels).shuffle(400).batch(20), held_out)


def test_sorted_data_that_never_shuffles_has_one_finding(kit):
    kit.only("poor-mixing", kit.train(y=np.sort(kit.y[:400])).batch(20))


@pytest.mark.parametrize(
    "labels",
    [np.arange(500) % 100 == 7, np.linspace(0, 1, 500), np.arange(500) * 3, np.zeros(500, int)],
    ids=["imbalanced", "regression", "counts", "one-class"],
)
def test_labels_that_cannot_mix_more_are_sound(kit, labels):
    kit.assert_sound(kit.train(y=labels).shuffle(60).batch(20), kit.held_out(y=labels).batch(20))
