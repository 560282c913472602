"""Waiting for the work that a framework has queued on its device."""

import sys
import time

from dsource.nest import Element

# Listing JAX's arrays takes time, so quick steps are queued in groups that last about this long.
_GROUP_SECONDS, _LARGEST_GROUP = 0.02, 64


class QueuedWork:
    """What JAX, PyTorch and TensorFlow have queued on their devices, in those of them that are imported."""

    def __init__(self) -> None:
        self._arrays: list[Element] = []
        self._group, self._steps_left = 1, 0
        self._group_started = time.perf_counter()

    def wait(self) -> None:
        """Wait until all of it is done."""
        _wait_for(_jax_arrays())
        self._arrays, self._steps_left = [], 0
        torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
        if torch and torch.cuda.is_initialized():
            for index in filter(torch.cuda.memory_allocated, range(torch.cuda.device_count())):
                torch.cuda.synchronize(index)
        elif torch and torch.backends.mps.is_available():
            torch.mps.synchronize()
        if tensorflow and tensorflow.config.get_visible_devices("GPU"):
            tensorflow.test.experimental.sync_devices()

    def keep_short(self) -> None:
        """Call it after each step. JAX would queue dozens of steps, however long each takes."""
        self._steps_left -= 1
        if self._steps_left > 0 or "jax" not in sys.modules:
            return
        earlier, self._arrays = self._arrays, _jax_arrays()
        _wait_for(earlier)
        now = time.perf_counter()
        if earlier and now - self._group_started < _GROUP_SECONDS:
            self._group = min(2 * self._group, _LARGEST_GROUP)
        elif now - self._group_started > 4 * _GROUP_SECONDS:
            self._group = max(self._group // 2, 1)
        self._steps_left, self._group_started = self._group, now


def _jax_arrays() -> list[Element]:
    jax = sys.modules.get("jax")
    return jax.live_arrays() if jax else []


def _wait_for(arrays: list[Element]) -> None:
    for array in arrays:
        if not array.is_deleted():  # A later step has taken its buffer.
            array.block_until_ready()
