"""How one step turns per-example gradients into an update. A backend follows the recipe and decides nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import keras
import numpy as np

from dsource.errors import DsourceError
from dsource.models.step.clipping import Clipping
from dsource.models.step.noise import Grid


class SecretDraws(Protocol):
    """The random numbers of a private step. A backend uses each draw in one step at most, and saves none."""

    def noise(self, size: int) -> np.ndarray: ...

    def microbatch_ids(self, examples: int, microbatches: int) -> np.ndarray: ...

    def example_seeds(self, examples: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Recipe:
    """Clip the gradient of each example, or of each run of neighbours, and average over the examples."""

    clip_norm: float | None
    microbatches: int | None

    @property
    def denominator(self) -> int | None:
        """What the sum is divided by. None stands for the number of examples."""
        return None

    @property
    def size_multiple(self) -> int | None:
        """A batch may be padded to a multiple of this, with fillers that are left out of the sum after clipping."""
        return None

    @property
    def clipping(self) -> Clipping:
        return Clipping(self.clip_norm)


@dataclass(frozen=True)
class PrivateRecipe(Recipe):
    """Clip, sum, add noise, and divide by a number that does not depend on the sample.

    Microbatches and the layers' seeds come from `draws`. Layers update their state from a blank example.
    """

    clip_norm: float
    draws: SecretDraws
    noise_multiplier: Callable[[], float]
    """Read at every step, so that changing it compiles nothing."""
    expected_size: int | None = None
    """Of a Poisson batch. None for a batch that the caller made."""
    has_groups: bool = False
    """Whether batches are `Grouped`. The expected size then counts groups."""

    @property
    def clipping(self) -> Clipping:
        return Clipping(self.clip_norm, is_strict=True, weigh_by_size=False)

    @property
    def denominator(self) -> int | None:
        return self.microbatches or self.expected_size

    @property
    def size_multiple(self) -> int | None:
        """Padding to a multiple of about sqrt(expected_size) leaves only a few batch sizes to compile for."""
        if self.microbatches or self.has_groups or not self.expected_size:
            return None
        return 2 ** int(math.log2(self.expected_size) / 2)

    @property
    def terms(self) -> int:
        """About how many gradients a sum has. An empty microbatch adds nothing."""
        return min(filter(None, [self.microbatches, self.expected_size]), default=0)

    def grid(self, size: int) -> Grid:
        return Grid.for_sum(size, self.clip_norm, self.noise_multiplier(), self.terms)

    def noise(self, size: int) -> np.ndarray:
        """Return new noise, in the grid's cells."""
        if not self.noise_multiplier():
            return np.zeros(size, np.float32)
        return self.draws.noise(size)

    def check_network(self, variables: Sequence[keras.Variable], data_updated_layers: Sequence[str]) -> None:
        """Refuse a network through which an example could get past the clipping or the noise."""
        if not variables:
            raise DsourceError("The network has no trainable weights.")
        for variable in variables:
            if variable.dtype in ("float16", "bfloat16"):
                raise DsourceError(
                    f"{variable.path!r} is {variable.dtype}, in which rounding the sum lets one example move it by "
                    f"more than clip_norm. Use the dtype policy mixed_{variable.dtype}, which keeps the weights in "
                    "float32."
                )
        if data_updated_layers:
            raise DsourceError(
                f"{', '.join(map(repr, data_updated_layers))} updates its state from the data, without clipping or "
                "noise. Remove it, or freeze it with trainable=False if that stops the updates."
            )
