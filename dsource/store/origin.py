"""The files that a store came from, and what has become of them since."""

import collections
import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsource import elements, nest
from dsource.nest import Element
from dsource.pipeline.stage import Stage
from dsource.store.format import MANIFEST, Origin
from dsource.usercode import is_users_file

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/")
_SCRATCH = re.compile(r"dsource-\w{8}")  # as `tempfile` names dsource's own folders
_CODE_SUFFIXES = (".py", ".ipynb")
_NO_DATA_SUFFIXES = (".pyc", ".so", ".log")
_watchers: list[set[str]] = []
_is_hooked = False


class Changes(NamedTuple):
    """The data files that changed, were removed or were added, the code that changed, and whether all data is gone."""

    data: list[str]
    code: list[str]
    is_gone: bool


@contextlib.contextmanager
def watching_files() -> Iterator[set[str]]:
    """Give a set that gains each file which Python opens for reading inside the block."""
    global _is_hooked
    if not _is_hooked:  # A hook can never be removed, so there is one for all blocks.
        sys.addaudithook(_note_open)
        _is_hooked = True
    _watchers.append(opened := set[str]())
    try:
        yield opened
    finally:
        _watchers[:] = [other for other in _watchers if other is not opened]


def _note_open(event: str, arguments: tuple[object, ...]) -> None:
    if _watchers and event == "open":
        path, _, flags = arguments
        if (
            isinstance(path, str | bytes | os.PathLike)
            and isinstance(flags, int)
            and not flags & (os.O_WRONLY | os.O_RDWR)
        ):
            for opened in _watchers:
                opened.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100


def files_named_in(root: Stage) -> set[str]:
    """Return the files in the lists that a pipeline holds. TensorFlow, OpenCV and workers open them unseen."""
    found: set[str] = set()
    for stage in root.walk(inner=True):
        for value in getattr(stage.dataset, "__dict__", {}).values():
            for names in _lists_in(value):
                if any(map(os.path.isfile, names[:10])):
                    found.update(map(os.path.abspath, names))
    return found


def _lists_in(value: Element) -> Iterator[list[str]]:
    """Yield the texts in tensors, or in a list of paths or of pairs such as a path and its label."""
    if not isinstance(value, list | tuple):
        value = [value]
    for tensor in value[:10]:
        if elements.is_a(tensor, "tensorflow", "_EagerTensorBase") and tensor.dtype == "string":
            yield [os.fsdecode(name) for name in elements.to_array(tensor).flat if b"\0" not in name]
    if len(value) > 2 and any(isinstance(part, str | os.PathLike) for part in nest.flatten(value[0])):
        yield [os.fspath(part) for part in nest.flatten(value) if isinstance(part, str | os.PathLike)]


def users_files(opened: Iterable[str], started: float) -> list[str]:
    """Return those that are the user's, and not a library's, the system's or a hidden setting.

    One that was written after the time `started` is the code's own work, and may be gone when that has ended.
    """
    holds_data = functools.cache(_could_hold_data)
    kept = []
    for file in opened:
        folder, name = os.path.split(file)
        is_setting = name.startswith(".") or name in ("keras.json", "matplotlibrc")
        if holds_data(folder) and not is_setting and not name.endswith(_NO_DATA_SUFFIXES):
            kept.append(file)
    return [file for file in kept if (_state(file) or (0, 0))[1] < started * 1e9]


def _could_hold_data(folder: str) -> bool:
    path = Path(folder)
    is_systems = path == path.parent or f"{folder}/".startswith(_SYSTEM_FOLDERS)
    is_scratch = path.name == "matplotlib" or any(map(_SCRATCH.fullmatch, path.parts))
    return is_users_file(str(path / "file")) and not is_systems and not is_scratch


def origin_of(target: str, options: dict[str, str], files: Collection[str], root: Path | None = None) -> Origin:
    """Return the state of these files now. Files that are added below `root`, or beside several of them, count too."""
    code = {file: _digest(file) for file in sorted(files) if file.endswith(_CODE_SUFFIXES)}
    states = {file: _state(file) for file in sorted(files) if file not in code}
    data = {file: state for file, state in states.items() if state}
    by_suffix = collections.defaultdict(list)
    for file in data:
        by_suffix[_suffix(file)].append(file)
    counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for suffix, alike in by_suffix.items():
        if root or len(alike) > 2:
            counts[str(root or os.path.commonpath(alike))][suffix] = 0
    # Files that lie far apart have a vast folder in common, which is not watched.
    found = {folder: _counted(folder, counts[folder], None if root else 1000 + 5 * len(data)) for folder in counts}
    return Origin(
        target=target,
        options=options,
        files=data,
        counts={folder: count for folder, count in found.items() if count},
        code={file: digest for file, digest in code.items() if digest},
    )


def changes_since(origin: Origin) -> Changes:
    states = {file: _state(file) for file in origin.files}
    data = [f"{file} has changed" for file, state in states.items() if state and state != origin.files[file]]
    data += [f"{file} is gone" for file, state in states.items() if state is None]
    for folder, counts in origin.counts.items() if not data else ():
        now = _counted(folder, counts, None)
        data += [
            f"{folder} had {n:,} {kind} files, and has {now[kind]:,}" for kind, n in counts.items() if now[kind] != n
        ]
    code = [file for file, digest in origin.code.items() if _digest(file) not in (digest, "")]
    return Changes(data, code, is_gone=bool(states) and not any(states.values()))


def _state(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(found.st_mode):
            return found.st_size, found.st_mtime_ns
    return None


def _digest(file: str) -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return ""


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122


def _counted(top: str, suffixes: Collection[str], most: int | None) -> dict[str, int]:
    """Return the number of files of each suffix, without hidden ones and dsource's own. Past `most` entries, none."""
    counts, seen, visited = dict.fromkeys(suffixes, 0), 0, set()
    for folder, inner, files in os.walk(top, followlinks=True):
        seen += len(inner) + len(files)
        if most and seen > most:
            return {}
        real = os.path.realpath(folder)
        if real in visited or MANIFEST in files or "run.json" in files:
            inner[:], files = [], []
        visited.add(real)
        inner[:] = [name for name in inner if not name.startswith(".")]
        for suffix in (_suffix(name) for name in files if not name.startswith((".", "dsource-"))):
            if suffix in counts:
                counts[suffix] += 1
    return counts
