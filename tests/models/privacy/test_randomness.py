import copy
import types

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dsource.models.privacy import gaussian
from dsource.models.privacy.randomness import Randomness
from dsource.models.step.noise import CELLS_PER_DEVIATION, Grid


def test_each_example_is_sampled_independently_at_the_rate():
    randomness = Randomness(0)
    patterns = [sum(2 ** randomness.poisson_sample(4, 0.3)) for _ in range(8000)]
    chances = [0.3 ** pattern.bit_count() * 0.7 ** (4 - pattern.bit_count()) for pattern in range(16)]
    assert stats.chisquare(np.bincount(patterns, minlength=16), 8000 * np.array(chances)).pvalue > 1e-3


def test_sampling_does_not_touch_every_example():
    rows = Randomness(0).poisson_sample(10**13, 1e-10)
    assert 850 < len(rows) < 1150
    assert (np.diff(rows) > 0).all()
    assert stats.kstest(rows / 10**13, "uniform").pvalue > 1e-3


def test_noise_is_independent_gaussian_and_misses_no_whole_number():
    cells = Randomness(0).noise(2**22 + 2**20)  # Two threads' worth.
    assert (cells == np.floor(cells)).all()
    assert stats.chisquare(np.bincount(cells.astype(int) % 2**14)).pvalue > 1e-3
    noise = cells.astype(float) / CELLS_PER_DEVIATION
    edges = np.r_[-np.inf, np.linspace(-4.2, 4.2, 3001), np.inf]
    assert stats.chisquare(np.histogram(noise, edges)[0], np.diff(stats.norm.cdf(edges)) * len(noise)).pvalue > 1e-3
    for lag in (1, 2**15, len(noise) // 2):
        assert abs(np.corrcoef(noise[lag:] ** 2, noise[:-lag] ** 2)[0, 1]) < 0.003


def test_what_lies_above_the_rectangles_completes_the_bell():
    bell, rng = gaussian._bell(), np.random.default_rng(0)
    drawn = gaussian._above_rectangles(10**6, lambda count: rng.integers(256, size=count, dtype=np.uint8))
    edges = np.arange(-1024, 1025) * 2**12  # Half columns, out to four deviations.
    in_rectangles = np.histogram(bell.rectangles[np.isfinite(bell.rectangles)], edges[::2] - 0.5)[0].repeat(2) / 2**17
    lacking = np.diff(stats.norm.cdf(edges / CELLS_PER_DEVIATION)) - in_rectangles
    expected = lacking / np.isnan(bell.rectangles).mean() * len(drawn)
    found = np.histogram(drawn, edges - 0.5)[0]
    assert stats.chi2.sf(((found - expected) ** 2 / expected).sum(), len(found)) > 1e-3


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(1e-3, 1e3), st.floats(0.1, 3000), st.integers(0, 99))
def test_sums_on_the_grid_are_no_further_apart_than_the_noise_allows(clip_norm, noise_multiplier, seed):
    rng, size = np.random.default_rng(seed), 4096
    grid = Grid.for_sum(size, clip_norm, noise_multiplier)
    one = (rng.normal(size=size) * clip_norm / 64).astype("float32")
    other = one + np.float32(clip_norm / 64)
    cells = [np.asarray(grid.noisy_cells(keras.ops.convert_to_tensor(own), np.zeros(size))) for own in (one, other)]
    assert (cells[0] == np.floor(cells[0])).all()
    distance = np.linalg.norm(cells[1].astype(float) - cells[0]) * noise_multiplier / CELLS_PER_DEVIATION
    assert 0.6 < distance <= 1 + 1e-6


def test_a_step_gives_only_points_of_the_grid_whatever_the_gradient(linear, updates):
    model = linear(256, noise_multiplier=2.0)
    x = np.random.default_rng(0).normal(size=(1, 256))
    cells = updates(model, x, np.ones((1, 1)), batch_size=1) * (CELLS_PER_DEVIATION / 2)
    assert (cells == np.round(cells)).all() and cells.std() == pytest.approx(CELLS_PER_DEVIATION, rel=0.3)


def test_neither_a_global_seed_nor_a_copy_of_the_state_repeats_draws():
    """A forked process holds such a copy."""
    randomness, seen = Randomness(), set()
    for own in (randomness, copy.deepcopy(randomness), randomness):
        keras.utils.set_random_seed(0)
        seen |= {own.noise(8).tobytes(), own.example_seeds(2).tobytes(), own.poisson_sample(999, 0.5).tobytes()}
    assert len(seen) == 9


@pytest.mark.tensorflow
def test_noise_that_is_drawn_ahead_is_used_once(monkeypatch):
    from dsource.models.tensorflow import sampled_step

    ahead, seen = sampled_step._NoiseAhead(Randomness(0), 2**15), []
    for _ in range(3):
        with ahead.for_step() as noise:
            seen.append(float(noise[0]))
    with pytest.raises(KeyboardInterrupt), ahead.for_step() as noise:
        seen.append(float(noise[0]))
        raise KeyboardInterrupt
    with ahead.for_step() as noise:
        seen.append(float(noise[0]))
    (parents,) = ahead._drawn
    monkeypatch.setattr(sampled_step, "os", types.SimpleNamespace(getpid=lambda: -1))
    with ahead.for_step() as noise:
        assert noise is not parents
    assert len(set(seen)) == 5


def test_microbatches_are_assigned_independently():
    pairs = Randomness(0).microbatch_ids(6000, 3).reshape(-1, 2)
    assert stats.chisquare(np.bincount(pairs @ [3, 1], minlength=9)).pvalue > 1e-3
