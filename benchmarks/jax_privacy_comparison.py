"""A private step through `PrivateModel.fit` on JAX, against JAX Privacy's Keras API and against plain Keras.

JAX Privacy is no dependency. Give it an environment of its own, and name that interpreter:

    python -m venv jax-privacy-env && jax-privacy-env/bin/pip install jax-privacy keras
    KERAS_BACKEND=jax python benchmarks/jax_privacy_comparison.py jax-privacy-env/bin/python

The three take turns. JAX Privacy gets the fastest of several values of its `microbatch_size`.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path

import jax
import keras
from step_timing import BATCH_SIZE, NETWORKS, make_data, make_network, peer_process, step_timer

from dsource.models import PrivateModel

TARGETS = dict.fromkeys(NETWORKS, 1.0) | {"784-1024-1024-10": 1.5}
EXAMPLES_AT_ONCE = (1, 8, 32, BATCH_SIZE)
SECONDS_PER_TURN = 0.4


def compare(name, their_ms, turns):
    plain, private = make_network(name), PrivateModel(make_network(name), clip_norm=1.0, noise_multiplier=1.1)
    private.accountant = "rdp"
    trials = {size: their_ms(name, size, 2) for size in EXAMPLES_AT_ONCE}
    best = min(trials, key=trials.__getitem__)
    data = make_data(plain)
    timers = [step_timer(private, data), functools.partial(their_ms, name, best), step_timer(plain, data)]
    steps = [max(5, round(SECONDS_PER_TURN * 1000 / timer(5))) for timer in timers]
    rounds = [[timer(count) for timer, count in zip(timers, steps, strict=True)] for _ in range(turns)]
    own, theirs, unclipped = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name:17} dsource {own:5.3g} ms, JAX Privacy {theirs:5.3g} ms ({best} at once): "
        f"{theirs / own:.2f}× faster, target {TARGETS[name]}×; {own / unclipped:.2f}× plain Keras' {unclipped:.3g} ms",
        flush=True,
    )
    return theirs / own >= TARGETS[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="An interpreter that can import jax_privacy and keras.")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if keras.backend.backend() != "jax":
        parser.error("Set KERAS_BACKEND=jax.")
    command = [arguments.python, Path(__file__).with_name("jax_privacy_side.py")]
    with peer_process("JAX Privacy", command) as (versions, their_ms):
        print(f"{versions}; JAX {jax.__version__} on the {jax.default_backend().upper()}; batch {BATCH_SIZE}")
        met = [compare(name, their_ms, arguments.turns) for name in arguments.networks]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
