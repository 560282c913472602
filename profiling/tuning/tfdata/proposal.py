"""What a rewrite is given, and what it hands back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dsource.profiling.reports.profile import Cause
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.changes import words_of
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import Operation
from dsource.profiling.tuning.tfdata.copies import PlanSizes
from dsource.profiling.tuning.tfdata.plan import PlanStage

Switch = Literal["reorder", "cache_python"]
# A stage with a smaller share of the time cannot give a gain worth having.
_LEAST_SHARE = 0.06


@dataclass(frozen=True, eq=False, kw_only=True)
class Proposal:
    plan: PlanStage
    title: str
    operations: tuple[Operation, ...]  # on the user's source
    swaps: dict[PlanStage, PlanStage]  # parts of the old plan, each with the part that must yield the same
    replayed: PlanStage | None = None  # a part that must yield the same in every epoch
    memoryless: tuple[PlanStage, ...] = ()  # maps whose results must not depend on their earlier calls
    needs: frozenset[Switch] = frozenset()  # the settings that must be on to apply it
    caveat: str | None = None
    needs_idle_cores: bool = False  # it only overlaps work
    overlaps_step: bool = False  # its gain shows only beside a training step
    sharpens_spec: bool = False  # it may state a size that the original leaves open

    @property
    def edits(self) -> tuple[Edit, ...]:
        return words_of(self.operations)


# One place where a rewrite applies, and its variants there. Each is made on demand, and must beat the best before it.
Opening = tuple[object, Iterator[Proposal]]


@dataclass
class Situation:
    """What is known of the pipeline, for rewrites to decide what is worth proposing."""

    settings: Settings
    sizes: PlanSizes
    time_shares: dict[object, float] = field(default_factory=dict)  # by a stage's key: its own time over a batch's
    causes: dict[object, Cause | None] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    is_offering: bool = False  # the search has ended, and fixes that need a switch are being measured
    obstacle: Callable[[Proposal], str | None] = lambda _: None  # why it cannot be written into the user's code

    def considers(self, switch: Switch) -> bool:
        return self.is_offering or getattr(self.settings, switch)

    def needs_fallback(self, proposal: Proposal) -> bool:
        """Return whether a lesser variant is wanted too, as this one can only be offered."""
        return not self.is_offering and self.obstacle(proposal) is not None

    def matters(self, stages: Sequence[PlanStage]) -> bool:
        """Return whether they take enough time to try a rewrite. Those that were not measured are taken to."""
        return sum(self.time_shares.get(stage.key, 1.0) for stage in stages if not stage.added) >= _LEAST_SHARE

    def note(self, text: str, *, topic: str | None = None) -> None:
        """Add a note to the report. Of several on one topic, the last is kept."""
        self.notes[topic or text] = text
