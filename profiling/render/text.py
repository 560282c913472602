"""Pieces of text that the renderers share."""

from collections.abc import Iterable
from pathlib import Path

from rich.table import Table
from rich.text import Text

from dsource.cells import place, readable_name
from dsource.explain import printable

Row = tuple[str, Text]  # a label, which may be empty, and what it labels


def plain(text: object, style: str = "") -> Text:
    """Return the user's text as it is: never markup, and with control characters spelled out."""
    return Text(printable(str(text)), style)


def styled_headline(headline: str, colour: str) -> Text:
    """Colour the verdict, which is the part up to the first colon."""
    verdict, _, reason = headline.partition(":")
    return Text.assemble(plain(verdict + ":", f"bold {colour}"), plain(reason))


def labelled_rows(rows: Iterable[Row], label_style: str = "bold", gap: int = 1) -> Table:
    table = Table.grid(padding=(0, gap))
    table.add_column(style=label_style, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, text)
    return table


def counted(count: int, noun: str) -> str:
    """Return `1 worker` or `2 workers`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def call_name(stage: str, function: str | None) -> str:
    """Return `map(decode)`, or `batch` for a stage with no function."""
    return f"{stage}({function})" if function else stage


def location(file: str | None, line: int | None, *, short: bool = False, form: str = "{}") -> str:
    """Return the place inside `form`, or nothing without a file. With `short`, the file has no folder."""
    if not file:
        return ""
    path = Path(readable_name(file))
    if short:
        path = Path(path.name)
    elif path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return form.format(place(str(path), line))
