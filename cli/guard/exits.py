"""The one way in which the process ends, whatever the user's code has left running.

A normal exit would run a script's exit handlers and finalizers, and wait forever for its threads or a stuck iterator.
"""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NoReturn, TextIO

import psutil

from dsource.cli.guard import linux

COULD_NOT_RUN = 2
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
OUTSIDE_THREAD = "dsource-outside"  # writes the real files for the guard
_CLEAN_UP_SECONDS = 15
_FROZEN_EVENTS = {"open", "os.mkdir", "os.rename", "os.fork", "os.system", "os.posix_spawn", "subprocess.Popen"}

# What to do once nothing of the user's runs any more.
at_last: list[Callable[[], None]] = []
# Where the user reads errors, while `sys.stderr` leads elsewhere.
standard_errors: list[TextIO] = []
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
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)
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


def end_process(status: int, message: str = "") -> NoReturn:
    """Print the message, end every descendant and exit. Any thread may call it."""
    _ending.acquire()
    try:
        threading.Timer(_CLEAN_UP_SECONDS, os._exit, [status]).start()
        if message:
            _attempt(lambda: print(message, file=standard_errors[-1] if standard_errors else sys.stderr))
        for step in (_flush, _silence_other_threads, _kill_own_descendants, _release_shared_memory):
            _attempt(step)
        for step in at_last:
            _attempt(step)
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
        if event not in _FROZEN_EVENTS or threading.get_ident() == this_thread:
            return
        if not threading.current_thread().name.startswith(OUTSIDE_THREAD):
            threading.Event().wait()

    sys.addaudithook(freeze)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _kill_own_descendants() -> None:
    kill_descendants([_tracker_pid(), *(child.pid for child in _inherited_children)])


def kill_descendants(spared: Collection[int | None]) -> None:
    """Kill them until none is left, since one may be starting another."""
    while True:
        descendants = [child for child in psutil.Process().children(recursive=True) if child.pid not in spared]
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
