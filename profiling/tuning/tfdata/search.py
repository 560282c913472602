"""The search: try each rewrite where it applies, and keep what wins beyond noise and passes verification.

Then the rewrites that did not win alone are tried together, and all of it is repeated while that changes anything.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dsource.explain import summary
from dsource.machine import usable_cores
from dsource.pipeline.tfdata.loader import TfLoader
from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.profiling.probes.tfdata.costs import costs_of
from dsource.profiling.reports.tuning import Rejection
from dsource.profiling.tuning.changes import NO_GAIN, rejection_of
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.reader import OUT_OF_TIME, Reader
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import Operation, SetArguments
from dsource.profiling.tuning.speeds import Timing, Trainer, contest
from dsource.profiling.tuning.tfdata.copies import PlanCopier, PlanSizes
from dsource.profiling.tuning.tfdata.plan import PlanStage, as_plan, deliverable
from dsource.profiling.tuning.tfdata.proposal import Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.sharing import OtherPipelines
from dsource.profiling.tuning.tfdata.timing import Timer
from dsource.profiling.tuning.tfdata.verify import Verifier, differs_in_structure
from dsource.reading import OutOfTimeError

_COST_SECONDS = 0.5
_WINDOW_SECONDS = 0.2
# A timing that took this long is an average already, and too slow to repeat.
_LONG_SECONDS = 3.0
_SATURATED = 0.85
# Once the pipeline is this much faster, other stages matter, and what gained nothing before may do so.
_WORTH_ANOTHER_TRY = 1.3
# Each speeds up one part, which gains nothing while another part that runs beside it is as slow.
_PAY_TOGETHER = ("cache", "parallel-interleave", "batch-first", "parallel-map", "prefetch")
Place = tuple[str, object]  # a rewrite, and where it applies


@dataclass(frozen=True)
class Win:
    rewrite: str
    proposal: Proposal
    gain: float  # as the search saw it
    obstacle: str | None = None  # to writing it


@dataclass(frozen=True)
class _Part:
    """One of several proposals that are tried together, and the plan that it changes."""

    place: Place
    base: PlanStage
    proposal: Proposal


class Search:
    """One search on the Dataset of the reader's inputs. `announce` is told what is being tried.

    With a `patcher`, a fix that cannot be written into the user's code is only offered.
    """

    def __init__(
        self,
        reader: Reader,
        settings: Settings,
        trainer: Trainer | None,
        patcher: Patcher | None = None,
        announce: Callable[[str], object] = str,
    ) -> None:
        self.reader, self.trainer, self._announce = reader, trainer, announce
        loader = reader.inputs.loader
        assert isinstance(loader, TfLoader)
        self.original = self._base = as_plan(loader.root)
        self.copy = PlanCopier(loader.copier, self.original)
        self.sizes = PlanSizes(self.copy, reader)
        self.situation = Situation(settings, self.sizes, obstacle=self.obstacle)
        self._patcher = patcher
        self._others = OtherPipelines(self.original, patcher.made if patcher else (), self.situation)
        self.timer = Timer(reader, self.copy, self.sizes, settings)
        self.verifier = Verifier(self.original, reader, self.copy)
        self.wins: list[Win] = []
        self.offers: list[Win] = []
        self.rejected: dict[Place, Rejection] = {}
        self._own_ms: dict[object, float] = {}  # by a stage's key
        self._tried: dict[Place, float] = {}  # with the gain of all wins at that time; infinite if it has won
        self._written: tuple[Operation, ...] = ()  # the operations that make the plan which is being built on
        self._obstacles: dict[Proposal, str | None] = {}
        self._latest: dict[PlanStage, Timing] = {}
        self._timed_for_good: set[PlanStage] = set()

    @property
    def plan(self) -> PlanStage:
        """The best so far."""
        if self.wins:
            return self.wins[-1].proposal.plan
        return self.original

    @property
    def operations(self) -> tuple[Operation, ...]:
        """The edits that make the best plan of the original."""
        return tuple(operation for win in self.wins for operation in win.proposal.operations)

    def run(self, *, offers: bool = False) -> None:
        """Search until all is tried or the time is up. `offers` also measures the fixes that need a switch."""
        self._note_sealed_stages()
        try:
            self._announce("Timing the original")
            self.timing(self.original)
            self.measure_stages()
            count = -1
            while len(self.wins) > count:
                count = len(self.wins)
                self._try_each()
                self._try_together()
            if offers:
                self.situation.is_offering, self._tried = True, {}
                for place, variants in self._openings():
                    self.offers += list(self._winners(place, variants))[-1:]
        except OutOfTimeError:
            self.situation.note(OUT_OF_TIME)

    def obstacle(self, proposal: Proposal) -> str | None:
        if self._patcher and proposal not in self._obstacles:
            harm = functools.partial(self._others.harm, proposal)
            self._obstacles[proposal] = self._patcher.obstacle(self._written, proposal.operations, harm)
        return self._obstacles.get(proposal)

    def tuned_dataset(self) -> tf.data.Dataset:
        original = self.reader.inputs.loader.original
        if not self.wins:
            return original
        tuned = deliverable(self.plan)
        # Such as the `class_names` that Keras' loaders attach.
        vars(tuned).update({name: value for name, value in vars(original).items() if not name.startswith("_")})
        return tuned

    def timing(self, plan: PlanStage) -> Timing:
        """Return the latest timing of the input alone."""
        if plan not in self._latest:
            self._time(plan, None)
        return self._latest[plan]

    def measure_stages(self) -> None:
        """Find each stage's time per batch in a first epoch, with that of the stages inside it, and its cause."""
        never_full: dict[PlanStage, tf.data.Dataset] = {}
        for store in self.sizes.filling_stores(self.original):
            never_full[store] = self.copy.whole(store.inputs[0], never_full).take(-1)
        root = read_pipeline(self.copy.whole(self.original, never_full))
        costs = self.reader.run(lambda: costs_of(root, _COST_SECONDS))
        for stage, copied in zip(self.original.walk(), root.walk(), strict=True):
            inside = copied.inner.walk(inner=True) if copied.inner else ()
            seen = [costs[each] for each in (copied, *inside) if each in costs]
            if seen:
                self._own_ms[stage.key] = sum(cost.own_ms for cost in seen)
                self.situation.causes[stage.key] = max(seen, key=lambda cost: cost.own_ms).cause

    def _note_sealed_stages(self) -> None:
        for stage in self.original.stages():
            earlier = stage.stages()[:-1]
            if stage.why_sealed and not stage.is_finished and any(each.function for each in earlier):
                self.situation.note(f"Nothing before {stage.located()} was changed, since {stage.why_sealed}.")
            if not can_rebuild(stage) and any(each.traits.stores and not each.is_finished for each in earlier):
                self.situation.note(f"The cache before {stage.located()} may have been timed while still filling.")

    def _try_each(self) -> None:
        for place, variants in self._openings():
            earlier = self.wins
            for win in self._winners(place, variants):
                self.wins = [*earlier, win]
                self._tried[place] = math.inf
            self._base, self._written = self.plan, self.operations

    def _openings(self) -> Iterator[tuple[Place, Iterator[Proposal]]]:
        """Yield each rewrite's variants at each new place, looking again after every one since the plan may change."""
        for rewrite, openings in REWRITES.items():
            while True:
                self.timer.keep_only([self._base, *(win.proposal.plan for win in (*self.wins, *self.offers))])
                self._update_time_shares()
                for where, variants in openings(self._base, self.situation):
                    if self._is_new((rewrite, where)):
                        yield (rewrite, where), variants
                        break
                else:
                    break

    def _is_new(self, place: Place) -> bool:
        """Return whether the place is yet to be tried at about the present speed, and note that it now is."""
        gain = math.prod(win.gain for win in self.wins)
        if gain < _WORTH_ANOTHER_TRY * self._tried.get(place, 0):
            return False
        self._tried[place] = gain
        return True

    def _try_together(self) -> None:
        """Make all the changes that have not won alone. If that wins, leave out each that adds nothing."""
        parts = self._combination() if self._is_new(("together", None)) else []
        if len(parts) < 2 or not self._could_win(self._base, _merged(parts)):
            return
        gain, fault = self._try(self._base, _merged(parts), parts)
        if fault:
            return
        earlier, needed = self.wins, parts
        self.wins = [*earlier, Win("together", _merged(parts), gain)]
        for part in reversed(parts):
            fewer = self._combination({each.place for each in needed} - {part.place})
            if fewer and not self._beats(fewer[-1].proposal.plan, self.plan)[0]:
                needed = fewer
        if needed is not parts and not any(self.verifier.fault(part.base, part.proposal) for part in needed):
            parts = needed
            self.wins = [*earlier, Win("together" if parts[1:] else parts[0].place[0], _merged(parts), gain)]
        for part in parts:
            self.rejected.pop(part.place, None)
        self._base, self._written = self.plan, self.operations

    def _combination(self, only: set[Place] | None = None) -> list[_Part]:
        """Return the first variant that may be applied at each open place, each made on the plan of the one before."""
        parts: list[_Part] = []
        plan, written = self._base, self._written
        seen = {place for place, gain in self._tried.items() if gain == math.inf}
        for rewrite in _PAY_TOGETHER:
            while True:
                openings = REWRITES[rewrite](plan, self.situation)
                where, variants = next((each for each in openings if (rewrite, each[0]) not in seen), (None, None))
                if variants is None:
                    break
                seen.add((rewrite, where))
                if only is not None and (rewrite, where) not in only:
                    continue
                proposal = next((each for each in self._buildable(plan, variants) if not self._is_offer(each)), None)
                # A stage that one part has made parallel is not made more so by the next.
                if proposal and not proposal.overlaps_step and not any(_overlap(proposal, part) for part in parts):
                    parts.append(_Part((rewrite, where), plan, proposal))
                    plan = proposal.plan
                    self._written += proposal.operations
        self._written = written
        return parts

    def _update_time_shares(self) -> None:
        batch_ms = self.timing(self._base).ms
        passes, _ = self.timer.passes(self._base)
        stored = {stage.key for store in self.sizes.filling_stores(self._base) for stage in store.inputs[0].walk()}
        for key, own_ms in self._own_ms.items():
            self.situation.time_shares[key] = own_ms / batch_ms / (passes if key in stored else 1)

    def _winners(self, place: Place, variants: Iterator[Proposal]) -> Iterator[Win]:
        """Yield each variant that beats the one before it."""
        holder, total_gain = self._base, 1.0
        for proposal in self._buildable(self._base, variants):
            if not self._could_win(holder, proposal) or self._is_offer(proposal) != self.situation.is_offering:
                continue
            gain, fault = self._try(holder, proposal, [_Part(place, self._base, proposal)])
            if not fault:
                holder, total_gain = proposal.plan, total_gain * gain
                self.rejected.pop(place, None)
                yield Win(place[0], proposal, total_gain, self.obstacle(proposal))
            elif holder is self._base:
                self.rejected[place] = rejection_of(place[0], proposal.title, fault, proposal.edits[0])

    def _is_offer(self, proposal: Proposal) -> bool:
        needs_switch = not all(getattr(self.situation.settings, switch) for switch in proposal.needs)
        return needs_switch or self.obstacle(proposal) is not None

    def _buildable(self, base: PlanStage, variants: Iterator[Proposal]) -> Iterator[Proposal]:
        try:
            yield from (each for each in variants if each.edits and not differs_in_structure(base, each))
        except OutOfTimeError:
            raise
        except Exception as error:  # The user's function may refuse to be traced another way.
            self.situation.note(f"A rewrite could not be built and was left out: {summary(error)}")

    def _could_win(self, holder: PlanStage, proposal: Proposal) -> bool:
        if proposal.overlaps_step:
            return self.trainer is not None
        return not proposal.needs_idle_cores or self.timing(holder).cores_busy < _SATURATED * usable_cores()

    def _try(self, holder: PlanStage, proposal: Proposal, parts: Sequence[_Part]) -> tuple[float, str | None]:
        """Return the proposal's gain, and the reason for dropping it if there is one."""
        self._announce(proposal.title)
        try:
            wins, gain = self._beats(holder, proposal.plan, self.trainer if proposal.overlaps_step else None)
            if not wins:
                return gain, NO_GAIN.format(gain)
            if proposal.replayed:  # The pass that fills it does all the work.
                gain = min(gain, max(self.situation.settings.epochs, self.timer.passes(proposal.plan)[0]))
            return gain, next(filter(None, (self.verifier.fault(part.base, part.proposal) for part in parts)), None)
        except OutOfTimeError:
            raise
        except Exception as error:
            return 1.0, f"It failed: {summary(error)}"

    def _beats(self, holder: PlanStage, plan: PlanStage, trainer: Trainer | None = None) -> tuple[bool, float]:
        return contest(lambda: self._time(holder, trainer), lambda: self._time(plan, trainer))

    def _time(self, plan: PlanStage, trainer: Trainer | None) -> float:
        if trainer:
            return self.timer.time(plan, _WINDOW_SECONDS, trainer).ms
        if plan not in self._timed_for_good:
            start = time.monotonic()
            self._latest[plan] = self.timer.time(plan, _WINDOW_SECONDS)
            if time.monotonic() - start > _LONG_SECONDS:
                self._timed_for_good.add(plan)
        return self._latest[plan].ms


def _overlap(proposal: Proposal, part: _Part) -> bool:
    """Return whether both set arguments of one call."""
    calls = {each.call for each in proposal.operations if isinstance(each, SetArguments) and each.call}
    return any(isinstance(each, SetArguments) and each.call in calls for each in part.proposal.operations)


def _merged(parts: Sequence[_Part]) -> Proposal:
    proposals = [part.proposal for part in parts]
    titles = [each.title[0].lower() + each.title[1:] for each in proposals[1:]]
    return Proposal(
        plan=proposals[-1].plan,
        title=", and ".join([proposals[0].title, *titles]),
        operations=tuple(operation for each in proposals for operation in each.operations),
        swaps={},
        needs=frozenset().union(*(each.needs for each in proposals)),
        caveat=" ".join(dict.fromkeys(each.caveat for each in proposals if each.caveat)) or None,
        needs_idle_cores=all(each.needs_idle_cores for each in proposals),
    )
