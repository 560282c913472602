"""Probing a DataLoader's code where it would run: in real workers, after the user's `worker_init_fn`."""

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from dsource.elements import is_a
from dsource.profiling.tuning.safety import generators
from dsource.profiling.tuning.safety.probe import Findings, Read, probe
from dsource.profiling.tuning.safety.reach import Reach
from dsource.reading import pulsing

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

T = TypeVar("T")
_EXAMPLES = 4


def read_examples(loader: "DataLoader[Any]", indices: list[Any], part: int) -> None:
    """Make a small batch in this process, from the first of the sampler's `indices` or from its last."""
    from torch.utils.data._utils import fetch

    is_batched = loader.batch_sampler is not None
    if is_a(loader.dataset, "torch", "IterableDataset"):
        stream = fetch._IterableDatasetFetcher(loader.dataset, is_batched, loader.collate_fn, drop_last=False)
        for _ in itertools.islice(iter(lambda: stream.fetch([None] * 2), None), 1 + part):
            pass
        return
    chosen = indices[-1 if part else 0]
    if is_batched:
        chosen = list(chosen)[-_EXAMPLES:] if part else list(chosen)[:_EXAMPLES][::-1]
    fetch._MapDatasetFetcher(loader.dataset, is_batched, loader.collate_fn, drop_last=False).fetch(chosen)


def probe_in_a_worker(loader: "DataLoader[Any]", roots: tuple[object, ...], read: Read) -> Findings:
    (findings,) = _in_workers(loader, 1, functools.partial(probe, roots, read))
    return findings


def generators_that_repeat(loader: "DataLoader[Any]", roots: tuple[object, ...], read: Read, epochs: int) -> set[str]:
    """Return the path of each generator that is in one state in two workers, or in two epochs, after the same examples.

    The examples would not show it where the draws seldom matter, or where other draws do differ.
    """

    def states_after_reading() -> set[tuple[str, int]]:
        read(0)  # It may make or reseed its generator first.
        found = generators.global_generators() | {each.path: each.value for each in Reach(roots).generators.values()}
        before = {path: generators.state_of(each) for path, each in found.items()}
        read(0)
        read(1)
        after = {path: generators.state_of(each) for path, each in found.items()}
        return {(path, zlib.crc32(state)) for path, state in after.items() if state != before[path]}

    reached = [
        state for _ in range(epochs) for states in _in_workers(loader, 2, states_after_reading) for state in states
    ]
    return {path for path, state in reached if reached.count((path, state)) > 1}


def _in_workers(loader: "DataLoader[Any]", count: int, work: Callable[[], T]) -> list[T]:
    """Return what `work` gives in each of that many forked workers of the loader's data set."""
    from torch.utils.data import DataLoader

    outcome: list[T] = []

    def start(worker: int) -> None:
        import torch

        if loader.worker_init_fn:
            loader.worker_init_fn(worker)
        outcome.append(work())
        # The worker goes on to fetch, and must read nothing more for that.
        kind = torch.utils.data._DatasetKind
        kind.create_fetcher = lambda *_: _Giving(outcome[0])  # type: ignore[method-assign, unused-ignore]

    options: dict[str, Any] = {} if is_a(loader.dataset, "torch", "IterableDataset") else {"sampler": range(count)}
    twin = DataLoader(
        loader.dataset, None, num_workers=count, worker_init_fn=start, multiprocessing_context="fork", **options
    )
    return list(itertools.islice(pulsing(twin), count))


class _Giving:
    def __init__(self, value: object) -> None:
        self._value = value

    def fetch(self, _indices: object) -> object:
        return self._value
