"""The registries of checks, what a check may yield, and what checks share to word a finding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from dsource.explain import source_line
from dsource.pipeline.sites import DEMO_FILE
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.pipeline import Pipeline
from dsource.profiling.reports.audit import Copy
from dsource.profiling.reports.record import Finding, Picture
from dsource.usercode import Line, library_of

_MOST_LISTED = 8


@dataclass(frozen=True)
class Fault:
    """A finding before it has its code and its line. With no `line` or `stage`, that is where the data is defined."""

    message: str
    fix: str
    stage: Stage | None = None
    mode: str = "train"
    line: Line | None = None
    picture: Picture | None = None  # the evidence, for the page

    def adding(self, sentence: str) -> "Fault":
        return replace(self, message=f"{self.message} {sentence}")

    def finding(self, code: str, fallback: Line | None = None) -> Finding:
        file, line = fallback or (None, None)
        if self.stage:
            for stage in self.stage.walk():  # The last stage that has a line is the nearest.
                if stage.site and stage.site.is_users:
                    file, line = stage.site.file, stage.site.line
        if self.line:
            file, line = self.line
        if file and file != DEMO_FILE and library_of(file) == "dsource":
            file, line = None, None
        source = source_line(file, line)
        return Finding(code=code, message=self.message, fix=self.fix, file=file, line=line, source=source)


class Suspicion(Fault):
    """A fault that rests on statistics, or may be what the user meant."""


@dataclass(frozen=True)
class CannotTell:
    reason: str


@dataclass(frozen=True)
class Remark:
    """Something sound, or too slight for a finding, that the user may still want to know."""

    text: str
    picture: Picture | None = None


@dataclass(frozen=True)
class Copies:
    """Eval examples that are in train too, the likeliest first."""

    pairs: tuple[Copy, ...]


class Applied:
    """The data has what the check is about, so it could have failed. Only a check that yields this can pass."""


APPLIED = Applied()
Outcome = Fault | CannotTell | Remark | Copies | Applied
Outcomes = Iterator[Outcome]
Check = Callable[[Evidence], Outcomes]
GraphCheck = Callable[[Pipeline, str], Iterable[Fault]]
CHECKS: dict[str, Check] = {}
GRAPH_CHECKS: dict[str, GraphCheck] = {}
CAUSES: dict[str, tuple[str, ...]] = {}


def check(code: str, follows_from: tuple[str, ...] = ()) -> Callable[[Check], Check]:
    """Register a check. Where one of the codes in `follows_from` is reported, its faults are only that one's effect."""
    CAUSES[code] = follows_from
    return lambda function: CHECKS.setdefault(code, function)


def graph_check(code: str) -> Callable[[GraphCheck], GraphCheck]:
    """Register the part of a check that needs only a mode's graph, and reads no data."""
    return lambda function: GRAPH_CHECKS.setdefault(code, function)


def effect_of(code: str) -> CannotTell:
    return CannotTell(f"what was seen follows from {code}")


def out_of(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"


def listed(values: Iterable[str]) -> str:
    texts = list(values)
    shown = ", ".join(texts[:_MOST_LISTED])
    if len(texts) <= _MOST_LISTED:
        return shown
    return f"{shown} and {len(texts) - _MOST_LISTED:,} more"
