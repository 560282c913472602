"""One search on one Dataset, which is left as it was."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.profiling.probes.costs import costs_of
from dsource.profiling.tuning.copies import Copier, deliverable, hidden_store
from dsource.profiling.tuning.edits import located
from dsource.profiling.tuning.facts import holds_a_draw
from dsource.profiling.tuning.plan import Step, as_plan
from dsource.profiling.tuning.proposal import Situation
from dsource.profiling.tuning.reader import OUT_OF_TIME, OutOfTimeError, Reader
from dsource.profiling.tuning.search import Search
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.sizes import Sizes
from dsource.profiling.tuning.timing import Timer
from dsource.profiling.tuning.trainer import Consume
from dsource.profiling.tuning.verify import Verifier

_COST_SECONDS = 0.5


class Session:
    def __init__(self, dataset: tf.data.Dataset, settings: Settings, reader: Reader, folder: Path) -> None:
        self.dataset, self.reader = dataset, reader
        self.original = as_plan(dataset)
        self.copy = Copier(folder, self.original)
        sizes = Sizes(reader, self.copy)
        self.situation = Situation(settings, sizes)
        self.timer = Timer(reader, self.copy, sizes, settings.epochs)
        self.verifier = Verifier(self.original, reader, self.copy, sizes)
        self.search = Search(self.original, self.situation, self.timer, self.verifier)
        self.can_read = hidden_store(self.original) is None

    def run(self, consume: Consume | None, announce: Callable[[str], object] = str, *, offers: bool = False) -> None:
        self._note_fixed_parts()
        if not self.can_read:
            return
        self.search.consume, self.search.announce = consume, announce
        try:
            announce("Timing the original")
            self.search.timing(self.original)
            self.measure_stages()
            self.search.improve()
            if offers:
                self.search.find_offers()
        except OutOfTimeError:
            self.situation.note(OUT_OF_TIME)

    def measure_stages(self) -> None:
        """Each step's time per batch in a first epoch, with that of the stages inside it, and its cause."""
        never_full: dict[Step, tf.data.Dataset] = {}
        for cache in self.situation.sizes.filling_caches(self.original):
            never_full[cache] = self.copy(cache.inputs[0], never_full).take(-1)
        root = read_pipeline(self.copy(self.original, never_full))
        costs = self.reader.run(lambda pulse: costs_of(root, _COST_SECONDS, pulse))
        for step, stage in zip(self.original.walk(), root.walk(), strict=True):
            assert isinstance(step, Step)
            inside = stage.inner.walk(inner=True) if stage.inner else ()
            if seen := [costs[each] for each in (stage, *inside) if each in costs]:
                self.search.own_ms[step.key] = sum(cost.own_ms for cost in seen)
                self.situation.causes[step.key] = max(seen, key=lambda cost: cost.own_ms).cause

    def tuned_dataset(self) -> tf.data.Dataset:
        if not self.search.wins:
            return self.dataset
        tuned = deliverable(self.search.plan)
        # Such as the `class_names` that Keras' loaders attach.
        vars(tuned).update({name: value for name, value in vars(self.dataset).items() if not name.startswith("_")})
        return tuned

    def _note_fixed_parts(self) -> None:
        if store := hidden_store(self.original):
            self.situation.note(
                f"Nothing was measured, since that would fill {located(store)}, which cannot be copied where it is. "
                "Tune the pipeline without it."
            )
            return
        for step in self.original.steps():
            has_work_before = any(earlier.function for feeder in step.inputs for earlier in feeder.steps())
            if has_work_before and holds_a_draw(step):
                why = "a copy of it would settle on another random outcome, and so change any split made from it"
                self.situation.note(f"Nothing before {located(step)} was changed, since {why}.")
            elif has_work_before and not can_rebuild(step):
                self.situation.note(f"Nothing before {located(step)} was changed, since dsource cannot rebuild it.")


@contextlib.contextmanager
def opened(dataset: tf.data.Dataset, settings: Settings, reader: Reader) -> Iterator[Session]:
    with tempfile.TemporaryDirectory(prefix="dsource-", ignore_cleanup_errors=True) as folder:
        session = Session(dataset, settings, reader, Path(folder))
        try:
            yield session
        finally:
            session.verifier.restore_variables()
