"""A cache of endless data, or one that is never read to its end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.profiling.audit import tree
from dsource.profiling.audit.forecast import Forecaster
from dsource.profiling.audit.registry import Fault, Outcomes, check, located, named, tree_check

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.evidence import Evidence


@tree_check("cache-never-fills")
def in_tree(root: Stage, mode: str) -> Iterator[Fault]:
    for cache, fault in _unfilled(root, mode, Forecaster()):
        if tree.is_endless(cache) or not tree.has_other_readers(root, cache):
            yield fault


@check("cache-never-fills")
def cache_never_fills(evidence: Evidence) -> Outcomes:
    pipelines = {mode: data.pipeline for mode, data in evidence.modes.items() if data.pipeline}
    # Both halves of a split often read one cache, and the half that reaches its end fills it for the other.
    filled = {
        _identity(cache)
        for pipeline in pipelines.values()
        for cache in tree.stages(pipeline.root, "cache")
        if tree.fills(pipeline.root, cache)
    }
    for mode, pipeline in pipelines.items():
        for cache, fault in _unfilled(pipeline.root, mode, pipeline.forecaster):
            elsewhere = len(pipelines) == 1 and not tree.is_endless(cache) and cache in pipeline.shared_caches
            if _identity(cache) not in filled and not elsewhere:
                yield fault


def _identity(cache: Stage) -> object:
    return cache.arguments.get("filename") or id(cache.dataset)


def _unfilled(root: Stage, mode: str, forecaster: Forecaster) -> Iterator[tuple[Stage, Fault]]:
    for cache in tree.stages(root, "cache"):
        wanted, limiter = tree.demand(root, cache)
        is_users = cache.site is None or cache.site.called == "cache"
        if tree.is_endless(cache):
            message = (
                f"{named(cache)} holds endless data, so it is never replayed, and grows for as long as it is read."
            )
            yield cache, Fault(message, "Cache before repeating: `ds.cache().repeat()`.", cache, mode)
        elif limiter and is_users and wanted < math.inf:
            length, exact = forecaster.length(cache)
            if wanted < length:
                message = (
                    f"{located(limiter)} stops reading {named(cache)} after about {wanted:,} of "
                    f"{'' if exact else 'at least '}{length:,.0f} elements, so it is thrown away in every epoch."
                )
                yield cache, Fault(message, "Cut first and cache what is left: `ds.take(n).cache()`.", cache, mode)
