"""The command group. A command's module is imported only when it is asked for."""

import contextlib
import importlib
import sys
import threading
import traceback
import warnings
from typing import NoReturn

import click

from dsource import __version__
from dsource.cli.guard import linux
from dsource.cli.guard.exits import COULD_NOT_RUN, end_process, take_over_process
from dsource.cli.guard.keeper import become_worker
from dsource.cli.guard.protection import wanted_level, work_under
from dsource.errors import DsourceError
from dsource.explain import explain, printable

COMMANDS = {
    "profile": "Where does the training's time go, and which line is to blame?",
    "tune": "Try fixes for a slow pipeline, and patch your code with those that win.",
    "check": "Find data that is silently wrong.",
    "show": "Draw examples as the model will see them.",
    "prepare": "Decode the data once, into a store that is many times faster to read.",
    "train": "Train with per-example gradients, clipping or privacy.",
    "score": "Rank examples by loss and self-influence.",
    "report": "Show a saved result.",
    "compare": "Show what changed between two saved profiles.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"dsource.cli.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dsource")
def main() -> None:
    """Does a Keras model's data arrive fast enough, is it right, and what does each example do?

    Try: dsource profile demo
    """


def run() -> NoReturn:
    """Run the command line as the whole process, and end that."""
    _start_keeper()
    take_over_process()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    threading.excepthook = _report_failed_thread
    # Never closed, so that the user's threads can neither save nor print to standard output up to the very end.
    guards = contextlib.ExitStack()
    status = 0
    try:
        main(prog_name="dsource", obj=guards)
    except SystemExit as stop:
        status = int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
        status = COULD_NOT_RUN
    end_process(status)


def _start_keeper() -> None:
    """Go on in a worker process, where the system allows that."""
    try:
        level = wanted_level()
        if linux.IS_LINUX:
            work_under(become_worker(wants_own_mounts=level in (None, "overlay")))
    except DsourceError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(COULD_NOT_RUN)


def _report_failed_thread(failure: threading.ExceptHookArgs) -> None:
    if isinstance(failure.exc_value, Exception):
        print("Warning: a thread failed. " + printable(explain(failure.exc_value), keep="\n"), file=sys.stderr)
