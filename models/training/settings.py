"""The choices that make up a training run. None means that the user left one open."""

import dataclasses
from typing import Self

from dsource.errors import DsourceError

DEFAULT_EPOCHS = 5
DEFAULT_BATCH_SIZE = 128
DEFAULT_DELTA = 1e-5
NOT_PRIVATE = (
    "Private training draws its own batches, which its guarantee rests on, so it cannot read from the tf.data "
    "service. Leave out --service and --workers."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `dsource train`. They are saved with a run, so a new one needs a default."""

    model: str | None = None
    widths: tuple[int, ...] | None = None
    activation: str | None = None
    loss: str | None = None
    method: str | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    lr: float | None = None
    momentum: float | None = None
    batch_size: int | None = None
    microbatches: int | None = None
    clip_norm: float | None = None
    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    devices: int | None = None
    seed: int | None = None

    @property
    def is_private(self) -> bool:
        return self.noise_multiplier is not None or self.epsilon is not None

    def over(self, defaults: Self) -> Self:
        """Return these settings, with what they leave open taken from `defaults`."""
        return dataclasses.replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})

    def continuing(self, earlier: Self) -> Self:
        """Return these settings over those of the run that they resume."""
        merged = self.over(earlier)
        if self.is_private:  # Either kind of noise replaces the other.
            merged = dataclasses.replace(merged, noise_multiplier=self.noise_multiplier, epsilon=self.epsilon)
        # A file may have moved, and its weights are checked when they load.
        is_reference = {earlier.model, merged.model} & {"mlp", "lenet5"}
        for name in ("model", "widths", "activation"):
            if is_reference and getattr(merged, name) != getattr(earlier, name):
                raise DsourceError(
                    f"{flag(name)} cannot change when a run is resumed. Leave it out, or start a new run."
                )
        if merged.is_private and not earlier.is_private:
            raise DsourceError(
                "This run's earlier epochs had no noise, so no epsilon would hold for it. Start a new run."
            )
        return merged

    def check(self) -> None:
        for name in ("microbatches", "noise_multiplier", "epsilon"):
            if getattr(self, name) is not None and self.clip_norm is None:
                raise DsourceError(f"{flag(name)} needs clipping. Add --clip-norm, such as --clip-norm 1.")
        if self.delta is not None and not self.is_private:
            raise DsourceError("--delta belongs to private training. Add --noise-multiplier or --epsilon.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
