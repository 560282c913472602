"""Why a fix is only offered."""

from dataclasses import dataclass

from dsource.usercode import Line


@dataclass(frozen=True)
class Hazard:
    reason: str  # a sentence
    line: Line | None = None  # of the shared state
    cure: str = ""  # a sentence, if the cure is mechanical
    code: str | None = None  # that the cure refers to
    only_redraws: bool = False  # a seeded run would draw other numbers, and would still repeat itself
    may_crash: bool = False  # so it must not even be timed
