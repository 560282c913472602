"""The fixes that `tune` found, as edits to make, answer first."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dsource.durations import format_ms
from dsource.profiling.render.text import location, plain
from dsource.profiling.reports.tuning import Change, Tuning

# An end-to-end gain below this is within the noise of its measurement.
_NOTICEABLE = 1.05


def render_tuning(tuning: Tuning) -> RenderableType:
    verdict, _, rest = headline(tuning).partition(":")
    rows = Table.grid(padding=(0, 1))
    rows.add_column(style="bold", no_wrap=True)
    rows.add_column(overflow="fold")
    for label, text in _rows(tuning):
        rows.add_row(label, text)
    colour = "green" if tuning.changes else "yellow"
    return Group(Text.assemble(plain(verdict + ":", f"bold {colour}"), plain(rest)), rows)


def headline(tuning: Tuning) -> str:
    if tuning.before_ms is None or tuning.after_ms is None:
        return "Not tuned: the data could not be timed."
    over = f" over {tuning.epochs} epochs" if tuning.epochs > 1 else ""
    if not tuning.changes:
        offered = " See the offers below." if tuning.offers else ""
        return f"No change: nothing safe beat {format_ms(tuning.before_ms)} a batch{over}.{offered}"
    times = f"{format_ms(tuning.before_ms)} to {format_ms(tuning.after_ms)} a batch{over}"
    text = f"{_times(tuning.gain)} faster input: from {times}."
    if tuning.end_to_end_gain is None:
        return f"{text} Pass --model or --step-time for the gain end to end."
    step = f" ({format_ms(tuning.step_ms)} a step)" if tuning.step_ms and "step" not in (tuning.consumer or "") else ""
    if tuning.end_to_end_gain < _NOTICEABLE:
        return f"{text} Training gains nothing yet, since it waits for {tuning.consumer}{step} and not for data."
    return f"{text} End to end, with {tuning.consumer}{step}: {_times(tuning.end_to_end_gain)}."


def _rows(tuning: Tuning) -> Iterator[tuple[str, Text]]:
    for number, change in enumerate(tuning.changes, 1):
        yield from _change(f"{number}.", change)
    for offer in tuning.offers:
        yield from _change("Offer", offer)
        yield (
            "",
            plain(f"Not applied; {offer.switch} applies it." if offer.switch else "Only you can make this change."),
        )
    if tuning.verification or tuning.rejected or tuning.notes:
        yield "", Text()
    if tuning.verification:
        yield "Data", plain(tuning.verification)
    for rejection in tuning.rejected:
        where = f" ({location(rejection.file, rejection.line, short=True)})" if rejection.file else ""
        yield "Tried", plain(f"{rejection.title}{where}. {rejection.reason}", "dim")
    for note in tuning.notes:
        yield "Note", plain(note)


def _change(label: str, change: Change) -> Iterator[tuple[str, Text]]:
    whole = "" if change.end_to_end_gain is None else f", {_times(change.end_to_end_gain)} end to end"
    yield "", Text()
    yield label, Text.assemble(plain(change.title, "bold"), ": ", (f"{_times(change.gain)} input{whole}", "green"))
    shown = None
    for edit in change.edits:
        if edit.file and (edit.file, edit.line) != shown:
            yield "", Text.assemble(plain(location(edit.file, edit.line)), "  ", plain(edit.source or "", "dim"))
        shown = (edit.file, edit.line)
        yield "", Text.assemble("  ", plain(edit.instruction), " ", plain(edit.code or "", "bold cyan"))
    if change.caveat:
        yield "", plain(change.caveat, "yellow")


def _times(gain: float) -> str:
    return f"{gain:.0f}×" if gain >= 9.95 else f"{gain:.1f}×" if gain >= 1.95 else f"{gain:.2f}×"
