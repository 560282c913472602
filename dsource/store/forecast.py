"""What preparing would gain, for `profile` to say where no cache in memory could hold the decoded data."""

import contextlib
import dataclasses
import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dsource import elements, machine, nest
from dsource.errors import DsourceError
from dsource.inputs import Inputs
from dsource.nest import Element
from dsource.store.format import MappedLeaf, Split
from dsource.store.readings import decodes_bytes
from dsource.store.repeatable import as_batches
from dsource.store.writing import SplitState, SplitWriter
from dsource.units import format_bytes

_SAMPLE_BYTES, _SAMPLE_SECONDS = 2**26, 1.0
_LEAST_GAIN = 1.5


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The bytes of the mode in a store, and how many times as fast a sample of it was read."""

    size: float
    gain: float
    is_random: bool
    batch_size: int

    def advice(self, target: Sequence[str]) -> str:
        """Return the advice for the data that these words name on a command line. With none it says TARGET."""
        command = shlex.join(["dsource", "prepare", "--output", "store", *(target or ["TARGET"])])
        advice = (
            f"The decoded data is too large to cache in memory. Decode it once with `{command}`, and read it with "
            f"`from_path('store').get_inputs('train', {self.batch_size})`. That takes {format_bytes(self.size)} of "
            f"disk, and a sample was read {self.gain:,.1f} times as fast."
        )
        return advice + " Move the random steps after the store first." * self.is_random


def forecast_of(inputs: Inputs, seconds_per_batch: float) -> Forecast | None:
    """Return what a store would gain over batches that take this long to make, if a cache is no way to get it.

    It reads for about a second, so call it after the measurements.
    """
    stages = list(inputs.root.walk(inner=True))
    length = inputs.declared_length() or inputs.counted_length()
    is_stored = any(stage.traits.stores for stage in stages)
    if not length or is_stored or inputs.loader.is_one_shot or inputs.is_batched_by_fit:
        return None
    are_decoded = any(decodes_bytes(function) for stage in stages for function in stage.functions)
    first = inputs.run(lambda: next(as_batches(inputs), None))
    leaves = [leaf for leaf in nest.flatten(first) if isinstance(leaf, np.ndarray)]
    batch_size = elements.batch_length(leaves)
    if not batch_size:
        return None
    if length * sum(leaf.nbytes for leaf in leaves) / batch_size < machine.memory_limit()[0] / 2:
        return None
    with contextlib.suppress(DsourceError, OSError), tempfile.TemporaryDirectory() as folder:
        writer = SplitWriter(Path(folder), SplitState(), are_decoded=are_decoded)
        inputs.run(lambda: _write_sample(inputs, writer))
        size = length * writer.size / writer.state.length
        is_cached = size < machine.memory_limit()[0] / 2
        gain = seconds_per_batch / _seconds_per_batch(Path(folder), writer.finish(None, None), batch_size, is_cached)
        if gain >= _LEAST_GAIN:
            return Forecast(size, gain, any(stage.effects.draws for stage in stages), batch_size)
    return None


def _write_sample(inputs: Inputs, writer: SplitWriter) -> None:
    end = time.monotonic() + _SAMPLE_SECONDS
    for batch in as_batches(inputs):
        writer.append(batch)
        if writer.size > _SAMPLE_BYTES or time.monotonic() > end:
            return


def _seconds_per_batch(folder: Path, split: Split, batch_size: int, is_cached: bool) -> float:
    """Time one shuffled pass. A store that the system's cache could not hold is timed from the disk."""
    for file in folder.iterdir() if not is_cached and hasattr(os, "posix_fadvise") else ():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    leaves: list[Element] = [MappedLeaf(folder, leaf, split.length) for leaf in split.leaves]
    order, start = np.random.default_rng(0).permutation(split.length), time.perf_counter()
    for first in range(0, split.length, batch_size):
        for leaf in leaves:
            leaf[order[first : first + batch_size]]
    return (time.perf_counter() - start) * batch_size / split.length
