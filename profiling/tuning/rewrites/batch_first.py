"""Batch before the maps, so that their functions are called once for each batch."""

import functools
import math
from collections.abc import Iterator
from itertools import pairwise

import tensorflow as tf

from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tfdata import batching, components
from dsource.profiling.tfdata.randomness import runs_python, stateful_draws
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import add_after, edit_at, edit_line, function_name, located, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation
from dsource.usercode import library_of

# The elements that are mapped at once where no batch follows, fewer if they are large.
_CHUNK = 256
_CHUNK_BYTES = 4 << 20
_COMMUTE_WITH_MAP = ("shuffle", "repeat", "prefetch", "with_options")
_ONE_AT_A_TIME = ("ReadFile", "DecodeJpeg", "DecodePng", "DecodeImage", "DecodeGif", "DecodeBmp", "DecodeWav")


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    for step in plan.steps():
        if _can_batch(plan, step) and not any(_can_batch(plan, reader) for reader in plan.readers(step)):
            yield Opening(step.key, functools.partial(_variants, plan, step, situation))


def _can_batch(plan: Step, step: Step) -> bool:
    if step.kind != "map" or not facts.can_edit(plan, step) or facts.skips_errors_after(plan, step):
        return False
    specs = tf.nest.flatten([step.inputs[0].dataset.element_spec, step.dataset.element_spec])
    last_grouping = next((s.kind for s in step.chain() if s.kind.endswith("batch")), "unbatch")
    return (
        all(isinstance(spec, tf.TensorSpec) for spec in specs)
        and last_grouping == "unbatch"
        and not runs_python(step)
        and facts.calls_are_independent(step)
        and facts.can_run_ahead(plan, step)
        and stateful_draws(step) <= batching.DRAWS_PER_ROW
        and step.traced.op_types.isdisjoint(_ONE_AT_A_TIME)
    )


def _variants(plan: Step, last: Step, situation: Situation) -> Iterator[Proposal]:
    between: list[Step] = []
    for step in plan.after(last):
        if step.kind == "batch" and facts.can_edit(plan, step):
            maps = _stackable_run(plan, last, is_batched_next=True)
            if maps and situation.matters(maps) and _can_cross(maps, between, situation):
                yield from _ways(plan, maps, between, step, situation)
                return
        if step.kind not in _COMMUTE_WITH_MAP or facts.is_sealed(step):
            break
        between.append(step)
    # An element that is never read may fail, as a footer does, and would then fail its whole chunk.
    if any(map(_ends_early, plan.after(last))):
        return
    maps = _stackable_run(plan, last, is_batched_next=False)
    if maps and situation.matters(maps):
        yield from _ways(plan, maps, [], None, situation)


def _ends_early(step: Step) -> bool:
    lengths = {feeder.length for feeder in step.inputs if feeder.length >= 0}
    return step.kind.startswith("take") or (step.kind == "zip" and len(lengths) > 1)


def _stackable_run(plan: Step, last: Step, *, is_batched_next: bool) -> list[Step]:
    """The maps up to `last` that only ever see values of one shape."""
    stackable = [is_batched_next] * len(components.results_of(last.traced))
    longest: list[Step] = []
    run: list[Step] = []
    for step in last.chain():
        found = batching.stackable_arguments(step.traced, stackable) if _can_batch(plan, step) else None
        if found is None:
            break
        stackable, run = found, [step, *run]
        longest = run if all(stackable) else longest
    return longest


def _can_cross(maps: list[Step], between: list[Step], situation: Situation) -> bool:
    """A shuffle buffer must not grow by holding the maps' inputs in place of their results."""
    if not any(step.kind == "shuffle" for step in between):
        return True
    before, after = (situation.sizes.element_bytes(step) for step in (maps[0].inputs[0], maps[-1]))
    return before is not None and after is not None and before <= after


def _ways(
    plan: Step, maps: list[Step], between: list[Step], batch: Step | None, situation: Situation
) -> Iterator[Proposal]:
    start = maps[0].inputs[0]
    if batch:
        old, new = batch, start.through([*between, batch])
        edits = [edit_at(step, f"Move this map to directly after {located(batch)}.") for step in maps[:1]]
        edits += [edit_at(step, f"Move this map along, to follow {named(before)}.") for before, step in pairwise(maps)]
    else:
        largest = max(situation.sizes.element_bytes(step) or 1 for step in (start, *maps))
        chunk = min(_CHUNK, 2 ** int(math.log2(max(1, _CHUNK_BYTES / largest))))
        if chunk < 8:
            return
        old, new = maps[-1], start.then(lambda dataset: dataset.batch(chunk))
        edits = [edit_at(maps[0], f"Before {named(maps[0])}, add:", f".batch({chunk})")]
    for step in maps:
        new, changes = _on_batches(step, new)
        edits += changes
    swapped = new = new if batch else new.then(lambda dataset: dataset.unbatch())
    if not batch:
        code = ".unbatch()"
        if new.length != old.length >= 0:
            new = new.then(tf.data.experimental.assert_cardinality(old.length))
            code += f".apply(tf.data.experimental.assert_cardinality({old.length}))"
        edits.append(add_after(maps[-1], code))
    yield Proposal(
        plan=plan.replacing(old, new),
        title=f"Batch before {', '.join(map(named, maps))}",
        edits=tuple(edits),
        swaps=((old, swapped),),  # without the asserted length, which a sample does not have
    )


def _on_batches(step: Step, batches: Step) -> tuple[Step, list[Edit]]:
    """The map on batches with the least that the user must change: nothing, a few calls, or a wrapper."""
    function, spec = step.traced, batches.dataset.element_spec
    reshapes = None if stateful_draws(step) else batching.ops_to_adapt(function)
    if (reshapes == [] or stateful_draws(step)) and (unchanged := _as_it_is(step, batches)):
        return unchanged, []
    edits = _edits_in_function(step, reshapes) if reshapes is not None else []
    if edits:
        return step.on(batches, map_func=batching.vectorized(function, spec, as_by_hand=True)), edits
    name = function_name(step, "f")
    code = f"lambda *batch: tf.vectorized_map(lambda example: {name}(*example), batch)"
    wrap = edit_at(step, f"The function is written for one example, so in place of `{name}` pass:", code)
    return step.on(batches, map_func=batching.vectorized(function, spec)), [wrap]


def _as_it_is(step: Step, batches: Step) -> Step | None:
    try:
        new = step.on(batches)
    except Exception:  # The function insists on one example.
        return None
    rows = tf.nest.flatten(batches.dataset.element_spec)[0].shape[:1]
    expected = tf.nest.map_structure(
        lambda spec: tf.TensorSpec(rows.concatenate(spec.shape), spec.dtype), step.dataset.element_spec
    )
    is_sound = new.dataset.element_spec == expected and batching.ops_to_adapt(new.traced) == []
    return new if is_sound and components.traces_the_same(step.traced) else None


def _edits_in_function(step: Step, reshapes: list[tf.Operation]) -> list[Edit]:
    """Empty unless every call that is tied to one example is a plain one on a line of the user's."""
    ops = step.traced.concrete.graph.get_operations()
    wanted = [
        (op, "parse_single_example", "In place of parse_single_example, call:", "tf.io.parse_example")
        for op in ops
        if _parses_one(op)
    ]
    wanted += [(op, "reshape", "Reshape to:", str([-1, *op.outputs[0].shape])) for op in reshapes]
    wanted += [
        (op, "ensure_shape", "Give ensure_shape the shape:", str([None, *op.outputs[0].shape]))
        for op in ops
        if op.type == "EnsureShape" and op.outputs[0].shape.rank is not None
    ]
    edits = []
    for op, called, instruction, code in wanted:
        frames = [frame for frame in op.traceback if library_of(frame.filename) is None]
        edit = edit_line(frames[-1].filename, frames[-1].lineno, instruction, code) if frames else None
        if edit is None or f"{called}(" not in (edit.source or ""):
            return []
        edits.append(edit)
    has_constant_result = any(
        not components.ops_behind([result]) & {argument.op for argument in components.arguments_of(step.traced)}
        for result in components.results_of(step.traced)
    )
    return [] if has_constant_result else list(dict.fromkeys(edits))


def _parses_one(op: tf.Operation) -> bool:
    return op.type == "ParseExampleV2" and "ParseSingleExample" in op.name
