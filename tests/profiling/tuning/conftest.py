import contextlib
import math

import pytest

from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.tuning.copies import deliverable
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.rewrites import REWRITES
from dsource.profiling.tuning.samples import as_arrays, differing_components
from dsource.profiling.tuning.session import Session, opened
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.timing import Timer, Timing


class Bench:
    """Rewrites without timings: every step is taken to matter."""

    @contextlib.contextmanager
    def session(self, build, **settings):
        with watch_call_sites():
            dataset = build()
        settings = Settings(**{"epochs": 3, "memory_budget": 1e9} | settings)
        with opened(dataset, settings, Reader(deadline=math.inf, timeout=600)) as session:
            yield session

    def proposals(self, rewrite, build, **settings):
        with self.session(build, **settings) as session:
            openings = REWRITES[rewrite](session.original, session.situation)
            return [proposal for opening in openings for proposal in opening.variants()]

    def sound(self, rewrite, build, **settings):
        """The proposals, each shown to give the elements of the original for two epochs."""
        proposals = self.proposals(rewrite, build, **settings)
        for proposal in proposals:
            self.assert_same(build(), deliverable(proposal.plan))
        return proposals

    def epoch(self, dataset):
        return [as_arrays(element) for element in dataset.take(500)]

    def assert_same(self, original, tuned):
        assert tuned.element_spec == original.element_spec
        for _ in range(2):
            expected, found = self.epoch(original), self.epoch(tuned)
            assert len(expected) == len(found)
            assert not differing_components(expected, found)

    def kinds(self, plan):
        return [step.kind for step in plan.steps()]


@pytest.fixture(scope="session")
def bench():
    return Bench()


@pytest.fixture
def fake_times(monkeypatch):
    """Call it with a function from a plan to its milliseconds per batch."""

    def install(cost):
        monkeypatch.setattr(Timer, "__call__", lambda self, plan, seconds, consume=None: Timing(cost(plan), 0.0))
        monkeypatch.setattr(Session, "measure_stages", lambda self: None)

    return install
