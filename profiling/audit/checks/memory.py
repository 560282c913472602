"""A cache or shuffle buffer that is forecast to pass the machine's or container's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.profiling.audit import machine, tree
from dsource.profiling.audit.forecast import Forecast, Forecaster, buffers
from dsource.profiling.audit.machine import format_bytes
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, located, named, tree_check

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.evidence import Evidence

_FIXES = {
    "cache": "Cache earlier, where the elements are smaller (before decoding, resizing or casting), or to a file: "
    "`ds.cache(path)`.",
    "shuffle": "Shuffle earlier, where elements are indices, file names or encoded records, or use a smaller buffer.",
}


@tree_check("memory")
def in_tree(root: Stage, mode: str) -> Iterator[Fault]:
    forecaster = Forecaster()
    forecasts = (forecaster.forecast(stage) for stage in _filled(root))
    return _too_large({forecast: mode for forecast in forecasts if forecast})


@check("memory")
def memory(evidence: Evidence) -> Outcomes:
    forecasts: dict[int, tuple[Forecast, str]] = {}
    limit = machine.memory_limit()[0]
    for mode, data in evidence.modes.items():
        for stage in _filled(data.root) if data.root and mode != "infer" else ():
            assert data.pipeline
            # What was held while a whole epoch was read evidently fits.
            held = data.epochs and data.first.complete and stage not in data.pipeline.copy.changes
            forecast = (Forecaster() if held else data.pipeline.forecaster).forecast(stage)
            if forecast and not forecast.exact and data.declared_length and not any(tree.stages(stage, *tree.BATCHES)):
                count = min(data.declared_length, abs(stage.arguments.get("buffer_size", math.inf)) or math.inf)
                forecast = Forecast(stage, max(count, forecast.count), forecast.element_bytes, exact=True)
            if forecast:
                forecasts[id(stage.dataset)] = forecast, mode
            if not held and not (forecast and (forecast.exact or forecast.bytes > limit)):
                yield CannotTell(
                    f"what {located(stage)} holds in {mode} is too long to count; declare get_epoch_length"
                )
    yield from _too_large(dict(forecasts.values()))


def _filled(root: Stage) -> list[Stage]:
    """A cache of endless data is cache-never-fills' to report."""
    return [stage for stage in buffers(root) if stage.kind == "shuffle" or not tree.is_endless(stage)]


def _too_large(forecasts: dict[Forecast, str]) -> Iterator[Fault]:
    limit, owner = machine.memory_limit()
    over = [forecast for forecast in forecasts if forecast.bytes > limit]
    # Caches add up. A shuffle buffer may share its tensors with a cache, so it is judged alone.
    caches = [forecast for forecast in forecasts if forecast.stage.kind == "cache"]
    total = sum(forecast.bytes for forecast in caches)
    others = ""
    if not over and total > limit:
        over, others = [max(caches, key=lambda one: one.bytes)], f", and all {len(caches)} caches {format_bytes(total)}"
    for forecast in over:
        size = "all of endless data"
        if forecast.count < math.inf:
            size = f"{'' if forecast.exact else 'about '}{forecast.count:,.0f} elements of "
            size += f"{format_bytes(forecast.element_bytes)}, or {format_bytes(forecast.bytes)}"
        yield Fault(
            f"{named(forecast.stage)} will hold {size}{others}. The {owner} has {format_bytes(limit)}.",
            _FIXES[forecast.stage.kind],
            forecast.stage,
            forecasts[forecast],
        )
