"""One fault in the data."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    message: str  # the evidence, in numbers
    fix: str
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
