"""Answering the system calls that `seccomp` stops. It runs in a process of its own, which nothing guards.

Inside the guarded process it would wait forever for Python's lock whenever the caller holds that.
"""

import contextlib
import errno
import functools
import ipaddress
import itertools
import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from dsource.cli.guard import linux
from dsource.cli.guard.mirror import WRITE_FLAGS, Mirror
from dsource.cli.guard.scratch import Scratch
from dsource.cli.guard.seccomp import Call, waiting_calls

NETWORK_CALLS = ("connect", "sendto", "sendmsg", "sendmmsg")
# Where a path stands among a call's arguments: after a folder's descriptor, or alone, or as a descriptor alone.
Place = tuple[int | None, int | None]
_FIRST, _SECOND, _AT, _DESCRIPTOR = (None, 0), (None, 1), (0, 1), (0, None)
_OPENING = {"open": _FIRST, "creat": _FIRST, "openat": _AT}
_RENAMING = {"rename": (_FIRST, _SECOND), "renameat": (_AT, (2, 3)), "renameat2": (_AT, (2, 3))}
_REMOVING = {"unlink": _FIRST, "rmdir": _FIRST, "unlinkat": _AT}
_MAKING_FOLDERS = {"mkdir": _FIRST, "mkdirat": _AT}
_MAKING_LINKS: dict[str, tuple[Place, ...]] = {
    "link": (_SECOND, _FIRST),
    "linkat": ((2, 3), _AT),
    "symlink": (_SECOND,),
    "symlinkat": ((1, 2),),
    "mknod": (_FIRST,),
    "mknodat": (_AT,),
}
_CHANGING: dict[str, Place] = {
    **dict.fromkeys(("truncate", "chmod", "chown", "lchown", "utime", "utimes"), _FIRST),
    **dict.fromkeys(("setxattr", "lsetxattr", "removexattr", "lremovexattr"), _FIRST),
    **dict.fromkeys(("fchmodat", "fchmodat2", "fchownat", "utimensat"), _AT),
    **dict.fromkeys(("fchmod", "fchown"), _DESCRIPTOR),
}
# Programs fall back on the older calls where these are missing.
_DISABLED = ("openat2", "io_uring_setup")
FILE_CALLS = (*_OPENING, *_RENAMING, *_REMOVING, *_MAKING_FOLDERS, *_MAKING_LINKS, *_CHANGING, *_DISABLED)

_CURRENT_FOLDER, _REMOVES_FOLDER = -100, 0x200
_NAME_SERVICE = 53
_ANSWER_SECONDS = 5.0
Address = tuple[str, int]


def serve(channel: socket.socket, scratch: Scratch) -> None:
    """Wait for the guarded process to send its listener, and then answer its calls for as long as any can come."""
    _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        return
    files, network = _Files(Mirror(scratch)), _Network(scratch, channel)
    for call in waiting_calls(descriptors[0]):
        # A notebook's kernel lives on after the command, and with it the threads that were started meanwhile.
        if not scratch.knows("owner"):
            _answer(call, Call.go_ahead)
        elif call.name in NETWORK_CALLS:
            _answer(call, network.answer)
        else:
            _answer(call, files.answer)


def _answer(call: Call, decide: Callable[[Call], None]) -> None:
    """Whatever goes wrong in deciding fails the call, so that it neither waits forever nor slips through."""
    try:
        decide(call)
    except Exception as error:
        with contextlib.suppress(OSError):
            call.fail(getattr(error, "errno", None) or errno.EACCES)


class _Files:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def answer(self, call: Call) -> None:
        if call.name in _DISABLED:
            call.fail(errno.ENOSYS)
        elif call.name in _OPENING:
            self._open(call)
        elif self._do_instead(call):
            call.succeed()
        else:
            call.go_ahead()

    def _open(self, call: Call) -> None:
        place = _OPENING[call.name]
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if call.name != "creat":
            flags = call.number(place[1] + 1)
        if not flags & WRITE_FLAGS and self._mirror.is_empty:
            call.go_ahead()
            return
        path = _path(call, place)
        diverted = self._mirror.to_open(path, flags)
        if diverted == path:
            call.go_ahead()
            return
        descriptor = os.open(diverted, flags & ~os.O_PATH, 0o666)  # The kernel hands over no O_PATH descriptor.
        try:
            call.give(descriptor, flags)
        finally:
            os.close(descriptor)

    def _do_instead(self, call: Call) -> bool:
        mirror, name = self._mirror, call.name
        if name in _RENAMING:
            old, new = (_path(call, place) for place in _RENAMING[name])
            if name == "renameat2" and call.number(4) and (mirror.protects(old) or mirror.protects(new)):
                raise OSError(errno.EINVAL, "as on a file system without such flags, so that the caller does without")
            return mirror.rename(old, new)
        if name in _REMOVING:
            is_folder = name == "rmdir" or (name == "unlinkat" and bool(call.number(2) & _REMOVES_FOLDER))
            return mirror.remove(_path(call, _REMOVING[name]), is_folder=is_folder)
        if name in _MAKING_FOLDERS:
            return mirror.make_folder(_path(call, _MAKING_FOLDERS[name]))
        if name in _MAKING_LINKS:
            return mirror.make_link(*(_path(call, place) for place in _MAKING_LINKS[name]))
        path = _path(call, _CHANGING[name])
        if mirror.protects(os.path.realpath(path)):
            raise mirror.refusal(path)
        return False


def _path(call: Call, place: Place) -> str:
    folder_index, path_index = place
    path = "" if path_index is None else call.text(path_index)
    if path.startswith("/"):
        return path
    folder = "cwd"
    if folder_index is not None and call.number(folder_index) != _CURRENT_FOLDER:
        folder = f"fd/{call.number(folder_index)}"
    return os.path.normpath(os.readlink(f"/proc/{call.thread}/{folder}")) + (path and f"/{path}")


class _Network:
    """Lets through what is plainly harmless, and asks the guarded process about the rest."""

    def __init__(self, scratch: Scratch, channel: socket.socket) -> None:
        self._scratch, self._channel = scratch, channel
        self._channel.settimeout(_ANSWER_SECONDS)
        self._asking = threading.Lock()
        self._numbers = itertools.count()

    def answer(self, call: Call) -> None:
        protocol = _protocol(call)
        if protocol.startswith(("UNIX", "NETLINK", "ALG")):
            call.go_ahead()
        elif not self._scratch.knows("training"):
            if call.name == "connect" and "TCP" in protocol:
                self._scratch.tell_moment("connected")
            call.go_ahead()
        elif linux.has_mark(call.thread) or (call.name == "connect" and "UDP" in protocol):  # That sends nothing yet.
            call.go_ahead()
        else:  # Other calls must be answered meanwhile, since the thread that is asked may need them.
            threading.Thread(target=_answer, args=[call, self._judge], daemon=True).start()

    def _judge(self, call: Call) -> None:
        address = _address(call)
        if address[1] == _NAME_SERVICE or _is_own_server(address) or self._ask(call.thread, address):
            call.go_ahead()
        else:
            call.fail(errno.EACCES)

    def _ask(self, thread: int, address: Address) -> bool:
        with self._asking:
            number = next(self._numbers)
            self._channel.send(json.dumps([number, thread, *address]).encode())
            while True:
                answered, is_allowed = json.loads(self._channel.recv(64))
                if answered == number:
                    return bool(is_allowed)


def _protocol(call: Call) -> str:
    try:
        return os.getxattr(f"/proc/{call.thread}/fd/{call.number(0)}", "system.sockprotoname").decode()
    except OSError:
        return ""


def _address(call: Call) -> Address:
    """Return where the call leads: to the address that it names, or else to the other end of its socket."""
    pointer = {"connect": call.arguments[1], "sendto": call.arguments[4]}.get(call.name)
    if pointer is None:
        (pointer,) = struct.unpack("P", call.memory(call.arguments[1], 8))
    if pointer:
        named = call.memory(pointer, 24)
        is_version_4 = int.from_bytes(named[:2], sys.byteorder) == socket.AF_INET
        return _plain(ipaddress.ip_address(named[4:8] if is_version_4 else named[8:])), int.from_bytes(named[2:4])
    return _other_end(call.thread, call.number(0), os.readlink(f"/proc/{call.thread}/fd/{call.number(0)}"))


@functools.lru_cache(256)
def _other_end(thread: int, descriptor: int, identity: str) -> Address:
    """Looking it up takes milliseconds, which a loader would pay for each request."""
    for connection in psutil.Process(thread).net_connections():
        if connection.fd == descriptor and connection.raddr:
            return _plain(ipaddress.ip_address(connection.raddr.ip)), connection.raddr.port
    return "", 0


def _plain(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    return str(getattr(address, "ipv4_mapped", None) or address)


@functools.lru_cache(256)
def _is_own_server(address: Address) -> bool:
    """Return whether the other end is one of the guarded processes, as when a script talks to its own workers."""
    host, port = address
    own_hosts = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    if not host or not (host in own_hosts or ipaddress.ip_address(host).is_loopback):
        return False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(connection.laddr and connection.laddr.port == port for connection in process.net_connections()):
                return True
    return False


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Scratch(Path(sys.argv[2])))
