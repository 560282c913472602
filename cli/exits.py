"""The one way in which the process ends, whatever the user's code has left running.

A normal exit would run a script's exit handlers and finalizers, and wait forever for its threads or a stuck iterator.
"""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NoReturn

import psutil

from dsource.cli import linux

COULD_NOT_RUN = 2
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_CLEAN_UP_SECONDS = 15
_FROZEN_EVENTS = {"open", "os.mkdir", "os.rename", "os.fork", "os.system", "os.posix_spawn", "subprocess.Popen"}

# What to do first, such as saying what was held back.
before_exit: list[Callable[[], None]] = []
_ending = threading.Lock()
# A shell may have started children before it became this process, as for `> >(tee log)`.
_inherited_children: list[psutil.Process] = []


def take_over_process() -> None:
    """Make Ctrl-C, SIGTERM and SIGHUP end the process at once, without raising an exception in the user's code."""
    _inherited_children.extend(psutil.Process().children(recursive=True))
    linux.adopt_orphans()
    # An ignored signal stays ignored, as `nohup` wants.
    numbers = [number for number in ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in numbers:
        signal.signal(number, _on_signal)
    # Python runs a handler only between native calls, so a thread listens as well.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)

    def listen() -> None:
        while received := reader.recv(1):
            if received[0] in numbers:
                _on_signal(received[0], None)

    def reset_in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    threading.Thread(target=listen, name="dsource-signals", daemon=True).start()
    if hasattr(os, "register_at_fork"):
        # Until a child is reset, a signal that is meant for it would reach the listener.
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, numbers),
            after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers),
            after_in_child=reset_in_child,
        )


@functools.cache
def scratch_folder() -> Path:
    """Return the temporary folder that is removed when the process ends."""
    folder = Path(tempfile.mkdtemp(prefix="dsource-")).resolve()
    # For a process that is not dsource's own, and so ends normally.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def end_process(status: int, message: str = "") -> NoReturn:
    """Print the message, end every descendant, remove the temporary files and exit. Any thread may call it."""
    _ending.acquire()
    try:
        threading.Timer(_CLEAN_UP_SECONDS, os._exit, [status]).start()
        for step in before_exit:
            _attempt(step)
        if message:
            _attempt(lambda: print(message, file=sys.stderr))
        for step in (_flush, _silence_other_threads, _kill_descendants, _release_shared_memory):
            _attempt(step)
        if scratch_folder.cache_info().currsize:
            shutil.rmtree(scratch_folder(), ignore_errors=True)
    finally:
        os._exit(status)


def end_forked_child(error: BaseException | None) -> NoReturn:
    """End a child that a script forked and that has run to its end, so that it does not go on as a second dsource."""
    status = 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif error is not None:
        traceback.print_exception(error)
        status = 1
    _attempt(_flush)
    os._exit(status)


def _on_signal(number: int, frame: object) -> None:
    if not _ending.locked():
        end_process(128 + number, "Interrupted.")


def _attempt(step: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):
        step()


def _flush() -> None:
    sys.stderr.flush()
    sys.stdout.flush()


def _silence_other_threads() -> None:
    """Keep them from replacing the workers that are killed, reporting their deaths, or making new temporary files."""
    this_thread = threading.get_ident()

    def freeze(event: str, arguments: object) -> None:
        if event in _FROZEN_EVENTS and threading.get_ident() != this_thread:
            threading.Event().wait()

    sys.addaudithook(freeze)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _kill_descendants() -> None:
    """Kill them until none is left, since one may be starting another."""
    while True:
        found = psutil.Process().children(recursive=True)
        descendants = [child for child in found if child not in _inherited_children and child.pid != _tracker_pid()]
        if not descendants:
            return
        # All are paused first, so that none sees another end and saves in response.
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for child in descendants:
                _attempt(functools.partial(act, child))
        psutil.wait_procs(descendants, timeout=0.1)


def _tracker_pid() -> int | None:
    return getattr(resource_tracker._resource_tracker, "_pid", None)


def _release_shared_memory() -> None:
    """Let multiprocessing's tracker remove the semaphores and shared memory of those killed, and wait for it to end."""
    if _tracker_pid():
        resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]
