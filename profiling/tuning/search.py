"""The search: try each fix where it applies, and keep what is safe, wins beyond noise and gives the same sample.

It is the same for every library. A subclass says what a plan is, which fixes there are, and how to read a plan.
"""

import abc
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from dsource.explain import summary
from dsource.profiling.reports.tuning import Edit, Rejection
from dsource.profiling.tuning.changes import NO_GAIN, rejection_of, words_of
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.reader import OUT_OF_TIME
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import AlsoSet, Operation
from dsource.profiling.tuning.speeds import Timing, Trainer, contest
from dsource.reading import OutOfTimeError, StalledError

Switch = Literal["reorder", "cache_python"]
Place = tuple[str, object]  # a rewrite, and where it applies
Plan = TypeVar("Plan")  # the loader with some fixes made
# Once the pipeline is this much faster, other stages matter, and what gained nothing before may do so.
_WORTH_ANOTHER_TRY = 1.3


@dataclass(frozen=True, eq=False, kw_only=True)
class Fix(Generic[Plan]):
    plan: Plan  # with this fix, and those before it
    title: str
    operations: tuple[Operation, ...]  # on the user's source
    needs: frozenset[Switch] = frozenset()  # the settings that must be on to apply it
    caveat: str | None = None
    overlaps_step: bool = False  # its gain shows only beside a training step

    @property
    def edits(self) -> tuple[Edit, ...]:
        return words_of(self.operations)

    @property
    def adds_cache(self) -> bool:
        return False


F = TypeVar("F", bound=Fix[Any])


@dataclass(frozen=True)
class Win(Generic[F]):
    rewrite: str
    fix: F
    gain: float | None  # as the search saw it; None for an offer that could not be timed
    obstacle: str | None = None  # to writing it
    hazard: Hazard | None = None


class Search(abc.ABC, Generic[Plan, F]):
    """`announce` is told what is being tried. With a `patcher`, a fix that cannot be written is only offered."""

    window_seconds: float  # of one timing
    stops_at_a_loss = False  # the variants of a fix grow, so after one that loses the rest would too

    def __init__(
        self,
        original: Plan,
        settings: Settings,
        trainer: Trainer | None,
        patcher: Patcher | None,
        announce: Callable[[str], object],
    ) -> None:
        self.original = self._base = original
        self.settings, self.trainer, self._patcher, self._announce = settings, trainer, patcher, announce
        self.wins: list[Win[F]] = []
        self.offers: list[Win[F]] = []
        self.rejected: dict[Place, Rejection] = {}
        self.notes: dict[str, str] = {}  # by topic
        self.is_offering = False  # the search has ended, and the fixes that are not applied are being measured
        self._tried: dict[Place, float] = {}  # with the gain of all wins at that time; infinite if it has won
        self._written: tuple[Operation, ...] = ()  # the operations that make the plan which is being built on
        self._obstacles: dict[F, str | None] = {}
        self._hazards: dict[F, Hazard | None] = {}
        self._stop_at = math.inf

    @abc.abstractmethod
    def openings(self, plan: Plan) -> Iterator[tuple[Place, Iterator[F]]]:
        """Yield each place where a fix applies, in the order to try them. Each variant must beat the one before."""

    @abc.abstractmethod
    def time(self, plan: Plan, seconds: float, trainer: Trainer | None) -> Timing:
        """Time a plan by a read of about that long."""

    @abc.abstractmethod
    def find_hazard(self, base: Plan, fix: F) -> Hazard | None:
        """Return what the fix could change that a sample may not show."""

    @abc.abstractmethod
    def fault(self, base: Plan, fix: F) -> str | None:
        """Return how a sample with the fix differs, as the end of a sentence, or None if it does not."""

    @abc.abstractmethod
    def harm_to_others(self, fix: F, also_set: AlsoSet) -> str | None:
        """Return what the edits would break in the other loaders that their lines serve."""

    def prepare(self) -> None:
        """Measure what the fixes need to know."""

    def try_together(self) -> None:
        """Try, all at once, fixes that have not won alone."""

    def could_win(self, holder: Plan, fix: F) -> bool:
        return True

    @property
    def plan(self) -> Plan:
        """The best so far."""
        return self.wins[-1].fix.plan if self.wins else self.original

    @property
    def operations(self) -> tuple[Operation, ...]:
        """The edits that make the best plan of the original."""
        return tuple(operation for win in self.wins for operation in win.fix.operations)

    def run(self, seconds: float = math.inf, *, offers: bool = False) -> None:
        """Search until all is tried or the time is up. `offers` also measures the fixes that are not applied."""
        self._stop_at = time.monotonic() + seconds
        try:
            self.prepare()
            count = -1
            while len(self.wins) > count:
                count = len(self.wins)
                self._apply_each()
                self.try_together()
            if offers:
                self.is_offering, self._tried = True, {}
                self._offer_each()
        except OutOfTimeError:
            self.note(OUT_OF_TIME)

    def note(self, text: str, *, topic: str | None = None) -> None:
        """Add a note to the report. Of several on one topic, the last is kept."""
        self.notes[topic or text] = text

    def obstacle(self, fix: F) -> str | None:
        if self._patcher and fix not in self._obstacles:
            harm = functools.partial(self.harm_to_others, fix)
            self._obstacles[fix] = self._patcher.obstacle(self._written, fix.operations, harm)
        return self._obstacles.get(fix)

    def hazard(self, base: Plan, fix: F) -> Hazard | None:
        """Return the hazard that keeps the fix from being applied under these settings."""
        if fix not in self._hazards:
            try:
                self._hazards[fix] = self.find_hazard(base, fix)
            except OutOfTimeError:
                raise
            except Exception as error:  # What could not be examined has not been shown to be safe.
                self._hazards[fix] = Hazard(f"dsource could not examine the code that it affects: {summary(error)}")
        hazard = self._hazards[fix]
        is_allowed = hazard and hazard.only_redraws and self.settings.reorder
        return None if is_allowed else hazard

    def hazards_met(self) -> list[str]:
        return list(dict.fromkeys(hazard.reason for hazard in self._hazards.values() if hazard))

    def is_offer(self, base: Plan, fix: F) -> bool:
        needs_switch = not all(getattr(self.settings, switch) for switch in fix.needs)
        return needs_switch or self.hazard(base, fix) is not None or self.obstacle(fix) is not None

    def _apply_each(self) -> None:
        for place, variants in self._new_openings():
            earlier = self.wins
            for win in self._winners(place, variants):
                self.wins = [*earlier, win]  # It counts at once, in case the time runs out.
                self._tried[place] = math.inf
            self._base, self._written = self.plan, self.operations

    def _offer_each(self) -> None:
        for place, variants in self._new_openings():
            earlier = self.offers
            for win in self._winners(place, variants):
                self.offers = [*earlier, win]

    def _new_openings(self) -> Iterator[tuple[Place, Iterator[F]]]:
        """Yield each place that is yet to be tried, looking again after every one since the plan may change."""
        seen: set[Place] = set()
        while True:
            fresh = (each for each in self.openings(self._base) if each[0] not in seen and self._is_new(each[0]))
            opening = next(fresh, None)
            if opening is None:
                return
            seen.add(opening[0])
            yield opening

    def _is_new(self, place: Place) -> bool:
        """Return whether the place is yet to be tried at about the present speed, and note that it now is."""
        gain = math.prod(win.gain or 1 for win in self.wins)
        if gain < _WORTH_ANOTHER_TRY * self._tried.get(place, 0):
            return False
        self._tried[place] = gain
        return True

    def _winners(self, place: Place, variants: Iterator[F]) -> Iterator[Win[F]]:
        """Yield each variant that beats the one before it."""
        base = holder = self._base
        total_gain = 1.0
        for fix in variants:
            if not self.could_win(holder, fix) or self.is_offer(base, fix) != self.is_offering:
                continue
            hazard = self.hazard(base, fix)
            gain, fault = None, None
            if not (hazard and hazard.may_crash):
                gain, fault = self._try(holder, fix, [] if hazard else [(base, fix)])
            if gain is None and hazard:  # Its race may well be what broke the timing.
                if holder is base:
                    yield Win(place[0], fix, None, hazard=hazard)
                return
            if gain and not fault:
                holder, total_gain = fix.plan, total_gain * gain
                self.rejected.pop(place, None)
                yield Win(place[0], fix, total_gain, self.obstacle(fix), hazard)
                continue
            if holder is base:
                self.rejected[place] = rejection_of(place[0], fix.title, str(fault), fix.edits[0])
            if self.stops_at_a_loss:
                return

    def _try(self, holder: Plan, fix: F, parts: Sequence[tuple[Plan, F]]) -> tuple[float | None, str | None]:
        """Return the gain, unless reading failed, and any reason to drop the fix. Its `parts` are compared."""
        self._announce(fix.title)
        try:
            wins, gain = self._beats(holder, fix.plan, self.trainer if fix.overlaps_step else None)
            if not wins:
                return gain, NO_GAIN.format(gain)
            fault = next(filter(None, (self.fault(*part) for part in parts)), None)
            return min(gain, self.most_gain(fix)), fault and f"It {fault}."
        except OutOfTimeError:
            raise
        except StalledError:
            return None, "No batch arrived with it."
        except Exception as error:
            return None, f"It failed: {summary(error)}"

    def most_gain(self, fix: F) -> float:
        return math.inf

    def _beats(self, holder: Plan, plan: Plan, trainer: Trainer | None = None) -> tuple[bool, float]:
        return contest(lambda: self._ms(holder, trainer), lambda: self._ms(plan, trainer))

    def _ms(self, plan: Plan, trainer: Trainer | None) -> float:
        if time.monotonic() > self._stop_at:
            raise OutOfTimeError
        return self.time(plan, self.window_seconds, trainer).ms
