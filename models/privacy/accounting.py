"""What steps of DP-SGD cost in epsilon, according to dp-accounting, and keeping them within a target."""

import bisect
import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence

import dp_accounting
import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import optimize

from dsource.errors import DsourceError
from dsource.models.privacy import settings

# dp-accounting's default spacing of privacy losses. Any spacing gives an upper bound.
_FINEST_GRID, _COARSE_GRID = 1e-4, 16e-4
# Past this epsilon the grid coarsens in proportion, or little noise would take gigabytes.
_FINEST_GRID_UP_TO = 4.0
# PLD works with exp(epsilon), which overflows at 709.
_LARGEST_PLD_EPSILON = 500.0
# PLD composes by FFT, whose rounding moves delta either way, by up to 5e-16 a step in trials.
_ROUNDING_PER_STEP = 1e-15
# Less noise overflows inside the accountants, and protects nothing.
_LEAST_NOISE = 1e-6
_LEAST_CHOSEN_NOISE, _MOST_CHOSEN_NOISE = 2.0**-6, 2.0**12
_NOISE_TOLERANCE = 1e-3
_NEARLY_ALL = 0.99
TRAINING = "training"


@dataclasses.dataclass(frozen=True)
class LedgerEntry:
    """Steps that were taken with the same settings."""

    sampling_rate: float
    noise_multiplier: float
    steps: int
    microbatched: bool
    purpose: str = TRAINING
    """What the steps were for. A statistic that is estimated with noise is a step that takes every example."""
    delta: float = 0.0
    """The chance that they showed a word or class of one example alone."""


def epsilon(
    *,
    sampling_rate: float,
    noise_multiplier: float,
    steps: int,
    delta: float,
    microbatched: bool = False,
    accountant: str = "pld",
) -> float:
    """Return an upper bound on the epsilon of DP-SGD, for adding or removing one example.

    Args:
        sampling_rate: The chance of each example to be in each batch, independently (Poisson sampling).
        noise_multiplier: The noise's standard deviation over the clipping norm. Without noise, epsilon is infinite.
        microbatched: Whether means of microbatches are clipped. One example can then turn a clipped mean
            around, which doubles the sensitivity.
        accountant: `pld` (privacy loss distributions), or the looser `rdp` (Rényi differential privacy).
    """
    entry = LedgerEntry(
        settings.checked_rate(sampling_rate),
        settings.checked_noise(noise_multiplier),
        settings.checked_count("steps", steps),
        bool(microbatched),
    )
    return total_epsilon([entry], settings.checked_delta(delta), settings.checked_accountant(accountant))


def total_epsilon(
    entries: Sequence[LedgerEntry], delta: float, accountant: str, finest_grid: float = _FINEST_GRID
) -> float:
    # Order does not matter to composition, so an interrupted run costs exactly what a whole one does.
    steps: collections.Counter[tuple[float, float]] = collections.Counter()
    for entry in entries:
        if entry.steps and entry.sampling_rate:
            sensitivity = 2 if entry.microbatched else 1
            steps[entry.sampling_rate, entry.noise_multiplier / sensitivity] += entry.steps
    shown = sum(entry.delta for entry in entries)
    if shown >= delta:
        return math.inf
    runs = tuple((*key, count) for key, count in sorted(steps.items()))
    # Without an example, its own words are certain not to show, which is likelier by a factor of 1 / (1 − shown).
    return _composed(runs, delta - shown, accountant, finest_grid) - math.log1p(-shown)


@functools.lru_cache(maxsize=256)
def _composed(runs: tuple[tuple[float, float, int], ...], delta: float, accountant: str, finest_grid: float) -> float:
    if not runs:
        return 0.0
    if any(noise < _LEAST_NOISE for _, noise, _ in runs):
        return math.inf
    divergences = sum(count * _rdp_of_step(rate, noise) for rate, noise, count in runs)
    by_rdp = float(dp_accounting.rdp.compute_epsilon(dp_accounting.rdp.RdpAccountant().orders, divergences, delta)[0])
    safe_delta = delta - _ROUNDING_PER_STEP * sum(count for _, _, count in runs)
    if accountant == "rdp" or by_rdp > _LARGEST_PLD_EPSILON or safe_delta <= 0:
        return by_rdp
    grid = finest_grid * 2 ** math.ceil(math.log2(max(by_rdp / _FINEST_GRID_UP_TO, 1)))
    parts = (_pld_of_step(rate, noise, grid).self_compose(count) for rate, noise, count in runs)
    composed = functools.reduce(lambda total, part: total.compose(part), parts)
    # Both are upper bounds. PLD's is infinite where delta is less than the tails that it cuts off.
    return min(float(composed.get_epsilon_for_delta(safe_delta)), by_rdp)


@functools.lru_cache(maxsize=1024)
def _rdp_of_step(rate: float, noise: float) -> np.ndarray:
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    logger = logging.getLogger("absl")
    logger.addFilter(_is_worth_reading)
    try:
        return dp_accounting.rdp.RdpAccountant().compose(step).rdp
    finally:
        logger.removeFilter(_is_worth_reading)


def _is_worth_reading(record: logging.LogRecord) -> bool:
    # At high sampling rates a few Rényi orders do not converge. They are left out, which keeps the bound valid.
    return "failed to converge" not in str(record.msg)


@functools.lru_cache(maxsize=64)
def _pld_of_step(rate: float, noise: float, grid: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=grid)


@dataclasses.dataclass(frozen=True)
class Budget:
    """A target, and the steps that have already been charged to it."""

    epsilon: float
    delta: float
    accountant: str
    spent: Sequence[LedgerEntry] = ()

    def steps_allowed(self, planned: LedgerEntry) -> int:
        """Return how many of the planned steps stay within the target."""

        def overspends(steps: int) -> bool:
            return self._epsilon_after(dataclasses.replace(planned, steps=steps)) > self.epsilon

        if not overspends(planned.steps):
            return planned.steps
        # Doubling first, since a far too long plan is slow to account for.
        enough = 1
        while enough < planned.steps and not overspends(enough):
            enough *= 2
        return bisect.bisect_left(range(1, min(enough, planned.steps)), True, lo=enough // 2, key=overspends)

    def least_noise(self, *, sampling_rate: float, steps: int, microbatched: bool) -> float:
        """Return the least noise multiplier, to about 0.1%, with which these steps stay within the target."""

        def excess(noise: float, finest_grid: float = _FINEST_GRID) -> float:
            planned = LedgerEntry(sampling_rate, noise, steps, microbatched)
            return self._epsilon_after(planned, finest_grid) - self.epsilon

        spent, most = total_epsilon(self.spent, self.delta, self.accountant), _MOST_CHOSEN_NOISE
        if math.inf > spent > _NEARLY_ALL * self.epsilon:
            # A finished run leaves a crumb of its budget, and noise that fits into it would wreck the weights.
            most = min(2 * self.spent[-1].noise_multiplier, most)
        if excess(most) > 0:
            raise DsourceError(
                f"No useful amount of noise keeps {steps:,} more steps within epsilon {self.epsilon:g}, of which "
                f"{spent:.4g} is spent. Raise the target."
            )
        # A coarse grid is quick, and only says where to look. The noise is always checked on the finest.
        rough = _least_without(functools.partial(excess, finest_grid=_COARSE_GRID), min(2.0, most), 2.0, most)
        return _least_without(excess, rough, 1 + _NOISE_TOLERANCE, most)

    def _epsilon_after(self, entry: LedgerEntry, finest_grid: float = _FINEST_GRID) -> float:
        return total_epsilon([*self.spent, entry], self.delta, self.accountant, finest_grid)


def _least_without(excess: Callable[[float], float], start: float, factor: float, most: float) -> float:
    """Return the least noise up to `most` that leaves no excess. The search leaves `start` by a growing `factor`."""
    low, high = start / factor, start
    while excess(high) > 0:
        if high >= most:
            return most
        low, high = high, min(high * factor, most)
        factor = min(factor**4, 2.0)
    while excess(low) <= 0:
        if low <= _LEAST_CHOSEN_NOISE:
            return _LEAST_CHOSEN_NOISE  # which is no less than `low`
        factor = min(factor**4, 2.0)
        low, high = max(low / factor, _LEAST_CHOSEN_NOISE), low
    if high == start and factor <= 1 + _NOISE_TOLERANCE:
        return start
    noise = _rounded_up(optimize.brentq(excess, low, high, rtol=_NOISE_TOLERANCE / 4))
    while excess(noise) > 0:
        noise = _rounded_up(noise * (1 + _NOISE_TOLERANCE / 4))
    return noise


def _rounded_up(value: float) -> float:
    """Round up to four digits, so that the printed number is the one in use."""
    scale = 10 ** (3 - math.floor(math.log10(value)))
    return math.ceil(value * scale) / scale
