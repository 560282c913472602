"""Changes to Python's own functions for files, which make the guard's view look like the real file system."""

import contextlib
import errno
import functools
import os
import shutil
import sys
import threading
import urllib.parse
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from dsource.cli.guard.mirror import WRITE_FLAGS, Mirror
from dsource.cli.guard.scratch import Scratch
from dsource.patches import Function, Patches

# SQLite and `np.memmap` open a file for writing unless told otherwise, and so would have even a huge one copied.
_MOST_COPIED_UNASKED = 2 * 2**30
_OPEN_FLAGS = {"w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT, "+": os.O_RDWR}
_PATH_NAMES = ("path", "file", "database", "src")
_audited: list["_Routes"] = []


def gather_temporary_files(patches: Patches, folder: Path) -> None:
    """Make `tempfile` put its files and folders in `folder`, which is removed however the process ends."""

    def choose_folder(original: Function, prefix: object, suffix: object, chosen: object) -> object:
        if chosen is None and not isinstance(prefix or suffix, bytes):
            chosen = str(folder)
        return original(prefix, suffix, chosen)

    patches.wrap("tempfile:_sanitize_params", choose_folder)


def adapt_python(patches: Patches, scratch: Scratch, spared: Collection[threading.Thread] = ()) -> None:
    """Fit this process's functions for files to the protection that is in force, except in the `spared` threads."""
    if scratch.lines("level") == ["overlay"]:
        _adapt_to_overlay(patches, scratch)
    else:
        _adapt_to_mirror(patches, Mirror(scratch), spared)


def _adapt_to_overlay(patches: Patches, scratch: Scratch) -> None:
    """Let a rename cross from one overlay to another, which were one file system before."""

    def rename(original: Function, /, src: str, dst: str, **options: object) -> None:
        try:
            original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or any(value is not None for value in options.values()):
                raise
            _move_by_copying(Path(os.fsdecode(src)), Path(os.fsdecode(dst)))

    patches.wrap("os:rename", rename)
    patches.wrap("os:replace", rename)
    _spare_huge_files(patches, scratch, lambda path: path)


def _adapt_to_mirror(patches: Patches, mirror: Mirror, spared: Collection[threading.Thread]) -> None:
    routes = _Routes(mirror, spared)
    table: dict[str, Callable[..., object]] = {
        "builtins:open io:open": routes.open_by_mode,
        "os:open": routes.open_by_flags,
        "os:stat os:lstat os:access": routes.look_at,
        "os:truncate os:chmod os:chown os:utime": routes.change,
        "os:listdir": routes.list_names,
        "os:scandir": routes.list_entries,
        "os:mkdir": functools.partial(routes.stand_before, mirror.make_folder),
        "os:remove os:unlink": functools.partial(
            routes.stand_before, functools.partial(mirror.remove, is_folder=False)
        ),
        "os:rmdir": functools.partial(routes.stand_before, functools.partial(mirror.remove, is_folder=True)),
        "os:rename os:replace": routes.rename,
        "os:symlink": routes.link,
        "shutil:rmtree": routes.remove_tree,
    }
    for references, route in table.items():
        for reference in references.split():
            patches.wrap(reference, functools.partial(routes.call, route))
    _spare_huge_files(patches, mirror.scratch, routes.database)
    if mirror.scratch.lines("level") == ["python"]:
        _add_audit_hook()
        _audited.append(routes)
        patches.callback(_audited.remove, routes)


class _Routes:
    """Each route takes the original function, the path as text, and the call's other arguments."""

    def __init__(self, mirror: Mirror, spared: Collection[threading.Thread]) -> None:
        self._mirror, self._spared = mirror, spared
        self._thread = threading.local()

    def call(self, route: Callable[..., object], original: Function, /, *args: object, **kwargs: object) -> object:
        if self._is_passive() or any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd")):
            return original(*args, **kwargs)
        name = next((name for name in _PATH_NAMES if name in kwargs), None)
        if name and not args:
            args = (kwargs.pop(name),)
        path = args[0] if args else "."
        if not isinstance(path, str | bytes | os.PathLike):
            return original(*args, **kwargs)
        return route(original, path, *args[1:], **kwargs)

    def open_by_mode(self, original: Function, path: str, mode: str = "r", *args: object, **kwargs: object) -> object:
        if kwargs.get("opener"):  # That decides which file is opened.
            return original(path, mode, *args, **kwargs)
        flags = sum(_OPEN_FLAGS.get(letter, 0) for letter in set(mode))
        return original(self._diverted(self._mirror.to_open, path, flags), mode, *args, **kwargs)

    def open_by_flags(self, original: Function, path: str, flags: int, *args: object, **kwargs: object) -> object:
        return original(self._diverted(self._mirror.to_open, path, flags), flags, *args, **kwargs)

    def look_at(self, original: Function, path: str, *args: object, **kwargs: object) -> object:
        return original(self._diverted(self._mirror.to_read, path), *args, **kwargs)

    def change(self, original: Function, path: str, *args: object, **kwargs: object) -> object:
        target = self._diverted(self._mirror.to_open, path, os.O_RDWR)
        with self._inside():
            if self._mirror.protects(os.path.realpath(os.fsdecode(target))):
                return None  # A folder's times and rights are not worth a refusal.
        return original(target, *args, **kwargs)

    def list_names(self, original: Callable[..., list[str]], path: str) -> list[str]:
        names = original(self._diverted(self._mirror.to_read, path))
        hidden = self._hidden_in(path)
        return [name for name in names if os.fsdecode(name) not in hidden] if hidden else names

    def list_entries(self, original: Callable[..., Any], path: str) -> object:
        entries = original(self._diverted(self._mirror.to_read, path))
        hidden = self._hidden_in(path)
        if not hidden:
            return entries
        with entries:
            return _Entries([entry for entry in entries if os.fsdecode(entry.name) not in hidden])

    def stand_before(
        self, method: Callable[[str], bool], original: Function, path: str, *args: object, **kwargs: object
    ) -> None:
        with self._inside():
            if not method(os.fsdecode(path)):
                original(path, *args, **kwargs)

    def rename(self, original: Function, path: str, dst: str, **kwargs: object) -> None:
        with self._inside():
            if not self._mirror.rename(os.fsdecode(path), os.fsdecode(dst)):
                original(path, dst, **kwargs)

    def link(self, original: Function, path: str, dst: str, *args: object, **kwargs: object) -> None:
        with self._inside():
            if self._mirror.replace_link(os.fsdecode(dst), os.fsdecode(path)):
                return
        original(path, dst, *args, **kwargs)

    def remove_tree(self, original: Function, path: str, *args: object, **kwargs: object) -> None:
        """Remove it by names, where the original would use descriptors."""
        if os.path.islink(path) or not os.path.isdir(path):
            original(path, *args, **kwargs)
            return
        for parent, folders, files in os.walk(path, topdown=False):
            links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
            for name in (*files, *links):
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)

    def database(self, path: str) -> str:
        """Return where SQLite should open it. It takes a file that is not the one at its path for one that moved."""
        if self._is_passive():
            return path
        if os.path.exists(f"{path}-wal"):
            self._diverted(self._mirror.to_open, f"{path}-wal", os.O_RDWR)
        return self._diverted(self._mirror.to_open, path, os.O_RDWR | os.O_CREAT)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse what Python changes by a way that has no route, such as io.FileIO."""
        if self._is_passive() or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.fsdecode(arguments[0])
        with self._inside():
            if event in ("os.symlink", "os.link"):
                self._mirror.make_link(os.fsdecode(arguments[1]), path if event == "os.link" else None)
            elif event == "open" and not arguments[2] & WRITE_FLAGS:
                return
            elif os.path.isfile(path) and self._mirror.protects(os.path.realpath(path)):
                raise self._mirror.refusal(path)
            elif event == "open":
                self._mirror.to_open(path, arguments[2])

    def _diverted(self, method: Callable[..., str], path: str, *arguments: int) -> str:
        with self._inside():
            text = os.fsdecode(path)
            diverted = method(text, *arguments)
        return path if diverted == text else diverted

    def _hidden_in(self, folder: str) -> set[str]:
        with self._inside():
            return self._mirror.hidden_in(os.fsdecode(folder))

    def _is_passive(self) -> bool:
        if getattr(self._thread, "is_inside", False):
            return True
        return bool(self._spared) and threading.current_thread() in self._spared

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        """The mirror's own calls must reach the real functions."""
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns, for entries that are known already."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _move_by_copying(old: Path, new: Path) -> None:
    if old.is_dir() and not old.is_symlink():
        if new.exists():
            new.rmdir()  # As a rename does, this fails unless it is empty.
        shutil.copytree(old, new, symlinks=True)
        shutil.rmtree(old)
    else:
        os.lstat(old)
        new.unlink(missing_ok=True)
        shutil.copy2(old, new, follow_symlinks=False)
        old.unlink()


def _spare_huge_files(patches: Patches, scratch: Scratch, divert: Callable[[str], str]) -> None:
    """Open a huge database only for reading, and map a huge array copy-on-write."""

    def is_huge(path: str) -> bool:
        most = min(_MOST_COPIED_UNASKED, shutil.disk_usage(scratch.folder).free / 2)
        return os.path.isfile(path) and os.path.getsize(path) > most

    def connect(original: Function, /, database: str, *args: object, **kwargs: object) -> object:
        name = os.fsdecode(database)
        if name in ("", ":memory:") or name.startswith("file:"):
            return original(database, *args, **kwargs)
        if is_huge(name):
            return original(f"file:{urllib.parse.quote(name)}?mode=ro", *args, **kwargs | {"uri": True})
        return original(divert(name), *args, **kwargs)

    def patch_numpy(numpy: ModuleType) -> None:
        new = numpy.memmap.__new__

        def new_map(
            cls: type, filename: str, dtype: object = "uint8", mode: str = "r+", *args: object, **kwargs: object
        ) -> object:
            if mode == "r+" and isinstance(filename, str | os.PathLike) and is_huge(filename):
                mode = "c"
            return new(cls, filename, dtype, mode, *args, **kwargs)

        patches.set(numpy.memmap, "__new__", staticmethod(new_map))

    patches.wrap("sqlite3:connect", connect)
    patches.wrap("sqlite3.dbapi2:connect", connect)
    patches.when_imported("numpy", patch_numpy)


@functools.cache
def _add_audit_hook() -> None:
    """Add it once, since Python cannot remove one."""
    events = {"open", "os.truncate", "os.remove", "os.rename", "os.symlink", "os.link"}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and _audited:
            _audited[-1].audit(event, arguments)

    sys.addaudithook(audit)
