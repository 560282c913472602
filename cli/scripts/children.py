"""Keeping the processes that the user's code starts from training and saving.

A child that runs this Python gets the same patches, since it may be a worker of the pipeline. Other programs cannot be
patched: those already running are paused, and those started later may not write.
"""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from dsource.cli import linux
from dsource.cli.scripts.mirror import Mirror, is_called_by_dsource
from dsource.cli.scripts.routes import divert_writes, gather_temporary_files
from dsource.cli.scripts.stops import Stop, watch_for_training
from dsource.patches import Function, Patches

# Python imports `sitecustomize` as it starts. This one then runs the one that it hides.
_SITE_CUSTOMIZE = """\
import importlib.machinery, importlib.util, os, runpy, sys
folder = os.path.dirname(__file__)
sys.path.remove(folder)
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    runpy.run_path(hidden.origin)
if sys.prefix == {prefix!r}:
    from dsource.cli.scripts.children import guard_this_child
    guard_this_child(os.path.dirname(folder), {pid})
"""
_POLL_SECONDS = 0.02
# Interrupts whatever the main thread waits for, and is otherwise ignored. Windows has no such signal.
WAKE_UP: int | None = getattr(signal, "SIGURG", None)
_forking_mirrors: list[Mirror] = []


def guard_children(patches: Patches, mirror: Mirror) -> None:
    """Extend the mirror to the processes that are started from now on."""
    site = mirror.folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(prefix=sys.prefix, pid=os.getpid()))
    patches.set_variable("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    _guard_own_children(patches, mirror)


def guard_this_child(folder: str, command_pid: int) -> None:
    """Patch a new Python as the command's own process is patched."""
    patches, mirror = Patches(), Mirror(Path(folder), [])
    gather_temporary_files(patches, mirror.folder.parent)
    divert_writes(patches, mirror)
    _guard_own_children(patches, mirror)
    _divert_open_files_later(mirror)
    if not mirror.is_holding:
        watch_for_training(patches, functools.partial(report_stop, mirror, command_pid))


def report_stop(mirror: Mirror, command_pid: int, stop: Stop) -> None:
    """Tell the command that this child has started to train, and never return."""
    (mirror.folder / "child-stop").write_text(stop.quote(), encoding="utf-8")
    mirror.hold()
    if WAKE_UP:
        os.kill(command_pid, WAKE_UP)
    threading.Event().wait()


def take_reported_stop(mirror: Mirror) -> Stop | None:
    """Return where a child has started to train, if one has since the last call."""
    report = mirror.folder / "child-stop"
    if not report.exists():
        return None
    lines = report.read_text(encoding="utf-8")
    report.unlink()
    return Stop([], problem=f"trains in another process, where dsource cannot reach its data{lines}")


def pause_other_programs(patches: Patches, mirror: Mirror, spared: list[psutil.Process]) -> None:
    """Pause the descendants that are not patched, except those that may feed the pipeline by a pipe or a port."""
    children = [child for child in psutil.Process().children(recursive=True) if child not in spared]
    if not children:
        return
    piped = {item.pid for item in gc.get_objects() if type(item) is subprocess.Popen and getattr(item, "stdout", None)}
    for child in children:
        with contextlib.suppress(psutil.Error):
            is_piped = any(process.pid in piped for process in (child, *child.parents()))
            connections = getattr(child, "net_connections", None) or child.connections  # its name before psutil 6
            is_needed = is_piped or connections() or child.name().startswith("torch_shm")
            if not is_needed and not _is_patched(child, mirror):
                child.suspend()
                patches.callback(_kill, child)


def _is_patched(child: psutil.Process, mirror: Mirror) -> bool:
    command = psutil.Process()
    is_fork = child.cmdline() == command.cmdline()
    return is_fork or (child.exe() == command.exe() and str(mirror.folder) in child.environ().get("PYTHONPATH", ""))


def _kill(child: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        child.kill()


def _guard_own_children(patches: Patches, mirror: Mirror) -> None:
    def start_program(original: Function, /, *args: object, **kwargs: object) -> object:
        if not mirror.is_holding or is_called_by_dsource():
            return original(*args, **kwargs)
        writable = [mirror.folder.parent]
        temporary = Path(tempfile.gettempdir()).resolve()
        if not any(Path(project).resolve().is_relative_to(temporary) for project in (".", sys.path[0])):
            writable.append(temporary)
        # A thread cannot get its rights back, so a new one starts the program.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(linux.forbid_writes_outside, writable).result()
            return thread.submit(original, *args, **kwargs).result()

    patches.wrap("subprocess:Popen.__init__", start_program)
    patches.wrap("os:system", start_program)
    _add_fork_hook()
    _forking_mirrors.append(mirror)
    patches.callback(_forking_mirrors.remove, mirror)


@functools.cache
def _add_fork_hook() -> None:
    """Add it once, since Python cannot remove one."""

    def after_fork() -> None:
        for mirror in _forking_mirrors:
            _divert_open_files_later(mirror)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)


def _divert_open_files_later(mirror: Mirror) -> None:
    def wait_and_divert() -> None:
        while not mirror.is_holding:
            time.sleep(_POLL_SECONDS)
        # A forked child has a copy of its parent's buffers, so a flush would write them twice.
        mirror.divert_open_files(flush=False)

    if not mirror.is_holding:
        threading.Thread(target=wait_and_divert, daemon=True).start()
