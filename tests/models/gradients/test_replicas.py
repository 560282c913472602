"""Several replicas end with the weights that one device does. Run as a script, this file is one worker of two."""

import json
import os
import socket
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager.context import context

from dsource.models import PerExampleModel

# Batches of 6, 6 and 1, so the last leaves a replica empty; with 15 examples it is uneven.
TOKENS = np.random.default_rng(0).integers(0, 4, (15, 5))
LABELS = np.arange(15) % 3


def trained(strategy, examples=13, **options):
    with strategy.scope():
        middle = [layers.Embedding(4, 3), layers.Flatten(), layers.Dense(3, kernel_regularizer="l2")]
        network = keras.Sequential([keras.Input((5,), dtype="int32"), *middle])
        network.set_weights([np.random.default_rng(0).normal(size=weight.shape) for weight in network.weights])
        model = PerExampleModel(network, clip_norm=3.0, **options)
        model.compile(keras.optimizers.SGD(0.1, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batches = tf.data.Dataset.from_tensor_slices((TOKENS[:examples], LABELS[:examples])).batch(6)
    history = model.fit(batches, epochs=2, verbose=0, shuffle=False).history
    return model.get_weights(), {name: values[-1] for name, values in history.items()}


@pytest.mark.parametrize("options", [{"examples": 15}, {"microbatches": 3}, {"method": "vectorized"}])
def test_two_devices(options, assert_close):
    # The default reduction numbers its collective ops from the start in each strategy, so two in a process collide.
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    weights, logs = trained(strategy, **options)
    expected, expected_logs = trained(tf.distribute.get_strategy(), **options)
    assert_close(weights, expected)
    assert logs == pytest.approx(expected_logs, rel=1e-4)


def test_two_processes(assert_close):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, other)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    command = [sys.executable, __file__]
    workers = [subprocess.Popen(command, env={**os.environ, "TF_CONFIG": c}, stdout=subprocess.PIPE) for c in configs]
    try:
        results = [json.loads(worker.communicate(timeout=600)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    expected, expected_logs = trained(tf.distribute.get_strategy())
    for weights, logs in results:
        assert_close([np.array(weight) for weight in weights], expected)
        assert logs == pytest.approx(expected_logs, rel=1e-4)


if __name__ == "__main__":
    # A worker that a loaded machine holds up for ten seconds would be taken for dead.
    runtime = context()
    runtime.configure_coordination_service = partial(
        runtime.configure_coordination_service, heartbeat_timeout_in_ms=600_000
    )
    weights, logs = trained(tf.distribute.MultiWorkerMirroredStrategy())
    print(json.dumps([[weight.tolist() for weight in weights], logs]))
