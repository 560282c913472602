"""Telling a wait that leaves the device idle from one that overlaps with the step before it."""

import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

# A probe gives up the overlap of one step. The gap between probes grows to this, which keeps their cost under 1%.
_LONGEST_GAP = 128
_GAP_GROWTH = 1.5


class Overlap:
    """Follows a backend that returns from a step before the device has run it.

    A step that has finished before a wait, or still runs after it, settles the matter. For one that finishes
    during the wait, the moment is worked out from the length of a step, which a few probes time by waiting for it.
    A thread that watched for that moment would be late whenever the pipeline holds Python's lock.
    """

    def __init__(self, latest: Callable[[], Any], clock: Callable[[], float]) -> None:
        self._latest = latest  # an array that the last step produces, or None
        self._clock = clock
        self._running: Any = None
        self._lengths: deque[float] = deque(maxlen=5)
        self._length = 0.0
        self._busy_until = 0.0
        self._was_idle = True
        self._since_probe, self._gap = 0, 1.0
        self._held = 0.0

    def dispatched(self, now: float) -> None:
        """Note that the host has handed over a step."""
        self._running = self._latest()
        self._since_probe += 1
        self._held = 0.0
        if self._was_idle and self._since_probe >= self._gap:
            self.finish()
            self._held = self._clock() - now
            self._lengths.append(self._held)
            self._length = statistics.median(self._lengths)
            self._since_probe, self._gap = 0, min(_LONGEST_GAP, self._gap * _GAP_GROWTH)
        else:
            self._busy_until = max(self._busy_until, now) + self._length
            self._was_idle = False
            self._look(now)

    def split(self, start: float, end: float) -> tuple[float, float]:
        """Of a wait, the time in which the device was idle, and the time that only a probe kept from overlapping."""
        if self._running is None:
            lost = min(self._held, end - start)
            self._held -= lost
            return end - start - lost, lost
        self._look(end)
        return max(0.0, end - max(start, self._busy_until)), 0.0

    def finish(self) -> None:
        """Wait for the device."""
        if (result := self._latest()) is not None:
            result.block_until_ready()
        self.forget()

    def forget(self) -> None:
        """Start afresh, with an idle device."""
        self._running, self._was_idle, self._busy_until, self._held = None, True, 0.0, 0.0

    def _look(self, now: float) -> None:
        if self._running is None or self._running.is_ready():
            self._running, self._was_idle = None, True
            self._busy_until = min(self._busy_until, now)
        else:
            self._busy_until = max(self._busy_until, now)


def latest_jax_result(model: Any) -> Any:
    """An output of the last step. Keras keeps the state of a JAX model here during an epoch."""
    state = getattr(model, "_jax_state", None) or {}
    return next((arrays[0] for arrays in state.values() if arrays and not arrays[0].is_deleted()), None)
