"""What preparing would gain, for `profile` to say where no cache in memory could hold the decoded data."""

import collections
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
from dsource.inputs.indexed import Indexed
from dsource.nest import Element, Specs
from dsource.store.format import MappedLeaf, Split, in_structure
from dsource.store.readings import pixels_of
from dsource.store.repeatable import as_batches
from dsource.store.writing import SplitState, SplitWriter
from dsource.units import format_bytes

_SAMPLE_BYTES, _SAMPLE_SECONDS = 2**26, 1.0
_LEAST_GAIN = 1.5
_CACHED_PASSES = 8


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
    first = inputs.run(lambda: next(as_batches(inputs), None))
    leaves = [leaf for leaf in nest.flatten(first) if isinstance(leaf, np.ndarray)]
    batch_size = elements.batch_length(leaves)
    if not batch_size:
        return None
    if length * sum(leaf.nbytes for leaf in leaves) / batch_size < machine.memory_limit()[0] / 2:
        return None
    with contextlib.suppress(DsourceError, OSError), tempfile.TemporaryDirectory() as folder:
        writer = SplitWriter(Path(folder), SplitState(), pixels_of(stages))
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


class _Sample(Indexed):
    """The stored sample, so many times over. It is batched just as a store is."""

    _called, _avoids_tensorflow = "the sample", True

    def __init__(self, folder: Path, split: Split, times: int) -> None:
        super().__init__({"train": times * split.length}, shuffle=True, seed=0)
        self._leaves = tuple(MappedLeaf(folder, leaf, split.length) for leaf in split.leaves)
        self._structure, self._stored = split.structure, split.length

    def _read(self, split: str, rows: np.ndarray) -> Element:
        return in_structure(self._structure, [leaf[rows % self._stored] for leaf in self._leaves])

    def _spec_of(self, split: str) -> Specs:
        return in_structure(self._structure, [leaf.spec for leaf in self._leaves])


def _seconds_per_batch(folder: Path, split: Split, batch_size: int, is_cached: bool) -> float:
    """Time shuffled reading. A store that the system's cache could not hold is timed in one pass from the disk."""
    for file in folder.iterdir() if not is_cached and hasattr(os, "posix_fadvise") else ():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    times = _CACHED_PASSES if is_cached else 1
    batches = _Sample(folder, split, times).get_inputs("train", batch_size)
    if is_cached:  # The first epoch also maps the files, and finds memory for its batches.
        collections.deque(batches, maxlen=0)
    start = time.perf_counter()
    collections.deque(batches, maxlen=0)
    return (time.perf_counter() - start) * batch_size / (times * split.length)
