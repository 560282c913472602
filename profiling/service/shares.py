"""Dividing an epoch into shares that together hold each example once.

The service's own dynamic sharding cannot promise that: each worker would apply `take`, `skip` and `batch` to its own
part, the sides of a `zip` would drift apart, a seeded shuffle would repeat every epoch, and the first worker to fill a
shuffle buffer would take all the work. So a share is the whole pipeline, rebuilt over every n-th element of its source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import can_rebuild, rebuild, transform
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.service.servable import is_fresh_shuffle, length_of, order_refusal, unrepeatable_stage

BATCHES = frozenset({"batch", "padded_batch"})
# A worker keeps nothing between epochs, and the other two are applied to the whole.
LEFT_OUT = frozenset({"cache", "with_options", "assert_cardinality"})
_IN_ORDER = LEFT_OUT | {"map", "prefetch"}
_ONE_FOR_ONE = _IN_ORDER | {"shuffle"}
_EXPANDING = frozenset({"flat_map", "interleave", "unbatch", "repeat"})
_DIVISIBLE = _ONE_FOR_ONE | _EXPANDING | BATCHES | {"filter", "ignore_errors", "concatenate"}

Pick = Callable[[tf.data.Dataset], tf.data.Dataset]


@dataclass(frozen=True)
class Shares:
    count: int

    def divides(self, stage: Stage) -> bool:
        """Whether the stage can run on each share of its input. If not, its output is what gets divided."""
        if stage.kind not in _DIVISIBLE:
            return False
        # One file cannot be dealt to four workers, but its records can.
        too_few = stage.kind in _EXPANDING and 0 <= length_of(stage.inputs[0]) < self.count
        return not (too_few and unrepeatable_stage(stage) is None)

    def fills(self, batch: Stage) -> bool:
        """Whether the shares can be sized so that together they make just the batches that one process would."""
        stage = batch.inputs[0]
        while self.divides(stage):
            if stage.kind not in _ONE_FOR_ONE:
                return False
            stage = stage.inputs[0]
        return length_of(stage) != tf.data.UNKNOWN_CARDINALITY

    def build(self, stage: Stage, index: tf.Tensor, multiple: int = 1) -> tf.data.Dataset:
        """Share number `index`. All shares but one hold a multiple of `multiple` elements."""
        if not self.divides(stage):
            return _picked(stage, self._pick(index, length_of(stage), multiple), stage)
        if stage.kind in BATCHES:
            multiple = stage.arguments["batch_size"] if self.fills(stage) else 1
        inputs = [self.build(feeder, index, multiple) for feeder in stage.inputs]
        if is_fresh_shuffle(stage):
            # A worker builds the graph anew for each epoch, so any seed in it would give the same order again.
            return rebuild(stage, inputs, seed=_unseeded_number())
        if stage.kind in BATCHES and not self.fills(stage):
            return rebuild(stage, inputs, drop_remainder=False)
        if stage.kind == "repeat" and is_endless(stage):
            return inputs[0]  # The reader repeats whole epochs.
        return _copy(stage, inputs)

    def _pick(self, index: tf.Tensor, length: int, multiple: int) -> Pick:
        if length < 0 or multiple == 1:
            return lambda dataset: dataset.shard(self.count, index)
        # Dealt one by one while that makes whole batches, so that data sorted by class is spread evenly.
        dealt = length - length % (self.count * multiple)
        return lambda dataset: (
            dataset.take(dealt)
            .shard(self.count, index)
            .concatenate(dataset.take(length).skip(dealt + index * multiple).take(multiple))
        )


def is_endless(stage: Stage) -> bool:
    return length_of(stage) == tf.data.INFINITE_CARDINALITY


def _picked(stage: Stage, pick: Pick, ordered_by: Stage) -> tf.data.Dataset:
    """The elements that `pick` chooses by position. It moves ahead of maps, so that only those are computed."""
    count = stage.arguments.get("count")
    if stage.kind == "take":
        return _picked(stage.inputs[0], lambda dataset: pick(dataset.take(count)), stage)
    if stage.kind == "skip":
        return _picked(stage.inputs[0], lambda dataset: pick(dataset.skip(count)), stage)
    if stage.kind == "zip":
        return rebuild(stage, [_picked(feeder, pick, stage) for feeder in stage.inputs])
    if stage.kind in _IN_ORDER:
        return _copy(stage, [_picked(stage.inputs[0], pick, ordered_by)], deterministic=True)
    if culprit := unrepeatable_stage(stage):
        raise order_refusal(ordered_by, culprit)
    return pick(without_caches(stage, in_order=True))


def without_caches(root: Stage, *, in_order: bool = False) -> tf.data.Dataset:
    """With `in_order`, parallel stages also keep their order, so that every worker sees the same one."""

    def edit(stage: Stage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage.kind == "cache":
            return inputs[0]
        if in_order and "num_parallel_calls" in stage.arguments and can_rebuild(stage):
            return rebuild(stage, inputs, deterministic=True)
        is_unchanged = all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
        return None if is_unchanged else rebuild(stage, inputs)

    return transform(root, edit)


def _copy(stage: Stage, inputs: list[tf.data.Dataset], **map_options: Any) -> tf.data.Dataset:
    if stage.kind in LEFT_OUT:
        return inputs[0]
    if stage.kind == "map" and stage.function:
        if "num_parallel_calls" in stage.arguments:
            return rebuild(stage, inputs, **map_options)
        if not stage.function.concrete.function_def.signature.is_stateful:
            # tf.data does this by itself, but not to a dataset that is built inside a function, as a share is.
            return rebuild(stage, inputs, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    if stage.kind == "interleave" and stage.function and not can_rebuild(stage):
        readers = stage.arguments["cycle_length"]  # TFRecordDataset(num_parallel_reads=n) and its kin
        return inputs[0].interleave(stage.function.python, cycle_length=readers, num_parallel_calls=readers)
    return rebuild(stage, inputs)


def _unseeded_number() -> tf.Tensor:
    """The raw op, because `tf.random` would apply the global seed."""
    low, high = tf.constant(1, tf.int64), tf.constant(2**31 - 1, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=low, maxval=high, seed=0, seed2=0)
