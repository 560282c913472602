"""What the code that `instrument` compiled calls. Outside a rehearsal, each hook does just what it replaced.

The user's worker processes import this too, so it imports next to nothing.
"""

import builtins
import contextlib
import operator
import os
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from types import FrameType
from typing import Any, Protocol

# A place in the user's code: its file, first line, column and last line.
Site = tuple[str, int, int, int]


def holds(site: Site, line: tuple[str, int]) -> bool:
    """Return whether the place spans this file and number of a line."""
    file, first, _, last = site
    return file == line[0] and first <= line[1] <= last


class Listener(Protocol):
    plain_sites: set[Site]  # loops that have turned out to be of no interest

    def is_watching(self) -> bool: ...
    def enter_loop(self, site: Site, frame: FrameType) -> object: ...
    def leave_loop(self, loop: Any, error: BaseException | None) -> bool: ...
    def iterate(self, site: Site, items: Iterable[object]) -> Iterable[object]: ...
    def collect(self, site: Site, items: Iterable[object], frame: FrameType) -> Iterable[object]: ...
    def goes_on(self, site: Site) -> bool: ...
    def fetch_next(self, iterator: Any) -> object: ...
    def note_distance(self, site: Site, loop_site: Site, left: float) -> None: ...
    def is_due(self, site: Site, period: int, counter: int, remainder: int) -> bool: ...
    def note_branch(self, site: Site, is_taken: bool) -> None: ...
    def enter_block(self, site: Site) -> object: ...
    def leave_block(self, block: Any, error: BaseException | None) -> bool: ...


# For a file and a line that asks a function, the blocks that its answer decides.
askers: dict[tuple[str, int], tuple[Site, ...]] = {}
_deciding_calls: dict[tuple[str, int], tuple[int, tuple[Site, ...]]] = {}
listeners: list[Listener] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=listeners.clear)


def is_traced_by_torch() -> bool:
    """PyTorch's compiler takes this for a constant, and so drops the hooks from its graphs."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_compiling") and compiler.is_compiling()


def _listener(site: Site | None = None) -> Listener | None:
    if is_traced_by_torch() or not listeners:
        return None
    listener = listeners[-1]
    if site in listener.plain_sites or not listener.is_watching():
        return None
    return listener


class InsideLoop:
    """The block around a `for` or a `while`."""

    def __init__(self, site: Site) -> None:
        self._site, self._listener = site, _listener(site)

    def __enter__(self) -> None:
        if self._listener:
            self._loop = self._listener.enter_loop(self._site, sys._getframe(1))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._listener:
            return self._listener.leave_loop(self._loop, error)
        return False


class InsideBlock:
    """The block around what a loop does only now and then."""

    def __init__(self, site: Site) -> None:
        self._site, self._listener = site, _listener()

    def __enter__(self) -> None:
        if self._listener:
            self._block = self._listener.enter_block(self._site)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._listener:
            return self._listener.leave_block(self._block, error)
        return False


def iterate(site: Site, items: Iterable[object]) -> Iterable[object]:
    """Return what a `for` should go over in place of `items`."""
    if listener := _listener(site):
        return listener.iterate(site, items)
    return items


def collect(site: Site, items: Iterable[object]) -> Iterable[object]:
    """Return what a comprehension should go over in place of `items`."""
    if listener := _listener(site):
        return listener.collect(site, items, sys._getframe(1))
    return items


def goes_on(site: Site) -> bool:
    """Return whether a `while` whose own condition holds should take another round."""
    listener = _listener(site)
    return listener is None or listener.goes_on(site)


def next(iterator: Any, *default: object) -> object:
    listener = _listener()
    if listener is None:
        return builtins.next(iterator, *default)
    try:
        return listener.fetch_next(iterator)
    except StopIteration:
        if default:
            return default[0]
        raise


def compare(site: Site, loop_site: Site, left: Any, name: str, right: Any, extra: int) -> object:
    """Return the comparison that can end a loop. `extra` is 1 if one side must first pass the other."""
    listener = _listener(loop_site)
    if listener and isinstance(left, Real) and isinstance(right, Real):
        with contextlib.suppress(ArithmeticError):
            listener.note_distance(site, loop_site, abs(float(right) - float(left)) + extra)
    return getattr(operator, name)(left, right)


def branch(site: Site, test: object) -> object:
    """Return the test of an `if` that may come true only later in the run."""
    listener = _listener()
    if listener is None:
        return test
    is_taken = bool(test)
    listener.note_branch(site, is_taken)
    return is_taken


def every(sites: tuple[Site, ...], counter: Any, period: Any, remainder: Any) -> object:
    """Return `counter % period == remainder`, or True where the rehearsal would otherwise never see that happen.

    `sites` are the blocks that it decides. With none it is a function's answer, and decides those of the caller.
    """
    listener, wanted = _listener(), 0 if remainder is None else remainder
    if listener and all(isinstance(number, Integral) for number in (counter, period, wanted)) and period > 0:
        sites = sites or _sites_asking(sys._getframe(1).f_back)
        answers = [listener.is_due(site, int(period), int(counter), int(wanted)) for site in sites]
        if answers:
            return any(answers)
    if remainder is None:
        return not counter % period
    return counter % period == remainder


def _sites_asking(frame: FrameType | None) -> tuple[Site, ...]:
    """Of several calls on one line, the first that turns out to be periodic decides the blocks."""
    if frame is None:
        return ()
    line = frame.f_code.co_filename, frame.f_lineno
    if line in askers:
        _deciding_calls[line] = frame.f_lasti, askers.pop(line)
    instruction, sites = _deciding_calls.get(line, (None, ()))
    return sites if instruction == frame.f_lasti else ()
