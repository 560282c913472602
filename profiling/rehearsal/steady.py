"""Choosing the rounds of a loop that stand for those which were cut, and noticing where none can."""

import itertools
import statistics
from collections.abc import Sequence

from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.parts import Kind, Parts
from dsource.profiling.rehearsal.record import Loop, Round

# Buffers that filled before or during the first round flatter the next ones.
_WARM_UP_SHARE = 0.2
_FEWEST_TO_COMPARE = 5
_STRETCHES, _LEAST_GROWTH, _GROWTH_IN_ALL = 6, 1.03, 1.5
# A quicker round has compiled nothing worth leaving out.
_LEAST_COMPILING_ROUND = 0.025


class SteadyRounds:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._steady: dict[Loop, list[Round]] = {}

    def of(self, loop: Loop) -> list[Round]:
        """Return the rounds of this pass that stand for those which were cut."""
        if loop not in self._steady:
            rounds = [round for round in loop.rounds[1 + loop.warm_up :] if not round.is_trial]
            if loop.has_tail and len(rounds) > 1 and rounds[-1] is loop.rounds[-1]:
                rounds.pop()
            compiled = [round for round in rounds if self._has_compiled(round)]
            if len(compiled) < len(rounds) / 2:
                rounds = [round for round in rounds if round not in compiled]
            self._steady[loop] = _after_warm_up(rounds) if loop.is_cut else rounds
        return self._steady[loop]

    def steadiest(self, passes: Sequence[Loop]) -> Loop:
        """Return the pass with the most steady rounds, and of several the latest, which has the least to compile."""
        return max(reversed(passes), key=lambda loop: len(self.of(loop)))

    def compiles_usually(self, fit: Fit) -> bool:
        rounds = [round for loop in fit.passes for round in loop.rounds[1:] if not round.is_trial]
        return 2 * sum(map(self._has_compiled, rounds)) >= len(rounds)

    def grows_slower(self, fit: Fit) -> bool:
        """Return whether each sixth of its rounds was slower than the one before, and the last far slower in all."""
        is_cut = any(loop.is_cut for loop in fit.loops)
        rounds = (round for loop in fit.passes for round in loop.rounds[1 + loop.warm_up :])
        seconds = [round.body.seconds for round in rounds if not round.is_trial]
        size = len(seconds) // _STRETCHES
        if not is_cut or size < _FEWEST_TO_COMPARE:
            return False
        usual = [statistics.median(seconds[size * index : size * (index + 1)]) for index in range(_STRETCHES)]
        is_steady = all(later > _LEAST_GROWTH * earlier for earlier, later in itertools.pairwise(usual))
        return is_steady and usual[-1] > _GROWTH_IN_ALL * usual[0]

    def _has_compiled(self, round: Round) -> bool:
        if round.body.seconds < _LEAST_COMPILING_ROUND:
            return False
        return any(self._parts.shows(sample, Kind.COMPILING) for sample in round.body.samples)


def _after_warm_up(rounds: list[Round]) -> list[Round]:
    """Leave out the first of them. A pipeline that makes its batches in bursts needs all that there are of a few."""
    left = _WARM_UP_SHARE * sum(round.own_seconds for round in rounds)
    for index, round in enumerate(rounds[:-_FEWEST_TO_COMPARE]):
        left -= round.own_seconds
        if left < 0:
            return rounds[index + 1 :]
    return rounds


def slowdown_by_sampling(rounds: Sequence[Round]) -> float:
    """Return how many times as long the finely sampled rounds took."""
    fine = [round.own_seconds for round in rounds if round.is_finely_sampled]
    quiet = [round.own_seconds for round in rounds if not round.is_finely_sampled]
    if min(len(fine), len(quiet)) < _FEWEST_TO_COMPARE:
        return 1.0
    # Fine sampling can also quicken a script whose threads compete for Python's lock.
    return min(2.0, max(0.5, _usual(fine) / _usual(quiet)))


def _usual(seconds: list[float]) -> float:
    """Return the mean without the slowest twentieth, in which chance has the largest part."""
    return statistics.fmean(sorted(seconds)[: len(seconds) - len(seconds) // 20])
