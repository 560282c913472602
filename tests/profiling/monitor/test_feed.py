"""The arithmetic, on a fake clock and a fake device."""

import math

import pytest

from dsource.profiling.monitor.feed import Feed, TensorFlowFeed
from dsource.profiling.monitor.ledger import Ledger, find_contention, find_slow_start
from dsource.profiling.monitor.overlap import Overlap


class Machine:
    """A clock, and a device that runs steps in order while the host goes on."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def clock(self):
        return self.now

    def is_ready(self):
        return self.now >= self.busy_until

    def block_until_ready(self):
        self.now = max(self.now, self.busy_until)


class SlowStepsAreTraced:
    def was_traced(self, batch, work, usual_work):
        return work > 100


def run_epoch(waits, works, *, asynchronous=False, known_length=True):
    machine = Machine()
    overlap = Overlap(lambda: machine, machine.clock) if asynchronous else None
    feed = Feed(SlowStepsAreTraced(), overlap, machine.clock)

    def batches():
        for wait in waits:
            machine.now += wait
            yield "batch"

    source = batches()
    steps = ((step, step, source) for step in range(len(waits) + (not known_length)))
    for step, _, iterator in feed.epoch(steps):
        if next(iterator, None) is None:
            break
        machine.busy_until = max(machine.now, machine.busy_until) + works[step]
        if not asynchronous:
            machine.block_until_ready()
    return feed.ledger.close(0)


@pytest.mark.parametrize("known_length", [True, False])
def test_the_fraction_is_waiting_over_all_the_time(known_length):
    epoch = run_epoch([3] * 10, [1] * 10, known_length=known_length)
    assert (epoch.steps, epoch.waiting_seconds, epoch.stall_fraction) == (10, 30, 0.75)


def test_slow_steps_are_not_waiting():
    assert run_epoch([0] * 10, [50] * 10).stall_fraction == 0


def test_traced_steps_count_as_usual_ones():
    epoch = run_epoch([3] * 10, [501, 1, 1, 301, 1, 1, 1, 1, 1, 1])
    assert (epoch.stall_fraction, epoch.tracing_seconds, epoch.retraces) == (0.75, 800, 1)


def test_an_epoch_of_only_traced_steps_has_no_fraction():
    assert math.isnan(run_epoch([3], [500]).stall_fraction)


@pytest.mark.parametrize(("wait", "expected"), [(1, 0), (3.9, 0), (5, 0.2), (8, 0.5), (40, 0.9)])
def test_waiting_while_the_device_computes_is_no_stall(wait, expected):
    epoch = run_epoch([wait] * 400, [4] * 400, asynchronous=True)
    assert epoch.stall_fraction == pytest.approx(expected, abs=0.01)


def test_queued_steps_hide_part_of_a_hiccup():
    waits = ([0] * 9 + [76]) * 40
    # While the host waits 76, the device works off ten steps of 4.
    assert run_epoch(waits, [4] * 400, asynchronous=True).stall_fraction == pytest.approx(36 / 76, abs=0.01)


@pytest.mark.parametrize(
    ("first_wait", "other_waits", "steps", "is_first", "found"),
    [
        (3.0, 0.0, 100, False, True),
        (0.5, 0.0, 100, True, False),
        (0.5, 0.5, 10, False, False),
        (3.0, 0.0, 100_000, False, False),
    ],
    ids=["slow start", "building the pipeline", "always slow", "a long epoch"],
)
def test_a_start_is_slow_only_if_it_stands_out_and_matters(first_wait, other_waits, steps, is_first, found):
    ledger = Ledger()
    for step in range(steps):
        ledger.add_step(other_waits if step else first_wait, 0.01, traced=False)
    assert (find_slow_start(ledger, 1, is_first=is_first) is not None) == found


@pytest.mark.parametrize(("unpacking", "found"), [(0.005, True), (0.0001, False)])
def test_slow_trivial_ops_show_that_the_pipeline_holds_the_lock(unpacking, found):
    class Source(Machine):
        element_spec = None

        def get_next_as_optional(self):
            return self

        def has_value(self):
            return True

        def get_value(self):
            self.now += unpacking
            return "batch"

    source = Source()
    feed = TensorFlowFeed(SlowStepsAreTraced(), source.clock, prepare=lambda spec: None)
    for _, _, iterator in feed.epoch((step, step, source) for step in range(10)):
        assert next(iterator) == "batch"
    assert feed.ledger.waiting == pytest.approx(10 * unpacking)
    assert (find_contention(feed.ledger, 0) is not None) == found


def test_shutting_a_pipeline_down_is_waiting():
    machine = Machine()

    class SlowToClose:
        def __next__(self):
            return "batch"

        def __del__(self):
            machine.now += 7

    def steps():
        source = SlowToClose()
        yield from ((step, step, source) for step in range(3))

    feed = Feed(SlowStepsAreTraced(), None, machine.clock)
    epoch = feed.epoch(steps())
    machine.now += 2
    assert [next(iterator) for _, _, iterator in epoch] == ["batch"] * 3
    assert feed.ledger.start == 9
