"""Why a stage is slow, and where inside it the time goes."""

import collections
import re

from dsource.pipeline.tfdata.functions import PYTHON_OPS
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.probes.callbacks import timed_one_at_a_time
from dsource.profiling.probes.python_probe import SHOWN_ABOVE, WAITS_BELOW, hot_lines, lock_share
from dsource.profiling.probes.work import Work
from dsource.profiling.reader import BackgroundReader
from dsource.profiling.reports.profile import Cause, Part

READING_OPS = frozenset({"ReadFile", "MatchingFiles", "WriteFile"})
# Kinds whose iterators only compute. Any other, known or not, may be waiting for a file or a server.
_NEVER_WAIT = frozenset(
    {
        *("from_tensor_slices", "from_tensors", "range", "batch", "padded_batch", "unbatch", "rebatch", "zip"),
        *("shuffle", "repeat", "take", "skip", "shard", "prefetch", "concatenate", "window", "map", "filter"),
    }
)
# Below this much work per element, most of a stage's time is the cost of being called.
_TINY_MS = 0.05
_PROBE_SECONDS = 0.25


def python_share(work: Work) -> float:
    """The share of the stage's time that is spent in Python callbacks."""
    in_python = sum(time for (_, op), time in work.ops.items() if op in PYTHON_OPS)
    return in_python / (work.time or 1)


def may_wait(stage: Stage, work: Work) -> bool:
    ops = work.ops
    if sum(ops.values()) > work.call_time:
        return sum(time for (_, op), time in ops.items() if op in READING_OPS) > sum(ops.values()) / 2
    return stage.kind not in _NEVER_WAIT


def native_cause(stage: Stage, work: Work, *, ms_per_call: float, off_cpu_share: float) -> Cause:
    """`off_cpu_share` is how much of this stage's time the process's CPU time cannot account for."""
    if may_wait(stage, work) and off_cpu_share > 1 - WAITS_BELOW and ms_per_call > _TINY_MS:
        return "io"
    mostly_in_ops = sum(work.ops.values()) > work.time / 2 or not work.runs
    return "overhead" if ms_per_call < (_TINY_MS if mostly_in_ops else 3 * _TINY_MS) else "cpu"


def probe_python(root: Stage, stage: Stage, reader: BackgroundReader) -> tuple[Cause, tuple[Part, ...]] | None:
    """Watch the stage's callbacks while `reader` runs the pipeline. None if they do not run meanwhile."""
    everything = {token for each in root.walk() if each.function for token in each.function.python_tokens}
    # An inner stage may come from a second trace, whose callbacks never run; then its outer stage's stand in.
    candidates = (set(each.function.python_tokens) for each in reversed(root.path_to(stage)) if each.function)
    tokens = next((tokens for tokens in candidates if tokens & everything), set())
    with timed_one_at_a_time(tokens, everything) as calls:
        reader.wait(_PROBE_SECONDS)
        reader.wait_until(lambda: calls.count > 0 or not calls.threads)
        count, seconds, cpu_seconds = calls.count, calls.seconds, calls.cpu_seconds
        if not count:
            return None
        parts = hot_lines(calls.threads.copy, _PROBE_SECONDS)
        if seconds / count * 1000 < _TINY_MS:
            return "overhead", parts
        if cpu_seconds < WAITS_BELOW * seconds:
            return "io", parts
        share = lock_share(calls.threads.copy, _PROBE_SECONDS)
    return "cpu" if share is not None and share < 0.5 else "gil", parts


def op_parts(stage: Stage, work: Work) -> tuple[Part, ...]:
    """The function's time by Keras layer, and by op outside layers."""
    layers = stage.function.layer_scopes if stage.function else []
    times: collections.Counter[tuple[bool, str]] = collections.Counter()
    for (name, op), time in work.ops.items():
        scope = next((scope for scope in layers if f"/{scope}/" in f"/{name}"), None)
        # Keras numbers a layer's scope again for each call.
        times[(True, re.sub(r"_\d+$", "", scope.rpartition("/")[2])) if scope else (False, op)] += time
    return tuple(
        Part(kind="layer" if is_layer else "op", name=name, share=time / times.total())
        for (is_layer, name), time in times.most_common(5)
        if time / times.total() >= SHOWN_ABOVE
    )
