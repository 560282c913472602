"""Read the inputs of an interleave or flat_map at the same time, and hand on their elements in the same order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.pipeline.randomness import calls_are_independent
from dsource.pipeline.tfdata import components
from dsource.pipeline.tfdata.functions import PYTHON_OPS
from dsource.pipeline.tfdata.rebuild import rebuild
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline, yields_datasets
from dsource.profiling.tuning.changes import keywords
from dsource.profiling.tuning.source.operations import Operation, Rename, WrapFunction
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage, is_typed_by_user
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites.parallel_map import WAITING_CALLS, keeping_order, may_wait

# A huge block_length would keep the order too, but tf.data then spins for ever on an input that fails or is cancelled.
_WHOLE_INPUT = 2**30
_AHEAD = WAITING_CALLS[0]


@dataclass(frozen=True)
class _Way:
    stage: PlanStage
    operations: list[Operation]
    threads: int = 0  # that its waiting calls need from the pipeline's pool


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    for stage in plan.stages():
        if can_overlap_inputs(plan, stage, situation):
            yield stage.key, _variants(plan, stage, situation)


def can_overlap_inputs(plan: PlanStage, stage: PlanStage, situation: Situation) -> bool:
    return (
        stage.kind in ("interleave", "flat_map")
        and not stage.added
        and plan.can_edit(stage)
        and situation.matters([stage])
        and all(map(calls_are_independent, _run_by(stage)))
        and plan.can_run_ahead(stage)
        and not plan.skips_errors_after(stage)
        and (situation.settings.parallel_python or not any(each.effects.runs_python for each in _run_by(stage)))
    )


def cycle_of(stage: PlanStage) -> int:
    """Return how many inputs it has open. Left to AUTOTUNE, that depends on the cores and on the parallelism."""
    cycle = stage.arguments.get("cycle_length", 1)
    if cycle != tf.data.AUTOTUNE:
        return cycle
    probe = tf.data.Dataset.range(1 << 16).interleave(
        lambda index: tf.data.Dataset.from_tensors(index).repeat(2),
        num_parallel_calls=stage.arguments.get("num_parallel_calls"),
    )
    return next(position for position, index in enumerate(probe.as_numpy_iterator()) if position and index == 0)


def with_threads(plan: PlanStage, threads: int) -> tuple[PlanStage, list[Operation]]:
    """Give the plan a pool with this many more threads. A call that waits holds one, and there is one for each core."""
    size = threads + usable_cores()
    if not threads or (plan.dataset.options().threading.private_threadpool_size or 0) >= size:
        return plan, []
    options = tf.data.Options()
    options.threading.private_threadpool_size = size
    new = plan.then(lambda dataset: dataset.with_options(options))
    setup = f"options = tf.data.Options()\noptions.threading.private_threadpool_size = {size}"
    insertion = edits.add_after(plan, ".with_options(options)", new)
    assert insertion.words is not None
    instruction = f"Define `{'; '.join(setup.splitlines())}`. {insertion.words.instruction}"
    return new, [replace(insertion, setup=setup, words=replace(insertion.words, instruction=instruction))]


def _run_by(stage: PlanStage) -> list[PlanStage]:
    """Return the stage, and those that hand it datasets as elements, which do their work only when it reads them."""
    return [*(earlier for earlier in stage.inputs[0].stages() if yields_datasets(earlier.dataset)), stage]


def _variants(plan: PlanStage, stage: PlanStage, situation: Situation) -> Iterator[Proposal]:
    for make in (_every_open_input, _opened_ahead, _inner_maps, _whole_inputs):
        way = make(stage, situation, keeping_order(plan))
        if way:
            new_plan, pool_edits = with_threads(plan.replacing(stage, way.stage), way.threads)
            yield Proposal(
                plan=new_plan,
                title=f"Read the inputs of {stage.label} in parallel",
                operations=(*way.operations, *pool_edits),
                swaps={stage: way.stage},
                parallel=tuple(_run_by(stage)),
                needs_idle_cores=True,
            )


def _every_open_input(stage: PlanStage, situation: Situation, order: dict[str, int]) -> _Way | None:
    cycle = cycle_of(stage)
    threads = _threads_for(cycle, stage, situation)
    if cycle == 1 or (stage.arguments.get("num_parallel_calls") == cycle and not threads):
        return None
    changes = {"cycle_length": cycle, "num_parallel_calls": cycle}
    if "num_parallel_calls" not in stage.arguments:
        changes |= order
    differing = {name: value for name, value in changes.items() if stage.arguments.get(name) != value}
    return _Way(stage.on(**changes), [edits.pass_to(stage, differing)] if differing else [], threads)


def _opened_ahead(stage: PlanStage, situation: Situation, order: dict[str, int]) -> _Way | None:
    """For a function that waits before it has a dataset to return, as when it loads a whole file."""
    own_ops = {op.type for op in stage.traced.concrete.graph.get_operations()}
    if own_ops.isdisjoint({*PYTHON_OPS, "ReadFile"}) or stage.effects.shuffles_inside:
        return None
    if not _inputs_fit(stage, _AHEAD, situation) or not components.traces_the_same(stage.traced):
        return None
    changes = {"num_parallel_calls": _AHEAD, "use_unbounded_threadpool": True} | order
    opened = stage.inputs[0].then(lambda dataset: dataset.map(stage.traced.python, **changes))
    name = stage.function_name or "f"
    instruction = f"In place of `{name}` pass `lambda part: part`, and add before {stage.label}:"
    operation = WrapFunction(
        call=edits.anchor(stage),
        words=edits.at(stage, instruction, f".map({name}, {keywords(changes)})"),
        code="lambda part: part",
        handed_to=f".map(FUNCTION, {keywords(changes)})",
        key=opened.key,
    )
    return _Way(stage.on(opened, map_func=lambda part: part), [operation])


def _inner_maps(stage: PlanStage, situation: Situation, order: dict[str, int]) -> _Way | None:
    if stage.inner is None or stage.effects.shuffles_inside:
        return None
    inner = list(stage.inner.walk())
    waiting = [at for at, each in enumerate(inner) if each.kind == "map" and may_wait(each) and is_typed_by_user(each)]
    if not waiting or any(each.kind == "snapshot" for each in inner) or not components.traces_the_same(stage.traced):
        return None
    calls = max(4, 2 * _AHEAD // max(2, cycle_of(stage)))
    changes = {"num_parallel_calls": calls, "use_unbounded_threadpool": True} | order

    def widen(dataset: tf.data.Dataset) -> tf.data.Dataset:
        stages = list(read_pipeline(dataset).walk())
        return _with_changes(stages[-1], {stages[at] for at in waiting}, changes)

    new = stage.on(map_func=components.with_edited_result(stage.traced, widen))
    return _Way(new, [edits.pass_to(inner[at], changes) for at in waiting])


def _with_changes(stage: TfStage, chosen: set[TfStage], changes: dict[str, int]) -> tf.data.Dataset:
    if chosen.isdisjoint(stage.walk()):
        return stage.dataset
    inputs = [_with_changes(feeder, chosen, changes) for feeder in stage.inputs]
    return rebuild(stage, inputs, **(changes if stage in chosen else {}))


def _whole_inputs(stage: PlanStage, situation: Situation, order: dict[str, int]) -> _Way | None:
    """One input after another, as before, while later ones are read into memory."""
    threads = _threads_for(_AHEAD, stage, situation)
    ahead = _AHEAD if threads else usable_cores()
    specs = tf.nest.flatten(stage.dataset.element_spec)
    can_stack = all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)
    if cycle_of(stage) > 1 or not can_stack:
        return None
    if not _inputs_fit(stage, 3 * ahead, situation) or not components.traces_the_same(stage.traced):
        return None
    changes = {"cycle_length": ahead, "num_parallel_calls": ahead} | order
    # Without the prefetch, tf.data fuses a last map with the batch, and then makes a call for each of its places.
    in_one_piece = components.with_edited_result(stage.traced, lambda part: part.prefetch(1).batch(_WHOLE_INPUT))
    pieces = stage.inputs[0].then(lambda dataset: dataset.interleave(in_one_piece, **changes), like=stage)
    name = stage.function_name or "f"
    code = f".interleave(lambda *key: {name}(*key).prefetch(1).batch(2**30), {keywords(changes)}).unbatch()"
    words = edits.at(stage, f"In place of {stage.label}, with `{name}` for its function, write:", code)
    new, call = pieces.then(lambda dataset: dataset.unbatch()), edits.anchor(stage)
    operations = [
        Rename(call=call, words=words, name="interleave"),
        WrapFunction(call=call, code="lambda *key: FUNCTION(*key).prefetch(1).batch(2**30)"),
        replace(edits.pass_to(stage, changes, "interleave"), words=None),
        replace(edits.add_after(stage, ".unbatch()", new), words=None),
    ]
    return _Way(new, operations, threads)


def _threads_for(cycle: int, stage: PlanStage, situation: Situation) -> int:
    """Return the threads that `cycle` open inputs hold while they wait. Twice as many again are opened early."""
    if stage.effects.runs_python or (may_wait(stage) and situation.causes.get(stage.key, "io") == "io"):
        return 3 * cycle
    return 0


def _inputs_fit(stage: PlanStage, count: int, situation: Situation) -> bool:
    """Return whether all that the stage makes of `count` inputs fits the memory budget."""
    sizes = situation.sizes
    elements, size = sizes.yield_per_input(stage), sizes.element_memory(stage)
    if elements is None or size is None:
        return False
    held = min(count, sizes.length(stage.inputs[0]).likely or count)
    return held * elements * size <= situation.settings.memory_budget
