"""A greedy search: try each rewrite where it applies, and keep what wins beyond noise and passes verification."""

import time
from collections.abc import Callable, Iterator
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
from dsource.profiling.tuning.reader import OUT_OF_TIME, Reader
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Trainer, contest
from dsource.profiling.tuning.tfdata.copies import PlanCopier, PlanSizes
from dsource.profiling.tuning.tfdata.edits import located
from dsource.profiling.tuning.tfdata.plan import PlanStage, as_plan, deliverable
from dsource.profiling.tuning.tfdata.proposal import Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.timing import Timer, Timing
from dsource.profiling.tuning.tfdata.verify import Verifier, differs_in_structure
from dsource.reading import OutOfTimeError

_COST_SECONDS = 0.5
_WINDOW_SECONDS = 0.2
# A timing that took this long is an average already, and too slow to repeat.
_LONG_SECONDS = 3.0
_SATURATED = 0.85


@dataclass(frozen=True)
class Win:
    rewrite: str
    proposal: Proposal
    gain: float  # as the search saw it


class Search:
    """One search on the Dataset of the reader's inputs. `announce` is told what is being tried."""

    def __init__(
        self, reader: Reader, settings: Settings, trainer: Trainer | None, announce: Callable[[str], object] = str
    ) -> None:
        self.reader, self.trainer, self._announce = reader, trainer, announce
        loader = reader.inputs.loader
        assert isinstance(loader, TfLoader)
        self.original = self._base = as_plan(loader.root)
        self.copy = PlanCopier(loader.copier, self.original)
        self.sizes = PlanSizes(self.copy, reader)
        self.situation = Situation(settings, self.sizes)
        self.timer = Timer(reader, self.copy, self.sizes, settings.epochs)
        self.verifier = Verifier(self.original, reader, self.copy)
        self.wins: list[Win] = []
        self.offers: list[Win] = []
        self.rejected: list[Rejection] = []
        self._own_ms: dict[object, float] = {}  # by a stage's key
        self._tried: set[tuple[str, object]] = set()
        self._latest: dict[PlanStage, Timing] = {}
        self._timed_for_good: set[PlanStage] = set()

    @property
    def plan(self) -> PlanStage:
        """The best so far."""
        if self.wins:
            return self.wins[-1].proposal.plan
        return self.original

    def run(self, *, offers: bool = False) -> None:
        """Search until all is tried or the time is up. `offers` also measures the fixes that need a switch."""
        self._note_sealed_stages()
        try:
            self._announce("Timing the original")
            self.timing(self.original)
            self.measure_stages()
            for rewrite, variants in self._openings():
                earlier = self.wins
                for win in self._winners(rewrite, variants):
                    self.wins = [*earlier, win]
                self._base = self.plan
            if offers:
                self.situation.is_offering = True
                for rewrite, variants in self._openings():
                    self.offers += list(self._winners(rewrite, variants))[-1:]
        except OutOfTimeError:
            self.situation.note(OUT_OF_TIME)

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
                self.situation.note(f"Nothing before {located(stage)} was changed, since {stage.why_sealed}.")
            if not can_rebuild(stage) and any(each.traits.stores and not each.is_finished for each in earlier):
                self.situation.note(f"The cache before {located(stage)} may have been timed while still filling.")

    def _openings(self) -> Iterator[tuple[str, Iterator[Proposal]]]:
        """Yield each rewrite's variants at each new place, looking again after every one since the plan may change."""
        for rewrite, openings in REWRITES.items():
            while True:
                self.timer.keep_only([self._base, *(win.proposal.plan for win in (*self.wins, *self.offers))])
                self._update_time_shares()
                for place, variants in openings(self._base, self.situation):
                    if (rewrite, place) not in self._tried:
                        self._tried.add((rewrite, place))
                        yield rewrite, variants
                        break
                else:
                    break

    def _update_time_shares(self) -> None:
        batch_ms = self.timing(self._base).ms
        passes, _ = self.timer.passes(self._base)
        stored = {stage.key for store in self.sizes.filling_stores(self._base) for stage in store.inputs[0].walk()}
        for key, own_ms in self._own_ms.items():
            self.situation.time_shares[key] = own_ms / batch_ms / (passes if key in stored else 1)

    def _winners(self, rewrite: str, variants: Iterator[Proposal]) -> Iterator[Win]:
        """Yield each variant that beats the one before it."""
        holder, total_gain, rejection = self._base, 1.0, None
        for proposal in self._buildable(variants):
            needs_switch = not all(getattr(self.situation.settings, switch) for switch in proposal.needs)
            if needs_switch != self.situation.is_offering or not self._could_win(holder, proposal):
                continue
            gain, fault = self._try(holder, proposal)
            if fault:
                rejection = rejection_of(rewrite, proposal.title, fault, proposal.edits[0])
            else:
                holder, total_gain = proposal.plan, total_gain * gain
                yield Win(rewrite, proposal, total_gain)
        if rejection and holder is self._base:
            self.rejected.append(rejection)

    def _buildable(self, variants: Iterator[Proposal]) -> Iterator[Proposal]:
        try:
            yield from (each for each in variants if each.edits and not differs_in_structure(self._base, each))
        except OutOfTimeError:
            raise
        except Exception as error:  # The user's function may refuse to be traced another way.
            self.situation.note(f"A rewrite could not be built and was left out: {summary(error)}")

    def _could_win(self, holder: PlanStage, proposal: Proposal) -> bool:
        if proposal.overlaps_step:
            return self.trainer is not None
        return not proposal.needs_idle_cores or self.timing(holder).cores_busy < _SATURATED * usable_cores()

    def _try(self, holder: PlanStage, proposal: Proposal) -> tuple[float, str | None]:
        """Return the proposal's gain, and the reason for dropping it if there is one."""
        self._announce(proposal.title)
        trainer = self.trainer if proposal.overlaps_step else None
        try:
            wins, gain = contest(lambda: self._time(holder, trainer), lambda: self._time(proposal.plan, trainer))
            if not wins:
                return gain, NO_GAIN.format(gain)
            return gain, self.verifier.fault(self._base, proposal)
        except OutOfTimeError:
            raise
        except Exception as error:
            return 1.0, f"It failed: {summary(error)}"

    def _time(self, plan: PlanStage, trainer: Trainer | None) -> float:
        if trainer:
            return self.timer.time(plan, _WINDOW_SECONDS, trainer).ms
        if plan not in self._timed_for_good:
            start = time.monotonic()
            self._latest[plan] = self.timer.time(plan, _WINDOW_SECONDS)
            if time.monotonic() - start > _LONG_SECONDS:
                self._timed_for_good.add(plan)
        return self._latest[plan].ms
