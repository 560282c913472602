"""Calling a loader's Python code a few times, to see what it changes."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from dsource.profiling.tuning.safety import generators
from dsource.profiling.tuning.safety.reach import Change, Reach
from dsource.usercode import Line, user_line

# Reads a few examples. Given 1 it ends with other examples than given 0.
Read = Callable[[int], object]
Listener = Callable[[str, bool, Line | None], None]
_WRITING = os.O_WRONLY | os.O_RDWR


@dataclass(frozen=True)
class Shared:
    """A generator or a handle, in terms that another process understands."""

    key: int  # its id
    path: str
    name: str
    is_file: bool = False
    locks_itself: bool = False


@dataclass(frozen=True)
class Findings:
    changes: list[Change]  # all that the calls made
    history: list[Change]  # those that leave another state when the same examples are read again
    growing: list[Change]  # containers that gain an entry for each example
    drawn: list[Shared]  # generators; a global one has no name
    reseeds: bool  # it sets the state of a generator that others use
    handles: list[Shared]  # at the end
    moved: list[str]  # open files whose position it changes
    rewritten: list[tuple[str, Line | None]]  # files that it writes for one example and again for another


def probe(roots: tuple[object, ...], read: Read) -> Findings:
    """Read some examples, then others, then the first again with the same draws."""
    states = [Reach(roots)]
    sources = {id(each): (each, Shared(id(each), name, "")) for name, each in generators.global_generators().items()}
    sources |= {key: (held.value, Shared(key, held.path, held.name)) for key, held in states[0].generators.items()}
    saved = {key: generators.state_of(generator) for key, (generator, _) in sources.items()}
    drawn: set[int] = set()
    ends: list[dict[int, bytes]] = []
    positions, files = [_positions()], []
    try:
        for part, seed in ((0, 0), (1, 1), (0, 0), (0, 2)):
            starts = {key: generators.state_from(generator, seed) for key, (generator, _) in sources.items()}
            for key, (generator, _) in sources.items():
                generators.set_state(generator, starts[key])
            files.append(_files_opened_by(read, part))
            ends.append({key: generators.state_of(generator) for key, (generator, _) in sources.items()})
            drawn |= {key for key in sources if ends[-1][key] != starts[key]}
            positions.append(_positions())
            if len(states) < 4:
                states.append(states[0].again())
    finally:
        for key, (generator, _) in sources.items():
            generators.set_state(generator, saved[key])
    before, once, other, again = states
    later = other.changes_since(once)
    first = once.changes_since(before)
    opens_more = len(other.handles) > len(once.handles)
    return Findings(
        changes=[*first, *later, *again.changes_since(other)],
        history=_history(once, other, again),
        growing=[] if opens_more else _growing(first, later),
        drawn=[sources[key][1] for key in drawn],
        reseeds=any(ends[2][key] == ends[3][key] for key in drawn),
        handles=[
            Shared(key, held.path, held.name, hasattr(held.value, "seek"), held.locks_itself)
            for key, held in again.handles.items()
        ],
        moved=[file for (number, file), at in positions[1].items() if positions[2].get((number, file), at) != at],
        rewritten=[(file, line) for file, (_, line) in files[1].items() if _is_rewritten(file, files)],
    )


def _growing(first: list[Change], later: list[Change]) -> list[Change]:
    """Return the entries that other examples add. Those of a `defaultdict`, which are all one number, do not count."""
    fills = [change for change in later if change.only_fills]
    numbers = {(change.holder, change.number) for change in (*first, *later)}
    holders = [holder for holder, _ in numbers]
    is_default = {
        holder for holder in holders if holders.count(holder) == 1 and any(each.holder == holder for each in first)
    }
    return [change for change in fills if change.number is None or change.holder not in is_default]


def _history(once: Reach, other: Reach, again: Reach) -> list[Change]:
    """Return what differs after the same examples. An object that is only replaced by a new one does not count."""
    scratch = {(change.holder, change.name) for change in again.changes_since(other) if change.number is None}
    found = []
    for change in again.changes_since(once):
        is_replaced = change.name in once.held[change.holder].parts or change.path == change.name
        is_scratch = is_replaced and (change.holder, change.name) in scratch and once.held[change.holder].digest is None
        if not change.only_fills and not is_scratch:
            found.append(change)
    return found


_Files = dict[str, tuple[object, Line | None]]


def _files_opened_by(read: Read, part: int) -> _Files:
    """Return each file that the read opens, with what tells its versions apart, and the line."""
    opened: _Files = {}

    def note(file: str, is_writing: bool, line: Line | None) -> None:
        if is_writing:
            opened[file] = (object(), line)
        elif file not in opened:
            with contextlib.suppress(OSError):  # Another program may have written it.
                opened[file] = (os.stat(file).st_mtime_ns, line)  # noqa: PTH116

    with hearing_opens(note):
        read(part)
    return opened


def _is_rewritten(file: str, files: list[_Files]) -> bool:
    """Return whether each read finds another version. One that is converted once and then read does not count."""
    versions = [each[file][0] for each in files if file in each]
    return len(set(versions)) == len(files) and not file.startswith(("/dev/", "/proc/"))


def _positions() -> dict[tuple[int, str], int]:
    """Return the position in each file that is open for reading, also those that native code holds."""
    files = psutil.Process().open_files()
    return {(file.fd, file.path): getattr(file, "position", 0) for file in files if getattr(file, "mode", "r") == "r"}


_listeners: list[Listener] = []
_in_listener = threading.local()


def _on_event(event: str, arguments: tuple[object, ...]) -> None:
    if not _listeners or event not in ("open", "os.rename") or getattr(_in_listener, "is_busy", False):
        return
    file, is_writing = arguments[1], True
    if event == "open":
        file, is_writing = arguments[0], isinstance(arguments[2], int) and bool(arguments[2] & _WRITING)
    if not isinstance(file, str | bytes | os.PathLike):
        return
    _in_listener.is_busy = True
    try:
        for listener in list(_listeners):
            listener(os.path.abspath(os.fsdecode(file)), is_writing, user_line(sys._getframe(1)))  # noqa: PTH100
    finally:
        _in_listener.is_busy = False


@contextlib.contextmanager
def hearing_opens(listener: Listener) -> Iterator[None]:
    """Tell the listener of each file that Python opens or renames to: its path, whether it is written, and the line."""
    _add_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _add_hook() -> None:
    """An audit hook cannot be removed, so there is only ever one."""
    sys.addaudithook(_on_event)
