"""What caches and shuffle buffers will hold, and a copy in which they fit the memory and the time allowed."""

import math

import tensorflow as tf

from dsource import nest
from dsource.pipeline.lengths import Length, finite_length, is_endless, length_of
from dsource.pipeline.randomness import holds_a_draw, shuffles
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.rebuild import OpaqueStageError, can_rebuild
from dsource.pipeline.tfdata.sizes import Sizes
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.audit.pipeline import Budget, Forecast, Plan, UnreadableError, located, splits
from dsource.units import format_bytes

_SMALL_BUFFER_BYTES = 200_000_000
_SMALL_BUFFER_SLOTS = 10_000
# The batch in hand, its NumPy copy, and two that tf.data makes ahead.
_BATCHES_ALIVE = 4
_TOO_LARGE = "is too large to fill while checking"


def forecast(stage: TfStage, sizes: Sizes) -> Forecast | None:
    """Return the least that a store or a shuffle will hold, by counting and by the sizes of files."""

    def at_least(counted: TfStage, _fed: Length) -> Length:
        # Not `likely`: the share that a filter keeps of its first elements proves nothing about the rest.
        length = sizes.length(counted)
        if length.exact is not None:
            return length
        return Length(max(length.least, sizes.records_in_files(counted) or 0))

    feeder = stage.inputs[0]
    size = sizes.element_bytes(feeder)
    if size is None:
        return None
    slots = stage.arguments.get("buffer_size", -1)
    # A small buffer is forecast full, which saves counting its input.
    if slots > 0 and slots * size < _SMALL_BUFFER_BYTES and finite_length(stage) is None:
        return Forecast(stage, slots, size, exact=True)
    length = length_of(feeder, at_least)
    if 0 < slots <= length.least:
        return Forecast(stage, slots, size, exact=True)
    return Forecast(stage, length.least, size, exact=length.exact is not None)


class FittedCopy:
    """A copy of a pipeline whose stores are left out, and whose shuffles are cut down, where they would not fit."""

    def __init__(self, root: TfStage, copier: Copier, sizes: Sizes, budget: Budget, timeout: float) -> None:
        self._root, self._copier, self._sizes, self._budget, self._timeout = root, copier, sizes, budget, timeout
        batches = [stage for stage in root.data_stages() if stage.traits.batches]
        self._batch_bytes = max((self._careful_sizes(stage).element_bytes(stage) or 0 for stage in batches), default=0)
        if _BATCHES_ALIVE * self._batch_bytes > budget.allowance:
            raise UnreadableError(f"one batch takes {format_bytes(self._batch_bytes)}; give a smaller batch size")
        try:
            self.dataset = self.up_to(root)
        except OpaqueStageError as error:
            raise UnreadableError(
                f"it has a cache or buffer that would fill memory, and {located(error.stage)} cannot be rebuilt "
                "without it"
            ) from None
        # A variant is built on these copies, and must not get others in their place.
        budget.copies |= {copy: copy for copy in budget.copies.values() if copy not in budget.copies}
        plans = list(map(self.plan_of, root.walk()))
        self.is_cut = any(plan.is_cut for plan in plans)
        self.distortion = next((plan.distortion for plan in reversed(plans) if plan.distortion), None)

    def up_to(self, stage: TfStage) -> tf.data.Dataset:
        return self._copier.copy(stage, self._fit, self._budget.copies)

    def plan_of(self, stage: TfStage) -> Plan:
        return self._budget.plans.get(stage.dataset, Plan())

    def _fit(self, stage: TfStage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage.kind == "shuffle":
            plan = self._budget.plans[stage.dataset] = self._plan_shuffle(stage)
            if plan.is_cut:
                return self._copier.copy_stage(stage, inputs, buffer_size=plan.buffer_size)
        elif stage.traits.stores:
            plan = self._budget.plans[stage.dataset] = self._plan_store(stage)
            if plan.is_cut:
                return inputs[0]
        if stage.kind == "cache" and stage.arguments.get("filename"):
            # Passes that overlap would collide on the lock of a file.
            return self._copier.copy_stage(stage, inputs, filename="")
        if any(self.plan_of(earlier).is_cut for earlier in stage.walk()):
            return None
        if not can_rebuild(stage):
            return self._copier.copy_stage(stage, inputs)
        if stage.kind == "cache" and self._may_hold_a_split(stage):
            return self._copier.without_writes(stage.dataset)
        return None

    def _may_hold_a_split(self, cache: TfStage) -> bool:
        """If the user has filled such a cache, their split is fixed, whereas an empty copy of it would leak."""
        is_split = any(split.path_to(cache) for split in splits(self._root))
        return is_split and holds_a_draw(cache) and bool(shuffles(cache))

    def _room(self) -> float:
        """Return the bytes that are left of the allowance."""
        taken = _BATCHES_ALIVE * self._batch_bytes
        taken += sum(plan.stored_bytes for plan in self._budget.plans.values())
        taken += sum(self.plan_of(stage).buffered_bytes for stage in self._root.walk())
        return max(self._budget.allowance - taken, self._budget.allowance / 16)

    def _plan_store(self, stage: TfStage) -> Plan:
        expected = forecast(stage, self._careful_sizes(stage))
        if expected is None:
            return Plan()
        if expected.bytes <= self._room():
            return Plan(stored_bytes=expected.bytes)
        if shuffles(stage) and not is_endless(stage):
            return Plan(is_cut=True, distortion=f"the {located(stage)} {_TOO_LARGE}")
        return Plan(is_cut=True)

    def _plan_shuffle(self, stage: TfStage) -> Plan:
        slots, feeder = stage.arguments.get("buffer_size", 1), stage.inputs[0]
        sizes = self._sizes
        if 0 < slots <= _SMALL_BUFFER_SLOTS and not _holds_pictures_of_any_size(stage):
            sizes = self._careful_sizes(stage)
        expected = forecast(stage, sizes)
        if expected is None:
            return Plan()
        held = math.inf
        if expected.exact:
            held = expected.count
        elif slots > 0:
            held = slots
        each = 4.0 * Forecast.slot_bytes
        if not self.plan_of(feeder).stored_bytes:  # Straight after a cache, the buffer holds the cache's own tensors.
            each += expected.element_bytes
        fitting = self._room() / each
        if held > 1000 and any(earlier.function for earlier in stage.walk()):
            seconds = self._careful_sizes(stage).element_seconds(feeder)
            fitting = min(fitting, self._timeout / 2 / max(seconds, 1e-9))
        if held > fitting:
            size = max(int(fitting / 4), 2)
            distortion = f"the {located(stage)} {_TOO_LARGE}, and was cut to {size:,}"
            return Plan(is_cut=True, buffer_size=size, distortion=distortion, buffered_bytes=size * each)
        wastes_slots = slots * Forecast.slot_bytes > self._budget.allowance / 4
        return Plan(is_cut=wastes_slots, buffer_size=max(int(held), 1), buffered_bytes=held * each)

    def _careful_sizes(self, stage: TfStage) -> Sizes:
        """A generator may be readable only once, so it is not sampled before its epochs are read."""
        if any(earlier.kind == "generator" for earlier in stage.walk(inner=True)):
            return Sizes()
        return self._sizes


def _holds_pictures_of_any_size(stage: TfStage) -> bool:
    shapes = [spec.shape for spec in nest.flatten(stage.dataset.element_spec) if hasattr(spec, "shape")]
    return any((shape.rank or 0) >= 3 and None in shape.as_list()[1:] for shape in shapes)
