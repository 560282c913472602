import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from dsource.profiling.tuning.observations import Observation, difference
from dsource.profiling.tuning.reader import Reader, Reading
from dsource.profiling.tuning.settings import budget_in_bytes
from dsource.profiling.tuning.speeds import Speed, Timing, Trainer, contest, measure_speeds, verdict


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


@pytest.mark.parametrize(
    ("after", "wins"),
    [((5, 9), True), ((5, 10), True), ((5, 13), False), ((10, 8), True), ((9.9, 9.9), False)],
)
def test_a_fix_wins_end_to_end_or_on_the_input_without_losing_there(after, wins):
    assert Speed(*after).beats(Speed(10, 10)) == wins


def test_the_rest_of_training_counts_end_to_end():
    trainer = Trainer(consumer=None, step_ms=0, rest_ms=6)
    before, after = measure_speeds([lambda *_: Timing(10.0), lambda *_: Timing(2.0)], 1, trainer)
    assert after.gains_over(before) == (5, 2)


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


@pytest.mark.parametrize(("steps", "passes"), [(None, 4), (10, 2), (2, 1)])
def test_steps_per_epoch_decide_how_often_a_cache_is_read(bench, steps, passes):
    data = tf.data.Dataset.range(100).cache().repeat().batch(5)
    with bench.search(lambda: data, epochs=4, steps_per_epoch=steps) as search:
        assert search.timer.passes(search.original) == (passes, 20)


def test_a_cache_cannot_gain_more_than_its_epochs():
    # By noise, the pass that fills it was timed at 7 ms, and the same work without it at 10 ms.
    timings = [Timing(10.0), Timing((7.0 + 9 * 0.1) / 10, filling_ms=7.0, passes=10)]
    before, after = measure_speeds([lambda *_, each=each: each for each in timings], 1, None, fills={1: 0})
    assert after.gains_over(before)[0] == pytest.approx(10 / 1.09)


def batches(*rows):
    return [[np.array(row), np.array(row) / 7] for row in rows]


@pytest.mark.parametrize(
    ("changes", "reorder", "expected"),
    [
        ({}, False, None),
        ({"first": batches([2, 1], [3, 4])}, False, "changes the data"),
        ({"first": batches([4, 1], [3, 2])}, True, None),
        ({"first": batches([1, 2], [1, 2])}, True, "yields other examples"),
        ({"first": batches([1, 2])}, False, "yields another number of elements"),
        ({"length": 3}, False, "yields another number of elements"),
        ({"random": set()}, False, "repeats what was random"),
        ({"varying": {1}}, False, "repeats what was random"),
        ({"fixed": [[np.array([1, 2]), np.zeros(2)]]}, False, "changes the data"),
    ],
)
def test_what_counts_as_other_data(changes, reorder, expected):
    old = Observation(batches([1, 2], [3, 4]), is_whole=True, random={1}, varying={0, 1}, length=2)
    old = dataclasses.replace(old, fixed=old.first)
    assert difference(old, dataclasses.replace(old, **changes), reorder=reorder) == expected


def test_amounts_of_memory():
    assert [budget_in_bytes(size) for size in ("500MB", "1.5 GiB", 2e9, 0)] == [5e8, 1.5 * 2**30, 2e9, 0]


def test_a_trainer_sets_its_feed_up_once_and_before_any_epoch():
    consumer = mock.Mock(feed=mock.Mock(return_value=[1, 2]))
    epoch = Trainer(consumer, 1.0).epochs("loader")
    assert (consumer.feed.call_count, consumer.step.call_count) == (1, 0)
    assert [len(list(epoch())) for _ in range(2)] == [2, 2]
    assert (consumer.feed.call_count, consumer.step.call_count) == (1, 4)
