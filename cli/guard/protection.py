"""One command's guard: it chooses the protection, and is dsource's own way past it."""

import contextlib
import errno
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

import psutil

from dsource import files
from dsource.cli.guard import leftovers, linux, overlay, referee, routes, seccomp
from dsource.cli.guard.exits import OUTSIDE_THREAD
from dsource.cli.guard.keeper import Kept
from dsource.cli.guard.mirror import WRITE_FLAGS, Mirror
from dsource.cli.guard.network import Network
from dsource.cli.guard.scratch import VARIABLE, Scratch
from dsource.errors import DsourceError
from dsource.patches import Patches

T = TypeVar("T")
Level = Literal["overlay", "syscalls", "python"]

LEVEL_VARIABLE = "DSOURCE_GUARD"
_WEAKER = {
    "syscalls": "Note: There is no overlay here, so dsource diverts each write itself, and refuses what it cannot.",
    "python": "Note: dsource guards only Python's own writes and connections here, not those of native code.",
}
# How a library reports a write that the overlay could not take.
_REFUSALS = (*map(os.strerror, (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY)), "readonly database")
_guards: list["Guard"] = []
_kept: list[Kept] = []


@dataclass
class KernelCell:
    """A cell under `%%dsource`. Its process is the user's, and lives on after the command."""

    run: Callable[[], None]
    source: str  # as Python, without magics
    namespace: dict[str, object]
    result: object = None


def wanted_level() -> Level | None:
    """Return the protection that the user has asked for, in place of the strongest one."""
    level = os.environ.get(LEVEL_VARIABLE) or None
    if level not in (None, *get_args(Level)):
        raise DsourceError(f"{LEVEL_VARIABLE} is {level!r}. Set it to {', '.join(get_args(Level))}, or to nothing.")
    return level  # type: ignore[return-value]


def work_under(kept: Kept) -> None:
    """Tell the guards of this process that it has a keeper."""
    _kept.append(kept)


@contextlib.contextmanager
def guarding(cell: KernelCell | None = None, *, joins: bool = False) -> Iterator["Guard"]:
    """Give the guard that `current_guard` returns inside the block, and undo all its patches afterwards.

    One that `joins` belongs to a process that a guarded command has started, and shares that command's view.
    """
    inherited = Scratch.inherited() if joins else None
    scratch = inherited or (_kept[-1].scratch if _kept else Scratch.create())
    guard = Guard(scratch, cell)
    _guards.append(guard)
    try:
        routes.gather_temporary_files(guard.patches, scratch.temporary)
        if inherited:
            guard.join()
        yield guard
    finally:
        _guards.remove(guard)
        guard.patches.close()
        if not inherited:
            guard.settle()


def current_guard() -> "Guard":
    return _guards[-1]


def is_guarding() -> bool:
    return bool(_guards)


class Guard:
    """It changes nothing until `protect` is called, so a command that runs none of the user's code pays nothing."""

    def __init__(self, scratch: Scratch, cell: KernelCell | None = None) -> None:
        self.scratch, self.cell = scratch, cell
        self.patches = Patches()
        self.network = Network(scratch)
        self.folder = Path.cwd()  # Where the command was typed.
        self.level: Level | None = None
        self.only_looks = True  # If not, the user's code really writes, unless it is a script.
        self.argv: list[str] | None = None  # The target's.
        self.handled_signals: set[int] | None = None  # by the user's code, once any has run
        self.shows_output = False  # of a script that is rehearsed
        self._writable: list[Path] = []
        self._made_folders: list[Path] = []
        self._outside: ThreadPoolExecutor | None = None
        self._is_settled = False

    @property
    def allows_training(self) -> bool:
        """Whether a script may go on to save its model: the kernel stops native code, or the user does without."""
        return self.level != "python" or wanted_level() == "python"

    def allow_file(self, path: Path) -> None:
        """Let dsource's own `atomic_path` really write this file."""
        files.detours[path] = functools.partial(self._delivering, path)
        self.patches.callback(files.detours.pop, path, None)

    def allow_folder(self, path: Path) -> None:
        """Leave this folder unguarded. Call it before any code of the user's runs."""
        self._writable.append(path)

    def protect(self) -> None:
        """Start to guard the calling thread, and all that it starts from now on."""
        if self.level:
            return
        spared = self._start_outside()
        files.ways_out.append(self.outside)
        self.patches.callback(files.ways_out.pop)
        self._make_writable_folders()
        self.patches.set_variable(VARIABLE, str(self.scratch.folder))
        has_overlay = self._enter_overlay()
        has_referee = wanted_level() != "python" and self._call_referee(for_files=not has_overlay)
        self.level = "syscalls" if has_referee else "python"
        if has_overlay:
            self.level = "overlay"
        self.scratch.tell("level", self.level)
        if self.level in _WEAKER and (_kept or not wanted_level()) and not (self.cell and has_referee):
            print(_WEAKER[self.level], file=sys.stderr)
        self.network.install(self.patches)
        if not has_referee:
            self.network.watch_from_python(self.patches, spared)
        routes.adapt_python(self.patches, self.scratch, spared)

    def join(self) -> None:
        """Take over the protection that this process has inherited. Its Python was adapted as it started."""
        self.level = self.scratch.lines("level")[0]  # type: ignore[assignment]
        self.network.install(self.patches)

    def variables(self) -> dict[str, str]:
        """Return what another Python needs in its environment to join this guard."""
        return {name: os.environ[name] for name in (VARIABLE, "PYTHONPATH") if name in os.environ}

    def outside(self, function: Callable[[], T]) -> T:
        """Return `function()`, which sees and changes the real files."""
        if self._outside is None or threading.current_thread().name.startswith(OUTSIDE_THREAD):
            return function()
        return self._outside.submit(function).result()

    def end_start_up(self) -> None:
        """Say that the data is prepared. What is written from now on is never kept as a download."""
        if self.level and not self.scratch.knows("ready"):
            opened = psutil.Process().open_files()
            unfinished = [file.path for file in opened if getattr(file, "flags", os.O_RDWR) & WRITE_FLAGS]
            self.scratch.tell_moment("ready", *unfinished)
            if self.cell:  # The variables that it has set so far stay, and may stand for these files.
                self.outside(functools.partial(_keep_new_files, Mirror(self.scratch)))

    def begin_training(self) -> None:
        """Close the network to all but loaders."""
        self.end_start_up()
        if self.level:
            self.scratch.tell("training")
        linux.set_mark(False)

    def read_data_from_now_on(self) -> None:
        """Count the calling thread, and all that it starts, as a loader."""
        linux.set_mark(True)
        self.patches.callback(linux.set_mark, False)
        reader = threading.get_ident()
        self.network.is_making_batch = lambda thread, frame: thread == reader or None
        self.network.may_have_saved = lambda: False
        self.network.on_refusal = lambda attempt: None

    def cause_of(self, error: BaseException) -> str:
        """Return a sentence that says so if the guard has caused this error, and otherwise nothing."""
        text = f"{error} {error.__cause__ or error.__context__ or ''}"
        if any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT)) and not _has_room(self.scratch):
            folder = self.scratch.folder.parent
            return f"{folder} is full, and dsource keeps your code's writes there. Make room, or set TMPDIR."
        refused = self.scratch.lines("refused")
        if refused and os.strerror(errno.EACCES) in text:
            return f"dsource refused that, since it could not divert a change to {refused[-1]}."
        if self.level and any(refusal in text for refusal in _REFUSALS):
            return f"dsource refused that write, since it could not divert it. {LEVEL_VARIABLE}=syscalls may do better."
        return ""

    def settle(self) -> None:
        """Remove the folders that were made for nothing, and do the keeper's last job in a process that has none."""
        while self._made_folders:
            self.outside(functools.partial(_remove_if_empty, self._made_folders.pop()))
        if not self._is_settled and not _kept:
            self._is_settled = True
            if self.cell:
                self.end_start_up()
            for note in self.outside(functools.partial(leftovers.settle, self.scratch, self.folder)):
                print(note, file=sys.stderr)
            if self._outside:
                self._outside.shutdown(wait=False)

    def _start_outside(self) -> set[threading.Thread]:
        """Start the thread that stays unguarded. Return it, and in a kernel the threads of earlier cells."""
        self._outside = ThreadPoolExecutor(1, OUTSIDE_THREAD)
        if _kept and _kept[-1].has_own_mounts:
            self._outside.submit(linux.call, "unshare", linux.OWN_ROOT).result()
        spared = {self._outside.submit(threading.current_thread).result()}
        if self.cell:
            # A dummy stands for one of TensorFlow's threads, which run the pipeline's Python.
            spared |= {thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
        return spared - {threading.current_thread()}

    def _make_writable_folders(self) -> None:
        for folder in self._writable:
            if not folder.exists():
                folder.mkdir(parents=True)
                self._made_folders.append(folder)
        self.scratch.tell_moment("writable", *map(str, self._writable))

    def _enter_overlay(self) -> bool:
        if not (_kept and _kept[-1].has_own_mounts):
            return False
        try:
            overlay.enter_view(self.scratch, self._writable)
        except OSError:
            return False
        return True

    def _call_referee(self, *, for_files: bool) -> bool:
        """Stop this thread's system calls, and return whether that worked. It cannot be undone."""
        if not linux.IS_LINUX or not (_kept or self.cell):  # Any other process is the user's, and lives on.
            return False
        channel = _kept[-1].referee if _kept else self._start_referee()
        threading.Thread(target=self.network.answer_questions, args=[channel], name="dsource-net", daemon=True).start()
        self.patches.callback(channel.shutdown, socket.SHUT_RDWR)
        stop_calls = functools.partial(seccomp.stop_calls, referee.NETWORK_CALLS + referee.FILE_CALLS * for_files)
        try:
            listener = self._on_starter_of_threads(stop_calls) if self.cell else stop_calls()
        except OSError:
            return False
        self.outside(functools.partial(socket.send_fds, channel, [b"!"], [listener]))
        os.close(listener)
        return True

    def _on_starter_of_threads(self, function: Callable[[], T]) -> T:
        """Call it on a new thread, which from now on starts all threads for this one. A kernel's own must stay free."""
        command, starter = threading.current_thread(), ThreadPoolExecutor(1, "dsource-starter")
        self.patches.callback(starter.shutdown, wait=False)
        result = starter.submit(function).result()

        def start(original: Callable[[], None]) -> None:
            if threading.current_thread() is command:
                starter.submit(linux.set_mark, linux.has_mark())
                starter.submit(original).result()
            else:
                original()

        self.patches.wrap("threading:Thread.start", start)
        return result

    def _start_referee(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", referee.__name__, str(theirs.fileno()), str(self.scratch.folder)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Interrupting the kernel must not end it.
            )
        linux.let_read_memory(process.pid)
        threading.Thread(target=process.wait, daemon=True).start()
        return ours

    @contextlib.contextmanager
    def _delivering(self, final: Path) -> Iterator[Path]:
        def deliver() -> None:
            with files.replacing(final) as real_draft:
                shutil.copyfile(draft, real_draft)
            Mirror(self.scratch).keep(str(final))

        if self.level is None:
            with files.replacing(final) as draft:
                yield draft
            return
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, final.name)
            yield draft
            self.outside(deliver)


def _keep_new_files(mirror: Mirror) -> None:
    for path in mirror.created():
        mirror.keep(path)


def _has_room(scratch: Scratch) -> bool:
    return shutil.disk_usage(scratch.folder).free > 64 * 2**20


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
