"""Cache in memory at the last point that is the same in every epoch, moving maps ahead of a shuffle to get there."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dsource.pipeline.randomness import is_repeatable, may_be_repeatable
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage, commutes_with_maps
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation
from dsource.units import format_bytes

# Past this size, filling memory takes long enough that a smaller cache further up may be faster.
_LARGE_BYTES = 200 << 20
IsSafe = Callable[[PlanStage], bool]


@dataclass(frozen=True)
class _Point:
    cached: PlanStage
    old: PlanStage  # the part of the plan that gives way to the cache and `rest`
    moved: tuple[PlanStage, ...] = ()
    rest: tuple[PlanStage, ...] = ()


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    if situation.settings.epochs < 2:
        if situation.matters(uncached(plan)):
            situation.note("No cache was tried, since there is one epoch. Pass --epochs N if you train for more.")
        return
    for is_safe in (may_be_repeatable, is_repeatable):
        if is_safe is may_be_repeatable and not situation.considers("cache_python"):
            continue
        cacheable = [stage for stage in plan.stages() if _is_cacheable(stage, is_safe)]
        for last in cacheable:
            if not any(reader in cacheable for reader in plan.readers(last)):
                yield (last.key, is_safe), _variants(plan, last, is_safe, situation)


def _is_cacheable(stage: PlanStage, is_safe: IsSafe) -> bool:
    is_repeated = any(earlier.kind == "repeat" for earlier in stage.chain())
    # A snapshot may read its shards back in another order than that of the epoch which wrote them.
    return not is_repeated and all(is_safe(earlier) and earlier.kind != "snapshot" for earlier in stage.walk())


def _variants(plan: PlanStage, last: PlanStage, is_safe: IsSafe, situation: Situation) -> Iterator[Proposal]:
    if set(situation.sizes.filling_stores(plan)) & set(plan.after(last)):
        return
    points = _points_up_from(plan, last, situation)
    if situation.sizes.would_fill(plan, last) and plan.can_follow(last):
        points = itertools.chain(_points_after_moving_maps(plan, last, is_safe), points)
    chosen = math.inf
    for point in points:
        is_proved = all(map(is_repeatable, point.cached.walk()))
        if is_proved != (is_safe is is_repeatable) or not situation.matters(uncached(point.cached)):
            continue
        size = fitting_bytes(plan, point.cached, situation)
        if size is not None and size <= chosen / 2:
            proposal = _proposal(plan, point, size)
            yield proposal
            if situation.needs_fallback(plan, proposal):
                continue
            if size < _LARGE_BYTES or chosen < math.inf:
                return
            chosen = size


def _points_up_from(plan: PlanStage, stage: PlanStage, situation: Situation) -> Iterator[_Point]:
    if stage.traits.stores:
        return
    # Before a prefetch of the user's own; a library's can only be followed.
    is_better_before = stage.kind == "prefetch" and plan.can_follow(stage.inputs[0])
    # From the second epoch on, a cache leaves out an element that failed, and raises no error in its place.
    can_go_here = plan.can_follow(stage) and not plan.errors_cost_others(stage)
    if not is_better_before and can_go_here and situation.sizes.would_fill(plan, stage):
        yield _Point(stage, stage)
    for feeder in stage.inputs:
        yield from _points_up_from(plan, feeder, situation)


def _points_after_moving_maps(plan: PlanStage, last: PlanStage, is_safe: IsSafe) -> Iterator[_Point]:
    """Yield the points that open up when later maps move ahead of a shuffle or a repeat, the latest first."""
    moved: list[PlanStage] = []
    rest: list[PlanStage] = []
    choices = []
    for stage in plan.after(last):
        if stage.kind == "map" and is_safe(stage) and plan.can_edit(stage):
            moved.append(stage)
            choices.append((tuple(moved), tuple(rest)))
        elif commutes_with_maps(stage):
            rest.append(stage)
        else:
            break
    for maps, passed in reversed(choices):
        # An element that fails must keep failing where it did.
        if not all(stage.traits.is_transparent for stage in passed) and not plan.skips_errors_after(maps[-1]):
            yield _Point(last.through(maps), maps[-1], maps, passed)


def uncached(stage: PlanStage) -> list[PlanStage]:
    """Return the stages whose work a cache after `stage` would save."""
    stored = {earlier for store in stage.walk() if store.traits.stores for earlier in store.walk()}
    return [earlier for earlier in stage.stages() if earlier not in stored and _does_work(earlier)]


def _does_work(stage: PlanStage) -> bool:
    if stage.traits.is_source:
        return stage.traits.may_wait
    return not stage.traits.is_transparent and stage.kind != "zip"


def fitting_bytes(plan: PlanStage, stage: PlanStage, situation: Situation) -> float | None:
    """Return the size of a cache after `stage`, if it is known and within what is left of the budget."""
    sizes, budget = situation.sizes, situation.settings.memory_budget
    size = sizes.cache_memory(stage)
    if sizes.most_elements(stage) is None:
        situation.note("No cache was tried where the data did not come to an end in time, since its size is unknown.")
    if size is None or size == math.inf:
        return None
    taken = sum(sizes.cache_memory(cache) or 0 for cache in plan.stages() if cache.kind == "cache" and cache.added)
    if taken + size <= budget:
        return size
    situation.note(
        f"A cache after {stage.located()} would need about {format_bytes(size)}, which is past the memory budget "
        f"of {format_bytes(budget)} (--memory-budget).",
        topic="memory",
    )
    return None


def purity_caveat(stage: PlanStage) -> str | None:
    names = [each.located() for each in stage.stages() if each.kind != "shuffle" and not is_repeatable(each)]
    if not names:
        return None
    return (
        f"dsource cannot see whether {' or '.join(dict.fromkeys(names))} gives the same result in every epoch. "
        "A cache would freeze what comes from outside the script, such as a server's answers."
    )


def _proposal(plan: PlanStage, point: _Point, size: float) -> Proposal:
    cache = point.cached.then(lambda dataset: dataset.cache())
    new, moves = cache.through(point.rest), []
    for stage in point.moved:
        passed = [each for each in point.rest if stage in plan.after(each)]
        if passed:
            moves.append(edits.move(stage, passed, f"Move this map ahead of {passed[0].located()}.", is_ahead=True))
    caveat = purity_caveat(point.cached)
    title = f"Cache after {point.cached.label}"
    if point.moved:
        title += f", ahead of the {point.rest[0].kind}"
    return Proposal(
        plan=plan.replacing(point.old, new),
        title=f"{title} (about {format_bytes(size)} of memory)",
        operations=(*moves, edits.add_after(point.cached, ".cache()", cache, plan)),
        swaps={point.old: new},
        replayed=point.cached,
        needs=frozenset({"cache_python"} if caveat else ()),
        caveat=caveat,
    )
