"""Eval data that is augmented, changes between epochs, or loses examples to `drop_remainder`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import augmentation, ordering, tree
from dsource.profiling.audit.checks.split_leak import moving_split
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, named, out_of, tree_check

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.epoch import Epoch
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData

_TRAIN_ONLY = "Augment only the train mode; call Keras' random layers with training=False elsewhere."
_KEEP_ALL = "Keep the last, short batch in eval: drop_remainder=False."


@tree_check("eval-unstable")
def in_tree(root: Stage, mode: str) -> Iterator[Fault]:
    if mode == "eval":
        yield from (_augmented(stage, "") for stage in augmentation.maps(root) if augmentation.augments(stage))
        if (batch := _dropping(root)) and batch.inputs[0].length > 0:
            yield from _dropped(batch, batch.inputs[0].length, batch.arguments["batch_size"])


@check("eval-unstable")
def eval_unstable(evidence: Evidence) -> Outcomes:
    data = evidence.eval
    if data is None:
        yield CannotTell(evidence.no_eval)
        return
    faults = []
    if data.pipeline:
        for stage, seen in data.pipeline.varying.items():
            tried = f": given the same input twice, it changed {out_of(seen.changed, seen.tried)}" if seen else ""
            faults.append(_augmented(stage, tried))
        baked = [stage for stage, draws in data.pipeline.baked.items() if draws.differ]
        faults += [_augmented(stage, ", which NumPy or `random` drew when it was traced") for stage in baked]
    yield from faults
    if not faults and not moving_split(evidence):
        yield from _changes(data)
    yield from _lost(data)


def _augmented(stage: Stage, evidence: str) -> Fault:
    return Fault(f"{named(stage)} alters the eval data with random numbers{evidence}.", _TRAIN_ONLY, stage, "eval")


def _changes(data: ModeData) -> Outcomes:
    if data.unread or data.distortion or data.used_up:
        yield CannotTell(data.unread or data.distortion or "the eval data can be read only once")
        return
    if len(data.epochs) < 2:
        return
    first, second = data.epochs
    changed = _new_in(second, first)
    if changed <= 0.02 * second.count:
        return
    labels = zip(first.of_role("labels"), second.of_role("labels"), strict=False)
    in_order = all(np.array_equal(one[key], other[key]) for one, other in labels for key in ("low", "argmax", "text"))
    seeded = [s for s in augmentation.maps(data.root) if augmentation.augments_from_seed(s)] if data.root else []
    # Padding or scaling by batch makes an example depend on its neighbours, which a shuffle changes.
    same_examples = data.raw and not _new_in(data.raw.epochs[-1], data.raw.epochs[0])
    padded = not in_order and any(len(column.forms) > 1 for column in first.columns.values())
    shuffled = not in_order or (data.root and ordering.shuffles(data.root))
    if not seeded and shuffled and (same_examples or padded):
        return
    if not seeded and not first.complete and (shuffled or not first.of_role("labels")):
        yield CannotTell("the eval data is shuffled, and was read only in part")
        return
    shuffles = ordering.shuffles(data.root) if data.root else []
    yield Fault(
        f"{out_of(changed, second.count)} eval examples of a second epoch had not come in the first.",
        "Evaluate on the same examples each time: no augmentation, and no reshuffling before `take` or `skip`.",
        next(iter(seeded or shuffles), data.root),
        "eval",
    )


def _new_in(second: Epoch, first: Epoch) -> int:
    return int(np.sum(~np.isin(second.keys, first.keys)))


def _lost(data: ModeData) -> Outcomes:
    if data.pipeline and (batch := _dropping(data.pipeline.root)) and (data.batched or data.unread):
        length, exact = data.pipeline.forecaster.length(batch.inputs[0])
        if not exact:
            yield CannotTell("the eval data is too long to count what drop_remainder loses")
        elif length < np.inf:
            yield from _dropped(batch, int(length), batch.arguments["batch_size"])
    elif data.epochs and data.first.complete and data.batched and len(set(data.first.batch_sizes)) == 1:
        size, count = data.first.batch_sizes[0], data.declared_length
        if count is None and not (data.is_bare or data.root or data.used_up):
            unbatched = data.source.get_inputs(data.source_mode, None)
            count = data.reader.read(unbatched, batched=False, most=data.first.count + size).count
        if count is not None and 0 < count - data.first.count < size:
            yield from _dropped(None, count, size)


def _dropping(root: Stage) -> Stage | None:
    batch = tree.batching(root)
    return batch if batch and batch.arguments.get("drop_remainder") and "batch_size" in batch.arguments else None


def _dropped(batch: Stage | None, count: int, size: int) -> Iterator[Fault]:
    if count % size:
        message = f"{out_of(count % size, count)} eval examples are never scored: they do not fill a batch of {size:,}."
        yield Fault(message, _KEEP_ALL, batch, "eval")
