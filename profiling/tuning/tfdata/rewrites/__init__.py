"""One rewrite to a file. Each is a function from the plan, and what is known of it, to the places where it applies."""

from collections.abc import Callable, Iterator

from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Opening, Situation
from dsource.profiling.tuning.tfdata.rewrites import (
    batch_first,
    cache,
    cache_then_shuffle,
    filter_first,
    parallel_interleave,
    parallel_map,
    prefetch,
    shuffle_first,
    whole_windows,
    wider_interleave,
)

# In the order that they are tried: those that remove work come before those that only spread it.
REWRITES: dict[str, Callable[[PlanStage, Situation], Iterator[Opening]]] = {
    "whole-windows": whole_windows.openings,
    "filter-first": filter_first.openings,
    "cache": cache.openings,
    "cache-then-shuffle": cache_then_shuffle.openings,
    "parallel-interleave": parallel_interleave.openings,
    "wider-interleave": wider_interleave.openings,
    "batch-first": batch_first.openings,
    "parallel-map": parallel_map.openings,
    "shuffle-first": shuffle_first.openings,
    "prefetch": prefetch.openings,
}
