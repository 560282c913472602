"""Stopping system calls until another process has answered them, by the kernel's seccomp notifications."""

import contextlib
import ctypes
import errno
import os
import platform
import select
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dsource.cli.guard import linux

# Each call's number on x86_64 and on aarch64, which lacks the older forms.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "io_uring_setup": (425, 425),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
}
_COLUMN, _ARCHITECTURE = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}.get(platform.machine(), (0, 0))
_NAMES = {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items()}
# From linux/seccomp.h and linux/filter.h.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 4, 8
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_AHEAD = _WAKE_ON_SAME_CORE = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_FIRST_KERNEL = (5, 9)  # that can hand a descriptor to the caller
_LONGEST_PATH = 4096


def stop_calls(names: Iterable[str]) -> int:
    """Make these calls wait for an answer, in this thread and all that it starts. Return where they arrive.

    Raises:
        OSError: If the system does not allow it.
    """
    version = tuple(int(part) for part in platform.release().partition("-")[0].split(".")[:2] if part.isdigit())
    if not linux.IS_LINUX or not _ARCHITECTURE or version < _FIRST_KERNEL:
        raise OSError(errno.ENOSYS, "it needs Linux 5.9 on x86_64 or aarch64")
    numbers = [number for name in names if (number := _NUMBERS[name][_COLUMN]) is not None]
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(numbers) + 1, _ARCHITECTURE), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    linux.give_up_privileges()
    return linux.call("syscall", _NUMBERS["seccomp"][_COLUMN], _SET_FILTER, _KEEP_SPECULATION | _NEW_LISTENER, program)


@dataclass(frozen=True)
class Call:
    """A system call that waits. It must get one answer. Its methods raise OSError if the caller has gone."""

    name: str
    thread: int
    arguments: tuple[int, ...]
    _listener: int
    _id: int

    def number(self, index: int) -> int:
        """Return an argument that is a C int, such as a descriptor."""
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, address: int, size: int) -> bytes:
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, address)
        finally:
            os.close(descriptor)

    def text(self, index: int) -> str:
        if not self.arguments[index]:
            return ""
        return os.fsdecode(self.memory(self.arguments[index], _LONGEST_PATH).partition(b"\0")[0])

    def go_ahead(self) -> None:
        self._answer(0, 0, _GO_AHEAD)

    def succeed(self) -> None:
        self._answer(0, 0, 0)

    def fail(self, number: int) -> None:
        self._answer(0, -number, 0)

    def give(self, descriptor: int, flags: int) -> None:
        """Return a copy of this process's descriptor from the call."""
        request = struct.pack("=Q4I", self._id, 0, descriptor, 0, flags & os.O_CLOEXEC)
        self._answer(linux.call("ioctl", self._listener, _ADD_DESCRIPTOR, request), 0, 0)

    def _answer(self, value: int, error: int, flags: int) -> None:
        linux.call("ioctl", self._listener, _SEND, struct.pack("=QqiI", self._id, value, error, flags))


def waiting_calls(listener: int) -> Iterator[Call]:
    """Yield each call as it arrives, until no thread is left that could make one."""
    with contextlib.suppress(OSError):  # Before Linux 6.6 each answer only takes longer.
        linux.call("ioctl", listener, _SET_FLAGS, _WAKE_ON_SAME_CORE)
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        try:
            linux.call("ioctl", listener, _RECEIVE, buffer)
        except OSError:  # A signal has interrupted the caller.
            continue
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        yield Call(_NAMES[number], thread, tuple(arguments), listener, identity)
