"""A private step through `PrivateModel.fit`, against Opacus' fastest mode for the same network, on the CPU.

Opacus is no dependency. Give it an environment of its own, and name that interpreter:

    python -m venv opacus-env && opacus-env/bin/pip install opacus
    python benchmarks/opacus_comparison.py opacus-env/bin/python

The two take turns. dsource's time includes sampling, gathering the batch, metrics and Keras' loop; Opacus' does not.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dsource import Spec
from dsource.models import PrivateModel, networks

BATCH_SIZE, EXAMPLES = 256, 25_600
MODES = ("ghost", "hooks", "ew", "functorch")
TARGETS = {"784-100-100-10": 1.3, "lenet5": 2.0, "784-1024-1024-10": 1.3}
SECONDS_PER_TURN, WARM_UP_STEPS = 0.5, 300


def own_timer(name: str) -> Callable[[int], float]:
    spec = Spec((32, 32, 1) if name == "lenet5" else (784,), "float32")
    if name == "lenet5":
        network = networks.lenet5(spec, 10)
    else:
        network = networks.mlp(spec, 10, widths=[int(width) for width in name.split("-")[1:-1]])
    model = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.1, accountant="rdp")
    model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rng = np.random.default_rng(0)
    x, y = rng.random((EXAMPLES, *spec.shape), np.float32), rng.integers(10, size=EXAMPLES)

    def step_ms(steps: int) -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
        model.fit(x, y, batch_size=BATCH_SIZE, steps_per_epoch=steps + 1, verbose=0, callbacks=[clock])
        return (ends[-1] - ends[0]) / steps * 1000

    return step_ms


def compare(name: str, opacus_ms: Callable[[str, str, int], float], turns: int) -> bool:
    own_ms = own_timer(name)
    # The first steps at each batch size are slower, while oneDNN makes kernels for it.
    own_ms(WARM_UP_STEPS)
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
    return ratio >= TARGETS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="An interpreter that can import opacus.")
    parser.add_argument("--networks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    command = [arguments.python, Path(__file__).with_name("opacus_side.py"), str(BATCH_SIZE), str(EXAMPLES)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as side:

        def answer() -> float:
            return json.loads(side.stdout.readline() or sys.exit(f"{arguments.python} could not run Opacus."))

        def opacus_ms(*request: object) -> float:
            print(json.dumps(request), file=side.stdin, flush=True)
            return answer()

        print(f"{answer()}; TensorFlow {tf.__version__}; batch {BATCH_SIZE}")
        met = [compare(name, opacus_ms, arguments.turns) for name in arguments.networks]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
