import copy
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from dsource.models.privacy.randomness import Randomness, gaussian, poisson_sample
from dsource.models.tensorflow import draws, sampled_step


def test_each_example_is_sampled_independently_at_the_rate():
    generator = Randomness(0).generator("sampling")
    patterns = [sum(2 ** poisson_sample(generator, 4, 0.3)) for _ in range(8000)]
    chances = [0.3 ** pattern.bit_count() * 0.7 ** (4 - pattern.bit_count()) for pattern in range(16)]
    assert stats.chisquare(np.bincount(patterns, minlength=16), 8000 * np.array(chances)).pvalue > 1e-3


def test_sampling_does_not_touch_every_example():
    rows = poisson_sample(Randomness(0).generator("sampling"), 10**13, 1e-10)
    assert 850 < len(rows) < 1150
    assert (np.diff(rows) > 0).all()
    assert stats.kstest(rows / 10**13, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("draw", [draws.noise_on_host, draws.noise_on_device])
def test_noise_is_independent_and_gaussian(draw):
    shapes = [(500, 400), (), (200_000,)]
    one, scalar, other = (part.numpy() for part in draw(Randomness(0), shapes, lambda: 2.5))
    assert [one.shape, scalar.shape, other.shape] == shapes
    both = np.concatenate([one.ravel(), other]) / 2.5
    assert stats.kstest(both, "norm").pvalue > 1e-3
    assert both.std() == pytest.approx(1, abs=0.004)
    assert 10 <= (np.abs(both) > 4).sum() <= 45
    # The two values of one word lie half the length apart.
    for lag in (1, 2**14, 199_999, 200_000, 200_001):
        assert abs(np.corrcoef(both[lag:] ** 2, both[:-lag] ** 2)[0, 1]) < 0.01


def test_the_extreme_words_give_long_tails_and_no_nan():
    words = np.array([0, 2**24, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    generator = types.SimpleNamespace(bit_generator=types.SimpleNamespace(random_raw=lambda count: words))
    noise = gaussian(generator, 10, 1.0)
    assert np.isfinite(noise).all()
    assert noise[1] > 7


@pytest.mark.parametrize("draw", [draws.noise_on_host, draws.noise_on_device])
def test_no_global_seed_repeats_noise(draw):
    randomness = Randomness()
    traced = tf.function(lambda: draw(randomness, [(8,), (8,)], lambda: 1.0), autograph=False)
    seen = set()
    for _ in range(3):
        keras.utils.set_random_seed(0)
        seen |= {part.numpy().tobytes() for part in traced()}
    assert len(seen) == 6


def test_a_copy_of_the_state_does_not_repeat_draws():
    """A forked process holds such a copy."""
    randomness = Randomness()
    randomness.generator("noise").random()
    twin = copy.deepcopy(randomness)
    assert randomness.generator("noise").random() != twin.generator("noise").random()


def test_noise_that_is_drawn_ahead_is_used_once_and_at_its_own_deviation(monkeypatch):
    ahead, seen = sampled_step._NoiseAhead(Randomness(0), 2**15), []
    for stddev in (1.0, 1.0, 3.0, 3.0):
        with ahead.for_step(stddev) as noise:
            assert noise.numpy().std() == pytest.approx(stddev, rel=0.03)
            seen.append(float(noise[0]) / stddev)
    with pytest.raises(KeyboardInterrupt), ahead.for_step(3.0) as noise:
        seen.append(float(noise[0]) / 3)
        raise KeyboardInterrupt
    with ahead.for_step(3.0) as noise:
        seen.append(float(noise[0]) / 3)
    parents = ahead._by_stddev[3.0]
    monkeypatch.setattr(sampled_step, "os", types.SimpleNamespace(getpid=lambda: -1))
    with ahead.for_step(3.0) as noise:
        assert noise is not parents
    assert len(set(seen)) == 6


def test_microbatches_are_assigned_independently():
    randomness = Randomness(0)
    pairs = draws.microbatch_ids(randomness, 6000, 3).numpy().reshape(-1, 2)
    assert stats.chisquare(np.bincount(pairs @ [3, 1], minlength=9)).pvalue > 1e-3
