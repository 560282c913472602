"""An audit for the terminal: the findings first, then how much was read and what could not be checked."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from dsource.durations import format_ms
from dsource.profiling.render.text import location, plain
from dsource.profiling.reports.audit import Audit, Reading
from dsource.profiling.reports.finding import Finding

_LIMITS = {
    "examples": "stopped at --max-examples",
    "time": "stopped at --duration",
    "memory": "stopped to spare memory",
    "endless": "endless, read as one stream",
}


def render_audit(audit: Audit) -> RenderableType:
    count = len(audit.findings)
    verdict = f"{count} finding{'' if count == 1 else 's'}" if count else "No findings"
    headline = Text.assemble((verdict, "bold red" if count else "bold green"), " in ", plain(audit.target))
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="dim", no_wrap=True)
    summary.add_column(overflow="fold")
    for title, lines in _summary(audit):
        for index, line in enumerate(lines):
            summary.add_row("" if index else title, plain(line))
    return Group(headline, *(part for finding in audit.findings for part in _finding(finding)), Text(), summary)


def audit_text(audit: Audit) -> str:
    console = Console(width=110, color_system=None, highlight=False)
    with console.capture() as captured:
        console.print(render_audit(audit))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def describe_reading(reading: Reading) -> str:
    counts = reading.examples
    amount = " and ".join(f"{count:,}" for count in dict.fromkeys(counts))
    if not reading.complete and reading.epoch_length and reading.limit != "endless":
        amount += f" of {reading.epoch_length:,}"
    epochs = f"{len(counts)} epochs of " if len(counts) > 1 else ""
    batches = f"in batches of {reading.batch_size:,}" if reading.batch_size else "unbatched"
    limit = f" ({_LIMITS[reading.limit]})" if reading.limit else ""
    return f"{reading.mode}: {epochs}{amount} examples, {batches}, {format_ms(reading.seconds * 1000)}{limit}"


def _finding(finding: Finding) -> Iterator[RenderableType]:
    yield Text()
    yield Text.assemble(plain(finding.code, "bold red"), "  ", plain(location(finding.file, finding.line), "cyan"))
    lines = [plain(finding.source, "dim")] if finding.source else []
    lines += [plain(finding.message), Text.assemble(("Fix: ", "bold"), plain(finding.fix))]
    yield Padding(Group(*lines), (0, 0, 0, 2), expand=False)


def _summary(audit: Audit) -> Iterator[tuple[str, list[str]]]:
    codes_by_reason = defaultdict(list)
    for skipped in audit.skipped:
        codes_by_reason[skipped.reason].append(skipped.code)
    yield "Read", [describe_reading(reading) for reading in audit.readings]
    yield "Passed", [", ".join(audit.passed)] if audit.passed else []
    yield "Not checked", [f"{', '.join(codes)}: {reason}" for reason, codes in codes_by_reason.items()]
    yield "Ignored", [", ".join(audit.ignored)] if audit.ignored else []
    yield "Note", list(audit.notes)
