"""The files that the user's source may write, and whether a loader reads one of them."""

import contextlib
import ctypes
import glob
import itertools
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import libcst as cst

from dsource.profiling.tuning.safety.writes import Values
from dsource.profiling.tuning.source.arguments import argument_of
from dsource.profiling.tuning.source.document import last_name, walk
from dsource.profiling.tuning.source.uses import Place

WRITING_WORDS = ("open", "File", "save", "write", "Writer", "to_", "tofile", "os.", "shutil", "subprocess", "rename")
_WRITES_A_PATH = re.compile(
    r"save\w*|imsave|imwrite|write_(text|bytes|file|table|feather|png|jpeg)|tofile|rename|unlink|symlink_to"
    r"|to_(csv|json|parquet|pickle|feather|hdf|excel)|(TFRecord|Parquet|ArrayRecord)Writer"
)
_CHANGES_FILES = re.compile(r"(os|shutil|.*gfile)\.(copy\w*|move|rename|replace|remove|rmtree|symlink)")
_RUNS_A_PROGRAM = re.compile(r"os\.system|subprocess\..*")
_WRITING_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+]*")
# What a call is about that stores a model or a report, and so no data.
_NO_DATA = re.compile(r"state_dict|weights|model|ckpt|checkpoint|fig|\blog|metrics|manager|trainer|optimizer", re.I)
_LONGEST_TRAIL = 4
_MOST_FILES = 10_000
_IN_OPEN, _EVENT = 0x20, struct.Struct("iIII")


@dataclass(frozen=True)
class FileWrite:
    call: Place
    patterns: tuple[str, ...]  # of the paths; none if the source does not tell

    @property
    def may_be_data(self) -> bool:
        return not _NO_DATA.search(self.call.document.code(self.call.node))

    def files(self) -> list[str]:
        """Return those that exist, and what lies in the folders among them."""
        patterns = [each for pattern in self.patterns for each in (pattern, f"{pattern}/**")]
        found = itertools.chain.from_iterable(glob.iglob(each, recursive=True) for each in patterns)  # noqa: PTH207
        return [str(path.absolute()) for path in map(Path, itertools.islice(found, _MOST_FILES)) if path.is_file()]


def file_writes_in(place: Place, values: Values) -> Iterator[FileWrite]:
    for node in walk(place.node):
        paths = _paths_written_by(place.at(node)) if isinstance(node, cst.Call) else None
        if paths is not None:
            patterns = [pattern for path in paths for pattern in _patterns(place.at(path), values, _LONGEST_TRAIL)]
            known = [re.sub(r"\*+", "*", pattern) for pattern in patterns if not pattern.startswith("*")]
            yield FileWrite(place.at(node), tuple(known))


def _paths_written_by(place: Place) -> list[cst.CSTNode] | None:
    """Return the expressions that may be the path, or None if the call writes no file."""
    call = place.node
    assert isinstance(call, cst.Call)
    name = last_name(call.func) or ""
    arguments: list[cst.CSTNode] = [argument.value for argument in call.args[:2]]
    receiver: list[cst.CSTNode] = [call.func.value] if isinstance(call.func, cst.Attribute) else []
    if name in ("open", "File", "GFile", "memmap", "open_memmap", "ZipFile"):
        mode = argument_of(call, "mode", None)
        modes = [each for each in (*arguments, mode and mode.value) if isinstance(each, cst.SimpleString)]
        modes = [each for each in modes if _WRITING_MODE.fullmatch(str(each.evaluated_value))]
        return [each for each in (*arguments[:1], *receiver) if each not in modes] if modes else None
    if name in ("write_text", "write_bytes", "unlink", "symlink_to"):
        return receiver
    meanings = place.document.imported(call.func)
    is_a_librarys_writer = name.startswith("write") and any(not each.startswith(("sys.", "tqdm")) for each in meanings)
    if is_a_librarys_writer or _WRITES_A_PATH.fullmatch(name) or any(map(_CHANGES_FILES.fullmatch, meanings)):
        return arguments
    return [] if any(map(_RUNS_A_PROGRAM.fullmatch, meanings)) else None


def _patterns(place: Place, values: Values, trail: int) -> list[str]:
    """Return the texts that an expression may have, with `*` for each part that the source does not tell."""

    def joined(parts: Iterable[cst.CSTNode], separator: str = "") -> list[str]:
        choices = itertools.product(*(_patterns(place.at(part), values, trail) for part in parts))
        return [separator.join(choice) for choice in itertools.islice(choices, 16)]

    match place.node:
        case cst.SimpleString() as text:
            return [glob.escape(os.fsdecode(text.evaluated_value))]
        case cst.FormattedStringText(value=text):
            return [glob.escape(text)]
        case cst.FormattedString(parts=parts):
            return joined(getattr(part, "expression", part) for part in parts)
        case cst.BinaryOperation(operator=cst.Add() | cst.Divide() as operator, left=left, right=right):
            return joined([left, right], "/" * isinstance(operator, cst.Divide))
        case cst.BinaryOperation(operator=cst.Modulo(), left=left):
            return [re.sub(r"%[\d.]*\w", "*", each) for each in joined([left])]
        case cst.Call(func=cst.Attribute(attr=cst.Name("format"), value=template)):
            return [re.sub(r"\{.*?\}", "*", each) for each in joined([template])]
        case cst.Call(func=function, args=[_, *_] as args) if last_name(function) in ("join", "Path", "str", "open"):
            paths = args[:1] if last_name(function) == "open" else args
            return joined((argument.value for argument in paths), "/")
    value = values.of(place)
    is_loop_variable = any(isinstance(origin.parent, cst.For) for origin in values.origins(place))
    if isinstance(value, str | PurePath) and not is_loop_variable:
        return [glob.escape(str(value))]
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | PurePath):  # A loop goes over it.
        return [glob.escape(str(value[0]))]
    origins = list(values.origins(place)) if trail else []
    return [pattern for origin in origins for pattern in _patterns(origin, values, trail - 1)] or ["*"]


def read_among(files: Iterable[str], read: Callable[[], object]) -> set[str]:
    """Return those of the files that `read` opens, or that are of a kind of which it opens several.

    The kernel tells, so that native code is seen too. Where it does not, all are taken to be read.
    """
    real = {file: Path(file).resolve() for file in files}
    if not real:
        return set()
    try:
        opened = _opened_in({path.parent for path in real.values()}, read)
    except (OSError, AttributeError):
        return set(real)
    kinds = [(path.parent, path.suffix) for path in opened]
    numbered = {_without_numbers(path) for path in opened}
    return {
        file
        for file, path in real.items()
        if _without_numbers(path) in numbered or kinds.count((path.parent, path.suffix)) > 1
    }


def _without_numbers(path: Path) -> Path:
    """Return what the shards of one data set have in common."""
    return path.with_name(re.sub(r"\d+", "0", path.name))


def _opened_in(folders: set[Path], read: Callable[[], object]) -> set[Path]:
    library = ctypes.CDLL(None, use_errno=True)
    queue = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if queue < 0:
        raise OSError(ctypes.get_errno(), "inotify_init1")
    with os.fdopen(queue, "rb", buffering=0) as events:
        watched = {library.inotify_add_watch(queue, os.fsencode(folder), _IN_OPEN): folder for folder in folders}
        if -1 in watched:
            raise OSError(ctypes.get_errno(), "inotify_add_watch")
        read()
        content = events.readall() or b""
    opened, start = set(), 0
    while start < len(content):
        watch, _, _, length = _EVENT.unpack_from(content, start)
        name = content[start + _EVENT.size : start + _EVENT.size + length].rstrip(b"\0")
        start += _EVENT.size + length
        with contextlib.suppress(KeyError):  # The queue has run over.
            opened |= {watched[watch] / os.fsdecode(name)} if name else set()
    return opened
