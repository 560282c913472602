"""The result of `compare`. Times are milliseconds, per batch or per example as `per` says."""

from dataclasses import dataclass
from typing import Literal

from dsource.profiling.reports.profile import AccountRow, Verdict, Waste
from dsource.profiling.reports.record import Record


@dataclass(frozen=True, kw_only=True)
class Run:
    """One of the two profiles."""

    target: str
    verdict: Verdict
    stall_fraction: float | None = None
    batch_size: int | None = None
    real_ms: float | None = None
    dummy_ms: float | None = None
    input_ms: float
    waste: tuple[Waste, ...] = ()
    run_seconds: float | None = None
    account: tuple[AccountRow, ...] = ()

    @property
    def training_seconds(self) -> float | None:
        """The forecast length of the run without its start-up, whose time depends on what the disk has cached."""
        if self.run_seconds is None:
            return None
        return self.run_seconds * sum(row.share for row in self.account if row.part != "start-up")

    @property
    def compiling_share(self) -> float:
        """The part of an epoch that goes to recompiling, which `real_ms` leaves out."""
        return sum(waste.share for waste in self.waste if waste.kind == "recompile")


@dataclass(frozen=True, kw_only=True)
class StageChange:
    """A stage, at its place in the later run unless it was removed. Its times are those of `StageReport.load_ms`."""

    status: Literal["kept", "added", "removed"]
    stage: str
    function: str | None = None
    file: str | None = None
    line: int | None = None
    before_ms: float | None = None
    after_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class ComparisonRecord(Record):
    kind: Literal["compare"] = "compare"
    before: Run
    after: Run
    per: Literal["batch", "example"]
    basis: Literal["real", "input", "run"]  # the time that `slowdown` compares; "run" leaves out the start-up
    slowdown: float  # after / before − 1, so negative if faster
    max_slowdown: float | None = None
    comparable: bool = True  # False if more than the code differs; `notes` says what
    stages: tuple[StageChange, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def slowdown_with_compiling(self) -> float:
        """The slowdown of real steps once each run's recompiling is counted."""
        if self.basis != "real":
            return self.slowdown
        before, after = (max(1 - run.compiling_share, 1e-9) for run in (self.before, self.after))
        return (self.slowdown + 1) * before / after - 1

    @property
    def too_slow(self) -> bool:
        # Rounded, so that exactly the limit is not past it.
        return self.max_slowdown is not None and round(self.slowdown_with_compiling, 9) > self.max_slowdown
