"""Throwaway copies of plans, and what reading them shows of a stage's length and memory."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping

import tensorflow as tf

from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import Filling, Length, filling_of, length_of
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.pipeline.tfdata.sizes import Sizes, fixed_bytes
from dsource.pipeline.tfdata.stage import TfStage, yields_datasets
from dsource.profiling.tuning.reader import BYTES_PER_TENSOR, Reader, memory_of
from dsource.profiling.tuning.tfdata.callbacks import contended, tracing_afresh
from dsource.profiling.tuning.tfdata.plan import PlanStage

StandIns = Mapping[PlanStage, tf.data.Dataset]
_PINNED_SEED = 1


class PlanCopier:
    """Makes copies that share no cache and no shuffle seed with the user's pipeline, or with each other."""

    def __init__(self, copier: Copier, original: PlanStage) -> None:
        self.copier = copier
        self._may_fail = {stage.key for stage in original.stages() if original.skips_errors_after(stage)}

    def whole(self, plan: PlanStage, stand_ins: StandIns | None = None, *, pinned: bool = False) -> tf.data.Dataset:
        """Return a copy with some stages replaced. With `pinned`, all copies shuffle alike and keep their order."""
        # Nothing can be changed ahead of a stage that cannot be rebuilt, so those are copied first, as they are.
        copies = {stage.dataset: self.copier.copy(stage) for stage in plan.stages() if not can_rebuild(stage)}
        copies |= {stage.dataset: stand_in for stage, stand_in in (stand_ins or {}).items()}
        return self.copier.copy(plan, self._pin if pinned else None, copies)

    def part(self, stage: PlanStage, stand_ins: StandIns | None = None, *, pinned: bool = False) -> tf.data.Dataset:
        """Return a copy up to `stage`, which skips the errors that the whole pipeline would skip later."""
        dataset = self.whole(stage, stand_ins, pinned=pinned)
        last_typed = next((earlier for earlier in stage.chain() if not earlier.added), stage)
        if last_typed.key in self._may_fail:
            return dataset.ignore_errors()
        return dataset

    def unshuffled(self, stage: PlanStage) -> tf.data.Dataset:
        """Return a copy up to `stage` that starts at once, and with the same elements each time."""
        dataset = self.copier.unbuffered(stage)
        if dataset is None:
            return self.part(stage, pinned=True)
        return dataset.ignore_errors() if stage.key in self._may_fail else dataset

    @contextlib.contextmanager
    def to_compare(self, stage: PlanStage, stand_ins: StandIns, fixes_draws: bool) -> Iterator[tf.data.Dataset]:
        """Give a pinned copy whose Python code runs under contention. With `fixes_draws`, all copies draw alike."""
        with contended(stage, fixes_draws=fixes_draws):
            for drawing in stage.stages() if fixes_draws else ():
                if drawing.kind == "map" and drawing.effects.draws and drawing not in stand_ins:
                    stand_ins = {**stand_ins, **self._traced_afresh(drawing, stand_ins)}
            yield self.part(stage, stand_ins, pinned=True)

    def _traced_afresh(self, stage: PlanStage, stand_ins: StandIns) -> StandIns:
        source = self.whole(stage.inputs[0], stand_ins, pinned=True)
        python = getattr(stage.traced.python, "python_function", stage.traced.python)
        # A function that refuses a second trace keeps its draws, and what they reach is then not compared.
        with contextlib.suppress(Exception), tracing_afresh():
            changes = {"deterministic": True} if "num_parallel_calls" in stage.arguments else {}
            return {stage: self.copier.copy_stage(stage, [source], map_func=functools.partial(python), **changes)}
        return {}

    def _pin(self, stage: TfStage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage.kind == "shuffle" and not stage.is_seeded:
            return self.copier.copy_stage(stage, inputs, seed=_PINNED_SEED)
        if "num_parallel_calls" in stage.arguments:
            return self.copier.copy_stage(stage, inputs, deterministic=True)
        return None


class PlanSizes(Sizes):
    """Sizes that are kept by a stage's key, so that no rewritten plan has to be sampled again."""

    def __init__(self, copy: PlanCopier, reader: Reader) -> None:
        super().__init__(copy.copier, run=reader.run)
        self._copy, self._reader = copy, reader
        self._lengths: dict[tuple[object, str, Length], Length] = {}
        self._memory: dict[tuple[object, str], float | None] = {}

    def measure(self, stage: TfStage, fed: Length) -> Length:
        assert isinstance(stage, PlanStage)
        key = (stage.key, repr(stage.dataset.element_spec), fed)
        if key not in self._lengths:
            self._lengths[key] = super().measure(stage, fed)
        return self._lengths[key]

    def most_elements(self, stage: PlanStage) -> float | None:
        """Return its length if every filter that was only sampled keeps all. The first elements may be unusual."""

        def measure(stage: TfStage, fed: Length) -> Length:
            length = self.measure(stage, fed)
            if length.exact is None and _drops_by_value(stage):
                return Length(length.least, fed.most, fed.likely)
            if length.exact is None and stage.inner and any(map(_drops_by_value, stage.inner.walk(inner=True))):
                return Length(length.least)  # The graph does not say how much the filter inside it reads.
            return length

        return length_of(stage, measure).likely

    def element_memory(self, stage: PlanStage) -> float | None:
        """Return the bytes that holding an element takes, padding included. None if there are none, or datasets."""
        spec = stage.dataset.element_spec
        size = fixed_bytes(spec)
        if size is not None:
            return size + BYTES_PER_TENSOR * len(tf.nest.flatten(spec))
        key = (stage.key, repr(spec))
        if key not in self._memory and not yields_datasets(stage.dataset):
            sample = self._reader.sample(self._copy.part(stage), 64, seconds=0.1)
            self._memory[key] = statistics.fmean(map(memory_of, sample)) if sample else None
        return self._memory.get(key)

    def cache_memory(self, stage: PlanStage) -> float | None:
        """Return the most bytes that a cache after `stage` is expected to take, if that is known."""
        length = self.most_elements(stage)
        if length is None:
            return None
        size = self.element_memory(stage)
        return size and size * length

    def would_fill(self, plan: PlanStage, stage: PlanStage) -> bool:
        """Return whether a cache after `stage` is sure to be read to its end. One that is not is thrown away."""
        return filling_of(plan, stage, self.measure) is Filling.SURE

    def filling_stores(self, plan: PlanStage) -> list[PlanStage]:
        """Return the caches and snapshots that the first epoch fills, of those that a copy can replace."""
        stores = []
        for stage in plan.stages():
            is_out_of_reach = any(each.is_finished or not can_rebuild(each) for each in (stage, *plan.after(stage)))
            if stage.traits.stores and not is_out_of_reach and filling_of(plan, stage, self.measure) >= Filling.LIKELY:
                stores.append(stage)
        return stores


def _drops_by_value(stage: TfStage) -> bool:
    return stage.traits.yields in (Yields.SOME, Yields.UNTIL)
