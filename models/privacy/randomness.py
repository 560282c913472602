"""The secret draws of private training: who is in a batch, the noise, and the layers' seeds."""

import math

import numpy as np

# Words per block of noise: the temporaries of a block stay in the CPU's cache.
_BLOCK = 2**14


class Randomness:
    """Makes each draw from a generator that is seeded with 128 new bits from the operating system.

    No state is kept, so there is none to save, to set with a global seed, or to share with a forked process.
    With a `seed`, for tests, each purpose has one repeatable stream.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._seeded: dict[str, np.random.Generator] = {}

    def generator(self, purpose: str) -> np.random.Generator:
        if self.seed is None:
            return np.random.Generator(np.random.SFC64())
        if purpose not in self._seeded:
            self._seeded[purpose] = np.random.Generator(np.random.SFC64([self.seed, *purpose.encode()]))
        return self._seeded[purpose]

    def noise(self, size: int, stddev: float) -> np.ndarray:
        return gaussian(self.generator("noise"), size, stddev)

    def noise_key(self) -> np.ndarray:
        """Return three 64-bit words, from which an accelerator makes the noise itself."""
        return self.generator("noise").bit_generator.random_raw(3)

    def microbatch_ids(self, examples: int, microbatches: int) -> np.ndarray:
        """Return a microbatch for each example, independently, so that adding an example moves no other."""
        return self.generator("microbatches").integers(microbatches, size=examples, dtype=np.int32)

    def example_seeds(self, examples: int) -> np.ndarray:
        """Return seeds for dropout and its like, of shape (examples, 2).

        Masks go by place in the batch. Were they known, one more example would change the gradients of those after it.
        """
        return self.generator("layers").integers(2**31, size=(examples, 2), dtype=np.int64)


def poisson_sample(generator: np.random.Generator, length: int, rate: float) -> np.ndarray:
    """Return sorted indices, each present independently with probability `rate`, in time that follows their number."""
    count = generator.binomial(length, rate)
    return np.sort(generator.choice(length, count, replace=False, shuffle=False))


def gaussian(generator: np.random.Generator, size: int, stddev: float) -> np.ndarray:
    """Return float32 noise by the Box–Muller transform, whose functions NumPy runs on vector units.

    Each 64-bit word makes two values: its low 24 bits give the angle and the rest the radius, so the tails reach
    past 7 deviations. TensorFlow's own end at 5.7, near enough for a shifted value to give an example away.
    """
    pairs = (size + 1) // 2
    # On a 64-byte boundary, a backend can use the array without copying it.
    room = np.empty(2 * pairs + 16, np.float32)
    noise = room[-room.ctypes.data % 64 // 4 :][: 2 * pairs].reshape(2, pairs)
    for start in range(0, pairs, _BLOCK):
        first, second = noise[:, start : start + _BLOCK]
        words = generator.bit_generator.random_raw(len(first)).view(np.int64)
        radius = np.abs(words.astype(np.float32))
        radius += 1
        radius *= 2.0**-63
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        radius *= stddev
        angle = (words.astype(np.int32) << 8).astype(np.float32)
        angle *= math.pi / 2**31
        np.multiply(np.cos(angle, out=first), radius, out=first)
        np.multiply(np.sin(angle, out=second), radius, out=second)
    return noise.reshape(-1)[:size]
