"""Estimating from short reads what a batch costs over all epochs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import tensorflow as tf

from dsource.profiling.tuning.copies import Copier
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.reader import Reader, Reading
from dsource.profiling.tuning.sizes import Sizes
from dsource.profiling.tuning.trainer import Consume

_MOST_EPOCHS = 7
_STAND_IN_SECONDS = 0.4
_STAND_IN_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    ms: float  # per batch
    cores_busy: float  # in the phase that leaves most of them idle, among those that matter


class Timer:
    def __init__(self, reader: Reader, copy: Copier, sizes: Sizes, epochs: int) -> None:
        self._reader, self._copy, self._sizes, self._epochs = reader, copy, sizes, epochs
        self._stand_ins: dict[object, tf.data.Dataset] = {}

    def __call__(self, plan: Step, seconds: float, consume: Consume | None = None) -> Timing:
        """With a cache, the pass that fills it and the passes that read it are timed apart."""
        length = self._sizes.length(plan)
        caches = self._sizes.filling_caches(plan)
        passes, first_pass = self.passes(plan)
        if passes == 1:
            most = first_pass if caches and length == math.inf and first_pass else math.inf
            return self._phase(plan, {}, seconds, length, consume, most)
        last = [cache for cache in caches if not any(later in caches for later in plan.after(cache))]
        stand_ins = {cache: self._stand_in(cache) for cache in last}
        most = first_pass if first_pass and first_pass != length else math.inf
        cold = self._phase(plan, {}, seconds, first_pass, consume, most)
        warm = self._phase(plan, stand_ins, seconds / 2, length, consume)
        shares = [(cold.ms, cold.cores_busy), ((passes - 1) * warm.ms, warm.cores_busy)]
        total = sum(ms for ms, _ in shares)
        return Timing(total / passes, min(busy for ms, busy in shares if ms > 0.15 * total))

    def passes(self, plan: Step) -> tuple[float, float | None]:
        """How often its caches are passed through, and the batches that the first pass makes."""
        caches = self._sizes.filling_caches(plan)
        repeats = [later for cache in caches for later in plan.after(cache) if later.kind == "repeat"]
        length, first_pass = self._sizes.length(plan), self._sizes.length(plan, once=repeats)
        per_epoch = length / first_pass if length and first_pass and length < math.inf else 1
        return (self._epochs * per_epoch if caches else 1), first_pass

    def _phase(
        self,
        plan: Step,
        stand_ins: dict[Step, tf.data.Dataset],
        seconds: float,
        length: float | None,
        consume: Consume | None,
        most: float = math.inf,
    ) -> Timing:
        readings: list[Reading] = []
        # One short epoch is at the mercy of a single pause, so fill the time with several.
        while not readings or (readings[-1].is_whole and sum(each.elapsed for each in readings) < seconds * 0.7):
            dataset = self._copy(plan, stand_ins)
            readings.append(self._reader.timed(consume(dataset) if consume else dataset, seconds, length, most))
            if len(readings) == _MOST_EPOCHS:
                break
        reading = sorted(readings, key=lambda each: each.elapsed / max(1, each.count))[(len(readings) - 1) // 2]
        starts_by_filling = any(
            step.kind == "shuffle" and 0 < step.arguments["buffer_size"] < (self._sizes.length(step) or math.inf)
            for step in plan.steps()
        )
        return Timing(reading.ms_per_batch(length, starts_by_filling=starts_by_filling), reading.cpu / reading.elapsed)

    def _stand_in(self, cache: Step) -> tf.data.Dataset:
        """The cache once it is full: its first elements, repeated to its length."""
        if cache.key not in self._stand_ins:
            feeder = cache.inputs[0]
            name = self._copy.cache_name(cache)
            full, count = self._sizes.record(feeder, seconds=_STAND_IN_SECONDS, most_bytes=_STAND_IN_BYTES, file=name)
            length = self._sizes.length(cache)
            if length is None or count < length:
                full = full.repeat().take(-1 if length is None else math.ceil(length))
            self._stand_ins[cache.key] = full
        return self._stand_ins[cache.key]

    def keep_only(self, plans: Iterable[Step]) -> None:
        """Free the stand-ins of other plans' caches."""
        keys = {step.key for plan in plans for step in plan.steps()}
        self._stand_ins = {key: full for key, full in self._stand_ins.items() if key in keys}
