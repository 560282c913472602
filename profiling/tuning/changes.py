"""What tuning any kind of data comes to, and the words for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dsource.explain import source_line
from dsource.profiling.reports.tuning import Change, Edit, Rejection
from dsource.profiling.tuning.source.operations import Operation
from dsource.profiling.tuning.speeds import Speed

NO_GAIN = "No gain beyond noise ({:.2f}×)."
REMADE = "The data is built anew in each epoch, so nothing is kept for the next. Build it once, before the loop."


@dataclass(frozen=True, kw_only=True)
class Results:
    before: Speed
    after: Speed
    changes: tuple[Change, ...] = ()
    offers: tuple[Change, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    verification: str | None = None
    notes: tuple[str, ...] = ()
    operations: tuple[tuple[Operation, ...], ...] = ()  # that make each change
    reorders: bool = False


def edit_line(file: str, line: int, instruction: str, code: str | None = None) -> Edit:
    return Edit(instruction=instruction, code=code, file=file, line=line, source=source_line(file, line))


def words_of(operations: Iterable[Operation]) -> tuple[Edit, ...]:
    return tuple(operation.words for operation in operations if operation.words)


def rejection_of(rewrite: str, title: str, reason: str, edit: Edit) -> Rejection:
    return Rejection(rewrite=rewrite, title=title, reason=reason, file=edit.file, line=edit.line)


def keywords(arguments: Mapping[str, object]) -> str:
    """Return the arguments as the user would type them."""
    return ", ".join(f"{name}={value}" for name, value in arguments.items()).replace("=-1", "=tf.data.AUTOTUNE")
