"""Recording where the user's code makes a loader, its parts, a source or a layer, since the object keeps no line."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

from dsource import keras_compat
from dsource.cells import is_cell
from dsource.patches import SharedPatch, patched
from dsource.usercode import Line, frames_from, is_users_file, library_of, making_line

# By module, the classes whose objects are recorded. Those of their subclasses are too.
_CLASSES = {
    "torch.utils.data": ("DataLoader", "TensorDataset", "StackDataset", "Subset", "ConcatDataset", "ChainDataset"),
    "torchvision.datasets.vision": ("VisionDataset",),
    "torchvision.transforms": ("Compose",),
    "torchvision.transforms.v2": ("Transform",),
    "albumentations": ("Compose",),
    "grain._src.python.dataset.dataset": ("MapDataset", "IterDataset"),
    "transformers.training_args": ("TrainingArguments",),
    "keras": ("Layer",),
    keras_compat.PY_DATASET_MODULE: ("PyDataset",),
    keras_compat.LEGACY_IMAGE_MODULE: ("ImageDataGenerator",),
}
_LOADERS = ("DataLoader", "MapDataset", "IterDataset", "PyDataset", "TrainingArguments")
# By id, and not on the objects, which are the user's and may be pickled or compared.
_lines: dict[int, Line] = {}


@dataclass(frozen=True)
class Caller:
    """One of the user's calls that was running when something was made."""

    frame: FrameType
    line: int
    instruction: int
    callee: str | None  # the library's function that it called, unless that was the constructor itself

    @functools.cached_property
    def file(self) -> str:
        return real_name(self.frame.f_code.co_filename)

    @functools.cached_property
    def end(self) -> tuple[int, int] | None:
        return end_of_call(self.frame.f_code, self.instruction)


@dataclass(frozen=True)
class Made:
    value: object
    callers: tuple[Caller, ...]  # innermost first


_records: list[list[Made]] = []


@contextlib.contextmanager
def keeping_loaders() -> Iterator[list[Made]]:
    """Give a list that gains each loader and stage that the user's code makes while it is watched."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


def keep(made: object) -> None:
    """Add the object to the list of `keeping_loaders`, if there is one."""
    if not _records:
        return
    callers, callee = [], None
    for frame in frames_from(sys._getframe(1)):
        if is_users_file(frame.f_code.co_filename):
            callers.append(Caller(frame, frame.f_lineno, frame.f_lasti, callee))
        elif library_of(frame.f_code.co_filename) != "dsource":
            callee = frame.f_code.co_name
    if callers:
        _records[-1].append(Made(made, tuple(callers)))


def real_name(file: str) -> str:
    """Return the file's path with its links followed. A cell's name is no path."""
    if is_cell(file):
        return file
    return os.path.realpath(file)


def end_of_call(code: CodeType, instruction: int) -> tuple[int, int] | None:
    """Return the last line of the call at that instruction, and the byte after it. That tells calls on a line apart."""
    _, line, _, column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    if line is None or column is None or "__autograph_generated_" in code.co_filename:
        return None
    return line, column


def record_construction(made: object) -> None:
    """Remember the user's line that is making this object."""
    line = making_line(made)
    if line and id(made) not in _lines:
        if not is_cell(line.file):
            line = Line(str(Path(line.file).absolute()), line.number)
        with contextlib.suppress(TypeError):  # It allows no weak reference.
            weakref.finalize(made, _lines.pop, id(made), None)
            _lines[id(made)] = line


def constructed_at(made: object) -> Line | None:
    """Return the user's line that made this object, if that was recorded."""
    return _lines.get(id(made))


@contextlib.contextmanager
def watch_constructors() -> Iterator[None]:
    """Record the loaders and layers that are made inside the block."""
    with contextlib.ExitStack() as stack:
        for patch in _patches:
            stack.enter_context(patch.applied())
        yield


@contextlib.contextmanager
def _recording_classes(module: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _CLASSES[module]:
            kind = getattr(sys.modules[module], name, None)
            if kind is not None:
                stack.enter_context(_recording(kind))
        yield


def _recording(kind: type[object]) -> contextlib.AbstractContextManager[None]:
    # A dataclass's subclasses each get an `__init__` of their own.
    method = "__post_init__" if hasattr(kind, "__post_init__") else "__init__"
    original = getattr(kind, method)

    @functools.wraps(original)
    def init(made: object, /, *args: object, **kwargs: object) -> None:
        original(made, *args, **kwargs)
        record_construction(made)
        if kind.__name__ in _LOADERS:
            keep(made)

    vars(init)["__signature__"] = inspect.signature(original)  # Keras reads a layer's arguments from it.
    return patched(kind, method, init)


_patches = [SharedPatch(functools.partial(_recording_classes, module), once_imported=module) for module in _CLASSES]
