"""From the activity of iterators to the work of stages, per batch. Pure functions."""

import collections
import math
from dataclasses import dataclass, field

from dsource.pipeline.tfdata.iterators import match_iterator, only_waits
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.probes.activity import Activities, Interval, Run, peak_overlap

_PICOSECONDS_PER_MS = 1e9
_ONE_TO_ONE = {"map", "prefetch", "shuffle", "repeat", "take", "zip", "with_options", "assert_cardinality", "scan"}
_BATCHING = {"batch", "padded_batch", "dense_to_sparse_batch"}


@dataclass
class Work:
    """What one stage was seen doing."""

    calls: int = 0  # for its elements
    call_time: float = 0.0
    runs: list[Run] = field(default_factory=list)
    run_overhead: float = 0.0
    spans: list[Interval] = field(default_factory=list)
    tuned_parallelism: int | None = None

    @property
    def ops(self) -> collections.Counter[tuple[str, str]]:
        total: collections.Counter[tuple[str, str]] = collections.Counter()
        for run in self.runs:
            total.update(run.ops)
        return total

    @property
    def time(self) -> float:
        return self.call_time + self.run_overhead + sum(run.time for run in self.runs)

    @property
    def overlap(self) -> int:
        """The most calls that really ran at once. By their ops, since an executor winds down while the next starts."""
        spans = [run.op_span for run in self.runs if run.op_span]
        spans = spans or [(min(run.spans)[0], max(run.spans)[1]) for run in self.runs if run.spans]
        return max(1, peak_overlap(spans or self.spans))


def work_of_stages(root: Stage, activities: Activities) -> dict[Stage, Work]:
    work = {stage: Work() for stage in root.walk(inner=True)}
    calls: dict[Stage, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for path, activity in activities.by_path.items():
        match = match_iterator(root, path)
        first = work[match.stages[-1]]
        if not match.exact and path in ("Iterator::Root", "Iterator::Root::Prefetch"):
            continue
        if not only_waits(path):
            first.call_time += sum(activity.self_times)
            first.spans += activity.calls if match.exact else []
        if match.exact:
            calls[match.stages[0]][path.rpartition("::")[2]] += len(activity.calls)
            first.runs += activity.runs
            first.tuned_parallelism = activity.parallelism or first.tuned_parallelism
        else:
            first.call_time += sum(run.time for run in activity.runs)
        first.run_overhead += activity.scheduling_time
    for stage, by_name in calls.items():
        # A cache is two iterators, one inside the other.
        work[stage].calls = max(by_name.values())
    for run in activities.ownerless:
        if owner := _likely_owner(root, run):
            work[owner].runs.append(run)
    return work


def elements_per_batch(root: Stage, work: dict[Stage, Work]) -> dict[Stage, float]:
    """How many elements each stage makes for one of the last stage's."""

    def seen(stage: Stage) -> int:
        if stage.kind == "map" and not work[stage].calls:
            return len(work[stage].runs)
        if stage.kind in ("with_options", "shuffle") and not work[stage].calls:
            return seen(stage.inputs[0])
        return work[stage].calls

    def share(stage: Stage, feeder: Stage) -> float:
        if stage.kind in _ONE_TO_ONE or feeder is stage.inner:
            return 1.0
        if stage.kind in _BATCHING and "batch_size" in stage.arguments:
            batch_size = stage.arguments["batch_size"]
            return feeder.length / stage.length if feeder.length > 0 and stage.length > 0 else batch_size
        if seen(stage):
            return seen(feeder) / seen(stage)
        return feeder.length / stage.length if feeder.length > 0 and stage.length > 0 else 1.0

    counts = {root: 1.0}
    for stage in reversed(list(root.walk(inner=True))):
        for feeder in (*stage.inputs, *filter(None, [stage.inner])):
            counts[feeder] = counts[stage] * share(stage, feeder)
    return counts


def own_ms(stage: Stage, work: dict[Stage, Work], counts: dict[Stage, float]) -> float | None:
    """Time per element times elements per batch, so that buffers and the trace's edges do not matter."""
    seen = work[stage]
    if not (seen.calls or seen.runs):
        return None
    per_batch = seen.call_time / seen.calls * counts[stage] if seen.calls else 0.0
    background = sum(run.time for run in seen.runs) + seen.run_overhead
    if seen.runs and stage.kind in ("map", "filter"):
        per_batch += background / len(seen.runs) * counts[stage.inputs[0]]
    else:
        per_batch += background / (seen.calls or math.inf) * counts[stage]
    return per_batch / _PICOSECONDS_PER_MS


def _likely_owner(root: Stage, run: Run) -> Stage | None:
    """A map with threads of its own starts its calls where no iterator is named, so go by the ops' names."""
    names = {name for name, _ in run.ops}
    candidates = {
        stage: len(names & {node.name for node in stage.function.nodes})
        for stage in root.walk(inner=True)
        if stage.function
        and (
            stage.arguments.get("use_unbounded_threadpool") or stage.arguments.get("use_inter_op_parallelism") is False
        )
    }
    return max(candidates, key=candidates.__getitem__, default=None)
