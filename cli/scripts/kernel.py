"""Rehearsing a cell inside the user's kernel: hooking the loops of earlier cells, and undoing the training."""

import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import TypeGuard

from dsource.cells import is_cell
from dsource.patches import Patches
from dsource.profiling.consumers.rewinding import remember
from dsource.profiling.rehearsal import hooks
from dsource.profiling.rehearsal.instrument import HOOKS, compile_with_hooks

_UNSET = object()


class KernelState:
    """The cell's variables, and the models and optimizers among them, as they were when the training began."""

    def __init__(self, namespace: dict[str, object], source: str) -> None:
        self._namespace, self._source = namespace, source
        self._variables: dict[str, object] | None = None
        self._rewinds: list[Callable[[], None]] = []
        self._known: dict[int, object] = {}

    def note(self, weights: object, *, is_outermost: bool) -> None:
        """Remember the state before something that may train. What came before an outermost one was no training."""
        if is_outermost or self._variables is None:
            self._variables = {name: self._namespace.get(name, _UNSET) for name in self._names_in_reach()}
            values = list(self._variables.values())
            # An object of the user's own class may hold the model.
            holders = [getattr(value, "__dict__", None) for value in values if type(value).__module__ == "__main__"]
            self._rewinds, self._known = [remember([*values, *holders])], {}
        if weights is not None and id(weights) not in self._known:
            self._known[id(weights)] = weights
            self._rewinds.append(remember([weights]))

    def put_back(self) -> None:
        for rewind in reversed(self._rewinds):
            rewind()
        for name, value in (self._variables or {}).items():
            if value is _UNSET:
                self._namespace.pop(name, None)
            else:
                self._namespace[name] = value

    def _names_in_reach(self) -> set[str]:
        """Return the names that the cell uses, or that the functions of earlier cells which it names do."""
        waiting, found = re.findall(r"\w+", self._source), set()  # By words, since a magic holds its code as text.
        while waiting:
            name = waiting.pop()
            if name not in found:
                found.add(name)
                functions = _functions_of([self._namespace.get(name)])
                waiting += [inner for function in functions for inner in _names_in(function.__code__)]
        return found


def hook_earlier_cells(namespace: dict[str, object], patches: Patches) -> None:
    """Give the functions that earlier cells have defined the hooks of a rehearsal, for as long as the patches last."""
    compiled: dict[str, dict[tuple[str, int], CodeType]] = {}
    namespace[HOOKS] = hooks
    for function in _functions_of(list(namespace.values())):
        code = function.__code__
        if code.co_filename not in compiled:
            try:
                cell = compile_with_hooks("".join(linecache.getlines(code.co_filename)), code.co_filename)
            except SyntaxError:  # The cell has `await` at its top, or its source is gone.
                continue
            compiled[code.co_filename] = {(each.co_qualname, each.co_firstlineno): each for each in _codes_in(cell)}
        hooked = compiled[code.co_filename].get((code.co_qualname, code.co_firstlineno))
        if hooked and hooked.co_freevars == code.co_freevars and function.__globals__ is namespace:
            patches.callback(setattr, function, "__code__", code)
            function.__code__ = hooked


def _functions_of(values: Iterable[object]) -> Iterator[FunctionType]:
    """Yield the functions that cells have defined among these values, and the methods of such classes and objects."""
    for value in values:
        owner = value if isinstance(value, type) else type(value)
        members = [value, *(vars(owner).values() if owner.__module__ == "__main__" else ())]
        for member in members:
            function = inspect.unwrap(member) if _is_wrapper(member) else member
            if inspect.isfunction(function) and is_cell(function.__code__.co_filename):
                yield function


def _is_wrapper(value: object) -> TypeGuard[Callable[..., object]]:
    """A decorator or a compiler has made it. Asking any object for the attribute could wake a lazy one."""
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", {})


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _names_in(code: CodeType) -> Iterator[str]:
    return (name for each in _codes_in(code) for name in each.co_names)
