"""What the command line hands to training and to scoring."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from dsource.inputs import Source
from dsource.keras_compat import Config

if TYPE_CHECKING:
    import keras

Say = Callable[[str], None]
LoadObject = Callable[[str], object]


class Target(Protocol):
    @property
    def source(self) -> Source: ...
    @property
    def model(self) -> "keras.Model | None": ...
    @property
    def batch_size(self) -> int | None: ...
    @property
    def fit_options(self) -> Config: ...
