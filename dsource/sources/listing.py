"""What lies at a path: one walk over its files, which all formats share, and the splits and shards among them."""

import collections
import dataclasses
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.summary import Summary

MAX_FILES = 2_000_000
STRAY, POSSIBLE, LABELED = range(3)
# What operating systems, archivers and editors leave beside data, and dsource's own pictures and scores.
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "lost+found", "$recycle.bin", "icon\r"}
_LITTER |= {"_success", "_temporary", "_metadata", "_common_metadata"}  # Spark's and Dask's
_LITTER_STARTS = (".", "~$", "dsource-", "paxheader")
_NO_DATA_BESIDE = {"run.json", "dsource.json", "pyvenv.cfg"}  # They mark a run, a store and a Python environment.
_COMPRESSED = ("gz", "gzip", "bz2", "xz", "zst", "lz4", "zip")
_SHARD = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?P<after>[-_]of[-_](?P<total>\d+))", re.IGNORECASE)
_HASH = re.compile(r"(?<![a-z])(?=[a-f]*\d)[0-9a-f]{8,}(-[0-9a-f]{4,})*")
_VERSION = re.compile(r"(?<![a-z])(?:v|ver|version)[-_ ]?\d+")
_FOLD = re.compile(r"(?:fold|split|seed)[-_ ]?\d+")

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files at a path. A source takes it in place of the path, which saves a second walk.

    Attributes:
        files: Paths from `root`, with forward slashes.
        is_chosen: Whether the user named these files, one by one or by a pattern.
        excluded: The files that the user asked to leave out.
    """

    root: Path
    files: list[str]
    given: str
    is_chosen: bool = False
    excluded: Sequence[str] = ()
    litter: int = 0

    def __fspath__(self) -> str:
        return self.given

    def __str__(self) -> str:
        return self.given

    def path_of(self, file: str) -> str:
        return f"{self.root}{os.sep}{file.replace('/', os.sep)}"

    def ending_in(self, suffixes: Collection[str]) -> list[str]:
        groups = [files for suffix, files in self.by_suffix.items() if suffix in suffixes]
        if len(groups) < 2:
            return list(*groups)
        chosen = set().union(*groups)
        return [file for file in self.files if file in chosen]

    @functools.cached_property
    def by_suffix(self) -> dict[str, list[str]]:
        groups = collections.defaultdict(list)
        for file in self.files:
            groups[suffix_of(file)].append(file)
        return dict(groups)


@dataclasses.dataclass(frozen=True)
class Claim:
    """The files that a format would read. `weight` is STRAY, POSSIBLE or LABELED, by how much they look like data."""

    files: Sequence[str]
    weight: int = STRAY


def existing(path: str | os.PathLike[str]) -> Path:
    """Return the path as an absolute one, since it is read later, perhaps from another working directory."""
    found = Path(path).expanduser()
    if not os.fspath(path) or not found.exists():
        raise DsourceError(f"There is no file or folder {os.fspath(path)}. Check the path.")
    return found.absolute()


def list_files(path: Paths, exclude: str | Sequence[str] = ()) -> Listing:
    """List a file, a folder, a pattern or several files, without the files and folders that match `exclude`."""
    if isinstance(path, Listing):
        return without(path, exclude)
    if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        matches = sorted(glob.glob(os.path.expanduser(path), recursive=True))  # noqa: PTH111, PTH207
        listing = _list_several(matches or [path], os.fspath(path))
    elif not isinstance(path, str | os.PathLike):
        listing = _list_several(path, names.listed(path, 3))
    elif existing(path).is_dir():
        files: list[str] = []
        litter = _walk(existing(path), "", files, {str(parent) for parent in existing(path).resolve().parents})
        listing = Listing(existing(path), files, os.fspath(path), litter=litter)
    else:
        listing = _list_several([path], os.fspath(path))
    return without(listing, exclude)


def suffix_of(file: str) -> str:
    """Return a file's suffix in lower case, or the one before it if the file is compressed."""
    before, dot, suffix = file.rpartition("/")[2].lower().rpartition(".")
    if suffix in _COMPRESSED and "." in before:
        return before.rpartition(".")[2]
    return suffix if dot else ""


def stem_of(file: str) -> str:
    name = file.rpartition("/")[2]
    suffix = suffix_of(name)
    if not suffix:
        return name
    return name[: name.lower().rindex(f".{suffix}")]


def folder_of(file: str) -> str:
    return file.rpartition("/")[0]


def is_aside_file(file: str) -> bool:
    """Return whether a file's name or one of its folders says that it only accompanies the data."""
    return any(map(names.is_aside, [*folder_of(file).split("/"), stem_of(file)]))


def is_code(file: str) -> bool:
    """Return whether a file belongs to a program or its notes, so that `train.py` promises no data."""
    return suffix_of(file) in ("py", "ipynb", "r", "sh", "md", "yaml", "yml", "log")


def natural_order(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def files_by_split(listing: Listing, files: Sequence[str], summary: Summary) -> dict[str, list[str]]:
    """Return the files of each split, by their own names or their folders'. Gaps among shards are named."""
    splits: dict[str | None, list[str]] = collections.defaultdict(list)
    for file in files:
        splits[names.split_of_path(file)].append(file)
    unnamed = splits.pop(None, [])
    if "train" in splits and not listing.is_chosen:
        summary.leave_out_files(unnamed, "no split in the name, beside files that name theirs")
    elif unnamed:
        splits["train"] += unnamed
    for found in splits.values():
        name_missing_shards(found, summary)
    if len(splits) != 1:
        return names.train_first({str(split): found for split, found in splits.items()})
    split, found = splits.popitem()
    if split != "train" and not listing.is_chosen:
        unread_train_files = [one for one in listing.files if names.split_of_path(one) == "train" and not is_code(one)]
        if unread_train_files:
            raise DsourceError(
                f"{listing} has only {split} data that can be read ({found[0]}), and {unread_train_files[0]} would be "
                "passed over. Rename or convert that file, or give the one to train on as the path."
            )
    return {"train": found}  # These files are all that there is, whatever their names.


def series_of(file: str) -> str:
    """Return what a file's path shares with those of the other shards of its set.

    `data_v2` and `train_fold2` hold the examples of their first namesakes again, and so may `raw/train`.
    """
    stem, own = _HASH.sub("", stem_of(file).lower()), set_folders(file)
    numbers = _VERSION.findall(stem)
    if names.split_of_path(file):
        numbers += _FOLD.findall(stem)
    folders = [name for name in folder_of(file).split("/") if name in own or name.isalpha()]
    return "/".join([*folders, re.sub(r"\d+", "#", stem), *numbers])


def set_folders(file: str) -> list[str]:
    """Return the folders of a file that tell one data set from another, unlike `train`, `part_2` and `year=2020`."""
    folders = folder_of(file).split("/")
    is_one_of_folds = names.split_in(stem_of(file)) or any(map(names.split_in, folders))
    kept = []
    for folder in filter(None, folders):
        is_part = "=" in folder or names.is_generic(folder) or names.split_in(folder)
        if not is_part or (is_one_of_folds and "fold" in names.own_words(folder)):
            kept.append(folder)
    return kept


def name_missing_shards(files: Sequence[str], summary: Summary) -> None:
    """Warn of the numbers that a series such as `train-00000-of-00003` or `part-0`, `part-1`, `part-3` lacks."""
    series = collections.defaultdict(list)
    for file in files:
        series[folder_of(file), series_of(file), suffix_of(file)].append(file)
    for shards in series.values():
        counted = [match for match in map(_SHARD.match, shards) if match]
        for before, after, total in sorted({(match["before"], match["after"], match["total"]) for match in counted}):
            found = {match["number"] for match in counted if (match["before"], match["after"]) == (before, after)}
            first = int(int(total) in map(int, found))  # Some count from 1.
            _name_gaps(before, found, after, range(first, first + min(int(total), MAX_FILES)), summary)
        if counted or len(shards) < 2:
            continue
        before = os.path.commonprefix(shards).rstrip("0123456789")  # noqa: RUF071
        matches = [match for match in (re.match(r"(\d+)(.*)", file[len(before) :]) for file in shards) if match]
        numbers, endings = {int(match[1]) for match in matches}, {match[2] for match in matches}
        if len(matches) < len(shards) or max(numbers) - min(numbers) >= 3 * len(numbers):  # Dates or sizes, say.
            continue
        first = min(numbers)
        if first <= len(numbers):
            first = min(first, 1)
        after = endings.pop() if len(endings) == 1 else "*"
        _name_gaps(before, {match[1] for match in matches}, after, range(first, max(numbers)), summary)


def _name_gaps(before: str, found: set[str], after: str, expected: range, summary: Summary) -> None:
    numbers, width = set(map(int, found)), min(map(len, found))
    missing = [f"{before}{number:0{width}}{after}" for number in expected if number not in numbers]
    if missing:
        summary.warn(f"The numbered shards lack {names.listed(missing, 5)}.")


def _list_several(paths: Sequence[str | os.PathLike[str]], given: str) -> Listing:
    found = list(dict.fromkeys(map(existing, paths)))
    if not found:
        raise DsourceError("The list of files is empty. Check the pattern that made it.")
    root = Path(os.path.commonpath([path.parent for path in found]))
    files: list[str] = []
    for path in found:
        if path.is_dir():
            _walk(path, f"{path.relative_to(root).as_posix()}/", files, set())
        else:
            files.append(path.relative_to(root).as_posix())
    return Listing(root, files, given, is_chosen=True)


def _walk(folder: Path, prefix: str, files: list[str], above: set[str]) -> int:
    """Add the folder's files to `files`, and return how much litter it has. `above` are the real folders around it."""
    real = os.path.realpath(folder)
    if real in above:  # A link leads in a circle.
        return 0
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise DsourceError(f"Cannot list {folder}: {error.strerror}.") from None
    if prefix and any(entry.name in _NO_DATA_BESIDE for entry in entries):
        return 1
    kept = [entry for entry in entries if not is_litter(entry.name)]
    litter = len(entries) - len(kept)
    # A broken link is listed, so that reading it names it.
    files += [prefix + entry.name for entry in kept if entry.is_file() or not os.path.exists(entry)]  # noqa: PTH110
    if len(files) > MAX_FILES:
        raise DsourceError(f"Found more than {MAX_FILES:,} files, the limit, on reaching {folder}. Give fewer.")
    for entry in kept:
        if entry.is_dir():
            litter += _walk(Path(entry), f"{prefix}{entry.name}/", files, above | {real})
    return litter


def is_litter(name: str) -> bool:
    name = name.lower()
    return name.startswith(_LITTER_STARTS) or name in _LITTER


def without(listing: Listing, exclude: str | Sequence[str]) -> Listing:
    """Return the listing without the files and folders that match these names or patterns."""
    if exclude in ((), []):
        return listing
    if not isinstance(exclude, list | tuple):
        exclude = [str(exclude)]
    excluded: set[str] = set()
    for pattern in (str(pattern).strip("/") for pattern in exclude):
        regex = re.compile(fnmatch.translate(f"*/{pattern}/*"))
        matches = {file for file in listing.files if f"/{pattern}/" in f"/{file}/" or regex.match(f"/{file}/")}
        if not matches:
            raise DsourceError(f"No file or folder in {listing} matches exclude={pattern!r}. Check its spelling.")
        excluded |= matches
    kept = [file for file in listing.files if file not in excluded]
    return dataclasses.replace(listing, files=kept, excluded=sorted(excluded))
