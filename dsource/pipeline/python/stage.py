"""A stage that runs in Python, and is recognized on a stack by its code."""

import functools
import inspect
from dataclasses import dataclass
from typing import NamedTuple

from dsource.pipeline.construction import constructed_at
from dsource.pipeline.sites import CallSite
from dsource.pipeline.stage import Effects, Stage
from dsource.usercode import Line, definition_of, library_of


class Code(NamedTuple):
    """Names a function in the same way in every process."""

    file: str
    first_line: int
    name: str


@dataclass(frozen=True)
class PythonFunction:
    name: str
    defined_at: Line | None = None  # if it is the user's
    effects = Effects(runs_python=True)

    @classmethod
    def of(cls, function: object, *methods: str) -> "PythonFunction":
        """Describe a function, or an object whose work is in one of `methods` or in `__call__`."""
        while isinstance(function, functools.partial):
            function = function.func
        owner = getattr(function, "__self__", None)
        name = getattr(function, "__name__", type(function).__name__)
        if inspect.ismethod(function):
            name = f"{type(owner).__name__}.{name}"
        return cls(name, definition_of(function, *methods_of(function, *methods, "__call__")))


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonStage(Stage):
    name: str  # in its library's terms
    functions: tuple[PythonFunction, ...] = ()
    code: frozenset[Code] = frozenset()  # a stack is in this stage if the innermost such function is one of these
    threads: int = 1  # that run the stages before it, as far back as other threads
    processes: int = 0  # that each run all the stages before it

    @property
    def line(self) -> Line | None:
        """The user's line that made it, or else the one that defines its function."""
        if self.site:
            return Line(self.site.file, self.site.line)
        return self.defined_at

    @property
    def defined_at(self) -> Line | None:
        return next((function.defined_at for function in self.functions), None)


def methods_of(value: object, *names: str) -> list[object]:
    """Return those of the named methods that the value's class has."""
    return [getattr(type(value), name) for name in names if hasattr(type(value), name)]


def code_of(*functions: object) -> frozenset[Code]:
    """Return the code that runs when these functions, generators or callable objects do. Native ones have none."""
    found = set()
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        candidates = [function]
        if not inspect.isroutine(function):
            # The `__call__` of a PyTorch module is the same for all of them.
            candidates += methods_of(function, "forward") or methods_of(function, "__call__")
        for candidate in candidates:
            if inspect.isroutine(candidate):
                candidate = inspect.unwrap(candidate)
            code = getattr(candidate, "__code__", None) or getattr(candidate, "gi_code", None)
            if inspect.iscode(code):
                found.add(Code(code.co_filename, code.co_firstlineno, code.co_qualname))
    return frozenset(found)


def site_of(made: object, called: str, otherwise: Line | None = None) -> CallSite | None:
    """Return the user's call that made an object, or else the line `otherwise`."""
    line = constructed_at(made) or otherwise
    if line is None:
        return None
    return CallSite(line.file, line.number, called, library=type(made).__module__.partition(".")[0])


def is_library_object(value: object) -> bool:
    """Return whether an installed package defines the value's class."""
    try:
        return library_of(inspect.getfile(type(value))) is not None
    except (TypeError, OSError):  # It is built in, or was defined in a notebook.
        return type(value).__module__ != "__main__"
