"""Matching the iterators that run to the stages that the user wrote.

An iterator is named by its path from the consumer, such as `Iterator::Root::MapAndBatch::FlatMap[3]::TFRecord`.
An index marks a branch of a zip, or an inner dataset of an interleave.
"""

import re
from dataclasses import dataclass

import tensorflow as tf

from dsource.pipeline.tfdata.stage import TfStage

_NOT_STAGES = {"Iterator", "Root", "Model", "MaxIntraOpParallelism", "PrivateThreadPool"}
_FUSED = {"MapAndBatch": ("batch", "map"), "ShuffleAndRepeat": ("repeat", "shuffle")}
_NAMES = {
    "map": r"(Parallel)?Map(V2)?",
    "batch": r"(Parallel)?Batch(V2)?",
    "prefetch": "Prefetch",
    "shuffle": r"Shuffle(V\d)?",
    "filter": "(Parallel)?Filter",
    "flat_map": "FlatMap",
    "window": "Window",
}
_FUSIONS = ("noop_elimination", "map_fusion", "filter_fusion", "map_and_filter_fusion", "seq_interleave_prefetch")


@dataclass(frozen=True)
class Match:
    stages: tuple[TfStage, ...]  # two if they were fused, the downstream one first
    exact: bool  # False for an iterator that no stage stands for; its time goes to the nearest stage


def unfused(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return `dataset` without the optimizations that would make its iterators impossible to match."""
    options = tf.data.Options()
    for name in _FUSIONS:
        setattr(options.experimental_optimization, name, False)
    return dataset.with_options(options)


def match_iterator(root: TfStage, path: str) -> Match:
    """Return the stages that the iterator with this path runs."""
    found = Match((root,), exact=False)
    upcoming: TfStage | None = root
    for part in path.split("::"):
        name, _, index = part.rstrip("]").partition("[")
        while upcoming and upcoming.kind == "with_options":
            upcoming = upcoming.inputs[0]
        is_injected = name == "Prefetch" and not (upcoming and upcoming.kind == "prefetch")
        if name in _NOT_STAGES or is_injected:
            found = Match(found.stages, exact=False)
            continue
        stages = upcoming and _stages_named(name, upcoming)
        if not stages:
            return Match(found.stages[-1:], exact=False)
        found = Match(stages, exact=True)
        upcoming = _feeder(stages[-1], index)
    return found


def only_waits(path: str) -> bool:
    """Return whether the iterator's own thread does the work, so that a call to it is only a wait."""
    return bool(re.fullmatch(r"Prefetch|Parallel.*|MapAndBatch", path.rpartition("::")[2]))


def measured_element_bytes(root: TfStage, iterator: tf.data.Iterator) -> dict[TfStage, float]:
    """Return the mean size of each stage's elements, as the autotuner has counted. Empty if autotuning is off."""
    try:
        model = tf.data.experimental.get_model_proto(iterator)
    except (tf.errors.OpError, ValueError):
        return {}
    sizes = {}

    def visit(key: int, path: str) -> None:
        node = model.nodes[key]
        if not node.name.endswith("Impl"):  # A cache has two nodes here, and one step in a path.
            path += f"::{node.name}"
        match = match_iterator(root, path)
        if match.exact and node.num_elements:
            sizes[match.stages[0]] = node.bytes_produced / node.num_elements
        first_branch = len(node.inputs)
        if match.exact:
            first_branch = _unnumbered_inputs(match.stages[-1])
        for position, feeder in enumerate(node.inputs):
            if position < first_branch:
                visit(feeder, path)
            else:
                visit(feeder, f"{path}[{position - first_branch}]")

    if model.nodes:
        visit(min(model.nodes), "Iterator")
    return sizes


def _stages_named(name: str, stage: TfStage) -> tuple[TfStage, ...]:
    """Return `stage`, with its input if the two are fused, if an iterator of this name can be running it."""
    if name in _FUSED:
        pair = (stage, *stage.inputs[:1])
        if tuple(part.kind for part in pair) == _FUSED[name]:
            return pair
        return ()
    kind = next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, name)), None)
    if kind == stage.kind or (kind is None and stage.kind not in _NAMES):
        return (stage,)
    return ()


def _unnumbered_inputs(stage: TfStage) -> int:
    """Return how many of the stage's first inputs have no index in their paths."""
    if stage.kind in ("zip", "concatenate"):
        return 0
    return 1


def _feeder(stage: TfStage, index: str) -> TfStage | None:
    if index and stage.kind in ("flat_map", "interleave"):
        return stage.inner
    position = 0
    if index and stage.kind in ("zip", "concatenate", "sample_from_datasets"):
        position = int(index) + _unnumbered_inputs(stage)
    if position < len(stage.inputs):
        return stage.inputs[position]
    return None
