"""A comparison in the terminal, and the words that its page shares."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from dsource.profiling.render.account import by_part
from dsource.profiling.render.profile import describe_waste
from dsource.profiling.render.text import call_name, location, plain
from dsource.profiling.reports.comparison import ComparisonRecord, Run, StageChange
from dsource.units import format_duration, format_ms

_NOTABLE_SHARE = 0.05
_LEAST_SHOWN = 0.01


def headline(comparison: ComparisonRecord) -> str:
    subject = "Training steps take" if comparison.basis == "real" else "The input alone takes"
    per = f" per {comparison.per}"
    if comparison.basis == "run":
        subject, per = "The training takes", ""
    slowdown = comparison.slowdown_with_compiling
    if comparison.basis == "real" and (comparison.before.compiling_share or comparison.after.compiling_share):
        subject = "With recompiling, training steps take"
    ratio = slowdown + 1
    if abs(slowdown) < 0.005:
        amount = "the same time"
    elif ratio >= 2:
        amount = f"{ratio:,.1f}× as long"
    elif ratio > 1:
        amount = f"{slowdown:.0%} longer"
    else:
        amount = f"{-slowdown:.0%} less time"
    text = f"{subject} {amount}{per}"
    if 0 < ratio <= 0.5:
        text += f" ({1 / ratio:,.1f}× as fast)"
    if comparison.max_slowdown is not None:
        side = "past" if comparison.too_slow else "within"
        text += f". {slowdown:+,.1%} is {side} the limit of {comparison.max_slowdown:+,.1%}"
    return text + "."


def state(run: Run) -> str:
    """Return the run's largest waste, or its verdict if that says as much."""
    if run.waste and run.waste[0].kind != "input":
        return f"{run.waste[0].kind} {run.waste[0].share:.0%}"
    return run.verdict


def waste_lines(comparison: ComparisonRecord) -> list[str]:
    """Return what the later run still wastes, beyond the stall that the table shows."""
    wastes = [waste for waste in comparison.after.waste if waste.kind != "input"]
    return [f"In the later run, {describe_waste(waste)}." for waste in wastes]


def step_rows(comparison: ComparisonRecord) -> list[tuple[str, float | None, float | None]]:
    old, new = comparison.before, comparison.after
    rows = [
        ("Real step", old.real_ms, new.real_ms),
        ("Step on dummy data", old.dummy_ms, new.dummy_ms),
        ("Input alone", old.input_ms, new.input_ms),
    ]
    return [row for row in rows if row[1:] != (None, None)]


def account_rows(comparison: ComparisonRecord) -> list[tuple[str, str, str, str]]:
    """Return the whole run and each of its parts: its name, its time before and after, and the change."""
    old, new = comparison.before, comparison.after
    if old.run_seconds is None or new.run_seconds is None:
        before, after = by_part(old.account), by_part(new.account)
        parts = before | after if before and after else {}
        return [(part, f"{before.get(part, 0):.0%}", f"{after.get(part, 0):.0%}", "") for part in parts]
    times = {"Whole run": [old.run_seconds, new.run_seconds]}
    for index, (run, seconds) in enumerate(((old, old.run_seconds), (new, new.run_seconds))):
        for part, share in by_part(run.account).items():
            times.setdefault(part, [0.0, 0.0])[index] = share * seconds
    least = _LEAST_SHOWN * max(old.run_seconds, new.run_seconds)
    return [
        (name, format_duration(first), format_duration(second), f"{second / first - 1:+,.0%}" if first else "added")
        for name, (first, second) in times.items()
        if max(first, second) >= least
    ]


def change_text(before: float | None, after: float | None, status: str = "kept") -> str:
    """Return a change of time such as `+2 ms (+10%)`, or else that the stage was added or removed."""
    if status != "kept":
        return status
    if before is None or after is None:
        return ""
    difference = ""
    if abs(after - before) >= 0.001:
        sign = "+" if after > before else "-"
        difference = sign + format_ms(abs(after - before))
    if before <= 0:
        return difference
    percent = f"{after / before - 1:+,.0%}"
    return f"{difference} ({percent})" if difference else percent


def stage_tone(stage: StageChange, comparison: ComparisonRecord) -> str:
    """Return `bad` if the stage costs notably more than before, `good` if notably less, and otherwise nothing."""
    difference = (stage.after_ms or 0) - (stage.before_ms or 0)
    if abs(difference) <= _NOTABLE_SHARE * max(comparison.before.input_ms, comparison.after.input_ms):
        return ""
    return "bad" if difference > 0 else "good"


def render_comparison(comparison: ComparisonRecord) -> RenderableType:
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
            plain(call_name(stage.stage, stage.function)),
            plain(location(stage.file, stage.line, short=True)),
            _time(stage.before_ms),
            _time(stage.after_ms),
            change_text(stage.before_ms, stage.after_ms, stage.status),
            style={"bad": "red", "good": "green"}.get(stage_tone(stage, comparison)),
        )
    runs = f"{old.target} ({state(old)}) -> {new.target} ({state(new)})"
    lines = [plain(headline(comparison), "bold"), plain(runs, "dim")]
    lines += [plain(line, "bold red") for line in waste_lines(comparison)]
    if not comparison.comparable:
        lines.append(plain("These runs are not comparable: more than the code differs.", "bold yellow"))
    return Group(*lines, *_account_table(comparison), table, *map(plain, comparison.notes))


def _account_table(comparison: ComparisonRecord) -> list[Table]:
    table = Table("Account", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("Before", "After", "Change"):
        table.add_column(name, justify="right", no_wrap=True)
    for row in account_rows(comparison):
        table.add_row(*row)
    return [table] if table.rows else []


def _time(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else format_ms(milliseconds)
