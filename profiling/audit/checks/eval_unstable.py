"""Eval data that is augmented, changes between epochs, or loses examples to `drop_remainder`."""

import math
from collections.abc import Iterator

import numpy as np

from dsource.elements import is_a
from dsource.pipeline.lengths import batching, finite_length
from dsource.pipeline.randomness import shuffles
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.checks.split_leak import moving_split
from dsource.profiling.audit.epoch import Column
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.pipeline import Pipeline, maps, named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check, effect_of, graph_check, out_of

_TRAIN_ONLY = "Augment only the train mode; call Keras' random layers with training=False elsewhere."


@graph_check("eval-unstable")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    if mode == "eval":
        yield from _augmented(pipeline)
        batch = _dropping(pipeline.root)
        if batch and (count := finite_length(batch.inputs[0])):
            yield from _dropped(batch, count, batch.arguments["batch_size"])


@check("eval-unstable", follows_from=("source-mutated",))
def eval_unstable(evidence: Evidence) -> Outcomes:
    data = evidence.eval
    if data is None:
        yield CannotTell(evidence.no_eval)
        return
    yield APPLIED
    faults = list(_augmented(data.pipeline))
    for stage, draws in data.pipeline.baked.items():
        if draws.differ:
            faults.append(_altered(stage, ", which NumPy or `random` drew when it was traced"))
    yield from faults
    if moving_split(evidence):
        yield effect_of("split-leak")
    elif not faults:
        yield from _changes(data)
    yield from _lost(data)


def _augmented(pipeline: Pipeline) -> Iterator[Fault]:
    for stage, variation in pipeline.varying.items():
        yield _altered(stage, f": {variation}" if variation else "")


def _altered(stage: Stage, evidence: str) -> Fault:
    return Fault(f"{named(stage)} alters the eval data with random numbers{evidence}.", _TRAIN_ONLY, stage, "eval")


def _changes(data: ModeData) -> Outcomes:
    if data.distortion or data.used_up:
        yield CannotTell(data.distortion or "the eval data can be read only once")
        return
    if len(data.epochs) < 2:
        yield CannotTell("the eval data is endless, so it has no second epoch to compare")
        return
    first, second = data.epochs
    changed = second.count_absent_from(first)
    if changed <= 0.02 * second.count:
        return
    seeded = [stage for stage in maps(data.root) if data.pipeline.augments_from_seed(stage)]
    if not seeded:
        in_order = all(map(_same_values, first.of_role("labels"), second.of_role("labels")))
        is_shuffled = not in_order or shuffles(data.root)
        # Padding or scaling by batch makes an example depend on its neighbours, which a shuffle changes.
        is_padded = not in_order and any(len(column.forms) > 1 for column in first.columns.values())
        if is_shuffled and (is_padded or _loads_the_same_examples(data)):
            return
        if not first.complete and (is_shuffled or not first.of_role("labels")):
            yield CannotTell("the eval data is shuffled, and was read only in part")
            return
    yield Fault(
        f"{out_of(changed, second.count)} eval examples of a second epoch had not come in the first.",
        "Evaluate on the same examples each time: no augmentation, and no reshuffling before `take` or `skip`.",
        next(iter(seeded or shuffles(data.root)), data.root),
        "eval",
    )


def _same_values(one: Column, other: Column) -> bool:
    return all(np.array_equal(one[measure], other[measure]) for measure in ("low", "argmax", "text"))


def _loads_the_same_examples(data: ModeData) -> bool:
    variant = data.unprocessed
    return variant is not None and not variant.epochs[-1].count_absent_from(variant.epochs[0])


def _lost(data: ModeData) -> Outcomes:
    batch = _dropping(data.root)
    if batch and (data.batched or data.unread):
        length = data.pipeline.length(batch.inputs[0]).exact
        if length is None:
            yield CannotTell("the eval data is too long to count what drop_remainder loses")
        elif length < math.inf:
            yield from _dropped(batch, int(length), batch.arguments["batch_size"])
    elif data.epochs and data.first.complete and data.batched and len(set(data.first.batch_sizes)) == 1:
        size, count = data.first.batch_sizes[0], data.declared_length
        if count is None and not (data.inputs.is_bare or data.pipeline.shows_stages or data.used_up):
            count = data.count_single_examples(most=data.first.count + size)
        if count is not None and 0 < count - data.first.count < size:
            yield from _dropped(None, count, size)


def _dropping(root: Stage) -> Stage | None:
    batch = batching(root)
    if batch and batch.arguments.get("drop_remainder") and "batch_size" in batch.arguments:
        return batch
    return None


def _dropped(batch: Stage | None, count: int, size: int) -> Iterator[Fault]:
    if count % size:
        message = f"{out_of(count % size, count)} eval examples are never scored: they do not fill a batch of {size:,}."
        option = "drop_remainder"
        if batch and is_a(batch.dataset, "torch", "DataLoader"):
            option = "drop_last"
        yield Fault(message, f"Keep the last, short batch in eval: {option}=False.", batch, "eval")
