"""Scaling the cut loops back up, to the seconds that the whole run would spend in each place."""

import collections
import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.lengths import Lengths, runs_of_block
from dsource.profiling.rehearsal.parts import Kind, Parts, Place, Setting
from dsource.profiling.rehearsal.record import Block, Loop, Round, Sample, Time, all_loops, loops_in
from dsource.profiling.rehearsal.steady import SteadyRounds, slowdown_by_sampling
from dsource.usercode import Line

# A stretch this long has samples enough to divide it by itself. Shorter ones go by all of their kind together.
_LONG_TIME = 0.1
_ENOUGH_FINE_SAMPLES = 20
# A first round that takes this much longer than the others has compiled, even where no stack shows that.
_LEAST_COMPILE, _COMPILE_FACTOR = 0.05, 3


class Entry(NamedTuple):
    place: Place
    fit: Fit | None


Costs = collections.defaultdict[Entry, float]


@dataclass
class Forecast:
    """Seconds of the whole run.

    Attributes:
        steps: How many rounds each fit's main loop takes in all.
        rounds: The same for each loop, by its key.
        unknown: The loops whose length is not known. One that trains counts as so long that nothing outside it matters.
        unreached: The loops with a periodic block that never ran, and its site.
    """

    costs: Costs = field(default_factory=lambda: collections.defaultdict(float))
    steps: dict[Fit, float] = field(default_factory=lambda: collections.defaultdict(float))
    rounds: dict[Hashable, float] = field(default_factory=lambda: collections.defaultdict(float))
    unknown: list[Loop] = field(default_factory=list)
    unreached: list[tuple[Loop, Hashable]] = field(default_factory=list)

    def seconds(self, fit: Fit | None = None, *parts: str) -> float:
        """Return the total, of one fit and of some parts if they are given."""
        entries = (entry for entry in self.costs if fit in (None, entry.fit))
        return sum(self.costs[entry] for entry in entries if not parts or entry.place.part in parts)


class _Context(NamedTuple):
    setting: Setting
    fit: Fit | None
    pool: Hashable  # what the short stretches here have in common
    repeats_compiling: bool = True


class Forecaster:
    def __init__(self, top: list[Round], parts: Parts, fits: Sequence[Fit]) -> None:
        self._top, self._parts, self._lengths = top, parts, Lengths()
        self._fit_of = {loop: fit for fit in fits for loop in fit.loops}
        self._main = {loop for fit in fits for loop in fit.passes}
        self._passes: dict[Hashable, list[Loop]] = collections.defaultdict(list)
        self._blocks: dict[Hashable, list[Block]] = collections.defaultdict(list)
        self._pools: dict[Hashable, list[Sample]] = collections.defaultdict(list)
        self._shares: dict[Hashable, dict[Place, float]] = {}
        self.steady = SteadyRounds(parts)
        self._nested: set[Block] = set()  # periodic blocks inside others, which have a count of their own
        self._result = Forecast()
        for loop in all_loops(top):
            self._index(loop)

    def forecast(self) -> Forecast:
        has_begun = False
        for round in self._top:
            has_begun |= any(loop.trains for loop in loops_in(round))
            self._add_round(self._result.costs, round, 1.0, _Context(Setting(is_start_up=not has_begun), None, round))
        self._result.unknown = self._lengths.unknown
        return self._result

    def length_of(self, loop: Loop) -> float:
        return self._lengths.of(loop, lambda: self._round_seconds(loop))

    def costs_of(self, loop: Loop, rounds: Sequence[Round]) -> dict[Place, float]:
        """Return the mean seconds of these rounds of a loop that trains, without the periodic blocks."""
        if not rounds:
            return {}
        costs: Costs = collections.defaultdict(float)
        kept, self._result = self._result, Forecast()
        context = _Context(Setting(loop), None, loop.key)
        self._add_rounds(costs, loop, rounds, 1 / len(rounds), context)
        self._result = kept
        by_place: dict[Place, float] = collections.defaultdict(float)
        for entry, seconds in costs.items():
            by_place[entry.place] += seconds
        return by_place

    def _index(self, loop: Loop) -> None:
        self._passes[loop.key].append(loop)
        for number, round in enumerate(loop.rounds):
            for block in _blocks_in(round):
                self._blocks[loop.key, block.site].append(block)
                if block.site in loop.checks and loop.checks[block.site].outer:
                    self._nested.add(block)
                self._add_to_pools((loop.key, block.site), block.round)
            if not round.is_trial and number >= loop.warm_up:
                self._add_to_pools(loop.key, round)

    def _add_to_pools(self, key: Hashable, round: Round) -> None:
        for is_fetch, time in ((True, round.fetch), (False, round.body)):
            if time.seconds < _LONG_TIME:
                self._pools[key, is_fetch] += time.samples

    def _add_loop(self, costs: Costs, loop: Loop, times: float, outer: _Context) -> None:
        context = self._context_inside(loop, outer)
        length = self.length_of(loop)
        self._result.rounds[loop.key] += times * length
        if loop in self._main:
            self._result.steps[self._fit_of[loop]] += times * length
        self._add_round(costs, loop.ending, times, context._replace(pool=loop.ending))
        if not (loop.trains or loop.is_evaluation) or not loop.rounds:
            self._add_rounds(costs, loop, loop.rounds, times, context)
        else:
            self._add_timed_loop(costs, loop, length, times, context)
        for site, check in loop.checks.items():
            earlier = [each.checks[site] for each in self._passes[loop.key] if site in each.checks]
            before = loop.warm_up and loop.warm_up + loop.uncounted
            runs = runs_of_block(check, earlier, (length - before) / max(1, len(loop.rounds) + loop.uncounted - before))
            self._add_periodic(costs, loop, site, runs, times, context)

    def _add_timed_loop(self, costs: Costs, loop: Loop, length: float, times: float, context: _Context) -> None:
        steady = self.steady.of(loop)
        is_steady = set(steady)
        special = [round for round in loop.rounds[1:] if not round.is_trial and round not in is_steady]
        special = special[: max(0, math.floor(length) - 1)]
        further = max(0.0, length - 1 - len(special) - loop.uncounted)
        holder, typical_context = loop, context
        if len(steady) < 2 and not any(each.trains for round in steady for each in loops_in(round)):
            holder = self.steady.steadiest(self._passes[loop.key])
            steady = self.steady.of(holder)
        if not steady:
            steady, typical_context = loop.rounds[:1], context._replace(repeats_compiling=False)
        first: Costs = collections.defaultdict(float)
        self._add_rounds(first, loop, loop.rounds[:1], times * min(1.0, length), context)
        has_compiler = any(
            self._parts.shows(each, Kind.COMPILING | Kind.COMPILED) for each in loop.rounds[0].body.samples
        )
        if has_compiler and self._is_first_pass(loop) and steady[0] is not loop.rounds[0]:
            usual = statistics.median(round.body.seconds for round in steady)
            _move_to_compile(first, (loop.rounds[0].body.seconds - usual) * times, usual * times, context)
        for entry, seconds in first.items():
            costs[entry] += seconds
        self._add_rounds(costs, loop, special, times, context)
        self._add_rounds(costs, holder, steady, times * further / len(steady), typical_context)

    def _add_periodic(
        self, costs: Costs, loop: Loop, site: Hashable, runs: float, times: float, context: _Context
    ) -> None:
        entered = self._blocks[loop.key, site]
        blocks = [block for block in entered if not block.has_failed]
        if not blocks:
            check = loop.checks[site]
            is_held_back_by_script = (check.was_forced or check.hits) and not entered
            if runs >= 1 and not is_held_back_by_script:
                self._result.unreached.append((loop, site))
            return
        is_first = any(blocks[0] in _blocks_in(round) for round in loop.rounds)
        once = min(1.0, runs) * is_first
        self._add_block(costs, blocks[0], times * once, context)
        later_context = context if blocks[1:] else context._replace(repeats_compiling=False)
        for block in blocks[1:] or blocks:
            self._add_block(costs, block, times * (runs - once) / len(blocks[1:] or blocks), later_context)

    def _add_block(self, costs: Costs, block: Block, times: float, outer: _Context) -> None:
        setting = replace(outer.setting, block=block)
        if block.part and not setting.fixed:
            setting = replace(setting, fixed=Place(block.part, block.line or _call_line(block, setting), block.name))
        if times:
            self._add_round(costs, block.round, times, outer._replace(setting=setting, pool=(outer.pool, block.site)))

    def _add_rounds(self, costs: Costs, loop: Loop, rounds: Sequence[Round], times: float, context: _Context) -> None:
        slowdown = slowdown_by_sampling(rounds)
        short = {True: 0.0, False: 0.0}
        for round in rounds:
            for is_fetch, time in ((True, round.fetch), (False, round.body)):
                if time.seconds >= _LONG_TIME and time.samples:
                    self._add_time(costs, self._without_draining(time, round), times, context, is_fetch=is_fetch)
                else:
                    short[is_fetch] += time.seconds / (slowdown if round.is_finely_sampled else 1.0)
            for inner in round.inner:
                if isinstance(inner, Loop) or inner.site not in loop.checks:
                    self._add_inner(costs, inner, times, context)
        for is_fetch, seconds in short.items():
            self._add_time(costs, Time(seconds), times, context, is_fetch=is_fetch)

    def _without_draining(self, time: Time, round: Round) -> Time:
        """After a cut, a thread that worked ahead for the loop is waited for. The real loop leaves it no work."""
        if not any(loop.is_cut for loop in loops_in(round)):
            return time
        kept = [sample for sample in time.samples if not self._parts.shows(sample, Kind.JOINING)]
        share = sum(sample.seconds for sample in kept) / (sum(sample.seconds for sample in time.samples) or 1)
        return Time(time.seconds * share, kept)

    def _add_round(self, costs: Costs, round: Round, times: float, context: _Context) -> None:
        self._add_time(costs, round.fetch, times, context, is_fetch=True)
        self._add_time(costs, round.body, times, context, is_fetch=False)
        for inner in round.inner:
            if not (isinstance(inner, Block) and inner in self._nested):
                self._add_inner(costs, inner, times, context)

    def _add_inner(self, costs: Costs, inner: Loop | Block, times: float, context: _Context) -> None:
        if isinstance(inner, Loop):
            self._add_loop(costs, inner, times, context)
        else:
            self._add_block(costs, inner, times, context)

    def _add_time(self, costs: Costs, time: Time, times: float, context: _Context, *, is_fetch: bool) -> None:
        if not time.seconds:
            return
        setting = replace(context.setting, is_fetch=is_fetch)
        pool = self._pools.get((context.pool, is_fetch))
        if time.samples and (time.seconds >= _LONG_TIME or not pool):
            shares = self._divide(time.samples, setting)
        else:
            key = context.pool, is_fetch, setting.fixed, setting.is_start_up
            if key not in self._shares:
                fine = [sample for sample in pool or () if sample.is_fine]
                self._shares[key] = self._divide(fine if len(fine) > _ENOUGH_FINE_SAMPLES else pool or [], setting)
            shares = self._shares[key]
        for place, share in shares.items():
            if context.repeats_compiling or place.part != "compile":
                costs[Entry(place, context.fit)] += times * time.seconds * share

    def _divide(self, samples: Iterable[Sample], setting: Setting) -> dict[Place, float]:
        seconds: dict[Place, float] = collections.defaultdict(float)
        for sample in samples:
            seconds[self._parts.place_of(sample, setting)] += sample.seconds
        total = sum(seconds.values())
        if not total:
            return {self._parts.usual_place(setting): 1.0}
        return {place: part / total for place, part in seconds.items()}

    def _context_inside(self, loop: Loop, outer: _Context) -> _Context:
        setting = outer.setting
        if loop.trains:
            setting = Setting(loop)
        elif loop.is_evaluation and not setting.fixed:
            setting = replace(setting, fixed=Place("validation", _call_line(loop, setting)))
        return outer._replace(setting=setting, fit=self._fit_of.get(loop, outer.fit), pool=loop.key)

    def _is_first_pass(self, loop: Loop) -> bool:
        if loop.parent is None:
            return True
        same = (each for round in loop.parent.rounds for each in loops_in(round) if each.key == loop.key)
        is_epoch = loop.parent.runner == "trainer" or not loop.trains
        return next(same, None) is loop if is_epoch else self._passes[loop.key][0] is loop

    def _round_seconds(self, loop: Loop) -> float:
        return sum(self.costs_of(loop, self.steady.of(loop) or loop.rounds).values())


def _blocks_in(round: Round) -> Iterator[Block]:
    """Yield its blocks, and the periodic ones of the user's inside those."""
    for inner in round.inner:
        if isinstance(inner, Block):
            yield inner
            yield from (block for block in _blocks_in(inner.round) if not block.part)


def _move_to_compile(costs: Costs, extra: float, usual: float, context: _Context) -> None:
    """Count what a first round took beyond the usual as compiling, as far as it was taken for the model's work."""
    own = [entry for entry in costs if entry.place.part in ("step", "validation")]
    shown = sum(seconds for entry, seconds in costs.items() if entry.place.part == "compile")
    total = sum(costs[entry] for entry in own)
    moved = min(extra - shown, total - usual)
    if extra < _LEAST_COMPILE + _COMPILE_FACTOR * usual or moved <= 0:
        return
    line = max(own, key=costs.__getitem__).place.line
    for entry in own:
        costs[entry] *= 1 - moved / total
    if context.repeats_compiling:
        costs[Entry(Place("compile", line), context.fit)] += moved


def _call_line(node: Loop | Block, setting: Setting) -> Line | None:
    """Return the line in the training loop's own function that has led to it."""
    depth = len(setting.loop.lines) if setting.loop else len(node.lines)
    return node.lines[min(depth, len(node.lines)) - 1] if node.lines else None
