"""A Dataset behind the Probe interface."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import tensorflow as tf

from dsource.inputs import DEFAULT_BATCH_SIZE, Inputs, open_inputs
from dsource.nest import Element
from dsource.pipeline.lengths import finite_length, is_endless
from dsource.pipeline.tfdata.loader import TfLoader
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.base import Blame, InputTime, Pause, Probe, Remedy, T
from dsource.profiling.probes.tfdata.advice import advise_on_cold_store, advise_prefetch
from dsource.profiling.probes.tfdata.costs import Cost, costs_of
from dsource.profiling.probes.tfdata.remedies import filling_shuffle, setting_up
from dsource.profiling.probes.tfdata.report import report_stages
from dsource.profiling.probes.tfdata.shaping import few_shapes, less_padding
from dsource.profiling.probes.tfdata.stand_in import StandIn, instant_dataset, second_epoch

_TRACED_BATCHES = 24


class TfProbe(Probe):
    in_the_loader = "in a .map(lambda x, y: (augment(x), y), num_parallel_calls=tf.data.AUTOTUNE)"

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        with inputs.explaining_errors():
            self.is_batched = inputs.is_batched
        self._stand_in: StandIn | None = None
        self._costs: dict[TfStage, Cost] = {}

    @property
    def _loader(self) -> TfLoader:
        return cast(TfLoader, self.inputs.loader)

    def run(self, read: Callable[[], T]) -> T:
        loader = self._loader
        before = loader.running
        if self._stand_in:
            loader.running = self._stand_in.root
        try:
            return super().run(read)
        finally:
            loader.running = before

    def prepare(self, seconds: float, *, needs_batches: bool) -> Iterable[Element]:
        if needs_batches and not self.is_batched:
            size = self.inputs.batch_size or DEFAULT_BATCH_SIZE
            # The caller's block is still open, and with it this one's copies.
            with open_inputs(self._loader.original.batch(size), timeout=self.inputs.timeout) as self.inputs:
                self.is_batched = True
            self.notes.append(f"The data set is not batched, so it was profiled with .batch({size}) added.")
        elif not self.is_batched:
            self.notes.append("The data set is not batched, so these times are for single elements.")
        self._stand_in = second_epoch(self._loader.root, self._loader.copier, seconds, self.steps_to_warm_up)
        self.may_be_filling = self._stand_in.may_be_filling
        self.has_independent_passes = not any(map(_may_link_passes, self._stand_in.root.walk(inner=True)))
        if self._stand_in.is_looped:
            self.notes.append("The cache was filled in part and read in a loop, as if all the data fitted in it.")
        return self._stand_in.dataset

    def blame(self, seconds: float, alone: InputTime) -> Blame:
        assert self._stand_in
        root = self._stand_in.root
        if not alone.includes_start:  # A steady pipeline shows its costs within a few dozen batches.
            least = seconds / 2
            if alone.is_even:
                least = seconds / 6
            seconds = max(least, min(seconds, _TRACED_BATCHES * alone.ms / 1000))
        self._costs = costs = costs_of(root, seconds, None if alone.includes_start else alone.ms)
        joins = [stage for stage in costs if stage.kind == stage.called == "concatenate"]
        if any(costs.keys().isdisjoint(branch.walk()) for join in joins for branch in join.inputs):
            self.notes.append("Stages were timed in only one part of a concatenate. Profile the idle part by itself.")
        stages, choke = report_stages(root, costs)
        if choke and self._stand_in.cold_stores:
            advice = advise_on_cold_store(self._loader.root, self._stand_in.cold_stores[-1], choke.advice)
            choke = dataclasses.replace(choke, advice=advice)
        filling_ms = self._stand_in.filling_ms({stage: cost.elements for stage, cost in costs.items()})
        if not filling_ms:
            return Blame(stages, choke)
        return Blame(stages, choke, max(filling_ms, alone.ms))

    def blame_epoch_start(self, pause: float) -> Pause | None:
        if self._stand_in is None:
            return super().blame_epoch_start(pause)
        if self.inputs.is_batched_by_fit:  # Keras builds that pipeline, and the user has no Dataset to change.
            return None
        root = self._stand_in.root
        return filling_shuffle(root, self._costs, pause * 1000) or setting_up(root, pause)

    def blame_shapes(self, lengths: Sequence[int]) -> Remedy:
        if lengths:
            return few_shapes(self._loader.root, lengths)
        return less_padding(self._loader.root)

    def count_examples(self, observed: int | None) -> int | None:
        if is_endless(self.inputs.root):
            return None
        if observed is None or not self.is_batched or (self._stand_in and self._stand_in.is_looped):
            return self.inputs.counted_length()
        return observed

    def batches_per_epoch(self) -> int | None:
        if self._stand_in:
            return finite_length(self._stand_in.root)
        return super().batches_per_epoch()

    def instant_batches(self) -> tf.data.Dataset:
        return instant_dataset()

    def advise_overlap(self, advice: Sequence[str], *, competes: bool) -> tuple[str, ...]:
        is_ready_made = self._loader.root.site is not None and self._loader.root.site.library == "dsource"
        if is_ready_made and not competes:  # It reads ahead already, and its stages are not the user's to change.
            return tuple(advice)
        self.read_ahead_advice = advise_prefetch(self._loader.root)
        if competes:
            advice = [idea for idea in advice if "=tf.data.AUTOTUNE" not in idea]
        return super().advise_overlap(advice, competes=competes)


def _may_link_passes(stage: TfStage) -> bool:
    return stage.effects.runs_python or stage.effects.hides_stages or stage.traits.stores or not stage.traits.is_known
