"""One pass over the examples, in the order that their indices refer to."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dsource import DataSource, DsourceError, Mode, elements, nest
from dsource.errors import NoRandomAccessError
from dsource.models.training.feeding import Feed

MAX_EXAMPLES = 20_000_000
_BATCH_SIZE = 256
_CHUNK_BYTES = 64 * 2**20


def indexed_length(source: DataSource, mode: Mode) -> int | None:
    """None unless the source has random access."""
    try:
        source.get_examples(mode, [0])
    except NoRandomAccessError:
        return None
    length = source.get_epoch_length(mode)
    _check_size(length or 0)
    return length


def example_names(source: DataSource, mode: Mode, length: int) -> Sequence[str] | None:
    names = source.get_example_ids(mode)
    if names is not None and len(names) != length:
        raise DsourceError(f"get_example_ids gives {len(names):,} names for {length:,} examples. Give one for each.")
    return names


def indexed_batches(source: DataSource, mode: Mode, length: int) -> Iterator[Any]:
    for start in range(0, length, _BATCH_SIZE):
        indices = list(range(start, min(start + _BATCH_SIZE, length)))
        batch = elements.to_numpy(source.get_examples(mode, indices))
        if elements.batch_length(batch) != len(indices):
            raise DsourceError(f"Asked for {len(indices)} examples, get_examples did not return one row for each.")
        yield batch


def streamed_batches(feed: Feed) -> Iterator[Any]:
    return map(elements.to_numpy, itertools.islice(feed.dataset, feed.steps))


def is_repeatable(feed: Feed) -> bool:
    """Whether two passes begin alike."""
    one, other = (nest.flatten(elements.peek(feed.dataset)[0]) for _ in range(2))
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(one, other, strict=True))


def in_chunks(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Lists of batches, long enough that changing the weights for each costs little."""
    chunk, size, examples = [], 0, 0
    for batch in batches:
        chunk.append(batch)
        size += sum(getattr(part, "nbytes", 0) for part in nest.flatten(batch))
        examples += elements.batch_length(batch) or 0
        _check_size(examples)
        if size >= _CHUNK_BYTES or len(chunk) == 64:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _check_size(examples: int) -> None:
    if examples > MAX_EXAMPLES:
        raise DsourceError(f"The data has more than {MAX_EXAMPLES:,} examples, the limit. Score a part of it.")
