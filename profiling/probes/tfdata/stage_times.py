"""From the activity of iterators to the time of stages, per batch."""

import collections
import functools
from dataclasses import dataclass, field

from dsource.pipeline.lengths import finite_length
from dsource.pipeline.tfdata.iterators import match_iterator, only_waits
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.tfdata.activity import Activities, Interval, OpTimes, Run

_PICOSECONDS_PER_MS = 1e9


@dataclass
class StageTimes:
    """What one stage was seen doing, in picoseconds."""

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


def times_of_stages(root: TfStage, activities: Activities) -> dict[TfStage, StageTimes]:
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
