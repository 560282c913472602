"""A copy of a pipeline that is harmless to read: it writes no files, and its buffers fit in memory and in time."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from dsource import nest
from dsource.pipeline.tfdata.rebuild import OpaqueStageError, rebuild
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.forecast import SLOT_BYTES, Forecaster
from dsource.profiling.audit.machine import format_bytes
from dsource.profiling.audit.reader import Reader
from dsource.profiling.audit.registry import located

_SMALL_BUFFER = 10_000
# The batch in hand, its NumPy copy, and two that tf.data makes ahead.
_BATCHES_ALIVE = 4
_TOO_LARGE = "is too large to fill while checking"


class UnreadableError(Exception):
    """No harmless copy can be made. The message says why."""


@dataclass
class Plan:
    """What becomes of one stage."""

    original: Any  # kept alive, since plans are found by its id
    changes: dict[str, Any] | None = field(default_factory=dict)  # new arguments, or None to leave the stage out
    distortion: str | None = None  # how that alters the order of the examples
    cached: float = 0  # bytes that stay after reading
    buffered: float = 0  # bytes that are held while reading
    copy: Any = None


class HarmlessCopy:
    """`datasets` has the copy of each stage. Most pipelines need no change, and are their own copy.

    `shared` holds the plans of all modes and views, so that a shuffle which two of them use keeps one order, and
    their caches draw on one allowance.
    """

    def __init__(self, root: Stage, reader: Reader, forecaster: Forecaster, shared: dict[int, Plan]) -> None:
        self.datasets: dict[Stage, Any] = {}
        self.changes: dict[Stage, dict[str, Any] | None] = {}
        self.distortion: str | None = None
        self._reader, self._forecaster, self._shared = reader, forecaster, shared
        for stage in root.walk(inner=True):
            if stage.inner and any(_writes_files(inner) for inner in stage.inner.walk(inner=True)):
                raise UnreadableError(f"reading it would write cache files inside {located(stage)}")
        batch = max((self._careful(one).element_bytes(one) or 0 for one in tree.stages(root, *tree.BATCHES)), default=0)
        self._buffered = _BATCHES_ALIVE * batch
        if self._buffered > reader.allowance:
            raise UnreadableError(f"one batch takes {format_bytes(batch)}; give a smaller batch size")
        for stage in root.walk():
            plan = shared.get(id(stage.dataset)) or self._plan(stage)
            if plan.changes != {}:
                self.changes[stage] = plan.changes
            if plan.copy is None:
                try:
                    plan.copy = self.copy(stage, [self.datasets[one] for one in stage.inputs])
                except OpaqueStageError:
                    raise UnreadableError(
                        f"it has a cache or buffer that would write files or fill memory, and {located(stage)} cannot "
                        "be rebuilt without it"
                    ) from None
                shared[id(stage.dataset)] = plan
                shared.setdefault(id(plan.copy), Plan(plan.copy, buffered=plan.buffered, copy=plan.copy))
            self.datasets[stage] = plan.copy
            self.distortion = plan.distortion or self.distortion
            self._buffered += plan.buffered

    def copy(self, stage: Stage, inputs: list[Any]) -> Any:
        changes = self.changes.get(stage, {})
        if changes is None:
            return inputs[0]
        same = all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
        return stage.dataset if same and not changes else rebuild(stage, inputs, **changes)

    def of_view(self, view: Any) -> Any:
        """A view's elements may be far larger, as before a crop. Raises UnreadableError if its order cannot be kept."""
        root = read_pipeline(view)
        copy = HarmlessCopy(root, self._reader, self._forecaster, self._shared)
        if copy.distortion:
            raise UnreadableError(copy.distortion)
        return copy.datasets[root]

    @property
    def _room(self) -> float:
        left = self._reader.allowance - self._buffered - sum(plan.cached for plan in self._shared.values())
        return max(left, self._reader.allowance / 16)

    def _plan(self, stage: Stage) -> Plan:
        if stage.kind == "shuffle":
            return self._plan_shuffle(stage)
        if stage.kind == "cache" and (_writes_files(stage) or not stage.arguments.get("filename")):
            return self._plan_cache(stage)
        return Plan(stage.dataset, None if stage.kind == "snapshot" else {})

    def _plan_cache(self, stage: Stage) -> Plan:
        forecast = self._careful(stage).forecast(stage)
        size = forecast.bytes if forecast else 0
        if size <= self._room:
            return Plan(stage.dataset, {"filename": ""} if _writes_files(stage) else {}, cached=size)
        reorders = ordering.shuffles(stage) and not tree.is_endless(stage)
        return Plan(stage.dataset, None, f"the {located(stage)} {_TOO_LARGE}" if reorders else None)

    def _plan_shuffle(self, stage: Stage) -> Plan:
        slots, feeder = stage.arguments.get("buffer_size", 1), stage.inputs[0]
        is_small = 0 < slots <= _SMALL_BUFFER and not _holds_pictures_of_any_size(stage)
        forecast = (self._careful(stage) if is_small else self._forecaster).forecast(stage)
        if forecast is None:
            return Plan(stage.dataset)
        held = forecast.count if forecast.exact else slots if slots > 0 else float("inf")
        # Straight after a cache, the buffer holds the cache's own tensors.
        each = 4 * SLOT_BYTES + (0 if self._shared[id(feeder.dataset)].cached else forecast.element_bytes)
        fits = self._room / each
        if held > 1000 and any(other.function for other in stage.walk()):
            seconds = self._careful(stage).element_seconds(feeder)
            fits = min(fits, self._reader.timeout / 2 / max(seconds, 1e-9))
        if held > fits:
            size = max(int(fits / 4), 2)
            distortion = f"the {located(stage)} {_TOO_LARGE}, and was cut to {size:,}"
            return Plan(stage.dataset, {"buffer_size": size}, distortion, buffered=size * each)
        has_spare_slots = slots * SLOT_BYTES > self._reader.allowance / 4
        return Plan(stage.dataset, {"buffer_size": max(int(held), 1)} if has_spare_slots else {}, buffered=held * each)

    def _careful(self, stage: Stage) -> Forecaster:
        """A generator may be readable only once, so it is not sampled before its epochs are read."""
        has_generator = any(other.kind == "generator" for other in stage.walk(inner=True))
        return Forecaster() if has_generator else self._forecaster


def _holds_pictures_of_any_size(stage: Stage) -> bool:
    shapes = (getattr(spec, "shape", None) for spec in nest.flatten(stage.dataset.element_spec))
    return any(shape is not None and (shape.rank or 0) >= 3 and None in shape.as_list()[1:] for shape in shapes)


def _writes_files(stage: Stage) -> bool:
    """A file cache that is already complete is only read."""
    if stage.kind == "cache":
        name = stage.arguments.get("filename", "named at run time")
        return bool(name) and not os.path.exists(f"{name}.index")  # noqa: PTH110
    return stage.kind == "snapshot"
