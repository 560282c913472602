"""Keeping the code that IPython compiles on the lines of the cell where it was typed.

IPython drops a cell's leading blank lines, joins a magic's continued lines, and compiles what follows `%%time` or
`%%capture` as if it came from nowhere.
"""

import linecache
import sys
import traceback
from collections.abc import Callable

from dsource import cells
from dsource.patches import Function, Patches
from dsource.usercode import Line

_COMPILER = "IPython.core.compilerop:CachingCompiler"
_following: list[Patches] = []


def follow_cell_lines(patches: Patches) -> None:
    if _following:
        return
    _following.append(patches)
    patches.callback(_following.clear)
    patches.wrap("IPython.core.interactiveshell:InteractiveShell.transform_cell", _transform)
    patches.wrap(f"{_COMPILER}.cache", _cache)
    patches.wrap(f"{_COMPILER}.ast_parse", _compile)
    patches.wrap(f"{_COMPILER}.__call__", _compile)


def on_typed_lines(code: str, typed: str) -> str:
    """Return the Python that IPython made of `typed`, with blank lines in place of those that it removed."""
    remaining = iter(typed.split("\n"))
    code_lines = iter(code.lstrip().split("\n"))
    lines: list[str] = []
    for line in remaining:
        if not line.strip() and not any(lines):
            lines.append("")
            continue
        lines.append(next(code_lines, ""))
        is_magic = "get_ipython()" in lines[-1] and "get_ipython()" not in line
        while is_magic and line.endswith("\\"):
            line = next(remaining, "")
            lines.append("")
    return "\n".join([*lines, *code_lines]).rstrip("\n") + "\n"


def _transform(original: Callable[..., str], raw_cell: str) -> str:
    code = original(raw_cell)
    if not code.lstrip("\n")[:1].isspace():  # Otherwise its indentation is an error, which must stay one.
        code = on_typed_lines(code, raw_cell)
    magic = _running_magic()
    if magic is None:
        return code
    if not _typed_at(magic).startswith("%%"):
        return "\n" * (magic.number - 1) + code
    # AutoGraph reads a function's source from this list. It is changed in place, since IPython 7 keeps it too.
    linecache.getlines(magic.file)[magic.number :] = code.splitlines(keepends=True)
    return "\n" * magic.number + code


def _cache(original: Callable[..., str], code: str, number: int = 0, raw_code: str | None = None) -> str:
    magic = _running_magic()
    if magic:
        return magic.file
    file = original(code, number, raw_code=raw_code)
    cells.typed_lines[file] = (raw_code or code).split("\n")
    if ".ipynb:" not in file.lower():
        cells.prompt_numbers[file] = number
    return file


def _compile(
    original: Function, source: object, filename: str = "<unknown>", *args: object, **kwargs: object
) -> object:
    if filename.startswith(("<unknown>", "<timed ", "<magic-timeit")):
        magic = _running_magic()
        if magic:
            filename = magic.file
    return original(source, filename, *args, **kwargs)


def _running_magic() -> Line | None:
    """Return the line of the magic that is running, if that is one whose code stands in the cell."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        line = Line(frame.f_code.co_filename, number)
        if line.file in cells.typed_lines:
            if _typed_at(line).startswith("%%") or "%time" in _typed_at(line):
                return line
            return None
    return None


def _typed_at(line: Line) -> str:
    return "".join(cells.typed_lines[line.file][line.number - 1 : line.number]).strip()
