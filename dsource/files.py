"""Writing files so that a reader, or a crash, never sees half of one."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dsource.errors import DsourceError

T = TypeVar("T")
# By their real paths, the files that must be written another way, since the command's guard would hold them back.
detours: dict[Path, Callable[[], contextlib.AbstractContextManager[Path]]] = {}
ways_out: list[Callable[..., Any]] = []


def for_real(change: Callable[[], T]) -> T:
    """Return `change()`, which sees and changes the real files even while a command guards them."""
    return ways_out[-1](change) if ways_out else change()


def atomic_path(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Path]:
    """Give a draft path with the same suffix, which replaces `path` if the block succeeds."""
    detour = detours.get(Path(path).resolve())
    if detour:
        return detour()
    return replacing(path)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Do what `atomic_path` does, with the draft beside the file."""
    final = Path(path).resolve()
    if final.exists() and not final.is_file():
        raise DsourceError(f"Cannot write {path}: it is not a regular file. Give the name of a file.")
    if not final.parent.is_dir():
        raise DsourceError(f"Cannot write {path}: the folder {final.parent} does not exist. Create it first.")
    draft = final.with_name(f".{uuid.uuid4().hex[:8]}.{final.name}")
    try:
        yield draft
        draft.replace(final)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DsourceError(f"Cannot write {path}: {error.strerror}. Make room there, or give another place.") from None
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")
