"""Delivering a result: to the terminal, as JSON, as a page. Standard output holds nothing else."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TextIO

import click

from dsource.cli.guard.protection import current_guard
from dsource.errors import DsourceError
from dsource.explain import printable
from dsource.files import write_text

if TYPE_CHECKING:
    from dsource.profiling.results import Report

_CODE_AND_MODELS = (".py", ".ipynb", ".keras", ".h5")
_standard_outputs: list[TextIO] = []


class TextResult(Protocol):
    def to_json(self) -> str: ...
    def to_text(self) -> str: ...


def say(message: str) -> None:
    click.echo(message, err=True)


def print_result(text: str) -> None:
    click.echo(text, file=_standard_outputs[-1])


def print_diff(diff: bytes) -> None:
    """Print a diff byte for byte, except to a terminal, which the user's text must not steer."""
    stream = _standard_outputs[-1]
    if stream.isatty() or not hasattr(stream, "buffer"):
        stream.write(printable(diff.decode(errors="replace").replace("\r\n", "\n"), keep="\n\t"))
    else:
        stream.flush()
        stream.buffer.write(diff)
    stream.flush()


def claim_outputs(outputs: Sequence[str | Path | None], inputs: Sequence[str | Path | None] = ()) -> None:
    """Let dsource write these files, unless one would replace an input, the user's code or a model, or another."""
    paths = [Path(output).resolve() for output in outputs if output and output != "-"]
    existing = [name for name in inputs if name and os.path.exists(name)]  # noqa: PTH110
    for path in paths:
        if paths.count(path) > 1:
            raise DsourceError(f"Two outputs would both go to {path}. Give each a name of its own.")
        if path.is_file() and (path.suffix in _CODE_AND_MODELS or any(map(path.samefile, existing))):
            raise DsourceError(f"Writing to {path} would replace an input, code or a model. Give another name.")
    for path in paths:
        current_guard().allow_file(path)


def deliver(result: "Report", json_path: str | None, html_path: str | None = None, *, aside: bool = False) -> None:
    """Write the files, and show the result: on standard error if it is `aside`."""
    from rich.console import Console

    # Files first, and the terminal in any case: a closed pipe or a full disk then loses only its own copy.
    try:
        if json_path and json_path != "-":
            write_text(json_path, result.to_json() + "\n")
        if html_path:
            write_text(html_path, result.to_html())
    finally:
        cell = current_guard().cell
        if cell:
            cell.result = result
        if json_path == "-":
            print_result(result.to_json())
        elif not cell:
            Console(file=sys.stderr if aside else _standard_outputs[-1], highlight=False).print(result, crop=False)


def deliver_text(result: TextResult, json_path: str | None) -> None:
    if json_path == "-":
        print_result(result.to_json())
        return
    print_result(result.to_text())
    if json_path:
        write_text(json_path, result.to_json() + "\n")


@contextlib.contextmanager
def standard_output_reserved() -> Iterator[None]:
    """Send whatever else is printed, by Python, native code or a child process, to standard error."""
    with contextlib.ExitStack() as stack:
        stream: TextIO = sys.stdout
        if isinstance(stream, io.TextIOWrapper):
            # A redirected stream on Windows, or an ASCII locale, lacks some characters.
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
        if sys.__stdout__ and stream is sys.__stdout__:
            stream = stack.enter_context(redirected(sys.__stdout__, to=sys.stderr.fileno()))
        else:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        _standard_outputs.append(stream)
        stack.callback(_standard_outputs.pop)
        yield


@contextlib.contextmanager
def redirected(stream: TextIO, to: int) -> Iterator[TextIO]:
    """Point a stream's descriptor at `to`, and give a new stream that leads where it led before."""
    descriptor = stream.fileno()
    stream.flush()
    with os.fdopen(os.dup(descriptor), "w", 1, stream.encoding, "backslashreplace") as original:
        os.dup2(to, descriptor)
        try:
            yield original
        finally:
            stream.flush()
            os.dup2(original.fileno(), descriptor)
