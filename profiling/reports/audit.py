"""The result of `check`."""

from dataclasses import dataclass
from typing import Literal

from dsource.profiling.reports.record import Finding, Picture, Record


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How much of one mode was read."""

    mode: str
    loop: str | None = None  # where it is trained on, if the script has several loops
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
class Copy:
    """An eval example and the training example that it is a copy of."""

    eval: int
    train: int
    exact: bool
    evidence: float | None = None  # for a near copy: how far the detail that the two share is beyond chance
    eval_name: str | None = None
    train_name: str | None = None

    def __str__(self) -> str:
        held_out, trained = f"eval {self.eval}", f"train {self.train}"
        if self.eval_name and self.train_name:
            held_out, trained = f"{held_out} ({self.eval_name})", f"{trained} ({self.train_name})"
        return f"{held_out} {'equals' if self.exact else 'is like'} {trained}"


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Record):
    kind: Literal["check"] = "check"
    target: str
    findings: tuple[Finding, ...]
    suspicions: tuple[Finding, ...] = ()  # they rest on statistics, or may be meant
    strict: bool = False
    readings: tuple[Reading, ...] = ()
    passed: tuple[str, ...] = ()  # the codes that applied, were looked for in full and were not found
    inapplicable: tuple[str, ...] = ()  # the data has nothing that they are about, such as masks
    skipped: tuple[Skipped, ...] = ()
    ignored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    copies: tuple[Copy, ...] = ()  # the likeliest first
    exhibits: tuple[Exhibit, ...] = ()

    @property
    def coverage(self) -> str:
        """Such as `Read all of train and part of eval. Checks: 9 passed, 2 not made in full.`"""
        is_whole: dict[str, bool] = {}
        for reading in self.readings:
            is_whole[reading.mode] = is_whole.get(reading.mode, True) and reading.complete
        parts = [f"{'all' if whole else 'part'} of {mode}" for mode, whole in is_whole.items()]
        text = f"Read {' and '.join(parts) or 'no examples'}. Checks: {len(self.passed)} passed"
        unfinished = {skipped.code for skipped in self.skipped}
        if unfinished:
            text += f", {len(unfinished)} not made in full"
        return f"{text}."

    @property
    def failed(self) -> bool:
        """Whether there is a finding or, in a strict audit, a suspicion."""
        return bool(self.findings or (self.strict and self.suspicions))
