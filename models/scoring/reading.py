"""Passes over the data, in which only the wait for a batch counts against the timeout."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dsource import DsourceError, Mode, elements, nest
from dsource.inputs import Inputs
from dsource.models.scoring.options import Options
from dsource.models.scoring.table import Scores
from dsource.models.training.feeding import Feed, make_feed
from dsource.models.training.settings import DEFAULT_BATCH_SIZE
from dsource.models.training.target import Target
from dsource.nest import Batch, Element
from dsource.reading import pulse, pulsing, supervised

if TYPE_CHECKING:
    import keras

T = TypeVar("T")
MAX_EXAMPLES = 20_000_000
_BATCH_SIZE = 256
_CHUNK_BATCHES, _CHUNK_BYTES = 64, 64 * 2**20


@dataclasses.dataclass(frozen=True)
class Measured:
    """What a pass has found."""

    scores: Scores
    example: Callable[[int], Element]  # by index, for at least the highest ones
    checkpoints: int = 1
    epochs: int = 0
    held_out_model: str | None = None


def read_once(
    options: Options,
    target: Target,
    inputs: Inputs,
    length: int | None,
    consume: Callable[[Iterable[Element]], T],
    network: "keras.Model | None" = None,
) -> T:
    """Return what `consume` makes of one pass: by index if there is a `length`, and else through the pipeline."""
    if length:
        return supervised(lambda: consume(indexed_batches(inputs, length)), timeout=options.timeout)
    stream = feed_of(options, target, inputs, network)
    return inputs.run(lambda: consume(next(epochs_of(inputs, stream))))


def feed_of(options: Options, target: Target, inputs: Inputs, network: "keras.Model | None" = None) -> Feed:
    """Return the data in batches. Without a network, only a `tf.data.Dataset` goes through TensorFlow."""
    script_steps = target.fit_options.get("steps_per_epoch" if inputs.mode is Mode.TRAIN else "validation_steps")
    steps, batch_size = options.steps_per_epoch or script_steps, inputs.batch_size or DEFAULT_BATCH_SIZE
    feed = make_feed(inputs, inputs.batches, batch_size, steps, for_keras=network is not None)
    if network is not None:
        feed = feed.for_network(network)
    if feed.is_endless:
        raise DsourceError(f"The {inputs.mode} data is endless. Give --steps-per-epoch, or leave out its repeat().")
    if elements.is_tf_dataset(feed.dataset):
        from dsource.pipeline.tfdata.loader import TfLoader
        from dsource.pipeline.tfdata.stage import read_pipeline

        if isinstance(inputs.loader, TfLoader):
            inputs.loader.running = read_pipeline(feed.dataset)
    return feed


def indexed_examples(inputs: Inputs) -> tuple[int | None, Sequence[str] | None]:
    """Return the number of examples and their names, if the source has random access."""
    if not inputs.has_random_access():
        return None, None
    length = inputs.declared_length() or inputs.counted_length()
    if length is None:
        return None, None
    _check_size(length)
    names = inputs.example_ids()
    if names is not None and len(names) != length:
        raise DsourceError(f"get_example_ids gives {len(names):,} names for {length:,} examples. Give one for each.")
    return length, names


def indexed_batches(inputs: Inputs, length: int) -> Iterator[Element]:
    for start in range(0, length, _BATCH_SIZE):
        indices = list(range(start, min(start + _BATCH_SIZE, length)))
        batch = elements.to_numpy(inputs.get_examples(indices))
        pulse()
        if elements.batch_length(batch) != len(indices):
            raise DsourceError(f"Asked for {len(indices)} examples, get_examples did not return one row for each.")
        yield batch


def epochs_of(inputs: Inputs, feed: Feed) -> Iterator[Iterator[Element]]:
    """Yield each epoch's batches. As in `fit`, an epoch that is cut short leaves the rest of its pass to the next."""

    def new_pass() -> Iterator[Element]:
        with inputs.explaining_errors():
            yield from pulsing(feed.read())

    rest: Iterator[Element] = iter(())
    while True:
        first = list(itertools.islice(rest, 1))
        if not first:
            rest = new_pass()
        yield itertools.islice(itertools.chain(first, rest), feed.steps)


def is_repeatable(feed: Feed) -> bool:
    """Return whether two passes begin alike."""
    one, other = (_arrays_in(elements.peek(feed.dataset)) for _ in range(2))
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(one, other, strict=True))


def _arrays_in(batch: Batch) -> Iterator[np.ndarray]:
    for leaf in nest.flatten(batch):
        if elements.is_ragged(leaf):
            yield from _arrays_in((leaf.flat_values, leaf.nested_row_splits))
        elif elements.is_sparse(leaf):
            yield from _arrays_in((leaf.indices, leaf.values, leaf.dense_shape))
        elif elements.is_scipy_sparse(leaf):
            yield leaf.toarray()
        else:
            yield np.asarray(leaf)


def in_chunks(batches: Iterable[Element]) -> Iterator[list[Element]]:
    """Yield lists of NumPy batches, long enough that changing the weights for each costs little."""
    chunk, size, examples = [], 0, 0
    for batch in map(elements.to_numpy, batches):
        chunk.append(batch)
        size += sum(getattr(part, "nbytes", 0) for part in nest.flatten(batch))
        examples += elements.batch_length(batch) or 0
        _check_size(examples)
        if size >= _CHUNK_BYTES or len(chunk) == _CHUNK_BATCHES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _check_size(examples: int) -> None:
    if examples > MAX_EXAMPLES:
        raise DsourceError(f"The data has more than {MAX_EXAMPLES:,} examples, the limit. Score a part of it.")
