"""Telling a wait that leaves the device idle from one that overlaps with the step before it."""

import statistics
from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import keras

from dsource import keras_compat
from dsource.nest import Element

if TYPE_CHECKING:
    import torch

# A probe gives up the overlap of one step. The gap between probes grows to this, which keeps their cost under 1%.
_LONGEST_GAP = 128
_GAP_GROWTH = 1.5


class Overlap:
    """Follows a backend that returns from a step before the device has run it.

    A step that has finished before a wait, or still runs after it, settles the matter. For one that finishes
    during the wait, the moment is worked out from the length of a step, which a few probes time by waiting for it.
    A thread that watched for that moment would be late whenever the pipeline holds Python's lock.
    """

    def __init__(self, latest_result: Callable[[], Element], clock: Callable[[], float]) -> None:
        self._latest_result = latest_result  # an array that the last step produces, or None
        self._clock = clock
        self._running: Element = None  # that array, until it is seen to be ready
        self._probed_seconds: deque[float] = deque(maxlen=5)
        self._step_seconds = 0.0
        self._busy_until = 0.0
        self._was_idle = True
        self._steps_since_probe, self._probe_gap = 0, 1.0
        self._held = 0.0  # for how long the last probe held the host back

    def dispatched(self, now: float) -> None:
        """Note that the host has handed over a step."""
        self._running = self._latest_result()
        self._steps_since_probe += 1
        self._held = 0.0
        if self._was_idle and self._steps_since_probe >= self._probe_gap:
            self.finish()
            self._held = self._clock() - now
            self._probed_seconds.append(self._held)
            self._step_seconds = statistics.median(self._probed_seconds)
            self._steps_since_probe, self._probe_gap = 0, min(_LONGEST_GAP, self._probe_gap * _GAP_GROWTH)
        else:
            self._busy_until = max(self._busy_until, now) + self._step_seconds
            self._was_idle = False
            self._check_device(now)

    def split(self, start: float, end: float) -> tuple[float, float]:
        """Return the part of a wait in which the device was idle, and the part that only a probe kept from overlap."""
        if self._running is None:
            lost = min(self._held, end - start)
            self._held -= lost
            return end - start - lost, lost
        self._check_device(end)
        return max(0.0, end - max(start, self._busy_until)), 0.0

    def finish(self) -> None:
        """Wait for the device."""
        result = self._latest_result()
        if result is not None:
            result.block_until_ready()
        self.forget()

    def forget(self) -> None:
        """Start afresh, with an idle device."""
        self._running, self._was_idle, self._busy_until, self._held = None, True, 0.0, 0.0

    def _check_device(self, now: float) -> None:
        if self._running is None or self._running.is_ready():
            self._running, self._was_idle = None, True
            self._busy_until = min(self._busy_until, now)
        else:
            self._busy_until = max(self._busy_until, now)


def latest_jax_result(model: keras.Model) -> Element:
    """Return an array that the last step produces, or None."""
    for arrays in keras_compat.jax_state_in_fit(model).values():
        if arrays and not arrays[0].is_deleted():
            return arrays[0]
    return None


def torch_accelerators(model: keras.Model) -> "set[torch.device]":
    """Return the devices, other than the CPU, that hold a PyTorch model's weights."""
    return {parameter.device for parameter in model.parameters() if parameter.device.type != "cpu"}


class QueuedCudaWork:
    """All that PyTorch has queued on these GPUs so far, with the two methods of a JAX array that `Overlap` calls."""

    def __init__(self, devices: "Collection[torch.device]") -> None:
        import torch

        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def block_until_ready(self) -> None:
        for event in self._events:
            event.synchronize()
