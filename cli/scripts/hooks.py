"""What the code that `rewriting` compiled calls. It does nothing outside the script whose loop is being looked for.

The user's worker processes import this too, so it imports next to nothing.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Protocol

from greenlet import getcurrent, greenlet


class Listener(Protocol):
    def tap(self, data: object) -> object: ...
    def tap_iterator(self, iterator: object) -> object: ...
    def tap_zip(self, *parts: object, strict: bool = False) -> object: ...
    def enter_loop(self) -> None: ...
    def leave_loop(self, error: BaseException | None) -> None: ...
    def goes_on(self, code: CodeType, first_line: int, last_line: int) -> bool: ...
    def starts_again(self) -> bool: ...


listeners: dict[greenlet, Listener] = {}


def tap(data: object) -> object:
    """Return what the code should iterate in place of `data`."""
    if listener := listeners.get(getcurrent()):
        return listener.tap(data)
    return data


def tap_iterator(iterator: object) -> object:
    """Return what the code should pass to `next` in place of `iterator`."""
    if listener := listeners.get(getcurrent()):
        return listener.tap_iterator(iterator)
    return iterator


def zipping(function: Callable[..., object]) -> Callable[..., object]:
    """Return what the code should call in place of its `zip`."""
    listener = listeners.get(getcurrent())
    if listener and function is zip:
        return listener.tap_zip
    return function


def goes_on(first_line: int, last_line: int) -> bool:
    """Return whether the caller's loop on these lines should go on, though its own condition would end it."""
    listener = listeners.get(getcurrent())
    return listener is not None and listener.goes_on(sys._getframe(1).f_code, first_line, last_line)


def starts_again() -> bool:
    """Return whether a function's outermost `for`, which has ended, should run once more."""
    listener = listeners.get(getcurrent())
    return listener is not None and listener.starts_again()


class InsideLoop:
    """The block around a function's outermost loop."""

    def __enter__(self) -> None:
        if listener := listeners.get(getcurrent()):
            listener.enter_loop()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if listener := listeners.get(getcurrent()):
            listener.leave_loop(error)
