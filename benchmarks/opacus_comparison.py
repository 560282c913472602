"""A private step through `PrivateModel.fit`, against Opacus' fastest mode for the same network, on the CPU.

Opacus is no dependency. Give it an environment of its own, and name that interpreter:

    python -m venv opacus-env && opacus-env/bin/pip install opacus
    python benchmarks/opacus_comparison.py opacus-env/bin/python

The two take turns. dsource's time includes sampling, gathering the batch, metrics and Keras' loop; Opacus' does not.
Opacus runs ghost clipping, and on the transformer its hooks too; its other modes are slower, and need --all-modes. A
mode in which it cannot train a network shows as `inf`. Its secure noise is timed as well, but from PyTorch's ordinary
generator, without the cost of its cryptographic one.

On a busy machine, --one-thread gives each side one thread and compares processor time.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf
from step_timing import BATCH_SIZE, EXAMPLES, NETWORKS, make_data, make_network, peer_process

from dsource.models import PrivateModel

MODES = ("ghost", "hooks", "ew", "functorch")
TARGET = 1.5
SECONDS_PER_TURN, WARM_UP_STEPS, WARM_UP_SECONDS = 0.5, 300, 4


def own_timer(name: str, clock_seconds: Callable[[], float]) -> Callable[[int], float]:
    network = make_network(name)
    x, y = make_data(network)
    model = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.1, accountant="rdp")
    model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step_ms(steps: int) -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(clock_seconds()))
        model.fit(x, y, batch_size=BATCH_SIZE, steps_per_epoch=steps + 1, verbose=0, callbacks=[clock])
        return (ends[-1] - ends[0]) / steps * 1000

    return step_ms


def compare(name: str, opacus_ms: Callable[..., float], arguments: argparse.Namespace) -> bool:
    own_ms = own_timer(name, time.process_time if arguments.one_thread else time.perf_counter)
    modes = MODES if arguments.all_modes else MODES[: 2 if name == "transformer" else 1]
    # The first steps at each batch size are slower, while oneDNN makes kernels for it.
    own_ms(min(WARM_UP_STEPS, round(WARM_UP_SECONDS * 1000 / own_ms(3))))
    trials = {mode: min(opacus_ms(name, mode, 1), opacus_ms(name, mode, 3)) for mode in modes}
    best = min(modes, key=trials.__getitem__)
    steps, own_steps = (max(3, round(SECONDS_PER_TURN * 1000 / ms)) for ms in (trials[best], own_ms(5)))
    turns = [
        (own_ms(own_steps), opacus_ms(name, best, steps), opacus_ms(name, best, steps, True))
        for _ in range(arguments.turns)
    ]
    own, theirs, secure = map(statistics.median, zip(*turns, strict=True))
    others = "".join(f"; {mode} {trials[mode]:.3g}" for mode in modes if mode != best)
    print(
        f"{name:17} dsource {own:5.3g} ms, Opacus {theirs:5.3g} ms ({best}{others}): {theirs / own:.2f}× as fast, "
        f"target {TARGET}×; {secure / own:.2f}× with its secure noise",
        flush=True,
    )
    return theirs / own >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="An interpreter that can import opacus.")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--all-modes", action="store_true")
    parser.add_argument("--one-thread", action="store_true")
    arguments = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    command = [arguments.python, Path(__file__).with_name("opacus_side.py"), str(BATCH_SIZE), str(EXAMPLES), "cpu"]
    if arguments.one_thread:
        command.append("--one-thread")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    with peer_process("Opacus", command) as (versions, opacus_ms):
        print(f"{versions}; TensorFlow {tf.__version__}; batch {BATCH_SIZE}")
        met = [compare(name, opacus_ms, arguments) for name in arguments.networks]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
