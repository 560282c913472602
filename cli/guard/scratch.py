"""The temporary folder of one command. It takes the held-back writes, and what its processes tell each other."""

import contextlib
import os
import platform
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import psutil

from dsource.errors import DsourceError

# Tells the processes that a command starts which folder is theirs.
VARIABLE = "DSOURCE_SCRATCH"
_PREFIX = "dsource-"
# A file's times come from a clock that may tick only this often.
_CLOCK_TICK = 0.01

Fact = Literal[
    "owner",  # the process that removes the folder; its time is the last sign of life
    "level",  # the protection that is in force
    "writable",  # the folders that dsource itself really writes to
    "placed",  # what the overlay put in its layer before the user's code ran
    "connected",  # the start-up has used the network
    "ready",  # the start-up is over; it lists the files that were open for writing then
    "training",  # only loaders may use the network
    "diverted",  # the mirror is no longer empty
    "refused",  # the files that could not be diverted
    "child-trains",  # where another process has started to train
]


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.temporary = folder / "tmp"
        self._facts = f"{folder}{os.sep}fact-"

    @classmethod
    def create(cls) -> Self:
        """Make a new one, which belongs to the calling process."""
        parent = os.environ.get("TMPDIR") or "the temporary folder"
        scratch = None
        try:
            parent = tempfile.gettempdir()
            scratch = cls(Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve())
            scratch.temporary.mkdir()
            scratch.claim()
        except OSError as error:
            if scratch:
                scratch.remove()
            raise DsourceError(
                f"Cannot write in {parent}: {error.strerror}. Make room there, or set TMPDIR to another folder."
            ) from None
        return scratch

    @classmethod
    def inherited(cls) -> Self | None:
        """Return that of the command which started this process, if one did."""
        folder = os.environ.get(VARIABLE)
        if folder and Path(folder).is_dir():
            return cls(Path(folder))
        return None

    @classmethod
    def abandoned(cls) -> Iterator[Self]:
        """Yield this user's scratch folders whose command was killed."""
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError, ValueError):
                scratch = cls(folder.resolve())
                is_own = not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()
                if is_own and scratch._has_lost_its_owner():
                    yield scratch

    def claim(self) -> None:
        self._path("owner").write_text(f"{os.getpid()}\n{_started(os.getpid())}\n{_place()}", encoding="utf-8")

    def show_life(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path("owner"))

    def tell(self, fact: Fact, *lines: str) -> None:
        with self._path(fact).open("ab") as file:
            file.write(b"".join(os.fsencode(line) + b"\0" for line in lines))

    def tell_moment(self, fact: Fact, *lines: str) -> None:
        """Record it once, at a time that lies strictly between those of the files written before and after."""
        if not self.knows(fact):
            time.sleep(_CLOCK_TICK)
            self.tell(fact, *lines)
            time.sleep(_CLOCK_TICK)

    def knows(self, fact: Fact) -> bool:
        return _exists(self._facts + fact, os.F_OK)

    def lines(self, fact: Fact) -> list[str]:
        if not self.knows(fact):
            return []
        return [os.fsdecode(line) for line in self._path(fact).read_bytes().split(b"\0")[:-1]]

    def time_of(self, fact: Fact) -> int | None:
        """Return when it was last told, in nanoseconds."""
        if not self.knows(fact):
            return None
        return self._path(fact).stat().st_ctime_ns

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        # An overlay leaves folders that nobody may enter, and a script may leave read-only ones.
        for parent, folders, _ in os.walk(self.folder):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    with contextlib.suppress(OSError):
                        folder.chmod(stat.S_IRWXU)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, fact: Fact) -> Path:
        return Path(self._facts + fact)

    def _has_lost_its_owner(self) -> bool:
        pid, started, place = self._path("owner").read_text(encoding="utf-8").split("\n")
        return place == _place() and _started(int(pid)) != started


# The function itself, since `routes` replaces the one in `os` by one that asks here.
_exists = os.access


def _started(pid: int) -> str:
    """Return what tells a running process from a later one with its number, or nothing if it has ended."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.1f}"
    return ""


def _place() -> str:
    """Return where process numbers mean the same. Machines and containers may share a temporary folder."""
    return f"{platform.node()} {Path('/proc/self/ns/pid').resolve().name}"
