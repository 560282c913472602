"""An epoch's wall time, and the part of it that removing each waste would save. Times are seconds."""

from collections.abc import Iterable

from dsource.explain import source_line
from dsource.profiling.probes.base import Remedy
from dsource.profiling.reports.profile import Choke, Waste, WasteKind
from dsource.usercode import Line, library_of

LISTED_FROM = 0.10
# A line with less of its stage's time than this does not stand for the stage.
_HOT_LINE = 0.25


def input_remedy(choke: Choke | None) -> Remedy:
    """Return the hottest line of the user's Python in the choke point, or else the call that adds the stage."""
    if choke is None:
        return Remedy(None, "Make the batches with less work, or further ahead of the step.")
    fix = next(iter(choke.advice), "Make this stage do less work.")
    for part in choke.parts:
        is_hot = part.kind == "line" and part.share >= _HOT_LINE and choke.cause != "overhead"
        if is_hot and part.file and part.line and library_of(part.file) is None:
            return Remedy(Line(part.file, part.line), fix)
    if choke.file and choke.line:
        return Remedy(Line(choke.file, choke.line), fix)
    return Remedy(None, fix)


def listed(found: Iterable[tuple[WasteKind, float, Remedy]], fallback: Line | None) -> tuple[Waste, ...]:
    """Return the large shares, largest first. `fallback` replaces a line that is unknown or a library's."""
    wastes = []
    for kind, share, remedy in found:
        if share < LISTED_FROM:
            continue
        line = remedy.line
        if line is None or library_of(line.file):
            line = fallback or line
        file, number = line or (None, None)
        source = source_line(file, number)
        wastes.append(Waste(kind=kind, share=share, file=file, line=number, source=source, fix=remedy.fix))
    return tuple(sorted(wastes, key=lambda waste: -waste.share))
