"""Filler examples that round a batch's size up must leave no trace."""

import keras
import numpy as np
import pytest

from dsource.models import PrivateModel


class Unweighted(keras.Loss):
    def __call__(self, labels, outputs, sample_weight=None):
        return keras.ops.mean(keras.ops.square(labels - outputs))


@pytest.mark.parametrize(("loss", "penalty"), [("mse", 0), (Unweighted(), 0), ("mse", 0.5)])
def test_padding_reaches_neither_the_update_nor_the_metrics(updates, loss, penalty):
    """A filler would pull on the bias, which starts at 1."""
    dense = keras.layers.Dense(1, None, True, "zeros", "ones")
    layers = [dense, keras.layers.ActivityRegularization(l2=penalty)] if penalty else [dense]
    model = PrivateModel(keras.Sequential([keras.Input((1,)), *layers]), clip_norm=100, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(1.0), loss, metrics=["mae"])
    (step,) = updates(model, np.ones((17, 1)), np.full((17, 1), 4.0), batch_size=17)
    np.testing.assert_allclose(step, [-6 + 2 * penalty] * 2, rtol=1e-5)
    history = model.history.history
    assert (history["loss"][0], history["mae"][0]) == pytest.approx((9 + penalty, 3))
    assert history["gradient_norm"][0] == pytest.approx(np.linalg.norm(step))


@pytest.mark.tensorflow
def test_padding_brings_no_value_that_the_network_or_the_loss_refuses():
    def counted_from_one(labels, logits):
        return keras.losses.sparse_categorical_crossentropy(labels - 1, logits, from_logits=True)

    lookup = keras.layers.IntegerLookup(vocabulary=[3, 5], num_oov_indices=0, output_mode="one_hot")
    network = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Dense(2, None, False, "zeros")])
    model = PrivateModel(network, clip_norm=100, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(1.0), counted_from_one)
    model.fit(np.full((17, 1), 5), np.ones(17, "int64"), batch_size=17, verbose=0)
    np.testing.assert_allclose(network.get_weights()[-1], [[0, 0], [0.5, -0.5]], atol=1e-6)
