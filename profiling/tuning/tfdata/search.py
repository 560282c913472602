"""The search on a tf.data pipeline. Rewrites that did not win alone are also tried together."""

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
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.search import Place, Search, Win
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import AlsoSet, SetArguments
from dsource.profiling.tuning.speeds import Timing, Trainer
from dsource.profiling.tuning.tfdata.copies import PlanCopier, PlanSizes
from dsource.profiling.tuning.tfdata.hazards import Hazards
from dsource.profiling.tuning.tfdata.plan import PlanStage, as_plan, deliverable
from dsource.profiling.tuning.tfdata.proposal import Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.sharing import OtherPipelines
from dsource.profiling.tuning.tfdata.timing import Timer
from dsource.profiling.tuning.tfdata.verify import Verifier, differs_in_structure
from dsource.reading import OutOfTimeError

_COST_SECONDS = 0.5
# A timing that took this long is an average already, and too slow to repeat.
_LONG_SECONDS = 3.0
_SATURATED = 0.85
# Each speeds up one part, which gains nothing while another part that runs beside it is as slow.
_PAY_TOGETHER = ("cache", "parallel-interleave", "batch-first", "parallel-map", "prefetch")


@dataclass(frozen=True)
class _Part:
    """One of several proposals that are tried together, and the plan that it changes."""

    place: Place
    base: PlanStage
    proposal: Proposal


class DatasetSearch(Search[PlanStage, Proposal]):
    """One search on the Dataset of the reader's inputs."""

    window_seconds = 0.2

    def __init__(
        self,
        reader: Reader,
        settings: Settings,
        trainer: Trainer | None,
        surroundings: Surroundings | None = None,
        patcher: Patcher | None = None,
        announce: Callable[[str], object] = str,
    ) -> None:
        loader, surroundings = reader.inputs.loader, surroundings or Surroundings.unknown()
        assert isinstance(loader, TfLoader)
        super().__init__(as_plan(loader.root), settings, trainer, patcher, announce)
        self.reader = reader
        self.copy = PlanCopier(loader.copier, self.original)
        self.sizes = PlanSizes(self.copy, reader)
        self.situation = Situation(settings, self.sizes, notes=self.notes, is_barred=self._is_barred)
        self.timer = Timer(reader, self.copy, self.sizes, settings)
        self.verifier = Verifier(self.original, reader, self.copy)
        self._examiner = Hazards(reader, self.copy, settings, surroundings)
        made = patcher.made if patcher else ()
        self._others = OtherPipelines(self.original, made, self.situation, self._examiner, surroundings)
        self._own_ms: dict[object, float] = {}  # by a stage's key
        self.latest: dict[PlanStage, Timing] = {}  # of the input alone
        self._timed_for_good: set[PlanStage] = set()

    def prepare(self) -> None:
        self._note_sealed_stages()
        self._announce("Timing the original")
        self.timing(self.original)
        self.measure_stages()

    def openings(self, plan: PlanStage) -> Iterator[tuple[Place, Iterator[Proposal]]]:
        self.situation.is_offering = self.is_offering
        self.timer.keep_only([plan, *(win.fix.plan for win in (*self.wins, *self.offers))])
        self._update_time_shares()
        for rewrite, openings in REWRITES.items():
            for where, variants in openings(plan, self.situation):
                yield (rewrite, where), self._buildable(plan, variants)

    def time(self, plan: PlanStage, seconds: float, trainer: Trainer | None) -> Timing:
        return self.timer.time(plan, seconds, trainer)

    def find_hazard(self, base: PlanStage, fix: Proposal) -> Hazard | None:
        return self._examiner.of(base, fix)

    def fault(self, base: PlanStage, fix: Proposal) -> str | None:
        return self.verifier.fault(base, fix)

    def harm_to_others(self, fix: Proposal, also_set: AlsoSet) -> str | None:
        return self._others.harm(fix, also_set)

    def could_win(self, holder: PlanStage, fix: Proposal) -> bool:
        if fix.overlaps_step:
            return self.trainer is not None
        return not fix.needs_idle_cores or self.timing(holder).cores_busy < _SATURATED * usable_cores()

    def most_gain(self, fix: Proposal) -> float:
        """The pass that fills a cache does all the work."""
        return max(self.settings.epochs, self.timer.passes(fix.plan)[0]) if fix.replayed else math.inf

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
        if plan not in self.latest:
            self._ms(plan, None)
        return self.latest[plan]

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

    def _is_barred(self, base: PlanStage, proposal: Proposal) -> bool:
        return self.hazard(base, proposal) is not None or self.obstacle(proposal) is not None

    def try_together(self) -> None:
        """Make all the changes that have not won alone. If that wins, leave out each that adds nothing."""
        parts = self._combination() if self._is_new(("together", None)) else []
        if len(parts) < 2 or not self.could_win(self._base, _merged(parts)):
            return
        gain, fault = self._try(self._base, _merged(parts), [(part.base, part.proposal) for part in parts])
        if fault:
            return
        earlier, needed = self.wins, parts
        self.wins = [*earlier, Win("together", _merged(parts), gain)]
        for part in reversed(parts):
            fewer = self._combination({each.place for each in needed} - {part.place})
            if fewer and not self._beats(fewer[-1].proposal.plan, self.plan)[0]:
                needed = fewer
        if needed is not parts and not any(self.fault(part.base, part.proposal) for part in needed):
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
                proposal = next(
                    (each for each in self._buildable(plan, variants) if not self.is_offer(plan, each)), None
                )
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

    def _buildable(self, base: PlanStage, variants: Iterator[Proposal]) -> Iterator[Proposal]:
        try:
            yield from (each for each in variants if each.edits and not differs_in_structure(base, each))
        except OutOfTimeError:
            raise
        except Exception as error:  # The user's function may refuse to be traced another way.
            self.situation.note(f"A rewrite could not be built and was left out: {summary(error)}")

    def _ms(self, plan: PlanStage, trainer: Trainer | None) -> float:
        if trainer:
            return super()._ms(plan, trainer)
        if plan not in self._timed_for_good:
            start = time.monotonic()
            self.latest[plan] = self.time(plan, self.window_seconds, None)
            if time.monotonic() - start > _LONG_SECONDS:
                self._timed_for_good.add(plan)
        return self.latest[plan].ms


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
