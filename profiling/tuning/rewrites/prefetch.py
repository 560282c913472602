"""Prefetch, so that a stage works while what follows it does: a later stage, another branch, or the training step."""

import functools
from collections.abc import Iterator

import tensorflow as tf

from dsource.profiling.tfdata.randomness import runs_python
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import add_after, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation

# Overlapping a stage saves at most its own share, or the share of the rest.
_BALANCED = (0.15, 0.85)


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps():
        is_balanced = _BALANCED[0] < situation.shares.get(step.key, 0.5) < _BALANCED[1]
        if (step is plan or (step.function and is_balanced)) and _can_prefetch(plan, step, situation):
            yield Opening(step.key, functools.partial(_variants, plan, step))


def _can_prefetch(plan: Step, step: Step, situation: Situation) -> bool:
    last = next(earlier for earlier in step.chain() if earlier.kind not in ("with_options", "assert_cardinality"))
    runs_ahead = last.kind == "prefetch" or "num_parallel_calls" in last.arguments
    if runs_ahead or any(reader.kind == "prefetch" for reader in plan.readers(step)):
        return False
    if facts.errors_cost_others(plan, step):  # It would keep tf.data from fusing a map with the batch after it.
        return False
    may_use_threads = step is plan or situation.settings.parallel_python or not any(map(runs_python, step.steps()))
    return may_use_threads and facts.can_follow(plan, step) and facts.can_run_ahead(plan, step)


def _variants(plan: Step, step: Step) -> Iterator[Proposal]:
    new = step.then(lambda dataset: dataset.prefetch(tf.data.AUTOTUNE))
    yield Proposal(
        plan=plan.replacing(step, new),
        title="Prefetch at the end" if step is plan else f"Prefetch after {named(step)}",
        edits=(add_after(step, ".prefetch(tf.data.AUTOTUNE)"),),
        swaps=((step, new),),
        needs_idle_cores=step is not plan,
        overlaps_step=step is plan,
    )
