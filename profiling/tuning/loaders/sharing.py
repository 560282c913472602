"""What a Python data set holds that several threads would race on, or that several processes would each copy."""

import functools
import gc
import io
import math
import pickle
import random
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dsource.elements import is_a
from dsource.nest import Element
from dsource.profiling.tuning.reader import as_arrays, digest
from dsource.reading import pulsing

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_EXAMPLES = 8
_LARGEST_BUFFER = 64 << 20  # An array past this size is the data, and too slow to compare.


def open_handle(holders: Sequence[object], *, for_threads: bool = False) -> str | None:
    """Return the name of an attribute that holds an open file, whose position all its readers share."""
    for holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
            if is_file or isinstance(value, sqlite3.Connection) or is_a(value, "tarfile", "TarFile"):
                return name
            # These have a lock, which only threads respect.
            if not for_threads and (is_a(value, "zipfile", "ZipFile") or is_a(value, "h5py", "HLObject")):
                return name
    return None


def scratch_attribute(holder: Element) -> str | None:
    """Return an attribute that each `holder[index]` overwrites, such as a cursor or a buffer that is used again."""

    def read(index: int) -> tuple[int, dict[str, object]]:
        found = digest(as_arrays(holder[index]))
        return found, {name: _summary(value) for name, value in getattr(holder, "__dict__", {}).items()}

    (once, _), (again, first), (_, second) = read(0), read(0), read(1)
    is_repeatable = once == again  # Then a number that changes only counts the reads.
    for name, value in second.items():
        is_count = is_repeatable and isinstance(value, int | float)
        if value != first.get(name, value) and not is_count:
            return name
    return None


def _summary(value: object) -> object:
    if isinstance(value, int | float | str):
        return value
    if type(value) is np.ndarray and value.nbytes <= _LARGEST_BUFFER:
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, list) and all(isinstance(part, np.ndarray) for part in value[:1]):
        return tuple(map(id, value[:1]))
    return None


def workers_repeat_a_generator(loader: "DataLoader") -> bool:
    """Return whether a generator that the examples draw from is in one state in two workers, or in two epochs.

    The examples would not show it where the draws seldom matter, or where other draws do differ.
    """
    from torch.utils.data import DataLoader

    workers = loader.num_workers
    length = len(loader.dataset)  # type: ignore[arg-type, unused-ignore]
    rows = list(range(0, length, math.ceil(length / _EXAMPLES)))
    if loader.batch_sampler is None:
        rows = rows[:1]
    twin = DataLoader(
        loader.dataset,
        batch_sampler=[rows] * 2 * workers,
        num_workers=workers,
        collate_fn=functools.partial(_generator_states, loader.collate_fn, loader.batch_sampler is not None),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        persistent_workers=loader.persistent_workers,
    )
    reached: list[int] = []
    for _ in range(2):
        states = list(pulsing(twin))
        for before, after in zip(states[:workers], states[workers:], strict=True):
            reached += after - before
    return len(set(reached)) < len(reached)


def _generator_states(collate: Callable[[list[object]], object], is_batched: bool, rows: list[object]) -> set[int]:
    """Stand in for `collate_fn`, and return a hash of the state of each generator in this worker."""
    if is_batched:
        collate(rows)  # It may draw too.
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return {zlib.crc32(pickle.dumps(_state_of(each))) for each in gc.get_objects() if type(each) in kinds}


def _state_of(generator: np.random.Generator | np.random.RandomState | random.Random) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()
