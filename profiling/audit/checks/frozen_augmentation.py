"""Randomness that is the same every epoch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import augmentation, ordering, tree
from dsource.profiling.audit.labels import class_values
from dsource.profiling.audit.ordering import Order
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, located, named, out_of, tree_check
from dsource.profiling.tfdata import randomness

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.retrace import BakedDraws
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.epoch import Epoch
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.pipeline import Pipeline

_AFTER_THE_CACHE = "Cache what is the same in every epoch, and augment after the cache: `ds.cache().map(augment)`."
_FRESH_SEEDS = (
    "Shuffle before this map, use Keras' random layers, or give stateless ops seeds from "
    "`tf.data.Dataset.random(seed, rerandomize_each_iteration=True)`."
)


@tree_check("frozen-augmentation")
def in_tree(root: Stage, mode: str) -> Iterator[Fault]:
    if mode == "train":
        yield from _frozen(root, {stage: "" for stage in augmentation.maps(root) if augmentation.augments(stage)})
        baked = augmentation.draws_when_traced(root)
        yield from (_baked(stage, draws) for stage, draws in baked.items() if draws.differ)


@check("frozen-augmentation")
def frozen_augmentation(evidence: Evidence) -> Outcomes:
    pipeline = evidence.train.pipeline
    if pipeline is None:
        yield CannotTell("the data is not a tf.data pipeline, so frozen augmentation looks like no augmentation")
        return
    root = pipeline.root
    tried = {
        stage: f" (given the same input twice, it changed {out_of(seen.changed, seen.tried)})" if seen else ""
        for stage, seen in pipeline.varying.items()
    }
    faults = list(_frozen(root, tried))
    for stage, draws in pipeline.baked.items():
        if draws.differ or not _is_fixed_transform(stage, evidence):
            faults.append(_baked(stage, draws))
    yield from faults
    if evidence.train.epochs and not evidence.train.endless:
        blamed = {fault.stage for fault in faults}
        yield from _cached_generators(pipeline)
        for stage in tree.stages(root, "map"):
            restarts = stage in tried and randomness.restarts_draws(stage) and not tree.cache_after(root, stage)
            seeded = augmentation.augments_from_seed(stage) and not _is_fixed_transform(stage, evidence)
            if stage not in blamed and ((restarts and ordering.order_of(root, stage) is Order.UNKNOWN) or seeded):
                yield from _repeats_itself(pipeline, stage)


def _frozen(root: Stage, augmenters: dict[Stage, str]) -> Iterator[Fault]:
    for stage, tried in augmenters.items():
        if cache := tree.cache_after(root, stage):
            count = f"{cache.length:,} " if cache.length > 0 else ""
            yield Fault(
                f"{named(stage)} is random{tried}, but the {located(cache)} stores its first {count}results and "
                "replays them in every epoch.",
                _AFTER_THE_CACHE,
                stage,
            )
        elif randomness.restarts_draws(stage) and _meets_the_same_draws(root, stage):
            yield Fault(
                f"{named(stage)} is random{tried}, but a seed (its own, or that of tf.random.set_seed or "
                "keras.utils.set_random_seed) restarts its draws in every epoch. Its input comes in a fixed order, so "
                "each example gets the same draw every time.",
                _FRESH_SEEDS,
                stage,
            )


def _meets_the_same_draws(root: Stage, stage: Stage) -> bool:
    """Under `repeat` the draws go on from pass to pass."""
    inside = stage not in list(root.walk())
    return not inside and not any(tree.stages(root, "repeat")) and ordering.order_of(root, stage) is Order.FIXED


def _baked(stage: Stage, draws: BakedDraws) -> Fault:
    seen = f" Tracing it {draws.traces} times gave different graphs." if draws.differ else ""
    return Fault(
        f"{named(stage)} draws from NumPy or `random` once, when it is traced, so all examples in all epochs get "
        f"that 1 draw.{seen}",
        "Draw with `tf.random` ops or Keras' random layers, or wrap the NumPy code in `tf.numpy_function`. "
        "Make a table that is meant to be constant outside the function.",
        stage,
    )


def _is_fixed_transform(stage: Stage, evidence: Evidence) -> bool:
    """A seeded projection or permutation is preprocessing, which eval applies too."""
    from dsource.pipeline.tfdata.retrace import fingerprint

    assert stage.function
    if evidence.eval and evidence.eval.root:
        twins = (other.function for other in evidence.eval.root.walk() if other.function)
        return any(fingerprint(twin) == fingerprint(stage.function) for twin in twins)
    return any(name in op for op in stage.function.op_types for name in ("MatMul", "Einsum", "Gather", "Conv"))


def _repeats_itself(pipeline: Pipeline, stage: Stage) -> Iterator[Fault]:
    cache = tree.cache_after(pipeline.root, stage)
    first = pipeline.read_at(stage)
    second = first and pipeline.read_at(stage, None if first.complete else first.count)
    if not (first and second and second.count):
        return
    if np.isin(second.keys, first.keys).all() and not _changes_nothing(stage, pipeline, first):
        yield Fault(
            f"{named(stage)} is random, but gets the same seeds in every epoch: all {second.count:,} results of a "
            "second epoch had come in the first.",
            _FRESH_SEEDS,
            stage,
        )
    elif cache:
        yield Fault(
            f"{named(stage)} gets new seeds in each epoch, but the {located(cache)} replays its first results.",
            _AFTER_THE_CACHE,
            stage,
        )


def _changes_nothing(stage: Stage, pipeline: Pipeline, output: Epoch) -> bool:
    """Whether the map returns its input, as augmentation that is switched off does."""
    before = pipeline.read_at(stage.inputs[0], output.count)
    return bool(before and np.isin(output.keys, before.keys).all())


def _cached_generators(pipeline: Pipeline) -> Iterator[Fault]:
    """A generator that gives the same labels with other features each time is augmenting."""
    for stage in tree.stages(pipeline.root, "flat_map"):
        if stage.inner and stage.inner.kind == "generator" and (cache := tree.cache_after(pipeline.root, stage)):
            first = pipeline.read_at(stage)
            second = first and pipeline.read_at(stage, None if first.complete else first.count)
            if first and second and second.count and _same_labels(first, second):
                changed = int(np.sum(~np.isin(second.keys, first.keys)))
                if changed > 0.05 * second.count:
                    yield Fault(
                        f"{named(stage)} is random ({out_of(changed, second.count)} examples differed in a second "
                        f"pass), but the {located(cache)} replays its first pass in every epoch.",
                        "Remove the cache, or move the augmentation out of the generator into a map after the cache.",
                        stage,
                    )


def _same_labels(first: Epoch, second: Epoch) -> bool:
    def labels(epoch: Epoch) -> Iterable[np.ndarray]:
        for column in epoch.of_role("labels"):
            values = column["low"] if (classes := class_values(column)) is None else classes
            yield np.sort(values) if first.complete else values

    return bool(first.of_role("labels")) and all(map(np.array_equal, labels(first), labels(second)))
