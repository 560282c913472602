"""Changing Python's own settings for a while: its garbage collector, and how often its lock changes hands.

They belong to the whole process, and the blocks of several threads overlap. If each block put back what it had found,
the last one to end could leave another's change in place for good.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# With the usual 5 ms, a sample would nearly always land where the code gives up Python's lock by itself.
QUICK_SWITCH = 0.00005
_NEVER = 2**31 - 1


class _Setting(Generic[T]):
    """Has the value of the newest block that is open, and the program's own value when none is."""

    def __init__(self, read: Callable[[], T], write: Callable[[T], object]) -> None:
        self._read, self._write = read, write
        self._own = read()
        self._asked: dict[object, T] = {}
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_blocks)

    @contextlib.contextmanager
    def at(self, value: T) -> Iterator[None]:
        block = object()
        try:
            with self._lock:
                if not self._asked:
                    self._own = self._read()
                self._asked[block] = value
                self._write(value)
            yield
        finally:
            with self._lock:
                if block in self._asked:
                    del self._asked[block]
                    self._write(next(reversed(self._asked.values()), self._own))

    def _forget_blocks(self) -> None:
        """A forked process lacks the threads that would end them."""
        self._lock = threading.RLock()
        if self._asked:
            self._asked.clear()
            self._write(self._own)


_collecting = _Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable())
_full_threshold = _Setting(lambda: gc.get_threshold()[2], lambda last: gc.set_threshold(*gc.get_threshold()[:2], last))
switch_interval = _Setting(sys.getswitchinterval, sys.setswitchinterval).at


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector off. It also serves as a decorator.

    Reading another thread's frames needs this. Python 3.11 may collect in the middle of `f_back`, which lets that
    thread run on, and then reads freed memory.
    """
    with _collecting.at(False):
        yield


def full_collections_put_off() -> contextlib.AbstractContextManager[None]:
    """One of those can take longer than a short measurement, on whichever line happened to set it off."""
    return _full_threshold.at(_NEVER)
