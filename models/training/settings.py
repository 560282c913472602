"""The choices that make up a training run. None means that the user left one open."""

import ast
import dataclasses
import shlex
from pathlib import Path
from typing import Any, Self

from dsource.errors import DsourceError
from dsource.models.networks import REFERENCE_NETWORKS

DEFAULT_EPOCHS = 5
DEFAULT_BATCH_SIZE = 128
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
    privacy_unit: str | None = None
    public_statistics: bool | None = None
    devices: int | None = None
    seed: int | None = None

    @property
    def is_private(self) -> bool:
        return self.noise_multiplier is not None or self.epsilon is not None

    @property
    def shapes_mlp(self) -> bool:
        return self.widths is not None or self.activation is not None

    def over(self, defaults: Self) -> Self:
        """Return these settings, with what they leave open taken from `defaults`."""
        return dataclasses.replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})

    def continuing(self, earlier: Self) -> Self:
        """Return these settings over those of the run that they resume."""
        merged = self.over(earlier)
        if self.is_private:  # Either kind of noise replaces the other.
            merged = dataclasses.replace(merged, noise_multiplier=self.noise_multiplier, epsilon=self.epsilon)
        # A file may have moved, and its weights are checked when they load.
        is_reference = {earlier.model, merged.model} & set(REFERENCE_NETWORKS)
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
        if self.microbatches is not None and self.clip_norm is None and not self.is_private:
            raise DsourceError("--microbatches needs clipping. Add --clip-norm, such as --clip-norm 1.")
        for name in ("delta", "privacy_unit", "public_statistics"):
            if getattr(self, name) is not None and not self.is_private:
                raise DsourceError(f"{flag(name)} belongs to private training. Add --noise-multiplier or --epsilon.")


@dataclasses.dataclass(frozen=True)
class StoredSpec:
    shape: tuple[int | None, ...]
    class_names: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunData:
    """How a run's data is opened, and what it was like."""

    target: str
    is_data_path: bool = False
    options: dict[str, str] = dataclasses.field(default_factory=dict)  # those of --set, as Python literals
    script_args: tuple[str, ...] = ()
    specs: dict[str, StoredSpec] = dataclasses.field(default_factory=dict)
    scales: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = dataclasses.field(default_factory=dict)
    encoding: dict[str, Any] | None = None  # A private run has this in place of `specs` and `scales`.

    @classmethod
    def given(cls, target: str, settings: dict[str, object], script_args: tuple[str, ...]) -> Self:
        """Return the data that a command line names."""
        path = Path(target).expanduser()
        is_data_path = path.exists() and path.suffix not in (".py", ".ipynb")
        # The `inf` of repr is no literal.
        options = {key: repr(value) for key, value in settings.items()}
        options |= {key: text.replace("inf", "1e999") for key, text in options.items() if text in ("inf", "-inf")}
        return cls(target=target, is_data_path=is_data_path, options=options, script_args=script_args)

    @property
    def settings(self) -> dict[str, object]:
        return {key: ast.literal_eval(text) for key, text in self.options.items()}

    def continuing(self, earlier: Self | None) -> Self:
        """Return this data with the options that it leaves open taken from a run, if that read the same kind.

        Files may have moved since, so only a script's or an object's name has to be the same.
        """
        if earlier is None:
            return self
        both_are_paths = self.is_data_path and earlier.is_data_path
        if not both_are_paths and Path(self.target).name != Path(earlier.target).name:
            return self
        script_args = self.script_args or earlier.script_args
        return dataclasses.replace(self, options=earlier.options | self.options, script_args=script_args)

    def as_arguments(self) -> str:
        words = [self.target]
        for key, value in self.settings.items():
            words += ["--set", f"{key}={value}"]
        if self.script_args:
            words += ["--", *self.script_args]
        return shlex.join(words)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
