"""Rounds and their analysis, on simulated pipelines and a fake clock."""

import functools
import itertools
import random
import threading
import time

import numpy as np
import pytest

from dsource.inputs import open_inputs
from dsource.profiling.consumers import Consumer
from dsource.profiling.measure import analysis, timing
from dsource.profiling.measure.analysis import Block, Samples
from dsource.profiling.measure.assemble import input_profile, with_steps
from dsource.profiling.measure.feed import Feed, Survey
from dsource.profiling.measure.progress import showing_progress
from dsource.profiling.measure.rounds import Rounds, time_block
from dsource.profiling.measure.timing import Timings
from dsource.profiling.probes import Blame, probe_for
from dsource.profiling.reports.profile import Choke

BATCH = (np.zeros((4, 2)),)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class NoCpu:
    def seconds(self):
        return 0.0


class Step(Consumer):
    name = "step"

    def __init__(self, clock, seconds):
        self.clock, self.seconds = clock, seconds

    def step(self, batch):
        self.clock.sleep(self.seconds(batch))


class Queued(Step):
    """Returns at once and works in the background, as an accelerator does."""

    busy_until = 0.0

    def step(self, batch):
        self.synchronize()
        self.busy_until = self.clock.now + self.seconds(batch)

    def synchronize(self):
        self.clock.now = max(self.clock.now, self.busy_until)


class Pipeline:
    """Batch i takes `cost(i)`. With a buffer, a producer runs that many batches ahead."""

    def __init__(self, clock, cost, buffer=0, length=None, batch=lambda index: BATCH):
        self.clock, self.cost, self.buffer, self.length, self.batch = clock, cost, buffer, length, batch

    def __iter__(self):
        taken, made_at = [], self.clock.now
        for index in itertools.islice(itertools.count(), self.length):
            room_at = (taken[index - self.buffer] if index >= self.buffer else 0) if self.buffer else self.clock.now
            made_at = max(made_at, room_at) + self.cost(index)
            self.clock.now = max(self.clock.now, made_at)
            taken.append(self.clock.now)
            yield self.batch(index)


def simulate(cost, step, *, consumer=Step, starts_count=False, **pipeline):
    clock = Clock()
    feed = Feed(Pipeline(clock, cost, **pipeline), clock)
    taker = consumer(clock, step if callable(step) else lambda batch: step)
    rounds = Rounds(feed, taker, [feed.next()], itertools.repeat(None), meter=NoCpu, sleep=clock.sleep)
    rounds.warm_up(0.1)
    for _ in range(6):
        rounds.run(0.85, patience=2.5)
    samples = Samples(dict(rounds.lanes), feed.epoch_starts, feed.batches_per_epoch, starts_count, rounds.unseen_pause)
    return analysis.estimate(samples)


@pytest.mark.parametrize(
    ("cost", "buffer", "stall"),
    [(0.010, 0, 0.5), (0.0005, 0, 0.048), (0.008, 2, 0.0), (0.015, 2, 1 / 3), (0.015, 1000, 1 / 3), (2.0, 2, 0.995)],
)
def test_the_stall_is_the_planted_one_whatever_the_buffer(cost, buffer, stall):
    found = simulate(lambda _: cost, 0.010, buffer=buffer)
    assert found.stall == pytest.approx(stall, abs=0.005)
    assert found.verdict == ("input-bound" if stall > 0.1 else "compute-bound")
    assert found.waiting == pytest.approx(found.real - found.dummy, abs=1e-6)


def test_an_asynchronous_step_hides_a_fetch_but_not_its_own_time():
    found = simulate(lambda _: 0.008, 0.010, consumer=Queued)
    assert found.dummy == pytest.approx(0.010)
    assert found.stall < 0.03


def test_a_slow_first_batch_is_not_the_steady_state():
    assert simulate(lambda index: 3.0 if index == 0 else 0.001, 0.010, buffer=2).verdict == "compute-bound"


def test_filling_a_shuffle_buffer_each_epoch_is():
    found = simulate(lambda index: 0.5 if index == 0 else 1e-5, 0.010, length=50, starts_count=True)
    assert found.stall == pytest.approx(0.5, abs=0.01)


def test_a_pipeline_that_works_in_bursts_is_timed_over_whole_cycles():
    found = simulate(lambda index: 1.0 if index % 100 == 99 else 1e-5, 0.010)
    assert found.stall == pytest.approx(0.5, abs=0.02)


def test_a_pause_that_the_steps_never_reach_leaves_the_verdict_open():
    assert simulate(lambda index: 5.0 if index % 1000 == 999 else 1e-5, 0.010).verdict == "inconclusive"


def test_compiling_for_a_new_shape_is_not_a_stall():
    compiled = set()

    def step(batch):
        is_new = batch[0].shape not in compiled
        compiled.add(batch[0].shape)
        return 0.3 if is_new else 0.010

    found = simulate(lambda _: 1e-4, step, batch=lambda index: (np.zeros((4, 2 + (index > 2) * (index % 5))),))
    assert found.verdict == "compute-bound"


class Remote(Step):
    """A device that, like TensorFlow's, keeps the copy of a batch that it has been sent before."""

    has_own_memory, copy_seconds = True, 0.030

    def uncopied(self, batch):
        return (batch[0].copy(),)

    def step(self, batch):
        self.clock.sleep(self.seconds(batch) + self.copy_seconds * (batch[0] is not BATCH[0]))


@pytest.mark.parametrize(("cost", "stage"), [(0.001, "copy to device"), (0.050, "map")])
def test_the_copy_is_the_choke_unless_a_slower_pipeline_hides_it(cost, stage):
    clock = Clock()
    batches = Pipeline(clock, lambda _: cost, buffer=2, batch=lambda _: (BATCH[0].copy(),))
    feed, device = Feed(batches, clock), Remote(clock, lambda _: 0.005)
    first = Survey(0.0, Block(), [BATCH], None)
    rounds = Rounds(feed, device, [BATCH], itertools.repeat(None), meter=NoCpu, sleep=clock.sleep)
    rounds.warm_up(0.1)
    for _ in range(4):
        rounds.run(2.0)
    timings = Timings(Samples(dict(rounds.lanes), feed.epoch_starts), copy_seconds=device.copy_seconds)
    blame = Blame((), Choke(stage="map", function=None, file=None, line=None, cause="cpu"))
    with open_inputs(batches) as inputs:
        probe = probe_for(inputs)
        result = input_profile("", "train", probe, first, timings.samples, blame)
        result = with_steps(result, probe, BATCH, device, timings, devices=1)
    assert (result.verdict, result.choke.stage) == ("input-bound", stage)
    assert result.copy.ms == pytest.approx(30)


def recorded(real, dummy, alone, wait=0.0):
    def blocks(means, wait=0.0):
        return [Block([mean], [wait], mean, 0.0, 1) for mean in means]

    return Samples({"real": blocks(real, wait), "dummy": blocks(dummy), "input": blocks([alone])}, [alone])


def test_a_stall_that_noise_explains_is_inconclusive():
    found = analysis.estimate(recorded([10, 19, 8, 16, 9, 10], [10, 10, 11, 9, 10, 10], alone=9))
    assert found.stall > 0.1
    assert found.verdict == "inconclusive"


def test_real_steps_that_beat_the_dummy_ones_give_no_verdict():
    found = analysis.estimate(recorded([4] * 6, [10] * 6, alone=0.1))
    assert (found.is_contradictory, found.verdict) == (True, "inconclusive")


def test_noise_does_not_hide_that_a_cheap_pipeline_is_harmless():
    found = analysis.estimate(recorded([8, 13, 8, 13, 9, 10], [10, 10, 11, 9, 10, 10], alone=0.1))
    assert found.verdict == "compute-bound"
    assert found.interval[1] < 0.1


def test_waiting_is_told_from_competing_for_cores():
    found = analysis.estimate(recorded([15] * 6, [10] * 6, alone=6, wait=1))
    assert (found.waiting, found.contention) == pytest.approx((1, 4))


def test_the_interval_holds_the_truth_about_nineteen_times_in_twenty():
    noise, held = random.Random(0), 0
    for _ in range(1000):
        real, dummy = ([noise.gauss(mean, 0.7) for _ in range(6)] for mean in (14, 10))
        low, high = analysis.estimate(recorded(real, dummy, alone=12)).interval
        held += low <= 1 - 10 / 14 <= high
    assert 925 <= held <= 975


class OneLoader:
    """As much of a Probe as a Timer asks for."""

    def __init__(self, inputs):
        self.inputs, self.notes = inputs, []

    def batches_per_epoch(self):
        return None

    def instant_batches(self):
        return itertools.repeat(None)


def timed(monkeypatch, cost, step, **pipeline):
    """Return the estimate, and the seconds that the whole timing took."""
    clock = Clock()
    batches = Pipeline(clock, lambda _: cost, **pipeline)
    monkeypatch.setattr(timing, "Rounds", functools.partial(Rounds, meter=NoCpu, sleep=clock.sleep))
    feed = Feed(batches, clock)
    with open_inputs(batches) as inputs, showing_progress(9, is_shown=False) as progress:
        timer = timing.Timer(OneLoader(inputs), feed, Survey(0.0, Block(), [feed.next()], None), None)
        samples = timer.time_steps(Step(clock, step), 5.0, progress).samples
    return analysis.estimate(samples), clock.now


@pytest.mark.parametrize(
    ("restarts", "pause"), [([0.01, 1.51], 0.0), ([2.01, 1.51, 1.61], 1.5), ([2.01, 1.31, 1.51, 1.61], 1.5)]
)
def test_a_pause_must_show_in_every_start(restarts, pause):
    feed = Feed([], Clock())
    feed.restarts, feed.endings, feed.batches_per_epoch = restarts, [0.0], 100
    samples = recorded([0.01] * 3, [0.01] * 3, alone=0.01)
    samples.batches_per_epoch = 100
    found = timing.Timer(None, feed, None, None)._time_pause(samples, 5.0)
    assert found == pytest.approx(pause, abs=0.02)


def test_timing_stops_once_the_verdict_is_sure_and_not_before(monkeypatch):
    found, seconds = timed(monkeypatch, 0.010, lambda _: 0.010)
    assert (found.verdict, found.stall) == ("input-bound", pytest.approx(0.5))
    assert seconds < 3
    noise = random.Random(0)
    assert timed(monkeypatch, 0.010, lambda _: noise.choice([0.001] * 9 + [0.1]))[1] > 1.5 * seconds


@pytest.mark.parametrize(
    ("interval", "is_sure"), [((0.6, 0.8), True), ((0.2, 0.4), False), ((0.2, 0.28), True), ((0.3, 0.9), False)]
)
def test_a_verdict_is_sure_sooner_far_from_its_threshold(interval, is_sure):
    found = analysis.Estimate("input-bound", 0.02, 0.01, None, sum(interval) / 2, interval, 0.01, 0.0)
    assert found.is_sure(3) is is_sure
    assert not found.is_sure(2)


def test_a_pass_that_is_slow_to_close_does_not_hold_up_the_next():
    may_close, closed = threading.Event(), []

    class Pass:
        def __iter__(self):
            return Pass()

        def __next__(self):
            return BATCH

        def __del__(self):
            closed.append(may_close.wait(30))

    feed = Feed(Pass(), Clock())
    feed.closes_in_background = True
    feed.next()
    feed.close()
    assert feed.next() is BATCH
    may_close.set()
    feed.wait_until_closed()
    assert closed == [True]


@pytest.mark.parametrize(("cost", "verdict"), [(0.02, "compute-bound"), (2.0, "input-bound")])
def test_a_step_of_eight_seconds_is_taken_three_times(monkeypatch, cost, verdict):
    steps = [9.0, 8.2, 12.0]  # From the last: compiling, then noise that a cheap pipeline cannot have caused.
    found, seconds = timed(monkeypatch, cost, lambda _: steps.pop())
    assert found.verdict == verdict
    assert seconds < 45


def test_a_second_step_that_still_compiles_is_not_taken_for_a_slow_step(monkeypatch):
    steps = itertools.chain([5.0, 5.0], itertools.repeat(0.010))
    found, _ = timed(monkeypatch, 0.010, lambda _: next(steps))
    assert (found.verdict, found.stall) == ("input-bound", pytest.approx(0.5, abs=0.01))


def test_a_long_wait_without_a_terminal_says_what_is_known(monkeypatch, capsys):
    monkeypatch.setattr("dsource.profiling.measure.progress._LONG_WAIT", 0.0)
    monkeypatch.setattr("dsource.profiling.measure.progress._REFRESH", 0.01)
    said = ""
    with showing_progress(9, is_shown=True) as progress:
        progress.start("Timing steps")
        progress.know(step=8.0, stall=0.25)
        for _ in range(1000):
            said += capsys.readouterr().err
            if "25%" in said:
                break
            time.sleep(0.01)
    assert "So far: step 8 s, stall about 25%." in said


@pytest.mark.parametrize(("wait", "step"), [(0.2, 0.1), (0.05, 0.1)])
def test_a_queued_step_overlaps_the_next_wait_even_in_a_short_block(wait, step):
    now = device_free_at = 0.0

    def batches():
        nonlocal now
        while True:
            now += wait
            yield None

    def dispatch(batch):
        nonlocal device_free_at
        device_free_at = max(now, device_free_at) + step
        return 0.0

    def synchronize():
        nonlocal now
        now = max(now, device_free_at)

    feed = Feed(batches(), lambda: now)
    feed.next()
    block = time_block(feed, 0, dispatch, synchronize, min_steps=2)
    assert sum(block.steps) == pytest.approx(2 * max(wait, step))
