"""Move a filter ahead of maps whose work it does not need."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping

import tensorflow as tf

from dsource import nest
from dsource.nest import Element
from dsource.pipeline.randomness import calls_are_independent, is_repeatable
from dsource.pipeline.tfdata import components
from dsource.profiling.tuning.source.operations import Operation, WrapFunction
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation

# For each flat argument that the predicate uses, the flat component that holds it at some earlier stage.
Sources = dict[int, int]


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    for stage in plan.stages():
        if stage.kind == "filter" and plan.can_edit(stage) and is_repeatable(stage):
            yield stage.key, _variants(plan, stage, situation)


def _variants(plan: PlanStage, filter: PlanStage, situation: Situation) -> Iterator[Proposal]:
    sources = {index: index for index in components.used_arguments(filter.traced)}
    passed: list[PlanStage] = []
    # The earliest place where the user can type, since a library's stages can be passed only all together.
    best: tuple[list[PlanStage], Sources] | None = None
    for stage in filter.inputs[0].chain():
        if not _can_pass(plan, stage):
            break
        if stage.kind == "map":
            unchanged = components.passed_through(stage.traced)
            if not set(sources.values()) <= unchanged.keys():
                break
            sources = {argument: unchanged[index] for argument, index in sources.items()}
        passed = [stage, *passed]
        if stage.kind == "map" and plan.can_follow(stage.inputs[0]):
            best = passed, sources
    if best and situation.matters(best[0]):
        yield _proposal(plan, filter, *best, recomputes=False)
    if _can_pass(plan, stage) and _computes_more_than_needed(plan, stage, sources) and situation.matters([stage]):
        yield _proposal(plan, filter, [stage, *passed], sources, recomputes=True)


def _can_pass(plan: PlanStage, stage: PlanStage) -> bool:
    """Skipping calls must change no other call's result, though an unseeded map may draw other numbers."""
    return (
        (stage.kind == "map" or (stage.traits.is_transparent and stage.kind != "assert_cardinality"))
        and not stage.why_sealed
        and plan.can_replace(stage)
        and calls_are_independent(stage)
        and plan.can_run_ahead(stage)
        and not plan.errors_cost_others(stage)
    )


def _computes_more_than_needed(plan: PlanStage, stage: PlanStage, sources: Sources) -> bool:
    if stage.kind != "map" or not plan.can_edit(stage) or not is_repeatable(stage):
        return False
    results = components.results_of(stage.traced)
    return components.ops_behind(results[index] for index in sources.values()) < components.ops_behind(results)


def _proposal(
    plan: PlanStage, filter: PlanStage, passed: list[PlanStage], sources: Sources, *, recomputes: bool
) -> Proposal:
    """If it `recomputes`, the predicate calls the first map's function, and TensorFlow prunes what it does not need."""
    first, start = passed[0], passed[0].inputs[0]

    def predicate(tensors: list[tf.Tensor]) -> tf.Tensor:
        if recomputes:
            tensors = components.call_flat(first.traced, tensors)
        arguments = [None] * len(components.arguments_of(filter.traced))
        for argument, index in sources.items():
            arguments[argument] = tensors[index]
        return components.call_flat(filter.traced, arguments)[0]

    new = filter.on(start, predicate=components.flat_function(predicate, start.dataset.element_spec)).through(passed)
    in_python = tuple(stage for stage in passed if stage.effects.runs_python)
    caveat = None
    if in_python:
        names = ", ".join(stage.label for stage in in_python)
        caveat = f"The Python code in {names} is no longer called for dropped elements."
    describe = _recomputing_edits if recomputes else _moving_edits
    return Proposal(
        plan=plan.replacing(filter, new),
        title=f"Filter before {first.label}",
        operations=describe(filter, passed, sources),
        swaps={filter: new},
        skipped=in_python,
        caveat=caveat,
    )


def _moving_edits(filter: PlanStage, passed: list[PlanStage], sources: Sources) -> tuple[Operation, ...]:
    first = passed[0]
    here, there = _component_names(filter), _component_names(first.inputs[0])
    instruction = f"Move this filter ahead of {first.located()}."
    is_alike = here == there and all(argument == index for argument, index in sources.items())
    if not is_alike:
        renamed = [f"{there[index]} for {here[argument]}" for argument, index in sources.items()]
        instruction += f" The element differs there, so test {', '.join(dict.fromkeys(renamed))}."
    move = edits.move(filter, passed, instruction, is_ahead=True)
    if is_alike and filter.function_name:
        return (move,)
    spec, parameters, names = first.inputs[0].dataset.element_spec, _parameters(first), []
    for part, parameter in zip(spec if type(spec) is tuple else (spec,), parameters, strict=True):
        names += components.tensor_names(part, parameter)
    arguments = ", ".join(parameters)  # Where they are alike, a lambda's parameters only get the names from there.
    if not is_alike:
        arguments = _arguments(filter, {argument: names[index] for argument, index in sources.items()})
    code = f"lambda {', '.join(parameters)}: FUNCTION({arguments})"
    return move, WrapFunction(call=move.call, code=code, only_renames=is_alike)


def _recomputing_edits(filter: PlanStage, passed: list[PlanStage], sources: Sources) -> tuple[Operation, ...]:
    first = passed[0]
    here, there = _component_names(filter), _component_names(first)
    function, keep = first.function_name or "f", filter.function_name or "keep"
    parameters = ", ".join(_parameters(first))
    if here != there or any(argument != index for argument, index in sources.items()):
        needed = ", ".join(there[index] for index in sources.values())
        code, how = None, f"and have it call `{function}` and test {needed} of the result"
        names = components.tensor_names(first.dataset.element_spec, f"OTHER({parameters})")
        arguments = _arguments(filter, {argument: names[index] for argument, index in sources.items()})
    else:
        star = "*" if type(first.dataset.element_spec) is tuple else ""
        code = f".filter(lambda *element: {keep}({star}{function}(*element)))"
        how = f"with `{keep}` for its predicate and `{function}` for the map's function"
        arguments = f"{star}OTHER({parameters})"
    instruction = f"Move this filter ahead of {first.located()}, {how}. Only the ops that the test needs will run."
    move = edits.move(filter, passed, instruction, is_ahead=True)
    wrap = WrapFunction(call=move.call, code=f"lambda {parameters}: FUNCTION({arguments})", other=edits.anchor(first))
    return dataclasses.replace(move, words=edits.at(filter, instruction, code)), wrap


def _parameters(stage: PlanStage) -> list[str]:
    """Return a name for each argument that the stage's function is given: its own, if it has one for each."""
    spec = stage.inputs[0].dataset.element_spec
    count = len(spec) if type(spec) is tuple else 1
    if stage.function:
        parameters = inspect.signature(stage.function.python).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][:count]
        if len(names) == count:
            return names
    return [f"part{index}" for index in range(count)]


def _arguments(filter: PlanStage, used: Mapping[int, str]) -> str:
    """Return the code for the predicate's arguments, given that of the flat components which it uses."""
    spec = filter.dataset.element_spec
    codes = {_component_names(filter)[index]: code for index, code in used.items()}

    def code_for(part: Element, name: str) -> str:
        if isinstance(part, Mapping):
            items = [f"{key!r}: {code_for(value, f'{name}[{key!r}]')}" for key, value in part.items()]
            return f"{{{', '.join(items)}}}"
        if nest.is_nested(part):
            items = [code_for(value, f"{name}[{index}]") for index, value in enumerate(part)]
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        return codes.get(name, "None")

    if type(spec) is tuple:
        return ", ".join(code_for(part, f"element[{index}]") for index, part in enumerate(spec))
    return code_for(spec, "element")


def _component_names(stage: PlanStage) -> list[str]:
    return components.tensor_names(stage.dataset.element_spec, "element")
