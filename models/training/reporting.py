"""What a run shows: a bar and a line for each epoch, and its result as JSON and as text."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Mapping

import keras
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.keras_compat import Logs
from dsource.models.training.checkpoints import SCHEMA, Epoch
from dsource.models.training.compiling import learning_rate
from dsource.models.training.settings import Settings
from dsource.models.training.statement import Privacy, format_epsilon
from dsource.units import format_ms

_ON_THE_BAR = ["loss", "accuracy"]


class Progress(keras.callbacks.Callback):
    """Draws a bar for each epoch, then hands its record to `keep` and prints it."""

    def __init__(self, epochs: int, steps: int | None, keep: Callable[[Epoch], None], *, shows_loss: bool) -> None:
        super().__init__()
        self._epochs, self._steps, self._keep = epochs, steps, keep
        self._hidden = () if shows_loss else ("loss", "val_loss")
        self._bar = tqdm(disable=True)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._title = f"Epoch {epoch + 1}/{self._epochs}"
        total = self._steps or self.params.get("steps")
        self._bar = tqdm(desc=self._title, total=total, unit="step", leave=False, disable=None, file=sys.stderr)
        self._start = time.perf_counter()
        self._done, self._step_ms = 0, math.nan

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        now, done = time.perf_counter(), batch + 1
        if not self._done:
            self._first_done, self._first_end = done, now
        else:
            self._step_ms = 1000 * (now - self._first_end) / (done - self._first_done)
            shown = {name: logs[name] for name in _ON_THE_BAR if name in logs and name not in self._hidden}
            self._bar.set_postfix_str(f"{format_ms(self._step_ms)}/step, {_format_metrics(shown, ', ')}", refresh=False)
        self._bar.update(done - self._done)
        self._done = done

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.close()
        if not self._done:
            raise no_batches_error(epoch + 1)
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
        pace = f"{record.seconds:.1f} s"
        if record.step_ms:
            pace += f", {format_ms(record.step_ms)}/step"
        print(f"{self._title}  {pace}  {_format_metrics(record.metrics)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


def no_batches_error(epoch: int) -> DsourceError:
    return DsourceError(
        f"The data gave no batches in epoch {epoch}. "
        "If it is a generator, which can be read only once, give the function that makes it."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    kind: str = "train"
    settings: Settings
    resumed_after_epoch: int | None
    history: list[Epoch]
    metrics: dict[str, float | None]  # of the last epoch
    privacy: Privacy | None
    model_file: str | None

    def publishable(self) -> "Result":
        history = [epoch.publishable() for epoch in self.history]
        return dataclasses.replace(self, history=history, metrics=history[-1].metrics)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def to_text(self) -> str:
        metrics = {name: value for name, value in self.metrics.items() if name != "epsilon"}
        lines = [f"After epoch {self.history[-1].epoch}: {_format_metrics(metrics, ', ')}".removesuffix(": ")]
        if self.privacy:
            lines.append(self.privacy.text())
        if self.model_file:
            lines.append(f"Saved {self.model_file}")
        else:
            lines.append("Nothing was saved: --output FOLDER keeps a run.")
        return "\n".join(lines)


def _format_metrics(metrics: Mapping[str, float | None], separator: str = "  ") -> str:
    return separator.join(f"{name} {_format_number(name, value)}" for name, value in metrics.items())


def _format_number(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name == "epsilon":
        return format_epsilon(value)
    return f"{value:.4g}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
