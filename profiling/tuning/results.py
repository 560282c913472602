"""What tuning any kind of data comes to."""

from dataclasses import dataclass

from dsource.profiling.reports.tuning import Change, Edit, Rejection
from dsource.profiling.tuning.gains import Speed


@dataclass(frozen=True, kw_only=True)
class Results:
    before: Speed | None = None
    after: Speed | None = None
    changes: tuple[Change, ...] = ()
    offers: tuple[Change, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    verification: str | None = None
    notes: tuple[str, ...] = ()


def rejection_of(rewrite: str, title: str, reason: str, edit: Edit) -> Rejection:
    return Rejection(rewrite=rewrite, title=title, reason=reason, file=edit.file, line=edit.line)
