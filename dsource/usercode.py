"""Telling the user's code from the libraries that it calls."""

import functools
import inspect
import itertools
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from dsource.cells import is_cell
from dsource.interpreter import collector_paused

_OWN_PACKAGES = ("dsource", "dsource.cli", "dsource.models", "dsource.profiling")
# Read now: the first read imports a module, which a guard on files would answer by calling `library_of` again.
_STANDARD_LIBRARY, _SCRIPTS = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("scripts"))
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORKS = {
    "tensorflow",
    "tensorflow_datasets",
    "keras",
    "tf_keras",
    "jax",
    "torch",
    "grain",
    "etils",
    "wrapt",
    "numpy",
    "tqdm",
    # What stands between a kernel's start and a cell. Colab's part is in `google`.
    *("ipykernel_launcher", "colab_kernel_launcher", "google", "traitlets", "tornado", "ipykernel", "IPython"),
    *("decorator", "nest_asyncio", "nest_asyncio2"),
}
_DATA_LIBRARIES = re.compile(
    r"/(torch/utils/data|torchdata|tensorflow/python/data|keras/src/trainers/data_adapters|grain|webdataset|datasets|"
    r"torchvision/(transforms|datasets)|kornia/augmentation|albumentations|keras/src/legacy/preprocessing)/|"
    r"/(tensorflow/python/(ops/script_ops|distribute/input_lib)|accelerate/data_loader|keras/src/trainers/epoch_iterator)"
)
_FRAME_IN_MESSAGE = re.compile(r'File "([^"]+)", line (\d+)')
# What must outlive a script that is suspended for good. Its greenlet would be unwound if it were collected.
kept_alive: list[object] = []


class Line(NamedTuple):
    file: str
    number: int


@functools.cache
def library_of(file: str) -> str | None:
    """Return the installed package that a source file belongs to: `python` for its own, None for the user's files."""
    path = Path(file)
    if file.startswith(("<frozen", "<decorator-gen")) or "__autograph_generated_" in path.name:
        return "python"
    for name in _OWN_PACKAGES:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return "dsource"
    for index, part in enumerate(path.parts[:-1]):
        if part in _INSTALL_FOLDERS:
            return Path(path.parts[index + 1]).stem
    if path.is_relative_to(_STANDARD_LIBRARY) or path.parent == _SCRIPTS:
        return "python"
    # Compiled extensions report their sources by relative path, such as numpy/random/mtrand.pyx.
    if path.suffix == ".pyx":
        return "python"
    return None


def is_users_file(file: str) -> bool:
    """Return whether a file is the user's. Generated code, such as a dataclass's methods, is nobody's."""
    return library_of(file) is None and file != "<string>"


def is_framework(file: str) -> bool:
    """Return whether a file is part of Python or of a training framework, as opposed to code that uses them."""
    return library_of(file) in {"python", *_FRAMEWORKS}


def is_data_library(file: str) -> bool:
    """Return whether a file is part of a library's machinery for loading or augmenting data."""
    return library_of(file) not in (None, "dsource") and bool(_DATA_LIBRARIES.search(file.replace(os.sep, "/")))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame and its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield those of the frame and its callers that run the user's code."""
    return (each for each in frames_from(frame) if is_users_file(each.f_code.co_filename))


def user_lines(frame: FrameType | None) -> tuple[Line, ...]:
    """Return the user's lines on a stack, from the outside in."""
    return tuple(Line(each.f_code.co_filename, each.f_lineno) for each in user_frames(frame))[::-1]


def innermost_user_line(stack: Iterable[tuple[str, int]]) -> Line | None:
    """Return the first of a recorded stack's files and lines, innermost first, that is the user's."""
    return next((Line(file, number) for file, number in stack if is_users_file(file)), None)


def line_as_written(frame: FrameType) -> Line:
    """Return the frame's file and line, also where AutoGraph has rewritten the function."""
    line = Line(frame.f_code.co_filename, frame.f_lineno)
    if "__autograph_generated_" not in line.file:
        return line
    for outer in frames_from(frame.f_back):
        source_map = getattr(outer.f_locals.get("converted_f"), "ag_source_map", {})
        if origin := source_map.get(line):
            return Line(origin.loc.filename, origin.loc.lineno)
    return line


def making_line(made: object) -> Line | None:
    """Return the user's line that is making this object. Its own `super().__init__()` is only the last resort."""
    line = None
    for frame in user_frames(sys._getframe()):
        line = Line(frame.f_code.co_filename, frame.f_lineno)
        if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not made:
            break
    return line


def failing_line(error: BaseException) -> Line | None:
    """Return the innermost line of the user's code behind an error."""
    lines = [Line(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    # TensorFlow carries the traceback of a traced or called-back function inside its message.
    lines += [Line(file, int(number)) for file, number in _FRAME_IN_MESSAGE.findall(str(error))]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        lines.append(Line(error.filename, error.lineno))
    return innermost_user_line(line for line in reversed(lines) if is_cell(line.file) or Path(line.file).is_file())


@collector_paused()
def user_line(frame: FrameType | None) -> Line | None:
    """Return the innermost line of a stack in the user's files, or else in a package that is no framework."""
    in_packages = (each for each in frames_from(frame) if not is_framework_or_own(each.f_code.co_filename))
    found = next(itertools.chain(user_frames(frame), in_packages), None)
    return found and Line(found.f_code.co_filename, found.f_lineno)


def is_framework_or_own(file: str) -> bool:
    return is_framework(file) or library_of(file) == "dsource"


def definition_of(*candidates: object) -> Line | None:
    """Return the first line of the first function or generator among `candidates` that is the user's."""
    for candidate in candidates:
        while isinstance(candidate, functools.partial):
            candidate = candidate.func
        if callable(candidate):
            candidate = inspect.unwrap(candidate)
        code = getattr(candidate, "__code__", None) or getattr(candidate, "gi_code", None)
        if inspect.iscode(code) and library_of(code.co_filename) is None:
            return Line(code.co_filename, code.co_firstlineno)
    return None


@collector_paused()
def other_frames() -> dict[int, FrameType]:
    """Return the innermost frame of every other thread.

    With this thread's, the result would be a cycle that keeps their iterators alive, and TensorFlow can hang when
    one is left at exit.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames
