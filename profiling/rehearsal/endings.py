"""Why and when a rehearsal ends before its script does."""

import ast
import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dsource.explain import source_line
from dsource.profiling.rehearsal.pacing import Plan
from dsource.profiling.rehearsal.parts import Kind, Parts, Setting
from dsource.profiling.rehearsal.record import Loop, Time, loops_in
from dsource.profiling.rehearsal.syntax import Position, Sources, statements_after
from dsource.profiling.rehearsal.timeline import Timeline
from dsource.usercode import Line, user_frames

Reason = Literal[
    "enough",  # nothing of interest can follow
    "cleans-up",  # what follows may take the loaders' files away
    "repeats",  # a library starts the same training again and again
    "uncuttable",  # a library runs a loop that cannot be cut
    "slow",  # it is long in coming to another loop
    "stalled",  # no batch arrives
    "abandoned",  # the other ranks do not come to the step
    "joins",  # it waits for a thread that a cut has left with work
    "failed",
    "network",
]
_HOLDS_RESOURCES = r"(?i)temporary|file|open|pool|closing|stack"
_RECENT_SAMPLES = 20
_LEAST_JOIN = 3.0
# What follows the last training gets this part of the duration.
_AFTER_TRAINING = 0.5
# A rank waits this many timeouts for the others, so that the one whose loader is stuck reports first.
_FOR_RANKS = 2


@dataclass(frozen=True)
class Ending:
    reason: Reason
    line: Line | None = None
    error: BaseException | None = None
    detail: str = ""


class Outlook:
    """What the source says about the code that has yet to run. Its methods look at the calling thread."""

    def __init__(self, sources: Sources, plan: Plan, later_code: Callable[[], str]) -> None:
        self.may_train_again = True
        self._sources, self._plan, self._later_code = sources, plan, later_code

    def after_training(self, loop: Loop) -> Ending | None:
        """Return why to stop now that an outermost training loop is over, if there is a reason."""
        if self._plan.stops_after_first:
            return Ending("enough")
        # The code under a cell's magic has a frame of its own, and so does not follow that magic's line.
        positions = [each for each in self._positions() if not (source_line(*each.line) or "").startswith("%%")]
        rest: list[ast.AST] = [statement for position in positions for statement in statements_after(position)]
        with contextlib.suppress(SyntaxError):
            rest += ast.parse(self._later_code()).body
        self.may_train_again = self._sources.may_train(rest)
        if self.may_train_again:
            return None
        if self._plan.only_data:
            return Ending("enough")
        is_holding = any(position.is_inside_with(_HOLDS_RESOURCES) for position in positions)
        if is_holding or self._sources.may_release(rest):
            return Ending("cleans-up" if rest else "enough", loop.line)
        return None

    def may_catch_errors(self) -> bool:
        return any(position.catches_errors for position in self._positions())

    def _positions(self) -> list[Position]:
        return [self._sources.position(frame.f_code, frame.f_lasti) for frame in user_frames(sys._getframe())]


class Watchdog:
    """Notices, from the sampler's thread, a script that waits too long for a batch or is long in coming to a loop."""

    def __init__(self, plan: Plan, timeline: Timeline, parts: Parts, outlook: Outlook) -> None:
        self._plan, self._timeline, self._parts, self._outlook = plan, timeline, parts, outlook
        self._looked_at = time.monotonic()
        self._seen: Time | None = None
        self._same = self._outside_training = 0.0

    def look(self, *, has_begun: bool, is_fetching: bool) -> Ending | None:
        now, current = time.monotonic(), self._timeline.current
        # A pause of the whole process, as by Ctrl-Z, is no wait of the script's.
        passed, self._looked_at = min(now - self._looked_at, 1.0), now
        self._same = self._same + passed if current is self._seen else 0.0
        self._seen = current
        loops = [node for node in self._timeline.open if isinstance(node, Loop)]
        is_timed = any(loop.trains or loop.is_evaluation for loop in loops)
        self._outside_training = self._outside_training + passed if has_begun and not is_timed else 0.0
        patience = self._plan.timeout
        if not self._outlook.may_train_again:
            patience = min(patience, _AFTER_TRAINING * self._plan.seconds)
        has_cut = any(inner.is_cut for loop in loops for round in loop.rounds[-1:] for inner in loops_in(round))
        is_long = has_cut and self._same > max(_LEAST_JOIN, self._plan.seconds) and len(current.samples) > 0
        if is_long and all(self._parts.shows(each, Kind.JOINING) for each in current.samples[-_RECENT_SAMPLES:]):
            return Ending("joins", self._parts.place_of(current.samples[-1], Setting()).line)
        if not current.samples or (self._same < self._plan.timeout and self._outside_training <= patience):
            return None
        recent = current.samples[-_RECENT_SAMPLES:]
        place = self._parts.place_of(recent[-1], Setting())
        is_reading = is_fetching or (bool(loops) and all(self._parts.shows(sample, Kind.DATA) for sample in recent))
        if is_reading and self._same >= self._plan.timeout:
            return Ending("stalled", place.line)
        is_compiling = any(self._parts.shows(sample, Kind.COMPILING) for sample in recent)
        if self._plan.has_ranks and is_timed and not is_compiling and self._same >= _FOR_RANKS * self._plan.timeout:
            return Ending("abandoned", place.line)
        if self._outside_training > patience and place.part != "compile":
            # Past the script's last line, only threads linger, such as those of a compiler's pool.
            return Ending("slow" if place.line else "enough", place.line)
        return None
