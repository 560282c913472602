"""Running a loader's Python code so that races show, and so that each example gets the same draws in any order.

Each call is traced. It pauses at its first lines, which lets other threads and processes in between them. To fix the
draws, each call has its own states of all generators, seeded by its example. A line that draws runs alone, with those
states in place. Every other line runs beside the other calls, as it would in training.
"""

import collections
import contextlib
import os
import random
import secrets
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from dsource.patches import patched
from dsource.profiling.tuning.safety import generators
from dsource.profiling.tuning.safety.generators import Generator
from dsource.profiling.tuning.safety.reach import is_generated
from dsource.usercode import is_users_file

T = TypeVar("T")
_PAUSES, _PAUSE_SECONDS = 24, 1e-5
# A line that has run this often without drawing is taken never to. If it does, the fix fails its comparison.
_QUIET_RUNS = 3
# The line that runs alone may wait for a lock of the user's, which a call that waits for its turn holds.
_LONGEST_TURN = 2.0


class Contention:
    """Runs calls with pauses, and with fixed draws from the generators, if it is given any."""

    def __init__(self, sources: Sequence[Generator] = ()) -> None:
        self.sources = sources
        self.quiet_runs: collections.Counter[object] = collections.Counter()  # by line
        self.drawing_lines: set[object] = set()
        self.turns = 0
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self._thread = threading.local()

    @property
    def turn(self) -> threading.Lock:
        return self._lock("turn")

    def trace_with(self, function: Any) -> None:
        with self._lock("tracing"):  # Python 3.11 refuses two threads that set theirs at once.
            sys.settrace(function)

    def _lock(self, purpose: str) -> threading.Lock:
        """Return that of this process. A forked copy of another's may be held for ever."""
        return self._locks.setdefault((os.getpid(), purpose), threading.Lock())

    def run(self, example: object, function: Callable[..., T], *args: object) -> T:
        """Return `function(*args)`. The `repr` of `example` decides its draws."""
        if getattr(self._thread, "is_inside", False):
            return function(*args)
        call, earlier = _Call(self, zlib.crc32(repr(example).encode())), sys.gettrace()
        self._thread.is_inside = True
        call.reach(None)
        self.trace_with(call.on_call)
        try:
            return function(*args)
        finally:
            self.trace_with(earlier)
            call.end_turn()
            self._thread.is_inside = False

    def around(
        self, kind: type, method: str, example_of: Callable[..., object]
    ) -> contextlib.AbstractContextManager[None]:
        """Run each call of that method so. `example_of` is given the call's arguments."""
        owner = next(base for base in kind.__mro__ if method in vars(base))
        original = getattr(owner, method)
        return patched(owner, method, lambda *args: self.run(example_of(*args), original, *args))


@contextlib.contextmanager
def contention(own: Sequence[Generator], *, fixes_draws: bool) -> Iterator[Contention]:
    """Give a Contention for the global generators and the code's `own`. The global ones are put back afterwards.

    Unless the draws are fixed, the global ones start anew, so that what is random differs from one block to the next.
    """
    sources = [*generators.global_generators().values(), *(own if fixes_draws else ())]
    saved = [generators.state_of(source) for source in sources]
    try:
        if fixes_draws:
            # A NumPy generator that is made without a seed then takes one from the call's draws.
            with patched(np.random.bit_generator, "randbits", random.getrandbits):
                yield Contention(sources)
        else:
            for source in sources:
                generators.set_state(source, generators.state_from(source, secrets.randbits(32)))
            yield Contention()
    finally:
        for source, state in zip(sources, saved, strict=True):
            generators.set_state(source, state)


class _Call:
    def __init__(self, shared: Contention, seed: int) -> None:
        self._shared = shared
        self._states = [generators.state_from(source, seed + index) for index, source in enumerate(shared.sources)]
        self._line: object = None
        self._has_turn = False
        self._pauses_left = _PAUSES

    def on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        file = frame.f_code.co_filename
        is_users = is_generated(file) or is_users_file(file)
        return self._on_line if is_users and (self._pauses_left or self._states) else None

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            self.reach((frame.f_code, frame.f_lineno))
        elif event == "return" and frame.f_back:
            self.reach((frame.f_back.f_code, frame.f_back.f_lasti, "resumed"))
        if not (self._pauses_left or self._states):
            self._shared.trace_with(None)
        return self._on_line

    def reach(self, line: object) -> None:
        self.end_turn()
        if self._pauses_left:
            self._pauses_left -= 1
            time.sleep(_PAUSE_SECONDS)
        self._line = line
        if self._states and self._may_draw():
            self._take_turn()

    def end_turn(self) -> None:
        if not self._has_turn:
            return
        shared = self._shared
        states = [generators.state_of(source) for source in shared.sources]
        if states == self._states:
            shared.quiet_runs[self._line] += 1
        else:
            shared.drawing_lines.add(self._line)
        self._states, self._has_turn = states, False
        shared.turns += 1
        shared.turn.release()

    def _may_draw(self) -> bool:
        return self._line in self._shared.drawing_lines or self._shared.quiet_runs[self._line] < _QUIET_RUNS

    def _take_turn(self) -> None:
        shared = self._shared
        turns = shared.turns
        while not shared.turn.acquire(timeout=_LONGEST_TURN):
            if turns == shared.turns:
                return
            turns = shared.turns
        if not self._may_draw():  # Other calls have shown that meanwhile.
            shared.turn.release()
            return
        self._has_turn = True
        for source, state in zip(shared.sources, self._states, strict=True):
            generators.set_state(source, state)
