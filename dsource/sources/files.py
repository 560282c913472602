"""Finding data files, and the limits on what is read from them."""

import os
import re
from pathlib import Path

import psutil

from dsource.errors import DsourceError
from dsource.sources.indexed import split_named

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}


def existing(path: str | os.PathLike[str]) -> Path:
    """Absolute, since the files are read later, perhaps from another working directory."""
    found = Path(path).expanduser()
    if not found.exists():
        raise DsourceError(f"There is no file or folder {path}. Check the path.")
    return found.absolute()


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave beside data."""
    return name.startswith(".") or name.lower() in _CLUTTER


def children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def words_in(name: str) -> list[str]:
    """Of names such as `x_train`, `trainX`, `Xtrain` and `t10k-images`."""
    return re.findall(r"t10k|^[xyXY](?=train|test|val)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)


def split_in(name: str) -> str | None:
    """The split that a name such as `mnist-train.tfrecord` or `x_test` mentions last."""
    splits = [split for word in words_in(name) if (split := split_named(word))]
    return splits[-1] if splits else None


def check_fits_in_memory(size: int, what: str) -> None:
    """Half, because the pipeline keeps a copy of its own."""
    limit = psutil.virtual_memory().total // 2
    if size > limit:
        raise DsourceError(
            f"{what} would take {size:,} bytes, past the limit of half this machine's memory ({limit:,} bytes). Store "
            "it as TFRecord shards or image files, which are read as they are needed."
        )
