"""A mode's tf.data pipeline, and the experiments that checks may run on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import OpaqueStageError, rebuild
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.profiling.audit import augmentation, tree, views
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.forecast import Forecaster, unbuffered
from dsource.profiling.audit.harmless import HarmlessCopy, UnreadableError
from dsource.profiling.audit.reader import Reader
from dsource.profiling.tfdata import randomness

_PAIRS, _BATCHED_PAIRS = 256, 48
# An experiment builds a pipeline that the user never wrote, so its failure is no fault of theirs.
_EXPERIMENT_FAILED = (views.NoViewError, OpaqueStageError, tf.errors.OpError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Variation:
    """What a map did when it was given each of `tried` elements twice."""

    changed: int
    tried: int


@dataclass(frozen=True)
class View:
    dataset: tf.data.Dataset
    epochs: list[Epoch]
    before: Stage  # the first map that is left out
    has_content: bool  # otherwise its examples are only indices or names


class Pipeline:
    copy: HarmlessCopy  # set by `prepare`

    def __init__(self, dataset: tf.data.Dataset, reader: Reader) -> None:
        self.root = read_pipeline(dataset)
        self.reader = reader
        self.forecaster = Forecaster(reader.pulse, reader.duration)
        # Before any data flows, as a prefetching thread could use the generators that this watches.
        self.baked = augmentation.draws_when_traced(self.root)
        # Before any experiment builds on them.
        caches = tree.stages(self.root, "cache")
        self.shared_caches = [cache for cache in caches if tree.has_other_readers(self.root, cache)]

    def prepare(self, shared: dict[int, Any]) -> tf.data.Dataset:
        """The harmless copy to read. Raises UnreadableError if there is none."""
        self.copy = HarmlessCopy(self.root, self.reader, self.forecaster, shared)
        return self.copy.datasets[self.root]

    def read_at(self, stage: Stage, most: int | None = None) -> Epoch | None:
        """One pass over what `stage` yields."""
        return self._read_like(stage, self.copy.datasets.get(stage), most)

    def read_unshuffled(self, stage: Stage) -> Epoch | None:
        return self._read_like(stage, unbuffered(stage), None)

    @functools.cached_property
    def varying(self) -> dict[Stage, Variation | None]:
        """The maps that augment afresh on each call. Those that could not be tried, but have the ops, map to None."""
        found: dict[Stage, Variation | None] = {}
        own = set(self.root.walk()) if hasattr(self, "copy") else set()
        for stage in augmentation.maps(self.root):
            draws = augmentation.augments(stage)
            variation = self._try_twice(stage) if stage in own and (draws or randomness.runs_python(stage)) else None
            if variation.changed if variation else draws:
                found[stage] = variation
        return found

    def plain_view(self, read: Callable[[Any], list[Epoch]]) -> View | None:
        """The pipeline without its augmentation."""
        random = {*self.varying, *self.baked}
        found = [s for s in tree.stages(self.root, "map") if s in random or augmentation.augments_from_seed(s)]
        return self._view(found, read)

    def raw_view(self, read: Callable[[Any], list[Epoch]]) -> View | None:
        """The examples as early as they can be told apart."""
        return self._view(views.removable_maps(self.root), read)

    def _read_like(self, stage: Stage, dataset: tf.data.Dataset | None, most: int | None) -> Epoch | None:
        try:
            return dataset and self.reader.read(dataset, batched=tree.batching(stage) is not None, most=most)
        except _EXPERIMENT_FAILED:
            return None

    def _view(self, maps: Collection[Stage], read: Callable[[Any], list[Epoch]]) -> View | None:
        pinned = views.pinned(self.root)
        left_out = [stage for stage in maps if stage not in pinned]
        if not left_out:
            return None
        try:
            dataset = self.copy.of_view(views.example_part(views.without_maps(self.root, left_out, self.copy)))
            return View(dataset, read(dataset), left_out[0], views.has_content(left_out[0].inputs[0]))
        except (UnreadableError, *_EXPERIMENT_FAILED):
            return None

    def _try_twice(self, stage: Stage) -> Variation | None:
        feeder = stage.inputs[0]
        sample = unbuffered(feeder) or self.copy.datasets[feeder]
        sample = tf.data.Dataset.zip((sample.take(_BATCHED_PAIRS if tree.batching(feeder) else _PAIRS),))
        try:
            twice = tf.autograph.experimental.do_not_convert(lambda one: tf.data.Dataset.from_tensors(one).repeat(2))
            seen = self.reader.read(rebuild(stage, [sample.flat_map(twice)]), batched=False)
        except _EXPERIMENT_FAILED:
            return None
        pairs = seen.count // 2

        def changed(values: np.ndarray) -> int:
            return int(np.sum(values[0 : 2 * pairs : 2] != values[1 : 2 * pairs : 2]))

        # Python that returns another label for the same input chooses or makes up examples; it does not augment them.
        if randomness.runs_python(stage) and any(changed(label["low"]) for label in seen.of_role("labels")):
            return Variation(0, pairs)
        return Variation(changed(seen.keys), pairs) if pairs else None
