"""LoRA, BatchNormalization, language models' memory, and tasks with a preprocessor."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from dsource import DsourceError
from dsource.models import PerExampleModel, PrivateModel, per_example_gradients, without_batch_statistics

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
RNG = np.random.default_rng(0)


def test_lora_factors_get_rules_and_the_right_gradients(one_at_a_time, assert_close):
    body = [layers.Embedding(9, 4), layers.EinsumDense("abc,cde->abde", (3, 2, 5), "tanh", "de"), layers.Dense(2)]
    network = keras.Sequential([keras.Input((3,), dtype="int32"), *body[:2], layers.Flatten(), body[2]])
    for layer in body:
        layer.enable_lora(2, 6, b_initializer="he_uniform")
    x, y = RNG.integers(0, 9, (5, 3)).astype("int32"), RNG.integers(0, 2, 5)
    assert_close(per_example_gradients(network, LOSS, x, y), one_at_a_time(network, LOSS, x, y))
    model = PerExampleModel(network)
    model.compile("sgd", LOSS)
    assert {choice.method for choice in model.gradient_plan(x, y) if "lora" in choice.variable} == {"rules"}


def test_one_call_freezes_pretrained_batch_normalization_and_replaces_the_rest():
    base = keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(6, 2), layers.BatchNormalization(name="learnt")])
    x, y = RNG.normal(size=(5, 4, 4, 1)), RNG.integers(0, 2, 5)
    base(x, training=True)
    inner = keras.Sequential([layers.Flatten(), layers.Dense(4), layers.BatchNormalization(name="new")])
    network = keras.Sequential([keras.Input((4, 4, 1)), base, inner, layers.Dense(2)])
    with pytest.raises(DsourceError, match=r"without_batch_statistics\(network\)"):
        per_example_gradients(network, LOSS, x, y)
    fixed = without_batch_statistics(network)
    assert not fixed.layers[0].get_layer("learnt").trainable and fixed.layers[-1] is network.layers[-1]
    assert isinstance(fixed.layers[1].get_layer("new"), layers.GroupNormalization)
    assert np.any(per_example_gradients(fixed, LOSS, x, y)[0])
    assert without_batch_statistics(network, "replace").layers[0].get_layer("learnt").groups == 2


def test_metrics_never_get_more_outputs_than_a_chunk_holds():
    class MostRows(keras.metrics.Sum):
        def update_state(self, labels, outputs, sample_weight=None):
            self.total.assign(ops.maximum(self.total, ops.cast(ops.shape(outputs)[0], "float32")))

    network = keras.Sequential([keras.Input((8,), dtype="int32"), layers.Embedding(500, 4), layers.Dense(500)])
    x = RNG.integers(0, 500, (100, 8)).astype("int32")
    y = np.where(np.arange(100)[:, None] < 30, np.argmax(network(x), -1), 0)
    model = PrivateModel(network, clip_norm=1, noise_multiplier=1, memory_limit=400_000)
    model.compile(keras.optimizers.SGD(0.0), LOSS, metrics=["accuracy", MostRows(name="rows")])
    logs = model.fit(x, y, batch_size=100, verbose=0).history
    assert 1 <= logs["rows"][0] <= 8
    assert logs["accuracy"][0] == pytest.approx(np.mean(np.argmax(network(x), -1) == y))


class Task(keras.Sequential):
    """Like one of KerasHub's, it takes numbers in a call, and raw text everywhere else."""

    preprocessor = layers.Identity()

    def preprocess_samples(self, x, y=None, sample_weight=None):
        counts = np.array([[text.count("a"), text.count("b")] for text in x], "float32")
        return keras.utils.pack_x_y_sample_weight(counts, y, sample_weight)


@pytest.mark.parametrize("options", [{}, {"noise_multiplier": 0.01, "accountant": "rdp"}], ids=["clipped", "private"])
def test_a_task_trains_on_raw_text_through_its_preprocessor(options):
    texts, labels = ["aab", "abb", "a", "bb"] * 5, [0, 1] * 10
    model = (PrivateModel if options else PerExampleModel)(Task([layers.Dense(2)]), clip_norm=1, **options)
    model.compile(keras.optimizers.SGD(2.0), LOSS, metrics=["accuracy"])
    logs = model.fit(texts, labels, batch_size=10, epochs=6, validation_data=(["aaa", "b"], [0, 1]), verbose=0).history
    assert logs["val_accuracy"][-1] == model.evaluate(texts, labels, verbose=0)[1] == 1
