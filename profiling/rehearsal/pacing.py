"""When a loop has been seen for long enough, and when to force what it does only now and then. Times are seconds."""

import collections
import heapq
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from dsource.profiling.probes.cpu import queued_seconds
from dsource.profiling.rehearsal.record import Check, Loop

# The parts of the duration that the first pass of a loop gets. Later passes and later loops get less.
_TRAINING, _EVALUATION, _LEAST = 0.28, 0.1, 0.02
_LATER_LOOP = 0.6
_LEAST_EVALUATION = 0.1
_ENOUGH_ROUNDS = 8
_FEWEST_ROUNDS = 3
_ROUNDS_A_SECOND = 5  # of the duration, for a job with several ranks
# The first run of a block may also pay for things that happen once.
_RUNS_OF_A_BLOCK = 2
_MOST_ROUNDS_FOR_FORCING = 70


@dataclass(frozen=True)
class Plan:
    """How much of a script to rehearse. With no `seconds`, each loop takes a fixed few rounds."""

    seconds: float = 0.0
    timeout: float = 60.0  # the longest wait for a batch, and for the script to come to its next loop
    epochs: int = 2  # the fewest rounds of a loop that holds another training loop
    only_data: bool = False  # nothing after the last training is of interest
    stops_after_first: bool = False  # nothing after the first training may run
    stops_at_step_of: int | None = None  # the training, counted from 0, that must not take its first step
    has_ranks: bool = False  # other processes must cut their loops alike, so no clock and no sample may decide

    @property
    def fixed_rounds(self) -> int:
        """The rounds of each pass, where no clock decides."""
        return max(_FEWEST_ROUNDS, round(self.seconds * _ROUNDS_A_SECOND))


@dataclass
class Pace:
    """One pass's progress. Its first round does not count, since that compiles and fills buffers."""

    allowance: float
    round_began: float = 0.0
    last_round: float = 0.0
    seconds: float = 0.0  # of all the later rounds
    longest: list[float] = field(default_factory=list)  # the two longest of them, which may have compiled too
    cpu_at_start: float = 0.0  # of the second round
    queued_at_start: float = 0.0
    holds_training: bool = False
    has_cut_inside: bool = False
    ripe_at: int | None = None  # the round at which it had been seen for long enough

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        heapq.heappush(self.longest, seconds)
        if len(self.longest) > 2:
            heapq.heappop(self.longest)


class Pacing:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.paces: dict[Loop, Pace] = {}
        self.has_ended_pass = False
        self.runs: collections.Counter[Hashable] = collections.Counter()  # of each block
        self._passes: collections.Counter[Hashable] = collections.Counter()
        self._trainings: dict[Hashable, None] = {}

    def begin_round(self, loop: Loop, now: float) -> Pace:
        pace = self.paces.get(loop) or self._first_pace(loop)
        if loop.rounds:
            pace.last_round = now - pace.round_began
            if len(loop.rounds) > 1 + loop.warm_up:
                pace.add(pace.last_round)
        pace.round_began = now
        if len(loop.rounds) == 1 and loop.trains:
            pace.cpu_at_start, pace.queued_at_start = time.process_time(), queued_seconds()
        elif pace.cpu_at_start and len(loop.rounds).bit_count() == 1 and pace.seconds:  # Reading that clock takes time.
            loop.cores_busy = (time.process_time() - pace.cpu_at_start) / pace.seconds
            loop.queued_share = (queued_seconds() - pace.queued_at_start) / pace.seconds
        return pace

    def note_training(self, loop: Loop) -> None:
        self._trainings.setdefault(loop.key)
        for outer in loop.ancestors():
            if outer in self.paces:
                self.paces[outer].holds_training = True

    def end_warm_up(self, loop: Loop) -> None:
        """Count anew, since the many rounds before its first step say nothing of those that follow."""
        loop.warm_up = len(loop.rounds) - 1
        for check in loop.checks.values():
            check.tests, check.hits, check.runs = (min(count, 1) for count in (check.tests, check.hits, check.runs))
        if loop in self.paces:
            self.paces[loop] = Pace(0.0, round_began=self.paces[loop].round_began)

    def note_cut(self, loop: Loop) -> None:
        for outer in loop.ancestors():
            if loop.trains and outer in self.paces:
                self.paces[outer].has_cut_inside = True

    def is_ripe(self, loop: Loop, now: float) -> bool:
        """Return whether the loop has been timed for long enough, counting the round that is ending."""
        pace = self.paces.get(loop)
        if pace and pace.ripe_at is None and self._has_enough(loop, pace, now - pace.round_began):
            pace.ripe_at = len(loop.rounds)
        return pace is not None and pace.ripe_at is not None

    def is_nearly_over(self, loop: Loop) -> bool:
        """Return whether running it to its end takes little longer, which is truer to the script than a cut."""
        pace = self.paces[loop]
        if loop.length is None or loop.rounds[-1].is_trial:
            return False
        left = loop.length - len(loop.rounds) - loop.uncounted
        if left <= 0 or pace.holds_training:
            return left == 0
        if self.plan.has_ranks:
            return left < self.plan.fixed_rounds * (0.3 if loop.trains else 1.5)
        usual = pace.seconds / max(1, len(loop.rounds) - loop.warm_up - 2)
        return left * usual < pace.allowance * (0.3 if loop.trains else 1.5)

    def awaits_block(self, loop: Loop) -> bool:
        """Return whether a ripe loop must go on, so that a condition in it can be forced."""
        if len(loop.rounds) > (self.paces[loop].ripe_at or 0) + _MOST_ROUNDS_FOR_FORCING:
            return False
        return any(self._is_unseen(site, check) for site, check in loop.checks.items())

    def forces(self, loop: Loop, site: Hashable, check: Check) -> bool:
        """Return whether to make this condition true now."""
        if not loop.trains or not self._is_unseen(site, check):
            return False
        pace = self.paces[loop]
        if pace.ripe_at is not None:
            return True
        if pace.holds_training:  # Its rounds are costly, so this is the last one that is planned.
            return len(loop.rounds) >= self.plan.epochs and (pace.has_cut_inside or not self.runs[site])
        # The passes of this loop may all be too short to get ripe.
        return not self.runs[site] and check.tests > 2 and any(len(outer.rounds) > 1 for outer in loop.ancestors())

    def _is_unseen(self, site: Hashable, check: Check) -> bool:
        wanted = _RUNS_OF_A_BLOCK if self.plan.seconds else 1
        return check.is_regular and not (check.runs or check.was_forced) and self.runs[site] < wanted

    def _first_pace(self, loop: Loop) -> Pace:
        self._passes[loop.key] += 1
        self.paces[loop] = Pace(0.0)
        return self.paces[loop]

    def _has_enough(self, loop: Loop, pace: Pace, latest: float) -> bool:
        rounds = len(loop.rounds) - loop.warm_up
        if self.plan.has_ranks:
            return rounds >= (self.plan.epochs if pace.holds_training else self.plan.fixed_rounds)
        share = _TRAINING if loop.trains else _EVALUATION
        if loop.trains and self._is_later(loop):
            share *= _LATER_LOOP
        pace.allowance = self.plan.seconds * max(share / self._passes[loop.key], _LEAST)
        if not loop.trains:  # A cut may break the code that follows, so a quick evaluation always runs in full.
            pace.allowance = max(pace.allowance, _LEAST_EVALUATION)
        seconds = pace.seconds + latest * (rounds > 1)
        if pace.holds_training:
            return rounds >= self.plan.epochs and (pace.has_cut_inside or seconds >= pace.allowance)
        if rounds < _FEWEST_ROUNDS or not pace.allowance:
            return rounds >= _FEWEST_ROUNDS
        if min(latest, pace.last_round) > 2 * pace.allowance:
            return True
        without_longest = seconds - sum(heapq.nlargest(2, [*pace.longest, latest]))
        return without_longest >= pace.allowance * (1 if rounds >= _ENOUGH_ROUNDS else 2)

    def _is_later(self, loop: Loop) -> bool:
        first = next(iter(self._trainings), None)
        return loop.key in self._trainings and loop.key != first and not self.paces[loop].holds_training
