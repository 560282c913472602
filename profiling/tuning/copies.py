"""Datasets made from a plan: the one that the user gets, and throwaway ones to read."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import can_rebuild, rebuild, restarted
from dsource.profiling.tfdata.state import is_seeded_shuffle
from dsource.profiling.tuning.facts import is_finished_file_cache, is_sealed, skips_errors_after
from dsource.profiling.tuning.plan import Step

_PINNED_SEED = 1


def deliverable(plan: Step) -> tf.data.Dataset:
    """The plan as a dataset with empty caches, whose seeded shuffles start at their first epoch."""
    return _copy(plan, lambda step: step.dataset if is_sealed(step) else None, lambda step: {})


def hidden_store(plan: Step) -> Step | None:
    """A cache or snapshot that even a copy would fill, because the copy must share it."""
    shared = [hidden for step in plan.steps() if not can_rebuild(step) for hidden in step.steps()]
    return next((s for s in shared if s.kind in ("cache", "snapshot") and not is_finished_file_cache(s)), None)


class Copier:
    """Makes copies that can be read without touching the user's caches, cache files or shuffle seeds."""

    def __init__(self, folder: Path, original: Step) -> None:
        self._folder = folder
        self._may_fail = {step.key for step in original.steps() if skips_errors_after(original, step)}

    def __call__(
        self, plan: Step, stand_ins: Mapping[Step, tf.data.Dataset] | None = None, *, pinned: bool = False
    ) -> tf.data.Dataset:
        """With `pinned`, all copies of a plan shuffle alike and keep their order."""

        def shared(step: Step) -> tf.data.Dataset | None:
            if stand_ins and step in stand_ins:
                return stand_ins[step]
            return step.dataset if not can_rebuild(step) or is_finished_file_cache(step) else None

        def changes(step: Step) -> dict[str, Any]:
            if step.kind == "cache":
                return {"filename": self.cache_name(step)}
            if pinned and step.kind == "shuffle" and not is_seeded_shuffle(step):
                return {"seed": _PINNED_SEED}
            return {"deterministic": True} if pinned and "num_parallel_calls" in step.arguments else {}

        return _copy(plan, shared, changes)

    def part(
        self, step: Step, stand_ins: Mapping[Step, tf.data.Dataset] | None = None, *, pinned: bool = False
    ) -> tf.data.Dataset:
        """A copy up to `step`, which skips the errors that the whole pipeline would skip later."""
        dataset = self(step, stand_ins, pinned=pinned)
        latest = next((earlier for earlier in step.chain() if not earlier.added), step)
        return dataset.ignore_errors() if latest.key in self._may_fail else dataset

    def cache_name(self, cache: Step) -> str:
        return str(Path(tempfile.mkdtemp(dir=self._folder), "cache")) if cache.arguments["filename"] else ""


def _reseeds_each_epoch(step: Step) -> bool:
    """Whether it is a seeded `Dataset.random` that moves on with each read, as `sample_from_datasets` may hold."""
    node = step.node
    return step.kind == "random" and bool(node._rerandomize) and bool(node._seed != 0 or node._seed2 != 0)


def _copy(
    plan: Step, shared: Callable[[Step], tf.data.Dataset | None], changes: Callable[[Step], dict[str, Any]]
) -> tf.data.Dataset:
    made: dict[Step, tf.data.Dataset] = {}

    def make(step: Step) -> tf.data.Dataset:
        if step not in made:
            dataset = shared(step)
            if dataset is step.dataset and _reseeds_each_epoch(step):
                dataset = restarted(step)
            made[step] = rebuild(step, list(map(make, step.inputs)), **changes(step)) if dataset is None else dataset
        return made[step]

    return make(plan)
