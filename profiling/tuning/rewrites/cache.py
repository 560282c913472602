"""Cache in memory at the last point that is the same in every epoch, moving maps ahead of a shuffle to get there."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dsource.profiling.audit.machine import format_bytes
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import add_after, edit_at, located, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation

PURITY = (
    "dsource cannot see whether {names} gives the same result in every epoch. A cache would freeze any randomness "
    "or change in it."
)
_IN_MEMORY = ("from_tensor_slices", "from_tensors", "range", "zip", *facts.TRANSPARENT)
# Past this size, filling memory takes long enough that a smaller cache further up may be faster.
_LARGE_BYTES = 200 << 20


@dataclass(frozen=True)
class _Point:
    step: Step  # what is cached
    old: Step  # the part of the plan that gives way to the cache and `rest`
    moved: tuple[Step, ...] = ()
    rest: tuple[Step, ...] = ()


def openings(plan: Step, situation: Situation) -> Iterator[Opening]:
    if situation.settings.epochs < 2:
        if situation.matters(uncached(plan)):
            situation.note("No cache was tried, since there is one epoch. Pass --epochs N if you train for more.")
        return
    for is_safe in (facts.may_be_repeatable, facts.is_repeatable):
        is_wanted = is_safe is facts.is_repeatable or situation.considers("cache_python")
        for last in _last_repeatable(plan, is_safe) if is_wanted else ():
            variants = functools.partial(_variants, plan, last, is_safe, situation)
            yield Opening((last.key, is_safe), variants)


def _last_repeatable(plan: Step, is_safe: Callable[[Step], bool]) -> list[Step]:
    def qualifies(step: Step) -> bool:
        is_repeated = any(earlier.kind == "repeat" for earlier in step.chain())
        return not is_repeated and all(map(is_safe, step.steps()))

    good = [step for step in plan.steps() if qualifies(step)]
    return [step for step in good if not any(reader in good for reader in plan.readers(step))]


def _variants(plan: Step, last: Step, is_safe: Callable[[Step], bool], situation: Situation) -> Iterator[Proposal]:
    filling = situation.sizes.filling_caches(plan)
    if any(later in filling for later in plan.after(last)):
        return
    hoisted = _hoisted_points(plan, last, is_safe) if situation.sizes.is_read_to_the_end(plan, last) else ()
    points = itertools.chain(hoisted, _points_up_from(plan, last, situation))
    chosen = math.inf
    for point in points:
        saved = uncached(point.step)
        is_unknown = any(not facts.is_repeatable(step) for step in point.step.steps())
        if is_unknown != (is_safe is facts.may_be_repeatable) or not saved or not situation.matters(saved):
            continue
        size = fitting_bytes(plan, point.step, situation)
        if size is not None and size <= chosen / 2:
            yield _proposal(plan, point, size)
            if size < _LARGE_BYTES or chosen < math.inf:
                return
            chosen = size


def _points_up_from(plan: Step, step: Step, situation: Situation) -> Iterator[_Point]:
    if step.kind == "cache":
        return
    # Before a prefetch of the user's own; a library's can only be followed.
    is_better_before = step.kind == "prefetch" and facts.can_follow(plan, step.inputs[0])
    # From the second epoch on, a cache leaves out an element that failed, and raises no error in its place.
    can_go_here = facts.can_follow(plan, step) and not facts.errors_cost_others(plan, step)
    if not is_better_before and can_go_here and situation.sizes.is_read_to_the_end(plan, step):
        yield _Point(step, step)
    for feeder in step.inputs:
        yield from _points_up_from(plan, feeder, situation)


def _hoisted_points(plan: Step, last: Step, is_safe: Callable[[Step], bool]) -> Iterator[_Point]:
    """A shuffle's order depends only on its seed and on how many elements it gets, so a map may go before it."""
    moved: list[Step] = []
    rest: list[Step] = []
    points = []
    for step in plan.after(last) if facts.can_follow(plan, last) else ():
        if step.kind == "map" and is_safe(step) and facts.can_edit(plan, step):
            moved.append(step)
            points.append((step, tuple(moved), tuple(rest)))
        elif step.kind in ("shuffle", "repeat", "prefetch", "with_options") and not facts.is_sealed(step):
            rest.append(step)
        else:
            break
    for old, maps, others in reversed(points):
        # An element that fails must keep failing where it did.
        if any(step.kind in ("shuffle", "repeat") for step in others) and not facts.skips_errors_after(plan, old):
            yield _Point(last.through(maps), old, maps, others)


def uncached(step: Step) -> list[Step]:
    """The work that a cache after `step` would save."""
    cached = [earlier for cache in step.steps() if cache.kind == "cache" for earlier in cache.steps()]
    return [earlier for earlier in step.steps() if earlier not in cached and earlier.kind not in _IN_MEMORY]


def fitting_bytes(plan: Step, step: Step, situation: Situation) -> float | None:
    """The size of a cache after `step`, if it is known and within what is left of the budget."""
    sizes = situation.sizes
    taken = sum(sizes.total_bytes(cache) or 0 for cache in plan.steps() if cache.kind == "cache" and cache.added)
    size, budget = sizes.total_bytes(step), situation.settings.memory_budget
    if size is None and sizes.length(step) is None:
        situation.note("No cache was tried where the data did not come to an end in time, since its size is unknown.")
    elif size is not None and budget < taken + size < math.inf:
        situation.note(
            f"A cache after {located(step)} would need about {format_bytes(size)}, which is past the memory budget "
            f"of {format_bytes(budget)} (--memory-budget).",
            topic="memory",
        )
    return size if size is not None and taken + size <= budget else None


def purity_caveat(step: Step) -> str | None:
    unknown = [earlier for earlier in step.steps() if earlier.kind != "shuffle" and not facts.is_repeatable(earlier)]
    return PURITY.format(names=" or ".join(dict.fromkeys(map(located, unknown)))) if unknown else None


def _proposal(plan: Step, point: _Point, size: float) -> Proposal:
    new = point.step.then(lambda dataset: dataset.cache()).through(point.rest)
    moves = [edit_at(step, f"Move this map ahead of {located(point.rest[0])}.") for step in point.moved]
    caveat = purity_caveat(point.step)
    ahead = f", ahead of the {point.rest[0].kind}" if point.moved else ""
    return Proposal(
        plan=plan.replacing(point.old, new),
        title=f"Cache after {named(point.step)}{ahead} (about {format_bytes(size)} of memory)",
        edits=(*moves, add_after(point.step, ".cache()")),
        swaps=((point.old, new),),
        replayed=point.step,
        needs=frozenset({"cache_python"} if caveat else ()),
        caveat=caveat,
    )
