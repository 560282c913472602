import platform

import numpy as np
import pytest
from keras import Input, Sequential, layers

from dsource.models import PrivateModel
from dsource.models.tensorflow import kernels, trainer


@pytest.mark.skipif(platform.machine() != "x86_64", reason="This build has no oneDNN.")
def test_a_step_on_its_own_kernels_is_the_same_step(monkeypatch):
    front = [layers.Conv2D(3, 3, padding="same"), layers.MaxPool2D(), layers.Conv2D(4, 2, 2), layers.Reshape((4, 4))]
    network = Sequential([Input((8, 8, 1)), *front, layers.EinsumDense("abc,cd->abd", (4, 2)), layers.Flatten()])
    rng, start, results, renamed = np.random.default_rng(0), network.get_weights(), [], set()
    x, y = rng.normal(size=(19, 8, 8, 1)).astype("float32"), rng.normal(size=(19, 8)).astype("float32")
    rename = kernels._rename
    monkeypatch.setattr(kernels, "_rename", lambda node: (renamed.add(node.op), rename(node)))
    for is_on in (False, True):
        monkeypatch.setattr(trainer, "gains_from_onednn", lambda _, is_on=is_on: is_on)
        network.set_weights(start)
        model = PrivateModel(network, clip_norm=1, noise_multiplier=0)
        model.compile("sgd", "mse")
        model.fit(x, y, batch_size=19, verbose=0)
        results.append(
            np.concatenate([np.ravel(new - old) for new, old in zip(network.get_weights(), start, strict=True)])
        )
    assert {"Conv2D", "Conv2DBackpropInput", "MaxPoolGrad", "BatchMatMulV2"} <= renamed
    np.testing.assert_allclose(*results, atol=1e-6)
