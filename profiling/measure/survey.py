"""A first read of the pipeline: how it starts, how long an epoch is, and what its batches look like."""

import math
from dataclasses import dataclass
from typing import Any

from dsource import elements, nest
from dsource.profiling.measure.feed import END, Feed
from dsource.profiling.measure.samples import Block
from dsource.profiling.probes.cpu import CpuMeter

_KEPT_BATCHES = 16
_KEPT_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Survey:
    first_batch_seconds: float
    block: Block  # the input alone, over this read
    batches: list[Any]  # a few, for making dummies
    examples_per_epoch: int | None  # if the epoch's end was reached


def shapes_of(batch: Any) -> tuple[Any, ...]:
    return tuple(tuple(getattr(leaf, "shape", ())) for leaf in nest.flatten(batch))


def bytes_of(batch: Any) -> int:
    """Of the dense numeric leaves, which are what a device is sent."""
    arrays = [leaf for leaf in nest.flatten(elements.to_numpy(batch)) if hasattr(leaf, "nbytes")]
    return sum(array.nbytes for array in arrays if array.dtype.kind != "O")


def how_many_to_keep(batch: Any) -> int:
    return max(1, min(_KEPT_BATCHES, _KEPT_BYTES // max(bytes_of(batch), 1)))


def survey(feed: Feed, seconds: float, *, max_batches: float = math.inf) -> Survey:
    """Read for `seconds` after the first batch, or to the epoch's end."""
    cpu, start = CpuMeter(), feed.clock()
    kept = [feed.next()]
    first_at = last_at = feed.clock()
    keep, examples = how_many_to_keep(kept[0]), _length(kept[0])
    block = Block(count=1)
    # A slow start may have filled a buffer that holds the whole epoch, and reading that out is quick.
    deadline = first_at + max(seconds, min(first_at - start, 2 * seconds))
    while block.count < max_batches and (last_at < deadline or block.count < 2):
        batch = feed.next_in_epoch()
        if batch is END:
            break
        now = feed.clock()
        block.steps.append(now - last_at)
        last_at, examples = now, examples + _length(batch)
        block.count += 1
        if len(kept) < keep:
            kept.append(batch)
    block.seconds, block.cpu_seconds = last_at - start, cpu.seconds()
    return Survey(first_at - start, block, kept, examples if feed.batches_per_epoch else None)


def _length(batch: Any) -> int:
    leaves = nest.flatten(batch)
    shape = elements.shape_of(leaves[0]) if leaves and hasattr(leaves[0], "shape") else ()
    return (shape[0] or 0) if shape else 1
