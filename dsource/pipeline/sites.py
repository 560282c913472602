"""Finding the line of the user's code that is building a stage."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from types import FrameType

from dsource.cells import is_cell
from dsource.pipeline.construction import constructed_at, end_of_call
from dsource.usercode import frames_from, is_framework, library_of, line_as_written

_PACKAGE = Path(__file__).parent.parent
_READY_MADE = (
    str(_PACKAGE / "sources"),
    str(_PACKAGE / "inputs" / "arrays.py"),
    str(_PACKAGE / "inputs" / "indexed.py"),
)
DEMO_FILE = str(_PACKAGE / "sources" / "demo.py")  # It stands for a user's own code.
ARRAYS = "arrays"  # the name of the stage that batches bare arrays, or those of a `fit`
_DECORATORS = {"wrapper", "wrapped", "new_func", "error_handler", "decorator", "inner", "op_dispatch_handler"}
_call_numbers = itertools.count()


@dataclass(frozen=True)
class CallSite:
    """One call by the user. Stages that the same call built share one."""

    file: str
    line: int
    called: str  # such as `map` or `image_dataset_from_directory`
    library: str  # the package that holds `called`
    number: int = 0
    # The called function's numbers, flags and text, by parameter. Any other value but None is there as `...`.
    arguments: Mapping[str, object] = field(default_factory=dict, compare=False)
    end: tuple[int, int] | None = field(default=None, compare=False)  # as `end_of_call` gives it

    @property
    def is_users(self) -> bool:
        """Whether the line is the user's. It is dsource's own for data that a command opens by itself."""
        return not self.file.startswith(_READY_MADE) or self.file == DEMO_FILE


class SiteFinder:
    """Names the call that is running now, looking no further up the stack than the frames that `below` was given."""

    def __init__(self) -> None:
        self._boundaries: list[FrameType] = []
        self._calls: dict[FrameType, CallSite] = {}

    @contextlib.contextmanager
    def below(self, boundary: FrameType) -> Iterator[None]:
        self._boundaries.append(boundary)
        try:
            yield
        finally:
            self._boundaries.remove(boundary)
            if not self._boundaries:
                self._calls.clear()

    def current_site(self) -> CallSite | None:
        """Return the innermost call from the user's files, or failing that from an installed package's."""
        callee = None  # the function that the frame in hand has called
        ready_made_call = None
        package_call = None
        for frame in frames_from(sys._getframe(2)):
            if frame in self._boundaries:
                break
            file, line = line_as_written(frame)
            library = library_of(file)
            if callee and library is None:
                return self._site(file, line, ready_made_call or callee, end_of_call(frame.f_code, frame.f_lasti))
            if _is_ready_made_source(frame):
                ready_made_call = frame
            uses_frameworks = not is_framework(file) and (library != "dsource" or file.startswith(_READY_MADE))
            if callee and uses_frameworks and not package_call:
                package_call = (file, line, callee)
            if not _is_plumbing(frame):
                callee = frame
        if ready_made_call:
            made_at = constructed_at(ready_made_call.f_locals["self"])
            file, line = made_at or (ready_made_call.f_code.co_filename, ready_made_call.f_lineno)
            return self._site(file, line, ready_made_call)
        if package_call:
            return self._site(*package_call)
        return None

    def _site(self, file: str, line: int, callee: FrameType, end: tuple[int, int] | None = None) -> CallSite:
        site = self._calls.get(callee)
        if site is None:
            library = library_of(callee.f_code.co_filename) or ""
            number = next(_call_numbers)
            if not is_cell(file):
                file = str(Path(file).absolute())
            # A finished call's frame would keep its arguments alive for as long as a kernel's cell runs.
            running = set(frames_from(callee))
            self._calls = {frame: call for frame, call in list(self._calls.items()) if frame in running}
            site = CallSite(file, line, _name_of(callee), library, number, _given_to(callee), end)
            self._calls[callee] = site
        return site


def _given_to(callee: FrameType) -> dict[str, object]:
    """Return a running call's arguments, without holding on to any data. Those of a dataclass are its fields."""
    code, values = callee.f_code, callee.f_locals
    given = {name: values.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    for name, value in list(given.items()):
        if is_dataclass(value):
            given |= {f"{name}.{part.name}": getattr(value, part.name, None) for part in fields(value)}
    arguments: dict[str, object] = {}
    for name, value in given.items():
        if isinstance(value, int | float | str):
            arguments[name] = value
        elif value is not None:
            arguments[name] = ...
    return arguments


def _name_of(callee: FrameType) -> str:
    if _is_ready_made_source(callee):
        return callee.f_locals["self"]._called
    if callee.f_code.co_name == "__init__":
        return callee.f_code.co_qualname.split(".")[0].removesuffix("V2")
    return callee.f_code.co_name.removesuffix("_v2")


def _is_ready_made_source(frame: FrameType) -> bool:
    """A ready-made source's stages count as one call. The demo's do not, as it stands for a user's own code."""
    if frame.f_code.co_name != "get_inputs" or not frame.f_code.co_filename.startswith(_READY_MADE):
        return False
    source = frame.f_locals["self"]
    return hasattr(source, "_called") and not any(kind.__name__ == "DemoSource" for kind in type(source).__mro__)


def _is_plumbing(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return (
        frame.f_code.co_name in _DECORATORS
        or "autograph" in file
        or library_of(file) in ("python", "wrapt")
        or Path(file).stem in ("logging", "lazy_imports_utils")
        or Path(file).parent.name == "logging"
    )
