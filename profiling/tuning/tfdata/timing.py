"""Estimating from short reads what a batch costs over all epochs."""

import math
from collections.abc import Iterable

import tensorflow as tf

from dsource.profiling.probes.tfdata.stand_in import stored_part
from dsource.profiling.tuning.reader import Reader, Reading
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Timing, Trainer
from dsource.profiling.tuning.tfdata.copies import PlanCopier, PlanSizes, StandIns
from dsource.profiling.tuning.tfdata.plan import PlanStage

_MOST_EPOCHS = 7
_STAND_IN_SECONDS = 0.4


class Timer:
    def __init__(self, reader: Reader, copy: PlanCopier, sizes: PlanSizes, settings: Settings) -> None:
        self._reader, self._copy, self._sizes, self._settings = reader, copy, sizes, settings
        self._stand_ins: dict[object, tf.data.Dataset] = {}

    def time(self, plan: PlanStage, seconds: float, trainer: Trainer | None = None) -> Timing:
        """Time a plan. With a cache, the pass that fills it and the passes that read it are timed apart."""
        length = self._sizes.length(plan).likely
        passes, first_pass = self.passes(plan)
        most = first_pass if first_pass and first_pass != length else math.inf
        cold = self._phase(plan, {}, seconds, first_pass, trainer, most)
        if passes == 1:
            return cold
        stores = set(self._sizes.filling_stores(plan))
        stand_ins = {store: self._stand_in(store) for store in stores if stores.isdisjoint(plan.after(store))}
        warm = self._phase(plan, stand_ins, seconds / 2, length, trainer)
        phases = [cold, Timing((passes - 1) * warm.ms, warm.cores_busy)]
        total = sum(phase.ms for phase in phases)
        cores_busy = min(phase.cores_busy for phase in phases if phase.ms > 0.15 * total)
        return Timing(total / passes, cores_busy, cold.ms, passes)

    def passes(self, plan: PlanStage) -> tuple[float, float | None]:
        """Return how often the plan's caches are passed through, and how many batches the first pass makes."""
        length = self._sizes.length(plan).likely
        stores = self._sizes.filling_stores(plan)
        if not stores:
            return 1, length
        repeats = [later for store in stores for later in plan.after(store) if later.kind == "repeat"]
        first_pass = self._sizes.length(plan, once=repeats).likely
        # With `steps_per_epoch`, Keras goes on with one iterator from epoch to epoch.
        steps = min(length or math.inf, self._settings.steps_per_epoch or math.inf)
        if first_pass and steps < math.inf:
            return max(1, self._settings.epochs * steps / first_pass), first_pass
        return self._settings.epochs, first_pass

    def keep_only(self, plans: Iterable[PlanStage]) -> None:
        """Free the stand-ins of other plans' caches."""
        keys = {stage.key for plan in plans for stage in plan.walk()}
        self._stand_ins = {key: full for key, full in self._stand_ins.items() if key in keys}

    def _phase(
        self,
        plan: PlanStage,
        stand_ins: StandIns,
        seconds: float,
        length: float | None,
        trainer: Trainer | None,
        most: float = math.inf,
    ) -> Timing:
        readings: list[Reading] = []
        # One short epoch is at the mercy of a single pause, so fill the time with several.
        for _ in range(_MOST_EPOCHS):
            dataset = self._copy.whole(plan, stand_ins)
            data = trainer.epochs(dataset)() if trainer else dataset
            readings.append(self._reader.timed(data, seconds, length, most))
            if not readings[-1].is_whole or sum(each.elapsed for each in readings) >= seconds * 0.7:
                break
        readings.sort(key=lambda each: each.elapsed / max(1, each.count))
        median = readings[(len(readings) - 1) // 2]
        starts_by_filling = any(
            0 < shuffle.arguments["buffer_size"] < (self._sizes.length(shuffle).likely or math.inf)
            for shuffle in plan.data_stages("shuffle")
        )
        return Timing(median.ms_per_batch(length, starts_by_filling=starts_by_filling), median.cpu / median.elapsed)

    def _stand_in(self, store: PlanStage) -> tf.data.Dataset:
        """Return the store as it is once full: its first elements, repeated to its length."""
        if store.key not in self._stand_ins:
            source, length = self._copy.part(store.inputs[0]), math.ceil(self._sizes.length(store).likely or 0)

            def own_store(part: tf.data.Dataset) -> tf.data.Dataset:
                return self._copy.copier.copy_stage(store, [part])

            stored = self._reader.run(lambda: stored_part(source, length or None, _STAND_IN_SECONDS, own_store))
            self._stand_ins[store.key] = stored.dataset
        return self._stand_ins[store.key]
