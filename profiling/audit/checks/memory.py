"""A cache or shuffle buffer that is forecast to pass the machine's or container's memory."""

import dataclasses
import math
from collections.abc import Iterator

from dsource.machine import memory_limit
from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import (
    is_endless,
)
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.pipeline import (
    Forecast,
    Pipeline,
    located,
    named,
)
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check, graph_check
from dsource.units import format_bytes

_FIXES = {
    "cache": "Cache earlier, where the elements are smaller (before decoding, resizing or casting), or to a file: "
    "`ds.cache(path)`.",
    "shuffle": "Shuffle earlier, where elements are indices, file names or encoded records, or use a smaller buffer.",
}


@graph_check("memory")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    forecasts = filter(None, map(pipeline.forecast, _held_in_memory(pipeline.root)))
    return _too_large(dict.fromkeys(forecasts, mode))


@check("memory")
def memory(evidence: Evidence) -> Outcomes:
    forecasts: dict[int, tuple[Forecast, str]] = {}  # by the stage, which two modes may share
    for data in filter(None, (evidence.train, evidence.eval)):
        for stage in _held_in_memory(data.root):
            yield APPLIED
            # What was held while a whole epoch was read evidently fits, so it is not worth counting.
            fits = bool(data.epochs) and data.first.complete and data.pipeline.was_held_whole(stage)
            forecast = _with_declared_length(data, data.pipeline.forecast(stage, may_read=not fits))
            if forecast:
                forecasts[id(stage.dataset)] = forecast, data.mode
            if not fits and not (forecast and (forecast.exact or forecast.bytes > memory_limit()[0])):
                yield CannotTell(
                    f"what {located(stage)} holds in {data.mode} is too long to count; declare get_epoch_length"
                )
    yield from _too_large(dict(forecasts.values()))


def _held_in_memory(root: Stage) -> list[Stage]:
    """Return the shuffles and the caches in memory. A cache of endless data is for cache-never-fills to report."""
    stages = [stage for stage in root.data_stages("cache", "shuffle") if not stage.arguments.get("filename")]
    return [stage for stage in stages if not (stage.traits.stores and is_endless(stage))]


def _with_declared_length(data: ModeData, forecast: Forecast | None) -> Forecast | None:
    if forecast is None or forecast.exact or not data.declared_length:
        return forecast
    stage = forecast.stage
    # The declared length counts examples at the end, so it says little about batches or what a later stage repeats.
    is_multiplied = any(later.traits.yields in (Yields.REPEATS, Yields.PARTS) for later in data.root.downstream(stage))
    if (is_multiplied and not data.endless) or any(earlier.traits.batches for earlier in stage.data_stages()):
        return forecast
    count = data.declared_length
    if stage.arguments.get("buffer_size", -1) > 0:
        count = min(count, stage.arguments["buffer_size"])
    return dataclasses.replace(forecast, count=max(count, forecast.count), exact=True)


def _too_large(modes: dict[Forecast, str]) -> Iterator[Fault]:
    limit, owner = memory_limit()
    over = [forecast for forecast in modes if forecast.bytes > limit]
    # Caches add up. A shuffle buffer may share its tensors with a cache, so it is judged alone.
    caches = [forecast for forecast in modes if forecast.stage.traits.stores]
    total = sum(forecast.bytes for forecast in caches)
    others = ""
    if not over and total > limit:
        over = [max(caches, key=lambda forecast: forecast.bytes)]
        others = f", and all {len(caches)} caches {format_bytes(total)}"
    for forecast in over:
        size = "all of endless data"
        if forecast.count < math.inf:
            size = f"{'' if forecast.exact else 'about '}{forecast.count:,.0f} elements of "
            size += f"{format_bytes(forecast.element_bytes)}, or {format_bytes(forecast.bytes)}"
        message = f"{named(forecast.stage)} will hold {size}{others}. The {owner} has {format_bytes(limit)}."
        yield Fault(message, _FIXES[forecast.stage.kind], forecast.stage, modes[forecast])
