"""One run of a script. It is told of the script's loops and steps, and answers whether each loop goes on."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol, TypeVar

from dsource.interpreter import full_collections_put_off
from dsource.nest import Element
from dsource.profiling.rehearsal.endings import Ending, Outlook, Watchdog
from dsource.profiling.rehearsal.evaluation import Evaluations
from dsource.profiling.rehearsal.pacing import Pacing, Plan
from dsource.profiling.rehearsal.parts import Parts
from dsource.profiling.rehearsal.queued_work import QueuedWork
from dsource.profiling.rehearsal.record import Block, Check, Loop, Runner, StepFacts, Time, loops_in
from dsource.profiling.rehearsal.roles import Roles
from dsource.profiling.rehearsal.sampler import Sampler
from dsource.profiling.rehearsal.syntax import Sources
from dsource.profiling.rehearsal.taps import Tap
from dsource.profiling.rehearsal.timeline import Timeline
from dsource.profiling.rehearsal.trial_schedule import TrialSchedule
from dsource.usercode import Line, user_lines

T = TypeVar("T")
# Given some seconds to spend on it, this returns how many rounds a loop would have, or None.
Counter = Callable[[float], float | None]

_SHORT_ROUND = 0.1
_MOST_PLAIN_ROUNDS = 1000
_MOST_TAPS = 8
_COUNTING_SHARE = 0.3
# Waiting for a device before a block that runs more often than this would itself slow the loop.
_RARE_PERIOD = 8


class Host(Protocol):
    """What runs the script."""

    def before_training(self, weights: object, *, is_outermost: bool) -> None:
        """Is told before anything that may be training, with a model or an optimizer if one is at hand.

        `is_outermost` says that nothing so far was training, and that no loop is open.
        """

    def before_reading(self, data: object) -> None:
        """Is told of a loader before each pass over it."""

    def begin_training(self) -> None: ...

    def later_code(self) -> str:
        """Return the source that follows the running file, as the later cells of a notebook do."""

    def suspend(self) -> None:
        """Stop the script for good. On the thread that trains, this does not return."""


class Rehearsal:
    """All of it is called on the thread that trains, except `end`.

    Attributes:
        facts: By the key of each loop that takes steps, in the order that they began to.
        has_meddled: Whether the script has been made to do anything that it would not have done by itself.
        claims: Above zero while a trainer runs that tells of its own loaders and steps.
    """

    def __init__(self, plan: Plan, host: Host, clock: Callable[[], float] = time.perf_counter) -> None:
        self.plan, self.host = plan, host
        self.timeline, self.sources = Timeline(clock), Sources()
        self.roles = Roles(self.sources)
        self.parts = Parts(self.sources, self.roles)
        self.facts: dict[Hashable, StepFacts] = {}
        self.has_begun = self.has_meddled = self.is_over = self.was_inside_training = False
        self.ending: Ending | None = None
        self.fetching: Tap | None = None
        self.claims = 0
        self.thread = self._script_thread = threading.get_ident()
        self._pacing, self.queued = Pacing(plan), QueuedWork(clock)
        self.trials = TrialSchedule(self._pacing)
        self.outlook = Outlook(self.sources, plan, host.later_code)
        self._evaluations = Evaluations(self.parts, self.outlook, trusts_samples=not plan.has_ranks)
        self._watchdog = Watchdog(plan, self.timeline, self.parts, self.outlook)
        self._sampler = Sampler(self.timeline, self.thread, self.queued, self._watch)
        self._counted: dict[Hashable, float | None] = {}
        self._earlier_threads: set[threading.Thread] = set()  # as those of a notebook's kernel
        self._until_finished = contextlib.ExitStack()

    def start(self) -> None:
        """Call it on the thread that is about to run the script."""
        self.thread = self._script_thread = self._sampler.thread = threading.get_ident()
        self._earlier_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._sampler.start()

    def finish(self) -> None:
        """Stop recording. The loops that are still open count as cut."""
        if self.is_over:
            return
        self.is_over = True
        self._sampler.stop()
        self._until_finished.close()
        for node in self.timeline.open:
            if isinstance(node, Loop) and not node.is_ending:
                node.is_cut = True
        self.was_inside_training = any(isinstance(node, Loop) and node.trains for node in self.timeline.open)
        self.timeline.close_inside(None)
        self.timeline.switch(Time())

    def end(self, ending: Ending) -> None:
        """Finish, and leave the script where it is."""
        if not self.is_over:
            self.ending = ending
            self.finish()
            self.host.suspend()

    def may_have_saved(self) -> bool:
        """Return whether the script has been where it might save: in a rare block, or past the end of a pass."""
        return self._pacing.has_ended_pass or any(self._pacing.runs.values())

    def is_watching(self) -> bool:
        """Return whether what the calling thread does now is the script's own course, and not a loader's work."""
        is_followed = threading.get_ident() == self.thread
        if self.is_over:
            if is_followed and self.ending:  # It was ended from another thread, which cannot always interrupt this one.
                self.host.suspend()
            return False
        return (is_followed or self._moves_to_this_thread()) and self.fetching is None

    # Loops.

    def open_loop(self, site: Hashable, runner: Runner, length: float | None = None) -> Loop:
        lines = user_lines(sys._getframe())
        holder = self.timeline.open[-1] if self.timeline.open else None
        if holder is None:
            self._end_if_repeated(site, lines)
        if holder is None and runner == "user":
            self.before_training(None)
        loop = self.timeline.open_loop(site, lines, runner)
        loop.length = length
        if runner == "loader" and holder and holder.inner_length:
            loop.length = min(holder.inner_length, length or holder.inner_length)
        if loop.key in self.facts and self.facts[loop.key].is_traced:
            self.note_training(loop, is_stepping=False)
        return loop

    def next_round(self, loop: Loop, count: Counter | None = None) -> bool:
        """Begin another round, or else cut the loop and return False."""
        if not (self.is_watching() and loop.is_open):
            return True
        if self.wants_more(loop):
            self.begin_round(loop)
            return True
        self.cut(loop, count)
        return False

    def wants_more(self, loop: Loop) -> bool:
        self.timeline.close_inside(loop)
        if not (loop.trains or loop.is_evaluation) and len(loop.rounds) in (1, 4, 16, 64):
            loop.is_evaluation = self._evaluations.is_one(loop, has_begun=self.has_begun)
        if not (loop.trains or loop.is_evaluation) or not loop.rounds:
            return True
        if loop.trains:
            self.queued.watch()
        if len(loop.rounds) == 1:
            self._stop_if_last(loop)
            self.queued.finish_first_step()
        else:
            self.queued.keep_short()
        is_ripe = self._pacing.is_ripe(loop, self.timeline.clock())
        if is_ripe and self._pacing.awaits_block(loop):
            return True
        if self.trials.keeps_going(loop, self.facts.get(loop.key), is_ripe=is_ripe):
            self.has_meddled = True
            return True
        if not is_ripe or (loop.is_evaluation and not self._evaluations.may_cut(loop)):
            return True
        return self._pacing.is_nearly_over(loop)

    def begin_round(self, loop: Loop) -> None:
        is_timed = loop.trains or loop.is_evaluation
        if not is_timed and len(loop.rounds) >= _MOST_PLAIN_ROUNDS:
            loop.uncounted += 1
            return
        now = self.timeline.clock()
        pace = self._pacing.begin_round(loop, now)
        round = self.timeline.begin_round(loop)
        if is_timed and len(loop.rounds) > 1 and self.plan.seconds:
            self._sampler.set_fine(pace.last_round < _SHORT_ROUND and int(now / _SHORT_ROUND) % 2 == 0)
        round.is_finely_sampled = self._sampler.is_fine
        round.is_trial = self.trials.has_touched(loop)

    def cut(self, loop: Loop, count: Counter | None = None) -> None:
        self.queued.wait()
        self.has_meddled = loop.is_cut = True
        self._pacing.note_cut(loop)
        if loop.length is None and count:
            if loop.key not in self._counted:
                self.timeline.switch(Time())
                self._counted[loop.key] = count(_COUNTING_SHARE * self.plan.seconds)
            loop.length = self._counted[loop.key]
        self.timeline.end_rounds(loop)

    def close_loop(self, loop: Loop, error: BaseException | None = None) -> bool:
        """Return whether the error was a trial's doing, so that the script should go on as if there had been none."""
        if self.is_over or not loop.is_open:
            return False
        is_trials_fault = isinstance(error, Exception) and self.trials.takes_blame(loop)
        if is_trials_fault and loop.runner == "user":
            self.cut(loop)
        elif is_trials_fault:  # A trainer cannot go on after an error.
            self.end(Ending("enough"))
        elif isinstance(error, Exception) and loop.trains and not self.outlook.may_catch_errors():
            self.end(Ending("failed", loop.line, error))
        if error is None and (loop.trains or loop.is_evaluation) and len(loop.rounds) > _RARE_PERIOD:
            self.queued.wait()
        loop.has_tail = not loop.is_ending
        self.timeline.close(loop)
        pace = self._pacing.paces.pop(loop, None)
        self._pacing.has_ended_pass |= loop.trains
        if pace and pace.seconds + pace.last_round > _SHORT_ROUND:
            self._sampler.set_fine(False)
        is_whole_training = loop.trains and not self.timeline.loop and loop.runner in ("user", "trainer")
        if is_whole_training and error is None and (ending := self.outlook.after_training(loop)):
            self.end(ending)
        return is_trials_fault

    def fetch(self, tap: Tap, loop: Loop | None) -> Element:
        """Return the tap's next item. If that is data, the wait is charged to the round as such."""
        if loop and tap not in loop.taps and self.timeline.open[-1:] == [loop]:
            loop.taps = [*loop.taps[: _MOST_TAPS - 1], tap]
        if self.is_over or not tap.is_data or threading.get_ident() != self.thread:
            return next(tap)
        if not tap.count:
            self.host.before_reading(tap.origins[0].data)
        self.fetching = tap
        try:
            return self.fetch_with(tap.__next__)
        finally:
            self.fetching = None

    def fetch_with(self, read: Callable[[], T]) -> T:
        """Return `read()`, with the wait charged to the round as one for data."""
        before = self.timeline.switch(self.timeline.round.fetch)
        try:
            return read()
        finally:
            self.timeline.switch(before)

    def before_training(self, weights: object) -> None:
        before = self.timeline.switch(Time())
        self.host.before_training(weights, is_outermost=not (self.has_begun or self.timeline.open))
        self.timeline.switch(before)

    def note_training(self, loop: Loop, *, is_stepping: bool = True) -> StepFacts:
        """Say that this loop takes steps: now, or else once it has a batch."""
        loop.steps = True
        for each in (loop, *loop.ancestors()):
            if not each.trains and len(each.rounds) > _RARE_PERIOD:
                self._pacing.end_warm_up(each)
            each.trains, each.is_evaluation = True, False
        self._pacing.note_training(loop)
        facts = self.facts.setdefault(loop.key, StepFacts())
        if not self.has_begun:
            self.has_begun = True
            before = self.timeline.switch(Time())
            self.host.begin_training()
            self.timeline.switch(before)
            # A full collection is rare in a long run, and would pass for a slow line in this short one.
            if not self.is_over:
                self._until_finished.enter_context(full_collections_put_off())
        if is_stepping:
            self._stop_if_last(loop)
        return facts

    # What loops do now and then.

    def is_due(self, site: Hashable, period: float | None, counter: int | bool, remainder: int = 0) -> bool:
        """Return whether a periodic block runs now. A trainer gives, in place of a counter, whether it is due."""
        is_hit = counter if isinstance(counter, bool) else counter % (period or 1) == remainder
        loop = self.timeline.loop
        if loop is None or self.is_over or loop not in self._pacing.paces:
            return is_hit
        if site not in loop.checks:
            holder = self.timeline.open[-1]
            outer = loop.checks.get(holder.site) if not isinstance(counter, bool) else None
            shares_counter = outer is not None and outer.latest == counter
            loop.checks[site] = Check(period, remainder, outer=outer, shares_counter=shares_counter)
        check = loop.checks[site]
        check.period, check.remainder = period, remainder  # A schedule may begin densely, and the latest one lasts.
        check.count(None if isinstance(counter, bool) else counter, is_hit=is_hit)
        if is_hit or not self._pacing.forces(loop, site, check):
            return is_hit
        self.has_meddled = check.was_forced = True
        return True

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.enter_block(block)
        try:
            yield
        finally:
            self.leave_block(block)

    def enter_block(self, block: Block) -> None:
        loop = self.timeline.loop
        check = loop.checks.get(block.site) if loop else None
        if self.is_over or not (check or block.part):
            return
        if check:
            check.runs += 1
            self._pacing.runs[block.site] += 1
        if self.has_begun and (check is None or (check.period or math.inf) > _RARE_PERIOD):
            self.queued.wait()  # What the steps have queued is theirs.
        block.lines = user_lines(sys._getframe())
        self.timeline.open_block(block)

    def leave_block(self, block: Block, error: BaseException | None = None) -> bool:
        """Return whether the block failed for being run early, so that the script should go on without it."""
        if self.is_over:
            return False
        self.timeline.close(block)
        loop = self.timeline.loop
        check = loop.checks.get(block.site) if loop else None
        if not (isinstance(error, Exception) and check and check.was_forced and check.runs == 1):
            return False
        block.has_failed = True
        return True

    def _stop_if_last(self, loop: Loop) -> None:
        if loop.steps and list(self.facts).index(loop.key) == self.plan.stops_at_step_of:
            self.end(Ending("enough"))

    def _end_if_repeated(self, site: Hashable, lines: tuple[Line, ...]) -> None:
        earlier = [loop for round in self.timeline.top[-32:] for loop in loops_in(round) if loop.trains]
        if sum(loop.key == (site, lines) for loop in earlier) >= 2:
            self.end(Ending("repeats", lines[0] if lines else None))

    def _moves_to_this_thread(self) -> bool:
        """Until training begins, follow whichever thread comes to a loop while no other is in one."""
        thread = threading.current_thread()
        is_helper = thread.name.startswith("dsource") or isinstance(thread, threading._DummyThread)
        if thread.ident != self._script_thread and (is_helper or self.timeline.open or self.fetching):
            return False
        if self.has_begun or thread in self._earlier_threads:
            return False
        self.timeline.close_inside(None)
        self.thread = self._sampler.thread = threading.get_ident()
        return True

    def _watch(self) -> None:
        ending = self._watchdog.look(has_begun=self.has_begun, is_fetching=self.fetching is not None)
        if ending:
            self.end(ending)
