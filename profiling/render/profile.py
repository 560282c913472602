"""A profile on one terminal screen, answer first, and the words that its page shares."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import filesize
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table

from dsource.profiling.render.account import render_account
from dsource.profiling.render.text import Row, call_name, counted, labelled_rows, location, plain, styled_headline
from dsource.profiling.reports.profile import Choke, Machine, ProfileRecord, StageReport, Waste
from dsource.units import format_ms

CAUSES = {
    "cpu": "computing",
    "gil": "Python code that holds the lock",
    "io": "waiting, without using the CPU",
    "overhead": "many tiny elements",
}
# For each kind: its title, and what the time goes to.
WASTES = {
    "input": ("Slow input", "waiting for batches, or competing with their making"),
    "epoch-start": ("Slow epoch start", "a pause before the first batch"),
    "recompile": ("Recompiling", "compiling the step again and again"),
    "padding": ("Padding", "computing on padding"),
    "preprocessing": ("Preprocessing", "weightless layers at the model's front"),
    "validation": ("Much validation", "evaluating"),
    "callback": ("Slow callback", "a callback or a checkpoint"),
    "loop": ("Slow line in the loop", "a line that is neither input nor the model's step"),
    "slow-mode": ("Slow mode", "a step that runs uncompiled, or under a switch for debugging"),
}
_COLOURS = {"input-bound": "red", "compute-bound": "green", "inconclusive": "yellow", "input-only": "cyan"}
_MIN_ROWS = 4
_ROWS_IN_A_FILE = 12


def headline(profile: ProfileRecord) -> str:
    """Return the largest waste, unless the verdict already names it."""
    if _leads_with_waste(profile):
        return f"{WASTES[profile.waste[0].kind][0]}: {describe_waste(profile.waste[0])}."
    stall, interval = profile.stall_fraction or 0.0, _interval(profile)
    if profile.verdict == "input-bound":
        return (
            f"Input-bound: {stall:.0%} of each step is lost to the input ({interval}). "
            f"A perfect pipeline would be up to {profile.max_speedup or 1 / (1 - stall):.1f}× as fast."
        )
    if profile.verdict == "compute-bound" and profile.rank is not None:
        return (
            f"No waiting for its own input: that costs {stall:.0%} of each step. The step includes any waiting for "
            "other ranks, so merge their profiles with `dsource report`."
        )
    if profile.verdict == "compute-bound":
        return f"Compute-bound: the input costs {stall:.0%} of each step ({interval}). Nothing needs fixing in it."
    if profile.verdict == "inconclusive":
        return f"Inconclusive: the input costs about {stall:.0%} of each step ({interval}). Try a longer --duration."
    unit = "batch" if profile.batch_size else "element"
    rate = (profile.batch_size or 1) / profile.step_ms.input * 1000
    return (
        f"Input only: {format_ms(profile.step_ms.input)} per {unit}, {rate:,.0f} examples per second. "
        "Add --model or --step-time for a verdict."
    )


def describe_waste(waste: Waste) -> str:
    # Rounded down at the top, since some of the time is always spent on its steps.
    where = "" if waste.rank is None else f" on rank {waste.rank}"
    return f"{min(waste.share, 0.99):.0%} of the training is lost{where} to {WASTES[waste.kind][1]}"


def _leads_with_waste(profile: ProfileRecord) -> bool:
    return bool(profile.waste) and (profile.waste[0].kind != "input" or profile.verdict != "input-bound")


def _interval(profile: ProfileRecord) -> str:
    stall = profile.stall_fraction or 0.0
    low, high = profile.stall_interval or (stall, stall)
    return f"95% interval {low:.0%} to {high:.0%}"


def render_profile(profile: ProfileRecord) -> RenderableType:
    colour = "red" if profile.waste else _COLOURS[profile.verdict]
    answer = Group(styled_headline(headline(profile), colour), labelled_rows(_rows(profile)))
    if profile.account:
        answer = Group(render_account(profile), answer)
    return _Screen(answer, profile)


@dataclass
class _Screen:
    """The answer, and as many stages as leave it in sight."""

    answer: RenderableType
    profile: ProfileRecord

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        rows = _ROWS_IN_A_FILE
        if console.is_terminal:
            # The table's heading and the next prompt take a line each.
            rows = max(_MIN_ROWS, console.height - len(console.render_lines(self.answer, options)) - 2)
        yield self.answer
        if self.profile.stages:
            yield _stage_table(self.profile, rows)


def _rows(profile: ProfileRecord) -> Iterator[Row]:
    choke = profile.choke
    if profile.waste and "input" not in [waste.kind for waste in profile.waste]:
        choke = None  # The slowest stage holds nothing up, and its advice would distract.
    if choke and not profile.waste:
        yield from _choke_rows(choke, None)
    for place, waste in enumerate(profile.waste):
        if place:
            yield "Also", plain(describe_waste(waste), "bold red")
        if waste.kind == "input" and choke:
            yield from _choke_rows(choke, waste)
        else:
            yield from _line_rows("Line", "", waste)
            yield "Fix", plain(waste.fix)
    if _leads_with_waste(profile) and profile.verdict != "inconclusive":
        yield "Stall", plain(f"the input costs {profile.stall_fraction or 0:.0%} of each step ({_interval(profile)})")
    for label, text in _measurements(profile):
        yield label, plain(text)
    for finding in profile.findings:
        where = location(finding.file, finding.line, short=True, form=" at {}")
        yield "Fault", plain(f"{finding.code}{where}: {finding.message} See `dsource check`.", "yellow")
    for note in profile.notes:
        yield "Note", plain(note)


def _line_rows(label: str, name: str, item: Choke | Waste) -> Iterator[Row]:
    title = " at ".join(filter(None, [name, location(item.file, item.line)]))
    if title:
        yield label, plain(title, "bold")
    if item.source:
        source = plain(item.source, "cyan")
        source.no_wrap, source.overflow = True, "ellipsis"
        yield "", source


def _choke_rows(choke: Choke, waste: Waste | None) -> Iterator[Row]:
    yield from _line_rows("Choke", call_name(choke.stage, choke.function), choke)
    if waste and (waste.file, waste.line) != (choke.file, choke.line):
        yield from _line_rows("Line", "", waste)
    cause = f"{choke.cause} ({CAUSES[choke.cause]})"
    parts = [f"{location(part.file, part.line, short=True) or part.name} {part.share:.0%}" for part in choke.parts]
    if parts:
        cause += ": " + ", ".join(parts[:3])
    yield "Cause", plain(cause)
    yield from zip(("Fix", "Or"), map(plain, choke.advice), strict=False)


def _measurements(profile: ProfileRecord) -> Iterator[tuple[str, str]]:
    step, copy, scaling = profile.step_ms, profile.copy, profile.scaling
    times = {"real": step.real, "dummy": step.dummy, "dummy from host": step.host, "input alone": step.input}
    unit = f"batch of {profile.batch_size}" if profile.batch_size else "element"
    if not profile.stages:
        unit = "step"
    yield "Time", f"{_list_times(times)} per {unit}"
    if profile.choke and profile.waiting_ms is not None:
        lost = {"waiting for data": profile.waiting_ms, "competing for cores": profile.contention_ms}
        if copy:
            lost["copying"] = copy.ms
        yield "Lost", ", ".join(f"{format_ms(ms)} {name}" for name, ms in lost.items() if ms)
    if copy:
        size = filesize.decimal(copy.bytes)
        yield "Copy", f"{size} at {copy.gigabytes_per_second:.1f} GB/s adds {format_ms(copy.ms)}"
    if profile.step_parts:
        yield "Step", f"{profile.consumer}: {_list_times(vars(profile.step_parts))}"
    epoch = f"first batch after {format_ms(profile.first_batch_ms)}"
    if profile.epoch_length:
        epoch += f", {profile.epoch_length:,} examples"
    if profile.filling_ms:
        epoch += f", {format_ms(profile.filling_ms)} per batch while the cache fills"
    if profile.stages:
        yield "Epoch", epoch
    if host := ", ".join(_describe_machine(profile.machine)):
        yield "Host", host
    if scaling and (profile.choke or scaling.devices > 1):
        devices, workers = counted(scaling.devices, "device"), counted(scaling.workers, "worker")
        yield "Scale", f"feeding {devices} takes {scaling.cores:.1f} cores, or {workers} like this pipeline"


def _list_times(times: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {format_ms(ms)}" for name, ms in times.items() if ms is not None)


def _describe_machine(machine: Machine) -> Iterator[str]:
    if machine.backend:
        yield f"{machine.backend} on {machine.device_name or machine.device}"
    if machine.device_utilization is not None:
        yield f"{machine.device_utilization:.0%} utilized"
    if machine.device_peak_bytes:
        yield f"peak {filesize.decimal(machine.device_peak_bytes)}"
    if machine.cores_busy is not None:
        yield f"{machine.cores_busy:.1f} of {machine.cores} cores busy"


def _stage_table(profile: ProfileRecord, rows: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold underline", caption_justify="left")
    shown = sorted(profile.stages, key=lambda stage: -(stage.load_ms or 0))
    if len(shown) > rows:
        del shown[rows - 1 :]  # The caption takes a row.
        table.caption = f"and {len(profile.stages) - len(shown)} cheaper stages; --json and --html list all"
    table.add_column("Stage", no_wrap=True, max_width=28)
    table.add_column("Line", no_wrap=True, max_width=22)
    for heading in ("Own time", "Par.", "Elements", "Bytes"):
        table.add_column(heading, justify="right", no_wrap=True, min_width=len(heading))
    for stage in sorted(shown, key=lambda stage: stage.id):
        is_choke = profile.choke is not None and profile.choke.stage_id == stage.id
        table.add_row(*map(plain, _stage_cells(stage)), style="bold red" if is_choke else "")
    return table


def _stage_cells(stage: StageReport) -> list[str]:
    # The column has no room for a notebook's name beside the cell.
    line = location(stage.file, stage.line, short=True).rpartition(".ipynb, ")[2]
    cells = ["  " * stage.inner + call_name(stage.stage, stage.function), line]
    if stage.own_ms is None:
        return [*cells, "idle"]
    count = ""  # It is unknown before a filter, for example.
    if stage.elements is not None:
        count = f"{stage.elements:,.0f}" if stage.elements >= 9.5 else f"{stage.elements:.2g}"
    cells += [format_ms(stage.own_ms), str(stage.parallelism), count]
    if stage.bytes is not None:
        cells.append(filesize.decimal(round(stage.bytes)).replace("bytes", "B"))
    return cells
