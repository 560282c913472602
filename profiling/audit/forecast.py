"""What a cache or a shuffle buffer will hold, worked out without filling it."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dsource import elements, nest
from dsource.profiling.audit import tree
from dsource.profiling.audit.rows import as_rows

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage

# Less than TensorFlow really spends on each tensor, and exactly what it spends on each slot of a shuffle buffer.
_TENSOR_BYTES, SLOT_BYTES = 64, 24
_SAMPLE, _SAMPLE_BYTES = 32, 200_000_000
_COUNTING_SHARE = 0.2  # of the time that reading an epoch may take


@dataclass(frozen=True)
class Forecast:
    stage: Stage
    count: float  # elements; infinite for a cache of endless data
    element_bytes: float
    exact: bool  # otherwise there may be more elements

    @property
    def bytes(self) -> float:
        slots = max(self.stage.arguments.get("buffer_size", 0), 0)
        return self.count * (self.element_bytes + _TENSOR_BYTES) + slots * SLOT_BYTES


class Forecaster:
    """With no `pulse` it reads nothing, and knows only what specs and cardinalities say."""

    def __init__(self, pulse: Callable[[], None] | None = None, duration: float = 0) -> None:
        self._pulse, self._duration = pulse, duration
        self._samples: dict[Stage, list[tuple[int, float]]] = {}
        self._lengths: dict[Stage, tuple[float, bool]] = {}

    def forecast(self, stage: Stage) -> Forecast | None:
        size = self.element_bytes(stage.inputs[0])
        if size is None:
            return None
        slots = stage.arguments.get("buffer_size", -1)
        # A small buffer is forecast full, which saves counting its input.
        if slots > 0 and slots * size < _SAMPLE_BYTES and stage.length < 0:
            return Forecast(stage, slots, size, exact=True)
        count, exact = self.length(stage.inputs[0])
        return Forecast(stage, slots, size, True) if 0 < slots <= count else Forecast(stage, count, size, exact)

    def element_bytes(self, stage: Stage) -> float | None:
        if stage.kind in tree.BATCHES and "batch_size" in stage.arguments:
            size, count = self.element_bytes(stage.inputs[0]), stage.inputs[0].length
            return size and size * min(stage.arguments["batch_size"], count if count >= 0 else math.inf)
        specs = nest.flatten(stage.dataset.element_spec)
        if all(_has_fixed_size(spec) for spec in specs):
            return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
        if stage.kind in (*tree.ONE_FOR_ONE, *tree.SPLITS, "repeat") and stage.kind != "map":
            return self.element_bytes(stage.inputs[0])
        sizes = [size for size, _ in self._sample(stage)]
        return statistics.fmean(sizes) if sizes else None

    def element_seconds(self, stage: Stage) -> float:
        waits = [seconds for _, seconds in self._sample(stage)[1:]]
        return statistics.median(waits) if waits else 0.0

    def length(self, stage: Stage) -> tuple[float, bool]:
        """The number of elements, and whether that is all of them."""
        if stage.length >= 0:
            return stage.length, True
        if tree.is_endless(stage):
            return math.inf, True
        if stage.kind in (*tree.ONE_FOR_ONE, *tree.BATCHES, "repeat", "take"):
            count, exact = self.length(stage.inputs[0])
            if stage.kind == "take":
                most = stage.arguments.get("count", -1)
                return (most, True) if 0 <= most <= count else (count, exact)
            return count * stage.arguments.get("count", 1) / stage.arguments.get("batch_size", 1), exact
        if stage not in self._lengths:
            count, exact = self._counted(stage)
            self._lengths[stage] = (count if exact else max(count, self._records_in_files(stage)), exact)
        return self._lengths[stage]

    def _counted(self, stage: Stage) -> tuple[int, bool]:
        data, count = self._unbuffered(stage), 0
        if data is None or self._pulse is None:
            return 0, False
        deadline = time.monotonic() + _COUNTING_SHARE * self._duration
        for marks in data.map(lambda *_: True).batch(16):
            self._pulse()
            count += len(marks)
            if time.monotonic() > deadline:
                return count, False
        return count, True

    def _records_in_files(self, stage: Stage) -> float:
        """An estimate from the files' sizes, for a stage that reads the records or lines of each file it is given."""
        is_reader = stage.inner and any(s.kind in ("tfrecord", "text_line") for s in stage.inner.walk(inner=True))
        only_reads = stage.inner and all(s.kind == "flat_map" or not s.inputs for s in stage.inner.walk(inner=True))
        if not (is_reader and only_reads and (size := self.element_bytes(stage))):
            return 0
        names = itertools.islice(self._unbuffered(stage.inputs[0]) or (), 100_000)
        paths = [nest.flatten(name)[0].numpy() for name in names]
        local = [path for path in paths if isinstance(path, bytes) and os.path.isfile(path)]  # noqa: PTH113
        # A TFRecord frames each record with 16 bytes.
        return sum(os.stat(path).st_size for path in local) // (size + 16)  # noqa: PTH116

    def _sample(self, stage: Stage) -> list[tuple[int, float]]:
        """The bytes of the first elements, and the seconds that each took."""
        if stage not in self._samples and self._pulse:
            sample = self._samples[stage] = []
            since = time.monotonic()
            for element in itertools.islice(self._unbuffered(stage) or (), _SAMPLE):
                sample.append((_bytes_of(element), time.monotonic() - since))
                self._pulse()
                if sum(size for size, _ in sample) > _SAMPLE_BYTES or sum(wait for _, wait in sample) > 2:
                    break
                since = time.monotonic()
        return self._samples.get(stage, [])

    def _unbuffered(self, stage: Stage) -> Any:
        return unbuffered(stage) if self._pulse else None


def unbuffered(stage: Stage) -> Any:
    """The stage's Dataset without buffers, so that reading it fills no cache and advances no shuffle; or None."""
    from dsource.pipeline.tfdata.rebuild import OpaqueStageError, transform

    holders = ("shuffle", "cache", "prefetch", "snapshot")
    try:
        return transform(stage, lambda one, inputs: inputs[0] if one.kind in holders else None)
    except OpaqueStageError:
        return None


def buffers(root: Stage) -> list[Stage]:
    """The shuffles and the caches in memory."""
    return [stage for stage in tree.stages(root, "cache", "shuffle") if not stage.arguments.get("filename")]


def _has_fixed_size(spec: Any) -> bool:
    dense = elements.is_a(spec, "tensorflow", "TensorSpec")
    return dense and spec.shape.is_fully_defined() and spec.dtype.name not in ("string", "variant")


def _bytes_of(element: Any) -> int:
    total = 0
    for leaf in nest.flatten(element):
        if hasattr(leaf, "dtype") and leaf.dtype.name != "variant":
            values: np.ndarray = as_rows(elements.to_array(leaf), batched=False)[0].values
            total += sum(map(len, values)) if values.dtype.kind == "O" else values.nbytes
    return total
