"""An audit for the terminal: findings and suspicions first, then how much was read and what could not be checked."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from dsource.profiling.render.text import Row, counted, labelled_rows, location, plain
from dsource.profiling.reports.audit import AuditRecord, Reading
from dsource.profiling.reports.record import Finding
from dsource.units import format_ms

_COPIES_IN_TEXT = 5
_LIMITS = {
    "examples": "stopped at --max-examples",
    "time": "stopped at --duration",
    "memory": "stopped to spare memory",
    "endless": "endless, read as one stream",
}


def render_audit(audit: AuditRecord) -> RenderableType:
    verdict = Text("No findings", "bold green")
    if audit.findings:
        verdict = Text(counted(len(audit.findings), "finding"), "bold red")
    if audit.suspicions:
        joint = " and " if audit.findings else ", but "
        verdict = Text.assemble(verdict, joint, (counted(len(audit.suspicions), "suspicion"), "bold yellow"))
    elif audit.copies and not audit.findings:
        verdict = Text.assemble(verdict, ", but ", (f"{counted(len(audit.copies), 'pair')} of copies", "bold yellow"))
    headline = Text.assemble(verdict, " in ", plain(audit.target))
    faults = [_finding(finding, finding.code, "bold red") for finding in audit.findings]
    faults += [_finding(doubt, f"{doubt.code} (suspected)", "bold yellow") for doubt in audit.suspicions]
    summary = labelled_rows(_summary_rows(audit), label_style="dim", gap=2)
    return Group(headline, plain(audit.coverage, "dim"), *faults, Text(), summary)


def audit_text(audit: AuditRecord) -> str:
    """Return the audit as text with no colours."""
    console = Console(width=110, color_system=None, highlight=False)
    with console.capture() as captured:
        console.print(render_audit(audit))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def describe_reading(reading: Reading) -> str:
    """Return a line such as `train: 2 epochs of 6,000 examples, in batches of 32, 1.2 s`."""
    amount = " and ".join(f"{count:,}" for count in dict.fromkeys(reading.examples))
    if not reading.complete and reading.epoch_length and reading.limit != "endless":
        amount += f" of {reading.epoch_length:,}"
    if len(reading.examples) > 1:
        amount = f"{len(reading.examples)} epochs of {amount}"
    batches = f"in batches of {reading.batch_size:,}" if reading.batch_size else "unbatched"
    text = f"{reading.mode}: {amount} examples, {batches}, {format_ms(reading.seconds * 1000)}"
    if reading.loop:
        text = f"{reading.loop}, {text}"
    if reading.limit:
        text += f" ({_LIMITS[reading.limit]})"
    return text


def _finding(finding: Finding, label: str, style: str) -> RenderableType:
    title = Text.assemble(plain(label, style), "  ", plain(location(finding.file, finding.line), "cyan"))
    lines = [plain(finding.message), Text.assemble(("Fix: ", "bold"), plain(finding.fix))]
    if finding.source:
        lines.insert(0, plain(finding.source, "dim"))
    return Group(Text(), title, Padding(Group(*lines), (0, 0, 0, 2), expand=False))


def _summary_rows(audit: AuditRecord) -> Iterator[Row]:
    codes_by_reason = defaultdict(list)
    for skipped in audit.skipped:
        codes_by_reason[skipped.reason].append(skipped.code)
    copies = [str(copy) for copy in audit.copies[:_COPIES_IN_TEXT]]
    if len(audit.copies) > _COPIES_IN_TEXT:
        copies.append(f"and {len(audit.copies) - _COPIES_IN_TEXT:,} more, which --json and --html list")
    sections = {
        "Copies": copies,
        "Read": [describe_reading(reading) for reading in audit.readings],
        "Passed": [", ".join(audit.passed)],
        "Not checked": [f"{', '.join(codes)}: {reason}" for reason, codes in codes_by_reason.items()],
        "Does not apply": [", ".join(audit.inapplicable)],
        "Ignored": [", ".join(audit.ignored)],
        "Note": list(audit.notes),
    }
    if audit.suspicions and not audit.strict:
        sections["Note"].append("A suspicion rests on statistics or may be meant, so it fails only with --strict.")
    for label, lines in sections.items():
        for line in filter(None, lines):
            yield label, plain(line)
            label = ""
