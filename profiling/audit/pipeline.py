"""What a check may ask of a loader, whatever its library."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dsource.nest import Element
from dsource.pipeline.lengths import Length, length_of
from dsource.pipeline.randomness import BakedDraws
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.epoch import Epoch, Keeping

ReadEpochs = Callable[[Iterable[Element]], list[Epoch]]


class UnreadableError(Exception):
    """The pipeline cannot be read within the memory allowed. The message says why."""


@dataclass(frozen=True)
class Forecast:
    """What a cache or a shuffle buffer will hold."""

    stage: Stage
    count: float  # elements; infinite for endless data
    element_bytes: float
    exact: bool  # otherwise there may be more elements
    tensor_bytes = 64  # less than TensorFlow really spends on each tensor
    slot_bytes = 24  # what it spends on each slot of a shuffle buffer

    @property
    def bytes(self) -> float:
        slots = max(self.stage.arguments.get("buffer_size", 0), 0)
        return self.count * (self.element_bytes + self.tensor_bytes) + slots * self.slot_bytes


@dataclass(frozen=True)
class Plan:
    """What becomes of a cache or a shuffle buffer in the copy that is read."""

    is_cut: bool = False  # a shuffle then gets `buffer_size`, and a store is left out
    buffer_size: int = 0
    distortion: str | None = None  # how that alters the order of the examples
    stored_bytes: float = 0  # they stay after reading
    buffered_bytes: float = 0  # they are held while reading


@dataclass
class Budget:
    """What all modes share, so that their caches draw on one allowance and a shuffle that two use keeps one order."""

    allowance: int
    copies: dict[Any, Any] = field(default_factory=dict)  # by the library's object, as are the plans
    plans: dict[object, Plan] = field(default_factory=dict)


@dataclass(frozen=True)
class Variation:
    """What a map did when it was given each of `tried` elements twice."""

    changed: int
    tried: int

    def __str__(self) -> str:
        return f"given the same input twice, it changed {self.changed:,} of {self.tried:,}"


@dataclass(frozen=True)
class Variant:
    """The pipeline with some maps left out, in which an example is recognized despite augmentation or rescaling."""

    batches: Iterable[Element]
    epochs: list[Epoch]
    before: Stage  # the first map that is left out
    has_content: bool  # otherwise its examples are only indices or names


class Pipeline:
    """A loader that cannot be seen into, so each answer is "none" or "unknown". A frontend's subclass knows more."""

    shows_stages = False
    distortion: str | None = None  # how the copy that is read orders the examples otherwise than the original

    def __init__(self, root: Stage) -> None:
        self.root = root

    # What the graph shows.

    @functools.cached_property
    def baked(self) -> dict[Stage, BakedDraws]:
        """The stages whose function called NumPy's or Python's generators while it was traced."""
        return {}

    @functools.cached_property
    def shared_stores(self) -> list[Stage]:
        """The stores that are read only in part here, but that some other pipeline reads too."""
        return []

    def augments(self, stage: Stage) -> bool:
        """Return whether a map draws fresh numbers that alter real features."""
        return stage.effects.draws and self.draws_alter_data(stage)

    def augments_from_seed(self, stage: Stage) -> bool:
        """Return whether a map alters real features by draws whose seed is a constant or comes with the element."""
        return stage.effects.draws_from_seed and not stage.effects.uses_state and self.draws_alter_data(stage)

    def draws_alter_data(self, stage: Stage) -> bool:
        return False

    def shuffles_in_function(self, stage: Stage) -> bool:
        return stage.effects.shuffles_inside or stage.effects.permutes

    def is_fixed_transform(self, stage: Stage, held_out: "Pipeline | None") -> bool:
        """Return whether a map's seeded draws are preprocessing, such as a projection that eval applies too."""
        return False

    def cuts_windows(self, batch: Stage) -> bool:
        """Return whether it batches one stream of tokens or readings into sequences, which are examples."""
        return False

    def forecast(self, stage: Stage, *, may_read: bool = False) -> Forecast | None:
        return None

    # What takes reading.

    def fit_copy(self) -> None:
        """Make `inputs.batches` a copy that fits the memory and time allowed, or raise UnreadableError."""

    def length(self, stage: Stage) -> Length:
        return length_of(stage)

    def was_held_whole(self, stage: Stage) -> bool:
        """Return whether the copy that is read has this cache or buffer at its full size."""
        return True

    @functools.cached_property
    def varying(self) -> dict[Stage, Variation | None]:
        """The maps that augment afresh on each call. Those that have the ops, but were not tried, map to None."""
        return {stage: None for stage in maps(self.root) if self.augments(stage)}

    def read_at(
        self, stage: Stage, most: int | None = None, *, unshuffled: bool = False, keeping: Keeping = "nothing"
    ) -> Epoch | None:
        """Return one pass over what `stage` yields."""
        return None

    def without_augmentation(self, read: ReadEpochs) -> Variant | None:
        return None

    def without_preprocessing(self, read: ReadEpochs) -> Variant | None:
        """Return the examples as early as they can be told apart."""
        return None


def maps(root: Stage) -> list[Stage]:
    """Return the maps, those inside an interleave or flat_map included."""
    found = []
    for stage in root.data_stages():
        if stage.inner:
            found += maps(stage.inner)
        elif stage.kind == "map" and stage.function:
            found.append(stage)
    return found


def splits(root: Stage) -> list[Stage]:
    return [stage for stage in root.data_stages() if stage.traits.splits]


def unfinished_stores(root: Stage) -> list[Stage]:
    return [stage for stage in root.data_stages() if stage.traits.stores and not stage.is_finished]


def named(stage: Stage) -> str:
    return f"`{stage.label}`"


def located(stage: Stage) -> str:
    return stage.located(quote="`")
