"""The second line of defence: comparing samples. Each rewrite must already be sound by construction."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from dsource.profiling.tfdata.randomness import draws_values, runs_python, uses_state
from dsource.profiling.tfdata.state import is_seeded_shuffle, save_variables
from dsource.profiling.tuning.copies import Copier
from dsource.profiling.tuning.edits import named
from dsource.profiling.tuning.facts import TRANSPARENT, reshuffles
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Proposal
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.samples import Sample, differing_components, same_in_any_order
from dsource.profiling.tuning.sizes import Sizes

_MOST_ELEMENTS = 300
_MOST_INPUT_BYTES = 64 << 20
_SECONDS = 0.2
_ONE_FOR_ONE = ("map", "batch", "padded_batch", "shuffle", "cache", "repeat", "take", "zip", *TRANSPARENT)
# A stage with few random outcomes can repeat itself by chance.
_TRIES_IF_RANDOM = 3


class Verifier:
    def __init__(self, original: Step, reader: Reader, copy: Copier, sizes: Sizes) -> None:
        self._original, self._reader, self._copy, self._sizes = original, reader, copy, sizes
        stateful = [step for step in original.steps() if uses_state(step)]
        self._seeds = [saved for step in stateful if draws_values(step) for saved in save_variables(step)]
        self._counters = [saved for step in stateful if not draws_values(step) for saved in save_variables(step)]
        self.compared = 0  # elements at the end of the pipeline

    def restore_variables(self) -> None:
        for saved in (*self._seeds, *self._counters):
            saved.restore()

    def fault(self, plan: Step, proposal: Proposal) -> str | None:
        """Why the proposal must not replace `plan`."""
        if proposal.replayed and not self._replays(proposal.replayed, {}):
            return "The data differs from one epoch to the next, and a cache would freeze it."
        for step in proposal.memoryless:
            if not self._replays(step, {step.inputs[0]: self._record(step.inputs[0], _MOST_ELEMENTS)}):
                return f"Two reads of {named(step)} differ, so skipping some of its calls could change the others."
        reorders = "reorder" in proposal.needs
        tries = _TRIES_IF_RANDOM if any(map(draws_values, plan.steps())) else 1
        for old, new in proposal.swaps:
            if fault := _retried(tries, functools.partial(self._swap_fault, old, new, reorders)):
                return fault
        return None if reorders else _retried(tries, lambda: self._whole_fault(plan, proposal.plan))

    def _replays(self, step: Step, inputs: dict[Step, tf.data.Dataset]) -> bool:
        first = self._read(step, inputs, _MOST_ELEMENTS, _SECONDS)
        return not differing_components(first, self._read(step, inputs, len(first)))

    def _swap_fault(self, old: Step, new: Step, reorders: bool) -> str | None:
        """Both read one recorded input, so randomness upstream cannot hide a difference."""
        if old in new.steps():
            return None
        common = {feeder for step in new.steps() if step not in old.steps() for feeder in step.inputs}
        inputs = {step: self._record(step, 4 if reorders else _MOST_ELEMENTS) for step in common & set(old.steps())}
        if not reorders:
            return self._compare(old, new, inputs)[0]
        # Another order can be judged only on all that the recorded input gives, and only if that is not random.
        expected = self._read(old, inputs, 10 * _MOST_ELEMENTS, 5 * _SECONDS)
        again, found = (self._read(step, inputs, len(expected) + 1) for step in (old, new))
        is_judged = same_in_any_order(expected, again)
        return "It yields other elements." if is_judged and not same_in_any_order(expected, found) else None

    def _whole_fault(self, old: Step, new: Step) -> str | None:
        fault, self.compared = self._compare(old, new, {})
        return fault

    def _compare(self, old: Step, new: Step, inputs: dict[Step, tf.data.Dataset]) -> tuple[str | None, int]:
        expected = self._read(old, inputs, _MOST_ELEMENTS, _SECONDS)
        # One more, to see whether both end here.
        again, found = (self._read(step, inputs, len(expected) + 1) for step in (old, new))
        random = differing_components(expected, again[: len(expected)])
        if len(found) != len(again) and not _may_vary_in_length(old):
            return "It yields another number of elements.", 0
        shared = min(len(expected), len(found))
        if differing_components(expected[:shared], found[:shared]) - random:
            return "It changes the data.", 0
        if random and random - differing_components(found, self._read(new, inputs, len(found))):
            return "A random stage is no longer random.", 0
        return None, len(expected)

    def _record(self, step: Step, most: int) -> tf.data.Dataset:
        return self._sizes.record(step, seconds=_SECONDS, most_bytes=_MOST_INPUT_BYTES, most=most)[0]

    def _read(self, step: Step, inputs: dict[Step, tf.data.Dataset], count: int, seconds: float = math.inf) -> Sample:
        for saved in self._counters:
            saved.restore()
        return self._reader.sample(self._copy.part(step, inputs, pinned=True), count, seconds)


def structural_fault(plan: Step, proposal: Proposal) -> bool:
    """Whether the trees alone show a difference: in the spec or length that Keras reads, or in a seeded order."""
    new = proposal.plan
    is_reordered = "reorder" not in proposal.needs and _fused_shuffles(plan) != _fused_shuffles(new)
    return is_reordered or plan.dataset.element_spec != new.dataset.element_spec or plan.length != new.length


def _fused_shuffles(plan: Step) -> set[object]:
    """tf.data fuses a shuffle with a repeat right after it, and the two then draw another order."""
    repeated = [step.inputs[0] for step in plan.steps() if step.kind == "repeat"]
    return {step.key for step in repeated if reshuffles(step) and is_seeded_shuffle(step)}


def _may_vary_in_length(plan: Step) -> bool:
    choosing = [step for step in plan.steps() if step.kind not in _ONE_FOR_ONE and step.inputs]
    return any(draws_values(each) or runs_python(each) or each.kind == "random" for s in choosing for each in s.steps())


def _retried(tries: int, find_fault: Callable[[], str | None]) -> str | None:
    fault = find_fault()
    return _retried(tries - 1, find_fault) if fault and tries > 1 else fault
