"""What may be done to a step without changing the data, and whether the user could type it."""

import dataclasses
import functools
from pathlib import Path

import tensorflow as tf

from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.tfdata.randomness import (
    draws_from_seed,
    is_random,
    runs_python,
    state_ops,
    stateful_draws,
    uses_state,
    writes_variables,
)
from dsource.profiling.tfdata.state import has_seeded_draws, is_seeded_shuffle, resources
from dsource.profiling.tuning.plan import Step
from dsource.usercode import library_of

# Steps that hand on every element as it is, in order.
TRANSPARENT = ("prefetch", "with_options", "assert_cardinality")
# Steps to which an element that fails is the same as one that never came.
_PASS_ERRORS_ON = ("map", "filter", "shuffle", "cache", "repeat", *TRANSPARENT)
_READS_VARIABLE = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})


def reshuffles(step: Stage) -> bool:
    return step.kind == "shuffle" and step.arguments["reshuffle_each_iteration"]


def is_repeatable(step: Stage) -> bool:
    """Whether this one step is known to do the same in every epoch."""
    return may_be_repeatable(step) and not any(map(uses_state, _for_each_function(step)))


def may_be_repeatable(step: Stage) -> bool:
    """Whether only what cannot be seen could make epochs differ: Python code, or variables that it merely reads."""
    if step.kind == "shuffle":
        return not reshuffles(step)
    return not hides_datasets(step) and not any(
        is_random(part) or draws_from_seed(part) or state_ops(part) - _READS_VARIABLE
        for part in _for_each_function(step)
    )


def _for_each_function(step: Stage) -> list[Stage]:
    """A stage shows one function, but some have more, such as the key of `group_by_window`."""
    others = [
        wrapper for wrapper in step.node._functions() if not step.function or wrapper is not step.function.wrapper
    ]
    return [step, *(dataclasses.replace(step, function=TracedFunction(wrapper)) for wrapper in others)]


def yields_datasets(step: Stage) -> bool:
    return any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(step.dataset.element_spec))


def hides_datasets(step: Stage) -> bool:
    """Whether it uses pipelines whose stages cannot be seen: in a function's closure, or as a source's elements."""
    functions = [part.function for part in _for_each_function(step) if part.function]
    is_in_closure = any(tensor.dtype == tf.variant for each in functions for tensor in each.concrete.captured_inputs)
    return is_in_closure or (not step.inputs and yields_datasets(step))


def calls_are_independent(step: Stage) -> bool:
    """Whether its function, Python callbacks aside, may run on the elements in any order."""
    harmless = _READS_VARIABLE | stateful_draws(step)
    return not (state_ops(step) - harmless or has_seeded_draws(step) or hides_datasets(step))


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
        # Draws that are made and then thrown away would move a seed variable on for the next epoch.
        is_cut_short = any(s.kind.startswith("take") for s in plan.after(step if draws_from_seed(writer) else writer))
        if (len(sharing) > 1 or is_cut_short) and any(other in step.steps() for other in sharing):
            return False
    return True


def skips_errors_after(plan: Step, step: Step) -> bool:
    return any(later.kind == "ignore_errors" for later in plan.after(step))


def errors_cost_others(plan: Step, step: Step) -> bool:
    """Whether skipping an element that failed in `step` affects others: the rest of its batch, its partner in a zip."""
    later = plan.after(step)
    ends = [index for index, each in enumerate(later) if each.kind == "ignore_errors"]
    return bool(ends) and any(each.kind not in _PASS_ERRORS_ON for each in later[: ends[0]])
