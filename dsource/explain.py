"""Short accounts of exceptions from the user's code, which TensorFlow wraps in pages of detail."""

import linecache
import re

from dsource.cells import is_cell, place, typed_lines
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
    """Return the text with the characters that could steer a terminal, or reorder a line, spelled out."""

    def spelled_out(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        return ascii(match[0])[1:-1]

    return _STEERING.sub(spelled_out, text)


def summary(error: BaseException) -> str:
    """Return the error's type and its message on one line, without tracebacks or TensorFlow's node names."""
    text = str(error).split("Traceback (most recent call last)")[0]
    if isinstance(error, SyntaxError) and is_cell(error.filename or ""):
        text = error.msg  # The rest would name a kernel's temporary file.
    for pattern in _NOISE:
        text = re.sub(pattern, " ", text)
    text = " ".join(text.split())
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + " ..."
    if isinstance(error, DsourceError) or re.match(r"\w+(Error|Exception): ", text):
        return text
    return f"{type(error).__name__}: {text}".rstrip(": ")


def source_line(file: str | None, line: int | None) -> str | None:
    if not file or not line:
        return None
    text = linecache.getline(file, line)
    if file in typed_lines:
        text = "".join(typed_lines[file][line - 1 : line])
    return text.strip()[:_MAX_CHARACTERS] or None


def quote_line(file: str, line: int) -> str:
    return f"  {place(file, line)}\n    {source_line(file, line) or ''}"


def explain(error: BaseException) -> str:
    """Return what went wrong, and the user's line where it did."""
    if isinstance(error, DsourceError):
        return str(error)
    line = failing_line(error)
    if line is None:
        return summary(error)
    return f"{summary(error)}\n{quote_line(*line)}"
