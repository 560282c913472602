"""The command group. A command's module is imported only when it is asked for."""

import importlib
import warnings

import click

from dsource import __version__
from dsource.cli.exits import enforce_interrupts, exit_now

COMMANDS = {
    "profile": "Is the model waiting for data, and which line is to blame?",
    "tune": "Try fixes for a slow pipeline, and measure each.",
    "check": "Find data that is silently wrong.",
    "show": "Draw examples as the model will see them.",
    "train": "Train with per-example gradients, clipping or privacy.",
    "score": "Rank examples by loss and self-influence.",
    "report": "Show a saved result.",
    "compare": "Show what changed between two saved profiles.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"dsource.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dsource")
def main() -> None:
    """Does a Keras model's data arrive fast enough, is it right, and what does each example do?

    Try: dsource profile demo
    """


def run() -> None:
    enforce_interrupts()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        main(prog_name="dsource")
    except SystemExit as stop:
        if not stop.code:
            raise
        exit_now(stop.code if isinstance(stop.code, int) else 2)
