"""NumPy's .npz archives and .npy files. Nothing is ever unpickled."""

import contextlib
import functools
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from dsource.errors import DsourceError
from dsource.inputs.arrays import as_arrays
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.array_files import SLICED_BYTES, ArrayFileSource, Member, claim_of, data_files
from dsource.sources.arrays import Stored
from dsource.sources.folders.classes import weight_of
from dsource.sources.folders.label_tables import claim_with_tables, find_examples, naming_tables
from dsource.sources.labels import Labeling
from dsource.sources.listing import LABELED, POSSIBLE, Claim, Listing, set_folders, stem_of, suffix_of
from dsource.sources.preparation import check_array_size
from dsource.sources.summary import Summary
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.sheets import read_head, read_sheet

_SUFFIXES = ("npz", "npy")
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip file's member: the lengths of its name and of its extras


class NpzSource(ArrayFileSource):
    """An .npz or .npy file, or a folder of them. Nothing is ever unpickled.

    Splits come from the arrays' names (`x_train`, `test_labels`) or the files' (`train.npz`, `y_test.npy`).
    `feature_key` and `label_key` are names without the split, and `feature_key` may be a list. Class folders may also
    hold one .npy file for each example. `task` is as in TableSource, and the other options are ArraySource's.
    """

    _format = "NumPy arrays"

    def _members(self, listing: Listing) -> list[Member]:
        members = [member for file in data_files(listing, _SUFFIXES) for member in _members_of(listing, file)]
        if names.label_keys([member.name or stem_of(member.file) for member in members]):
            return members
        return members + [_labels_in_table(listing, file) for file in _label_tables(listing)]

    def _resolve(self, listing: Listing, feature_key: Element, labeling: Labeling, summary: Summary) -> Stored:
        if not _has_file_for_each_example(listing):
            return super()._resolve(listing, feature_key, labeling, summary)
        examples = find_examples(listing, listing.ending_in(["npy"]), labeling, None, "utf-8", summary)
        files, labels, splits = examples.layout(self._format, "").files, examples.labels, {}
        for split, rows in examples.rows.items():
            y = labels.read(rows).astype(labels.label.spec.dtype) if labels and split != "unlabeled" else None
            splits[split] = _stacked([_members_of(listing, file)[0] for file in files[split]]), y, None
        class_names = labels.label.spec.class_names if labels else None
        return Stored(splits, self._format, listing, files, class_names=class_names, ids=files)


def _stacked(members: list[Member]) -> np.ndarray:
    first = members[0]
    for member in members:
        if member.shape != first.shape:
            raise DsourceError(f"{first} has the shape {first.shape}, and {member} has {member.shape}. Pad them.")
    shape = len(members), *first.shape
    check_array_size(shape, math.prod(shape) * first.dtype.itemsize, str(first))
    return as_arrays(np.stack([member.open() for member in members]))


def _has_file_for_each_example(listing: Listing) -> bool:
    files = listing.ending_in(["npy"])
    if len(files) > 1 and naming_tables(listing, files, "utf-8"):
        return True
    stems = sorted({stem_of(file) for file in files[:100]})
    has_roles = names.label_keys([word for stem in stems for word in names.own_words(stem)])
    return weight_of(files) == LABELED and not has_roles and len({tuple(set_folders(file)) for file in files}) > 1


def _label_tables(listing: Listing) -> list[str]:
    """Return the files such as `labels.csv` and `y_train.csv` that have one column."""
    found = []
    for file in (file for file in listing.ending_in(["csv"]) if names.label_keys([stem_of(file)])):
        with contextlib.suppress(DsourceError):  # It may belong to data of another format.
            if read_head(listing, file).table.num_columns == 1:
                found.append(file)
    return found


def _labels_in_table(listing: Listing, file: str) -> Member:
    cells = read_sheet(listing, file, Dialect(), Summary(is_silent=True)).table[0]
    labels = np.array(cells.fill_null("").to_pylist())
    for dtype in (pa.float64(), pa.int64()):
        with contextlib.suppress(pa.ArrowInvalid):
            labels = np.asarray(cells.cast(dtype))
    return Member(file, "", labels.shape, labels.dtype, labels.copy, can_be_sliced=False)


def _members_of(listing: Listing, file: str) -> list[Member]:
    path = listing.root / file
    with _blaming(path):
        if suffix_of(file) == "npy":
            with path.open("rb") as stream:
                return [_member(path, file, "", stream, path.stat().st_size, 0)]
        members = []
        with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
            for entry in (entry for entry in archive.infolist() if entry.filename.endswith(".npy")):
                start = None
                if entry.compress_type == zipfile.ZIP_STORED:
                    raw.seek(entry.header_offset)
                    start = sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))) + raw.tell()
                with archive.open(entry) as stream:
                    members.append(_member(path, file, entry.filename[:-4], stream, entry.file_size, start))
        return members


def _member(path: Path, file: str, name: str, stream: IO[bytes], stored: int, start: int | None) -> Member:
    """Return the array whose header is next in `stream`. `start` is its place in the file, unless it is compressed."""
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    size = math.prod(shape) * dtype.itemsize
    if size > stored - stream.tell() and not dtype.hasobject:
        raise DsourceError(f"{path} is truncated: a header promises {size:,} bytes, and its array has {stored:,}.")
    if start is None or size <= SLICED_BYTES or dtype.hasobject:
        return Member(file, name, shape, dtype, functools.partial(_load, path, name, dtype), can_be_sliced=False)
    offset = start + stream.tell()

    def mapped() -> np.ndarray:
        return np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran else "C")

    return Member(file, name, shape, dtype, mapped, can_be_sliced=True)


def _load(path: Path, name: str, dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        raise DsourceError(
            f"The array {name or path.stem!r} in {path} holds pickled Python objects, which could run code and are "
            "never loaded. Save it as numbers or text of one shape."
        )
    with _blaming(path):
        if not name:
            return np.load(path, allow_pickle=False)
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except DsourceError:
        raise
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError, tokenize.TokenError) as error:
        raise DsourceError(f"{path} is truncated, corrupt or no NumPy file ({error}). Save it again.") from None


def claim(listing: Listing) -> Claim:
    if not listing.ending_in(_SUFFIXES):
        return Claim([])
    if _has_file_for_each_example(listing):
        return claim_with_tables(listing, listing.ending_in(["npy"]))
    found = claim_of(listing, data_files(listing, _SUFFIXES), _members_of)
    tables = listing.ending_in(["csv"])
    if found.weight == POSSIBLE and tables and tables == _label_tables(listing):
        return Claim([*found.files, *tables], LABELED)
    return found
