"""A copy-on-write view of the whole file system, made by the kernel, for this process and all that it starts.

The view is a tree of mounts in the scratch folder, which then becomes the process's root. Each folder of the real tree
gets an overlay, whose changes go to the same path under `layer`. Only a folder with other mounts inside it cannot have
one. A small folder of that kind is rebuilt in the layer, entry by entry, and a large one is read-only.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsource.cli.guard import linux
from dsource.cli.guard.scratch import Scratch

# From linux/mount.h and linux/fcntl.h. The number of mount_setattr is the same on all processors.
_BIND, _RECURSIVE, _FOLLOWER = 0x1000, 0x4000, 0x80000
_SET_ATTRIBUTES, _CURRENT_FOLDER, _WHOLE_TREE, _READ_ONLY = 442, -100, 0x8000, 1
_ROOT = Path("/")
_SYSTEM = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
# What is mounted there on demand is none of the user's.
_BOOT = (Path("/boot"), Path("/efi"))
_MOST_ENTRIES = 200
_MOST_COPIED_BYTES = 2**20


class Mount(NamedTuple):
    place: Path
    kind: str
    is_read_only: bool


def enter_own_mounts(scratch: Scratch) -> bool:
    """Give this process a table of mounts of its own, and return whether it may. It must have no other thread yet."""
    # Tried in a child first, since a system may allow the first step and forbid the next, and there is no way back.
    child = os.fork()
    if not child:
        status = 1
        try:
            _unshare()
            trial = scratch.folder / "trial"
            _overlay(scratch.temporary, trial / "layer", trial / "work", scratch.temporary)
            status = 0
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        return False
    _unshare()
    return True


def enter_view(scratch: Scratch, writable: Iterable[Path]) -> None:
    """Make the view this process's root. The `writable` folders stay the real ones.

    Raises:
        OSError: If the view cannot be made or would not protect everything. The process is then as it was.
    """
    folder, view = Path.cwd(), _View(scratch)
    view.cover(_ROOT)
    view.cover_shared_memory()
    for path in _sockets():  # One that is seen through an overlay accepts no connection.
        with contextlib.suppress(OSError):
            view.bind(path)
    for path in (*writable, scratch.folder):
        view.bind(path, flags=_BIND)
    scratch.tell("placed", *(f"{(layer(scratch) / path).lstat().st_ctime_ns} /{path}" for path in view.placed))
    os.chroot(view.root)
    os.chdir(folder)


def layer(scratch: Scratch) -> Path:
    return scratch.folder / "layer"


class _View:
    def __init__(self, scratch: Scratch) -> None:
        self.root = scratch.folder / "view"
        self.placed: list[Path] = []  # in the layer, and relative to it
        self._scratch = scratch
        self._numbers = itertools.count()
        self._mounts = [mount for mount in _mounts() if not _is_under(mount.place, _SYSTEM)]
        self._needed = [Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path("/var/tmp")]
        self.root.mkdir()
        if any(mount.kind == "autofs" and not _is_under(mount.place, _BOOT) for mount in self._mounts):
            raise OSError(errno.ENOTSUP, "folders that are mounted on demand would not be covered")
        here = Path.cwd().stat()
        # In a namespace of its own, the kernel can copy only what belongs to the user and the user's own group.
        if os.access(".", os.W_OK) and not _is_real_root() and (here.st_uid, here.st_gid) != (os.getuid(), os.getgid()):
            raise OSError(errno.ENOTSUP, "the working folder belongs to another user or group")

    def cover(self, folder: Path) -> None:
        """Put the folder and all under it into the view."""
        if folder in _SYSTEM:
            self.bind(folder)
        elif not any(folder in mount.place.parents for mount in self._mounts):
            self._cover_whole(folder)
        else:
            self._cover_in_parts(folder)

    def cover_shared_memory(self) -> None:
        """Protect what lies there already. New files must be real, since the ranks of a job share them."""
        for path in _entries(_SHARED_MEMORY):
            with contextlib.suppress(FileNotFoundError):  # Its owner has removed it meanwhile.
                if path.is_symlink() or path.name.startswith("sem."):
                    continue
                if path.is_dir():
                    self._cover_whole(path)
                else:
                    self._bind_read_only(path)

    def bind(self, path: Path, flags: int = _BIND | _RECURSIVE) -> None:
        """Put the real file or folder into the view."""
        _mount(path, _inside(self.root, path), flags=flags)

    def _cover_whole(self, folder: Path) -> None:
        holder = max((mount for mount in reversed(self._mounts) if folder.is_relative_to(mount.place)), key=_depth)
        if holder.is_read_only and not folder.is_relative_to(_SHARED_MEMORY):
            self.bind(folder)
            return
        try:
            self._make_folders(folder)
            work = self._scratch.folder / "work" / str(next(self._numbers))
            _overlay(folder, self._in_layer(folder), work, _inside(self.root, folder))
        except OSError:
            if Path.cwd().is_relative_to(folder):
                raise
            with contextlib.suppress(PermissionError):  # Then the user cannot get in either.
                self._bind_read_only(folder)

    def _cover_in_parts(self, folder: Path) -> None:
        entries = _entries(folder)
        is_small = 0 < len(entries) <= _MOST_ENTRIES
        if is_small and os.access(folder, os.W_OK):
            self._rebuild(folder, entries)
        else:
            self._bind_read_only(folder)
        if not is_small:
            places = [*self._needed, *(mount.place for mount in self._mounts)]
            entries = sorted({folder / path.relative_to(folder).parts[0] for path in places if folder in path.parents})
        for entry in entries:
            if _is_real_folder(entry):
                self.cover(entry)

    def _rebuild(self, folder: Path, entries: list[Path]) -> None:
        self._in_layer(folder).mkdir(parents=True, exist_ok=True)
        _mount(self._in_layer(folder), _inside(self.root, folder), flags=_BIND)
        for entry in entries:
            stand_in = self._in_layer(entry)
            if _is_real_folder(entry):
                stand_in.mkdir(exist_ok=True)
                continue
            is_small = entry.is_file() and entry.stat().st_size <= _MOST_COPIED_BYTES and os.access(entry, os.R_OK)
            if entry.is_symlink() or is_small:
                shutil.copy2(entry, stand_in, follow_symlinks=False)
            else:
                stand_in.touch()
                self._bind_read_only(entry)
            self.placed.append(entry.relative_to(_ROOT))

    def _make_folders(self, top: Path) -> None:
        """Start the layer with the folders in which scripts write, since the kernel cannot copy another's folder."""
        for needed in (top, *self._needed):
            for folder in (*reversed(needed.parents), needed):
                if folder.is_relative_to(top) and folder.is_dir():
                    self._in_layer(folder).mkdir(parents=True, exist_ok=True)
                    self._in_layer(folder).chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)

    def _bind_read_only(self, path: Path) -> None:
        self.bind(path)
        attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
        target = os.fsencode(_inside(self.root, path))
        linux.call("syscall", _SET_ATTRIBUTES, _CURRENT_FOLDER, target, _WHOLE_TREE, attributes, len(attributes))

    def _in_layer(self, path: Path) -> Path:
        return _inside(layer(self._scratch), path)


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    try:
        linux.call("unshare", linux.OWN_MOUNTS)
    except PermissionError:
        linux.call("unshare", linux.OWN_MOUNTS | linux.OWN_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount(_ROOT, _ROOT, flags=_FOLLOWER | _RECURSIVE)  # No mount of this process may appear outside it.


def _overlay(real: Path, changes: Path, work: Path, target: Path) -> None:
    changes.mkdir(parents=True, exist_ok=True)
    work.mkdir(parents=True)
    with contextlib.ExitStack() as opened:
        # By descriptor, since a comma or a colon in a path would end the option.
        options = []
        for name, path in {"lowerdir": real, "upperdir": changes, "workdir": work}.items():
            descriptor = os.open(path, os.O_PATH)
            opened.callback(os.close, descriptor)
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        options.append("redirect_dir=on,metacopy=off" if _is_real_root() else "userxattr")
        options.append("volatile")  # Otherwise the end waits until all that is thrown away has reached the disk.
        linux.call("mount", b"overlay", os.fsencode(target), b"overlay", 0, ",".join(options).encode())


def _mount(source: Path, target: Path, *, flags: int) -> None:
    linux.call("mount", os.fsencode(source), os.fsencode(target), None, flags, None)


def _mounts() -> Iterator[Mount]:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        own, _, of_file_system = line.partition(b" - ")
        place, options = own.split()[4:6]
        place = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), place)
        yield Mount(Path(os.fsdecode(place)), of_file_system.split()[0].decode(), options.startswith(b"ro"))


def _sockets() -> set[Path]:
    rows = (line.split(maxsplit=7) for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines())
    return {Path(row[7]).resolve() for row in rows if len(row) == 8 and row[7].startswith("/")}


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _is_real_root() -> bool:
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def _is_real_folder(path: Path) -> bool:
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except OSError:  # Only a mount that is broken, or another user's, cannot be looked at.
        return True


def _inside(root: Path, path: Path) -> Path:
    return root / path.relative_to(_ROOT)


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _depth(mount: Mount) -> int:
    return len(mount.place.parts)
