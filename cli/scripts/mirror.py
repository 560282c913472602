"""A scratch copy of the file system, which takes the writes that must not reach the user's files.

Writes are diverted rather than refused, since a pipeline may write a file and read it back.
"""

import contextlib
import enum
import gc
import gzip
import io
import os
import shutil
import sys
import threading
from pathlib import Path
from types import FrameType

import psutil

from dsource.cli import linux
from dsource.errors import DsourceError
from dsource.usercode import library_of

MAX_COPY_BYTES = 256 * 2**20
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
SYSTEM_FOLDERS = ("/dev/", "/proc/", "\\\\.\\")


class Access(enum.Enum):
    READ = enum.auto()
    REPLACE = enum.auto()  # The old contents are not needed.
    UPDATE = enum.auto()
    REMOVE = enum.auto()
    MOVE = enum.auto()  # Needs the contents, and leaves nothing behind.


class Mirror:
    """Lives in `folder`, whose parent is the one temporary folder that stays writable.

    Whether it is holding writes back is kept in a file, so that child processes know too.
    """

    def __init__(self, folder: Path, outputs: list[Path]) -> None:
        self.folder = folder
        self.held_back: set[str] = set()
        self.spared_threads: set[threading.Thread] = set()  # Their writes always reach the disk.
        self._outputs = outputs
        self._root, self._marker = str(folder / "files"), str(folder / "holding")
        self._scratch = str(folder.parent) + os.sep
        self._removed: tuple[str, ...] = ()
        self._thread = threading.local()
        self._access = os.access
        self._open_before = {file.path for file in psutil.Process().open_files()}

    @property
    def is_holding(self) -> bool:
        """Whether to divert the calling thread's writes. The mirror's own work is never diverted."""
        if getattr(self._thread, "is_inside", False):
            return False
        if self.spared_threads and threading.current_thread() in self.spared_threads:
            return False
        return self._access(self._marker, os.F_OK)

    def hold(self) -> None:
        Path(self._marker).touch()

    def lift(self) -> None:
        Path(self._marker).unlink(missing_ok=True)

    def divert(self, path: str, access: Access) -> str | None:
        """Return the path to use in place of `path`, or None to use the real one."""
        self._thread.is_inside = True
        try:
            # Strings, since pathlib would slow down every file that a pipeline reads.
            real = os.path.abspath(path)  # noqa: PTH100
            copy = self._copy_of(real)
            is_removed = (real + os.sep).startswith(self._removed)
            if access is Access.READ:
                # A folder in the mirror holds only what was written since, so the real one comes first.
                if is_removed or (self._access(copy, os.F_OK) and not Path(real).is_dir()):
                    return copy
                return None
            if not self.protects(real):
                return None
            Path(copy).parent.mkdir(parents=True, exist_ok=True)
            if not is_removed and Path(real).exists():
                _make_stand_in(Path(real), Path(copy), with_contents=access in (Access.UPDATE, Access.MOVE))
                if access in (Access.REMOVE, Access.MOVE):
                    self._removed += (real + os.sep,)
                    self.held_back.add(real)
            return copy
        finally:
            self._thread.is_inside = False

    def protects(self, path: str) -> bool:
        """Whether a write to this absolute path, by the code that is running now, must be kept from the disk."""
        resolved = os.path.realpath(path)
        if path.startswith(SYSTEM_FOLDERS) or (resolved + os.sep).startswith((self._scratch, *SYSTEM_FOLDERS)):
            return False
        file = Path(resolved)
        if file.is_fifo() or file.is_socket():
            return False
        return not (any(_belongs_to(file, output) for output in self._outputs) and is_called_by_dsource())

    def divert_open_files(self, *, flush: bool) -> None:
        """Point the files that the user's code has open for writing at copies. `flush` first saves what they buffer."""
        files = {}
        for file in psutil.Process().open_files():
            is_writable = getattr(file, "flags", os.O_RDWR) & WRITE_FLAGS
            if is_writable and file.path not in self._open_before and self.protects(file.path):
                files[file.fd] = file.path
        if files and flush:
            _flush(set(files))
        for descriptor, path in files.items():
            # Another thread may have closed it, and Windows tells no descriptors.
            with contextlib.suppress(OSError, ImportError):
                self._divert_descriptor(descriptor, path)
        if files:
            linux.make_mappings_private(set(files.values()))

    def changed_files(self) -> list[str]:
        """Return the paths that would have been written or removed."""
        changed = set(self.held_back)
        for folder, _, names in os.walk(self._root):
            for name in names:
                copy = os.path.join(folder, name)  # noqa: PTH118
                if Path(copy).exists() and Path(copy).stat().st_mtime > 0:
                    changed.add(copy.removeprefix(self._root))
        return sorted(changed)

    def _copy_of(self, real: str) -> str:
        drive, rest = os.path.splitdrive(real)
        return self._root + drive.replace(":", "") + rest

    def _divert_descriptor(self, descriptor: int, path: str) -> None:
        import fcntl

        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        if not flags & WRITE_FLAGS:
            return
        if os.fstat(descriptor).st_size <= MAX_COPY_BYTES:
            other = os.open(self.divert(path, Access.UPDATE) or path, flags)
        elif flags & os.O_RDWR:
            other = os.open(path, os.O_RDONLY)
        else:
            other = os.open(os.devnull, flags)
        os.lseek(other, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(other, descriptor, inheritable=os.get_inheritable(descriptor))
        os.close(other)


def is_called_by_dsource() -> bool:
    """Whether the nearest caller, libraries and this package aside, is dsource rather than the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        library = library_of(frame.f_code.co_filename)
        if library in (None, "dsource") and frame.f_globals.get("__package__") != __package__:
            return library == "dsource"
        frame = frame.f_back
    return False


def _belongs_to(file: Path, output: Path) -> bool:
    is_draft = file.parent == output.parent and file.name.startswith(".")
    return is_draft or file.is_relative_to(output) or output.is_relative_to(file)


def _make_stand_in(real: Path, copy: Path, *, with_contents: bool) -> None:
    """Put a file or folder at `copy`, so that it can be opened, renamed or removed like the real one."""
    if real.is_dir():
        copy.mkdir(exist_ok=True)
    elif not copy.exists():
        if not with_contents:
            copy.touch()
        elif real.stat().st_size <= MAX_COPY_BYTES:
            shutil.copyfile(real, copy)
        else:
            raise DsourceError(
                f"Your code opens {real} to change it. dsource would give it a copy, but copies no file above "
                f"{MAX_COPY_BYTES // 2**20} MiB. Open it for reading only."
            )
        # A later time then shows that the copy was written to.
        os.utime(copy, (0, 0))


def _flush(descriptors: set[int]) -> None:
    files = []
    for item in gc.get_objects():
        # Not isinstance, which would wake lazy modules and other proxies.
        if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom | gzip.GzipFile):
            files.append(item)
        elif type(item) is getattr(sys.modules.get("h5py"), "File", None) and item:
            item.flush()
    for file in files:
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
            if file.fileno() in descriptors:
                file.flush()
