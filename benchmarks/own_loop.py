"""A training loop in plain JAX or PyTorch, which gpu_check.py profiles. Run by itself, it prints a step's milliseconds.

Usage: python benchmarks/own_loop.py jax|torch cpu|gpu SECONDS_TO_MAKE_A_BATCH STEPS [waits]
With `waits`, each step is followed by reading a number from the device, as for a log.
"""

import itertools
import sys
import time

import numpy as np

library, device, delay, steps = sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4])
rows, width = (4096, 4096) if device == "gpu" else (256, 512)
# Narrow, so that copying a batch to the device takes no time to speak of.
SHAPES = [(8, width), *[(width, width)] * 3, (width, 8)]
rng = np.random.default_rng(0)
START = [rng.standard_normal(shape, "float32") / shape[0] ** 0.5 for shape in SHAPES]
WARM_UP = 5


def batches():
    batch = rng.random((rows, 8), "float32")
    for _ in itertools.count():
        time.sleep(delay)
        yield batch


def loss(weights, x, tanh):
    hidden = x
    for weight in weights:
        hidden = tanh(hidden @ weight)
    return ((hidden - x) ** 2).mean()


def jax_step():
    """The step, and a function that waits for the device."""
    import jax

    weights = jax.device_put(START, jax.devices(device)[0])

    @jax.jit
    def descend(weights, x):
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights, x, jax.numpy.tanh))

    def step(x):
        weights[:] = descend(weights, x)

    return step, lambda: jax.block_until_ready(weights)


def torch_step():
    import torch

    where = device.replace("gpu", "cuda")
    weights = [torch.tensor(start, device=where, requires_grad=True) for start in START]
    optimizer = torch.optim.SGD(weights, 0.01)

    def step(x):
        optimizer.zero_grad()
        loss(weights, torch.from_numpy(x).to(where), torch.tanh).backward()
        optimizer.step()

    return step, lambda: weights[0][0, 0].item()


step, wait = {"jax": jax_step, "torch": torch_step}[library]()
for number, batch in enumerate(batches()):
    step(batch)
    if sys.argv[5:] == ["waits"]:
        wait()
    assert not {"tensorflow", "keras"} & sys.modules.keys(), "An own loop must need neither."
    if number == WARM_UP:
        wait()
        start = time.perf_counter()
    if number == WARM_UP + steps:
        break
wait()
print((time.perf_counter() - start) / steps * 1000)
