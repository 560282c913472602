"""Re-iterables of NumPy batches around data that is not a `tf.data.Dataset`.

Each keeps the user's object as `original`, and has `num_batches`, which is None if endless or unknown.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsource.elements import to_numpy


class Batches:
    """A list, a PyTorch DataLoader or any other re-iterable."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @property
    def num_batches(self) -> int | None:
        try:
            return len(self.original)
        except TypeError:
            return None

    def __iter__(self) -> Iterator[Any]:
        return map(to_numpy, self.original)


class RegeneratedBatches(Batches):
    """A function that is called for each epoch's iterator. `first` is one that it has already returned."""

    def __init__(self, function: Callable[[], Iterable[Any]], first: Iterable[Any] | None = None) -> None:
        super().__init__(function)
        self._unused = [] if first is None else [first]

    def __iter__(self) -> Iterator[Any]:
        return map(to_numpy, self._unused.pop() if self._unused else self.original())


class OneShotBatches(Batches):
    """An iterator that cannot start again, so each pass goes on from the last.

    A pass that stops after one element was only a peek, and the next pass starts with that element.
    """

    def __init__(self, original: Iterator[Any]) -> None:
        super().__init__(original)
        self._ahead: collections.deque[Any] = collections.deque()

    def look_ahead(self, count: int) -> list[Any]:
        """The next elements, which stay unread."""
        missing = max(0, count - len(self._ahead))
        self._ahead.extend(map(to_numpy, itertools.islice(self.original, missing)))
        return list(itertools.islice(self._ahead, count))

    def __iter__(self) -> Iterator[Any]:
        if not self.look_ahead(1):
            return
        first = self._ahead[0]
        yield first
        if self._ahead and self._ahead[0] is first:
            self._ahead.popleft()
        while self.look_ahead(1):
            yield self._ahead.popleft()


class PyDatasetBatches(Batches):
    """A Keras PyDataset as `fit` reads it: with its workers, in shuffled order, and with its epoch hooks."""

    def __init__(self, original: Any, *, shuffle: bool) -> None:
        super().__init__(original)
        self._shuffle = shuffle
        self._epochs = itertools.count()

    @property
    def num_batches(self) -> int | None:
        return self.original.num_batches

    def __iter__(self) -> Iterator[Any]:
        from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

        if self.num_batches == 0:
            return
        # A new adapter for each pass, since one that was left early would start with its stale queue.
        adapter = PyDatasetAdapter(self.original, shuffle=self._shuffle)
        adapter._epoch = next(self._epochs)
        try:
            adapter.on_epoch_begin()
            yield from map(to_numpy, adapter._get_iterator())
            adapter.on_epoch_end()
        except GeneratorExit:
            if adapter.enqueuer is not None and not sys.is_finalizing():
                # Stopping raises what the workers met in batches that nobody asked for.
                with contextlib.suppress(Exception):
                    adapter.enqueuer.stop()
            raise


class AdapterBatches(Batches):
    """Arrays as a Keras data adapter batches them."""

    @property
    def num_batches(self) -> int | None:
        return self.original.num_batches

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from map(to_numpy, self.original.get_numpy_iterator())
        finally:
            self.original.on_epoch_end()
