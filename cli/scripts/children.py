"""Following the user's code into the Pythons that it starts: to give them the same view, and to see if they train."""

import functools
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from dsource.cli.guard import routes
from dsource.cli.guard.scratch import Scratch
from dsource.cli.scripts.stops import Stop, watch_for_training
from dsource.patches import Patches

if TYPE_CHECKING:
    from dsource.cli.scripts.running import Run

# Python imports `sitecustomize` as it starts. This one then runs the one that it hides.
_SITE_CUSTOMIZE = """\
import importlib.machinery, importlib.util, os, runpy, sys
folder = os.path.dirname(__file__)
sys.path.remove(folder)
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    runpy.run_path(hidden.origin)
if sys.prefix == {prefix!r}:
    from dsource.cli.scripts.children import join_command
    join_command(os.path.dirname(folder), {pid})
"""


def follow_children(patches: Patches, scratch: Scratch) -> None:
    site = scratch.folder / "site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(prefix=sys.prefix, pid=os.getpid()), encoding="utf-8")
    patches.set_variable("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))


def join_command(folder: str, command_pid: int) -> None:
    """Patch a new Python as the command's own process is patched."""
    patches, scratch = Patches(), Scratch(Path(folder))
    routes.gather_temporary_files(patches, scratch.temporary)
    routes.adapt_python(patches, scratch)
    if not scratch.knows("ready"):
        watch_for_training(patches, functools.partial(report_training, scratch, command_pid))


def report_training(scratch: Scratch, command_pid: int, stop: Stop) -> None:
    """Tell the command that this child has started to train, and never return, unless the command's own has first."""
    if scratch.knows("training"):
        return
    scratch.tell("child-trains", stop.quote())
    if hasattr(signal, "SIGURG"):
        os.kill(command_pid, signal.SIGURG)
    threading.Event().wait()


def look_for_training(scratch: Scratch, run: "Run", stops: list[Stop]) -> None:
    """If a child has started to train, add where to the `stops`, and have the run halt."""
    reports = scratch.lines("child-trains")
    if reports and not stops:
        stops.append(Stop([], problem=f"trains in another process, where dsource cannot reach its data{reports[0]}"))
        run.must_halt = True
