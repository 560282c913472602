"""MNIST's file format."""

import gzip
import io
import math
import os
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dsource.errors import DsourceError
from dsource.inputs.arrays import as_arrays
from dsource.sources.arrays import ArraySource, Stored
from dsource.sources.labels import Labeling
from dsource.sources.listing import LABELED, Claim, Listing, is_litter, list_files, set_folders
from dsource.sources.names import listed, split_in, split_of_path, train_first
from dsource.sources.preparation import Preparation, check_array_size, checked_image_size
from dsource.sources.summary import Summary

_NAME = re.compile(r"(?P<part>.*?)(?P<kind>images?|labels?)[-._]idx\d.*?(\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_GZIP_RATIO = 1032
_CHUNK = 2**24

# The files carry no names, so Zalando's Fashion-MNIST is known by how its training or test labels begin.
_FASHION_STARTS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])
_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


class IdxSource(ArraySource):
    """A folder of IDX files named as MNIST's are, plain or gzipped. `t10k` or `test` files are the eval mode.

    `path` may also be one of the files, which chooses between several sets in a folder. `labeled=False` reads
    images that have no label files. The other options are those of ArraySource.
    """

    _missing_hint = "The train mode reads files named train-*, and eval reads t10k-*, test-* or val-*."

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        flatten: bool = False,
        one_hot: bool = False,
        labeled: bool = True,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        preparation = Preparation(checked_image_size(image_size), rescale, flatten, one_hot)
        listing, summary = list_files(path, exclude), Summary()
        found = _find_splits(listing, summary)
        splits = {split: as_arrays(_read_pair(files, labeled)) for split, files in found.items()}
        for _, labels, _ in splits.values():
            if class_names is None and labels is not None and _is_fashion_mnist(labels):
                class_names = _FASHION
        files = {
            split: [path.relative_to(listing.root).as_posix() for path in found[split].values()] for split in found
        }
        stored = Stored(splits, "IDX files", listing, files)
        self._hold(stored, Labeling(class_names=class_names), preparation, summary, shuffle=shuffle, seed=seed)


def _idx_files(listing: Listing) -> list[str]:
    return [file for file in listing.files if "idx" in file.lower() and _NAME.fullmatch(file.rpartition("/")[2])]


def _is_fashion_mnist(labels: np.ndarray) -> bool:
    return labels[:10].tolist() in _FASHION_STARTS and labels.max() < 10


def read_idx(path: Path) -> np.ndarray:
    """Return one file's array. Nothing is allocated on the header's word alone."""
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2)[:2] == b"\x1f\x8b"
            file = gzip.GzipFile(fileobj=raw) if zipped else raw
            dtype, shape = _read_header(file, path)
            promised, stored = math.prod(shape) * dtype.itemsize, path.stat().st_size
            if zipped and promised > stored * _MAX_GZIP_RATIO:
                raise _truncated(path, shape, promised, f"{stored:,} compressed")
            if not zipped and promised > stored - raw.tell():
                raise _truncated(path, shape, promised, f"{stored - raw.tell():,}")
            check_array_size(shape, promised, str(path))
            data = bytearray()
            while chunk := file.read(min(_CHUNK, promised + 1 - len(data))):
                data += chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DsourceError(f"{path} is truncated or corrupt ({error}). Download it again.") from None
    if len(data) < promised:
        raise _truncated(path, shape, promised, f"{len(data):,}")
    if len(data) > promised:
        raise DsourceError(f"{path} holds more than the {_sizes(shape)} values that its header promises. Get it again.")
    return np.frombuffer(data, dtype).reshape(shape)


def _read_header(file: io.BufferedIOBase, path: Path) -> tuple[np.dtype, tuple[int, ...]]:
    magic = file.read(4)
    if len(magic) == 4 and (magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 4):
        raise DsourceError(f"{path} is not an IDX file: it starts with {magic!r}. Download it again.")
    try:
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    except (IndexError, struct.error):
        raise DsourceError(f"{path} is truncated: it ends inside its header. Download it again.") from None
    if 0 in shape:
        raise DsourceError(f"{path} is empty: its header says {_sizes(shape)} values.")
    return np.dtype(_DTYPES[magic[2]]), shape


def _truncated(path: Path, shape: tuple[int, ...], promised: int, found: str) -> DsourceError:
    return DsourceError(
        f"{path} is truncated: its header promises {_sizes(shape)} values ({promised:,} bytes), but it holds only "
        f"{found}. Download it again."
    )


def _sizes(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _find_splits(listing: Listing, summary: Summary) -> dict[str, dict[str, Path]]:
    """Return each split's `image` and `label` files. A file that is named brings the others of its set."""
    named, files = _idx_files(listing), _idx_files(listing)
    if len(listing.files) == 1 and listing.is_chosen:
        beside = sorted(path.name for path in listing.root.iterdir() if _NAME.fullmatch(path.name) and path.is_file())
        files = named + [
            file for file in beside if not is_litter(file) and (not named or _set_of(file) == _set_of(named[0]))
        ]
    if not files:
        raise DsourceError(
            f"{listing} has no IDX files. They are named like train-images-idx3-ubyte, with or without .gz."
        )
    sets = {_set_of(file): file for file in reversed(files)}
    splits: dict[str, dict[str, Path]] = {}
    parts: dict[str, str] = {}
    # In sorted order a plain file comes before its gzipped twin, and so is the one that is read.
    for file in files:
        part, kind = _part_and_kind(file)
        split = split_in(part) or split_of_path(file) or "train"
        if parts.setdefault(split, part) != part or len({folders for folders, _ in sets}) > 1:
            raise DsourceError(
                f"{listing} holds several IDX data sets: {listed(sorted(sets.values()), 3)}. Choose one by giving a "
                "file of it as the path."
            )
        splits.setdefault(split, {}).setdefault(kind, listing.root / file)
    summary.files.update(files)
    return train_first(splits)


def _part_and_kind(file: str) -> tuple[str, str]:
    """Return what a name has before its kind, such as `emnist-train-`, and `image` or `label`."""
    match = _NAME.fullmatch(file.rpartition("/")[2])
    assert match is not None
    return match["part"], match["kind"].lower().rstrip("s")


def _set_of(file: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    words = [word for word in re.split(r"[-._]", _part_and_kind(file)[0]) if not split_in(word)]
    return tuple(folder for folder in set_folders(file) if not _NAME.fullmatch(folder)), tuple(words)


def _read_pair(files: dict[str, Path], labeled: bool) -> tuple[np.ndarray, np.ndarray | None, None]:
    if "image" not in files:
        raise DsourceError(f"{files['label']} has no images file beside it. Add the file that these labels belong to.")
    if labeled and "label" not in files:
        raise DsourceError(f"{files['image']} has no labels file beside it. Add it, or set labeled=False.")
    images = read_idx(files["image"])
    if images.ndim < 2:
        raise DsourceError(f"{files['image']} holds one number per example, as a labels file does. Are they swapped?")
    if images.ndim == 3:
        images = images[..., None]
    if not labeled:
        return images, None, None
    labels = read_idx(files["label"])
    if labels.ndim != 1:
        raise DsourceError(f"{files['label']} holds {_sizes(labels.shape)} values, not one label per example.")
    if len(labels) != len(images):
        raise DsourceError(
            f"{files['image']} has {len(images):,} images, but {files['label'].name} has {len(labels):,} labels. "
            "They do not match: get both from the same data set."
        )
    return images, labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float32), None


def claim(listing: Listing) -> Claim:
    return Claim(_idx_files(listing), LABELED)
