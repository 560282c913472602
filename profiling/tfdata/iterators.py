"""Matching the iterators that run to the stages that the user wrote.

An iterator is named by its path from the consumer, such as `Iterator::Root::MapAndBatch::FlatMap[3]::TFRecord`.
An index marks a branch of a zip, or an inner dataset of an interleave.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.profiling.tfdata.stage import Stage

_NOT_STAGES = {"Iterator", "Root", "Model", "MaxIntraOpParallelism", "PrivateThreadPool"}
_FUSED = {"MapAndBatch": ("batch", "map"), "ShuffleAndRepeat": ("repeat", "shuffle")}
_KINDS = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "map": r"(Parallel)?Map(V2)?",
        "batch": r"(Parallel)?Batch(V2)?",
        "prefetch": "Prefetch",
        "shuffle": r"Shuffle(V\d)?",
        "filter": "(Parallel)?Filter",
        "flat_map": "FlatMap",
        "window": "Window",
    }.items()
}
_BRANCHING = {"zip": 0, "concatenate": 0, "sample_from_datasets": 1}
_WORKS_IN_BACKGROUND = re.compile(r"Prefetch|Parallel.*|MapAndBatch")


@dataclass(frozen=True)
class Match:
    stages: tuple[Stage, ...]  # two if they were fused, the downstream one first
    exact: bool  # False for an iterator that no stage stands for; its time goes to the nearest stage


def unfused(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """`dataset` without the optimizations that would make its iterators impossible to match."""
    options = tf.data.Options()
    for name in ("noop_elimination", "map_fusion", "filter_fusion", "map_and_filter_fusion", "seq_interleave_prefetch"):
        setattr(options.experimental_optimization, name, False)
    return dataset.with_options(options)


def match_iterator(root: Stage, path: str) -> Match:
    found = Match((root,), exact=False)
    upcoming: Stage | None = root
    for part in path.split("::"):
        name, _, index = part.rstrip("]").partition("[")
        while upcoming and upcoming.kind == "with_options":
            upcoming = upcoming.inputs[0]
        is_injected = name == "Prefetch" and not (upcoming and upcoming.kind == "prefetch")
        if name in _NOT_STAGES or is_injected:
            found = Match(found.stages, exact=False)
            continue
        stages = _stages_of(name, upcoming) if upcoming else ()
        if not stages:
            return Match(found.stages[-1:], exact=False)
        found, upcoming = Match(stages, exact=True), _feeder(stages[-1], index)
    return found


def only_waits(path: str) -> bool:
    """Whether the iterator's own thread does the work, so that a call to it is only a wait."""
    return bool(_WORKS_IN_BACKGROUND.fullmatch(path.rpartition("::")[2]))


def element_bytes(root: Stage, iterator: Any) -> dict[Stage, float]:
    """The mean size of each stage's elements, as the autotuner has counted. Empty if autotuning is off."""
    try:
        model = tf.data.experimental.get_model_proto(iterator)
    except (tf.errors.OpError, ValueError):
        return {}

    def visit(key: int, prefix: str) -> Iterator[tuple[Stage, float]]:
        node = model.nodes[key]
        # A cache has two nodes here, and one step in a path.
        path = prefix if node.name.endswith("Impl") else f"{prefix}::{node.name}"
        match = match_iterator(root, path)
        if match.exact and node.num_elements:
            yield match.stages[0], node.bytes_produced / node.num_elements
        first_branch = _BRANCHING.get(match.stages[-1].kind, 1) if match.exact else len(node.inputs)
        for position, feeder in enumerate(node.inputs):
            yield from visit(feeder, path + (f"[{position - first_branch}]" if position >= first_branch else ""))

    return dict(visit(min(model.nodes), "Iterator")) if model.nodes else {}


def _stages_of(name: str, stage: Stage) -> tuple[Stage, ...]:
    if name in _FUSED:
        pair = (stage, *stage.inputs[:1])
        return pair if tuple(part.kind for part in pair) == _FUSED[name] else ()
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(name)), None)
    return (stage,) if kind == stage.kind or (kind is None and stage.kind not in _KINDS) else ()


def _feeder(stage: Stage, index: str) -> Stage | None:
    position = 0
    if index and stage.kind in ("flat_map", "interleave"):
        return stage.inner
    if index and stage.kind in _BRANCHING:
        position = int(index) + _BRANCHING[stage.kind]
    return stage.inputs[position] if position < len(stage.inputs) else None
