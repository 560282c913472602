"""Call a map's function on several elements at once, in order: on every core, or many times over if it waits."""

from collections.abc import Iterator

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.pipeline.randomness import calls_are_independent
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation

# For a stage that waits, AUTOTUNE stops near the core count.
WAITING_CALLS = (32, 128)


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    maps = [stage for stage in plan.stages() if stage.kind == "map" and _is_candidate(plan, stage, situation)]
    # Two equally slow maps that already overlap gain nothing until both are faster.
    together = [stage for stage in maps if situation.causes.get(stage.key) != "gil" and _levels(plan, stage, situation)]
    if len(together) > 1:
        yield tuple(stage.key for stage in together), _variants(plan, together, situation)
    for stage in maps:
        yield stage.key, _variants(plan, [stage], situation)


def may_wait(stage: TfStage) -> bool:
    return stage.effects.runs_python or stage.effects.reads_files


def keeping_order(plan: PlanStage) -> dict[str, int]:
    """Return the argument that a newly parallel stage needs if the pipeline's options would let it reorder."""
    if plan.dataset.options().deterministic is False:
        return {"deterministic": True}
    return {}


def _is_candidate(plan: PlanStage, stage: PlanStage, situation: Situation) -> bool:
    if not plan.can_edit(stage) or not situation.matters([stage]) or stage.arguments.get("force_synchronous"):
        return False
    if not calls_are_independent(stage) or not plan.can_run_ahead(stage):
        harm = "repeat or reorder its random draws" if stage.effects.draws else "race on its state"
        situation.note(f"{stage.located()} was not made parallel, since the calls would {harm}.")
        return False
    # tf.data fuses a parallel map with a batch, and an error then costs other elements too.
    errors_cost_more = plan.skips_errors_after(stage) and plan.readers(stage)[0].kind == "batch"
    return not errors_cost_more and (situation.settings.parallel_python or not stage.effects.runs_python)


def _levels(plan: PlanStage, stage: PlanStage, situation: Situation) -> list[dict[str, int]]:
    """Return the arguments worth trying, from the fewest calls to the most."""
    calls = stage.arguments.get("num_parallel_calls")
    cause = situation.causes.get(stage.key)
    options = plan.dataset.options()
    levels = []
    # tf.data itself runs a stateless map on every core.
    is_automatic = not calls and not stage.traced.stateful_ops
    is_automatic &= False not in (options.autotune.enabled, options.experimental_optimization.map_parallelization)
    if cause != "io" and not is_automatic and (calls is None or 0 < calls < usable_cores()):
        levels.append({"num_parallel_calls": tf.data.AUTOTUNE})
    if may_wait(stage) and (cause in ("io", None) or (cause == "cpu" and stage.effects.runs_python)):
        most = situation.settings.memory_budget / (situation.sizes.element_memory(stage) or 1)
        has_threads = stage.arguments.get("use_unbounded_threadpool") or options.threading.private_threadpool_size
        for count in WAITING_CALLS:
            if count <= most and not (calls and has_threads and calls >= count):
                levels.append({"num_parallel_calls": count, "use_unbounded_threadpool": True})
    if calls:
        return levels
    return [level | keeping_order(plan) for level in levels]


def _variants(plan: PlanStage, maps: list[PlanStage], situation: Situation) -> Iterator[Proposal]:
    levels = {stage: _levels(plan, stage, situation) for stage in maps}
    for rank in range(max(map(len, levels.values()))):
        chosen = {stage: own[min(rank, len(own) - 1)] for stage, own in levels.items()}
        new_plan = plan
        for stage in reversed(maps):  # A change leaves the stages before it as they are.
            new_plan = new_plan.replacing(stage, stage.on(**chosen[stage]))
        yield Proposal(
            plan=new_plan,
            title=f"Run {', '.join(stage.label for stage in maps)} in parallel",
            operations=tuple(edits.pass_to(stage, chosen[stage]) for stage in maps),
            swaps={stage: stage.on(**chosen[stage]) for stage in maps},
            parallel=tuple(maps),
            needs_idle_cores=True,
        )
