"""Choosing a ready-made source from a path."""

from collections.abc import Callable
from pathlib import Path

from dsource.errors import DsourceError
from dsource.source import DataSource
from dsource.sources.files import children
from dsource.sources.idx import IdxSource, is_idx


def source_class_for(path: Path) -> Callable[..., DataSource]:
    if any(map(is_idx, children(path) if path.is_dir() else [path])):
        return IdxSource
    raise DsourceError(f"Cannot tell what kind of data {path} is.")
