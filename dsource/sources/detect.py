"""Choosing a ready-made source from a path."""

from collections.abc import Callable
from pathlib import Path

from dsource.errors import DsourceError
from dsource.source import DataSource
from dsource.sources.idx import IdxSource, is_idx
from dsource.sources.image_folder import ImageFolderSource, is_image_file
from dsource.sources.indexed import split_named
from dsource.sources.layout import children
from dsource.sources.npz import NpzSource, is_npz
from dsource.sources.tfds import TfdsSource, is_prepared_folder
from dsource.sources.tfrecord import TFRecordSource, is_record_file

# Enough to tell what a folder holds without opening all of its files.
_LOOK_AT = 50


def source_class_for(path: Path) -> Callable[..., DataSource]:
    if is_prepared_folder(path):
        return TfdsSource
    files = children(path) if path.is_dir() else [path]
    if any(map(is_idx, files)):
        return IdxSource
    if any(map(is_npz, files)):
        return NpzSource
    candidates = files[:_LOOK_AT]
    for folder in files:
        if split_named(folder.name) and folder.is_dir():
            candidates += children(folder)[:_LOOK_AT]
    if any(map(is_record_file, candidates)):
        return TFRecordSource
    if path.is_dir():
        return ImageFolderSource
    if is_image_file(str(path)):
        raise DsourceError(f"{path} is one image. Give the folder that holds one folder of images per class.")
    raise DsourceError(
        f"Cannot tell what kind of data {path} is. dsource reads IDX, .npz and TFRecord files, and folders of images. "
        "For anything else, give a function that returns a Dataset, as file.py:NAME."
    )
