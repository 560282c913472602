"""What a rewrite is given, and what it hands back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dsource.profiling.reports.profile import Cause
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.sizes import Sizes

Switch = Literal["reorder", "cache_python"]
# A step with a smaller share of the time cannot give a gain worth having.
_LEAST_SHARE = 0.06
# For a stage that waits, AUTOTUNE stops near the core count.
WAITING_CALLS = (32, 128)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    plan: Step
    title: str
    edits: tuple[Edit, ...]
    swaps: tuple[tuple[Step, Step], ...]  # parts of the old plan, each with the part that must yield the same
    replayed: Step | None = None  # a part that must yield the same in every epoch
    memoryless: tuple[Step, ...] = ()  # maps whose results must not depend on their earlier calls
    needs: frozenset[Switch] = frozenset()  # the settings that must be on to apply it
    caveat: str | None = None
    needs_idle_cores: bool = False  # it only overlaps work
    overlaps_step: bool = False  # its gain shows only beside a training step


@dataclass(frozen=True)
class Opening:
    """One place where a rewrite applies. Each variant is made on demand, and must beat the best one before it."""

    place: object
    variants: Callable[[], Iterator[Proposal]]


@dataclass
class Situation:
    """What is known of the pipeline, for rewrites to decide what is worth proposing."""

    settings: Settings
    sizes: Sizes
    shares: dict[object, float] = field(default_factory=dict)  # by Step.key: its own time over the current batch's
    causes: dict[object, Cause | None] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    is_offering: bool = False  # the search has ended, and fixes that need a switch are being measured

    def considers(self, switch: Switch) -> bool:
        return self.is_offering or getattr(self.settings, switch)

    def matters(self, steps: Sequence[Step]) -> bool:
        """Steps that were not measured get the benefit of the doubt."""
        return sum(self.shares.get(step.key, 1.0) for step in steps if not step.added) >= _LEAST_SHARE

    def note(self, text: str, *, topic: str | None = None) -> None:
        """Of several notes on one topic, the last is kept."""
        self.notes[topic or text] = text
