"""What surrounds every command: quiet libraries, a guard on the user's code, and one handler for errors."""

import contextlib
import functools
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from dsource.cli.guard import exits
from dsource.cli.guard.protection import Guard, KernelCell, guarding
from dsource.cli.output import redirected, say, standard_output_reserved
from dsource.explain import explain, printable
from dsource.gpu_memory import keep_tensorflow_off_gpus


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--verbose` to a command, guard the code that it runs, and turn its errors into a message and status 2."""

    @click.option(
        "-v", "--verbose", is_flag=True, help="Show a script's output, TensorFlow's own messages, and tracebacks."
    )
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: object) -> None:
        with contextlib.ExitStack() as own_stack:
            context, stdout = click.get_current_context(), sys.stdout
            stack, cell = context.find_object(contextlib.ExitStack) or own_stack, context.find_object(KernelCell)
            stack.enter_context(standard_output_reserved())
            if cell:  # A cell prints as it always does.
                stack.enter_context(contextlib.redirect_stdout(stdout))
            if not verbose:
                stack.enter_context(_without_chatter_for_now() if cell else _without_chatter())
            keep_tensorflow_off_gpus()
            guard = stack.enter_context(guarding(cell))
            guard.shows_output = verbose
            exits.at_last.append(guard.settle)
            stack.callback(exits.at_last.remove, guard.settle)
            with _errors_explained(guard, verbose):
                command(**options)
                _name_refused_attempts(guard)

    return wrapper


@contextlib.contextmanager
def _errors_explained(guard: Guard, verbose: bool) -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(128 + signal.SIGINT)
    except SystemExit as stop:
        say(f"Error: Your code called sys.exit({stop.code!r}) before the command had finished.")
        sys.exit(exits.COULD_NOT_RUN)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        message, cause = explain(error), guard.cause_of(error)
        if cause not in message:
            message += f"\n{cause}"
        say("Error: " + printable(message, keep="\n"))
        sys.exit(exits.COULD_NOT_RUN)


def _name_refused_attempts(guard: Guard) -> None:
    """Say what was kept off the network, unless the report does."""
    for attempt in dict.fromkeys(guard.network.refused[guard.network.reported :]):
        say(printable(f"Note: {attempt}."))


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Drop what native code writes to standard error. Some of TensorFlow's lines ignore its log level."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_is_error)
    with contextlib.ExitStack() as stack:
        if sys.__stderr__ and sys.stderr is sys.__stderr__:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            stack.callback(os.close, nowhere)
            terminal = stack.enter_context(redirected(sys.__stderr__, to=nowhere))
            stack.enter_context(contextlib.redirect_stderr(terminal))
        yield


@contextlib.contextmanager
def _without_chatter_for_now() -> Iterator[None]:
    """Do that in a kernel, whose own `sys.stderr` needs no descriptor, and leave its log levels alone."""
    with contextlib.ExitStack() as stack:
        if sys.__stderr__ and sys.stderr is not sys.__stderr__:
            nowhere = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(redirected(sys.__stderr__, to=nowhere.fileno()))
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
