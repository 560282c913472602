"""Keep more inputs of an interleave open, where they wait. That mixes their elements differently."""

import functools
from collections.abc import Iterator

from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.tfdata.state import cycle_length
from dsource.profiling.tuning.edits import edit_at, keywords, named, thread_safety
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import WAITING_CALLS, Opening, Proposal, Situation
from dsource.profiling.tuning.rewrites.parallel_interleave import can_overlap_inputs
from dsource.profiling.tuning.rewrites.thread_pool import with_threads

_BY_POSITION = ("zip", "take", "skip", "shard", "take_while", "scan", "window")


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps() if situation.considers("reorder") else ():
        # An interleave that a rewrite made of a flat_map is not one that the user could edit like this.
        is_as_typed = isinstance(step.key, Stage) and step.key.kind == step.kind == "interleave"
        waits = is_as_typed and situation.causes.get(step.key, "io") == "io"
        keeps_examples = not any(later.kind in _BY_POSITION for later in plan.after(step))
        if waits and keeps_examples and can_overlap_inputs(plan, step, situation):
            yield Opening(step.key, functools.partial(_variants, plan, step, situation))


def _variants(plan: Step, step: Step, situation: Situation) -> Iterator[Proposal]:
    cycle = int(min(WAITING_CALLS[0], situation.sizes.length(step.inputs[0]) or WAITING_CALLS[0]))
    if cycle < 2 * cycle_length(step):
        return
    changes = {"cycle_length": cycle, "num_parallel_calls": cycle}
    new = step.on(**changes)
    new_plan, pool_edits = with_threads(plan.replacing(step, new), 3 * cycle, beside=step)
    yield Proposal(
        plan=new_plan,
        title=f"Read {cycle} inputs of {named(step)} at once",
        edits=(edit_at(step, f"Pass to {named(step)}:", keywords(changes)), *pool_edits),
        swaps=((step, new),),
        needs=frozenset({"reorder"}),
        caveat=f"Each epoch has the same examples, in another order. {thread_safety([step]) or ''}".strip(),
        needs_idle_cores=True,
    )
