"""What each stage of a pipeline costs, from a trace of it running flat out."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from dsource.pipeline.tfdata.iterators import element_bytes, unfused
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.pipeline.tfdata.stalls import diagnose_stall
from dsource.pipeline.tfdata.trace import Trace, record
from dsource.profiling.probes.activity import Activities
from dsource.profiling.probes.cpu import Crowding, usable_cores
from dsource.profiling.probes.work import Work, elements_per_batch, own_ms, work_of_stages
from dsource.profiling.reader import BackgroundReader
from dsource.profiling.reports.profile import Cause, Part
from dsource.profiling.tfdata import causes
from dsource.profiling.watchdog import Pulse, supervised

# Bounds the memory and the time that reading a trace takes, whatever the pipeline.
_MAX_EVENTS = 100_000
_PILOT_SECONDS = 0.03
_SATURATED = 0.85
_SAME_BYTES = {"batch", "unbatch", "prefetch", "shuffle", "repeat", "take", "with_options"}
# An event costs about half a microsecond, so fewer than this do not slow a pipeline.
_DENSE_EVENTS_PER_SECOND = 200_000


@dataclass(frozen=True)
class Cost:
    """One stage, per batch that leaves the pipeline."""

    own_ms: float  # summed over threads
    load_ms: float  # own time over the calls that can really overlap
    elements: float
    bytes: float | None
    parallelism: int  # as asked for, or as tuned
    overlap: int  # the most calls that were seen running at once
    cause: Cause
    calls_python: bool
    parts: tuple[Part, ...]


def measure_costs(dataset: tf.data.Dataset, *, seconds: float, timeout: float) -> tuple[Stage, dict[Stage, Cost]]:
    """The stage tree, and the cost of each stage that was seen running."""
    root = read_pipeline(dataset)
    costs = supervised(
        lambda pulse: costs_of(root, seconds, pulse), timeout=timeout, diagnose=lambda: diagnose_stall(root)
    )
    return root, costs


def costs_of(root: Stage, seconds: float, pulse: Pulse, untraced_ms: float | None = None) -> dict[Stage, Cost]:
    """`untraced_ms`, the usual time for a batch, takes out what tracing adds to a pipeline of tiny elements."""
    reader = BackgroundReader(unfused(root.dataset), pulse)
    windows, crowding = _Windows(reader), Crowding()
    with reader.running():
        if any(stage.kind == "shuffle" for stage in root.walk()):
            # All that feeds a large buffer may run only before the first batch.
            windows.trace_until_first_batch(seconds / 2)
        reader.wait_until(lambda: reader.count > 0)
        reader.wait(seconds / 5, batches=1)  # AUTOTUNE settles.
        sizes = element_bytes(root, reader.iterator)
        windows.trace(seconds * 4 / 5)
        sizes |= element_bytes(root, reader.iterator)
        windows.is_crowded = crowding.cores_taken() > 0
    with pulse.working():
        activities = Activities()
        for trace in windows.traces:
            activities.add(trace.threads())
        work = work_of_stages(root, activities)
        costs = _costs(root, work, sizes, windows, windows.slowdown(untraced_ms))
    return costs | _probed(root, costs, pulse)


class _Windows:
    def __init__(self, reader: BackgroundReader) -> None:
        self.reader = reader
        self.traces: list[Trace] = []
        self.seconds = self.cpu_seconds = 0.0
        self.is_crowded = False
        self.latest_ms_per_batch: float | None = None

    def slowdown(self, untraced_ms: float | None) -> float:
        is_dense = self._events() > _DENSE_EVENTS_PER_SECOND * self.seconds
        if not (untraced_ms and is_dense and self.latest_ms_per_batch):
            return 1.0
        return max(1.0, self.latest_ms_per_batch / untraced_ms)

    def trace(self, seconds: float) -> None:
        """A short trace shows how long one may last within the limit on events."""
        with self._window() as pilot:
            self.reader.wait(_PILOT_SECONDS)
        with self._window():
            self.reader.wait(seconds, batches=3, at_most=_affordable(pilot, _PILOT_SECONDS))

    def trace_until_first_batch(self, seconds: float) -> None:
        length, deadline, budget = _PILOT_SECONDS, time.perf_counter() + seconds, self._events() + _MAX_EVENTS / 2
        while not self.reader.count and time.perf_counter() < deadline and self._events() < budget:
            with self._window() as trace:
                self.reader.wait(0, batches=1, at_most=length)
            length = min(2 * length, _affordable(trace, length) / 2)

    def _events(self) -> int:
        return sum(trace.event_count() for trace in self.traces)

    @contextlib.contextmanager
    def _window(self) -> Iterator[Trace]:
        with record() as trace:
            start, cpu_start, count = time.perf_counter(), time.process_time(), self.reader.count
            yield trace
            seconds, batches = time.perf_counter() - start, self.reader.count - count
            self.latest_ms_per_batch = seconds * 1000 / batches if batches >= 5 else None
            self.seconds += seconds
            self.cpu_seconds += time.process_time() - cpu_start
        self.traces.append(trace)


def _affordable(pilot: Trace, seconds: float) -> float:
    return _MAX_EVENTS * seconds / max(pilot.event_count(), 1)


def _costs(
    root: Stage, work: dict[Stage, Work], sizes: dict[Stage, float], windows: _Windows, slowdown: float
) -> dict[Stage, Cost]:
    counts = elements_per_batch(root, work)
    cores = usable_cores()
    seen_seconds = {stage: each.time / 1e12 for stage, each in work.items()}
    saturated = windows.cpu_seconds >= _SATURATED * cores * windows.seconds
    off_cpu = 0.0 if saturated else max(0.0, sum(seen_seconds.values()) - windows.cpu_seconds)
    costs = {}
    for stage, each in work.items():
        own = own_ms(stage, work, counts)
        if own is None:
            continue
        calls = max([counts[stage], *(counts[feeder] for feeder in stage.inputs)])
        # On a crowded machine, waiting for a core looks the same as waiting for a file.
        off_cpu_share = 0.0 if windows.is_crowded and each.runs else off_cpu / (seen_seconds[stage] or 1)
        cause = causes.native_cause(stage, each, ms_per_call=own / (calls or 1), off_cpu_share=off_cpu_share)
        overlap = each.overlap
        size = _element_bytes(stage, sizes, counts)
        costs[stage] = Cost(
            own_ms=own / slowdown,
            # With every core busy, the stage that uses them most is to blame, parallel or not.
            load_ms=own / slowdown / (max(cores, overlap) if saturated else overlap),
            elements=counts[stage],
            bytes=size and size * counts[stage],
            parallelism=_parallelism(root, stage, work),
            overlap=overlap,
            cause=cause,
            calls_python=causes.python_share(each) > 0.4,
            parts=causes.op_parts(stage, each),
        )
    return costs


def _probed(root: Stage, costs: dict[Stage, Cost], pulse: Pulse) -> dict[Stage, Cost]:
    """The heaviest Python stages, with what a closer look at them shows."""
    heaviest = sorted(costs, key=lambda stage: -costs[stage].load_ms)
    stages = [s for s in heaviest[:3] if costs[s].calls_python and costs[s].load_ms > costs[heaviest[0]].load_ms / 5]
    probed = {}
    for stage in stages:
        # From the stage itself, or the one that holds it, so that no buffer downstream lets it rest.
        outer = next(each for each in reversed(root.path_to(stage)) if each in set(root.walk()))
        with BackgroundReader(_drained(outer.dataset), pulse).running() as reader:
            reader.wait_until(lambda: reader.count > 0)
            cause, parts = causes.probe_python(outer, stage, reader) or ("gil", ())
        probed[stage] = dataclasses.replace(costs[stage], cause=cause, parts=parts or costs[stage].parts)
    return probed


def _drained(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Most elements are dropped natively, so that the reader seldom takes Python's lock."""
    token = tf.autograph.experimental.do_not_convert(lambda *_: tf.data.Dataset.from_tensors(0))
    return dataset.window(1, shift=4).flat_map(token)


def _parallelism(root: Stage, stage: Stage, work: dict[Stage, Work]) -> int:
    def own(each: Stage) -> int:
        asked = each.arguments.get("num_parallel_calls", 0)
        return asked if asked > 0 else work[each].tuned_parallelism or 1

    path = root.path_to(stage)
    return own(stage) * math.prod(own(outer) for outer, feeder in itertools.pairwise(path) if outer.inner is feeder)


def _element_bytes(stage: Stage, sizes: dict[Stage, float], counts: dict[Stage, float]) -> float | None:
    specs = tf.nest.flatten(stage.dataset.element_spec)
    if all(
        isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() and spec.dtype != tf.string for spec in specs
    ):
        return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
    if stage not in sizes and stage.kind in _SAME_BYTES and counts[stage]:
        feeder = stage.inputs[0]
        size = _element_bytes(feeder, sizes, counts)
        return size and size * counts[feeder] / counts[stage]
    return sizes.get(stage)
