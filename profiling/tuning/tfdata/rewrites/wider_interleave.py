"""Keep more inputs of an interleave open, where they wait. That mixes their elements differently."""

from collections.abc import Iterator

from dsource.pipeline.stage import Stage
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites.parallel_interleave import can_overlap_inputs, cycle_of, with_threads
from dsource.profiling.tuning.tfdata.rewrites.parallel_map import WAITING_CALLS


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    if not situation.considers("reorder"):
        return
    for stage in plan.stages():
        # An interleave that a rewrite made of a flat_map is not one that the user could edit like this.
        is_as_typed = isinstance(stage.key, Stage) and stage.key.kind == stage.kind == "interleave"
        waits = situation.causes.get(stage.key, "io") == "io"
        keeps_examples = not any(later.traits.by_position for later in plan.after(stage))
        if is_as_typed and waits and keeps_examples and can_overlap_inputs(plan, stage, situation):
            yield stage.key, _variants(plan, stage, situation)


def _variants(plan: PlanStage, stage: PlanStage, situation: Situation) -> Iterator[Proposal]:
    cycle = int(min(WAITING_CALLS[0], situation.sizes.length(stage.inputs[0]).likely or WAITING_CALLS[0]))
    if cycle < 2 * cycle_of(stage):
        return
    changes = {"cycle_length": cycle, "num_parallel_calls": cycle}
    new = stage.on(**changes)
    new_plan, pool_edits = with_threads(plan.replacing(stage, new), 3 * cycle)
    yield Proposal(
        plan=new_plan,
        title=f"Read {cycle} inputs of {stage.label} at once",
        operations=(edits.pass_to(stage, changes), *pool_edits),
        swaps={stage: new},
        needs=frozenset({"reorder"}),
        caveat="Each epoch has the same examples, in another order.",
        parallel=(stage,),
        needs_idle_cores=True,
    )
