"""A profile on one screen, answer first."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import filesize
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from dsource.durations import format_ms
from dsource.profiling.render.text import location, plain
from dsource.profiling.render.verdict import CAUSES, headline
from dsource.profiling.reports.profile import Choke, Profile, StageReport

_COLOURS = {"input-bound": "red", "compute-bound": "green", "inconclusive": "yellow", "input-only": "cyan"}
_MIN_ROWS = 4
_ROWS_IN_A_FILE = 12


def render_profile(profile: Profile) -> RenderableType:
    verdict, _, rest = headline(profile).partition(":")
    facts = Table.grid(padding=(0, 1))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, text in (*(_choke(profile.choke) if profile.choke else ()), *_times(profile), *_warnings(profile)):
        facts.add_row(label, text)
    answer = Group(Text.assemble((verdict + ":", f"bold {_COLOURS[profile.verdict]}"), rest), facts)
    return _Screen(answer, profile)


@dataclass
class _Screen:
    """The answer, and as many stages as leave it in sight."""

    answer: RenderableType
    profile: Profile

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        # The table's heading and the next prompt take a line each.
        room = console.height - len(console.render_lines(self.answer, options)) - 2
        rows = max(room, _MIN_ROWS) if console.is_terminal else _ROWS_IN_A_FILE
        yield self.answer
        yield _stages(self.profile, rows)


def _choke(choke: Choke) -> Iterator[tuple[str, Text]]:
    name = f"{choke.stage}({choke.function})" if choke.function else choke.stage
    where = f" at {location(choke.file, choke.line)}" if choke.file else ""
    yield "Choke", plain(name + where, "bold")
    if choke.source:
        yield "", _one_line(plain(choke.source, "cyan"))
    parts = ", ".join(
        f"{location(part.file, part.line, short=True) or part.name} {part.share:.0%}" for part in choke.parts[:3]
    )
    yield "Cause", plain(f"{choke.cause} ({CAUSES[choke.cause]})" + (f": {parts}" if parts else ""))
    for index, idea in enumerate(choke.advice[:2]):
        yield "Fix" if index == 0 else "Or", plain(idea)


def _times(profile: Profile) -> Iterator[tuple[str, Text]]:
    times, machine = profile.step_ms, profile.machine
    lanes = {"real": times.real, "dummy": times.dummy, "dummy from host": times.host, "input alone": times.input}
    size = f" per batch of {profile.batch_size}" if profile.batch_size else " per element"
    yield "Time", plain(", ".join(f"{name} {format_ms(ms)}" for name, ms in lanes.items() if ms is not None) + size)
    if profile.choke and profile.waiting_ms is not None:
        lost = {"waiting for data": profile.waiting_ms, "competing for cores": profile.contention_ms}
        lost["copying"] = profile.copy.ms if profile.copy else None
        yield "Lost", plain(", ".join(f"{format_ms(ms)} {name}" for name, ms in lost.items() if ms))
    if copy := profile.copy:
        yield (
            "Copy",
            plain(f"{filesize.decimal(copy.bytes)} at {copy.gigabytes_per_second:.1f} GB/s adds {format_ms(copy.ms)}"),
        )
    if parts := profile.step_parts:
        split = {"forward": parts.forward, "backward": parts.backward, "update": parts.update}
        yield (
            "Step",
            plain(f"{profile.consumer}: " + ", ".join(f"{name} {format_ms(ms)}" for name, ms in split.items())),
        )
    start = [f"first batch after {format_ms(profile.first_batch_ms)}"]
    start += [f"{profile.epoch_length:,} examples"] if profile.epoch_length else []
    start += [f"{format_ms(profile.filling_ms)} per batch while the cache fills"] if profile.filling_ms else []
    yield "Epoch", plain(", ".join(start))
    host = [f"{machine.backend} on {machine.device_name or machine.device}"] if machine.backend else []
    host += [f"{machine.device_utilization:.0%} utilized"] if machine.device_utilization is not None else []
    host += [f"peak {filesize.decimal(machine.device_peak_bytes)}"] if machine.device_peak_bytes else []
    host += [f"{machine.cores_busy:.1f} of {machine.cores} cores busy"] if machine.cores_busy is not None else []
    yield "Host", plain(", ".join(host))
    if (scaling := profile.scaling) and (profile.choke or scaling.devices > 1):
        devices = f"{scaling.devices} device{'s' * (scaling.devices > 1)}"
        workers = f"{scaling.workers} worker{'s' * (scaling.workers > 1)}"
        yield "Scale", plain(f"feeding {devices} takes {scaling.cores:.1f} cores, or {workers} like this pipeline")


def _warnings(profile: Profile) -> Iterator[tuple[str, Text]]:
    for finding in profile.findings:
        where = f" at {location(finding.file, finding.line, short=True)}" if finding.file else ""
        yield "Fault", plain(f"{finding.code}{where}: {finding.message} See `dsource check`.", "yellow")
    for note in profile.notes:
        yield "Note", plain(note)


def _stages(profile: Profile, rows: int) -> Table:
    count = rows if len(profile.stages) <= rows else rows - 1  # The caption takes one.
    shown = sorted(profile.stages, key=lambda stage: -(stage.load_ms or 0))[:count]
    hidden = len(profile.stages) - len(shown)
    table = Table(box=None, pad_edge=False, header_style="bold underline", caption_justify="left")
    table.caption = f"and {hidden} cheaper stage{'s' * (hidden > 1)}; --json and --html list all" if hidden else None
    table.add_column("Stage", no_wrap=True, max_width=28)
    table.add_column("Line", no_wrap=True, max_width=22)
    for heading in ("Own time", "Par.", "Elements", "Bytes"):
        table.add_column(heading, justify="right", no_wrap=True, min_width=len(heading))
    for stage in sorted(shown, key=lambda stage: stage.id):
        is_choke = profile.choke is not None and profile.choke.stage_id == stage.id
        table.add_row(*map(plain, _row(stage)), style="bold red" if is_choke else "")
    return table


def _row(stage: StageReport) -> list[str]:
    name = "  " * stage.inner + (f"{stage.stage}({stage.function})" if stage.function else stage.stage)
    if stage.own_ms is None:
        return [name, location(stage.file, stage.line, short=True), "idle"]
    count = stage.elements or 0
    return [
        name,
        location(stage.file, stage.line, short=True),
        format_ms(stage.own_ms),
        str(stage.parallelism),
        f"{count:,.0f}" if count >= 9.5 else f"{count:.2g}",
        filesize.decimal(round(stage.bytes)).replace("bytes", "B") if stage.bytes is not None else "",
    ]


def _one_line(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "ellipsis"
    return text
