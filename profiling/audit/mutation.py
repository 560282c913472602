"""Asking a data set for the same examples twice, with the same random draws, to see whether reading changes it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.profiling.audit.by_index import ByIndex, allowed_to_fail
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.holdings import HeldArray, HeldCollection, Holdings
from dsource.reading import pulse
from dsource.usercode import Line, is_users_file, user_line

_EXAMPLES, _BATCHES = 16, 2
_MOST_TRACED_LINES = 20_000


@dataclass(frozen=True)
class Trial:
    """What reading did. `changed` names what it changed, if that is proved to alter the examples."""

    is_repeatable: bool  # whether the same holdings and draws gave the same examples
    changed: str | None = None
    example: str = ""  # a sentence on one value
    line: Line | None = None
    decodes_sounds: bool = False


def read_twice(data: ByIndex) -> Trial:
    """Run the trial, and leave the data as it was."""
    rows = range(min(data.length, _EXAMPLES if data.counts_examples else _BATCHES))
    original = Holdings(data.holder)
    try:
        with allowed_to_fail():
            return _trial(data, rows, original)
        return Trial(is_repeatable=False)
    finally:
        original.restore()


def _trial(data: ByIndex, rows: range, original: Holdings) -> Trial:
    def is_examples(held: HeldArray | HeldCollection) -> bool:
        """Tell the examples from a cursor or a count of calls, which are put back like the random generators."""
        if isinstance(held, HeldArray) and held.spread > 1 and "[" in held.name:
            return True
        is_cache = isinstance(held.live, dict) and len(held.live) > len(held.saved)
        return is_cache or held.spread >= data.length > 1

    def read() -> list[int]:
        pulse()
        epoch = Epoch(batched=False)
        for batch in data.read(rows):
            epoch.add(batch)
        return epoch.whole_keys.tolist()

    first = read()
    original.restore(keep=is_examples)
    held = Holdings(data.holder)  # Now, since the first reading may have filled a cache.
    second = read()
    if first == second:
        return Trial(is_repeatable=True)
    changes = [change for change in _changes(held) if is_examples(change.held) and not change.is_growth]
    held.restore()
    if read() != second:
        return Trial(is_repeatable=False)
    held.restore()
    returned = [elements.to_array(leaf) for leaf in nest.flatten(data.read(rows))]
    change = next((change for change in changes if not change.is_count_of_visits(returned)), None)
    if change is None:
        return Trial(is_repeatable=True)
    example = change.example()
    held.restore()
    return Trial(True, short_name(change.held.name), example, _line_of(lambda: data.read(rows), change.has_happened))


def short_name(name: str) -> str:
    return name.rpartition(" ")[2]


@dataclass(frozen=True)
class _Change:
    held: HeldArray | HeldCollection
    rows: np.ndarray  # of an array

    @property
    def is_growth(self) -> bool:
        """Whether a dict has only gained entries, as a cache does."""
        held = self.held
        return isinstance(held.live, dict) and all(held.live.get(key, self) is old for key, old in held.saved.items())

    def has_happened(self) -> bool:
        held = self.held
        if isinstance(held, HeldCollection):
            return held.differs()
        return held.live[self.rows[0]].tobytes() != held.saved[self.rows[0]].tobytes()

    def is_count_of_visits(self, returned: list[np.ndarray]) -> bool:
        """Return whether it is one whole number for each example that is not handed out, as a seed is."""
        values = self.held.live
        if isinstance(self.held, HeldCollection):
            values = list(values.values() if isinstance(values, dict) else values)
            if len(values) < self.held.spread or not all(isinstance(value, int) for value in values):
                return False
            values = np.array(values[:_EXAMPLES])
        elif values.ndim == 1 and values.dtype.kind in "iu" and len(values) == self.held.spread:
            values = np.concatenate([values[self.rows], self.held.saved[self.rows]])
        else:
            return False
        return not any(np.isin(leaf, values).all() for leaf in returned if leaf.dtype.kind in "iu")

    def example(self) -> str:
        if isinstance(self.held, HeldCollection):
            return ""
        before, after = (np.ravel(values[self.rows[0]]) for values in (self.held.saved, self.held.live))
        place = np.argmax(before != after)
        return f"One reading turned {before[place]:.4g} into {after[place]:.4g}."


def _changes(holdings: Holdings) -> Iterator[_Change]:
    for array in holdings.arrays:
        rows = array.changed_rows()
        if rows.size:
            yield _Change(array, rows)
    for collection in holdings.collections:
        is_queue = len(collection.live) < len(collection.saved) == collection.spread
        if collection.differs() and not collection.is_reordered() and not is_queue:
            yield _Change(collection, np.empty(0, int))


def _line_of(work: Callable[[], object], has_happened: Callable[[], bool]) -> Line | None:
    """Run `work` line by line, and return the user's line after which `has_happened` is first true."""
    lines: list[Line | None] = [None]

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if not is_users_file(frame.f_code.co_filename):
            return None
        if has_happened() or len(lines) > _MOST_TRACED_LINES:
            sys.settrace(None)
            return None
        # After a return, the rest of the calling line runs.
        lines.append(user_line(frame.f_back if event == "return" else frame))
        return trace

    with contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(trace)
        work()
    return lines[-1] if has_happened() and len(lines) <= _MOST_TRACED_LINES else None
