"""What becomes of the held-back writes at the end: downloads and compile caches are kept, and the rest is named."""

import collections
import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from dsource.cli.guard.mirror import Mirror
from dsource.cli.guard.overlay import layer
from dsource.cli.guard.scratch import VARIABLE, Scratch
from dsource.explain import printable
from dsource.usercode import library_of

HEARTBEAT_SECONDS = 1.0
_LISTED = 3
_SETTINGS, _MOST_SETTINGS_BYTES = {".json", ".yaml", ".yml", ".toml", ".log", ".py"}, 2**16
# For each cache, the variable that moves it and its usual place. What a start-up puts in these is kept.
_DOWNLOAD_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "KERAS_HOME": "~/.keras",
    "TFDS_DATA_DIR": "~/tensorflow_datasets",
    "HF_HOME": "~/.cache/huggingface",
    "HF_HUB_CACHE": "~/.cache/huggingface",
    "HF_DATASETS_CACHE": "~/.cache/huggingface",
    "TORCH_HOME": "~/.cache/torch",
}
# These fill during training too, and never hold a model.
_COMPILE_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "{temporary}/torchinductor_*",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TRITON_CACHE_DIR": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "JAX_COMPILATION_CACHE_DIR": "{cache}/jax",
    "NUMBA_CACHE_DIR": "{cache}/numba",
    "MPLCONFIGDIR": "{cache}/matplotlib",
}


@dataclass(frozen=True)
class NewFile:
    path: Path  # as the user's code named it
    stored: Path  # where it lies now
    changed_at: int  # in nanoseconds


def settle(scratch: Scratch, project: Path) -> list[str]:
    """Keep what is worth keeping, undo the rest, remove the scratch folder, and return notes for the user."""
    try:
        touched, new = changes(scratch)
        cached, downloaded = _worth_keeping(scratch, new)
        mirror = Mirror(scratch)
        for file in (*cached, *downloaded):
            _keep(file, mirror)
        _remove_new(mirror)
    finally:
        scratch.remove()
    dropped = [file.path for file in new if file not in cached and file not in downloaded]
    held_back = [path for path in (*sorted(touched), *dropped) if _is_worth_naming(path, project, path in touched)]
    notes = []
    if held_back:
        notes.append(f"Note: dsource kept your code from changing {_listed(held_back, project)}.")
    if downloaded:
        names = _listed([file.path for file in new if file in downloaded], project)
        notes.append(f"Note: dsource kept what your code saved from the network before it trained: {names}.")
    return list(map(printable, notes))


def clear_abandoned() -> None:
    """Clean up after the commands that were killed together with their keeper."""
    for scratch in Scratch.abandoned():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(VARIABLE) == str(scratch.folder) and process.pid != os.getpid():
                    process.kill()
        # A file that has changed since is no longer the one that the command made.
        last_alive = (scratch.time_of("owner") or 0) + 2 * HEARTBEAT_SECONDS * 1e9
        _remove_new(Mirror(scratch), changed_before=last_alive)
        scratch.remove()


def changes(scratch: Scratch) -> tuple[set[Path], list[NewFile]]:
    """Return the files that existed and would have been changed or removed, and those that are new."""
    mirror = Mirror(scratch)
    touched = {Path(path) for path in mirror.removed()}
    new = [_new_file(path, path) for path in map(Path, mirror.created()) if path.is_symlink() or not path.is_dir()]
    placed = {Path(path): int(time) for time, path in (line.split(" ", 1) for line in scratch.lines("placed"))}
    for path, stored in (*_contents(layer(scratch)), *_contents(Path(mirror.copies))):
        status = stored.lstat()
        if placed.pop(path, None) == status.st_ctime_ns:
            continue
        if stat.S_ISDIR(status.st_mode):
            if _replaces_folder(stored) and path.is_dir():
                touched.update(entry for entry in path.iterdir() if not os.path.lexists(stored / entry.name))
        elif not os.path.lexists(path):
            new.append(_new_file(path, stored))
        elif _stamp(status) != _stamp(path.lstat()):  # An overlay copies a file as soon as it could be written to.
            touched.add(path)
    return touched | set(placed), sorted(new, key=lambda file: file.path)


def _worth_keeping(scratch: Scratch, new: list[NewFile]) -> tuple[set[NewFile], set[NewFile]]:
    """Return the new files in caches, and the others that the start-up saved once it had used the network.

    A download is often unpacked or converted, and a script that finds it takes the rest for done. So all is kept.
    """
    ready, connected = scratch.time_of("ready"), scratch.time_of("connected")
    unfinished = set(map(Path, scratch.lines("ready")))
    compile_caches, download_caches = _folders(_COMPILE_CACHES), _folders(_DOWNLOAD_CACHES)
    cached, downloaded = set(), set()
    for file in new:
        is_from_start_up = ready is not None and file.changed_at < ready and file.path not in unfinished
        if "__pycache__" in file.path.parts:
            if library_of(str(file.path)):
                cached.add(file)
        elif _lies_in(file.path, compile_caches) or (is_from_start_up and _lies_in(file.path, download_caches)):
            cached.add(file)
        elif is_from_start_up and connected is not None and file.changed_at > connected:
            downloaded.add(file)
    return cached, _whole_downloads(scratch, downloaded) if downloaded else set()


def _whole_downloads(scratch: Scratch, candidates: set[NewFile]) -> set[NewFile]:
    """Leave out the folders that hold only a run's settings, and those in which a file that existed was replaced too.

    The replacement is dropped, so a new file that says "done" would make the real run use the old one.
    """
    start, end = scratch.time_of("connected") or 0, scratch.time_of("ready") or 0
    copies = (*_contents(layer(scratch)), *_contents(Path(Mirror(scratch).copies)))
    replaced = [path for path, copy in copies if path.is_file() and start < copy.lstat().st_ctime_ns < end]
    spoiled = {path.parent for path in replaced if path.suffix not in (".log", ".pyc")}
    new_folders = {Path(path) for path in Mirror(scratch).created()}
    groups: dict[Path, list[NewFile]] = collections.defaultdict(list)
    for file in candidates:
        new_parents = [folder for folder in file.path.parents if folder in new_folders or not folder.exists()]
        groups[new_parents[-1] if new_parents else file.path].append(file)
    with_data = (file for files in groups.values() if any(map(_may_be_data, files)) for file in files)
    return {file for file in with_data if file.path.parent not in spoiled}


def _may_be_data(file: NewFile) -> bool:
    is_setting = file.path.suffix in _SETTINGS or file.path.name.startswith("events.out")
    return not is_setting or file.stored.lstat().st_size > _MOST_SETTINGS_BYTES


def _keep(file: NewFile, mirror: Mirror) -> None:
    mirror.keep(str(file.path))
    if file.stored == file.path or not (file.stored.is_symlink() or file.stored.is_file()):
        return
    draft = file.path.with_name(f".{os.urandom(4).hex()}.dsource")
    try:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file.stored, draft)
        if not os.path.lexists(file.path):
            draft.rename(file.path)
    except OSError:  # The next run then makes it again.
        pass
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _remove_new(mirror: Mirror, changed_before: float | None = None) -> None:
    """Remove what the mirror's journal lists. A folder stays if anything else has come into it."""
    for path in map(Path, reversed(mirror.created())):
        with contextlib.suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            elif path.lstat().st_ctime_ns <= (changed_before or time.time_ns() + 1e9):
                path.unlink()


def _contents(top: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the path that each entry under `top` stands for, and the entry."""
    for parent, folders, files in os.walk(top):
        for name in (*folders, *files):
            yield Path(top.anchor) / Path(parent, name).relative_to(top), Path(parent, name)


def _new_file(path: Path, stored: Path) -> NewFile:
    return NewFile(path, stored, stored.lstat().st_ctime_ns)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_size, status.st_mtime_ns


def _replaces_folder(stored: Path) -> bool:
    return hasattr(os, "listxattr") and any(name.endswith("overlay.opaque") for name in os.listxattr(stored))


def _folders(caches: dict[str, str]) -> list[Path]:
    places = {"temporary": tempfile.gettempdir(), "cache": os.environ.get("XDG_CACHE_HOME") or "~/.cache"}
    chosen = [os.environ.get(variable) or usual.format(**places) for variable, usual in caches.items()]
    return [Path(folder).expanduser().resolve() for folder in (*chosen, f"{places['cache']}/dsource")]


def _lies_in(path: Path, patterns: Iterable[Path]) -> bool:
    for pattern in patterns:
        start = Path(*path.parts[: len(pattern.parts)])
        if start == pattern or (pattern.name.endswith("*") and start.match(str(pattern))):
            return True
    return False


def _is_worth_naming(path: Path, project: Path, existed: bool) -> bool:
    if "__pycache__" in path.parts:
        return False
    if path.is_relative_to(project):
        return True
    if _lies_in(path, _folders(_COMPILE_CACHES)) or path.suffix == ".lock":
        return False
    return existed or not path.is_relative_to(Path(tempfile.gettempdir()).resolve())


def _listed(paths: list[Path], project: Path) -> str:
    names = [str(path.relative_to(project) if path.is_relative_to(project) else path) for path in paths[:_LISTED]]
    if len(paths) > _LISTED:
        return f"{', '.join(names)} and {len(paths) - _LISTED:,} more"
    return ", ".join(names)
