import math

import pytest
import tensorflow as tf

from dsource.profiling.tuning.reader import Reader, Reading
from dsource.profiling.tuning.settings import budget_in_bytes
from dsource.profiling.tuning.speeds import contest, verdict


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([3.0], None),
        ([3.0, 2.5], True),
        ([1.1, 1.1], None),
        ([1.1, 1.12, 1.09], True),
        ([1.02, 1.02], False),
        ([1.4, 0.8, 1.3, 0.9, 1.2, 0.95], False),
        ([1.4, 0.5, 1.4, 1.3, 1.4, 1.5], True),
    ],
)
def test_a_win_must_stand_out_from_noise(gains, expected):
    assert verdict(gains) is expected


def test_contest_stops_once_the_answer_is_clear():
    holder, challenger = iter([10.0, 12.0, None]), iter([2.0, 2.0, None])
    assert contest(lambda: next(holder), lambda: next(challenger)) == (True, 5.5)


def test_a_short_read_is_scaled_to_the_epoch():
    reading = Reading(count=11, first=1.0, elapsed=1.1, cpu=0, is_whole=False)
    assert reading.ms_per_batch(math.inf) == pytest.approx(10)
    assert reading.ms_per_batch(1001) == pytest.approx(11_000 / 1001)
    assert reading.ms_per_batch(1001, starts_by_filling=True) == pytest.approx(10_000 / 1001)


def test_first_epoch_is_weighed_against_cached_ones(bench, monkeypatch):
    with bench.search(lambda: tf.data.Dataset.range(10).cache().repeat(2).batch(5), epochs=2) as search:
        cache = search.original.inputs[0].inputs[0]
        search.timer._stand_in(cache)
        readings = iter([Reading(2, 0.1, 0.2, 0, True), Reading(4, 0.01, 0.04, 0, True)])
        monkeypatch.setattr(Reader, "timed", lambda *arguments: next(readings))
        assert search.timer.time(search.original, 0.01).ms == pytest.approx((100 + 3 * 10) / 4)


def test_amounts_of_memory():
    assert [budget_in_bytes(size) for size in ("500MB", "1.5 GiB", 2e9, 0)] == [5e8, 1.5 * 2**30, 2e9, 0]
