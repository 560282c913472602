"""The second line of defence: comparing samples. Each rewrite must already be sound by construction."""

import functools
import math

import tensorflow as tf

from dsource.pipeline.kinds import Yields
from dsource.pipeline.randomness import reshuffles
from dsource.pipeline.tfdata.loader import save_variables
from dsource.profiling.probes.tfdata.stand_in import stored_part
from dsource.profiling.tuning.reader import Reader, Sample, differing_components, same_in_any_order
from dsource.profiling.tuning.tfdata.copies import PlanCopier, StandIns
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Proposal

_MOST_ELEMENTS = 300
_SECONDS = 0.2
# A stage with few random outcomes can repeat itself by chance.
_TRIES_IF_RANDOM = 3


class Verifier:
    def __init__(self, original: PlanStage, reader: Reader, copy: PlanCopier) -> None:
        self._reader, self._copy = reader, copy
        # Every read starts from the same counters. Seed variables move on, so that what is random shows as such.
        counting = [stage for stage in original.stages() if stage.effects.uses_state and not stage.effects.draws]
        self._counters = [saved for stage in counting for saved in save_variables(stage)]
        self.compared = 0  # elements at the end of the pipeline

    def fault(self, plan: PlanStage, proposal: Proposal) -> str | None:
        """Return why the proposal must not replace `plan`, or None if the samples agree."""
        if proposal.replayed and not self._replays(proposal.replayed, {}):
            return "The data differs from one epoch to the next, and a cache would freeze it."
        for stage in proposal.memoryless:
            if not self._replays(stage, {stage.inputs[0]: self._record(stage.inputs[0], _MOST_ELEMENTS)}):
                return f"Two reads of {stage.label} differ, so skipping some of its calls could change the others."
        swaps = [(old, new) for old, new in proposal.swaps.items() if old not in new.walk()]
        if "reorder" in proposal.needs:
            checks = [functools.partial(self._reordering_fault, *swap) for swap in swaps]
        else:
            checks = [functools.partial(self._swap_fault, *swap) for swap in swaps]
            checks.append(functools.partial(self._compare, plan, proposal.plan, {}))
        tries = _TRIES_IF_RANDOM if any(stage.effects.draws for stage in plan.walk()) else 1
        for check in checks:
            if all(check() for _ in range(tries - 1)) and (fault := check()):
                return fault
        return None

    def _replays(self, stage: PlanStage, inputs: StandIns) -> bool:
        first = self._read(stage, inputs, _MOST_ELEMENTS, _SECONDS)
        return not differing_components(first, self._read(stage, inputs, len(first)))

    def _swap_fault(self, old: PlanStage, new: PlanStage) -> str | None:
        return self._compare(old, new, self._common_inputs(old, new, _MOST_ELEMENTS))

    def _reordering_fault(self, old: PlanStage, new: PlanStage) -> str | None:
        """Another order can be judged only on all that a recorded input gives, and only if that is not random."""
        inputs = self._common_inputs(old, new, 4)
        expected = self._read(old, inputs, 10 * _MOST_ELEMENTS, 5 * _SECONDS)
        again, found = (self._read(stage, inputs, len(expected) + 1) for stage in (old, new))
        if same_in_any_order(expected, again) and not same_in_any_order(expected, found):
            return "It yields other elements."
        return None

    def _common_inputs(self, old: PlanStage, new: PlanStage, most: int) -> StandIns:
        """Record what both parts read, so that randomness upstream cannot hide a difference."""
        old_stages = set(old.walk())
        feeders = {feeder for stage in set(new.walk()) - old_stages for feeder in stage.inputs}
        return {stage: self._record(stage, most) for stage in feeders & old_stages}

    def _compare(self, old: PlanStage, new: PlanStage, inputs: StandIns) -> str | None:
        expected = self._read(old, inputs, _MOST_ELEMENTS, _SECONDS)
        # One more, to see whether both end here.
        again, found = (self._read(stage, inputs, len(expected) + 1) for stage in (old, new))
        random = differing_components(expected, again[: len(expected)])
        if len(found) != len(again) and not _may_vary_in_length(old):
            return "It yields another number of elements."
        shared = min(len(expected), len(found))
        if differing_components(expected[:shared], found[:shared]) - random:
            return "It changes the data."
        if random and random - differing_components(found, self._read(new, inputs, len(found))):
            return "A random stage is no longer random."
        if not inputs:
            self.compared = len(expected)
        return None

    def _record(self, stage: PlanStage, most: int) -> tf.data.Dataset:
        return self._reader.run(lambda: stored_part(self._copy.part(stage).take(most), None, _SECONDS)).store

    def _read(self, stage: PlanStage, inputs: StandIns, count: int, seconds: float = math.inf) -> Sample:
        for saved in self._counters:
            saved.restore()
        return self._reader.sample(self._copy.part(stage, inputs, pinned=True), count, seconds)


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


def _may_vary_in_length(plan: PlanStage) -> bool:
    """Return whether random numbers or Python code reach a stage whose data decides its length."""
    by_data = (Yields.SOME, Yields.UNTIL, Yields.PARTS, Yields.GROUPS, Yields.MIXTURE, Yields.UNKNOWN)
    deciding = [earlier for stage in plan.stages() if stage.traits.yields in by_data for earlier in stage.walk()]
    return any(stage.effects.draws or stage.effects.runs_python or stage.kind == "random" for stage in deciding)
