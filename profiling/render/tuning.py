"""The fixes that `tune` found, as edits to make, answer first."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from dsource.profiling.render.text import Row, labelled_rows, location, plain, styled_headline
from dsource.profiling.reports.tuning import Change, TuningRecord
from dsource.units import format_ms

# An end-to-end gain below this is within the noise of its measurement.
_NOTICEABLE = 1.05


def render_tuning(tuning: TuningRecord) -> RenderableType:
    colour = "green" if tuning.changes else "yellow"
    return Group(styled_headline(headline(tuning), colour), labelled_rows(_rows(tuning)))


def headline(tuning: TuningRecord) -> str:
    if tuning.before_ms is None or tuning.after_ms is None:
        return "Not tuned: the data could not be timed."
    before, after = format_ms(tuning.before_ms), format_ms(tuning.after_ms)
    per_batch = "a batch"
    if tuning.epochs > 1:
        per_batch += f" over {tuning.epochs} epochs"
    if tuning.changes:
        return f"{_format_gain(tuning.gain)} faster input: from {before} to {after} {per_batch}. {_end_to_end(tuning)}"
    text = f"No change: nothing safe beat {before} {per_batch}."
    if tuning.offers:
        text += " See the offers below."
    return text


def _end_to_end(tuning: TuningRecord) -> str:
    if tuning.end_to_end_gain is None:
        return "Pass --model or --step-time for the gain end to end."
    consumer = str(tuning.consumer)
    if tuning.step_ms and "step" not in consumer:
        consumer += f" ({format_ms(tuning.step_ms)} a step)"
    if tuning.end_to_end_gain < _NOTICEABLE:
        return f"Training gains nothing yet, since it waits for {consumer} and not for data."
    return f"End to end, with {consumer}: {_format_gain(tuning.end_to_end_gain)}."


def _rows(tuning: TuningRecord) -> Iterator[Row]:
    for number, change in enumerate(tuning.changes, 1):
        yield from _change_rows(f"{number}.", change)
    for offer in tuning.offers:
        yield from _change_rows("Offer", offer)
        if offer.switch:
            yield "", plain(f"Not applied; {offer.switch} applies it.")
        else:
            yield "", plain("Only you can make this change.")
    if tuning.verification or tuning.rejected or tuning.notes:
        yield "", Text()
    if tuning.verification:
        yield "Data", plain(tuning.verification)
    for rejection in tuning.rejected:
        where = location(rejection.file, rejection.line, short=True, form=" ({})")
        yield "Tried", plain(f"{rejection.title}{where}. {rejection.reason}", "dim")
    for note in tuning.notes:
        yield "Note", plain(note)


def _change_rows(label: str, change: Change) -> Iterator[Row]:
    gains = f"{_format_gain(change.gain)} input"
    if change.end_to_end_gain is not None:
        gains += f", {_format_gain(change.end_to_end_gain)} end to end"
    yield "", Text()
    yield label, Text.assemble(plain(change.title, "bold"), ": ", (gains, "green"))
    shown = None
    for edit in change.edits:
        if edit.file and (edit.file, edit.line) != shown:
            yield "", Text.assemble(plain(location(edit.file, edit.line)), "  ", plain(edit.source or "", "dim"))
        shown = (edit.file, edit.line)
        yield "", Text.assemble("  ", plain(edit.instruction), " ", plain(edit.code or "", "bold cyan"))
    if change.caveat:
        yield "", plain(change.caveat, "yellow")


def _format_gain(gain: float) -> str:
    if gain >= 9.95:
        return f"{gain:.0f}×"
    if gain >= 1.95:
        return f"{gain:.1f}×"
    return f"{gain:.2f}×"
