"""Writing files so that a reader, or a crash, never sees half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from dsource.errors import DsourceError


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft path with the same suffix, which replaces `path` if the block succeeds."""
    final = Path(path).resolve()
    if final.exists() and not final.is_file():
        raise DsourceError(f"Cannot write {path}: it is not a regular file. Give the name of a file.")
    if not final.parent.is_dir():
        raise DsourceError(f"Cannot write {path}: the folder {final.parent} does not exist. Create it first.")
    draft = final.with_name(f".{uuid.uuid4().hex[:8]}.{final.name}")
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")
