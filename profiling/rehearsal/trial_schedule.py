"""When a loop's trials run: as late as possible, so that its own times are known and a failed trial loses little."""

from collections.abc import Hashable

from dsource.profiling.rehearsal.pacing import Pacing
from dsource.profiling.rehearsal.record import Loop, StepFacts, loops_in
from dsource.profiling.rehearsal.taps import Tap
from dsource.profiling.rehearsal.trials import Findings, Trials

# A tap that gives fewer items than this is opened anew for each batch, and so can serve no trial.
_FEWEST_ITEMS = 2


class TrialSchedule:
    def __init__(self, pacing: Pacing) -> None:
        self._pacing = pacing
        self._trials: dict[Hashable, Trials] = {}  # by the loop's key
        self._touched: set[Loop] = set()

    def findings(self, loop: Loop) -> Findings:
        trials = self._trials.get(loop.key)
        return trials.found if trials else Findings()

    def has_touched(self, loop: Loop) -> bool:
        return loop in self._touched

    def keeps_going(self, loop: Loop, facts: StepFacts | None, *, is_ripe: bool) -> bool:
        """Start or go on with the loop's trials, if it is time. Return whether it must go on for any trial."""
        if not self._pacing.plan.seconds or self._pacing.plan.has_ranks or not loop.trains:
            return False
        tap = _main_tap(loop) if loop.steps else None
        if tap and facts and loop.key not in self._trials and self._is_time(loop, is_ripe=is_ripe):
            seconds, usual_round = self._pacing.plan.seconds, self._pacing.paces[loop].last_round
            self._trials[loop.key] = Trials(tap, facts, seconds, usual_round)
        trials = self._trials.get(loop.key)
        if tap and trials and not trials.is_done:
            self._touched.add(loop)
            tap.trial = tap.trial or trials.serve(tap)
            return True
        return is_ripe and self._awaits_inner_loop(loop)

    def takes_blame(self, loop: Loop) -> bool:
        """Return whether a trial may have caused an error in this loop, and end the trials if so."""
        for each in (loop, *self._inner_loops(loop)):
            trials = self._trials.get(each.key)
            if trials and trials.may_break_step:
                trials.give_up()
                return True
        return False

    def _is_time(self, loop: Loop, *, is_ripe: bool) -> bool:
        outer = [each for each in loop.ancestors() if each in self._pacing.paces]
        if any(self._pacing.paces[each].ripe_at is not None for each in outer):
            return True
        planned = self._pacing.plan.epochs
        return is_ripe and all(len(each.rounds) >= min(planned, each.length or planned) for each in outer[:1])

    def _awaits_inner_loop(self, loop: Loop) -> bool:
        """An inner loop whose passes are short gets its trials once the outer one has been seen for long enough."""
        has_just_ripened = len(loop.rounds) == self._pacing.paces[loop].ripe_at
        for inner in self._inner_loops(loop):
            trials = self._trials.get(inner.key)
            if trials and not trials.is_done:
                return True
            is_untried = trials is None and inner.steps and bool(inner.taps) and not inner.is_cut
            if is_untried and has_just_ripened and len(inner.rounds) > _FEWEST_ITEMS:
                return True
        return False

    def _inner_loops(self, loop: Loop) -> list[Loop]:
        return list(loops_in(loop.rounds[-1])) if loop.rounds else []


def _main_tap(loop: Loop) -> Tap | None:
    taps = [tap for tap in reversed(loop.taps) if tap.count >= _FEWEST_ITEMS and not tap.is_closed]
    return max(taps, key=lambda tap: tap.origins[0].rank if tap.is_data else 0, default=None)
