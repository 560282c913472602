"""What is random in a pipeline, what stays the same from epoch to epoch, and which calls may be reordered."""

import enum
from dataclasses import dataclass

from dsource.pipeline.lengths import S, replays, store_after
from dsource.pipeline.stage import Stage


class Order(enum.IntEnum):
    """How the order of a stage's elements compares between epochs."""

    FIXED = 0
    UNKNOWN = 1
    FRESH = 2


@dataclass(frozen=True)
class BakedDraws:
    """Numbers that NumPy or `random` drew while a function was traced, which its graph holds as constants."""

    traces: int
    differ: bool  # whether two traces gave different graphs; if not, the function seeds its own generator


def order_of(root: S, stage: S) -> Order:
    """Return whether `stage` gives its elements in a new order in each epoch of `root`."""
    if replays(root, stage):
        return Order.FIXED
    if reshuffles(stage):
        return Order.FRESH
    orders = [order_of(root, feeder) for feeder in stage.inputs]
    if _may_reorder(stage):
        orders.append(Order.UNKNOWN)
    return max(orders, default=Order.FIXED)


def shuffles(root: S) -> list[S]:
    """Return the shuffles that have something to shuffle."""
    return [stage for stage in root.data_stages("shuffle") if _mixes(stage)]


def reshuffles(stage: Stage) -> bool:
    """Return whether it is a shuffle that draws a new order each time that it is read."""
    return stage.kind == "shuffle" and _mixes(stage) and stage.arguments.get("reshuffle_each_iteration", True)


def freezer_of(root: S, shuffle: S) -> S | None:
    """Return what keeps a shuffle from giving a new order each epoch: itself, or a store after it."""
    if reshuffles(shuffle):
        return store_after(root, shuffle)
    return shuffle


def is_random(stage: Stage) -> bool:
    """Return whether it can give another result for the same input. Python code cannot be seen into."""
    return stage.traits.is_random or stage.effects.draws or stage.effects.shuffles_inside


def may_be_repeatable(stage: Stage) -> bool:
    """Return whether only what cannot be seen could make its epochs differ: Python, or variables that it only reads."""
    if stage.kind == "shuffle":
        return not reshuffles(stage)
    effects = stage.effects
    return not (is_random(stage) or effects.draws_from_seed or effects.has_side_effects or effects.hides_stages)


def is_repeatable(stage: Stage) -> bool:
    """Return whether this one stage is known to do the same in every epoch."""
    return may_be_repeatable(stage) and not stage.effects.uses_state


def is_same_in_every_process(stage: Stage) -> bool:
    """Return whether two processes that build this stage would, on one input, get the same elements in one order."""
    if stage.kind == "shuffle":
        return not _mixes(stage) or (stage.is_seeded and not reshuffles(stage))
    return not is_random(stage)


def holds_a_draw(stage: Stage) -> bool:
    """Return whether a copy of it would settle on another random outcome. Users split their data with such stages."""
    if stage.kind == "shuffle":
        return _mixes(stage) and not reshuffles(stage) and not stage.is_seeded
    if stage.kind == "cache" and not stage.arguments.get("filename"):
        return any(is_random(earlier) and not is_repeatable(earlier) for earlier in stage.walk())
    return False


def splits_cached_python(root: Stage) -> bool:
    """Return whether it picks elements by their place in a cache of Python code, which may have shuffled them."""
    for cache in root.data_stages("cache"):
        holds_python = not cache.arguments.get("filename") and any(each.effects.runs_python for each in cache.walk())
        if holds_python and any(later.traits.by_position for later in root.downstream(cache)):
            return True
    return False


def remembers_reads(stage: Stage) -> bool:
    """Return whether reading it changes what it gives later: a store fills, and a seeded order moves on an epoch."""
    if stage.traits.stores:
        return not stage.is_finished
    return stage.is_seeded and (reshuffles(stage) or bool(stage.arguments.get("rerandomize_each_iteration")))


def calls_are_independent(stage: Stage) -> bool:
    """Return whether its function, Python code aside, may run on the elements in any order."""
    effects = stage.effects
    return not (effects.has_side_effects or effects.draws_in_sequence or effects.hides_stages)


def _mixes(shuffle: Stage) -> bool:
    return shuffle.arguments.get("buffer_size") != 1 and shuffle.stated_length not in (0, 1)


def _may_reorder(stage: Stage) -> bool:
    """Return whether something that the graph does not show may choose the order."""
    if stage.kind == "map":
        return stage.effects.permutes or (stage.effects.uses_state and _reads_only_counters(stage))
    if stage.kind == "shuffle":
        return False
    if stage.function:
        return is_random(stage) or stage.effects.uses_state
    return stage.traits.is_random or (stage.traits.may_wait and not stage.traits.stores)


def _reads_only_counters(stage: Stage) -> bool:
    """A map with state that gets nothing but a counter may be choosing the examples itself."""
    sources = [earlier for earlier in stage.data_stages() if not earlier.inputs]
    return not shuffles(stage) and all(source.kind in ("range", "from_tensors") for source in sources)
