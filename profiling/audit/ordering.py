"""Whether a stage's order changes from epoch to epoch, as far as the tree shows."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from dsource.profiling.audit import tree
from dsource.profiling.tfdata import randomness

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage


class Order(enum.IntEnum):
    FIXED = 0
    UNKNOWN = 1
    FRESH = 2


def order_of(root: Stage, stage: Stage) -> Order:
    if stage.kind == "cache" and tree.fills(root, stage):
        return Order.FIXED
    if reshuffles(stage):
        return Order.FRESH
    own = Order.UNKNOWN if _may_reorder(stage) else Order.FIXED
    return max([own, *(order_of(root, feeder) for feeder in stage.inputs)])


def shuffles(root: Stage) -> list[Stage]:
    """The shuffles that have something to shuffle."""
    found = tree.stages(root, "shuffle")
    return [stage for stage in found if stage.arguments.get("buffer_size") != 1 and stage.length not in (0, 1)]


def reshuffles(stage: Stage) -> bool:
    fresh = stage.kind == "shuffle" and stage.arguments.get("reshuffle_each_iteration", True)
    return fresh and stage in shuffles(stage)


def freezer(root: Stage, shuffle: Stage) -> Stage | None:
    """What keeps this shuffle from giving a new order each epoch: itself, or a cache."""
    return tree.cache_after(root, shuffle) if reshuffles(shuffle) else shuffle


def _may_reorder(stage: Stage) -> bool:
    if stage.kind == "map":
        is_sampler = randomness.uses_state(stage) and _reads_counters(stage)
        return is_sampler or "RandomShuffle" in randomness.stateful_draws(stage)
    known = (*tree.ONE_FOR_ONE, *tree.BATCHES, *tree.SPLITS, "repeat", "zip", "concatenate", "unbatch", "range")
    if stage.kind in (*known, "from_tensor_slices", "from_tensors"):
        return False
    return stage.function is None or randomness.is_random(stage) or randomness.uses_state(stage)


def _reads_counters(stage: Stage) -> bool:
    """A stateful map over a counter may choose the examples itself."""
    before = list(tree.stages(stage))
    return not shuffles(stage) and all(other.inputs or other.kind in ("range", "from_tensors") for other in before)
