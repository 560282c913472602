"""The fixes that `tune` found, as edits to make, answer first."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from dsource.explain import printable
from dsource.profiling.render.text import Row, call_name, labelled_rows, location, plain, styled_headline
from dsource.profiling.reports.tuning import Change, TuningRecord
from dsource.units import format_ms

# A gain below this is within the noise of its measurement.
_NOTICEABLE = 1.05
_STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "kept": "none"}


def render_tuning(tuning: TuningRecord) -> RenderableType:
    colour = "green" if tuning.changes else "yellow"
    parts: list[RenderableType] = [styled_headline(headline(tuning), colour), labelled_rows(_rows(tuning))]
    for paste in tuning.paste:
        lines = [("kept", line.expandtabs(4)) for line in paste.code.splitlines()]
        parts += [Text(), plain(location(paste.file, None), "bold"), _code(lines)]
    if tuning.diff:
        parts += [Text(), _code(diff_lines(tuning.diff))]
    if outcome(tuning):
        parts += [Text(), plain(outcome(tuning), "bold")]
    return Group(*parts)


def outcome(tuning: TuningRecord) -> str:
    """Return what became of the patch, or nothing if there was none to make."""
    if tuning.applied:
        return "The patch was applied."
    if tuning.diff:
        return "Your files are unchanged. --apply makes these edits, and --diff prints them for `git apply`."
    if tuning.why_no_diff:
        return f"There is no patch, so make the edits yourself. {tuning.why_no_diff}"
    return ""


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Return each line with its kind: `file`, `hunk`, `added`, `removed` or `kept`."""
    lines = diff.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return [(_kind_of(line), line.expandtabs(4)) for line in lines]


def _kind_of(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/")):
        return "file"
    return {"@": "hunk", "+": "added", "-": "removed"}.get(line[:1], "kept")


def _code(lines: Iterable[tuple[str, str]]) -> RenderableType:
    """Return the lines unindented and unfolded, so that they can be copied."""
    return Segments([Segment(printable(text) + "\n", Style.parse(_STYLES[kind])) for kind, text in lines])


def headline(tuning: TuningRecord) -> str:
    if tuning.before_ms is None or tuning.after_ms is None:
        return "Not tuned: the data could not be timed."
    before, after = format_ms(tuning.before_ms), format_ms(tuning.after_ms)
    per_batch = "a batch"
    if tuning.epochs > 1:
        per_batch += f" over {tuning.epochs} epochs"
    if tuning.changes and tuning.gain < _NOTICEABLE <= (tuning.end_to_end_gain or 0):
        return f"Input overlaps the step: alone it takes {after} {per_batch}. {_end_to_end(tuning)}"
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
    if tuning.choke:
        where = location(tuning.choke.file, tuning.choke.line, form=" at {}")
        yield "Choke", plain(call_name(tuning.choke.stage, tuning.choke.function) + where)
    for number, change in enumerate(tuning.changes, 1):
        yield from _change_rows(f"{number}.", change, with_edits=not (tuning.diff or tuning.paste))
    for offer in tuning.offers:
        yield from _change_rows("Offer", offer)
        if offer.switch:
            yield "", plain(f"Not applied; {offer.switch} applies it.")
        else:
            yield "", plain(f"Not applied. {offer.obstacle or 'Only you can make this change.'}")
    if tuning.verification or tuning.rejected or tuning.notes:
        yield "", Text()
    if tuning.verification:
        yield "Data", plain(tuning.verification)
    for rejection in tuning.rejected:
        where = location(rejection.file, rejection.line, short=True, form=" ({})")
        yield "Tried", plain(f"{rejection.title}{where}. {rejection.reason}", "dim")
    for note in tuning.notes:
        yield "Note", plain(note)


def _change_rows(label: str, change: Change, *, with_edits: bool = True) -> Iterator[Row]:
    gains = []
    if change.gain != 1:
        gains.append(f"{_format_gain(change.gain)} input")
    if change.end_to_end_gain is not None:
        gains.append(f"{_format_gain(change.end_to_end_gain)} end to end")
    yield "", Text()
    yield label, Text.assemble(plain(change.title, "bold"), ": ", (", ".join(gains) or "not timed", "green"))
    shown = None
    for edit in change.edits if with_edits else ():
        if edit.file and (edit.file, edit.line) != shown:
            yield "", Text.assemble(plain(location(edit.file, edit.line)), "  ", plain(edit.source or "", "dim"))
        shown = (edit.file, edit.line)
        code = Text(printable(edit.code or "", keep="\n").rstrip(), "bold cyan")
        yield "", Text.assemble("  ", plain(edit.instruction), "\n" if "\n" in code else " ", code)
    if change.caveat:
        yield "", plain(change.caveat, "yellow")


def _format_gain(gain: float) -> str:
    if gain >= 9.95:
        return f"{gain:.0f}×"
    if gain >= 1.95:
        return f"{gain:.1f}×"
    return f"{gain:.2f}×"
