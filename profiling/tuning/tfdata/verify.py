"""The second line of defence: comparing samples. Each rewrite must already be sound by construction."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf

from dsource.pipeline.randomness import reshuffles
from dsource.pipeline.tfdata.loader import save_variables
from dsource.profiling.probes.tfdata.stand_in import stored_part
from dsource.profiling.tuning.observations import MOST_ELEMENTS, Observation, difference, observe
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.tfdata.copies import PlanCopier, StandIns
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Proposal

_SECONDS = 0.2
# A stage with few random outcomes can repeat itself by chance.
_TRIES_IF_RANDOM = 3


class Verifier:
    def __init__(self, original: PlanStage, reader: Reader, copy: PlanCopier) -> None:
        self._reader, self._copy = reader, copy
        # Every read starts from the same counters. Seed variables move on, so that what is random shows as such.
        counting = [stage for stage in original.stages() if stage.effects.uses_state and not stage.effects.draws]
        self._counters = [saved for stage in counting for saved in save_variables(stage)]

    def fault(self, plan: PlanStage, proposal: Proposal) -> str | None:
        """Return how the proposal's samples differ from those of `plan`, as the end of a sentence, or None."""
        if proposal.replayed and self._observe(proposal.replayed, {}).random:
            return "would freeze data that differs from one epoch to the next"
        swaps = [(old, new) for old, new in proposal.swaps.items() if old not in new.walk()]
        if "reorder" in proposal.needs:
            checks = [functools.partial(self._reordering_fault, *swap) for swap in swaps]
        else:
            could_race = any(stage.effects.runs_python for stage in proposal.parallel)
            checks = [functools.partial(self._swap_fault, *swap, could_race) for swap in swaps]
            checks.append(functools.partial(self._compare, plan, proposal.plan, {}))
        tries = _TRIES_IF_RANDOM if any(stage.effects.draws for stage in plan.walk()) else 1
        for check in checks:
            if all(check() for _ in range(tries - 1)) and (fault := check()):
                return fault
        return None

    def _swap_fault(self, old: PlanStage, new: PlanStage, could_race: bool) -> str | None:
        return self._compare(old, new, self._common_inputs(old, new, MOST_ELEMENTS), could_race)

    def _reordering_fault(self, old: PlanStage, new: PlanStage) -> str | None:
        """Another order can be judged only on all that a recorded input gives."""
        inputs = self._common_inputs(old, new, 4)
        copy = functools.partial(self._opened, old, inputs)
        expected = observe(self._reader, copy, seconds=5 * _SECONDS, most=10 * MOST_ELEMENTS, second_epoch=False)
        return difference(expected, self._observe(new, inputs, expected), reorder=True)

    def _common_inputs(self, old: PlanStage, new: PlanStage, most: int) -> StandIns:
        """Record what both parts read, so that randomness upstream cannot hide a difference."""
        old_stages = set(old.walk())
        feeders = {feeder for stage in set(new.walk()) - old_stages for feeder in stage.inputs}
        return {stage: self._record(stage, most) for stage in feeders & old_stages}

    def _compare(self, old: PlanStage, new: PlanStage, inputs: StandIns, could_race: bool = False) -> str | None:
        expected = self._observe(old, inputs)
        return difference(expected, self._observe(new, inputs, expected), could_race=could_race)

    def _record(self, stage: PlanStage, most: int) -> tf.data.Dataset:
        return self._reader.run(lambda: stored_part(self._copy.part(stage).take(most), None, _SECONDS)).store

    def _observe(self, stage: PlanStage, inputs: StandIns, like: Observation | None = None) -> Observation:
        """Each copy is a first epoch. Later ones are the proof's to compare."""
        copy = functools.partial(self._opened, stage, inputs)
        if like is None:
            return observe(self._reader, copy, seconds=_SECONDS, second_epoch=False)
        return observe(self._reader, copy, count=like.count, second_epoch=False, may_be_random=bool(like.random))

    @contextlib.contextmanager
    def _opened(self, stage: PlanStage, inputs: StandIns, fixes_draws: bool) -> Iterator[tf.data.Dataset]:
        for saved in self._counters:
            saved.restore()
        with self._copy.to_compare(stage, inputs, fixes_draws) as dataset:
            yield dataset


def differs_in_structure(plan: PlanStage, proposal: Proposal) -> bool:
    """Return whether the graphs alone differ: in the spec or the length that Keras reads, or in a seeded order."""
    new = proposal.plan
    if "reorder" not in proposal.needs and _fused_shuffles(plan) != _fused_shuffles(new):
        return True
    if plan.stated_length != new.stated_length:
        return True
    if proposal.sharpens_spec:
        pairs = zip(tf.nest.flatten(plan.dataset.element_spec), tf.nest.flatten(new.dataset.element_spec), strict=True)
        return not all(after.is_subtype_of(before) for before, after in pairs)
    return plan.dataset.element_spec != new.dataset.element_spec


def _fused_shuffles(plan: PlanStage) -> set[object]:
    """tf.data fuses a shuffle with a repeat right after it, and the two then draw another order."""
    repeated = [stage.inputs[0] for stage in plan.walk() if stage.kind == "repeat"]
    return {stage.key for stage in repeated if reshuffles(stage) and stage.is_seeded}
