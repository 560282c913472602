"""A greedy search: try each rewrite where it applies, and keep what wins beyond noise and passes verification."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dsource.explain import summary
from dsource.machine import usable_cores
from dsource.profiling.reports.tuning import Rejection
from dsource.profiling.tuning.contest import Outcome, contest
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Opening, Proposal, Situation
from dsource.profiling.tuning.reader import OutOfTimeError
from dsource.profiling.tuning.results import rejection_of
from dsource.profiling.tuning.rewrites import REWRITES
from dsource.profiling.tuning.timing import Timer, Timing
from dsource.profiling.tuning.trainer import Consume
from dsource.profiling.tuning.verify import Verifier, structural_fault

_WINDOW_SECONDS = 0.2
# A timing that took this long is an average already, and too dear to repeat.
_LONG_SECONDS = 3.0
_SATURATED = 0.85


@dataclass(frozen=True)
class Win:
    rewrite: str
    proposal: Proposal
    gain: float  # as the search saw it


class Search:
    def __init__(self, plan: Step, situation: Situation, timer: Timer, verifier: Verifier) -> None:
        self._base, self._situation, self._timer, self._verifier = plan, situation, timer, verifier
        self.own_ms: dict[object, float] = {}  # by Step.key
        self.consume: Consume | None = None
        self.announce: Callable[[str], object] = str
        self.wins: list[Win] = []
        self.offers: list[Win] = []
        self.rejected: list[Rejection] = []
        self._tried: set[tuple[str, object]] = set()
        self._latest: dict[Step, Timing] = {}
        self._is_dear: set[Step] = set()

    @property
    def plan(self) -> Step:
        """The best so far."""
        return self.wins[-1].proposal.plan if self.wins else self._base

    def improve(self) -> None:
        """Out of time, it raises OutOfTimeError and keeps what has won so far."""
        for rewrite, opening in self._openings():
            earlier = self.wins
            for win in self._best_variant(rewrite, opening):
                self.wins = [*earlier, win]
            self._base = self.plan

    def find_offers(self) -> None:
        """Measure, on top of the wins, the fixes that a switch has not allowed."""
        self._situation.is_offering = True
        for rewrite, opening in self._openings():
            self.offers += list(self._best_variant(rewrite, opening))[-1:]

    def _openings(self) -> Iterator[tuple[str, Opening]]:
        for rewrite, openings in REWRITES.items():
            while True:
                self._timer.keep_only([win.proposal.plan for win in (*self.wins, *self.offers)] + [self._base])
                self._update_shares()
                fresh = (o for o in openings(self._base, self._situation) if (rewrite, o.place) not in self._tried)
                if (opening := next(fresh, None)) is None:
                    break
                self._tried.add((rewrite, opening.place))
                yield rewrite, opening

    def _update_shares(self) -> None:
        ms = self.timing(self._base).ms
        passes = self._timer.passes(self._base)[0]
        caches = self._situation.sizes.filling_caches(self._base)
        cached = {step.key for cache in caches for step in cache.inputs[0].steps()}
        self._situation.shares = {key: own / ms / (passes if key in cached else 1) for key, own in self.own_ms.items()}

    def _best_variant(self, rewrite: str, opening: Opening) -> Iterator[Win]:
        """Each variant that beats the one before it."""
        holder, gain, rejection = self._base, 1.0, None
        for proposal in self._proposals(opening):
            needs_switch = not all(getattr(self._situation.settings, switch) for switch in proposal.needs)
            if needs_switch != self._situation.is_offering or not self._could_win(holder, proposal):
                continue
            outcome = self._try(holder, proposal)
            if isinstance(outcome, Outcome):
                holder, gain = proposal.plan, gain * outcome.gain
                yield Win(rewrite, proposal, gain)
            else:
                rejection = rejection_of(rewrite, proposal.title, outcome, proposal.edits[0])
        if rejection and holder is self._base:
            self.rejected.append(rejection)

    def _could_win(self, holder: Step, proposal: Proposal) -> bool:
        if proposal.overlaps_step:
            return self.consume is not None
        return not proposal.needs_idle_cores or self.timing(holder).cores_busy < _SATURATED * usable_cores()

    def _proposals(self, opening: Opening) -> Iterator[Proposal]:
        try:
            yield from (p for p in opening.variants() if p.edits and not structural_fault(self._base, p))
        except OutOfTimeError:
            raise
        except Exception as error:  # The user's function may refuse to be traced another way.
            self._situation.note(f"A rewrite could not be built and was left out: {summary(error)}")

    def _try(self, holder: Step, proposal: Proposal) -> Outcome | str:
        """The outcome of a win, or the reason for dropping the proposal."""
        self.announce(proposal.title)
        consume = self.consume if proposal.overlaps_step else None
        try:
            outcome = contest(lambda: self._time(holder, consume), lambda: self._time(proposal.plan, consume))
            if not outcome.wins:
                return f"No gain beyond noise ({outcome.gain:.2f}×)."
            return self._verifier.fault(self._base, proposal) or outcome
        except OutOfTimeError:
            raise
        except Exception as error:
            return f"It failed: {summary(error)}"

    def timing(self, plan: Step) -> Timing:
        """The latest timing of the input alone."""
        if plan not in self._latest:
            self._time(plan, None)
        return self._latest[plan]

    def _time(self, plan: Step, consume: Consume | None) -> float:
        if consume:
            return self._timer(plan, _WINDOW_SECONDS, consume).ms
        if plan not in self._is_dear:
            start = time.monotonic()
            self._latest[plan] = self._timer(plan, _WINDOW_SECONDS)
            if time.monotonic() - start > _LONG_SECONDS:
                self._is_dear.add(plan)
        return self._latest[plan].ms
