"""The result of `check`."""

from dataclasses import dataclass
from typing import Literal

from dsource.profiling.reports.record import Finding, Picture, Record


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How much of one mode was read."""

    mode: str
    examples: tuple[int, ...]  # read in each epoch that was watched
    complete: bool  # whether those epochs were read to their end
    limit: Literal["examples", "time", "memory", "endless"] | None = None  # why they were not
    epoch_length: int | None = None  # examples, if known
    batch_size: int | None = None  # None for unbatched data
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """A check that could not run, or not in full."""

    code: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Exhibit(Picture):
    """The evidence for the first finding or suspicion that has this code."""

    code: str


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Record):
    kind: Literal["check"] = "check"
    target: str
    findings: tuple[Finding, ...]
    suspicions: tuple[Finding, ...] = ()  # they rest on statistics, or may be meant
    strict: bool = False
    readings: tuple[Reading, ...] = ()
    passed: tuple[str, ...] = ()  # the codes that were looked for and not found
    skipped: tuple[Skipped, ...] = ()
    ignored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    exhibits: tuple[Exhibit, ...] = ()

    @property
    def failed(self) -> bool:
        """Whether there is a finding or, in a strict audit, a suspicion."""
        return bool(self.findings or (self.strict and self.suspicions))
