"""A Dataset as it is, to be sampled and timed in the process that proves a patch."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from dsource.pipeline.tfdata.loader import TfLoader
from dsource.profiling.tuning.observations import Observation, observe
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Timing, Trainer
from dsource.profiling.tuning.tfdata.copies import PlanCopier, PlanSizes
from dsource.profiling.tuning.tfdata.plan import as_plan
from dsource.profiling.tuning.tfdata.timing import Timer


class DatasetSubject:
    def __init__(self, reader: Reader, settings: Settings) -> None:
        loader = reader.inputs.loader
        assert isinstance(loader, TfLoader)
        self._reader, self._plan = reader, as_plan(loader.root)
        self._copy = PlanCopier(loader.copier, self._plan)
        self._timer = Timer(reader, self._copy, PlanSizes(self._copy, reader), settings)

    def observe(self, count: int | None) -> Observation:
        options = tf.data.Options()
        # Fused, the two draw another order, and a map that moves may bring them together.
        options.experimental_optimization.shuffle_and_repeat_fusion = False

        @contextlib.contextmanager
        def open_copy(fixes_draws: bool) -> Iterator[tf.data.Dataset]:
            with self._copy.to_compare(self._plan, {}, fixes_draws) as dataset:
                yield dataset.with_options(options)

        return observe(self._reader, open_copy, self._plan.stated_length, count)

    def settle_order(self, given: list[object] | None) -> list[object]:
        return []  # Its shuffles are pinned.

    def present(self) -> set[tuple[str, object]]:
        arguments = (stage.arguments for stage in self._plan.walk(inner=True))
        return {(name, value) for each in arguments for name, value in each.items() if isinstance(value, int)}

    def time(self, seconds: float, trainer: Trainer | None) -> Timing:
        return self._timer.time(self._plan, seconds, trainer)
