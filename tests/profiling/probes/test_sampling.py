import functools
import itertools
import sys
import types

import pytest

from dsource.profiling.probes import sampling
from dsource.usercode import Line


def test_a_line_that_keeps_pythons_lock_counts_for_its_time_and_not_its_samples(monkeypatch):
    keeps_lock, releases_it = Line(__file__, 1), Line(__file__, 2)
    gaps = itertools.cycle([7, 1, 1, 1])
    clock = itertools.accumulate(gaps, initial=0)
    lines = itertools.cycle([keeps_lock, releases_it, releases_it, releases_it])
    monkeypatch.setattr(sampling, "time", types.SimpleNamespace(perf_counter=clock.__next__, sleep=id))
    monkeypatch.setattr(sampling, "other_frames", lambda: {1: None})
    monkeypatch.setattr(sampling, "user_line", lambda frame: next(lines))
    parts = sampling.hot_lines(lambda: [1], 100)
    assert [(part.line, part.share) for part in parts] == [(1, pytest.approx(0.7)), (2, pytest.approx(0.3))]


def test_the_clock_charges_the_innermost_line_of_the_users_also_in_a_generator(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(sampling, "time", types.SimpleNamespace(perf_counter=functools.partial(now.__getitem__, 0)))

    def load():
        now[0] += 6  # load

    def rows():
        while True:
            load()
            yield
            now[0] += 3  # resumed

    clock, generator, tracer = sampling.LineClock(), rows(), sys.gettrace()
    next(generator)
    with clock.timing():
        next(generator)
        now[0] += 1
    shares = {part.name.rpartition("# ")[2]: part.share for part in sampling.line_parts(clock.spent)}
    assert shares == {"load": 0.6, "resumed": 0.3}
    assert sys.gettrace() is tracer
