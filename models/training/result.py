"""What a run reports, as JSON and as text."""

import dataclasses
import json
import math
from typing import Any

from dsource.models.training.checkpoints import SCHEMA, Epoch
from dsource.models.training.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy:
    epsilon: float | None
    delta: float
    noise_multiplier: float | None
    no_guarantee: str | None
    """Why `epsilon` is None."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    kind: str = "train"
    settings: Settings
    resumed_after_epoch: int | None
    history: list[Epoch]
    metrics: dict[str, float | None]
    """Those of the last epoch."""
    privacy: Privacy | None
    model_file: str | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def to_text(self) -> str:
        metrics = {name: value for name, value in self.metrics.items() if name != "epsilon"}
        lines = [f"After epoch {self.history[-1].epoch}: {format_metrics(metrics, ', ')}"]
        if self.privacy and self.privacy.epsilon is None:
            lines.append(f"No privacy guarantee: {self.privacy.no_guarantee}")
        elif self.privacy:
            spent = format_metrics({"epsilon": self.privacy.epsilon})
            lines.append(f"The weights are private with {spent} at delta {self.privacy.delta:g}. The metrics are not.")
        lines.append(
            f"Saved {self.model_file}" if self.model_file else "Nothing was saved: --output FOLDER keeps a run."
        )
        return "\n".join(lines)


def format_metrics(metrics: dict[str, Any], separator: str = "  ") -> str:
    return separator.join(f"{name} {_number(name, value)}" for name, value in metrics.items())


def _number(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    # Rounding down would claim more privacy than there is.
    return f"{math.ceil(value * 1000) / 1000:.3f}" if name == "epsilon" else f"{value:.4g}"
