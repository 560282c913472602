"""What a report says of a loop that is not dsource's: its line, and the accelerator on which it has trained."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dsource.elements import is_a, to_array
from dsource.nest import Batch, Element
from dsource.profiling.consumers.base import StepTaker
from dsource.profiling.consumers.devices import UTILIZATION_SECONDS, gpu_counters
from dsource.profiling.consumers.frameworks import Framework, started
from dsource.profiling.measure.analysis import Samples
from dsource.profiling.measure.timing import Timings
from dsource.profiling.rehearsal.batches import map_arrays
from dsource.profiling.rehearsal.read_ahead import HeldBatches
from dsource.usercode import Line

_COPIES, _READINGS = 5, 4


class LoopDevice(StepTaker):
    """Make it once the loop has taken some steps. Without an accelerator, it has nothing to measure."""

    def __init__(self) -> None:
        self.framework: Framework | None = None
        self._peak: int | None = None
        self._gpu_name: str | None = None
        self._utilizations: list[float] = []
        self._next_reading: float | None = None
        in_use = [(framework, device) for framework in started() for device in framework.accelerators_in_use()]
        if in_use:
            framework, device = in_use[0]
            self.framework, self.backend, self.device = framework, framework.name, device
            self.has_own_memory, self.prefetch_advice = True, framework.prefetch_advice
            self._peak = framework.peak_bytes(device)  # Now, since batches that dsource holds later would add to it.

    def name_after(self, line: Line | None) -> None:
        self.name = f"the loop at {Path(line.file).name}:{line.number}" if line else "the script's loop"

    def peak_bytes(self) -> int | None:
        return self._peak

    def reading_utilization(self, batches: HeldBatches) -> Iterator[Element]:
        """Serve batches as they come, until the GPU's utilization is known. It may be called again in the next pass."""
        with gpu_counters(self.backend, self.device) as counters:
            if counters is None:
                return
            self._gpu_name, utilization = counters
            if self._next_reading is None:
                self._next_reading = time.perf_counter() + UTILIZATION_SECONDS
            while len(self._utilizations) < _READINGS and (batches.held or batches.read()):
                yield batches.held.popleft()
                if time.perf_counter() >= self._next_reading:
                    self._utilizations.append(utilization())
                    self._next_reading += UTILIZATION_SECONDS / _READINGS

    def timings(self, samples: Samples, batch: Batch = None) -> Timings:
        """Return the samples with the device's figures. `batch` is one of the loop's, as its loader gave it."""
        utilization = statistics.fmean(self._utilizations) if self._utilizations else None
        return Timings(samples, self._time_copy(batch), device_name=self._gpu_name, utilization=utilization)

    def _time_copy(self, batch: Batch) -> float | None:
        """Return the seconds that the batch takes to reach the device, or None if its loader has put it there."""
        if self.framework is None or self.device is None:
            return None
        leaves: list[Element] = []
        map_arrays(leaves.append, batch)
        arrays = [_sendable(leaf, self.framework) for leaf in leaves if _are_numbers_on_host(leaf)]
        if not arrays:
            return None
        self.framework.wait()
        times = []
        for _ in range(_COPIES):
            start = time.perf_counter()
            self.framework.send(arrays, self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def _sendable(leaf: Element, framework: Framework) -> Element:
    if is_a(leaf, framework.name, "Tensor"):  # As it is, since it may be pinned.
        return leaf
    return to_array(leaf)


def _are_numbers_on_host(leaf: Any) -> bool:
    if is_a(leaf, "torch", "Tensor"):
        return leaf.is_cpu
    if is_a(leaf, "tensorflow", "EagerTensor"):
        return "CPU" in leaf.backing_device and leaf.dtype.is_numeric
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
