"""A private step's noise: drawn on the host if that is where the step runs, and else made on the accelerator."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsource.models.step.recipe import PrivateRecipe


class NoiseKeys(NamedTuple):
    """All that crosses to an accelerator."""

    keys: np.ndarray
    stddev: np.float32


def draw(recipe: PrivateRecipe, size: int) -> np.ndarray | NoiseKeys:
    """Return what `as_vector` turns into `size` independent values. Nothing is kept, so nothing can be saved."""
    if jax.default_backend() == "cpu":
        return recipe.draws.noise(size, recipe.noise_stddev())
    return NoiseKeys(recipe.draws.noise_key().view(np.uint32).reshape(-1, 2), np.float32(recipe.noise_stddev()))


def as_vector(drawn: jax.Array | NoiseKeys, size: int) -> jax.Array:
    """Return the noise. From keys, that is the host's Box–Muller transform of random words."""
    if not isinstance(drawn, NoiseKeys):
        return drawn
    # One of JAX's keys has only 64 bits, so the words of three are combined. They repeat only if all three do.
    keys = jax.random.wrap_key_data(jnp.asarray(drawn.keys), impl="threefry2x32")
    streams = [jax.random.bits(key, (3, (size + 1) // 2), jnp.uint32) for key in keys]
    high, low, turn = functools.reduce(jnp.bitwise_xor, streams).astype(jnp.float32)
    uniform = (high + (low + 1) * 2.0**-32) * 2.0**-32
    radius = jnp.sqrt(jnp.abs(2 * jnp.log(uniform))) * drawn.stddev
    angle = turn * (2 * math.pi / 2**32)
    return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)])[:size]
