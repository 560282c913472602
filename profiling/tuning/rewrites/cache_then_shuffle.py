"""Where a shuffle comes before the work and cannot be moved, as in Keras' loaders: cache, then shuffle again."""

import functools
import math
from collections.abc import Iterator

from dsource.profiling.audit.machine import format_bytes
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import add_after, edit_at, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation
from dsource.profiling.tuning.rewrites.cache import fitting_bytes, purity_caveat, uncached

# After these, an epoch holds the same examples whatever order they came in.
_KEEP_THE_EXAMPLES = ("map", "filter", "flat_map", "interleave", "shuffle", *facts.TRANSPARENT)


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps() if situation.settings.epochs > 1 and situation.considers("reorder") else ():
        if facts.reshuffles(step) and all(map(facts.may_be_repeatable, step.inputs[0].steps())):
            yield Opening(step.key, functools.partial(_variants, plan, step, situation))


def _variants(plan: Step, shuffle: Step, situation: Situation) -> Iterator[Proposal]:
    later = plan.after(shuffle)
    # Stages such as zip and take pair or choose elements by their position.
    if any(step.kind not in (*_KEEP_THE_EXAMPLES, "batch", "padded_batch", "repeat") for step in later):
        return
    run = [shuffle]
    for step in later:
        if step.kind not in _KEEP_THE_EXAMPLES or not (step.kind == "shuffle" or facts.may_be_repeatable(step)):
            break
        run.append(step)
    if all(step.kind == "map" and facts.can_edit(plan, step) for step in run[1:2]) and facts.can_edit(plan, shuffle):
        return  # The `cache` rewrite moves these maps ahead of the shuffle, which keeps the order.
    is_batched = any(step.kind.endswith("batch") for step in shuffle.steps())
    if is_batched or any(step.kind in ("repeat", "cache") for step in (*shuffle.steps(), *later)):
        return
    for step in reversed(run[1:]):
        loader_batch = _batch_of_loader(plan, step)
        if step.kind == "prefetch" or not (loader_batch or facts.can_follow(plan, step)):
            continue
        if situation.matters(uncached(step)) and (size := fitting_bytes(plan, step, situation)) is not None:
            yield _proposal(plan, step, loader_batch, size, math.ceil(situation.sizes.length(step, at_most=True) or 1))
            return


def _batch_of_loader(plan: Step, step: Step) -> Step | None:
    """Keras' loaders batch right after they decode, unless they are given `batch_size=None`."""
    readers = plan.readers(step)
    is_loader = step.site and step.site.library == "keras" and step.site.called.endswith("_dataset_from_directory")
    if is_loader and facts.can_replace(plan, step) and readers and readers[0].site == step.site:
        return readers[0] if readers[0].kind == "batch" else None
    return None


def _proposal(plan: Step, step: Step, loader_batch: Step | None, size: float, length: int) -> Proposal:
    new = step.then(lambda dataset: dataset.cache()).then(lambda dataset: dataset.shuffle(length))
    code = f".cache().shuffle({length})"
    if loader_batch:
        code += f".batch({loader_batch.arguments['batch_size']}).prefetch(tf.data.AUTOTUNE)"
        edit = edit_at(step, f"Pass batch_size=None to {named(step)}, and add after it:", code)
    else:
        edit = add_after(step, code)
    purity = purity_caveat(step)
    return Proposal(
        plan=plan.replacing(step, new),
        title=f"Cache after {named(step)}, then shuffle (about {format_bytes(size)} of memory)",
        edits=(edit,),
        swaps=((step, new),),
        replayed=step,
        needs=frozenset({"reorder", "cache_python"} if purity else {"reorder"}),
        caveat=f"Each epoch has the same examples, in another random order. {purity or ''}".strip(),
    )
