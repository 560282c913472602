"""Copy-on-write for files, where the kernel allows no overlay.

A file that existed is changed only in a copy, and its removal is only noted. A new file is really made, so that every
program finds it, and is entered in a journal by which it is removed at the end. All of this state lies in the scratch
folder, so each process of the command sees the same.

Paths are strings, since pathlib would slow down every file that a pipeline reads.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from os import path as paths

from dsource.cli.guard.scratch import Scratch

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "\\\\.\\")
_SHARED_MEMORY = "/dev/shm/"


class Mirror:
    """The methods that return a bool say whether they have done the job. If not, the real call may go ahead."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.copies, self._removed, self._created = (str(scratch.folder / name) for name in ("copies", "gone", "new"))
        self._free = tuple(f"{folder}{os.sep}" for folder in (scratch.folder, *scratch.lines("writable")))
        self._began = scratch.time_of("writable") or 0  # That is told just before the user's code runs.

    @property
    def is_empty(self) -> bool:
        """Whether each file still reads as the real one does."""
        return not self.scratch.knows("diverted")

    def to_read(self, path: str) -> str:
        """Return the path at which to read or look at the file."""
        if self.is_empty or path.startswith(_SYSTEM_FOLDERS[1:]):
            return path
        path = self._followed(path)
        real = paths.realpath(path)
        if self._is_removed(real) or self._is_removed(_named(path)):
            return paths.join(self._removed, "nothing")
        if paths.isfile(self._copy_of(real)):
            return self._copy_of(real)
        return path

    def to_open(self, path: str, flags: int) -> str:
        """Return the path at which to open the file with these flags."""
        if not flags & WRITE_FLAGS:
            return self.to_read(path)
        path = path if _is_system(path) else self._followed(path)
        real = path if _is_system(path) else paths.realpath(path)
        if not self.protects(real):
            if flags & os.O_CREAT:
                self._note_new(real)
            return path
        copy = self._copy_of(real)
        if self._is_removed(real):
            if not flags & os.O_CREAT:
                return self.to_read(real)
            self._prepare_for(copy)
            os.unlink(self._removal_of(real))
        elif not paths.isfile(real) or flags & os.O_EXCL or not os.access(real, os.W_OK):
            return path  # It is a pipe or a device, or the call fails by itself.
        elif not paths.exists(copy):
            self._copy(real, with_contents=not flags & os.O_TRUNC)
        return copy

    def protects(self, real: str) -> bool:
        """Return whether this path, whose links are resolved, is one that existed before the command."""
        if self._is_free(real) or not paths.lexists(real):
            return False
        return not paths.lexists(self._entry_of(real))

    def hidden_in(self, folder: str) -> set[str]:
        """Return the names that count as removed from the folder."""
        if not self.is_empty:
            with contextlib.suppress(OSError):
                return set(os.listdir(paths.join(self._removed, _digest(paths.realpath(folder)))))
        return set()

    def make_folder(self, path: str) -> bool:
        real = _named(path)
        if self._is_removed(real) and paths.isdir(real):
            os.unlink(self._removal_of(real))
            return True
        return self.make_link(path)

    def make_link(self, path: str, to_same_file: str | None = None) -> bool:
        """Stand before the making of a link, a pipe or the like, which cannot be diverted."""
        if self._is_removed(_named(path)):
            raise self.refusal(path)
        if to_same_file and self.protects(_named(to_same_file)):  # A write to the new name would change the old file.
            raise self.refusal(to_same_file)
        self._note_new(_named(path))
        return False

    def replace_link(self, path: str, target: str) -> bool:
        """Note a link whose name is that of a removed file, as when `latest` is pointed at a new checkpoint."""
        real = _named(path)
        if not self._is_removed(real):
            return False
        self._prepare_for(self._link_of(real))
        with open(self._link_of(real), "xb") as note:
            note.write(os.fsencode(paths.join(paths.dirname(real), target)))
        return True

    def remove(self, path: str, *, is_folder: bool) -> bool:
        real = _named(path)
        if paths.exists(self._link_of(real)):
            os.unlink(self._link_of(real))
            return True
        if not self.protects(real):
            return False
        if self._is_removed(real):
            raise _error(errno.ENOENT, path)
        if _is_folder(real) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._names_in(real):
            raise _error(errno.ENOTEMPTY, path)
        self._prepare_for(self._removal_of(real))
        with open(self._removal_of(real), "wb") as note:
            note.write(os.fsencode(real))
        if paths.isfile(self._copy_of(real)):
            os.unlink(self._copy_of(real))
        return True

    def rename(self, old: str, new: str) -> bool:
        old, new = _named(old), _named(new)
        if old == new:
            return False
        if not (self.protects(old) or self.protects(new)):
            for path in (old, *_all_under(old)):
                self._note_new(new + path.removeprefix(old), must_have_folder=path == old)
            return False
        is_folder = _is_folder(old) and not self._is_removed(old)
        if is_folder:
            self._move_contents(old, new)
        else:
            self._put_at(self.to_read(old), new)
        if not self.remove(old, is_folder=is_folder):
            (os.rmdir if is_folder else os.unlink)(old)
        return True

    def refusal(self, path: str) -> PermissionError:
        """Record that a write could not be diverted, and return the error to raise."""
        self.scratch.tell("refused", path)
        return PermissionError(errno.EACCES, "dsource refused to change a file that it cannot give a copy of", path)

    def created(self) -> list[str]:
        """Return the new files and folders that are still there."""
        return [path for path in _paths_noted_in(self._created) if paths.lexists(path)]

    def removed(self) -> list[str]:
        return _paths_noted_in(self._removed)

    def keep(self, path: str) -> None:
        """Take a new file out of the journal, so that it stays."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._entry_of(path))

    def _followed(self, path: str) -> str:
        """Return where it leads, if it is a link that was only noted."""
        if self.is_empty:
            return path
        with contextlib.suppress(OSError), open(self._link_of(_named(path)), "rb") as note:
            return os.fsdecode(note.read())
        return path

    def _link_of(self, real: str) -> str:
        return paths.join(self.scratch.folder, "links", _digest(real))

    def _move_contents(self, old: str, new: str) -> None:
        if paths.lexists(new) and self._names_in(new):
            raise _error(errno.ENOTEMPTY, new)
        if not self.make_folder(new):
            os.makedirs(new, exist_ok=True)
        for name in self._names_in(old):
            move = paths.join(old, name), paths.join(new, name)
            if not self.rename(*move):
                shutil.move(*move)

    def _put_at(self, source: str, path: str) -> None:
        os.lstat(source)  # A rename of nothing must fail before it has emptied its target.
        target = self.to_open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if target == path and self.protects(path):
            raise self.refusal(path)
        if paths.lexists(target):
            os.unlink(target)
        shutil.copy2(source, target, follow_symlinks=False)

    def _copy(self, real: str, *, with_contents: bool) -> None:
        draft = f"{self._copy_of(real)}.{os.urandom(4).hex()}"
        self._prepare_for(draft)
        if with_contents:
            shutil.copy2(real, draft)
        else:
            open(draft, "wb").close()
        os.replace(draft, self._copy_of(real))

    def _prepare_for(self, path: str) -> None:
        os.makedirs(paths.dirname(path), exist_ok=True)
        self.scratch.tell("diverted")

    def _note_new(self, real: str, *, must_have_folder: bool = True) -> None:
        if self._is_free(real) or paths.lexists(real):
            return
        if paths.isdir(paths.dirname(real)) or not must_have_folder:
            os.makedirs(self._created, exist_ok=True)
            with open(self._entry_of(real), "wb") as entry:
                entry.write(os.fsencode(real))

    def _is_free(self, real: str) -> bool:
        """Return whether writes there go ahead, and are neither diverted nor undone."""
        if real.startswith(_SHARED_MEMORY) and not real.startswith(f"{_SHARED_MEMORY}sem."):
            return not paths.lexists(real) or os.lstat(real).st_ctime_ns >= self._began
        return (real + os.sep).startswith((*self._free, *_SYSTEM_FOLDERS))

    def _names_in(self, folder: str) -> set[str]:
        return set(os.listdir(folder)) - self.hidden_in(folder)

    def _is_removed(self, real: str) -> bool:
        return paths.lexists(self._removal_of(real))

    def _copy_of(self, real: str) -> str:
        drive, rest = paths.splitdrive(real)
        return self.copies + drive.replace(":", "") + rest

    def _removal_of(self, real: str) -> str:
        folder, name = paths.split(real)
        return paths.join(self._removed, _digest(folder), name or "root")

    def _entry_of(self, real: str) -> str:
        return paths.join(self._created, _digest(real))


def _is_system(path: str) -> bool:
    """Such paths must not be resolved, since /dev/stdout and /proc/self mean another file in each process."""
    return path.startswith(_SYSTEM_FOLDERS) and not path.startswith(_SHARED_MEMORY)


def _named(path: str) -> str:
    """Return the absolute path of the entry itself, which may be a link."""
    folder, name = paths.split(path.rstrip(os.sep) or path)
    return paths.normpath(paths.join(paths.realpath(folder), name))


def _is_folder(path: str) -> bool:
    return paths.lexists(path) and stat.S_ISDIR(os.lstat(path).st_mode)


def _all_under(folder: str) -> Iterator[str]:
    if _is_folder(folder):
        for parent, folders, files in os.walk(folder):
            yield from (paths.join(parent, name) for name in (*folders, *files))


def _paths_noted_in(folder: str) -> list[str]:
    noted = []
    for note in filter(paths.isfile, _all_under(folder)):
        with open(note, "rb") as file:
            noted.append(os.fsdecode(file.read()))
    return sorted(filter(None, noted))


def _digest(path: str) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
