"""Shuffle before the slow stages, so that an epoch does not start by waiting for a buffer of their results."""

import itertools
from collections.abc import Iterator

from dsource.pipeline.randomness import reshuffles
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    if situation.considers("reorder"):
        for stage in plan.stages():
            if reshuffles(stage) and plan.can_edit(stage) and not stage.added:
                yield stage.key, _variants(plan, stage, situation)


def _variants(plan: PlanStage, shuffle: PlanStage, situation: Situation) -> Iterator[Proposal]:
    def can_pass(stage: PlanStage) -> bool:
        # With a remainder dropped, another order would drop other examples.
        is_batch = stage.kind == "batch" and not stage.arguments.get("drop_remainder")
        is_plain_map = stage.kind == "map" and not stage.effects.has_side_effects
        return (is_plain_map or is_batch or stage.kind == "prefetch") and plan.can_edit(stage)

    passed = list(itertools.takewhile(can_pass, shuffle.inputs[0].chain()))[::-1]
    if not passed or any(later.traits.by_position for later in plan.after(shuffle)) or plan.skips_errors_after(shuffle):
        return
    source, maps = passed[0].inputs[0], [stage for stage in passed if stage.kind == "map"]
    if not source.traits.is_source or source.traits.may_wait or not situation.matters(maps):
        return
    size = situation.sizes.cache_memory(source)
    if size is None or size > situation.settings.memory_budget:
        return
    # The whole source, which mixes at least as well as any buffer after it did.
    new = shuffle.on(source, buffer_size=source.stated_length).through(passed)
    resize = edits.pass_to(shuffle, {"buffer_size": "tf.data.UNKNOWN_CARDINALITY"})
    move = edits.move(shuffle, passed, f"Move this shuffle ahead of {passed[0].located()}.", is_ahead=True)
    yield Proposal(
        plan=plan.replacing(shuffle, new),
        title=f"Shuffle before {passed[0].label}",
        operations=(resize, move),
        swaps={},
        needs=frozenset({"reorder"}),
        caveat="Each epoch has the same examples, in another random order.",
        overlaps_step=True,
    )
