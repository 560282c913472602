"""Running a saved notebook's cells in IPython, with nothing shown and no history or profile kept."""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from IPython.core.compilerop import CachingCompiler
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from dsource.cells import name_in_notebook, place
from dsource.cli.scripts.cell_lines import follow_cell_lines
from dsource.errors import DsourceError
from dsource.explain import explain
from dsource.patches import Patches
from dsource.profiling.rehearsal import hooks
from dsource.profiling.rehearsal.instrument import HookAdder

MAX_BYTES = 256 * 2**20
_IN_COLAB = "Only Colab has that. Tag the cell skip-execution, or use %%dsource in Colab itself."


class Cell(NamedTuple):
    file: str
    source: str
    may_fail: bool


cells_to_come: list[Cell] = []


def later_code() -> str:
    """Return the Python of the running notebook's later cells."""
    return "\n".join(TransformerManager().transform_cell(cell.source) for cell in cells_to_come)


def read_cells(path: Path) -> list[Cell]:
    """Return the cells that Jupyter would run, from a notebook in format 3 or 4."""
    if path.stat().st_size > MAX_BYTES:
        raise DsourceError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a notebook. Clear its outputs.")
    cells = []
    try:
        notebook = json.loads(path.read_bytes())
        about = notebook.get("metadata", {})
        language = about.get("kernelspec", {}).get("language") or about.get("language_info", {}).get("name")
        if language and "python" not in language.lower():
            raise DsourceError(f"{path} is a notebook in {language}, and dsource runs only Python.")
        sheet = notebook.get("worksheets", [notebook])[0]
        for number, cell in enumerate(sheet["cells"], 1):
            tags = cell.get("metadata", {}).get("tags", [])
            if cell["cell_type"] == "code" and "skip-execution" not in tags:
                source = "".join(cell.get("input", "") or cell.get("source", "")).replace("\r\n", "\n")
                cells.append(Cell(name_in_notebook(path, number), source, "raises-exception" in tags))
    except (ValueError, RecursionError) as error:
        raise DsourceError(f"{path} is no notebook, as it is not JSON: {error}. Save it again from Jupyter.") from None
    except (AttributeError, LookupError, TypeError):
        raise DsourceError(f"{path} is JSON, but has no notebook's cells. Save it again from Jupyter.") from None
    return cells


def run_cells(path: Path, module: ModuleType, patches: Patches) -> None:
    """Run the notebook in `module` and, as Jupyter does, in its own folder. The first error is raised."""
    cells = read_cells(path)
    os.chdir(path.parent)
    shell = _start_shell(module, patches)
    for index, cell in enumerate(cells):
        shell.compile.cell, shell.failure = cell, None
        shell.ast_transformers = [HookAdder(cell.file)] if hooks.listeners else []
        cells_to_come[:] = cells[index + 1 :]
        shell.run_cell(cell.source, store_history=True)
        error = shell.failure
        if error is None or cell.may_fail:
            continue
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise error
        message = explain(error)
        if place(cell.file, None) + ", line" not in message:
            message += f"\n  while running {place(cell.file, None)}"
        if isinstance(error, ImportError) and "google.colab" in str(error):
            message += f"\n{_IN_COLAB}"
        raise DsourceError(message) from error


def _start_shell(module: ModuleType, patches: Patches) -> "_Shell":
    follow_cell_lines(patches)
    patches.callback(cells_to_come.clear)
    # `plt.show()` must not wait for a window to be closed.
    patches.set_variable("MPLBACKEND", "agg")
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive|To exit: use")
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.ast_node_interactivity = "none"
    config.InteractiveShell.display_page = True  # Or `name?` would wait in a pager.
    folder = patches.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    shell = _Shell(config=config, ipython_dir=folder, user_module=module, compiler_class=_Compiler)
    atexit.unregister(shell.atexit_operations)
    # For `IPython.get_ipython()`.
    patches.set(InteractiveShell, "_instance", shell)
    return shell


class _Compiler(CachingCompiler):
    cell: Cell

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        if raw_code == self.cell.source:
            return self.cell.file
        return super().get_code_name(raw_code, transformed_code, number)


class _Shell(InteractiveShell):
    """Keeps an error instead of showing it, since magics such as `%%capture` and `%run` do not pass it on."""

    compile: _Compiler
    failure: BaseException | None = None

    def showtraceback(self, exc_tuple: object = None, *args: object, **kwargs: object) -> None:
        error = sys.exception()
        if isinstance(exc_tuple, tuple):
            error = exc_tuple[1]
        self.failure = self.failure or error

    def showsyntaxerror(self, *args: object, **kwargs: object) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def system(self, cmd: str) -> None:
        """Run a shell line with its errors in sight, and the terminal at hand for a question such as unzip's."""
        command, program = self.var_expand(cmd, depth=1), None
        if os.name == "posix":
            program = shutil.which("bash")
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable=program, stderr=subprocess.STDOUT)

    def enable_matplotlib(self, gui: str | None = None) -> tuple[str | None, str]:
        return super().enable_matplotlib("agg")

    def enable_gui(self, gui: str | None = None) -> None:
        """Do nothing, as there are no windows."""

    def init_virtualenv(self) -> None:
        """Leave `sys.path` alone. IPython would put the active environment first, even if it is not this one."""
