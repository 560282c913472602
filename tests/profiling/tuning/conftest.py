import contextlib

import pytest

from dsource.inputs import open_inputs
from dsource.profiling.tuning.reader import Reader, as_arrays, differing_components
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Timing
from dsource.profiling.tuning.tfdata.plan import deliverable
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.search import DatasetSearch
from dsource.profiling.tuning.tfdata.timing import Timer


class Bench:
    """Rewrites without timings: every stage is taken to matter."""

    @contextlib.contextmanager
    def search(self, build, **settings):
        settings = Settings(**{"epochs": 3, "memory_budget": 1e9} | settings)
        with open_inputs(build, timeout=600) as inputs:
            yield DatasetSearch(Reader(inputs), settings, None)

    def proposals(self, rewrite, build, **settings):
        with self.search(build, **settings) as search:
            openings = REWRITES[rewrite](search.original, search.situation)
            return [proposal for _, variants in openings for proposal in variants]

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
        return [stage.kind for stage in plan.stages()]


@pytest.fixture(scope="session")
def bench():
    return Bench()


@pytest.fixture
def fake_times(monkeypatch):
    """Call it with a function from a plan to its milliseconds per batch."""

    def install(cost):
        monkeypatch.setattr(Timer, "time", lambda self, plan, seconds, trainer=None: Timing(cost(plan), 0.0))
        monkeypatch.setattr(DatasetSearch, "measure_stages", lambda self: None)

    return install
