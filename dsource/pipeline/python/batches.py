"""Any Python data as something that yields NumPy elements, and can be iterated once for each epoch."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from dsource import keras_compat
from dsource.elements import is_py_dataset, to_numpy
from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.pipeline.sites import ARRAYS
from dsource.reading import pulse


class Batches:
    """A list, a PyTorch DataLoader or anything else that can be iterated again. `original` is the user's object."""

    called: str | None = None  # its name in reports, where `original` is dsource's own

    def __init__(self, original: Any) -> None:
        self.original = original
        self.convert: Callable[[Element], Element] = to_numpy

    def unconverted(self) -> "Batches":
        """Return the same elements as the user's object yields them, such as PyTorch's tensors."""
        twin = copy.copy(self)
        twin.convert = lambda element: element
        return twin

    @property
    def num_batches(self) -> int | None:
        """The number of elements in an epoch, or None if it is endless or unknown."""
        if not isinstance(self.original, Sized):
            return None
        try:
            return len(self.original)
        except TypeError:  # A DataLoader has `__len__` even if its data set does not.
            return None

    def __iter__(self) -> Iterator[Element]:
        return map(self.convert, self.original)


class RegeneratedBatches(Batches):
    """A function that is called for each epoch's iterator. `first` is one that it has already returned."""

    def __init__(self, function: Callable[[], Iterable[Element]], first: Iterable[Element] | None = None) -> None:
        super().__init__(function)
        self.unused = first

    def __iter__(self) -> Iterator[Element]:
        epoch, self.unused = self.unused, None
        if epoch is None:
            epoch = self.original()
        return map(self.convert, epoch)


class OneShotBatches(Batches):
    """An iterator that cannot start again, so each pass goes on from the last.

    A pass that stops after one element was only a peek, and the next pass starts with that element.
    """

    def __init__(self, original: Iterator[Element]) -> None:
        super().__init__(original)
        self._ahead: collections.deque[Element] = collections.deque()

    def look_ahead(self, count: int) -> list[Element]:
        """Return the next elements, which stay unread."""
        for element in itertools.islice(self.original, max(0, count - len(self._ahead))):
            pulse()
            self._ahead.append(element)
        return list(map(self.convert, itertools.islice(self._ahead, count)))

    def __iter__(self) -> Iterator[Element]:
        if not self.look_ahead(1):
            return
        first = self._ahead[0]
        yield self.convert(first)
        if self._ahead and self._ahead[0] is first:
            self._ahead.popleft()
        while self.look_ahead(1):
            yield self.convert(self._ahead.popleft())


class PyDatasetBatches(Batches):
    """A Keras PyDataset as `fit` reads it: with its workers, in shuffled order, and with its epoch hooks."""

    def __init__(self, original: Any, *, shuffle: bool) -> None:
        super().__init__(original)
        self.shuffle = shuffle
        self._epochs = itertools.count()

    @property
    def num_batches(self) -> int | None:
        return self.original.num_batches

    def __iter__(self) -> Iterator[Element]:
        yield from self.epoch_without_end_hook()
        self.original.on_epoch_end()

    def epoch_without_end_hook(self) -> Iterator[Element]:
        if self.num_batches == 0:
            return
        epoch = keras_compat.py_dataset_epoch(self.original, epoch=next(self._epochs), shuffle=self.shuffle)
        yield from map(self.convert, epoch)


class ArrayBatches(Batches):
    """Arrays as Keras batches them."""

    original: keras_compat.ArrayBatcher
    called = ARRAYS

    @property
    def num_batches(self) -> int | None:
        return self.original.num_batches

    def __iter__(self) -> Iterator[Element]:
        try:
            yield from map(self.convert, self.original.get_numpy_iterator())
        finally:
            self.original.on_epoch_end()


def as_batches(data: object, *, shuffle: bool, make_again: Callable[[], Iterable[Element]] | None = None) -> Batches:
    """Wrap `data` in the class that suits it. `make_again` gives a new iterator when `data` is used up."""
    if isinstance(data, Batches):
        return data
    if is_py_dataset(data):
        return PyDatasetBatches(data, shuffle=shuffle)
    if isinstance(data, Iterator):
        if make_again is None:
            return OneShotBatches(data)
        return RegeneratedBatches(make_again, first=data)
    if isinstance(data, Iterable):
        return Batches(data)
    raise DsourceError(
        f"get_inputs returned {type(data).__name__}. Return a tf.data.Dataset or an iterable of batches."
    )
