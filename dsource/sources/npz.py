"""NumPy's .npz archives."""

import contextlib
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources.arrays import ArraySource
from dsource.sources.layout import Keys, children, choose_keys, existing, split_in, train_first, words_in
from dsource.sources.prepare import Preparation, check_array_size, checked_image_size

_CLASS_NAMES = ("class_names", "classes", "label_names", "target_names")
_WEIGHTS = ("sample_weight", "sample_weights")

_Member = tuple[Path, str]  # an array's file, and its name in there


class NpzSource(ArraySource):
    """An .npz file, or a folder with one per split. Nothing is ever unpickled.

    Splits come from the arrays' names (`x_train`, `test_labels`) or the files' (`train.npz`). `feature_key` and
    `label_key` are names without the split, and `feature_key` may be a list. The other options are ArraySource's.
    """

    _missing_hint = "The modes read arrays or files with train, val or test in their names, such as x_test."

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        flatten: bool = False,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        preparation = Preparation(checked_image_size(image_size), rescale, flatten, one_hot)
        members, names = _find_members(existing(path), reserved=[key for key in _CLASS_NAMES if key != label_key])
        if class_names is None and names is not None:
            class_names = _class_names(names)
        first = [key for key in next(iter(members.values())) if key not in _WEIGHTS]
        if sorted(first) == ["arr_0", "arr_1"] and feature_key is None and label_key is None:
            feature_key, label_key = "arr_0", "arr_1"
        feature_key, label_key = nest.map_structure(_without_split, (feature_key, label_key))
        keys = choose_keys(first, feature_key, label_key, str(path))
        splits = {split: _load_split(split, found, keys) for split, found in members.items()}
        if keys.label and "test" in splits and splits["test"][1] is None:
            splits["unlabeled"] = splits.pop("test")
        self._hold(splits, class_names, preparation, shuffle=shuffle, seed=seed)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def _find_members(path: Path, reserved: list[str]) -> tuple[dict[str, dict[str, _Member]], _Member | None]:
    """Return each split's arrays by their keys without the split, and the array with a `reserved` name."""
    splits: dict[str, dict[str, _Member]] = {}
    names = None
    files = filter(is_npz, children(path)) if path.is_dir() else [path]
    for file in files:
        with _archive(file) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        for key in keys:
            if key in reserved:
                names = file, key
                continue
            split = split_in(key)
            if split is None and path.is_dir():
                split = split_in(file.stem)
            other, _ = splits.setdefault(split or "", {}).setdefault(_without_split(key), (file, key))
            if other != file:
                raise DsourceError(f"Both {other} and {file.name} hold {key!r} for one split. Name one file to read.")
    # Beside arrays that name the train split, those that name none are notes, such as a mean.
    unnamed = splits.pop("", None)
    if unnamed and "train" not in splits:
        splits["train"] = unnamed
    if not splits:
        raise DsourceError(f"{path} holds no arrays. Save them with numpy.savez(file, x=features, y=labels).")
    return train_first(splits), names


def _without_split(key: str) -> str:
    if not split_in(key):
        return key
    return "_".join(word for word in words_in(key) if not split_in(word)) or "x"


def _class_names(member: _Member) -> list[str]:
    try:
        return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in _load(member).flat]
    except DsourceError as error:
        raise DsourceError(f"{error} Or pass class_names, and it is not read.") from None


def _load_split(split: str, members: dict[str, _Member], keys: Keys) -> tuple[Element, Element, Element]:
    wanted = nest.flatten(keys.features)
    for key in wanted:
        if key not in members:
            raise DsourceError(f"The {split} split has no array {key!r}. It has: {', '.join(members)}.")
    arrays = {key: _load(member) for key, member in members.items() if key in (*wanted, keys.label, *_WEIGHTS)}
    weights = next((arrays[key] for key in _WEIGHTS if key in arrays), None)
    return keys.select_features(arrays), arrays.get(keys.label or ""), weights


@contextlib.contextmanager
def _archive(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except DsourceError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, tokenize.TokenError) as error:
        raise DsourceError(f"{file} is truncated, corrupt or no .npz file ({error}). Save it again.") from None


def _load(member: _Member) -> np.ndarray:
    file, key = member
    where = f"The array {key!r} in {file}"
    with _archive(file) as archive, archive.open(f"{key}.npy") as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        if dtype.hasobject:
            raise DsourceError(
                f"{where} holds pickled Python objects, which could run code and are never loaded. Save it as numbers "
                "or text of one shape."
            )
        size, stored = math.prod(shape) * dtype.itemsize, archive.getinfo(f"{key}.npy").file_size
        if size > stored:
            raise DsourceError(f"{where} is truncated: its header promises {size:,} bytes, and it has {stored:,}.")
        check_array_size(shape, size, where)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
