"""What each iterator did, from the events of a trace. Times are picoseconds."""

import collections
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from dsource.pipeline.tfdata.trace import Event, Thread

_ITERATOR = "Iterator::"
_PRODUCER = re.compile(r"\w+Produce|ParallelInterleaveInitializeInput")
_OP = re.compile(r"([^:]+):(\w+)")
_RUN = "InstantiatedCapturedFunction::Run"
_EXECUTOR = ("ExecutorState::Process", "ExecutorDoneCallback")
# Handing a function to the pool and getting it back costs about this. More is queueing behind other stages.
_HAND_OFF = 30_000_000

Interval = tuple[int, int]
OpTimes = collections.Counter[tuple[str, str]]  # by the op's name and type


@dataclass
class Run:
    """One call of a stage's function."""

    spans: list[Interval] = field(default_factory=list)
    ops: OpTimes = field(default_factory=collections.Counter)
    op_span: Interval | None = None  # from its first op's start to its last one's end
    blocked: int | None = None  # how long the caller waited for it, if it did

    @property
    def time(self) -> int:
        if not self.spans:
            return self.blocked or 0
        busy = sum(end - start for start, end in self.spans)
        return busy + min(max((self.blocked or 0) - busy, 0), _HAND_OFF)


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
        """The total by the median, since waking a thread often costs the waker its core."""
        return statistics.median(self.scheduling or [0]) * len(self.scheduling)


@dataclass
class _OpenEvent:
    event: Event
    self_time: int
    run: Run | None = None  # the function call that it is part of
    is_op: bool = False
    owner: str | None = None  # for a producer event, the iterator that it works for

    @property
    def is_iterator(self) -> bool:
        return self.event.name.startswith(_ITERATOR)


class Activities:
    """`by_path` holds each iterator's Activity, and `ownerless` the function calls that name no iterator."""

    def __init__(self) -> None:
        self.by_path: dict[str, Activity] = collections.defaultdict(Activity)
        self.ownerless: list[Run] = []
        self._latest = 0

    def add(self, threads: Iterable[Thread]) -> None:
        """Add one trace."""
        runs: dict[object, Run] = collections.defaultdict(Run)
        started: list[tuple[str | None, Run]] = []
        origin = self._latest  # Each trace counts time from its own start.
        for thread in threads:
            started += self._add_thread(thread, runs, origin)
            self._latest = max(self._latest, origin + max(event.end for event in thread.events))
        for owner, run in started:
            if not run.spans and run.blocked is None:  # It had not finished when the trace ended.
                continue
            if owner:
                self.by_path[owner].runs.append(run)
            else:
                self.ownerless.append(run)

    def _add_thread(self, thread: Thread, runs: dict[object, Run], origin: int) -> list[tuple[str | None, Run]]:
        """Return the function calls that the thread started, each after the iterator that it belongs to."""
        stack = [_OpenEvent(Event(0, 2**128, "", None), 0)]  # The thread itself encloses all.
        started: list[tuple[str | None, Run]] = []
        serves: str | None = None  # the iterator whose input this thread last read

        for event in thread.events:
            while stack[-1].event.end <= event.start:
                self._close(stack.pop(), thread)
            parent = stack[-1]
            if parent.is_op:  # Whatever an op does, even reading another Dataset, is the op's time.
                continue
            span, duration = (origin + event.start, origin + event.end), event.end - event.start
            opened = _OpenEvent(event, duration, parent.run)
            if opened.is_iterator:
                self.by_path[event.name].calls.append(span)
                opened.run = None
                if not parent.is_iterator:
                    serves = re.sub(r"\[\d+\]$", "", event.name.rpartition("::")[0])
                parent.self_time -= duration
                parent.owner = serves
            elif event.name.startswith(_RUN):
                opened.run = runs[thread.details(event.raw).get("id")]
                owner = parent.event.name if parent.is_iterator else serves
                started.append((owner, opened.run))
                if event.name.endswith("Async"):
                    opened.owner = owner
                else:
                    opened.run.blocked = duration
                parent.self_time -= duration
            elif event.name in _EXECUTOR:
                if not any(outer.event.name in _EXECUTOR for outer in stack):
                    opened.run = runs[thread.details(event.raw).get("id")]
                    opened.run.spans.append(span)
            elif opened.run and (op := _OP.fullmatch(event.name)):
                opened.is_op = True
                opened.run.ops[op[1], op[2]] += duration
                first, last = opened.run.op_span or span
                opened.run.op_span = (min(first, span[0]), max(last, span[1]))
            elif not _PRODUCER.fullmatch(event.name):
                continue
            stack.append(opened)
        while len(stack) > 1:
            self._close(stack.pop(), thread)
        return started

    def _close(self, opened: _OpenEvent, thread: Thread) -> None:
        if opened.is_iterator:
            activity = self.by_path[opened.event.name]
            activity.self_times.append(opened.self_time)
            if len(activity.self_times).bit_count() == 1:  # Reading details is slow, and they rarely change.
                tuned = str(thread.details(opened.event.raw).get("parallelism", ""))
                if tuned.isdigit():
                    activity.parallelism = int(tuned)
        elif opened.owner:
            self.by_path[opened.owner].scheduling.append(opened.self_time)
