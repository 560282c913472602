"""How many rounds each loop would have had, and how often its periodic blocks would have run."""

import math
from collections.abc import Callable, Sequence

from dsource.profiling.rehearsal.record import Check, Limit, Loop, Round, all_loops, loops_in

# A training loop of unknown length counts as this long, so that the shares are those inside it.
_ENDLESS = 10**7
_CLOCK_TOLERANCE = 0.2


class Lengths:
    def __init__(self) -> None:
        self.unknown: list[Loop] = []
        self._known: dict[Loop, float] = {}

    def of(self, loop: Loop, round_seconds: Callable[[], float] | None = None) -> float:
        """Return its rounds. `round_seconds` gives the time of a whole one, for a loop that ends by the clock."""
        if loop not in self._known:
            self._known[loop] = self._find(loop, round_seconds)
        return self._known[loop]

    def _find(self, loop: Loop, round_seconds: Callable[[], float] | None) -> float:
        seen = len(loop.rounds) + loop.uncounted
        was_shortened = any(inner.is_cut and inner.trains for inner in all_loops(loop.rounds))
        if not (loop.is_cut or was_shortened):
            has_trial = any(round.is_trial for round in loop.rounds)
            return loop.length or seen if has_trial else seen
        bounds = [self._by_limit(loop, limit, round_seconds) for limit in loop.limits.values()]
        bounds += [loop.length, self._by_inner_limit(loop)]
        known = [bound for bound in bounds if bound is not None]
        if not loop.is_cut and not loop.limits and loop.has_tail:  # It has left by a condition of its own.
            known.append(seen)
        if known:
            return min(known)
        if not loop.is_cut or not (loop.trains or loop.is_evaluation):
            return seen
        self.unknown.append(loop)
        return _ENDLESS if loop.trains else seen

    def _by_limit(self, loop: Loop, limit: Limit, round_seconds: Callable[[], float] | None) -> float | None:
        first, latest = limit.first, limit.latest
        progress, rounds = first.left - latest.left, latest.round - first.round
        if progress <= 0 or rounds <= 0:
            return None
        is_clock = abs(progress / (latest.clock - first.clock) - 1) < _CLOCK_TOLERANCE
        if not (first.left.is_integer() and latest.left.is_integer()):
            return first.round + first.left / round_seconds() if is_clock and round_seconds else None
        inner = _training_in(loop.rounds[first.round : latest.round])
        if progress == rounds or not any(each.is_cut for each in inner):
            return first.round + math.ceil(first.left * rounds / progress)
        # It counts the rounds of the inner loops, which were cut.
        per_step = progress / _rounds_of(inner)
        steps = first.left / per_step + _rounds_of(_training_in(loop.rounds[: first.round]))
        return steps / (sum(map(self.of, inner)) / rounds)

    def _by_inner_limit(self, loop: Loop) -> float | None:
        """A count that goes on from one pass of an inner loop to the next ends the outer loop too."""
        passes = [each for round in loop.rounds for each in loops_in(round) if each.trains and each.limits]
        if len(passes) < 2:
            return None
        for site, limit in passes[0].limits.items():
            later = passes[1].limits.get(site)
            in_all = self._by_limit(passes[0], limit, None)
            if later and in_all and later.first.left < limit.first.left:
                return max(1.0, in_all / self.of(passes[0]))
        return None


def _training_in(rounds: Sequence[Round]) -> list[Loop]:
    return [loop for round in rounds for loop in loops_in(round) if loop.trains]


def _rounds_of(loops: Sequence[Loop]) -> int:
    return sum(len(loop.rounds) for loop in loops)


def runs_of_block(check: Check, of_all_passes: Sequence[Check], scale: float) -> float:
    """Return how often a periodic block runs in a pass that has `scale` times the rounds that were seen."""
    tests = check.tests * scale
    if check.outer and check.outer.period and check.period:
        outer_runs = runs_of_block(check.outer, [check.outer], scale)
        periods = int(check.outer.period), int(check.period)
        return outer_runs * (periods[0] / math.lcm(*periods) if check.shares_counter else 1 / periods[1])
    if check.period is None:
        return 1.0
    if not check.is_regular:
        return check.runs * scale
    # Where the condition held and the block did not run, something else kept it from running, such as `step > 0`.
    skipped = max(0, check.hits + check.was_forced - check.runs)
    starts_anew = len({each.first for each in of_all_passes}) == 1
    if check.first is None or not check.stride:
        return tests / check.period
    period = int(check.period)
    cycle = period // math.gcd(check.stride, period)
    if not starts_anew:
        return tests / cycle
    steps = range(min(cycle, math.ceil(tests)))
    first_hit = next((step for step in steps if (check.first + step * check.stride) % period == check.remainder), None)
    if first_hit is None:
        return 0.0
    return max(0.0, math.ceil((tests - first_hit) / cycle) - min(skipped, 1))
