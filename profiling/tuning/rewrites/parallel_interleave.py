"""Read the inputs of an interleave or flat_map at the same time, and hand on their elements in the same order."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.pipeline.tfdata.functions import PYTHON_OPS
from dsource.pipeline.tfdata.rebuild import rebuild, transform
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tfdata import components
from dsource.profiling.tfdata.randomness import runs_python, shuffles_inside
from dsource.profiling.tfdata.state import cycle_length
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import edit_at, function_name, keywords, named, thread_safety
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import WAITING_CALLS, Opening, Proposal, Situation
from dsource.profiling.tuning.rewrites.thread_pool import with_threads

# A huge block_length would keep the order too, but tf.data then spins for ever on an input that fails or is cancelled.
_WHOLE_INPUT = 2**30
_AHEAD = WAITING_CALLS[0]


@dataclass(frozen=True)
class _Way:
    step: Step
    edits: list[Edit]
    threads: int = 0  # that its waiting calls need from the pipeline's pool


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps():
        if can_overlap_inputs(plan, step, situation):
            yield Opening(step.key, functools.partial(_variants, plan, step, situation))


def can_overlap_inputs(plan: Step, step: Step, situation: Situation) -> bool:
    return (
        step.kind in ("interleave", "flat_map")
        and not step.added
        and facts.can_edit(plan, step)
        and situation.matters([step])
        and all(map(facts.calls_are_independent, _working(step)))
        and facts.can_run_ahead(plan, step)
        and not facts.skips_errors_after(plan, step)
        and (situation.settings.parallel_python or not any(map(runs_python, _working(step))))
    )


def _working(step: Step) -> list[Step]:
    """Datasets that arrive as elements do their work only when this step reads them."""
    return [*filter(facts.yields_datasets, step.inputs[0].steps()), step]


def _variants(plan: Step, step: Step, situation: Situation) -> Iterator[Proposal]:
    order = {"deterministic": True} if plan.dataset.options().deterministic is False else {}
    for make in (_every_open_input, _opened_ahead, _inner_maps, _whole_inputs):
        if way := make(step, situation, order):
            new_plan, pool_edits = with_threads(plan.replacing(step, way.step), way.threads, beside=step)
            yield Proposal(
                plan=new_plan,
                title=f"Read the inputs of {named(step)} in parallel",
                edits=(*way.edits, *pool_edits),
                swaps=((step, way.step),),
                caveat=thread_safety(_working(step)),
                needs_idle_cores=True,
            )


def _open_inputs(step: Step) -> int:
    return cycle_length(step) if step.kind == "interleave" else 1


def _every_open_input(step: Step, situation: Situation, order: dict[str, Any]) -> _Way | None:
    cycle = _open_inputs(step)
    # Twice as many inputs again are opened early.
    threads = 3 * cycle if _waits(step, situation) else 0
    if cycle == 1 or (step.arguments.get("num_parallel_calls") == cycle and not threads):
        return None
    changes = {"cycle_length": cycle, "num_parallel_calls": cycle}
    changes |= {} if "num_parallel_calls" in step.arguments else order
    news = {name: value for name, value in changes.items() if step.arguments.get(name) != value}
    edits = [edit_at(step, f"Pass to {named(step)}:", keywords(news))] if news else []
    return _Way(step.on(**changes), edits, threads)


def _opened_ahead(step: Step, situation: Situation, order: dict[str, Any]) -> _Way | None:
    """For a function that waits before it has a dataset to return, as when it loads a whole file."""
    ops = {op.type for op in step.traced.concrete.graph.get_operations()}
    if ops.isdisjoint({*PYTHON_OPS, "ReadFile"}) or shuffles_inside(step) or not _inputs_fit(step, _AHEAD, situation):
        return None
    changes = {"num_parallel_calls": _AHEAD, "use_unbounded_threadpool": True} | order
    opened = step.inputs[0].then(lambda dataset: dataset.map(step.traced.python, **changes))
    name = function_name(step, "f")
    instruction = f"In place of `{name}` pass `lambda part: part`, and add before {named(step)}:"
    edit = edit_at(step, instruction, f".map({name}, {keywords(changes)})")
    return (
        _Way(step.on(opened, map_func=lambda part: part), [edit]) if components.traces_the_same(step.traced) else None
    )


def _inner_maps(step: Step, situation: Situation, order: dict[str, Any]) -> _Way | None:
    inner = list(step.inner.walk()) if step.inner else []
    waiting = [i for i, stage in enumerate(inner) if stage.kind == "map" and facts.may_wait(stage)]
    waiting = [i for i in waiting if facts.is_typed_by_user(inner[i])]
    if not waiting or shuffles_inside(step) or not components.traces_the_same(step.traced):
        return None
    cycle = _open_inputs(step)
    changes = {"num_parallel_calls": max(4, 2 * _AHEAD // max(2, cycle)), "use_unbounded_threadpool": True} | order

    def widen(dataset: tf.data.Dataset) -> tf.data.Dataset:
        root = read_pipeline(dataset)
        chosen = [stage for i, stage in enumerate(root.walk()) if i in waiting]

        def edit(stage: Stage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
            return rebuild(stage, inputs, **changes) if stage in chosen else None

        return transform(root, edit)

    edits = [edit_at(inner[i], f"Pass to {named(inner[i])}:", keywords(changes)) for i in waiting]
    return _Way(step.on(map_func=components.with_edited_result(step.traced, widen)), edits)


def _whole_inputs(step: Step, situation: Situation, order: dict[str, Any]) -> _Way | None:
    """One input after another, as before, while later ones are read into memory."""
    ahead = _AHEAD if _waits(step, situation) else usable_cores()
    specs = tf.nest.flatten(step.dataset.element_spec)
    can_stack = all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)
    if _open_inputs(step) > 1 or not can_stack or not _inputs_fit(step, 3 * ahead, situation):
        return None
    changes = {"cycle_length": ahead, "num_parallel_calls": ahead} | order
    # Without the prefetch, tf.data fuses a last map with the batch, and then makes a call for each of its places.
    in_one_piece = components.with_edited_result(step.traced, lambda part: part.prefetch(1).batch(_WHOLE_INPUT))
    pieces = step.inputs[0].then(lambda dataset: dataset.interleave(in_one_piece, **changes), like=step)
    name = function_name(step, "f")
    code = f".interleave(lambda *key: {name}(*key).prefetch(1).batch(2**30), {keywords(changes)}).unbatch()"
    edit = edit_at(step, f"In place of {named(step)}, with `{name}` for its function, write:", code)
    way = _Way(pieces.then(lambda dataset: dataset.unbatch()), [edit], 3 * ahead * _waits(step, situation))
    return way if components.traces_the_same(step.traced) else None


def _waits(step: Step, situation: Situation) -> bool:
    return runs_python(step) or (facts.may_wait(step) and situation.causes.get(step.key, "io") == "io")


def _inputs_fit(step: Step, count: int, situation: Situation) -> bool:
    inputs = situation.sizes.length(step.inputs[0])
    each = situation.sizes.bytes_per_input(step)
    return each is not None and each * min(count, inputs or count) <= situation.settings.memory_budget
