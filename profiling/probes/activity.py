"""What each iterator did, from the events of a trace. Times are picoseconds."""

import collections
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dsource.pipeline.tfdata.trace import Thread

_PRODUCER = re.compile(r"\w+Produce|ParallelInterleaveInitializeInput")
_OP = re.compile(r"([^:]+):(\w+)")
_RUN = "InstantiatedCapturedFunction::Run"
_EXECUTOR = ("ExecutorState::Process", "ExecutorDoneCallback")
# Handing a function to the pool and getting it back costs about this. More is queueing behind other stages.
_HAND_OFF = 30_000_000

Interval = tuple[int, int]


@dataclass
class Run:
    """One call of a stage's function."""

    spans: list[Interval] = field(default_factory=list)
    ops: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)  # by (name, type)
    op_span: Interval | None = None  # from its first op's start to its last one's end
    blocked: int | None = None  # how long the caller waited for it, if it did

    @property
    def time(self) -> int:
        busy = sum(end - start for start, end in self.spans)
        if self.blocked is None:
            return busy
        return busy + min(max(self.blocked - busy, 0), _HAND_OFF) if self.spans else self.blocked


@dataclass
class Activity:
    """One iterator."""

    calls: list[Interval] = field(default_factory=list)
    self_times: list[int] = field(default_factory=list)  # of those calls, less inputs and functions
    scheduling: list[int] = field(default_factory=list)  # on its background threads
    runs: list[Run] = field(default_factory=list)
    parallelism: int | None = None

    @property
    def scheduling_time(self) -> float:
        """By the median, since waking a thread often costs the waker its core."""
        return statistics.median(self.scheduling) * len(self.scheduling) if self.scheduling else 0.0


@dataclass
class _Open:
    name: str
    end: int
    self_time: int
    raw: Any
    run: Run | None = None  # the function call that this event is part of
    in_op: bool = False
    owner: str | None = None  # for a producer event, the iterator that it works for


class Activities:
    """`by_path` holds each iterator's Activity, and `ownerless` the function calls that name no iterator."""

    def __init__(self) -> None:
        self.by_path: dict[str, Activity] = collections.defaultdict(Activity)
        self.ownerless: list[Run] = []
        self._latest = 0

    def add(self, threads: Iterable[Thread]) -> None:
        runs: dict[Any, Run] = collections.defaultdict(Run)
        started: list[tuple[str | None, Run]] = []
        origin = self._latest  # Each trace counts time from its own start.
        for thread in threads:
            started += self._add_thread(thread, runs, origin)
        for owner, run in started:
            # A call that had not finished when the trace ended has neither.
            if run.spans or run.blocked is not None:
                (self.by_path[owner].runs if owner else self.ownerless).append(run)

    def _add_thread(self, thread: Thread, runs: dict[Any, Run], origin: int) -> list[tuple[str | None, Run]]:
        stack: list[_Open] = []
        started: list[tuple[str | None, Run]] = []
        serves: str | None = None  # the iterator whose input this thread last read

        for start, end, name, raw in thread.events:
            start, end = origin + start, origin + end
            self._latest = max(self._latest, end)
            while stack and stack[-1].end <= start:
                self._close(stack.pop(), thread)
            parent = stack[-1] if stack else None
            event = _Open(name, end, end - start, raw, parent.run if parent else None, bool(parent and parent.in_op))
            if event.in_op:
                pass  # Whatever an op does, even reading another Dataset, is the op's time.
            elif name.startswith("Iterator::"):
                self.by_path[name].calls.append((start, end))
                event.run = None
                if not parent or not parent.name.startswith("Iterator::"):
                    serves = _without_index(name.rpartition("::")[0])
                if parent:
                    parent.self_time -= end - start
                    parent.owner = serves
            elif name.startswith(_RUN):
                event.run = runs[thread.details(raw).get("id")]
                owner = parent.name if parent and parent.name.startswith("Iterator::") else serves
                started.append((owner, event.run))
                if name.endswith("Async"):
                    event.owner = owner
                else:
                    event.run.blocked = end - start
                if parent:
                    parent.self_time -= end - start
            elif name in _EXECUTOR:
                if not any(outer.name in _EXECUTOR for outer in stack):
                    event.run = runs[thread.details(raw).get("id")]
                    event.run.spans.append((start, end))
            elif event.run and (op := _OP.fullmatch(name)):
                event.run.ops[op[1], op[2]] += end - start
                first, last = event.run.op_span or (start, end)
                event.run.op_span, event.in_op = (min(first, start), max(last, end)), True
            elif not _PRODUCER.fullmatch(name):
                continue
            if not (parent and parent.in_op):
                stack.append(event)
        while stack:
            self._close(stack.pop(), thread)
        return started

    def _close(self, event: _Open, thread: Thread) -> None:
        if event.name.startswith("Iterator::"):
            activity = self.by_path[event.name]
            activity.self_times.append(event.self_time)
            if len(activity.self_times).bit_count() == 1:  # Reading details is slow, and they rarely change.
                tuned = str(thread.details(event.raw).get("parallelism", ""))
                activity.parallelism = int(tuned) if tuned.isdigit() else activity.parallelism
        elif event.owner:
            self.by_path[event.owner].scheduling.append(event.self_time)


def peak_overlap(intervals: Iterable[Interval]) -> int:
    """The most intervals that were open at once."""
    open_now = peak = 0
    for _, change in sorted(edge for start, end in intervals for edge in ((start, 1), (end, -1))):
        open_now += change
        peak = max(peak, open_now)
    return peak


def _without_index(path: str) -> str:
    return path[: path.rindex("[")] if path.endswith("]") else path
