"""A pipeline with some maps left out, in which an example is recognized despite augmentation or rescaling."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from dsource import nest
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.forecast import unbuffered
from dsource.profiling.audit.harmless import HarmlessCopy
from dsource.profiling.tfdata import randomness

# These choose and order elements without looking at them.
_BLIND = (*tree.ONE_FOR_ONE, *tree.BATCHES, *tree.SPLITS, "repeat", "zip", "concatenate", "sample_from_datasets")
_SHORT_TEXT = 32


class NoViewError(Exception):
    """A later stage needs what a map that was left out makes."""


def without_maps(stage: Stage, left_out: Collection[Stage], copy: HarmlessCopy) -> tf.data.Dataset:
    """Later maps stay as long as their input keeps its spec."""
    if not any(other in left_out for other in stage.walk()):
        return copy.datasets[stage]
    inputs = [without_maps(feeder, left_out, copy) for feeder in stage.inputs]
    reshaped = any(new.element_spec != old.dataset.element_spec for new, old in zip(inputs, stage.inputs, strict=True))
    if stage.kind == "map" and (stage in left_out or reshaped):
        return inputs[0]
    if reshaped and stage.kind not in _BLIND:
        raise NoViewError
    if reshaped and stage.kind in tree.BATCHES:
        fixed = all(spec.shape.is_fully_defined() for spec in nest.flatten(inputs[0].element_spec))
        batch = inputs[0].batch if fixed else inputs[0].ragged_batch
        return batch(stage.arguments["batch_size"], stage.arguments.get("drop_remainder", False))
    if stage.kind == "cache" and stage.arguments.get("filename") and stage not in copy.changes:
        raise NoViewError  # It would answer from its files.
    return copy.copy(stage, inputs)


def example_part(view: tf.data.Dataset) -> tf.data.Dataset:
    """The example alone, where it is paired with a seed or an index as in `((x, y), seed)`."""
    spec = view.element_spec
    nested = [isinstance(part, tuple) for part in spec] if isinstance(spec, tuple) else []
    if sorted(nested) != [False, True] or not nest.flatten(spec[nested.index(False)])[0].dtype.is_integer:
        return view
    return view.map(tf.autograph.experimental.do_not_convert(lambda *parts: parts[nested.index(True)]))


def pinned(root: Stage) -> set[Stage]:
    """The stages before a shuffle that fixes a split in a way that a copy would not repeat."""
    found: set[Stage] = set()
    for split in tree.stages(root, *tree.SPLITS):
        for shuffle in ordering.shuffles(split):
            freezer = ordering.freezer(root, shuffle)
            if freezer and (freezer is not shuffle or not shuffle.arguments.get("seed")):
                found.update(shuffle.walk())
    return found


def removable_maps(stage: Stage) -> list[Stage]:
    """The maps that come after the examples have their content, and after every stage that looks at them."""
    if stage.kind not in _BLIND or "RandomShuffle" in randomness.stateful_draws(stage):
        return []
    before = [found for feeder in tree.data_inputs(stage) for found in removable_maps(feeder)]
    return [*before, stage] if stage.kind == "map" and (before or has_content(stage.inputs[0])) else before


def has_content(stage: Stage) -> bool:
    """Whether equal elements here mean the same example. Indices and bare file names do not: each split has its own."""
    specs = [spec for spec in nest.flatten(stage.dataset.element_spec) if hasattr(spec, "dtype")]
    batch_axes = 1 if tree.batching(stage) else 0
    if len(specs) >= 4 or any(spec.dtype != tf.string and (spec.shape.rank or 0) > batch_axes for spec in specs):
        return True
    if not any(spec.dtype == tf.string for spec in specs):
        return False
    for element in itertools.islice(unbuffered(stage) or (), 4):
        texts: list[Any] = [leaf for leaf in tf.nest.flatten(element, True) if leaf.dtype == tf.string]
        for text in (value for leaf in texts for value in tf.reshape(leaf, [-1]).numpy()[:4]):
            if len(text) > _SHORT_TEXT or b" " in text or b"\0" in text or os.path.exists(text):  # noqa: PTH110
                return True
    return False
