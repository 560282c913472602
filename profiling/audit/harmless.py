"""A copy of a pipeline that is harmless to read: it writes no files, and its buffers fit in memory and in time."""

from __future__ import annotations

import os
from typing import Any

from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.forecast import SLOT_BYTES, Forecaster
from dsource.profiling.audit.machine import format_bytes
from dsource.profiling.audit.reader import Reader
from dsource.profiling.audit.registry import located
from dsource.profiling.tfdata.rebuild import OpaqueStageError, rebuild
from dsource.profiling.tfdata.stage import Stage

_SMALL_BUFFER = 10_000


class UnreadableError(Exception):
    """No harmless copy can be made. The message says why."""


class HarmlessCopy:
    """`datasets` has the copy of each stage. Most pipelines need no change, and are their own copy.

    `shared` holds the copies that other modes made, so that a shuffle which both use keeps one order.
    """

    def __init__(self, root: Stage, reader: Reader, forecaster: Forecaster, shared: dict[int, Any]) -> None:
        self.datasets: dict[Stage, Any] = {}
        self.changes: dict[Stage, dict[str, Any] | None] = {}  # new arguments, or None for a stage that is left out
        self.distortion: str | None = None  # a change that alters the order of the examples
        self._reader, self._forecaster = reader, forecaster
        for stage in root.walk(inner=True):
            if stage.inner and any(_writes_files(inner) for inner in stage.inner.walk(inner=True)):
                raise UnreadableError(f"reading it would write cache files inside {located(stage)}")
        for stage in root.walk():
            self._plan(stage)
            if id(stage.dataset) not in shared:
                try:
                    shared[id(stage.dataset)] = self.copy(stage, [self.datasets[one] for one in stage.inputs])
                except OpaqueStageError:
                    raise UnreadableError(
                        f"it has a cache or buffer that would write files or fill memory, and {located(stage)} cannot "
                        "be rebuilt without it"
                    ) from None
            self.datasets[stage] = shared[id(stage.dataset)]

    def copy(self, stage: Stage, inputs: list[Any]) -> Any:
        changes = self.changes.get(stage, {})
        if changes is None:
            return inputs[0]
        same = all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
        return stage.dataset if same and not changes else rebuild(stage, inputs, **changes)

    def _plan(self, stage: Stage) -> None:
        if stage.kind == "shuffle":
            self._plan_shuffle(stage)
        elif stage.kind == "snapshot":
            self.changes[stage] = None
        elif stage.kind == "cache" and (_writes_files(stage) or not stage.arguments.get("filename")):
            self._plan_cache(stage)
        elif stage.kind in tree.BATCHES:
            size = self._careful(stage).element_bytes(stage) or 0
            if size > self._reader.allowance / 2:
                raise UnreadableError(f"one batch takes {format_bytes(size)}; give a smaller batch size")

    def _plan_cache(self, stage: Stage) -> None:
        forecast = self._careful(stage).forecast(stage)
        if forecast and forecast.bytes > self._reader.allowance:
            self.changes[stage] = None
            if ordering.shuffles(stage) and not tree.is_endless(stage):
                self.distortion = f"the {located(stage)} is too large to fill while checking"
        elif _writes_files(stage):
            self.changes[stage] = {"filename": ""}

    def _plan_shuffle(self, stage: Stage) -> None:
        slots = stage.arguments.get("buffer_size", 1)
        forecaster = self._careful(stage) if 0 < slots <= _SMALL_BUFFER else self._forecaster
        forecast = forecaster.forecast(stage)
        if forecast is None:
            return
        held = forecast.count if forecast.exact else slots if slots > 0 else float("inf")
        fits = self._reader.allowance / (forecast.element_bytes + 4 * SLOT_BYTES)
        if held > 1000 and any(other.function for other in stage.walk()):
            seconds = self._careful(stage).element_seconds(stage.inputs[0])
            fits = min(fits, self._reader.timeout / 2 / max(seconds, 1e-9))
        if held > fits:
            size = max(int(fits / 4), 2)
            self.changes[stage] = {"buffer_size": size}
            self.distortion = f"the {located(stage)} is too large to fill while checking, and was cut to {size:,}"
        elif slots * SLOT_BYTES > self._reader.allowance / 4:
            self.changes[stage] = {"buffer_size": max(int(held), 1)}

    def _careful(self, stage: Stage) -> Forecaster:
        """A generator may be readable only once, so it is not sampled before its epochs are read."""
        has_generator = any(other.kind == "generator" for other in stage.walk(inner=True))
        return Forecaster() if has_generator else self._forecaster


def _writes_files(stage: Stage) -> bool:
    """A file cache that is already complete is only read."""
    if stage.kind == "cache":
        name = stage.arguments.get("filename", "named at run time")
        return bool(name) and not os.path.exists(f"{name}.index")  # noqa: PTH110
    return stage.kind == "snapshot"
