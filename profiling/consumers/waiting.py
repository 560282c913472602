"""A stand-in for an accelerator."""

import time
from typing import Any

from dsource.profiling.consumers.base import Consumer
from dsource.units import format_ms


class WaitingConsumer(Consumer):
    """Takes a fixed time for each step, and no CPU."""

    def __init__(self, seconds: float) -> None:
        self.name = f"a {format_ms(seconds * 1000)} step"
        self._seconds = seconds

    def step(self, batch: Any) -> None:
        time.sleep(self._seconds)
