"""Keeping what a rehearsed script prints in a log, whose end is shown if it fails."""

import contextlib
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from dsource.cli.guard import exits
from dsource.cli.output import redirected
from dsource.explain import printable

_SHOWN_LINES, _SHOWN_BYTES = 15, 4000
_REFRESH_SECONDS = 0.3
_STYLES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x08+")
# The script's loggers and progress bars hold on to its stream.
_never_closed: list[TextIO] = []


@contextlib.contextmanager
def logging_to(path: Path, *, takes_descriptors: bool) -> Iterator[None]:
    """Send standard output and error to the file. A terminal shows its last line meanwhile, which may be a question."""
    log = path.open("a", 1, "utf-8", "backslashreplace")
    _never_closed.append(log)
    with contextlib.ExitStack() as stack:
        terminal = sys.stderr
        for stream in (sys.__stdout__, sys.__stderr__) if takes_descriptors else ():
            if stream:
                original = stack.enter_context(redirected(stream, to=log.fileno()))
                terminal = original if stream is terminal else terminal
        exits.standard_errors.append(terminal)
        stack.callback(exits.standard_errors.pop)
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        if terminal.isatty():
            stack.enter_context(_showing_last_line(path, terminal))
        yield


def end_of(path: Path) -> str:
    """Return the log's last lines for an error message, or nothing if it is empty."""
    lines = _last_lines(path)[-_SHOWN_LINES:]
    return "".join(["\nThe script's output ended with:" * bool(lines), *(f"\n  {line}" for line in lines)])


def _last_lines(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SHOWN_BYTES))
        text = _STYLES.sub("", file.read().decode(errors="replace"))
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))  # A progress bar draws over itself.
    return [printable(line) for line in lines if line.strip()]


@contextlib.contextmanager
def _showing_last_line(path: Path, terminal: TextIO) -> Iterator[None]:
    is_over = threading.Event()

    def show() -> None:
        while not is_over.wait(_REFRESH_SECONDS):
            line = f"Rehearsing the script  {''.join(_last_lines(path)[-1:])}"
            print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=terminal, flush=True)
        print("\r\x1b[K", end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, name="dsource-status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
