"""Calls that only Linux has and Python does not offer."""

import contextlib
import ctypes
import functools
import os
import platform
import signal
import sys
from collections.abc import Iterator

IS_LINUX = sys.platform == "linux"
# From linux/prctl.h and linux/sched.h.
_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES, _SET_TRACER = 1, 36, 38, 0x59616D61
OWN_ROOT, OWN_MOUNTS, OWN_USERS = 0x200, 0x20000, 0x10000000
_SET_AND_GET_PRIORITY = {"x86_64": (251, 252), "aarch64": (30, 31)}.get(platform.machine())
# Best effort at level 5, next to the default of 4, and no class at all.
_MARKED, _UNMARKED = 2 << 13 | 5, 0

Argument = int | bytes | ctypes.Array[ctypes.c_char] | None


def call(function: str, *arguments: Argument) -> int:
    """Return what a function of the C library returns, and raise OSError if that is -1."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = getattr(_library(), function)(*words)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent has ended, so that daemons can be found and ended too."""
    _try_setting(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _try_setting(_SET_DEATH_SIGNAL, signal.SIGKILL)


def give_up_privileges() -> None:
    """Keep this thread and all that it starts from gaining rights, as `sudo` would give. A filter requires it."""
    _try_setting(_SET_NO_NEW_PRIVILEGES, 1)


def let_read_memory(pid: int) -> None:
    """Let that process read this one's memory, where by default only an ancestor may."""
    _try_setting(_SET_TRACER, pid)


def set_mark(is_marked: bool) -> None:
    """Mark the calling thread in a way that its threads and programs inherit, and that another process can read.

    The mark is a priority for disk access. Nothing else is per thread, survives `exec` and can be taken back.
    """
    if IS_LINUX and _SET_AND_GET_PRIORITY:
        with contextlib.suppress(OSError):
            call("syscall", _SET_AND_GET_PRIORITY[0], 1, 0, _MARKED if is_marked else _UNMARKED)


def has_mark(thread: int = 0) -> bool:
    """Return whether the thread with this native id is marked, by default the calling one."""
    if IS_LINUX and _SET_AND_GET_PRIORITY:
        with contextlib.suppress(OSError):
            return call("syscall", _SET_AND_GET_PRIORITY[1], 1, thread) == _MARKED
    return False


@contextlib.contextmanager
def marked(is_marked: bool) -> Iterator[None]:
    was_marked = has_mark()
    set_mark(is_marked)
    try:
        yield
    finally:
        set_mark(was_marked)


def _try_setting(option: int, value: int) -> None:
    if IS_LINUX:
        with contextlib.suppress(OSError):
            call("prctl", option, value, 0, 0, 0)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
