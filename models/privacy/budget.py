"""Keeping within a target epsilon, by the noise or by the number of steps."""

import bisect
import dataclasses
import math
from collections.abc import Sequence

from scipy import optimize

from dsource.errors import DsourceError
from dsource.models.privacy.accounting import LedgerEntry, total_epsilon

_LEAST_NOISE, _MOST_NOISE = 2.0**-6, 2.0**12
_NOISE_TOLERANCE = 1e-3
_NEARLY_ALL = 0.99


@dataclasses.dataclass(frozen=True)
class Budget:
    """A target, and the steps that have already been charged to it."""

    epsilon: float
    delta: float
    accountant: str
    spent: Sequence[LedgerEntry] = ()

    def steps_allowed(self, planned: LedgerEntry) -> int:
        """How many of the planned steps stay within the target."""

        def passes(steps: int) -> bool:
            return self._epsilon_after(dataclasses.replace(planned, steps=steps)) > self.epsilon

        if not passes(planned.steps):
            return planned.steps
        # Doubling first, since a far too long plan is slow to account for.
        enough = 1
        while enough < planned.steps and not passes(enough):
            enough *= 2
        return bisect.bisect_left(range(1, min(enough, planned.steps)), True, lo=enough // 2, key=passes)

    def least_noise(self, *, sampling_rate: float, steps: int, microbatched: bool) -> float:
        """The least noise multiplier, to about 0.1%, with which these steps stay within the target."""

        def excess(noise: float) -> float:
            return self._epsilon_after(LedgerEntry(sampling_rate, noise, steps, microbatched)) - self.epsilon

        spent, most = total_epsilon(self.spent, self.delta, self.accountant), _MOST_NOISE
        if spent > _NEARLY_ALL * self.epsilon:
            # A finished run leaves a crumb of its budget, and noise that fits into it would wreck the weights.
            most = min(2 * self.spent[-1].noise_multiplier, most)
        if excess(most) > 0:
            raise DsourceError(
                f"No useful amount of noise keeps {steps:,} more steps within epsilon {self.epsilon:g}, of which "
                f"{spent:.4g} is spent. Raise the target."
            )
        high = min(2.0, most)
        while excess(high) > 0:
            high = min(2 * high, most)
        while excess(high / 2) <= 0:
            high /= 2
            if high <= _LEAST_NOISE:
                return high
        noise = _rounded_up(optimize.brentq(excess, high / 2, high, rtol=_NOISE_TOLERANCE / 4))
        while excess(noise) > 0:
            noise = _rounded_up(noise * (1 + _NOISE_TOLERANCE / 4))
        return noise

    def _epsilon_after(self, entry: LedgerEntry) -> float:
        return total_epsilon([*self.spent, entry], self.delta, self.accountant)


def _rounded_up(value: float) -> float:
    """To four digits, so that the printed number is the one in use."""
    scale = 10 ** (3 - math.floor(math.log10(value)))
    return math.ceil(value * scale) / scale
