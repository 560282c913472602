"""Batch before the maps, so that their functions are called once for each batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from dsource.pipeline.construction import real_name
from dsource.pipeline.lengths import yields_batches
from dsource.pipeline.randomness import calls_are_independent
from dsource.pipeline.tfdata import batching, components
from dsource.pipeline.tfdata.functions import line_of_op
from dsource.profiling.tuning.changes import edit_line
from dsource.profiling.tuning.source.operations import Added, Call, Insert, Operation, PrependSize, Rename, WrapFunction
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage, commutes_with_maps, stops_reading
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation

# The elements that are mapped at once where no batch follows, fewer if they are large.
_CHUNK = 256
_CHUNK_BYTES = 4 << 20
_ONE_AT_A_TIME = ("ReadFile", "DecodeJpeg", "DecodePng", "DecodeImage", "DecodeGif", "DecodeBmp", "DecodeWav")


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    for stage in plan.stages():
        if _can_batch(plan, stage) and not any(_can_batch(plan, reader) for reader in plan.readers(stage)):
            yield stage.key, _variants(plan, stage, situation)


def _can_batch(plan: PlanStage, stage: PlanStage) -> bool:
    if stage.kind != "map" or not plan.can_edit(stage) or plan.skips_errors_after(stage):
        return False
    specs = tf.nest.flatten([stage.inputs[0].dataset.element_spec, stage.dataset.element_spec])
    return (
        all(isinstance(spec, tf.TensorSpec) for spec in specs)
        and not yields_batches(stage)
        and not stage.effects.runs_python
        and calls_are_independent(stage)
        and plan.can_run_ahead(stage)
        and stage.traced.drawing_ops <= batching.DRAWS_PER_ROW
        and stage.traced.op_types.isdisjoint(_ONE_AT_A_TIME)
    )


def _variants(plan: PlanStage, last: PlanStage, situation: Situation) -> Iterator[Proposal]:
    later = plan.after(last)
    between = list(itertools.takewhile(commutes_with_maps, later))
    batch = next(iter(later[len(between) :]), None)
    if batch and batch.kind == "batch" and plan.can_edit(batch):
        maps = _stackable_maps(plan, last, is_batched_next=True)
        if maps and situation.matters(maps) and _can_cross(maps, between, situation):
            proposal = _least_edited(plan, functools.partial(_after_the_batch, plan, maps, between, batch), situation)
            yield proposal
            if not situation.needs_fallback(plan, proposal):
                return
    # An element that is never read may fail, as a footer does, and would then fail its whole chunk.
    if any(map(_ends_early, later)):
        return
    maps = _stackable_maps(plan, last, is_batched_next=False)
    if maps and situation.matters(maps):
        largest = max(situation.sizes.element_memory(stage) or 1 for stage in (maps[0].inputs[0], *maps))
        chunk = min(_CHUNK, 2 ** int(math.log2(max(1, _CHUNK_BYTES / largest))))
        if chunk >= 8:
            yield _least_edited(plan, functools.partial(_in_chunks, plan, maps, chunk), situation)


def _least_edited(plan: PlanStage, propose: Callable[[bool], Proposal], situation: Situation) -> Proposal:
    """Return the proposal that edits inside the maps' functions, or failing that the one that wraps them."""
    proposal = propose(True)
    edits_inside = any(isinstance(operation, PrependSize | Rename) for operation in proposal.operations)
    if edits_inside and situation.is_barred(plan, proposal):
        wrapping = propose(False)
        if not situation.is_barred(plan, wrapping):
            return wrapping
    return proposal


def _ends_early(stage: PlanStage) -> bool:
    lengths = {feeder.stated_length for feeder in stage.inputs} - {None, math.inf}
    return stops_reading(stage) or (stage.kind == "zip" and len(lengths) > 1)


def _stackable_maps(plan: PlanStage, last: PlanStage, *, is_batched_next: bool) -> list[PlanStage]:
    """Return the longest run of maps up to `last` that only ever see values of one shape."""
    stackable = [is_batched_next] * len(components.results_of(last.traced))
    longest: list[PlanStage] = []
    run: list[PlanStage] = []
    for stage in itertools.takewhile(lambda stage: _can_batch(plan, stage), last.chain()):
        arguments = batching.stackable_arguments(stage.traced, stackable)
        if arguments is None:
            break
        stackable, run = arguments, [stage, *run]
        if all(stackable):
            longest = run
    return longest


def _can_cross(maps: list[PlanStage], between: list[PlanStage], situation: Situation) -> bool:
    """A shuffle buffer must not grow by holding the maps' inputs in place of their results."""
    if not any(stage.kind == "shuffle" for stage in between):
        return True
    before, after = map(situation.sizes.element_memory, (maps[0].inputs[0], maps[-1]))
    return before is not None and after is not None and before <= after


def _after_the_batch(
    plan: PlanStage, maps: list[PlanStage], between: list[PlanStage], batch: PlanStage, may_edit_inside: bool
) -> Proposal:
    instruction = f"Move this map to directly after {batch.located()}."
    # Each goes straight after the batch, so the last goes first.
    moves = [edits.move(stage, [*between, batch], instruction, is_ahead=False) for stage in reversed(maps)]
    new, changes = _on_batches(maps, maps[0].inputs[0].through([*between, batch]), may_edit_inside)
    operations = (*moves, *changes)
    return Proposal(plan=plan.replacing(batch, new), title=_title(maps), operations=operations, swaps={batch: new})


def _in_chunks(plan: PlanStage, maps: list[PlanStage], chunk: int, may_edit_inside: bool) -> Proposal:
    old, chunks = maps[-1], maps[0].inputs[0].then(lambda dataset: dataset.batch(chunk))
    code, calls = f".batch({chunk})", tuple(map(edits.anchor, maps))
    words = edits.at(maps[0], f"Before {maps[0].label}, add:", code)
    first = Insert(call=calls[0], words=words, code=code, key=chunks.key, is_before=True, spans=calls)
    batched, changes = _on_batches(maps, chunks, may_edit_inside)
    new = unbatched = batched.then(lambda dataset: dataset.unbatch())
    last = edits.add_after(old, ".unbatch()", new)
    if old.stated_length not in (None, math.inf) and plan.replacing(old, new).stated_length != plan.stated_length:
        new = new.then(tf.data.experimental.assert_cardinality(old.stated_length))
        code = ".unbatch().apply(tf.data.experimental.assert_cardinality({}))"
        last = edits.add_after(old, code.format(old.stated_length), new)
        last = dataclasses.replace(last, code=code.format("LENGTH"), length_before=Added(chunks.key))
    return Proposal(
        plan=plan.replacing(old, new),
        title=_title(maps),
        operations=(first, *changes, dataclasses.replace(last, suits_any_pipeline=False)),
        swaps={old: unbatched},  # without the asserted length, which a sample does not have
        buffers=True,
    )


def _title(maps: list[PlanStage]) -> str:
    return f"Batch before {', '.join(stage.label for stage in maps)}"


def _on_batches(maps: list[PlanStage], batches: PlanStage, may_edit_inside: bool) -> tuple[PlanStage, list[Operation]]:
    changes = []
    for stage in maps:
        batches, own_changes = _map_on_batches(stage, batches, may_edit_inside)
        changes += own_changes
    return batches, changes


def _map_on_batches(stage: PlanStage, batches: PlanStage, may_edit_inside: bool) -> tuple[PlanStage, list[Operation]]:
    """Return the map on batches, with the least that the user must change: nothing, a few calls, or a wrapper."""
    function, spec = stage.traced, batches.dataset.element_spec
    reshapes = None if function.drawing_ops else batching.ops_to_adapt(function)
    if reshapes == [] or function.drawing_ops:
        unchanged = _as_it_is(stage, batches)
        if unchanged:
            return unchanged, []
    if reshapes is not None and may_edit_inside:
        changes = _edits_in_function(stage, reshapes)
        if changes:
            return stage.on(batches, map_func=batching.vectorized(function, spec, as_by_hand=True)), changes
    name = stage.function_name or "f"
    code = "lambda *batch: tf.vectorized_map(lambda example: FUNCTION(*example), batch)"
    instruction = f"The function is written for one example, so in place of `{name}` pass:"
    words = edits.at(stage, instruction, code.replace("FUNCTION", name))
    wrap = WrapFunction(call=edits.anchor(stage), words=words, code=code)
    return stage.on(batches, map_func=batching.vectorized(function, spec)), [wrap]


def _as_it_is(stage: PlanStage, batches: PlanStage) -> PlanStage | None:
    """Return the map with its function traced on batches, if that graph provably treats each row as before."""
    try:
        new = stage.on(batches)
    except Exception:  # The function insists on one example.
        return None
    rows = tf.nest.flatten(batches.dataset.element_spec)[0].shape[:1]
    expected = tf.nest.map_structure(
        lambda spec: tf.TensorSpec(rows.concatenate(spec.shape), spec.dtype), stage.dataset.element_spec
    )
    keeps_rows_apart = new.dataset.element_spec == expected and batching.ops_to_adapt(new.traced) == []
    if keeps_rows_apart and components.traces_the_same(stage.traced):
        return new
    return None


def _edits_in_function(stage: PlanStage, reshapes: list[tf.Operation]) -> list[Operation]:
    """Return an edit for each call that is tied to one example, or none unless all are plain calls of the user's."""
    if components.has_constant_result(stage.traced):
        return []
    changes: dict[Call, Operation] = {}
    for op in stage.traced.concrete.graph.get_operations():
        if op.type == "ParseExampleV2" and "ParseSingleExample" in op.name:
            called, instruction = "parse_single_example", "In place of parse_single_example, call:"
            code = "tf.io.parse_example"
        elif op in reshapes:
            called, instruction, code = "reshape", "Reshape to:", str([-1, *op.outputs[0].shape])
        elif op.type == "EnsureShape" and op.outputs[0].shape.rank is not None:
            called, instruction = "ensure_shape", "Give ensure_shape the shape:"
            code = str([None, *op.outputs[0].shape])
        else:
            continue
        line = line_of_op(op)
        words = line and edit_line(line.file, line.number, instruction, code)
        if not line or not words or f"{called}(" not in (words.source or ""):
            return []
        call = Call(real_name(line.file), line.number, called)
        if called == "parse_single_example":  # The other parses a single example too.
            changes[call] = Rename(call=call, words=words, suits_any_pipeline=True, name=code)
        else:
            size = "-1" if called == "reshape" else "None"
            changes[call] = PrependSize(call=call, words=words, needs_one_use=True, size=size)
    return list(changes.values())
