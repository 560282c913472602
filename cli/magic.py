"""`%%dsource profile`, `check` and `tune`: the commands, run on a cell inside the user's kernel."""

import contextlib
import shlex
import signal
import sys

import click
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from dsource.cells import readable_name
from dsource.cli.guard.protection import KernelCell, is_guarding
from dsource.cli.main import main
from dsource.cli.scripts.cell_lines import follow_cell_lines
from dsource.patches import Patches
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.rehearsal.instrument import HookAdder

COMMANDS = ("profile", "check", "tune")
RESULT_NAME = "dsource_result"
_loaded = contextlib.ExitStack()


def load(shell: InteractiveShell) -> None:
    """Add the magic, and from now on note the line on which each dataset is built."""

    def dsource(line: str, cell: str) -> object:
        """Rehearse the cell's training, report on it, and undo it. Nothing after the training runs.

        Write `%%dsource profile`, `check` or `tune`, with the command's flags. The result stays in `dsource_result`.
        """
        if is_guarding():  # The whole notebook is a command's target, and this cell is a part of it.
            shell.run_cell(cell)
            return None
        return _run_command(shell, line, cell)

    def watch_afresh(*_: object) -> None:
        """Start anew after each cell, which lets go of the frames that it has left."""
        watching.close()
        watching.enter_context(watch_call_sites())

    shell.register_magic_function(dsource, "cell")
    if is_guarding():
        return
    _loaded.callback(shell.magics_manager.magics["cell"].pop, "dsource", None)
    patches = Patches()
    _loaded.callback(patches.close)
    follow_cell_lines(patches)
    watching = _loaded.enter_context(contextlib.ExitStack())
    watch_afresh()
    shell.events.register("post_run_cell", watch_afresh)
    _loaded.callback(shell.events.unregister, "post_run_cell", watch_afresh)


def unload() -> None:
    _loaded.close()


def _run_command(shell: InteractiveShell, line: str, text: str) -> object:
    command, *flags = _words(line) or [""]
    if command not in COMMANDS:
        raise UsageError("Write %%dsource profile, %%dsource check or %%dsource tune, and then that command's flags.")
    source = shell.transform_cell(text)
    file = shell.compile.cache(source, shell.execution_count, raw_code=text)

    def run() -> None:
        # As `%%time` does. `run_cell` would be stopped half way, with the shell's own state changed.
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        exec(shell.compile(tree, file, "exec"), shell.user_global_ns, shell.user_ns)

    cell = KernelCell(run, source, shell.user_ns)
    with contextlib.closing(Patches()) as restore:
        restore.callback(setattr, shell, "ast_transformers", shell.ast_transformers)
        shell.ast_transformers = [*shell.ast_transformers, HookAdder(file)]
        # `%%capture` replaces these, and may never get to put them back.
        for owner, name in ((shell, "display_pub"), (sys, "displayhook"), (sys, "excepthook")):
            restore.set(owner, name, getattr(owner, name))
        try:
            main([command, readable_name(file), *flags], "%%dsource", standalone_mode=False, obj=cell)
        except click.ClickException as error:
            raise UsageError(error.format_message()) from None
        except (SystemExit, click.Abort) as stop:
            # The command has said why. An exception keeps "Run all" from going on to the next cell.
            if getattr(stop, "code", None) in (None, 128 + signal.SIGINT):
                raise KeyboardInterrupt from None
            raise UsageError(f"%%dsource {command} could not finish.") from None
    if cell.result is not None:
        shell.user_ns[RESULT_NAME] = cell.result
    return cell.result


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True, posix=sys.platform != "win32")
    except ValueError as error:
        raise UsageError(f"{error} in the flags of %%dsource.") from None
