"""Reading batches as training would: with a step after each."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dsource.elements import peek
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.watchdog import Pulse, supervised

# From batches to an iterable that takes a step on each.
Consume = Callable[..., Iterable[Any]]
_STEP_SECONDS = 0.3


@dataclass(frozen=True)
class Trainer:
    consumer: Consumer
    step_ms: float
    prepare_thread: Callable[[], None] = lambda: None

    @property
    def is_model(self) -> bool:
        return self.consumer.backend is not None

    def consume(self, batches: Iterable[Any], prepare: Callable[[Any], Any] = lambda batch: batch) -> Iterator[None]:
        """`prepare` counts as a part of the step."""
        self.prepare_thread()
        for batch in self.consumer.feed(batches):
            self.consumer.step(prepare(batch))
            yield


@contextlib.contextmanager
def model_trainer(model: Any, batches: Iterable[Any], mode: Any, device: str, timeout: float) -> Iterator[Trainer]:
    """The model, with its step compiled. After the block it is as it was."""
    from dsource.profiling.consumers.keras_model import consumer_for, settings_of_this_thread

    consumer = consumer_for(model, mode, device)

    def time_step(pulse: Pulse) -> float:
        batch = consumer.on_host(peek(batches)[0])
        times: list[float] = []
        with pulse.working():
            while len(times) < 3 or sum(times[1:]) < _STEP_SECONDS:
                start = time.perf_counter()
                try:
                    consumer.step(batch)
                except Exception as error:
                    raise DsourceError(f"The model cannot take a step on this data. {summary(error)}") from error
                consumer.synchronize()
                times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) * 1000

    with consumer.borrowing():
        yield Trainer(consumer, supervised(time_step, timeout=timeout), settings_of_this_thread())
