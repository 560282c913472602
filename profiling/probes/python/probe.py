"""The probe for any data that Python yields, which each library's own probe extends."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

import psutil

from dsource.explain import source_line
from dsource.inputs import Inputs
from dsource.machine import usable_cores
from dsource.nest import Element
from dsource.pipeline.construction import constructed_at
from dsource.pipeline.kinds import Holds, Yields
from dsource.pipeline.lengths import examples_per_epoch
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.probes.base import Blame, InputTime, Pause, Probe, Remedy, dense_bytes
from dsource.profiling.probes.python.advice import (
    Slowness,
    how_to_pad,
    known_cure,
    less_work,
    more_iterators,
    wanted_workers,
)
from dsource.profiling.probes.python.attribution import (
    Sample,
    attribute,
    by_place,
    main_library_function,
    parts_of,
    weight,
)
from dsource.profiling.probes.python.recording import Recorder, Recording
from dsource.profiling.probes.sampling import WAITS_BELOW, computing_cause
from dsource.profiling.reports.profile import Cause, Choke, StageReport
from dsource.reading import BackgroundPass
from dsource.usercode import Line, library_of

# A process that keeps this many cores busy is not waiting: its threads queue for Python's lock or for a core.
_BUSY_CORES = 0.75
_MORE_THAN_ONE_CORE = 1.4
# Below this much work per example, most of a stage's time is the cost of being called.
_TINY_MS = 0.02
# The share of a pause that a line must take to be blamed for it.
_MOST_OF_A_PAUSE = 0.3
_FEWEST_SAMPLES = 20
# Taking a batch over from a worker costs about 0.3 ms, so workers gain nothing on one that is quicker than this.
_WORTH_A_WORKER_MS = 0.6
SET_UP_ONCE = "This runs before each epoch's first batch. Do it once, outside the epoch, and keep the result."


@dataclasses.dataclass(frozen=True)
class _Times:
    """The samples of the steady state, by stage."""

    samples: dict[PythonStage, list[Sample]]
    ms_per_second: float  # turns their seconds into milliseconds per batch
    seconds: float  # that they cover
    by_cpu: bool  # threads were taking turns, so the time that passed says little


class PythonProbe(Probe):
    """Stage times are the sampled shares of the time that a batch takes when nothing samples it.

    `inner` is the probe of a loader that this one wraps. It lends its stages and its advice, and reads nothing.
    """

    def __init__(self, inputs: Inputs, loader: PythonLoader, inner: "PythonProbe | None" = None) -> None:
        super().__init__(inputs)
        self.loader, self._inner = loader, inner
        self.root: PythonStage = loader.root
        if inner:
            feeders = (inner.root, *self.root.inputs)
            self.root = dataclasses.replace(self.root, kind="chained_generator", inputs=feeders)
            self.in_the_loader = inner.in_the_loader
        # For a stage whose code and call are both unknown or a library's.
        self._asked_at = constructed_at(inputs.source) or inputs.defined_at
        self._recording = Recording()
        self._samples: list[Sample] = []
        self._more_parallel: list[str] = []
        self._is_too_quick_for_workers = False

    def count_examples(self, observed: int | None) -> int | None:
        if self.loader.is_one_shot:
            return None
        if observed is not None:
            return observed
        return examples_per_epoch(self.loader.root)

    def blame(self, seconds: float, alone: InputTime) -> Blame:
        has_workers = any(stage.traits.holds is Holds.BUFFER for stage in self.root.walk())
        self._is_too_quick_for_workers = alone.ms < _WORTH_A_WORKER_MS and not has_workers
        settle = 0.0
        # Threads that fill a large buffer look busy for a while, whichever stage is the slowest.
        if any(stage.threads > 1 and "buffer_size" in stage.arguments for stage in self.root.walk()):
            settle = seconds / 2
        recorder = Recorder(self.loader, self.inputs.batches, seconds * 2 / 3)
        with BackgroundPass(recorder).running() as reading:
            self._recording = recorder.sample(reading, batches=2, settle=settle)
            size = dense_bytes(reading.latest) if reading.count else None
            computing: Cause = "cpu"
            may_hold_lock = alone.cores_busy < _MORE_THAN_ONE_CORE and not self.processes_of(self.root.trunk()[0])
            if may_hold_lock and reading.is_running:
                computing = computing_cause(self.loader.threads, seconds / 4)
        most_calls = max(map(self._parallelism, self.root.walk()))
        self._samples = attribute(self.root, self._recording, min(1.0, alone.cores_busy / most_calls))
        times = self._steady_times(alone)
        stages = list(self.root.walk())
        reports = [self._report(stage, stages, times) for stage in stages]
        reports[-1] = dataclasses.replace(reports[-1], bytes=size)
        worst = max(reports, key=lambda report: report.load_ms or 0.0)
        cause = self._cause(worst, times.samples[stages[worst.id]], times, alone) or computing
        return Blame(tuple(reports), self._choke(stages[worst.id], worst, times, cause))

    def processes_of(self, stage: PythonStage) -> int:
        """Return how many worker processes run the stage."""
        return max(each.processes for each in self.root.path_to(stage))

    def threads_of(self, stage: PythonStage) -> int:
        """Return how many threads run the stage in each process."""
        buffers = [later for later in self.root.downstream(stage) if later.traits.holds is Holds.BUFFER]
        return next((later.threads for later in buffers), 1)

    def _parallelism(self, stage: PythonStage) -> int:
        return max(1, self._owner_of(stage).processes_of(stage)) * self.threads_of(stage)

    def _owner_of(self, stage: PythonStage) -> "PythonProbe":
        if self._inner and self._inner.root.path_to(stage):
            return self._inner
        return self

    def _steady_times(self, alone: InputTime) -> _Times:
        recording = self._recording
        samples = [sample for sample in self._samples if not sample.is_paused]
        seconds = recording.seconds - recording.paused_seconds
        if alone.includes_start or len(samples) < _FEWEST_SAMPLES or seconds <= 0:
            samples, seconds = self._samples, recording.seconds
        by_stage = collections.defaultdict(list)
        by_process = collections.defaultdict(list)
        for sample in samples:
            by_stage[sample.stage].append(sample)
            by_process[sample.thread[0]].append(sample)
        busiest = max(by_process.values(), key=lambda group: weight(group, by_cpu=False), default=[])
        cores = weight(busiest, by_cpu=True) / seconds
        if by_process.keys() == {recording.reader[0]}:  # Then this is known without the sampler's disturbance.
            cores = alone.cores_busy
        has_threads = weight(busiest, by_cpu=False) > 1.5 * seconds
        by_cpu = has_threads and cores * self._crowding_of_process(busiest) >= _BUSY_CORES
        return _Times(by_stage, alone.ms / seconds, seconds, by_cpu)

    def _crowding(self, samples: list[Sample]) -> float:
        return self._recording.crowding(sample.thread[1] for sample in samples)

    def _crowding_of_process(self, samples: list[Sample]) -> float:
        """Return the threads' crowding as far as the load explains it, since threads that wake often queue often."""
        return min(self._crowding(samples), max(3.0, psutil.getloadavg()[0] / usable_cores()))

    def _report(self, stage: PythonStage, stages: list[PythonStage], times: _Times) -> StageReport:
        samples, later = times.samples[stage], self.root.downstream(stage)
        own_ms = weight(samples, by_cpu=times.by_cpu) * times.ms_per_second
        parallelism = self._parallelism(stage)
        if parallelism == 1 and samples:  # The user's code may have threads or a pool that the graph does not show.
            at_once = math.ceil(weight(samples, by_cpu=False) / times.seconds - 0.2)
            parallelism = max(1, min(at_once, len({sample.thread for sample in samples})))
        overlap = parallelism
        if stage.traits.holds is Holds.BUFFER:  # One thread takes all that is handed over.
            overlap = 1
        elif times.by_cpu:
            overlap = max(1, self.processes_of(stage))
        line = stage.line or self._asked_at
        function = stage.function.name if stage.function else stage.name
        return StageReport(
            id=stages.index(stage),
            feeds=stages.index(later[0]) if later else None,
            stage=stage.name,
            function=None if function == stage.name else function,
            file=line and line.file,
            line=line and line.number,
            source=line and source_line(*line),
            own_ms=own_ms,
            load_ms=own_ms / overlap,
            parallelism=parallelism,
            elements=_elements_per_batch(later),
        )

    def _cause(self, report: StageReport, samples: list[Sample], times: _Times, alone: InputTime) -> Cause | None:
        """Return the cause, or None if the stage computes."""
        if samples and not times.by_cpu and samples[0].stage.traits.holds is not Holds.BUFFER:
            wants_a_core = self._crowding(samples) * weight(samples, by_cpu=True) / (weight(samples, by_cpu=False) or 1)
            if report.parallelism == 1:  # A library may compute on threads of its own, while this one waits.
                cores_wanted = alone.cores_busy * self._crowding_of_process(samples)
                wants_a_core = max(wants_a_core, cores_wanted * (report.own_ms or 0) / alone.ms)
            if wants_a_core < WAITS_BELOW:
                return "io"
        elements = report.elements or 1
        if elements >= 4 and (report.own_ms or 0) / elements < _TINY_MS:
            return "overhead"
        return None

    def _choke(self, stage: PythonStage, report: StageReport, times: _Times, cause: Cause) -> Choke:
        """Blame the user's hottest line in the stage. If a library does most of its work, blame the call for it."""
        samples, by_cpu = times.samples[stage], times.by_cpu
        in_users_code = [sample for sample in samples if sample.line]
        line = None
        if weight(in_users_code, by_cpu=by_cpu) > weight(samples, by_cpu=by_cpu) / 3:
            hottest = by_place(in_users_code, by_cpu=by_cpu)[0]
            line, function = hottest[0].line, main_library_function(hottest, by_cpu=by_cpu)
        else:
            function = main_library_function([sample for sample in samples if not sample.line], by_cpu=by_cpu)
        source = line and source_line(*line)
        slow = Slowness(stage, cause, source or "", function or "")
        owner = self._owner_of(stage)
        self._more_parallel = [] if self._is_too_quick_for_workers else owner.parallel_advice(slow)
        advice = [*known_cure(slow), *self._more_parallel, *owner.cheaper_advice(slow)]
        choke = Choke.at(report, cause, parts_of(samples, by_cpu=by_cpu), tuple(advice[:3]))
        if line:
            return dataclasses.replace(choke, file=line.file, line=line.number, source=source)
        return dataclasses.replace(choke, function=function or choke.function)

    # The other wastes.

    def blame_epoch_start(self, pause: float) -> Pause:
        return self.blame_pause(self._recording, self._samples)

    def record_first_batch(self, batches: Iterable[Element]) -> tuple[Recording, list[Sample]]:
        recorder = Recorder(self.loader, batches, 0.0)
        with BackgroundPass(recorder).running() as reading:
            recording = recorder.sample(reading, batches=1)
        return recording, attribute(self.root, recording)

    def blame_pause(self, recording: Recording, samples: list[Sample]) -> Pause:
        """Return the user's line that takes most of the recorded pauses, or else the call that makes the loader."""
        paused = [sample for sample in samples if sample.is_paused and sample.line]
        for group in by_place(paused, by_cpu=False)[:1]:
            at_once = min(len({sample.thread for sample in group}), self._parallelism(group[0].stage))
            if weight(group, by_cpu=False) / at_once < _MOST_OF_A_PAUSE * recording.paused_seconds:
                break
            line = group[0].line
            steady = [sample for sample in self._samples if sample.line and not sample.is_paused]
            on_this_line = [sample for sample in steady if sample.line == line]
            if weight(on_this_line, by_cpu=False) > weight(steady, by_cpu=False) / 2:
                fix = "Each epoch makes many examples here before its first batch. Fill a smaller buffer, or only once."
                return Pause(line, fix, is_early_work=True)
            return Pause(line, self._owner_of(group[0].stage).start_advice(group[0].stage))
        workers = [stage for stage in self.root.walk() if stage.processes]
        return Pause(next(iter(workers), self.root).line, (self._inner or self).start_advice(None))

    def blame_shapes(self, lengths: Sequence[int]) -> Remedy:
        if self._inner:
            return self._inner.blame_shapes(lengths)
        stage = self.root.trunk()[0]
        for later in self.root.trunk():
            if later.defined_at and later.kind not in ("sampler", "filter"):
                stage = later
        return Remedy(self.shaping_line(stage), self.padding_advice(stage, lengths))

    def advise_overlap(self, advice: Sequence[str], *, competes: bool) -> tuple[str, ...]:
        if not competes and (self._is_too_quick_for_workers or self.loader.ready_made_name):
            return tuple(advice)
        fix = (self._inner or self).ahead_advice()
        self.read_ahead_advice = f"The data alone is fast enough, but is not ready in time. {fix}"
        return super().advise_overlap([idea for idea in advice if idea not in self._more_parallel], competes=competes)

    # What each library says in its own terms.

    def parallel_advice(self, slow: Slowness) -> list[str]:
        """Return how to run the slow stage on more threads or processes, if that would help."""
        count = wanted_workers(slow.cause, 1)
        running = {library_of(code.file) for stack in self._recording.stacks for code, _ in stack.frames}
        workers = {sample.thread for sample in self._samples} - {self._recording.reader}
        if "grain" in running and slow.cause == "gil":  # The threads that it starts by default only take turns.
            workers = {(process, thread) for process, thread in workers if process != self._recording.reader[0]}
        if count == 1 or workers or self._inner:
            return []
        return [more_iterators(slow.cause, count, running)]

    def cheaper_advice(self, slow: Slowness) -> list[str]:
        return less_work(slow)

    def ahead_advice(self) -> str:
        """Return how to make batches while the step runs."""
        return "Make the batches on a background thread, and hand them over in a queue.Queue(maxsize=4)."

    def start_advice(self, stage: PythonStage | None) -> str:
        """Return the fix for a pause before each epoch. `stage` holds the user's line that takes it, if one does."""
        if stage is None:
            return "Each epoch starts its iterator anew. Read all epochs through one iterator."
        return SET_UP_ONCE

    def shaping_line(self, stage: PythonStage) -> Line | None:
        return stage.defined_at or stage.line

    def padding_advice(self, stage: PythonStage, lengths: Sequence[int]) -> str:
        """Return how to pad to the next of `lengths`, or with none to the batch's longest example."""
        return how_to_pad(self.padding_place(stage), lengths)

    def padding_place(self, stage: PythonStage) -> str:
        return stage.function.name if stage.function else stage.name


def _elements_per_batch(later: list[PythonStage]) -> float | None:
    """Return how many elements the stages in `later` read for each batch, unless their data decides."""
    count = 1
    for stage in later:
        if stage.traits.batches and "batch_size" in stage.arguments:
            count *= stage.arguments["batch_size"]
        elif stage.traits.yields in (Yields.BATCHES, Yields.SOME, Yields.UNKNOWN) or stage.kind == "flat_map":
            return None
        if len(stage.inputs) > 1:
            return None
    return count
