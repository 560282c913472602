"""Pieces of text that the renderers share."""

from pathlib import Path

from rich.text import Text

from dsource.explain import printable


def plain(text: object, style: str = "") -> Text:
    """The user's text as it is: never markup, and with control characters spelled out."""
    return Text(printable(str(text)), style)


def location(file: str | None, line: int | None, *, short: bool = False) -> str:
    """`file:line`, relative to the working directory where that is possible; with `short`, by its name alone."""
    if file is None:
        return ""
    path = Path(file)
    if short:
        path = Path(path.name)
    elif path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f"{path}:{line}" if line else str(path)
