"""Showing a run as it goes, and keeping each epoch."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.models.training.checkpoints import Epoch
from dsource.models.training.compiling import learning_rate
from dsource.models.training.result import format_metrics
from dsource.units import format_ms


class Progress(keras.callbacks.Callback):
    """Draws a bar for each epoch, then hands its record to `keep` and prints it."""

    def __init__(
        self, epochs: int, steps: int | None, keep: Callable[[Epoch], None], hidden: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._epochs, self._steps, self._keep, self._hidden = epochs, steps, keep, hidden
        self._bar: tqdm | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self._epochs}"
        self._bar = tqdm(
            desc=self._title,
            total=self._steps or self.params.get("steps"),
            unit="step",
            leave=False,
            disable=None,
            file=sys.stderr,
        )
        self._start = time.perf_counter()
        self._first_end: tuple[int, float] | None = None
        self._done, self._step_ms = 0, math.nan

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        assert self._bar is not None
        now, done = time.perf_counter(), batch + 1
        if self._first_end is None:
            self._first_end = done, now
        else:
            self._step_ms = 1000 * (now - self._first_end[1]) / (done - self._first_end[0])
            shown = {name: logs[name] for name in ("loss", "accuracy") if name in logs and name not in self._hidden}
            self._bar.set_postfix_str(f"{format_ms(self._step_ms)}/step, {format_metrics(shown, ', ')}", refresh=False)
        self._bar.update(done - self._done)
        self._done = done

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.close()
        if not self._done:
            raise DsourceError(
                f"The data gave no batches in epoch {epoch + 1}. "
                "If it is a generator, which can be read only once, give the function that makes it."
            )
        self._steps = self._done
        numbers = {name: float(value) for name, value in logs.items() if isinstance(value, int | float)}
        record = Epoch(
            epoch=epoch + 1,
            steps=self._done,
            seconds=time.perf_counter() - self._start,
            step_ms=_finite(self._step_ms),
            learning_rate=learning_rate(self.model.optimizer),
            metrics={name: _finite(value) for name, value in numbers.items() if name not in self._hidden},
        )
        self._keep(record)
        pace = f"{record.seconds:.1f} s" + (f", {format_ms(record.step_ms)}/step" if record.step_ms else "")
        print(f"{self._title}  {pace}  {format_metrics(record.metrics)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
