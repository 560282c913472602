"""Call a map's function on several elements at once, in order: on every core, or many times over if it waits."""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.profiling.tfdata.randomness import draws_values, runs_python
from dsource.profiling.tfdata.state import has_stateful_ops
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import edit_at, keywords, located, named, thread_safety
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import WAITING_CALLS, Opening, Proposal, Situation


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    maps = [step for step in plan.steps() if step.kind == "map" and _is_candidate(plan, step, situation)]
    # Two equally slow maps that already overlap gain nothing until both are faster.
    together = [step for step in maps if situation.causes.get(step.key) != "gil" and _levels(plan, step, situation)]
    for group in ([together] if len(together) > 1 else []) + [[step] for step in maps]:
        yield Opening(tuple(step.key for step in group), functools.partial(_variants, plan, group, situation))


def _is_candidate(plan: Step, step: Step, situation: Situation) -> bool:
    if not facts.can_edit(plan, step) or not situation.matters([step]) or step.arguments.get("force_synchronous"):
        return False
    if not facts.calls_are_independent(step) or not facts.can_run_ahead(plan, step):
        harm = "repeat or reorder its random draws" if draws_values(step) else "race on its state"
        situation.note(f"{located(step)} was not made parallel, since the calls would {harm}.")
        return False
    # tf.data fuses a parallel map with a batch, and an error then costs other elements too.
    errors_cost_more = facts.skips_errors_after(plan, step) and plan.readers(step)[0].kind == "batch"
    return not errors_cost_more and (situation.settings.parallel_python or not runs_python(step))


def _levels(plan: Step, step: Step, situation: Situation) -> list[dict[str, Any]]:
    calls = step.arguments.get("num_parallel_calls")
    cause = situation.causes.get(step.key)
    options = plan.dataset.options()
    levels: list[dict[str, Any]] = []
    # tf.data itself runs a stateless map on every core.
    is_automatic = not calls and not has_stateful_ops(step)
    is_automatic &= False not in (options.autotune.enabled, options.experimental_optimization.map_parallelization)
    if cause != "io" and not is_automatic and (calls is None or 0 < calls < usable_cores()):
        levels.append({"num_parallel_calls": tf.data.AUTOTUNE})
    if facts.may_wait(step) and (cause in ("io", None) or (cause == "cpu" and runs_python(step))):
        most = situation.settings.memory_budget / (situation.sizes.element_bytes(step) or 1)
        has_threads = step.arguments.get("use_unbounded_threadpool") or options.threading.private_threadpool_size
        least = calls + 1 if calls and has_threads else 0
        levels += [
            {"num_parallel_calls": count, "use_unbounded_threadpool": True}
            for count in WAITING_CALLS
            if least <= count <= most
        ]
    keeps_order = {"deterministic": True} if not calls and options.deterministic is False else {}
    return [level | keeps_order for level in levels]


def _variants(plan: Step, group: list[Step], situation: Situation) -> Iterator[Proposal]:
    levels = {step: _levels(plan, step, situation) for step in group}
    for rank in range(max(map(len, levels.values()))):
        chosen = {step: options[min(rank, len(options) - 1)] for step, options in levels.items()}
        new_plan = plan
        for step, changes in chosen.items():
            current = new_plan.find(step.key)
            new_plan = new_plan.replacing(current, current.on(**changes))
        yield Proposal(
            plan=new_plan,
            title=f"Run {', '.join(map(named, group))} in parallel",
            edits=tuple(edit_at(step, f"Pass to {named(step)}:", keywords(chosen[step])) for step in group),
            swaps=tuple((step, step.on(**changes)) for step, changes in chosen.items()),
            caveat=thread_safety(group),
            needs_idle_cores=True,
        )
