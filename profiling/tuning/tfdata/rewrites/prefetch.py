"""Prefetch, so that a stage works while what follows it does: a later stage, another branch, or the training step."""

from collections.abc import Iterator

import tensorflow as tf

from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    for stage in plan.stages():
        # Overlapping a stage saves at most its own share of the time, or the share of the rest.
        is_balanced = 0.15 < situation.time_shares.get(stage.key, 0.5) < 0.85
        if (stage is plan or (stage.function and is_balanced)) and _can_prefetch(plan, stage, situation):
            yield stage.key, _variants(plan, stage)


def _can_prefetch(plan: PlanStage, stage: PlanStage, situation: Situation) -> bool:
    last = next(each for each in stage.chain() if each.kind == "prefetch" or not each.traits.is_transparent)
    if "num_parallel_calls" in last.arguments or any(each.kind == "prefetch" for each in (last, *plan.readers(stage))):
        return False
    if plan.errors_cost_others(stage):  # It would keep tf.data from fusing a map with the batch after it.
        return False
    runs_python = any(earlier.effects.runs_python for earlier in stage.walk())
    may_use_threads = stage is plan or situation.settings.parallel_python or not runs_python
    return may_use_threads and plan.can_follow(stage) and plan.can_run_ahead(stage)


def _variants(plan: PlanStage, stage: PlanStage) -> Iterator[Proposal]:
    new = stage.then(lambda dataset: dataset.prefetch(tf.data.AUTOTUNE))
    yield Proposal(
        plan=plan.replacing(stage, new),
        title="Prefetch at the end" if stage is plan else f"Prefetch after {stage.label}",
        operations=(edits.add_after(stage, ".prefetch(tf.data.AUTOTUNE)", new, plan),),
        swaps={stage: new},
        needs_idle_cores=stage is not plan,
        overlaps_step=stage is plan,
    )
