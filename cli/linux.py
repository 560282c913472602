"""Calls that only Linux has and Python does not offer. Elsewhere, or where the kernel refuses, each does nothing."""

import ctypes
import os
import struct
import sys
from pathlib import Path

# From linux/prctl.h, linux/landlock.h and asm-generic/mman.h.
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_AND_MAKE_AND_REMOVE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 0x1FF2, 1 << 13, 1 << 14
_READ_AND_WRITE, _MAP_PRIVATE, _MAP_FIXED, _MAP_NORESERVE = 3, 2, 0x10, 0x4000


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent has ended, so that daemons can be found and ended too."""
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_writes_outside(folders: list[Path]) -> None:
    """Let the calling thread, and the programs that it starts, write only in `folders` and /dev, by Landlock."""
    version = _call("syscall", _CREATE_RULESET, 0, 0, 1)
    if version < 1:
        return
    rights = _WRITE_AND_MAKE_AND_REMOVE
    if version >= 3:
        rights |= _MOVE_BETWEEN_FOLDERS | _TRUNCATE
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for writable in (*folders, Path("/dev")):
        descriptor = os.open(writable, os.O_RDONLY)
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def make_mappings_private(paths: set[str]) -> None:
    """Make this process's writable memory maps of these files copy-on-write."""
    if sys.platform != "linux":
        return
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, rights, offset, *_, path = line.split(maxsplit=5)
        if rights == "rw-s" and path in paths:
            start, end = (int(address, 16) for address in addresses.split("-"))
            flags = _MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            with Path(path).open("rb") as file:
                _call("mmap", start, end - start, _READ_AND_WRITE, flags, file.fileno(), int(offset, 16))


def _call(function: str, *arguments: int | bytes) -> int:
    if sys.platform != "linux":
        return -1
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    return getattr(ctypes.CDLL(None), function)(*words)
