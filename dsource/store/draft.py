"""A store while it is written: a hidden folder beside the output, which takes its place only when it is whole."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pydantic

from dsource.errors import DsourceError
from dsource.files import for_real, write_text
from dsource.store.format import MANIFEST, SPLITS, Manifest, Origin
from dsource.store.origin import changes_since
from dsource.store.writing import Pixels, SplitState, SplitWriter
from dsource.units import format_bytes

_LEAST_SECONDS_BETWEEN_SAVES = 2.0
_SPARE_BYTES = 2**27  # of the disk, which are left to other programs


class _Progress(pydantic.BaseModel):
    """`writer` is the id and the start time of the process at work. Each split has the signature of its examples."""

    writer: tuple[int, float] | None
    origin: Origin
    splits: dict[str, tuple[str, SplitState]] = {}


def draft_folder(output: str | os.PathLike[str]) -> Path:
    output = Path(output).expanduser().resolve()
    return output.with_name(f".{output.name}.draft")


def check_output(output: Path) -> None:
    """Refuse a path that holds anything but an earlier store, since it is replaced."""
    if not output.parent.is_dir():
        raise DsourceError(f"Cannot write {output}: the folder {output.parent} does not exist. Create it first.")
    if not output.exists():
        return
    found = [path.relative_to(output) for path in output.glob("*")] if output.is_dir() else [Path(output.name)]
    if Path(MANIFEST) in found:
        found = [path.relative_to(output) for path in output.rglob("*") if path.is_file() and path.name != MANIFEST]
        found = [path for path in found if str(path.parent) not in SPLITS or path.suffix != ".npy"]
    found = [path for path in found if path.name != ".DS_Store"]
    if found:
        raise DsourceError(f"{output} would be replaced, and {found[0]} is no part of a store. Give a new folder.")


class Draft:
    """Takes up an earlier draft of the same data, or else starts anew.

    Args:
        current_origin: Gives the files that have been read so far.
    """

    def __init__(self, output: Path, current_origin: Callable[[], Origin]) -> None:
        self._output, self._folder, self._current_origin = output, draft_folder(output), current_origin
        self._store, self._file = self._folder / "store", self._folder / "progress.json"
        self._progress = _Progress(writer=_identity(os.getpid()), origin=current_origin())
        earlier = self._earlier_progress()
        if earlier and earlier.writer and earlier.writer == _identity(earlier.writer[0]):
            raise DsourceError(f"The process {earlier.writer[0]} is preparing {output}. Wait for it, or end it.")
        if earlier and _is_same_data(earlier.origin, self._progress.origin):
            self._progress.origin, self._progress.splits = earlier.origin, earlier.splits
        else:
            shutil.rmtree(self._store, ignore_errors=True)
        self._store.mkdir(parents=True, exist_ok=True)
        self._writers: dict[str, tuple[str, SplitWriter]] = {}
        self._next_save = 0.0
        self.save_now_and_then()

    def writer(self, split: str, signature: str, pixels: Pixels) -> SplitWriter:
        """Return a split's writer. It goes on from an earlier one of the same `signature`, unless that is empty."""
        earlier, state = self._progress.splits.pop(split, ("", SplitState()))
        if not signature or signature != earlier:
            state = SplitState()
            self._write_progress()  # first, so that it never counts files that are gone
            shutil.rmtree(self._store / split, ignore_errors=True)
        self._writers[split] = signature, SplitWriter(self._store / split, state, pixels)
        return self._writers[split][1]

    def check_space(self, needed: float) -> None:
        free = shutil.disk_usage(self._folder).free
        if needed + _SPARE_BYTES > free:
            raise DsourceError(
                f"The store needs about {format_bytes(needed + _SPARE_BYTES)} more, and the disk of {self._output} has "
                f"{format_bytes(free)} free. Make room, choose another disk, or set a smaller image_size."
            )

    def save_now_and_then(self) -> None:
        start = time.monotonic()
        if start >= self._next_save:
            self._save()
            self._next_save = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - start))

    def put_in_place(self, manifest: Callable[[Origin], Manifest]) -> None:
        finished = manifest(self._merged_origin())
        for folder in self._store.iterdir():
            split = finished.splits.get(folder.name)
            leaves = [*split.leaves, split.ids] if split else []
            used = {name for leaf in filter(None, leaves) for name in (leaf.file, leaf.shapes)}
            for file in [file for file in folder.glob("*.npy") if file.name not in used]:
                file.unlink()
        write_text(self._store / MANIFEST, finished.model_dump_json(indent=1))
        for_real(self._replace_output)

    def _replace_output(self) -> None:
        check_output(self._output)
        shutil.rmtree(self._folder / "replaced", ignore_errors=True)
        if self._output.exists():
            self._output.rename(self._folder / "replaced")
        self._store.rename(self._output)
        shutil.rmtree(self._folder)

    def leave(self) -> bool:
        """Keep what a later run could go on from, and return whether there is any."""
        self._progress.writer = None
        with contextlib.suppress(OSError):
            self._save()
        is_useful = any(signature and state.length for signature, state in self._progress.splits.values())
        if not is_useful:
            self.discard()
        return is_useful

    def discard(self) -> None:
        for_real(lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def _save(self) -> None:
        for split, (signature, writer) in self._writers.items():
            self._progress.splits[split] = signature, writer.synced_state()
        self._progress.origin = self._merged_origin()
        self._write_progress()

    def _write_progress(self) -> None:
        write_text(self._file, self._progress.model_dump_json())

    def _merged_origin(self) -> Origin:
        """A file keeps the state in which it was first seen, so one that changes meanwhile leaves the store stale."""
        first, now = self._progress.origin, self._current_origin()
        return now.model_copy(update={"files": now.files | first.files, "code": now.code | first.code})

    def _earlier_progress(self) -> _Progress | None:
        with contextlib.suppress(OSError, ValueError):
            return _Progress.model_validate_json(self._file.read_bytes())
        return None


def _is_same_data(earlier: Origin, now: Origin) -> bool:
    changes = changes_since(earlier)
    is_same_call = (earlier.target, earlier.options) == (now.target, now.options)
    return is_same_call and now.files.keys() <= earlier.files.keys() and not changes.data and not changes.code


def _identity(process: int) -> tuple[int, float] | None:
    with contextlib.suppress(psutil.Error):
        if psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
            return process, psutil.Process(process).create_time()
    return None
