"""The secret draws of private training: who is in a batch, the noise, and the layers' seeds."""

import collections
import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dsource.models.privacy.gaussian import RandomBytes, fill_with_gaussian, uniform
from dsource.models.step.noise import Grid

_VALUES_PER_THREAD = 2**22


class Randomness:
    """Draws from the operating system's generator, and noise from AES-256 in counter mode under a new key from it.

    No state is kept, so there is none to save, to set with a global seed, or to share with a forked process.
    With a `seed`, for tests, each purpose has one repeatable row of keys.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._keys_made: collections.Counter[str] = collections.Counter()

    def noise(self, size: int) -> np.ndarray:
        """Return float32 noise in the cells of a `Grid`."""
        # On a 64-byte boundary, a backend can use the array without copying it.
        room = np.empty(size + 16, np.float32)
        noise = room[-room.ctypes.data % 64 // 4 :][:size]
        if size <= _VALUES_PER_THREAD:
            fill_with_gaussian(noise, self._stream("noise"))
            return noise
        parts = np.array_split(noise, math.ceil(size / _VALUES_PER_THREAD))
        with ThreadPoolExecutor(os.cpu_count(), "dsource-noise") as threads:
            list(threads.map(fill_with_gaussian, parts, [self._stream("noise") for _ in parts]))
        return noise

    def noisy(self, totals: np.ndarray, noise_multiplier: float, *, moved: int) -> np.ndarray:
        """Return sums with Gaussian noise of this deviation. One example moves `moved` of them, by an L2 norm of 1."""
        grid = Grid.for_sum(moved, 1.0, noise_multiplier)
        cells = np.floor(totals * float(grid.cells_per_unit))
        return (cells + self.noise(totals.size).reshape(totals.shape)) * float(grid.cell)

    def poisson_sample(self, length: int, rate: float, purpose: str = "sampling") -> np.ndarray:
        """Return sorted indices, each present independently with probability `rate`. The gaps between are drawn."""
        if rate == 1:
            return np.arange(length)
        random_bytes, expected = self._stream(purpose), length * rate
        found = [np.array([-1.0])]
        while found[-1][-1] < length:
            chances = uniform(random_bytes, int(expected + 4 * math.sqrt(expected)) + 8)
            skipped = np.floor(np.log(chances) / math.log1p(-rate))
            found.append(found[-1][-1] + np.cumsum(skipped + 1))
        indices = np.concatenate(found[1:])
        return indices[indices < length].astype(np.int64)

    def microbatch_ids(self, examples: int, microbatches: int) -> np.ndarray:
        """Return a microbatch for each example, independently, so that adding an example moves no other."""
        return self._below(microbatches, examples, "microbatches").astype(np.int32)

    def example_seeds(self, examples: int) -> np.ndarray:
        """Return seeds for dropout and its like, of shape (examples, 2).

        Masks go by place in the batch. Were they known, one more example would change the gradients of those after it.
        """
        return self._below(2**31, 2 * examples, "layers").reshape(examples, 2)

    def _below(self, limit: int, count: int, purpose: str) -> np.ndarray:
        return (self._stream(purpose)(8 * count).view(np.uint64) % np.uint64(limit)).astype(np.int64)

    def _stream(self, purpose: str) -> RandomBytes:
        if self.seed is None and purpose != "noise":  # For a few bytes, making a cipher takes longer.
            return lambda count: np.frombuffer(os.urandom(count), np.uint8)
        encryptor = Cipher(algorithms.AES(self._new_key(purpose)), modes.CTR(bytes(16))).encryptor()
        return lambda count: np.frombuffer(encryptor.update(bytes(count)), np.uint8)

    def _new_key(self, purpose: str) -> bytes:
        if self.seed is None:
            return os.urandom(32)
        self._keys_made[purpose] += 1
        return hashlib.sha256(f"{self.seed} {purpose} {self._keys_made[purpose]}".encode()).digest()
