import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from dsource import DsourceError
from dsource.models import epsilon
from dsource.models.privacy.accounting import Budget, LedgerEntry, total_epsilon

PUBLISHED = {"sampling_rate": 0.01, "noise_multiplier": 0.7, "steps": 120, "delta": 1e-5}


@pytest.mark.parametrize(
    ("options", "expected", "digits"),
    [({}, 2.4612, 4), ({"accountant": "rdp"}, 3.2393, 4), ({"microbatched": True}, 18.698, 3)],
)
def test_tensorflow_privacys_published_values(options, expected, digits):
    assert round(epsilon(**PUBLISHED, **options), digits) == expected


def exact_gaussian_epsilon(mu, delta):
    def gap(e):
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e + stats.norm.logcdf(-mu / 2 - e / mu)) - delta

    return optimize.brentq(gap, 0, mu**2 + 10 * mu)


@pytest.mark.parametrize(("noise", "steps"), [(20, 1), (8, 30), (2, 400)])
def test_full_batches_are_bounded_tightly_from_above(noise, steps):
    exact = exact_gaussian_epsilon(math.sqrt(steps) / noise, 1e-5)
    assert exact <= epsilon(sampling_rate=1, noise_multiplier=noise, steps=steps, delta=1e-5) <= exact * 1.002


@pytest.mark.parametrize("delta", [1e-10, 1e-11, 1e-12, 1e-14])
def test_rounding_does_not_take_the_bound_below_the_truth_at_a_tiny_delta(delta):
    exact = exact_gaussian_epsilon(1, delta)
    assert exact <= epsilon(sampling_rate=1, noise_multiplier=100, steps=10_000, delta=delta) <= exact * 1.1


def test_different_settings_compose():
    entries = [LedgerEntry(1, 10, 3, False), LedgerEntry(1, 12, 2, True), LedgerEntry(1, 10, 4, False)]
    exact = exact_gaussian_epsilon(math.sqrt(7 / 10**2 + 2 / 6**2), 1e-5)
    assert exact <= total_epsilon(entries, 1e-5, "pld") <= exact * 1.002


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_extremes(accountant):
    def spent(**changes):
        return epsilon(**{**PUBLISHED, **changes}, accountant=accountant)

    assert spent(steps=0) == spent(sampling_rate=0) == spent(steps=0, noise_multiplier=0) == 0
    assert spent(noise_multiplier=0) == spent(noise_multiplier=1e-200) == math.inf
    assert 1e4 < spent(noise_multiplier=1e-3) < math.inf
    assert spent(noise_multiplier=4) < spent(noise_multiplier=4, delta=1e-30) < math.inf
    assert spent(steps=np.int64(120), sampling_rate=np.float64(0.01)) == spent()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sampling_rate", 256),
        ("sampling_rate", math.nan),
        ("noise_multiplier", -1),
        ("noise_multiplier", "1"),
        ("steps", 2.5),
        ("steps", -1),
        ("steps", math.inf),
        ("delta", 0),
        ("delta", 1),
        ("accountant", "moments"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(DsourceError, match=name):
        epsilon(**{**PUBLISHED, name: value})


@pytest.mark.parametrize(("accountant", "microbatched"), [("pld", False), ("rdp", True)])
def test_calibration_spends_what_is_left_and_no_more(accountant, microbatched):
    spent = [LedgerEntry(0.02, 3.0, 50, False)]
    noise = Budget(0.5, 1e-5, accountant, spent).least_noise(sampling_rate=0.02, steps=200, microbatched=microbatched)
    assert 0.498 < total_epsilon([*spent, LedgerEntry(0.02, noise, 200, microbatched)], 1e-5, accountant) <= 0.5


def test_a_spent_budget_cannot_be_calibrated_to():
    with pytest.raises(DsourceError, match="Raise the target"):
        Budget(1, 1e-5, "rdp", [LedgerEntry(1, 1, 1, False)]).least_noise(sampling_rate=1, steps=1, microbatched=False)


def test_the_crumb_that_a_finished_run_leaves_is_refused_but_its_last_step_is_not():
    def noise_after(spent, steps):
        return Budget(3, 1e-5, "rdp", spent).least_noise(sampling_rate=0.1, steps=steps, microbatched=False)

    noise = noise_after([], 200)
    assert noise_after([LedgerEntry(0.1, noise, 199, False)], 1) == pytest.approx(noise, rel=0.1)
    with pytest.raises(DsourceError, match="Raise the target"):
        noise_after([LedgerEntry(0.1, noise, 200, False)], 10)


@pytest.mark.parametrize("planned", [1, 2, 3, 16, 17, 18, 33, 10**9])
@pytest.mark.parametrize("fitting", [0, 1, 2, 16, 17])
def test_the_steps_allowed_are_the_last_within_the_budget(planned, fitting):
    target = epsilon(sampling_rate=0.1, noise_multiplier=2, steps=fitting, delta=1e-5, accountant="rdp") + 1e-9
    assert Budget(target, 1e-5, "rdp").steps_allowed(LedgerEntry(0.1, 2, planned, False)) == min(planned, fitting)


@settings(max_examples=6)
@given(st.floats(0.1, 2), st.floats(0.02, 1), st.integers(100, 3000))
def test_the_chosen_noise_is_enough_and_a_little_less_is_not(target, rate, steps):
    noise = Budget(target, 1e-5, "pld").least_noise(sampling_rate=rate, steps=steps, microbatched=False)
    spent, with_less = (
        epsilon(sampling_rate=rate, noise_multiplier=each, steps=steps, delta=1e-5) for each in (noise, 0.997 * noise)
    )
    assert spent <= target < with_less
