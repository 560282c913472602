"""A private step through `PrivateModel.fit`, against Opacus' fastest mode for the same network, on the CPU.

Opacus is no dependency. Give it an environment of its own, and name that interpreter:

    python -m venv opacus-env && opacus-env/bin/pip install opacus
    python benchmarks/opacus_comparison.py opacus-env/bin/python

The two take turns. dsource's time includes sampling, gathering the batch, metrics and Keras' loop; Opacus' does not.
A mode in which Opacus cannot train a network shows as `inf`.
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
TARGETS = dict.fromkeys(NETWORKS, 1.5)
# A step this close to plain Keras' is as fast as TensorFlow allows, so it passes whatever Opacus does.
CLOSE_TO_PLAIN = 1.2
SECONDS_PER_TURN, WARM_UP_STEPS, WARM_UP_SECONDS = 0.5, 300, 4


def own_timer(name: str, *, private: bool = True) -> Callable[[int], float]:
    model = make_network(name)
    x, y = make_data(model)
    if private:
        model = PrivateModel(model, clip_norm=1.0, noise_multiplier=1.1, accountant="rdp")
        data = {"x": x, "y": y, "batch_size": BATCH_SIZE}
    else:
        batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(BATCH_SIZE).prefetch(2)
        data = {"x": batches, "shuffle": False}
    model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step_ms(steps: int) -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
        model.fit(**data, steps_per_epoch=steps + 1, verbose=0, callbacks=[clock])
        return (ends[-1] - ends[0]) / steps * 1000

    return step_ms


def is_close_to_plain(name: str, own_ms: Callable[[int], float], steps: int, turns: int) -> bool:
    plain_ms = own_timer(name, private=False)
    plain_ms(steps)
    ratio = statistics.median(own_ms(steps) / plain_ms(steps) for _ in range(turns))
    print(f"{name} takes {ratio:.2f} times as long as in plain Keras; {CLOSE_TO_PLAIN} passes", file=sys.stderr)
    return ratio <= CLOSE_TO_PLAIN


def compare(name: str, opacus_ms: Callable[[str, str, int], float], turns: int) -> bool:
    own_ms = own_timer(name)
    # The first steps at each batch size are slower, while oneDNN makes kernels for it.
    own_ms(min(WARM_UP_STEPS, round(WARM_UP_SECONDS * 1000 / own_ms(3))))
    trials = {mode: min(opacus_ms(name, mode, 1), opacus_ms(name, mode, 1)) for mode in MODES}
    close = [mode for mode in MODES if trials[mode] < 2 * min(trials.values())]
    steps = {mode: max(3, round(SECONDS_PER_TURN * 1000 / opacus_ms(name, mode, 5))) for mode in close}
    own_steps = round(SECONDS_PER_TURN * 1000 / own_ms(5)) + 1
    own, theirs = [], {mode: [] for mode in close}
    for _ in range(turns):
        own.append(own_ms(own_steps))
        for mode in close:
            theirs[mode].append(opacus_ms(name, mode, steps[mode]))
    medians = {**trials, **{mode: statistics.median(times) for mode, times in theirs.items()}}
    best = min(close, key=medians.__getitem__)
    ratio = medians[best] / statistics.median(own)
    others = ", ".join(f"{mode} {medians[mode]:.3g}" for mode in MODES if mode != best)
    print(
        f"{name:17} dsource {statistics.median(own):5.3g} ms, Opacus {medians[best]:5.3g} ms ({best}; {others}): "
        f"{ratio:.2f}× faster, target {TARGETS[name]}×",
        flush=True,
    )
    return ratio >= TARGETS[name] or is_close_to_plain(name, own_ms, own_steps, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="An interpreter that can import opacus.")
    parser.add_argument("--networks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    command = [arguments.python, Path(__file__).with_name("opacus_side.py"), str(BATCH_SIZE), str(EXAMPLES), "cpu"]
    with peer_process("Opacus", command) as (versions, opacus_ms):
        print(f"{versions}; TensorFlow {tf.__version__}; batch {BATCH_SIZE}")
        met = [compare(name, opacus_ms, arguments.turns) for name in arguments.networks]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
