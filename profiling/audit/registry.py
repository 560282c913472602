"""The registries of checks, and what they share to word a finding."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from dsource.profiling.reports.record import Finding

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.evidence import Evidence

Place = tuple[str | None, int | None]


@dataclass(frozen=True)
class Fault:
    """A finding before it has its code and its line. With no `stage`, the line is where the mode's data is defined."""

    message: str
    fix: str
    stage: Stage | None = None
    mode: str = "train"

    def finding(self, code: str, fallback: Place = (None, None)) -> Finding:
        stages = reversed(list(self.stage.walk())) if self.stage else ()
        file, line = next(((stage.site.file, stage.site.line) for stage in stages if stage.site), fallback)
        source = linecache.getline(file, line).strip() if file and line else None
        return Finding(code=code, message=self.message, fix=self.fix, file=file, line=line, source=source or None)


@dataclass(frozen=True)
class CannotTell:
    reason: str


@dataclass(frozen=True)
class Remark:
    """Something sound, or too slight for a finding, that the user may still want to know."""

    text: str


Outcomes = Iterator[Fault | CannotTell | Remark]
Check = Callable[["Evidence"], Outcomes]
TreeCheck = Callable[["Stage", str], Iterable[Fault]]
T = TypeVar("T", bound=TreeCheck)
CHECKS: dict[str, Check] = {}
TREE_CHECKS: dict[str, TreeCheck] = {}


def check(code: str) -> Callable[[Check], Check]:
    return lambda function: CHECKS.setdefault(code, function)


def tree_check(code: str) -> Callable[[T], T]:
    """Registers the part of a check that needs only a mode's stage tree, and reads no data."""

    def register(function: T) -> T:
        TREE_CHECKS[code] = function
        return function

    return register


def named(stage: Stage) -> str:
    """The stage as the user wrote it, such as `map(augment)`."""
    called = stage.site.called if stage.site and stage.site.called.isidentifier() else stage.kind
    function = stage.function.name if stage.function and called == stage.kind else "<lambda>"
    return f"`{called}`" if function == "<lambda>" else f"`{called}({function})`"


def located(stage: Stage) -> str:
    return named(stage) + (f" on line {stage.site.line}" if stage.site else "")


def out_of(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"


def listed(values: Iterable[object], most: int = 8) -> str:
    texts = [str(value) for value in values]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
