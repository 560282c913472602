"""Where a shuffle comes before the work and cannot be moved, as in Keras' loaders: cache, then shuffle again."""

import dataclasses
import math
from collections.abc import Iterator

from dsource.pipeline.lengths import yields_batches
from dsource.pipeline.randomness import may_be_repeatable, reshuffles
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites.cache import fitting_bytes, purity_caveat, uncached
from dsource.units import format_bytes


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    if situation.settings.epochs > 1 and situation.considers("reorder"):
        for stage in plan.stages():
            if reshuffles(stage) and _keeps_the_examples(plan, stage):
                yield stage.key, _variants(plan, stage, situation)


def _keeps_the_examples(plan: PlanStage, shuffle: PlanStage) -> bool:
    """Return whether every epoch is one pass over the same examples, whatever order the shuffle gives them."""
    earlier, later = shuffle.inputs[0].stages(), plan.after(shuffle)
    if any(stage.kind == "repeat" or stage.traits.stores for stage in (*earlier, *later)):
        return False
    return (
        all(may_be_repeatable(stage) and yields_batches(stage) is None for stage in earlier)
        # Stages such as zip and take pair or choose elements by their position.
        and all(stage.traits.treats_elements_apart or stage.traits.batches for stage in later)
        and all(len(stage.inputs) == 1 for stage in later)
        and not plan.skips_errors_after(shuffle)
    )


def _variants(plan: PlanStage, shuffle: PlanStage, situation: Situation) -> Iterator[Proposal]:
    cacheable = []
    for stage in plan.after(shuffle):
        if stage.traits.batches or not (stage.kind == "shuffle" or may_be_repeatable(stage)):
            break
        cacheable.append(stage)
    if cacheable and cacheable[0].kind == "map" and plan.can_edit(cacheable[0]) and plan.can_edit(shuffle):
        return  # The `cache` rewrite moves these maps ahead of the shuffle, which keeps the order.
    for stage in reversed(cacheable):
        loader_batch = _batch_of_loader(plan, stage)
        can_go_here = stage.kind != "prefetch" and (loader_batch or plan.can_follow(stage))
        if can_go_here and situation.matters(uncached(stage)):
            size = fitting_bytes(plan, stage, situation)
            if size is not None:
                yield _proposal(plan, stage, loader_batch, size, math.ceil(situation.sizes.most_elements(stage) or 1))
                return


def _batch_of_loader(plan: PlanStage, stage: PlanStage) -> PlanStage | None:
    """Return the batch that a Keras loader adds right after it decodes, unless it is given `batch_size=None`."""
    site = stage.site
    if site and site.library == "keras" and site.called.endswith("_dataset_from_directory") and plan.can_replace(stage):
        return next((reader for reader in plan.readers(stage) if reader.site == site and reader.kind == "batch"), None)
    return None


def _proposal(plan: PlanStage, stage: PlanStage, loader_batch: PlanStage | None, size: float, length: int) -> Proposal:
    new = stage.then(lambda dataset: dataset.cache()).then(lambda dataset: dataset.shuffle(length))
    code = ".cache().shuffle(tf.data.UNKNOWN_CARDINALITY)"  # All of it, however long that is.
    operation = edits.add_after(stage, code, new)
    if loader_batch:
        code += ".batch(TAKEN).prefetch(tf.data.AUTOTUNE)"
        count = str(loader_batch.arguments["batch_size"])
        instruction = f"Pass batch_size=None to {stage.label}, and add after it:"
        words = edits.at(stage, instruction, code.replace("TAKEN", count))
        operation = dataclasses.replace(operation, words=words, code=code, key=None, takes=("batch_size", count))
    purity = purity_caveat(stage)
    return Proposal(
        plan=plan.replacing(stage, new),
        title=f"Cache after {stage.label}, then shuffle (about {format_bytes(size)} of memory)",
        operations=(operation,),
        swaps={stage: new},
        replayed=stage,
        needs=frozenset({"reorder", "cache_python"} if purity else {"reorder"}),
        caveat=f"Each epoch has the same examples, in another random order. {purity or ''}".strip(),
    )
