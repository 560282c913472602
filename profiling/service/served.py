"""Reading a Dataset from the workers of a tf.data service: a whole epoch, or an error."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.profiling.service.division import Division
from dsource.profiling.service.health import SHORT_EPOCH, Service

# Each message is (kind, number, optional element). A share's end carries the number of elements that it sent.
_ELEMENT, _SHARE_END, _EPOCH_END, _TICK = range(4)
_TICK_MICROSECONDS = 20_000  # The end of an epoch waits for up to three.
# How often the client asks whether the epoch is over. The default would add up to a second to each.
_REFRESH_MS = 25

_plain = tf.autograph.experimental.do_not_convert


class ServiceReader:
    """Makes Datasets that read from one service, and that raise instead of waiting once it has lost a server."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def __call__(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        count = len(self._service.workers)
        division = Division(dataset, count)
        # The dispatcher deals out the share numbers, so any workers can do the work, in any order.
        sent = tf.data.Dataset.range(count).flat_map(_plain(lambda index: _messages(division.share(index))))
        in_order = tf.data.Options()
        in_order.deterministic = True  # Where shares are picked by position, the workers must agree on it.
        messages = self._watched(self._distributed(sent.with_options(dataset.options().merge(in_order))))
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return division.finish(_elements(messages, count)).prefetch(2).with_options(options)

    def _distributed(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        distribute = data_service_ops._distribute(
            data_service_ops.ShardingPolicy.DYNAMIC,
            f"grpc://{self._service.address}",
            task_refresh_interval_hint_ms=_REFRESH_MS,
            compression=None,
        )
        try:
            return distribute(dataset)
        except tf.errors.OpError as error:
            raise DsourceError(
                f"The pipeline cannot be sent to the service. {summary(error)}\nArrays travel inside it, up to 2 GB "
                "in all. Read larger data from files."
            ) from error

    def _watched(self, messages: tf.data.Dataset) -> tf.data.Dataset:
        """Mix ticks into the messages and end them with a mark. A tick raises if the service is in trouble."""
        trouble, spec = self._trouble, messages.element_spec[2]

        def tick(_: tf.Tensor) -> Any:
            text = trouble.lookup(tf.constant(0, tf.int64))
            with tf.control_dependencies([tf.Assert(tf.equal(text, ""), [text])]):
                return _mark(_TICK, spec)

        # Not Dataset.counter(): a stage that runs a function under SleepDataset deadlocks when it is cancelled.
        counter = tf.data.Dataset.range(2**62)
        slowed = tf.raw_ops.SleepDataset(
            input_dataset=tf.data.experimental.to_variant(counter),
            sleep_microseconds=_TICK_MICROSECONDS,
            **counter._flat_structure,
        )
        ticks = tf.data.experimental.from_variant(slowed, counter.element_spec).map(_plain(tick))
        ended = messages.concatenate(tf.data.Dataset.from_tensors(_mark(_EPOCH_END, spec)))
        return tf.data.Dataset.from_tensor_slices([ended, ticks]).interleave(
            _plain(lambda dataset: dataset), cycle_length=2, num_parallel_calls=2, deterministic=False
        )

    @functools.cached_property
    def _trouble(self) -> Any:
        """A table and no variable, which a distribution strategy would mirror."""
        with tf.device("CPU"):
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "")
        self._service.watch(lambda text: table.insert(0, text))
        return table


def _mark(kind: int, spec: tf.OptionalSpec) -> Any:
    return tf.constant(kind), tf.constant(0, tf.int64), tf.experimental.Optional.empty(spec._element_spec)


def _messages(share: tf.data.Dataset) -> tf.data.Dataset:
    is_tuple = type(share.element_spec) is tuple
    wrap = _plain(lambda *parts: tf.experimental.Optional.from_value(parts if is_tuple else parts[0]))
    end = tf.data.Dataset.from_tensors(tf.experimental.Optional.empty(share.element_spec))

    def label(number: tf.Tensor, element: Any) -> Any:
        return tf.where(element.has_value(), _ELEMENT, _SHARE_END), number, element

    return share.map(wrap).concatenate(end).enumerate().map(_plain(label))


def _elements(messages: tf.data.Dataset, shares: int) -> tf.data.Dataset:
    """The elements of the messages. At the end, every share must have ended with all that it sent."""

    def tally(state: Any, message: Any) -> Any:
        (open_shares, owed), (kind, number, element) = state, message
        ends_share = tf.cast(kind == _SHARE_END, tf.int64)
        open_shares -= ends_share
        owed += ends_share * number - tf.cast(kind == _ELEMENT, tf.int64)
        check = tf.Assert((kind != _EPOCH_END) | ((open_shares == 0) & (owed == 0)), [SHORT_EPOCH])
        with tf.control_dependencies([check]):
            return (open_shares, owed), (tf.identity(kind), element)

    return (
        messages.scan((tf.constant(shares, tf.int64), tf.constant(0, tf.int64)), _plain(tally))
        .take_while(_plain(lambda kind, _: kind != _EPOCH_END))
        .filter(_plain(lambda kind, _: kind == _ELEMENT))
        .map(_plain(lambda _, element: element.get_value()))
    )
