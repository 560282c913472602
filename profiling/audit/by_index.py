"""Asking data for the examples at some indices, whichever library holds them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from dsource import elements
from dsource.errors import DsourceError, NoRandomAccessError
from dsource.inputs import Inputs
from dsource.nest import Element

_BATCH_SIZE = 64


@dataclass(frozen=True)
class ByIndex:
    holder: object  # the object that has the examples
    length: int
    read: Callable[[Sequence[int]], list[Element]]  # the batches that hold what is at these indices
    counts_examples: bool  # otherwise an index may stand for a whole batch

    def batches(self) -> Iterator[Element]:
        """Yield everything, in the order of the indices."""
        for start in range(0, self.length, _BATCH_SIZE):
            yield from self.read(range(start, min(start + _BATCH_SIZE, self.length)))


def of_loader(loader: Any) -> ByIndex | None:
    """Return the access that a DataLoader, a PyDataset or Grain's MapDataset gives. It runs in this process."""
    if elements.is_a(loader, "torch", "DataLoader"):
        dataset = loader.dataset
        if elements.is_a(dataset, "torch", "IterableDataset") or not isinstance(dataset, Sized):
            return None
        if loader.batch_sampler is None:
            return _of_items(dataset, len(dataset))
        return ByIndex(dataset, len(dataset), lambda rows: [_collated(loader, rows)], counts_examples=True)
    if elements.is_py_dataset(loader) and loader.num_batches:
        return _of_items(loader, loader.num_batches)
    if elements.is_a(loader, "grain", "MapDataset"):
        return _of_items(loader, len(loader))
    return None


def of_source(inputs: Inputs) -> ByIndex | None:
    length = inputs.declared_length()
    if not length or not _has_random_access(inputs):
        return None
    return ByIndex(inputs.source, length, lambda rows: [inputs.get_examples(list(rows))], counts_examples=True)


def _has_random_access(inputs: Inputs) -> bool:
    with contextlib.suppress(NoRandomAccessError), allowed_to_fail():
        inputs.run(lambda: inputs.get_examples([]))
        return True
    return False


@contextlib.contextmanager
def allowed_to_fail() -> Iterator[None]:
    """Swallow the errors of user's code that was never meant to be called in this order."""
    try:
        yield
    except DsourceError:  # The reader has stopped it.
        raise
    except Exception:
        return


def _of_items(holder: Any, length: int) -> ByIndex:
    return ByIndex(holder, length, lambda rows: [holder[row] for row in rows], counts_examples=False)


def _collated(loader: Any, rows: Sequence[int]) -> Element:
    return loader.collate_fn([loader.dataset[row] for row in rows])
