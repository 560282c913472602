"""Asking a loader's workers, and its epochs, for the same examples, to see whether they get the same random draws.

It uses only the public attributes of PyTorch's DataLoader and Keras' PyDataset.
"""

import copy
import multiprocessing
import pickle
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dsource.elements import is_a, is_py_dataset
from dsource.nest import Data, Element
from dsource.profiling.audit.by_index import allowed_to_fail
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.evidence import ModeData
from dsource.reading import pulsing

if TYPE_CHECKING:
    import keras
    from torch.utils.data import DataLoader

_EXAMPLES, _ROUNDS = 32, 3
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class SharedDraws:
    """Who starts from the same random state, in a loader whose examples are random."""

    workers: bool = False
    epochs: bool = False
    is_observed: bool = False  # in the real workers' own results


def stream_workers(data: ModeData) -> int:
    """Return the number of workers that each iterate the user's stream, or 0 if the data is no such stream."""
    loader = data.users_object
    if is_a(loader, "torch", "DataLoader") and is_a(getattr(loader, "dataset", None), "torch", "IterableDataset"):
        return getattr(loader, "num_workers", 0)
    return 0


def shared_draws(data: ModeData) -> SharedDraws | None:
    """Return what the loader's draws share, or None if it cannot be asked for an example again or draws nothing."""
    loader: Data = getattr(data.inputs.batches, "original", None)  # The frontend's copy writes no files.
    with allowed_to_fail():
        if is_py_dataset(loader):
            return data.inputs.run(lambda: _of_py_dataset(loader))
        if is_a(loader, "torch", "DataLoader") and loader.num_workers and not stream_workers(data):
            return data.inputs.run(lambda: draws_of_data_loader(loader))
    return None


def draws_of_data_loader(loader: "DataLoader") -> SharedDraws | None:
    """Give every worker the same batch a few times, in two epochs. Return None if the examples are not random."""
    from torch.utils.data import DataLoader

    workers = loader.num_workers
    shared = (
        "num_workers",
        "collate_fn",
        "worker_init_fn",
        "generator",
        "multiprocessing_context",
        "persistent_workers",
    )
    options = {name: getattr(loader, name) for name in shared}
    if loader.batch_sampler is None:
        options.update(batch_size=None, sampler=[0] * _ROUNDS * workers)
    else:
        rows = list(range(min(_EXAMPLES, len(loader.dataset))))  # type: ignore[arg-type, unused-ignore]
        options.update(batch_sampler=[rows] * _ROUNDS * workers)
    twin = DataLoader(loader.dataset, **options)
    first, second = _hashes(twin), _hashes(twin)
    if len(set(first[::workers])) < _ROUNDS:
        return None
    are_alike = workers > 1 and first[::workers] == first[1::workers]
    return SharedDraws(workers=are_alike, epochs=first == second, is_observed=True)


def _of_py_dataset(dataset: "keras.utils.PyDataset") -> SharedDraws | None:
    """Compare the generators' states after the same calls in two epochs, and read copies as processes would."""
    ends = []
    for _ in range(2):
        dataset.on_epoch_end()
        dataset.on_epoch_begin()
        before = _states(dataset)
        if len(set(_hashes(dataset[0] for _ in range(_ROUNDS)))) < _ROUNDS:
            return None
        ends.append({name: state for name, state in _states(dataset).items() if state != before.get(name)})
    in_workers = []
    if dataset.use_multiprocessing and dataset.workers > 1:
        inherited = np.random.get_state()
        for _ in range(2):
            if multiprocessing.get_start_method() == "fork":  # Python reseeds its own generator then, but not NumPy's.
                np.random.set_state(inherited)
            worker = _forked(dataset)
            in_workers.append(_hashes([worker[0] for _ in range(_ROUNDS)]))
    are_alike = bool(in_workers) and in_workers[0] == in_workers[1]
    return SharedDraws(workers=are_alike, epochs=bool(ends[0]) and ends[0] == ends[1])


def _forked(dataset: "keras.utils.PyDataset") -> "keras.utils.PyDataset":
    """Return a shallow copy with generators of its own."""
    twin = copy.copy(dataset)
    for name, value in vars(dataset).items():
        if isinstance(value, _GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
    return twin


def _states(dataset: object) -> dict[str, bytes]:
    states = {name: value for name, value in vars(dataset).items() if isinstance(value, _GENERATORS)}
    everything = {**states, "np.random": np.random.get_state(), "random.": random.getstate()}
    return {name: pickle.dumps(value) for name, value in everything.items()}


def _hashes(batches: Iterable[Element]) -> list[int]:
    """Return a hash of each batch's features."""
    epoch = Epoch(batched=False)
    for batch in pulsing(batches):
        epoch.add(batch)
    return epoch.keys.tolist()
