"""The secret draws of private training: who is in a batch, and the noise."""

import math

import numpy as np

# Words per block of noise: the temporaries of a block stay in the CPU's cache.
_BLOCK = 2**14
UNIT_PER_WORD = 2.0**-63
ANGLE_PER_INT32 = math.pi / 2**31


class Randomness:
    """Hands out generators, each seeded with 128 new bits from the operating system.

    No state is kept, so there is none to save, to set with a global seed, or to share with a forked process.
    With a `seed`, for tests, each purpose has one repeatable stream.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._seeded: dict[str, np.random.Generator] = {}

    def generator(self, purpose: str) -> np.random.Generator:
        if self._seed is None:
            return np.random.Generator(np.random.SFC64())
        if purpose not in self._seeded:
            self._seeded[purpose] = np.random.Generator(np.random.SFC64([self._seed, *purpose.encode()]))
        return self._seeded[purpose]


def poisson_sample(generator: np.random.Generator, length: int, rate: float) -> np.ndarray:
    """Sorted indices, each present independently with probability `rate`, in time that follows their number."""
    count = generator.binomial(length, rate)
    return np.sort(generator.choice(length, count, replace=False, shuffle=False))


def gaussian(generator: np.random.Generator, size: int, stddev: float) -> np.ndarray:
    """Float32 noise by the Box–Muller transform, whose functions NumPy runs on vector units.

    Each 64-bit word makes two values: its low 24 bits give the angle and the rest the radius, so the tails reach
    past 7 deviations. TensorFlow's own end at 5.7, near enough for a shifted value to give an example away.
    """
    pairs = (size + 1) // 2
    noise = np.empty((2, pairs), np.float32)
    for start in range(0, pairs, _BLOCK):
        first, second = noise[:, start : start + _BLOCK]
        words = generator.bit_generator.random_raw(len(first)).view(np.int64)
        radius = np.abs(words.astype(np.float32))
        radius += 1
        radius *= UNIT_PER_WORD
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        radius *= stddev
        angle = (words.astype(np.int32) << 8).astype(np.float32)
        angle *= ANGLE_PER_INT32
        np.multiply(np.cos(angle, out=first), radius, out=first)
        np.multiply(np.sin(angle, out=second), radius, out=second)
    return noise.reshape(-1)[:size]
