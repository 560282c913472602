"""What reading from a tf.data service needs, and tf.data has no public way to make."""

import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops

# How often the client asks whether the epoch is over. The default would add up to a second to each.
_REFRESH_MS = 25


def distributed(dataset: tf.data.Dataset, address: str) -> tf.data.Dataset:
    """Return the dataset as run by the workers of a dispatcher, which deals out the elements of its source."""
    policy = data_service_ops.ShardingPolicy.DYNAMIC
    options = {"task_refresh_interval_hint_ms": _REFRESH_MS, "compression": None}
    return data_service_ops._distribute(policy, f"grpc://{address}", **options)(dataset)


def empty_optional(spec: tf.OptionalSpec) -> tf.experimental.Optional:
    return tf.experimental.Optional.empty(spec._element_spec)


def slow_counter(microseconds: int) -> tf.data.Dataset:
    """Return an endless count that waits before each number."""
    # Not Dataset.counter(): a stage that runs a function under SleepDataset deadlocks when it is cancelled.
    counter = tf.data.Dataset.range(2**62)
    slowed = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(counter),
        sleep_microseconds=microseconds,
        **counter._flat_structure,
    )
    return tf.data.experimental.from_variant(slowed, counter.element_spec)
