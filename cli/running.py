"""What surrounds every command: quiet libraries, a clean standard output, and one handler for errors."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import click

from dsource.cli.exits import INTERRUPTED
from dsource.explain import explain, printable

COULD_NOT_RUN = 2


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--verbose` to a command, and turn its errors into a short message and exit status 2."""

    @click.option("-v", "--verbose", is_flag=True, help="Show TensorFlow's own messages, and tracebacks.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: Any) -> None:
        try:
            with contextlib.nullcontext() if verbose else _without_chatter():
                command(**options)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(INTERRUPTED)
        except SystemExit as stop:
            click.echo(f"Error: Your code called sys.exit({stop.code!r}) before the command had finished.", err=True)
            sys.exit(COULD_NOT_RUN)
        except Exception as error:
            if verbose:
                traceback.print_exc()
            click.echo("Error: " + printable(explain(error), keep="\n"), err=True)
            sys.exit(COULD_NOT_RUN)

    return wrapper


@contextlib.contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Send what the user's code prints to standard error, so that standard output holds only the result."""
    with _redirected(1, to=sys.stderr), contextlib.redirect_stdout(sys.stderr):
        yield


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Drop what native code writes to standard error. Some of TensorFlow's lines ignore its log level."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_is_error)
    if sys.stderr is not sys.__stderr__:
        yield
        return
    with (
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as terminal,
        tempfile.TemporaryFile("w") as sink,
        _redirected(2, to=sink),
        contextlib.redirect_stderr(terminal),
    ):
        yield


@contextlib.contextmanager
def _redirected(descriptor: int, to: Any) -> Iterator[None]:
    if sys.stdout is not sys.__stdout__ and descriptor == 1:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(descriptor)
    os.dup2(to.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
