"""From sampled stacks to the time of stages, of the user's lines and of libraries' functions."""

import collections
import dataclasses
import functools
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsource.explain import source_line
from dsource.pipeline.kinds import Holds
from dsource.pipeline.python.stacks import Stack
from dsource.pipeline.python.stage import Code, PythonStage
from dsource.profiling.probes.python.recording import Recording
from dsource.profiling.probes.sampling import SHOWN_ABOVE
from dsource.profiling.reports.profile import Part
from dsource.usercode import Line, is_users_file, library_of

_SYNCHRONIZING = {"threading.py", "queue.py", "multiprocessing", "futures"}
_PLUMBING = ("python", "dsource", None)
_TAKES_LOCK = re.compile(r"^\s*with [\w.]*(lock|mutex):", re.IGNORECASE)
_MOST_PARTS = 5


@dataclass(frozen=True)
class Sample:
    """What a thread did since it was last seen, taken to be what it does now."""

    stage: PythonStage
    line: Line | None  # the user's innermost
    library_function: str | None  # that the line calls, or else the one that does the work; `package.function`
    thread: tuple[int, int]  # after its process
    seconds: float
    cpu_seconds: float
    is_paused: bool  # the reader waits for an epoch to start or end
    waits_for_thread: bool


def attribute(root: PythonStage, recording: Recording, usual_cpu_share: float = 1.0) -> list[Sample]:
    """Return the samples that show work. `usual_cpu_share` stands in where threads have no CPU clock."""
    owners = collections.defaultdict(list)
    for stage in _from_last_to_first(root):
        for code in stage.code:
            owners[code].append(stage)
    source = root.trunk()[0]
    samples = []
    latest: dict[tuple[int, int], Stack] = {}
    last_work: dict[tuple[int, int], Sample] = {}
    for stack in recording.stacks:
        thread = (stack.process, stack.thread)
        before, latest[thread] = latest.get(thread), stack
        if before is None or not stack.frames or before.time < recording.gap[1] <= stack.time:
            continue
        line, found = stack.user_line, _stage_of(stack, owners)
        if not (found or line or thread == recording.reader):
            continue
        stage = found or (source if line else root)
        seconds = stack.time - before.time
        cpu_seconds = seconds * usual_cpu_share
        if stack.cpu is not None and before.cpu is not None:
            cpu_seconds = min(seconds, max(0.0, stack.cpu - before.cpu))
        if line is None and _waits_for_lock(stack):
            # The CPU time that it used before it got there belongs to the work that it was last seen doing.
            if thread in last_work:
                samples.append(dataclasses.replace(last_work[thread], seconds=cpu_seconds, cpu_seconds=cpu_seconds))
            continue
        waits, hands_over = _waits_for_thread(stack), stage.traits.holds is Holds.BUFFER
        if any(code.file.endswith("resource_sharer.py") for code, _ in stack.frames):
            waits = False  # It fetches the shared memory of a batch that is ready.
        elif line is None and (waits or hands_over):
            # A library that hands batches over mostly waits, so only its computing is work.
            if Path(stack.frames[0][0].file).name in ("threading.py", "selectors.py") or stack.cpu is None:
                continue
            seconds, waits = cpu_seconds, False
        # The user's only code in a stage of workers is what sets them up, and a late one may outlast the pause.
        is_set_up = bool(line and stage.processes and stack.process != recording.reader[0])
        is_paused = is_set_up or recording.is_paused_at(stack.time)
        samples.append(Sample(stage, line, _library_function(stack), thread, seconds, cpu_seconds, is_paused, waits))
        last_work[thread] = samples[-1]
    paused = [sample for sample in samples if sample.is_paused]
    steady = [sample for sample in samples if not sample.is_paused]
    return _without_waits_for_own_threads(paused) + _without_waits_for_own_threads(steady)


def _from_last_to_first(root: PythonStage) -> list[PythonStage]:
    stages = [root]
    for stage in stages:
        stages.extend(stage.inputs)
    return stages


def _stage_of(stack: Stack, owners: dict[Code, list[PythonStage]]) -> PythonStage | None:
    """Return the innermost stage. Where stages share their code, each further call of it is the next one upstream."""
    stage = None
    calls: collections.Counter[Code] = collections.Counter()
    for code, _ in reversed(stack.frames):
        candidates = owners.get(code)
        if candidates:
            if stage not in candidates or calls[code]:
                stage = candidates[min(calls[code], len(candidates) - 1)]
            calls[code] += 1
    return stage


def _waits_for_thread(stack: Stack) -> bool:
    for code, _ in stack.frames:
        if not code.file.endswith("selectors.py"):  # Whoever uses it decides whether this is a socket or a worker.
            return _is_synchronizing(code.file)
    return False


def _waits_for_lock(stack: Stack) -> bool:
    """A lock has no frame of its own, so only the text of the line that takes it shows the wait."""
    code, number = stack.frames[0]
    return bool(_TAKES_LOCK.search(linecache.getline(code.file, number)))


@functools.cache
def _is_synchronizing(file: str) -> bool:
    return library_of(file) == "python" and not _SYNCHRONIZING.isdisjoint(Path(file).parts[-2:])


def _library_function(stack: Stack) -> str | None:
    """Return the function that the user's line calls. With no such line, it is the innermost public one."""
    called: list[Code] = []
    for code, _ in stack.frames:
        if is_users_file(code.file):
            called.reverse()
            break
        if library_of(code.file) not in _PLUMBING and "<" not in code.name:
            called.append(code)
    public = [code for code in called if not code.name.rpartition(".")[2].startswith("_") or code.name.endswith("__")]
    if not called:
        return None
    code = (public or called)[0]
    return f"{library_of(code.file)}.{code.name}"


def _without_waits_for_own_threads(samples: list[Sample]) -> list[Sample]:
    """Drop the user's waits for a queue or a pool, if the user's code is seen working at its other end."""
    waiting: dict[tuple[int, int], float] = collections.defaultdict(float)
    working: dict[tuple[int, int], float] = collections.defaultdict(float)
    for sample in samples:
        if sample.waits_for_thread:
            waiting[sample.thread] += sample.seconds
        elif sample.line:
            working[sample.thread] += sample.seconds
    elsewhere = sum(seconds for thread, seconds in working.items() if seconds > waiting[thread])
    longest_wait = max(waiting.values(), default=0.0)
    if elsewhere < longest_wait / 4:
        return samples
    return [each for each in samples if not each.waits_for_thread or working[each.thread] > waiting[each.thread]]


def weight(samples: Iterable[Sample], *, by_cpu: bool) -> float:
    if by_cpu:
        return sum(sample.cpu_seconds for sample in samples)
    return sum(sample.seconds for sample in samples)


def by_place(samples: Sequence[Sample], *, by_cpu: bool) -> list[list[Sample]]:
    """Return the samples in groups, heaviest first: one for each user's line, and for each function outside them."""
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[sample.line or sample.library_function].append(sample)
    return sorted(groups.values(), key=lambda group: -weight(group, by_cpu=by_cpu))


def parts_of(samples: Sequence[Sample], *, by_cpu: bool) -> tuple[Part, ...]:
    """Return the lines and functions that take most of these samples' time."""
    parts = []
    total = weight(samples, by_cpu=by_cpu) or 1.0
    for group in by_place(samples, by_cpu=by_cpu):
        line, function, share = group[0].line, group[0].library_function, weight(group, by_cpu=by_cpu) / total
        if share < SHOWN_ABOVE:
            break
        if line:
            text = source_line(*line) or f"line {line.number}"
            parts.append(Part(kind="line", name=text, share=share, file=line.file, line=line.number))
        elif function:
            parts.append(Part(kind="op", name=function, share=share))
    return tuple(parts[:_MOST_PARTS])


def main_library_function(samples: Sequence[Sample], *, by_cpu: bool) -> str | None:
    """Return the library's function that takes most of these samples' time, if libraries take most of it."""
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[sample.library_function].append(sample)
    outside = weight(groups.pop(None, []), by_cpu=by_cpu)
    if not groups or outside > weight(samples, by_cpu=by_cpu) / 2:
        return None
    return max(groups, key=lambda function: weight(groups[function], by_cpu=by_cpu))
