"""The registries of checks, what a check may yield, and what checks share to word a finding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from dsource.explain import source_line
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.pipeline import Pipeline
from dsource.profiling.reports.record import Finding, Picture
from dsource.usercode import Line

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
                if stage.site:
                    file, line = stage.site.file, stage.site.line
        if self.line:
            file, line = self.line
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


Outcomes = Iterator[Fault | CannotTell | Remark]
Check = Callable[[Evidence], Outcomes]
GraphCheck = Callable[[Pipeline, str], Iterable[Fault]]
CHECKS: dict[str, Check] = {}
GRAPH_CHECKS: dict[str, GraphCheck] = {}


def check(code: str) -> Callable[[Check], Check]:
    return lambda function: CHECKS.setdefault(code, function)


def graph_check(code: str) -> Callable[[GraphCheck], GraphCheck]:
    """Register the part of a check that needs only a mode's graph, and reads no data."""
    return lambda function: GRAPH_CHECKS.setdefault(code, function)


def out_of(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"


def listed(values: Iterable[str]) -> str:
    texts = list(values)
    shown = ", ".join(texts[:_MOST_LISTED])
    if len(texts) <= _MOST_LISTED:
        return shown
    return f"{shown} and {len(texts) - _MOST_LISTED:,} more"
