"""Waiting for the work that a framework has queued on its device, and telling whether any is still running."""

import time
from collections.abc import Callable

from dsource.nest import Element
from dsource.profiling.consumers.frameworks import JAX, Framework, started

# Listing JAX's arrays takes time, so quick steps are queued in groups that last about this long.
_GROUP_SECONDS, _LARGEST_GROUP = 0.02, 64


class QueuedWork:
    """What JAX, PyTorch and TensorFlow have queued on their devices, in those of them that have started."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._counts_as_running_until = clock, 0.0
        self._arrays: list[Element] = []
        self._queues: dict[Framework, Callable[[], bool]] = {}
        self._group, self._steps_left = 1, 0
        self._group_started = time.perf_counter()

    def wait(self) -> None:
        """Wait until all of it is done."""
        for framework in started():
            framework.wait()
        self._arrays, self._steps_left = [], 0

    def finish_first_step(self) -> None:
        """Wait, so that its warming up is not the second step's. It would have hidden what the loop does next."""
        start = self._clock()
        self.wait()
        end = self._clock()
        self._counts_as_running_until = end + (end - start)

    def is_running(self) -> bool:
        """Return whether a device is at work on the steps that `watch` has seen. One other thread may ask."""
        if self._clock() < self._counts_as_running_until:
            return True
        return any(is_busy() for is_busy in self._queues.values())

    def watch(self) -> None:
        """Call it after each step, ahead of `keep_short`."""
        for framework in started():
            # JAX shows its work by the arrays that are not ready, which are new after each step.
            if framework not in self._queues or (framework is JAX and self._steps_left <= 1):
                self._queues = self._queues | {framework: framework.watch_queue()}

    def stop_watching(self) -> None:
        self._queues = {}

    def keep_short(self) -> None:
        """Call it after each step. JAX would queue dozens of steps, however long each takes."""
        self._steps_left -= 1
        if self._steps_left > 0 or not JAX.has_started():
            return
        earlier, self._arrays = self._arrays, JAX.module.live_arrays()
        JAX.wait_for(earlier)
        now = time.perf_counter()
        if earlier and now - self._group_started < _GROUP_SECONDS:
            self._group = min(2 * self._group, _LARGEST_GROUP)
        elif now - self._group_started > 4 * _GROUP_SECONDS:
            self._group = max(self._group // 2, 1)
        self._steps_left, self._group_started = self._group, now
