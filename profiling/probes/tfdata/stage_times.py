"""From a trace's events to what each iterator did, and from that to the time of stages. Times are picoseconds."""

import collections
import functools
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from dsource.pipeline.lengths import finite_length
from dsource.pipeline.tfdata.iterators import match_iterator, only_waits
from dsource.pipeline.tfdata.stage import TfStage
from dsource.pipeline.tfdata.trace import Event, Thread, Trace

_ITERATOR = "Iterator::"
_PRODUCER = re.compile(r"\w+Produce|ParallelInterleaveInitializeInput")
_OP = re.compile(r"([^:]+):(\w+)")
_RUN = "InstantiatedCapturedFunction::Run"
_EXECUTOR = ("ExecutorState::Process", "ExecutorDoneCallback")
# Handing a function to the pool and getting it back costs about this. More is queueing behind other stages.
_HAND_OFF = 30_000_000
_PICOSECONDS_PER_MS = 1e9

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


class _Activities:
    """`by_path` holds each iterator's Activity, and `ownerless` the function calls that name no iterator."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.by_path: dict[str, Activity] = collections.defaultdict(Activity)
        self.ownerless: list[Run] = []
        started: list[tuple[str | None, Run]] = []
        latest = 0
        for trace in traces:
            runs: dict[object, Run] = collections.defaultdict(Run)
            origin = latest  # Each trace counts time from its own start.
            for thread in trace.threads():
                started += self._add_thread(thread, runs, origin)
                latest = max(latest, origin + max(event.end for event in thread.events))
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


@dataclass
class StageTimes:
    """What one stage was seen doing."""

    calls: int = 0  # for its elements
    call_time: float = 0.0
    runs: list[Run] = field(default_factory=list)
    run_overhead: float = 0.0
    spans: list[Interval] = field(default_factory=list)
    tuned_parallelism: int | None = None

    @functools.cached_property
    def ops(self) -> OpTimes:
        total: OpTimes = collections.Counter()
        for run in self.runs:
            total.update(run.ops)
        return total

    @property
    def total(self) -> float:
        return self.call_time + self.run_overhead + sum(run.time for run in self.runs)

    def overlap(self) -> int:
        """Return the most calls that ran at once. By their ops, since an executor winds down while the next starts."""
        spans = [run.op_span for run in self.runs if run.op_span]
        spans = spans or [(min(run.spans)[0], max(run.spans)[1]) for run in self.runs if run.spans] or self.spans
        edges = [(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans]
        running, peak = 0, 1
        for _, change in sorted(edges):
            running += change
            peak = max(peak, running)
        return peak


def times_of_stages(root: TfStage, traces: Iterable[Trace]) -> dict[TfStage, StageTimes]:
    activities = _Activities(traces)
    times = {stage: StageTimes() for stage in root.walk(inner=True)}
    calls: collections.Counter[tuple[TfStage, str]] = collections.Counter()
    for path, activity in activities.by_path.items():
        match = match_iterator(root, path)
        if not match.exact and path in ("Iterator::Root", "Iterator::Root::Prefetch"):
            continue
        first = times[match.stages[-1]]
        first.run_overhead += activity.scheduling_time
        if not only_waits(path):
            first.call_time += sum(activity.self_times)
            if match.exact:
                first.spans += activity.calls
        if match.exact:
            calls[match.stages[0], path.rpartition("::")[2]] += len(activity.calls)
            first.runs += activity.runs
            first.tuned_parallelism = activity.parallelism or first.tuned_parallelism
        else:
            first.call_time += sum(run.time for run in activity.runs)
    for (stage, _), count in calls.items():
        # A cache is two iterators, one inside the other.
        times[stage].calls = max(times[stage].calls, count)

    # A map with threads of its own starts its calls where no iterator is named, so go by the ops' names.
    op_names = {stage: {node.name for node in stage.functions[0].nodes} for stage in times if _has_own_threads(stage)}
    if op_names:
        for run in activities.ownerless:
            names = {name for name, _ in run.ops}
            times[max(op_names, key=lambda stage: len(names & op_names[stage]))].runs.append(run)
    return times


def elements_per_batch(root: TfStage, times: dict[TfStage, StageTimes]) -> dict[TfStage, float]:
    """Return how many elements each stage makes for one of the last stage's."""

    def seen(stage: TfStage) -> int:
        if stage.kind == "map" and not times[stage].calls:
            return len(times[stage].runs)
        if stage.kind in ("with_options", "shuffle") and not times[stage].calls:  # It has no iterator of its own.
            return seen(stage.inputs[0])
        return times[stage].calls

    def read_per_element(stage: TfStage, feeder: TfStage) -> float:
        if stage.traits.keeps_pace or feeder is stage.inner:
            return 1.0
        batch_size = stage.traits.batches and stage.arguments.get("batch_size")
        if seen(stage) and not batch_size:
            return seen(feeder) / seen(stage)
        read, given = finite_length(feeder), finite_length(stage)
        if read and given:
            return read / given
        return batch_size or 1.0

    counts = {root: 1.0}
    for stage in reversed(list(root.walk(inner=True))):
        for feeder in stage.feeders:
            counts[feeder] = counts[stage] * read_per_element(stage, feeder)
    return counts


def own_ms(stage: TfStage, times: StageTimes, counts: dict[TfStage, float]) -> float:
    """Return time per element times elements per batch, so that buffers and the trace's edges do not matter."""
    in_calls = times.total
    per_batch = 0.0
    if times.runs and stage.kind in ("map", "filter"):  # Their function runs once for each element that they read.
        in_calls = times.call_time
        per_batch = (times.total - in_calls) / len(times.runs) * counts[stage.inputs[0]]
    if times.calls:
        per_batch += in_calls / times.calls * counts[stage]
    return per_batch / _PICOSECONDS_PER_MS


def _has_own_threads(stage: TfStage) -> bool:
    arguments = stage.arguments
    return bool(arguments.get("use_unbounded_threadpool")) or arguments.get("use_inter_op_parallelism") is False
