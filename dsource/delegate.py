"""Sources that stand for other sources."""

import abc
import os
from collections.abc import Sequence
from typing import Any

from dsource.modes import Mode
from dsource.source import DataSource


class Delegate(DataSource):
    """Hands every call to the source that `resolve` picks for the mode."""

    @abc.abstractmethod
    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        """The source, and which of its own modes to read. `anew` asks for a freshly built one."""

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size, anew=True)
        return source.get_inputs(mode, batch_size)

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.get_input_spec(mode, batch_size)

    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.get_dummy_inputs(mode, batch_size)

    def get_epoch_length(self, mode: Mode | str) -> int | None:
        source, mode = self.resolve(Mode(mode))
        return source.get_epoch_length(mode)

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        source, mode = self.resolve(Mode(mode))
        return source.get_examples(mode, indices)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str] | None:
        source, mode = self.resolve(Mode(mode))
        return source.get_example_ids(mode)

    def feature_vis(self, features: Any) -> Any:
        return self.resolve(Mode.TRAIN)[0].feature_vis(features)

    def label_vis(self, label: Any) -> Any:
        return self.resolve(Mode.TRAIN)[0].label_vis(label)

    def input_vis(self, features: Any, labels: Any = None) -> Any:
        return self.resolve(Mode.TRAIN)[0].input_vis(features, labels)

    def vis_inputs(
        self,
        mode: Mode | str = "train",
        batch_size: int | None = None,
        *,
        count: int = 16,
        path: str | os.PathLike[str] | None = None,
    ) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.vis_inputs(mode, batch_size, count=count, path=path)

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        source, mode = self.resolve(mode, batch_size)
        return source._is_batched(mode, batch_size, data)

    def _declared_spec(self, mode: Mode, batch_size: int | None) -> Any:
        source, mode = self.resolve(mode, batch_size)
        return source._declared_spec(mode, batch_size)


class WithValidation(Delegate):
    """Two sources, the second of which is the eval mode."""

    def __init__(self, train: DataSource, validation: DataSource) -> None:
        self.train, self.validation = train, validation

    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        return (self.validation, Mode.TRAIN) if mode is Mode.EVAL else (self.train, mode)
