"""A cache of endless data, or one that is never read to its end."""

from collections.abc import Iterator

import numpy as np

from dsource.pipeline.lengths import demand_on, finite_length, is_endless, replays
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.evidence import Evidence, ModeData, starts_over
from dsource.profiling.audit.pipeline import Pipeline, located, named, unfinished_stores
from dsource.profiling.audit.registry import APPLIED, Fault, Outcomes, Suspicion, check, graph_check

_LARGE = 256


@graph_check("cache-never-fills")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    for store in unfinished_stores(pipeline.root):
        if is_endless(store) or store not in pipeline.shared_stores:
            yield from _unfilled(pipeline, store, mode)


@check("cache-never-fills")
def cache_never_fills(evidence: Evidence) -> Outcomes:
    if any(unfinished_stores(data.root) for data in evidence.modes.values()):
        yield APPLIED
    for data in evidence.labelled:
        yield from _over_endless_generator(data, evidence.training.steps(data.mode), evidence.training.epochs)
    pipelines = {mode: data.pipeline for mode, data in evidence.modes.items() if data.pipeline.shows_stages}
    # Both halves of a split often read one cache, and the half that reaches its end fills it for the other.
    filled: set[object] = set()
    for pipeline in pipelines.values():
        filled.update(_identity(store) for store in unfinished_stores(pipeline.root) if replays(pipeline.root, store))
    for mode, pipeline in pipelines.items():
        if len(pipelines) == 1:  # The other half may be a data set that was not handed in.
            yield from in_graph(pipeline, mode)
            return
        for store in unfinished_stores(pipeline.root):
            if _identity(store) not in filled:
                yield from _unfilled(pipeline, store, mode)


def _over_endless_generator(data: ModeData, steps: int | None, epochs: int) -> Iterator[Fault]:
    """No graph shows that a generator never ends, so this goes by what was read."""
    for store in unfinished_stores(data.root):
        has_generator = any(stage.kind == "generator" for stage in store.walk(inner=True))
        if data.first.complete or not has_generator or is_endless(store) or finite_length(store) is not None:
            continue
        if any(stage.kind in ("take", "take_while") for stage in store.walk()):
            continue
        stream: Epoch | None = data.first
        if any(stage.kind == "repeat" for stage in data.root.downstream(store)):
            stream = data.pipeline.read_at(store.inputs[0])
        if stream is None or stream.complete:
            continue
        distinct = len(np.unique(stream.whole_keys))
        # Elements this large, such as whole batches, do not recur by chance.
        are_large = stream.feature_values >= _LARGE * stream.count
        if stream.count > 4 * distinct and (are_large or starts_over(stream.whole_keys)):
            reason = f"{stream.count:,} elements came without an end, and only {distinct:,} were distinct"
        elif steps and stream is data.first and len(stream.batch_sizes) > steps * max(epochs, 3):
            reason = f"{len(stream.batch_sizes):,} batches came without an end, where an epoch has {steps:,}"
        else:
            continue
        yield Suspicion(
            f"{named(store)} reads a generator that seems never to end: {reason}. Such a cache is never replayed, and "
            "grows for as long as it is read.",
            "Cut one pass off before caching, as in `ds.take(steps).cache().repeat()`, or remove the cache.",
            store,
            data.mode,
        )


def _identity(store: Stage) -> object:
    return store.arguments.get("filename") or store.arguments.get("path") or id(store.dataset)


def _unfilled(pipeline: Pipeline, store: Stage, mode: str) -> Iterator[Fault]:
    if is_endless(store):
        message = f"{named(store)} holds endless data, so it is never replayed, and grows for as long as it is read."
        yield Fault(message, "Cache before repeating: `ds.cache().repeat()`.", store, mode)
        return
    demand = demand_on(pipeline.root, store)
    is_users = store.called == store.kind
    if not (is_users and demand.limiter and demand.count is not None):
        return
    length = pipeline.length(store)
    if demand.count < length.least:
        message = (
            f"{located(demand.limiter)} stops reading {named(store)} after about {demand.count:,} of "
            f"{'' if length.exact else 'at least '}{length.least:,.0f} elements, so it is thrown away in every epoch."
        )
        yield Fault(message, "Cut first and cache what is left: `ds.take(n).cache()`.", store, mode)
