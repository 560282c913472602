"""Short accounts of exceptions from the user's code, which TensorFlow wraps in pages of detail."""

import linecache
import re

from dsource.errors import DsourceError
from dsource.usercode import failing_line

_MAX_CHARACTERS = 500
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NOISE = [
    r"\x1b\[[0-9;]*m",
    r"\{\{function_node [^}]*\}\}",
    r"\[\[(?:\{\{node [^}]*\}\}|[^\]]*)\]\]",
    r"\[Op:[^\]]*\]( name: ?\S*)?",
    r"(?s)Arguments received by .*",
    r"(?s)=== Source Location Trace.*",
    r"Detected at node \S+ defined at \(most recent call last\):|<stack traces unavailable>",
    r"Error in user-defined function passed to \S+ transformation with iterator: \S+",
    r"Graph execution error:|in user code:",
    r"(?m)^\s*File \"[^\"]+\", line \d+.*(\n {4,}\S.*)*",
]


def printable(text: str, *, keep: str = "") -> str:
    """Text with the characters that could steer a terminal, or reorder a line, spelled out."""
    return _STEERING.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def summary(error: BaseException) -> str:
    """The error's type and its message on one line, without tracebacks or TensorFlow's node names."""
    text = str(error).split("Traceback (most recent call last)")[0]
    for pattern in _NOISE:
        text = re.sub(pattern, " ", text)
    text = " ".join(text.split())
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + " ..."
    wrapped = isinstance(error, DsourceError) or re.match(r"\w+(Error|Exception): ", text)
    return text if wrapped else f"{type(error).__name__}: {text}".rstrip(": ")


def source_line(file: str | None, line: int | None) -> str | None:
    return (linecache.getline(file, line).strip()[:_MAX_CHARACTERS] or None) if file and line else None


def quote_line(file: str, line: int) -> str:
    return f"  {file}:{line}\n    {source_line(file, line) or ''}"


def explain(error: BaseException) -> str:
    """What went wrong, and the user's line where it did."""
    if isinstance(error, DsourceError):
        return str(error)
    where = failing_line(error)
    return summary(error) + (f"\n{quote_line(*where)}" if where else "")
