"""Move a filter ahead of maps whose work it does not need."""

import functools
from collections.abc import Iterator
from typing import Any

from dsource.profiling.tfdata import components
from dsource.profiling.tfdata.randomness import runs_python
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import edit_at, function_name, located, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation

# For each flat argument that the predicate uses, the flat component that holds it at some earlier step.
Sources = dict[int, int]


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps():
        if step.kind == "filter" and facts.can_edit(plan, step) and facts.is_repeatable(step):
            yield Opening(step.key, functools.partial(_variants, plan, step, situation))


def _variants(plan: Step, filter: Step, situation: Situation) -> Iterator[Proposal]:
    sources = {index: index for index in components.used_arguments(filter.traced)}
    passed: list[Step] = []
    # The earliest place for each, since a library's stages can be passed only all together.
    best: tuple[list[Step], Sources] | None = None
    for step in filter.inputs[0].chain():
        if not _can_pass(plan, step):
            break
        unchanged = components.passed_through(step.traced) if step.kind == "map" else {i: i for i in sources.values()}
        if not set(sources.values()) <= unchanged.keys():
            break
        sources, passed = {argument: unchanged[index] for argument, index in sources.items()}, [step, *passed]
        if step.kind == "map" and facts.can_follow(plan, step.inputs[0]):
            best = passed, sources
    if best and situation.matters(best[0]):
        yield _moved(plan, filter, *best)
    if _can_pass(plan, step) and _computes_more_than_needed(plan, step, sources) and situation.matters([step]):
        yield _recomputed(plan, filter, [step, *passed], sources)


def _can_pass(plan: Step, step: Step) -> bool:
    """Skipping calls must change no other call's result, though an unseeded map may draw other numbers."""
    if (
        step.kind not in ("map", "prefetch", "with_options")
        or facts.is_sealed(step)
        or not facts.can_replace(plan, step)
    ):
        return False
    return (
        facts.calls_are_independent(step)
        and facts.can_run_ahead(plan, step)
        and not facts.errors_cost_others(plan, step)
    )


def _computes_more_than_needed(plan: Step, step: Step, sources: Sources) -> bool:
    if step.kind != "map" or not facts.can_edit(plan, step) or not facts.is_repeatable(step):
        return False
    results = components.results_of(step.traced)
    return components.ops_behind(results[index] for index in sources.values()) < components.ops_behind(results)


def _moved(plan: Step, filter: Step, passed: list[Step], sources: Sources) -> Proposal:
    here = components.tensor_paths(filter.dataset.element_spec)
    there = components.tensor_paths(passed[0].inputs[0].dataset.element_spec)
    instruction = f"Move this filter ahead of {located(passed[0])}."
    if here != there or any(argument != index for argument, index in sources.items()):
        renamed = [f"{_written(there[index])} for {_written(here[argument])}" for argument, index in sources.items()]
        instruction += f" The element differs there, so test {', '.join(dict.fromkeys(renamed))}."
    python = [named(step) for step in passed if runs_python(step)]
    caveat = f"The Python code in {', '.join(python)} is no longer called for dropped elements." if python else None
    return _proposal(plan, filter, passed, lambda tensors: tensors, sources, instruction, None, caveat)


def _recomputed(plan: Step, filter: Step, passed: list[Step], sources: Sources) -> Proposal:
    """The predicate calls the map's function, and TensorFlow prunes the ops that its answer does not need."""
    first = passed[0]
    work = function_name(first, "f")
    is_tuple = type(first.dataset.element_spec) is tuple
    if components.tensor_paths(first.dataset.element_spec) == components.tensor_paths(
        filter.dataset.element_spec
    ) and all(argument == index for argument, index in sources.items()):
        keep = function_name(filter, "keep")
        code = f".filter(lambda *element: {keep}({'*' if is_tuple else ''}{work}(*element)))"
        names = f"with `{keep}` for its predicate and `{work}` for the map's function"
    else:
        needed = ", ".join(_written(components.tensor_paths(first.dataset.element_spec)[i]) for i in sources.values())
        code, names = None, f"and have it call `{work}` and test {needed} of the result"
    instruction = f"Move this filter ahead of {located(first)}, {names}. Only the ops that the test needs will run."
    compute = functools.partial(components.call_flat, first.traced)
    return _proposal(plan, filter, passed, compute, sources, instruction, code, None)


def _proposal(
    plan: Step,
    filter: Step,
    passed: list[Step],
    compute: Any,
    sources: Sources,
    instruction: str,
    code: str | None,
    caveat: str | None,
) -> Proposal:
    def predicate(tensors: list[Any]) -> Any:
        values = compute(tensors)
        count = len(components.arguments_of(filter.traced))
        return components.call_flat(
            filter.traced, [values[sources[i]] if i in sources else None for i in range(count)]
        )[0]

    start = passed[0].inputs[0]
    new = filter.on(start, predicate=components.flat_function(predicate, start.dataset.element_spec)).through(passed)
    return Proposal(
        plan=plan.replacing(filter, new),
        title=f"Filter before {named(passed[0])}",
        edits=(edit_at(filter, instruction, code),),
        swaps=((filter, new),),
        memoryless=tuple(step for step in passed if runs_python(step)),
        caveat=caveat,
    )


def _written(path: tuple[Any, ...]) -> str:
    return "element" + "".join(f"[{key!r}]" for key in path)
