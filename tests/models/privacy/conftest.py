import keras
import numpy as np
import pytest

from dsource import DataSource
from dsource.models import PrivateModel


class Recorded(DataSource):
    """Remembers what it is asked for. Like many, it cannot stack no examples."""

    def __init__(self, x, y):
        self.x, self.y, self.asked = x, y, []

    def get_inputs(self, mode, batch_size=None):
        for start in range(0, len(self.x), batch_size):
            yield self.x[start : start + batch_size], self.y[start : start + batch_size]

    def get_epoch_length(self, mode):
        return len(self.x)

    def get_examples(self, mode, indices):
        self.asked.append(list(indices))
        return np.stack([self.x[index] for index in indices]), self.y[indices]


def dot_loss(labels, outputs):
    """With a linear network of one output, an example's gradient is its label times its features."""
    return keras.ops.sum(labels * outputs, axis=-1)


@pytest.fixture(scope="session")
def recorded():
    return Recorded


@pytest.fixture(scope="session")
def linear():
    def make(width=4, loss=dot_loss, compile=None, **options):
        network = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1, None, False, "zeros")])
        model = PrivateModel(network, **{"clip_norm": 1.0, "noise_multiplier": 2.0, "accountant": "rdp", **options})
        model.compile(**{"optimizer": keras.optimizers.SGD(1.0), "loss": loss, **(compile or {})})
        return model

    return make


@pytest.fixture(scope="session")
def updates():
    def run(model, *data, **options):
        """What each step subtracted from the weights, as flat vectors."""

        def flat():
            return np.concatenate([weight.ravel() for weight in model.get_weights()])

        weights = [flat()]
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: weights.append(flat()))
        model.fit(*data, **options, verbose=0, callbacks=[watch])
        return -np.diff(weights, axis=0)

    return run


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(50, 4)).astype("float32"), rng.normal(size=(50, 1)).astype("float32")
