"""Reading data within limits on examples, time and memory."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import psutil

from dsource.profiling.audit.epoch import Epoch, Limit
from dsource.profiling.audit.machine import allowance

_MEMORY_POLL_SECONDS = 0.05


@dataclass
class Reader:
    max_examples: int
    duration: float
    timeout: float
    pulse: Callable[[], None]
    on_examples: Callable[[int], object] = int
    allowance: int = field(default_factory=allowance)
    baseline: int = field(default_factory=lambda: psutil.Process().memory_info().rss)

    def read(self, data: Iterable[Any], *, batched: bool, most: int | None = None) -> Epoch:
        """One pass. The clock starts at the first element, since a shuffle buffer must fill before anything comes."""
        epoch = Epoch(batched=batched)
        epoch.limit = self._fill(epoch, data, min(most or self.max_examples, self.max_examples))
        epoch.flush()
        self.pulse()
        return epoch

    def _fill(self, epoch: Epoch, data: Iterable[Any], most: int) -> Limit | None:
        process = psutil.Process()
        started = polled = ceiling = 0.0
        for element in data:
            self.pulse()
            now = time.monotonic()
            if not started:
                # For what could not be forecast, such as a generator's cache. Every pass gets a little room.
                started = now
                ceiling = max(self.baseline + 1.25 * self.allowance, process.memory_info().rss + self.allowance / 8)
            # Limits apply once there is another element, so that data which ends at a limit counts as read in full.
            if epoch.count >= most:
                return "examples"
            if now - started > self.duration:
                return "time"
            if now - polled > _MEMORY_POLL_SECONDS:
                polled = now
                if process.memory_info().rss > ceiling:
                    return "memory"
            before = epoch.count
            epoch.add(element)
            self.on_examples(epoch.count - before)
        return None
