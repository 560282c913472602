"""Reading a Dataset from the workers of a tf.data service: a whole epoch, or an error."""

import functools
from collections.abc import Sequence
from typing import cast

import tensorflow as tf

from dsource import elements
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import Inputs, open_inputs
from dsource.nest import Element
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.pipeline.tfdata.loader import TfLoader
from dsource.pipeline.tfdata.service import distributed, empty_optional, slow_counter
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.service.division import Division
from dsource.profiling.service.health import SHORT_EPOCH, Service

# Each message is (kind, number, optional element). A part's end carries the number of elements that it sent.
Message = tuple[tf.Tensor, tf.Tensor, tf.experimental.Optional]
_ELEMENT, _PART_END, _EPOCH_END, _TICK = range(4)
_TICK_MICROSECONDS = 20_000  # The end of an epoch waits for up to three.

_plain = tf.autograph.experimental.do_not_convert


class ServedData:
    """Open data as a service's workers make it. From here on, `inputs.batches` come from them too.

    `dataset` is for real training. With `only_looks`, the workers write none of the user's files. Reading raises,
    and does not wait, once the service has lost a server.
    """

    def __init__(self, inputs: Inputs, service: Service, *, only_looks: bool = False) -> None:
        loader = _portable_loader(inputs)
        count = len(service.workers)
        self.service, self.division = service, Division(loader.root, count)
        # The dispatcher deals out the parts' numbers, so any workers can do the work, in any order.
        sent = tf.data.Dataset.range(count).flat_map(_plain(lambda index: _messages(self.division.part(index))))
        in_order = tf.data.Options()
        in_order.deterministic = True  # Where parts are picked by position, the workers must agree on it.
        sent = sent.with_options(loader.original.options().merge(in_order))
        if only_looks:  # An epoch that is left early lingers on the workers, and would keep a file cache locked.
            sent = loader.copier.without_writes(sent, in_memory=True)
        try:
            messages = distributed(sent, service.address)
        except tf.errors.OpError as error:
            raise DsourceError(
                f"The pipeline cannot be sent to the service. {summary(error)}\nArrays travel inside it, up to 2 GB "
                "in all. Read larger data from files."
            ) from error
        epoch = _elements(_watched(messages, service), count)
        loader.copier.trust(epoch)
        whole = tf.data.Options()
        whole.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        self.dataset = self.division.finish(epoch).prefetch(2).with_options(whole)
        copy_stage = functools.partial(_copy_without_files, loader.copier)
        inputs.batches = self.division.finish(epoch, copy_stage).prefetch(2).with_options(whole)


def _copy_without_files(copier: Copier, stage: TfStage, inputs: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """Return a harmless copy of a stage. A cache goes to memory, since passes that overlap would collide on a file."""
    if stage.kind == "cache":
        return copier.copy_stage(stage, inputs, filename="")
    return copier.copy_stage(stage, inputs)


def _portable_loader(inputs: Inputs) -> TfLoader:
    """Return the pipeline for the workers. A ready-made source that reads through Python may have another."""
    if hasattr(inputs.source, "_streamed_inputs"):
        with watch_call_sites():
            streamed = inputs.source._streamed_inputs(inputs.source_mode, inputs.batch_size)
        with open_inputs(streamed) as portable:
            return cast(TfLoader, portable.loader)
    if not elements.is_tf_dataset(inputs.loader.original):
        raise DsourceError(
            "The tf.data service runs only a tf.data.Dataset, and this source yields its batches from Python. "
            "Build it with tf.data, or leave out --service and --workers."
        )
    return cast(TfLoader, inputs.loader)


def _watched(messages: tf.data.Dataset, service: Service) -> tf.data.Dataset:
    """Mix ticks into the messages and end them with a mark. A tick raises if the service is in trouble."""
    with tf.device("CPU"):  # A table and no variable, which a distribution strategy would mirror.
        trouble = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "")
    service.watch(lambda text: trouble.insert(0, text))

    def tick(_: tf.Tensor) -> Message:
        text = trouble.lookup(tf.constant(0, tf.int64))
        with tf.control_dependencies([tf.Assert(tf.equal(text, ""), [text])]):
            return _mark(_TICK, messages)

    ticks = slow_counter(_TICK_MICROSECONDS).map(_plain(tick))
    ended = messages.concatenate(tf.data.Dataset.from_tensors(_mark(_EPOCH_END, messages)))
    return tf.data.Dataset.from_tensor_slices([ended, ticks]).interleave(
        _plain(lambda dataset: dataset), cycle_length=2, num_parallel_calls=2, deterministic=False
    )


def _mark(kind: int, messages: tf.data.Dataset) -> Message:
    return tf.constant(kind), tf.constant(0, tf.int64), empty_optional(messages.element_spec[2])


def _messages(part: tf.data.Dataset) -> tf.data.Dataset:
    def wrap(*values: Element) -> tf.experimental.Optional:
        if type(part.element_spec) is tuple:  # `map` has unpacked it.
            return tf.experimental.Optional.from_value(values)
        return tf.experimental.Optional.from_value(values[0])

    def label(number: tf.Tensor, element: tf.experimental.Optional) -> Message:
        return tf.where(element.has_value(), _ELEMENT, _PART_END), number, element

    end = tf.data.Dataset.from_tensors(tf.experimental.Optional.empty(part.element_spec))
    return part.map(_plain(wrap)).concatenate(end).enumerate().map(_plain(label))


def _elements(messages: tf.data.Dataset, parts: int) -> tf.data.Dataset:
    """Return the elements of the messages. At the end, every part must have ended with all that it sent."""

    def tally(state: tuple[tf.Tensor, tf.Tensor], message: Message) -> Element:
        open_parts, owed = state
        kind, number, element = message
        ends_part = tf.cast(kind == _PART_END, tf.int64)
        open_parts -= ends_part
        owed += ends_part * number - tf.cast(kind == _ELEMENT, tf.int64)
        check = tf.Assert((kind != _EPOCH_END) | ((open_parts == 0) & (owed == 0)), [SHORT_EPOCH])
        with tf.control_dependencies([check]):
            return (open_parts, owed), (tf.identity(kind), element)

    return (
        messages.scan((tf.constant(parts, tf.int64), tf.constant(0, tf.int64)), _plain(tally))
        .take_while(_plain(lambda kind, _: kind != _EPOCH_END))
        .filter(_plain(lambda kind, _: kind == _ELEMENT))
        .map(_plain(lambda _, element: element.get_value()))
    )
