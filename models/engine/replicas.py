"""What a train step needs to give the same result on several replicas as on one. Without a strategy it adds no ops."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dsource.models.engine import sums
from dsource.models.engine.batches import Batch, each, with_blanks
from dsource.models.rules.forms import Size


def replica_count() -> int:
    return tf.distribute.get_replica_context().num_replicas_in_sync


def place_in_global_batch(examples: Size) -> tuple[Size, Size]:
    """How many examples the earlier replicas hold, and how many all of them do."""
    if replica_count() == 1:
        return 0, examples
    context = tf.distribute.get_replica_context()
    replica = tf.cast(context.replica_id_in_sync_group, tf.int32)
    counts = context.all_reduce("SUM", tf.one_hot(replica, replica_count()) * tf.cast(examples, tf.float32))
    counts = tf.cast(counts, tf.int32)
    return tf.reduce_sum(counts[:replica]), tf.reduce_sum(counts)


def with_whole_microbatches(batch: Batch, ids: tf.Tensor) -> tuple[Batch, tf.Tensor]:
    """Exchanges examples until each microbatch lies on one replica, where it can be clipped."""
    if replica_count() == 1:
        return batch, ids
    context = tf.distribute.get_replica_context()
    # Gathering an empty tensor crashes TensorFlow, so each replica adds a blank example that no replica keeps.
    batch, ids = with_blanks(batch, 1), tf.concat([ids, [-1]], 0)
    batch, ids = each(lambda tensor: context.all_gather(tensor, axis=0), (batch, ids))
    replica = tf.cast(context.replica_id_in_sync_group, ids.dtype)
    mine = tf.where((ids >= 0) & (ids % replica_count() == replica))[:, 0]
    return each(lambda tensor: tf.gather(tensor, mine), (batch, ids))


def once_across_replicas(
    change: Callable[[list[sums.Sum]], list[sums.Sum]], totals: list[sums.Sum], variables: Sequence[Any]
) -> list[sums.Sum]:
    """Keeps the change on the first replica only, since the optimizer adds up the replicas' gradients."""
    changed = change(totals)
    if replica_count() == 1:
        return changed
    first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    return [
        None if new is None else tf.where(first, sums.dense(new, variable), sums.dense(old, variable))
        for new, old, variable in zip(changed, totals, variables, strict=True)
    ]


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and strategy.extended._in_multi_worker_mode()
