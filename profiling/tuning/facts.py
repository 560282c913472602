"""What may be done to a step without changing the data, and whether the user could type it."""

import functools
from pathlib import Path

from dsource.profiling.tfdata.randomness import (
    draws_from_seed,
    is_random,
    runs_python,
    state_ops,
    stateful_draws,
    writes_variables,
)
from dsource.profiling.tfdata.rebuild import can_rebuild
from dsource.profiling.tfdata.stage import Stage
from dsource.profiling.tfdata.state import has_seeded_draws, is_seeded_shuffle, resources
from dsource.profiling.tuning.plan import Step
from dsource.usercode import library_of

# Steps that hand on every element as it is, in order.
TRANSPARENT = ("prefetch", "with_options", "assert_cardinality")
_READS_VARIABLE = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})


def reshuffles(step: Stage) -> bool:
    return step.kind == "shuffle" and step.arguments["reshuffle_each_iteration"]


def is_repeatable(step: Stage) -> bool:
    """Whether this one step is known to do the same in every epoch."""
    if step.kind == "shuffle":
        return not reshuffles(step)
    return not (is_random(step) or draws_from_seed(step) or runs_python(step) or state_ops(step))


def may_be_repeatable(step: Stage) -> bool:
    """Whether only what cannot be seen could make epochs differ: Python code, or variables that it merely reads."""
    if step.kind == "shuffle":
        return not reshuffles(step)
    return not (is_random(step) or draws_from_seed(step) or state_ops(step) - _READS_VARIABLE)


def calls_are_independent(step: Stage) -> bool:
    """Whether its function, Python callbacks aside, may run on the elements in any order."""
    harmless = _READS_VARIABLE | stateful_draws(step)
    return not (state_ops(step) - harmless or has_seeded_draws(step))


def may_wait(step: Stage) -> bool:
    ops = step.function.op_types if step.function else ()
    return runs_python(step) or any(op.startswith(("ReadFile", "TFRecord", "TextLine", "FixedLength")) for op in ops)


def is_finished_file_cache(step: Stage) -> bool:
    name = step.arguments.get("filename") if step.kind == "cache" else None
    return bool(name) and Path(f"{name}.index").exists()


def holds_a_draw(step: Step) -> bool:
    """Whether a copy would settle on another random outcome. Users split their data with such steps."""
    if step.kind == "shuffle":
        return not reshuffles(step) and not is_seeded_shuffle(step)
    is_memory_cache = step.kind == "cache" and not step.arguments["filename"] and not step.added
    return is_memory_cache and any(is_random(s) and not is_repeatable(s) for s in step.steps())


def is_sealed(step: Step) -> bool:
    """Whether the step, and so all before it, must be shared with the original."""
    return not can_rebuild(step) or holds_a_draw(step) or is_finished_file_cache(step)


def can_follow(plan: Step, step: Step) -> bool:
    """Whether a new step can be typed after this one."""
    readers = plan.readers(step)
    ends_call = step.site is None or all(reader.site != step.site for reader in readers)
    return ends_call and can_replace(plan, step)


def can_replace(plan: Step, step: Step) -> bool:
    later = plan.after(step)
    return not any(map(is_sealed, later)) and all(len(plan.readers(s)) <= 1 for s in (step, *later))


def can_edit(plan: Step, step: Step) -> bool:
    """Whether the step is a call that the user wrote, and can be changed or moved."""
    return is_typed_by_user(step) and not is_sealed(step) and can_replace(plan, step)


def is_typed_by_user(step: Stage) -> bool:
    if step.site:
        return step.site.library == "tensorflow" and step.site.called == step.kind
    # Built before dsource could watch. Calls such as from_generator build their stages from local functions.
    function = step.function.python if step.function else None
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return not (code and "<locals>" in code.co_qualname and library_of(code.co_filename) == "tensorflow")


def can_run_ahead(plan: Step, step: Step) -> bool:
    """Whether reading `step` earlier than now leaves alone what is computed from variables that the pipeline writes."""
    for writer in filter(writes_variables, plan.steps()):
        handles = {id(handle) for handle in resources(writer)}
        sharing = [other for other in plan.steps() if handles & {id(handle) for handle in resources(other)}]
        is_cut_short = not draws_from_seed(writer) and any(s.kind.startswith("take") for s in plan.after(writer))
        if (len(sharing) > 1 or is_cut_short) and any(other in step.steps() for other in sharing):
            return False
    return True


def skips_errors_after(plan: Step, step: Step) -> bool:
    return any(later.kind == "ignore_errors" for later in plan.after(step))
