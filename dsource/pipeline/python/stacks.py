"""The stacks of a loader's threads, in this process and in the worker processes that it starts.

Each process that `multiprocessing` starts, by fork, spawn or a fork server, gets a thread that sleeps until it is asked
through a pipe, and answers with the stacks of the others. So the library's own workers run unchanged.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import NamedTuple

from dsource.interpreter import QUICK_SWITCH, collector_paused
from dsource.patches import SharedPatch, patched
from dsource.pipeline.python.stage import Code
from dsource.usercode import Line, innermost_user_line

_code = functools.lru_cache(4096)(Code)  # Samples share them, which saves time and memory.


class Stack(NamedTuple):
    """One thread at one moment."""

    process: int
    thread: int  # as the system numbers it
    time: float  # by `time.monotonic`, which all processes share
    cpu: float | None  # the seconds that the thread has used, where the system tells
    frames: tuple[tuple[Code, int], ...]  # each function and its current line, innermost first

    @property
    def user_line(self) -> Line | None:
        return innermost_user_line((code.file, number) for code, number in self.frames)


@collector_paused()
def stacks_here(ignored: Collection[int] = ()) -> list[Stack]:
    """Return the stacks of this process's other threads, except those whose `ident` is ignored."""
    stacks = []
    native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
    for ident in sys._current_frames().keys() - {threading.get_ident(), *ignored}:
        # Asked anew for each thread, since the others run on while one stack is being read.
        frame: FrameType | None = sys._current_frames().get(ident)
        if frame is None:
            continue
        cpu, frames = _cpu_seconds(ident), []
        # A forked worker's stack goes on into that of the thread which started it.
        while frame and frame.f_code is not _WatchedRun.__call__.__code__:
            code = _code(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_code.co_qualname)
            frames.append((code, frame.f_lineno or code.first_line))
            frame = frame.f_back
        stacks.append(Stack(os.getpid(), native_ids.get(ident) or ident, time.monotonic(), cpu, tuple(frames)))
    return stacks


def _cpu_seconds(ident: int) -> float | None:
    try:
        return time.clock_gettime(time.pthread_getcpuclockid(ident))
    except (AttributeError, OSError):
        return None


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    pipe: Connection
    started: float
    is_asked: bool = False


_workers: list[_Worker] = []
_pipes_in_use = threading.RLock()


class Workers:
    """The processes that are started between this object's making and `close`."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._patch = contextlib.ExitStack()
        self._patch.enter_context(_watching.applied())

    def stacks(self, patience: float = 0.0) -> list[Stack]:
        """Ask every worker for its stacks, and return the answers that are in after `patience` seconds at most.

        Answers that come later are returned by the next call.
        """
        with _pipes_in_use:
            stacks, waiting = [], {}
            for worker in self._running():
                with _forgetting_if_ended(worker):
                    if not worker.is_asked:
                        worker.pipe.send_bytes(b"?")
                        worker.is_asked = True
                    waiting[worker.pipe.fileno()] = worker
            deadline = time.monotonic() + patience
            while waiting:
                answered = wait([worker.pipe for worker in waiting.values()], max(0.0, deadline - time.monotonic()))
                if not answered:
                    break
                for pipe in answered:
                    assert isinstance(pipe, Connection)
                    worker = waiting.pop(pipe.fileno())
                    with _forgetting_if_ended(worker):
                        stacks += pipe.recv()
                        worker.is_asked = False
            return stacks

    def terminate(self) -> None:
        for worker in self._running():
            with contextlib.suppress(ValueError):  # Its owner has closed it.
                worker.process.terminate()

    def close(self) -> None:
        self._patch.close()

    def _running(self) -> list[_Worker]:
        return [worker for worker in list(_workers) if worker.started >= self._since]


@contextlib.contextmanager
def _forgetting_if_ended(worker: _Worker) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        _forget(worker)


def _forget(worker: _Worker) -> None:
    with contextlib.suppress(ValueError):
        _workers.remove(worker)
        worker.pipe.close()


@dataclass
class _WatchedRun:
    """Takes the place of a process's `run` method, and is pickled with the process if that is spawned."""

    process: BaseProcess
    pipe: Connection

    def __call__(self) -> None:
        threading.Thread(target=self._answer, name="dsource-stacks", daemon=True).start()
        type(self.process).run(self.process)

    def _answer(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.recv_bytes():
                sys.setswitchinterval(QUICK_SWITCH)
                self.pipe.send(stacks_here())


@contextlib.contextmanager
def _watching_new_processes() -> Iterator[None]:
    original, pid = BaseProcess.start, os.getpid()

    def start(process: BaseProcess) -> None:
        if os.getpid() != pid or "run" in vars(process):
            original(process)
            return
        _forget_ended_workers()
        ours, theirs = Pipe()
        vars(process)["run"] = _WatchedRun(process, theirs)
        try:
            original(process)
        finally:
            del vars(process)["run"]
            theirs.close()
        _workers.append(_Worker(process, ours, time.monotonic()))

    with patched(BaseProcess, "start", start):
        yield
    with _pipes_in_use:
        for worker in list(_workers):
            _forget(worker)


def _forget_ended_workers() -> None:
    """Keep workers that start anew in each epoch from using up the file descriptors."""
    with _pipes_in_use:
        for worker in list(_workers):
            if not worker.is_asked and worker.pipe.poll():  # Unasked, only its end makes the pipe readable.
                _forget(worker)


_watching = SharedPatch(_watching_new_processes, once_imported="multiprocessing.process")
