"""JAX Privacy's half of jax_privacy_comparison.py, run by an interpreter that has it and Keras.

It reads requests such as `["lenet5", 32, 30]`, one a line, and answers each with milliseconds per step.
"""

import contextlib
import functools
import importlib.metadata
import json
import sys

from jax_privacy import keras_api
from step_timing import BATCH_SIZE, EXAMPLES, make_data, make_network, step_timer


@functools.cache
def timer(name, examples_at_once):
    network = make_network(name)
    # In JAX Privacy's favour, its batches are all of one size, and are not sampled.
    config = keras_api.DPKerasConfig(
        epsilon=100,
        delta=1e-5,
        clipping_norm=1.0,
        batch_size=BATCH_SIZE,
        gradient_accumulation_steps=1,
        train_steps=2000,
        train_size=EXAMPLES,
        noise_multiplier=1.1,
        microbatch_size=examples_at_once,
    )
    return step_timer(keras_api.make_private(network, config), make_data(network))


print(json.dumps(f"JAX Privacy {importlib.metadata.version('jax-privacy')}"), flush=True)
for request in sys.stdin:
    name, examples_at_once, steps = json.loads(request)
    with contextlib.redirect_stdout(sys.stderr):
        milliseconds = timer(name, examples_at_once)(steps)
    print(json.dumps(milliseconds), flush=True)
