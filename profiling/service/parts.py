"""Cutting an epoch into parts that together hold each example once.

The service's own dynamic sharding cannot promise that: each worker would apply `take`, `skip` and `batch` to its own
part, the sides of a `zip` would drift apart, a seeded shuffle would repeat every epoch, and the first worker to fill a
shuffle buffer would take all the work. So a part is the whole pipeline, rebuilt over every n-th element of its source.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.explain import source_line
from dsource.pipeline.kinds import Holds, Yields
from dsource.pipeline.lengths import finite_length, is_endless
from dsource.pipeline.randomness import is_same_in_every_process, reshuffles
from dsource.pipeline.stage import Stage
from dsource.pipeline.tfdata.rebuild import can_rebuild, rebuild
from dsource.pipeline.tfdata.stage import TfStage
from dsource.usercode import library_of

Pick = Callable[[tf.data.Dataset], tf.data.Dataset]


@dataclass(frozen=True)
class Parts:
    count: int

    def divides(self, stage: Stage) -> bool:
        """Return whether the stage can run on each part of its input. If not, its output is what gets divided."""
        traits = stage.traits
        if traits.batches:
            return not traits.reads_values
        if traits.yields in (Yields.PARTS, Yields.REPEATS) and not _unrepeatable_stage(stage):
            # One file cannot be dealt to four workers, but its records can.
            length = finite_length(stage.inputs[0])
            return length is None or length >= self.count
        return traits.treats_elements_apart

    def fills(self, batch: Stage) -> bool:
        """Return whether the parts can be sized so that together they make just the batches that one process would."""
        stage = batch.inputs[0]
        while self.divides(stage):
            if not stage.traits.is_one_for_one:
                return False
            stage = stage.inputs[0]
        return stage.stated_length is not None

    def build(self, stage: TfStage, index: tf.Tensor, multiple: int = 1) -> tf.data.Dataset:
        """Return part number `index`. All parts but one hold a multiple of `multiple` elements."""
        if not self.divides(stage):
            return _picked(stage, self._pick(index, finite_length(stage), multiple), stage)
        if stage.traits.batches and not self.fills(stage):
            return rebuild(stage, [self.build(stage.inputs[0], index)], drop_remainder=False)
        if stage.traits.batches:
            multiple = stage.arguments["batch_size"]
        inputs = [self.build(feeder, index, multiple) for feeder in stage.inputs]
        if reshuffles(stage):
            # A worker builds the graph anew for each epoch, so any seed in it would give the same order again.
            return rebuild(stage, inputs, seed=_unseeded_number())
        if repeats_forever(stage):
            return inputs[0]  # The reader repeats whole epochs.
        return _for_worker(stage, inputs)

    def _pick(self, index: tf.Tensor, length: int | None, multiple: int) -> Pick:
        if length is None or multiple == 1:
            return lambda dataset: dataset.shard(self.count, index)
        # Dealt one by one while that makes whole batches, so that data sorted by class is spread evenly.
        dealt = length - length % (self.count * multiple)

        def pick(dataset: tf.data.Dataset) -> tf.data.Dataset:
            last_batch = dataset.take(length).skip(dealt + index * multiple).take(multiple)
            return dataset.take(dealt).shard(self.count, index).concatenate(last_batch)

        return pick


def repeats_forever(stage: Stage) -> bool:
    return stage.traits.yields is Yields.REPEATS and is_endless(stage)


def without_stores(stage: TfStage, *, in_order: bool = False) -> tf.data.Dataset:
    """Return the pipeline without caches and snapshots. `in_order` makes parallel stages keep their order."""
    inputs = [without_stores(feeder, in_order=in_order) for feeder in stage.inputs]
    if stage.traits.stores:
        return inputs[0]
    if in_order and "num_parallel_calls" in stage.arguments and can_rebuild(stage):
        return rebuild(stage, inputs, deterministic=True)
    if all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True)):
        return stage.dataset
    return rebuild(stage, inputs)


def refusal(stage: Stage, cause: str, fix: str) -> DsourceError:
    message = f"The tf.data service cannot run this pipeline: its `{stage.called}` {cause}. {fix}"
    if stage.site and library_of(stage.site.file) is None and source_line(stage.site.file, stage.site.line):
        message += stage.quoted_line()
    return DsourceError(message)


def _picked(stage: TfStage, pick: Pick, ordered_by: Stage) -> tf.data.Dataset:
    """Return the elements that `pick` chooses by position. It moves ahead of maps, so that only those are computed."""
    traits, count = stage.traits, stage.arguments.get("count")
    if traits.yields is Yields.FIRST:
        return _picked(stage.inputs[0], lambda dataset: pick(dataset.take(count)), stage)
    if traits.yields is Yields.ALL_BUT_FIRST:
        return _picked(stage.inputs[0], lambda dataset: pick(dataset.skip(count)), stage)
    if traits.yields is Yields.SHORTEST:
        return rebuild(stage, [_picked(feeder, pick, stage) for feeder in stage.inputs])
    if traits.is_one_for_one and not traits.is_random:
        return _for_worker(stage, [_picked(stage.inputs[0], pick, ordered_by)], deterministic=True)
    culprit = _unrepeatable_stage(stage)
    if culprit is None:
        return pick(without_stores(stage, in_order=True))
    fix = f"Draw its random numbers after the `{ordered_by.kind}`."
    if culprit.kind == "shuffle":
        fix = f"Shuffle after the `{ordered_by.kind}`, or give the shuffle a seed and reshuffle_each_iteration=False."
    elif culprit.kind == "random":
        fix = "Draw random numbers inside a map, and mix data sets with concatenate and shuffle."
    cause = f"needs the same elements in the same order on every worker, which `{culprit.kind}` does not give"
    raise refusal(ordered_by, cause, fix)


def _unrepeatable_stage(root: Stage) -> Stage | None:
    return next((stage for stage in root.walk() if not is_same_in_every_process(stage)), None)


def _for_worker(stage: TfStage, inputs: list[tf.data.Dataset], **map_options: bool) -> tf.data.Dataset:
    # A worker keeps nothing between epochs. Options and a stated length are applied to the whole.
    if stage.traits.stores or (stage.traits.is_transparent and stage.traits.holds is Holds.NOTHING):
        return inputs[0]
    if stage.kind == "map" and stage.function:
        if "num_parallel_calls" in stage.arguments:
            return rebuild(stage, inputs, **map_options)
        if not stage.function.stateful_ops:
            # tf.data does this by itself, but not to a dataset that is built inside a function, as a part is.
            return rebuild(stage, inputs, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    if stage.kind == "interleave" and stage.function and not can_rebuild(stage):
        readers = stage.arguments["cycle_length"]  # TFRecordDataset(num_parallel_reads=n) and its kin
        return inputs[0].interleave(stage.function.python, cycle_length=readers, num_parallel_calls=readers)
    return rebuild(stage, inputs)


def _unseeded_number() -> tf.Tensor:
    """Return a draw of the raw op, because `tf.random` would apply the global seed."""
    low, high = tf.constant(1, tf.int64), tf.constant(2**31 - 1, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=low, maxval=high, seed=0, seed2=0)
