"""A comparison in the terminal, and the words that its page shares."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from dsource.durations import format_ms
from dsource.profiling.render.text import location, plain
from dsource.profiling.reports.comparison import Comparison, StageChange

_NOTABLE_SHARE = 0.05


def comparison_headline(comparison: Comparison) -> str:
    subject = "Training steps take" if comparison.basis == "real" else "The input alone takes"
    ratio = comparison.slowdown + 1
    if abs(comparison.slowdown) < 0.005:
        amount = "the same time"
    elif ratio >= 2:
        amount = f"{ratio:,.1f}× as long"
    else:
        amount = f"{abs(comparison.slowdown):.0%} {'longer' if ratio > 1 else 'less time'}"
    gain = f" ({1 / ratio:,.1f}× as fast)" if 0 < ratio <= 0.5 else ""
    return f"{subject} {amount} per {comparison.per}{gain}."


def limit_sentence(comparison: Comparison) -> str:
    if comparison.max_slowdown is None:
        return ""
    side = "past" if comparison.too_slow else "within"
    return f"{comparison.slowdown:+,.1%} is {side} the limit of {comparison.max_slowdown:+,.1%}."


def step_rows(comparison: Comparison) -> list[tuple[str, float | None, float | None]]:
    old, new = comparison.before, comparison.after
    rows = [
        ("Real step", old.real_ms, new.real_ms),
        ("Step on dummy data", old.dummy_ms, new.dummy_ms),
        ("Input alone", old.input_ms, new.input_ms),
    ]
    return [row for row in rows if row[1:] != (None, None)]


def change_text(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return ""
    if abs(after - before) < 0.001:
        return f"{after / before - 1:+,.0%}" if before > 0 else ""
    difference = ("+" if after > before else "-") + format_ms(abs(after - before))
    return f"{difference} ({after / before - 1:+,.0%})" if before > 0 else difference


def direction(stage: StageChange, comparison: Comparison) -> int:
    """1 if the stage costs notably more than before, -1 if notably less, and otherwise 0."""
    difference = (stage.after_ms or 0) - (stage.before_ms or 0)
    if abs(difference) <= _NOTABLE_SHARE * max(comparison.before.input_ms, comparison.after.input_ms):
        return 0
    return 1 if difference > 0 else -1


def render_comparison(comparison: Comparison) -> RenderableType:
    old, new = comparison.before, comparison.after
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(f"Per {comparison.per}", overflow="fold")
    table.add_column("Where", overflow="fold")
    for name in ("Before", "After", "Change"):
        table.add_column(name, justify="right", no_wrap=True)
    for name, before, after in step_rows(comparison):
        table.add_row(name, "", _time(before), _time(after), change_text(before, after))
    if old.stall_fraction is not None and new.stall_fraction is not None:
        table.add_row("Stall", "", f"{old.stall_fraction:.0%}", f"{new.stall_fraction:.0%}", "")
    table.add_section()
    for stage in comparison.stages:
        table.add_row(
            plain(stage.stage + (f"({stage.function})" if stage.function else "")),
            plain(location(stage.file, stage.line, short=True)),
            _time(stage.before_ms),
            _time(stage.after_ms),
            change_text(stage.before_ms, stage.after_ms) if stage.status == "kept" else stage.status,
            style={1: "red", -1: "green", 0: ""}[direction(stage, comparison)],
        )
    lines: list[RenderableType] = [
        plain(f"{comparison_headline(comparison)} {limit_sentence(comparison)}".strip(), "bold"),
        plain(f"{old.target} ({old.verdict}) -> {new.target} ({new.verdict})", "dim"),
    ]
    if not comparison.comparable:
        lines.append(plain("These runs are not comparable: more than the code differs.", "bold yellow"))
    return Group(*lines, table, *map(plain, comparison.notes))


def _time(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else format_ms(milliseconds)
