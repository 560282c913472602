"""Rehearsals on a made-up clock. A script calls `spend(seconds)`, which moves it and is sampled exactly once."""

import sys
import textwrap
from types import ModuleType, SimpleNamespace

import pytest
from greenlet import getcurrent, greenlet

from dsource.profiling.rehearsal.account import account_of, is_length_known, what_was_not_seen
from dsource.profiling.rehearsal.instrument import compile_with_hooks
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.pacing import Plan
from dsource.profiling.rehearsal.record import Sample
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.sampler import Sampler
from dsource.profiling.rehearsal.watching import watching
from dsource.usercode import frames_from

START = """\
import itertools
import numpy as np
from tqdm import tqdm
def batches(count, seconds=0.0):
    for _ in range(count):
        spend(seconds)  # read
        yield np.ones((8, 2), "float32"), np.arange(8)
def step(*batch):
    optax.apply_updates(batch)
"""
_suspended = []


class Host:
    def before_training(self, weights, *, is_outermost):
        pass

    def before_reading(self, data):
        pass

    def begin_training(self):
        pass

    def later_code(self):
        return ""

    def suspend(self):
        _suspended.append(getcurrent())
        getcurrent().parent.switch()


@pytest.fixture
def rehearse(tmp_path_factory, monkeypatch):
    """Give a function that rehearses a script. Its step is a stand-in for optax's, unless it imports a framework."""
    monkeypatch.setattr(Sampler, "start", lambda self: None)
    monkeypatch.setattr(Sampler, "set_fine", lambda self, is_fine: None)
    optax = ModuleType("optax")
    monkeypatch.setitem(sys.modules, "optax", optax)

    def run(script, seconds=7.0, **plan):
        text, now = START + textwrap.dedent(script), [0.0]
        path = tmp_path_factory.mktemp("script") / "t.py"
        path.write_text(text)
        rehearsal = Rehearsal(Plan(seconds, **plan), Host(), clock=lambda: now[0])
        optax.apply_updates = lambda _: spend(0.04)

        def spend(seconds):
            now[0] += seconds
            frames = list(frames_from(sys._getframe(1)))[::-1]
            sample = Sample(tuple(f.f_code for f in frames), tuple(f.f_lasti for f in frames), seconds, False)
            sample = sample._replace(is_device_busy=rehearsal.queued.is_running())
            rehearsal.timeline.current.samples.append(sample)

        namespace = {"spend": spend, "optax": optax, "now": lambda: now[0], "__name__": "script"}
        with watching(rehearsal):
            greenlet(exec).switch(compile_with_hooks(text, str(path)), namespace)
        outcome = Outcome(rehearsal)
        rows = account_of(outcome, {})
        parts = {
            row.part: sum(other.seconds or other.share for other in rows if other.part == row.part) for row in rows
        }
        return SimpleNamespace(
            outcome=outcome,
            rows=rows,
            parts=parts,
            total=outcome.forecast.seconds() if is_length_known(outcome) else None,
            spent=now[0],
            notes=" ".join(what_was_not_seen(outcome)),
            variables=namespace,
            line_of=lambda mark: text.split(mark)[0].count("\n") + 1,
        )

    return run
