"""Remembering which line of the user's code built each tf.data stage, without importing TensorFlow."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import wrapt

from dsource.usercode import is_framework, library_of

_READY_MADE_SOURCES = str(Path("dsource", "sources", "_")).removesuffix("_")
_DECORATORS = {"wrapper", "wrapped", "new_func", "error_handler", "decorator", "inner", "op_dispatch_handler"}
_call_numbers = itertools.count()


@dataclass(frozen=True)
class CallSite:
    """One call by the user. Stages that the same call built share one."""

    file: str
    line: int
    called: str  # such as `map` or `image_dataset_from_directory`
    library: str  # the package that holds `called`
    number: int


class _Watcher:
    def __init__(self) -> None:
        self.boundaries: list[FrameType] = []
        self.calls: dict[FrameType, CallSite] = {}
        self.hooks = contextlib.ExitStack()
        self.awaits_tensorflow = False

    def attach(self, _tensorflow: object) -> None:
        self.awaits_tensorflow = False
        if self.boundaries:
            from dsource.profiling.tfdata.construction import tagging_datasets

            self.hooks.enter_context(tagging_datasets(self.current_site))

    def current_site(self) -> CallSite | None:
        """The innermost call from the user's files, or failing that from an installed package's."""
        in_package = callee = source_call = None
        frame: FrameType | None = sys._getframe(2)
        while frame and frame not in self.boundaries:
            file, line = _source_position(frame)
            library = library_of(file)
            if callee and library is None:
                return self._site(file, line, source_call or callee)
            if _is_ready_made_source(frame):
                source_call = frame
            if callee and not in_package and not is_framework(file):
                in_package = (file, line, callee) if library != "dsource" or _READY_MADE_SOURCES in file else None
            if not _is_plumbing(frame):
                callee = frame
            frame = frame.f_back
        if source_call:
            return self._site(source_call.f_code.co_filename, source_call.f_lineno, source_call)
        return self._site(*in_package) if in_package else None

    def _site(self, file: str, line: int, callee: FrameType) -> CallSite:
        if callee not in self.calls:
            code = callee.f_code
            called = code.co_qualname.split(".")[0].removesuffix("V2") if code.co_name == "__init__" else code.co_name
            if _is_ready_made_source(callee):
                called = type(callee.f_locals["self"]).__name__
            library = library_of(code.co_filename) or ""
            self.calls[callee] = CallSite(str(Path(file).absolute()), line, called, library, next(_call_numbers))
        return self.calls[callee]


_watcher = _Watcher()


@contextlib.contextmanager
def watch_call_sites() -> Iterator[None]:
    """Tag every Dataset built inside the block with its CallSite, even if TensorFlow is first imported there."""
    _watcher.boundaries.append(sys._getframe(2))
    try:
        if len(_watcher.boundaries) == 1 and not _watcher.awaits_tensorflow:
            _watcher.awaits_tensorflow = True
            if sys.modules.get("tensorflow", True):
                wrapt.register_post_import_hook(_watcher.attach, "tensorflow")
        yield
    finally:
        _watcher.boundaries.pop()
        if not _watcher.boundaries:
            _watcher.hooks.close()
            _watcher.calls.clear()


def _source_position(frame: FrameType) -> tuple[str, int]:
    """The frame's file and line, as written where AutoGraph has rewritten the function."""
    position = (frame.f_code.co_filename, frame.f_lineno)
    if "__autograph_generated_" not in position[0]:
        return position
    outer: Any = frame
    while outer := outer.f_back:
        source_map = getattr(outer.f_locals.get("converted_f"), "ag_source_map", {})
        if origin := source_map.get(position):
            return origin.loc.filename, origin.loc.lineno
    return position


def _is_ready_made_source(frame: FrameType) -> bool:
    """Their stages count as one call. The demo's do not, as it stands for a user's own code."""
    code = frame.f_code
    is_ours = code.co_name == "get_inputs" and _READY_MADE_SOURCES in code.co_filename
    return is_ours and not any(kind.__name__ == "DemoSource" for kind in type(frame.f_locals["self"]).__mro__)


def _is_plumbing(frame: FrameType) -> bool:
    code = frame.f_code
    return (
        code.co_name in _DECORATORS
        or "autograph" in code.co_filename
        or library_of(code.co_filename) in ("python", "wrapt")
        or Path(code.co_filename).stem in ("logging", "lazy_imports_utils")
        or Path(code.co_filename).parent.name == "logging"
    )
