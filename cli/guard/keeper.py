"""Running a command in a worker process, under a keeper that cleans up however the command ends.

    front (the process that was started)  ->  keeper  ->  worker  ->  the user's processes

The front only waits, so that a SIGKILL for it, or for its whole process group, leaves the keeper alive. The keeper
never sees the worker's mounts, so it can remove the scratch folder without reaching through one to real files. It is
also the referee.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from dsource.cli.guard import exits, leftovers, linux, overlay, referee
from dsource.cli.guard.scratch import Scratch

_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Kept:
    """What a worker has from its keeper."""

    scratch: Scratch
    referee: socket.socket
    has_own_mounts: bool


def become_worker(*, wants_own_mounts: bool) -> Kept:
    """Fork twice, and return in the worker alone. Call it before any thread is started."""
    scratch = Scratch.create()
    front_is_gone, front_lives = os.pipe()
    others = psutil.Process().children(recursive=True)  # A shell may have started them, as for `> >(tee log)`.
    linux.adopt_orphans()
    # Each process unblocks them once it has its own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, exits.ENDING_SIGNALS)
    keeper = os.fork()
    if keeper:
        _be_front(keeper, scratch, others)
    os.close(front_lives)
    scratch.claim()
    linux.adopt_orphans()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    worker = os.fork()
    if worker:
        theirs.close()
        _be_keeper(worker, scratch, ours, front_is_gone)
    ours.close()
    os.close(front_is_gone)
    linux.die_with_parent()
    return Kept(scratch, theirs, wants_own_mounts and overlay.enter_own_mounts(scratch))


def _be_front(keeper: int, scratch: Scratch, others: list[psutil.Process]) -> NoReturn:
    status = _wait_for(keeper)
    if scratch.knows("owner"):  # The keeper was killed, and the worker with it.
        _clean_up(scratch, others)
    _exit_like(status)


def _be_keeper(worker: int, scratch: Scratch, channel: socket.socket, front_is_gone: int) -> NoReturn:
    status = exits.COULD_NOT_RUN
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Outside the terminal's group, its notes would stop it.
        threading.Thread(target=referee.serve, args=[channel, scratch], daemon=True).start()
        threading.Thread(target=_end_with_front, args=[worker, front_is_gone], daemon=True).start()
        threading.Thread(target=_show_life, args=[scratch], daemon=True).start()
        leftovers.clear_abandoned()
        status = _wait_for(worker)
        if status < 0:
            reason = " The system does that when the memory runs out." if status == -signal.SIGKILL else ""
            _say(f"Error: The command was ended by {signal.Signals(-status).name}.{reason}")
    finally:
        _clean_up(scratch, [])
        _exit_like(status)


def _exit_like(status: int) -> NoReturn:
    """End as a child with this status did, so that a launcher can tell that the memory ran out."""
    if status == -signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(128 - status if status < 0 else status)


def _wait_for(child: int) -> int:
    """Pass on the signals that end a command, and return the child's exit status, or its signal negated."""

    def pass_on(number: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    for number in exits.ENDING_SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, exits.ENDING_SIGNALS)
    while True:
        ended, status = os.wait()
        if ended == child:
            return os.waitstatus_to_exitcode(status)


def _end_with_front(worker: int, front_is_gone: int) -> None:
    os.read(front_is_gone, 1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGTERM)  # It can then release its shared memory.
        time.sleep(_GRACE_SECONDS)
        os.kill(worker, signal.SIGKILL)


def _show_life(scratch: Scratch) -> None:
    while True:
        scratch.show_life()
        time.sleep(leftovers.HEARTBEAT_SECONDS)


def _clean_up(scratch: Scratch, spared: list[psutil.Process]) -> None:
    exits.kill_descendants([process.pid for process in spared])
    try:
        notes = leftovers.settle(scratch, Path.cwd())
    except OSError as error:
        notes = [f"Warning: dsource could not list what it held back: {error}."]
    for note in notes:
        _say(note)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
