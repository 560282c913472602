"""What a rewrite is given, and what it hands back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dsource.profiling.reports.profile import Cause
from dsource.profiling.tuning.search import Fix, Switch
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.tfdata.copies import PlanSizes
from dsource.profiling.tuning.tfdata.plan import PlanStage

# A stage with a smaller share of the time cannot give a gain worth having.
_LEAST_SHARE = 0.06


@dataclass(frozen=True, eq=False, kw_only=True)
class Proposal(Fix[PlanStage]):
    swaps: dict[PlanStage, PlanStage]  # parts of the old plan, each with the part that must yield the same
    replayed: PlanStage | None = None  # a part that must yield the same in every epoch
    skipped: tuple[PlanStage, ...] = ()  # maps of Python code that are no longer called for some elements
    parallel: tuple[PlanStage, ...] = ()  # stages that are called for several elements at once
    buffers: bool = False  # it holds elements back, though it starts no thread
    needs_idle_cores: bool = False  # it only overlaps work
    sharpens_spec: bool = False  # it may state a size that the original leaves open

    @property
    def adds_cache(self) -> bool:
        return self.replayed is not None

    @property
    def reads_ahead(self) -> bool:
        """Whether some elements are made sooner than before."""
        return self.buffers or self.needs_idle_cores or self.overlaps_step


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
    is_barred: Callable[[PlanStage, Proposal], bool] = lambda *_: False  # it is not safe, or cannot be written

    def considers(self, switch: Switch) -> bool:
        return self.is_offering or getattr(self.settings, switch)

    def needs_fallback(self, plan: PlanStage, proposal: Proposal) -> bool:
        """Return whether a lesser variant is wanted too, as this one can only be offered."""
        return not self.is_offering and self.is_barred(plan, proposal)

    def matters(self, stages: Sequence[PlanStage]) -> bool:
        """Return whether they take enough time to try a rewrite. Those that were not measured are taken to."""
        return sum(self.time_shares.get(stage.key, 1.0) for stage in stages if not stage.added) >= _LEAST_SHARE

    def note(self, text: str, *, topic: str | None = None) -> None:
        """Add a note to the report. Of several on one topic, the last is kept."""
        self.notes[topic or text] = text
