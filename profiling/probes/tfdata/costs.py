"""What each stage of a pipeline costs, from a trace of it running flat out."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.pipeline.tfdata.iterators import measured_element_bytes, unfused
from dsource.pipeline.tfdata.sizes import fixed_bytes
from dsource.pipeline.tfdata.stage import TfStage
from dsource.pipeline.tfdata.trace import Trace, record
from dsource.profiling.probes.cpu import Crowding
from dsource.profiling.probes.tfdata import causes
from dsource.profiling.probes.tfdata.stage_times import StageTimes, elements_per_batch, own_ms, times_of_stages
from dsource.profiling.reports.profile import Cause, Part
from dsource.reading import BackgroundPass, working

# Bounds the memory and the time that reading a trace takes, whatever the pipeline.
_MAX_EVENTS = 100_000
_PILOT_SECONDS = 0.03
_SATURATED = 0.85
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


def costs_of(root: TfStage, seconds: float, untraced_ms: float | None = None) -> dict[TfStage, Cost]:
    """Read `root`, the graph of a harmless copy, for about `seconds`, and return the cost of each stage that ran.

    `untraced_ms`, the usual time for a batch, takes out what tracing adds to a pipeline of tiny elements.
    """
    crowding = Crowding()
    with BackgroundPass(unfused(root.dataset)).running() as reading:
        recording = _Recording(reading)
        if any(root.data_stages("shuffle")):
            # All that feeds a large buffer may run only before the first batch.
            recording.trace_until_first_batch(seconds / 2)
        reading.wait_until(lambda: reading.count > 0)
        reading.wait(seconds / 5, batches=1)  # AUTOTUNE settles.
        sizes = measured_element_bytes(root, reading.iterator)
        recording.trace(seconds * 4 / 5)
        sizes |= measured_element_bytes(root, reading.iterator)
        recording.is_crowded = crowding.cores_taken() > 0
    with working():
        costs = _traced_costs(root, recording, sizes, recording.slowdown(untraced_ms))
    heaviest = sorted(costs, key=lambda stage: -costs[stage].load_ms)
    for stage in heaviest[:3]:
        if costs[stage].calls_python and costs[stage].load_ms > costs[heaviest[0]].load_ms / 5:
            costs[stage] = _with_python_cause(root, stage, costs[stage])
    return costs


class _Recording:
    """Short traces of a pipeline that is being read, and the time that they cover."""

    def __init__(self, reading: BackgroundPass) -> None:
        self.traces: list[Trace] = []
        self.seconds = self.cpu_seconds = 0.0
        self.is_crowded = False
        self._reading = reading
        self._latest_ms_per_batch = 0.0

    def trace(self, seconds: float) -> None:
        with self._window():  # A short trace shows how long one may last within the limit on events.
            self._reading.wait(_PILOT_SECONDS)
        with self._window():
            self._reading.wait(seconds, batches=3, at_most=self._affordable(_PILOT_SECONDS))

    def trace_until_first_batch(self, seconds: float) -> None:
        length, deadline = _PILOT_SECONDS, time.perf_counter() + seconds
        while not self._reading.count and time.perf_counter() < deadline and self._events() < _MAX_EVENTS / 2:
            with self._window():
                self._reading.wait(0, batches=1, at_most=length)
            length = min(2 * length, self._affordable(length) / 2)

    def slowdown(self, untraced_ms: float | None) -> float:
        """Return the factor by which tracing slowed the pipeline."""
        if untraced_ms and self._events() > _DENSE_EVENTS_PER_SECOND * self.seconds:
            return max(1.0, self._latest_ms_per_batch / untraced_ms)
        return 1.0

    def _events(self) -> int:
        return sum(trace.event_count() for trace in self.traces)

    def _affordable(self, latest_seconds: float) -> float:
        return _MAX_EVENTS * latest_seconds / max(self.traces[-1].event_count(), 1)

    @contextlib.contextmanager
    def _window(self) -> Iterator[None]:
        with record() as trace:
            start, cpu_start, count = time.perf_counter(), time.process_time(), self._reading.count
            yield
            seconds, batches = time.perf_counter() - start, self._reading.count - count
            self._latest_ms_per_batch = seconds * 1000 / batches if batches >= 5 else 0.0
            self.seconds += seconds
            self.cpu_seconds += time.process_time() - cpu_start
        self.traces.append(trace)


def _traced_costs(
    root: TfStage, recording: _Recording, sizes: dict[TfStage, float], slowdown: float
) -> dict[TfStage, Cost]:
    times = times_of_stages(root, recording.traces)
    counts = elements_per_batch(root, times)
    off_cpu = max(0.0, sum(seen.total for seen in times.values()) - recording.cpu_seconds * 1e12)
    least_overlap = 1
    if recording.cpu_seconds >= _SATURATED * usable_cores() * recording.seconds:
        # With every core busy, the stage that uses them most is to blame, parallel or not.
        off_cpu, least_overlap = 0.0, usable_cores()
    costs = {}
    for stage, seen in times.items():
        if not (seen.calls or seen.runs):
            continue
        own, overlap = own_ms(stage, seen, counts), seen.overlap()
        calls = max(counts[each] for each in (stage, *stage.inputs))
        off_cpu_share = off_cpu / (seen.total or 1)
        if recording.is_crowded and seen.runs:  # Waiting for a core looks the same as waiting for a file.
            off_cpu_share = 0.0
        size = _element_bytes(stage, sizes, counts)
        costs[stage] = Cost(
            own_ms=own / slowdown,
            load_ms=own / slowdown / max(overlap, least_overlap),
            elements=counts[stage],
            bytes=size and size * counts[stage],
            parallelism=_parallelism(root, stage, times),
            overlap=overlap,
            cause=causes.native_cause(stage, seen, ms_per_call=own / (calls or 1), off_cpu_share=off_cpu_share),
            calls_python=causes.is_mostly_python(stage, seen),
            parts=causes.op_parts(stage, seen),
        )
    return costs


def _with_python_cause(root: TfStage, stage: TfStage, cost: Cost) -> Cost:
    # Read from the stage itself, or the one that holds it, so that no buffer downstream lets it rest.
    outer = next(each for each in reversed(root.path_to(stage)) if each in root.walk())
    # Most elements are dropped natively, so that the reader seldom takes Python's lock.
    marker = tf.autograph.experimental.do_not_convert(lambda *_: tf.data.Dataset.from_tensors(0))
    with BackgroundPass(outer.dataset.window(1, shift=4).flat_map(marker)).running() as reading:
        reading.wait_until(lambda: reading.count > 0)
        cause, parts = causes.python_cause(outer, stage, reading)
    return dataclasses.replace(cost, cause=cause, parts=parts or cost.parts)


def _parallelism(root: TfStage, stage: TfStage, times: dict[TfStage, StageTimes]) -> int:
    """Return the stage's own parallel calls, times those of each interleave that it is inside."""
    holders = [outer for outer, feeder in itertools.pairwise(root.path_to(stage)) if outer.inner is feeder]
    total = 1
    for each in (stage, *holders):
        asked = max(0, each.arguments.get("num_parallel_calls", 0))  # AUTOTUNE is negative.
        total *= asked or times[each].tuned_parallelism or 1
    return total


def _element_bytes(stage: TfStage, sizes: dict[TfStage, float], counts: dict[TfStage, float]) -> float | None:
    size = fixed_bytes(stage.dataset.element_spec) or sizes.get(stage)
    if size is None and (stage.traits.only_forwards or stage.traits.splits):
        return _element_bytes(stage.inputs[0], sizes, counts)
    if size is None and stage.kind in ("batch", "unbatch") and counts[stage]:
        size = _element_bytes(stage.inputs[0], sizes, counts)
        return size and size * counts[stage.inputs[0]] / counts[stage]
    return size
