"""Poisson batches from data with random access."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

from dsource import DataSource, Mode, elements, keras_compat, nest
from dsource.errors import DsourceError, NoRandomAccessError
from dsource.models.backend import densify
from dsource.models.privacy.randomness import Randomness, poisson_sample
from dsource.nest import Element

ClassWeight = Mapping[int, float] | None


class Examples:
    """`length` examples, which `read` fetches by index. `first` is a batch of one."""

    def __init__(
        self, length: int, read: Callable[[np.ndarray], Element], class_weight: ClassWeight, *, in_memory: bool
    ) -> None:
        if length == 0:
            raise elements.empty_error()
        self.length, self.in_memory = length, in_memory
        self._read, self._class_weight = read, class_weight
        self.first = self.batch(np.zeros(1, np.int64))

    def batch(self, rows: np.ndarray) -> Element:
        if not len(rows):
            # Many a reader cannot stack no examples.
            return nest.map_structure(lambda part: part[:0], self.first)
        x, y, weights = elements.unpack(nest.map_structure(_dense, self._read(rows)))
        found = elements.batch_length((x, y, weights))
        if found != len(rows):
            raise DsourceError(
                f"Asked for {len(rows)} examples, get_examples returned {found or 'arrays of unequal lengths'}. "
                "The guarantee needs exactly one row for each index."
            )
        if self._class_weight is not None:
            if weights is not None or y is None or nest.is_nested(y):
                raise DsourceError("class_weight needs data with one label and no sample weights. Use sample weights.")
            weights = keras_compat.class_to_sample_weights(y, self._class_weight)
        return keras.tree.lists_to_tuples(elements.pack(x, y, weights))


def examples_of_arrays(arrays: Element, class_weight: ClassWeight) -> Examples:
    x, y, weights = arrays
    length = elements.batch_length(arrays)
    if length is None:
        shapes = [tuple(array.shape) for array in nest.flatten(arrays)]
        raise DsourceError(f"The arrays have the shapes {shapes}. Each needs one row per example.")
    if nest.is_nested(y) and weights is not None and not nest.is_nested(weights):
        weights = nest.map_structure(lambda _: arrays[2], y)
    return Examples(length, keras_compat.row_reader((x, y, weights)), class_weight, in_memory=True)


def examples_of_source(source: DataSource, class_weight: ClassWeight) -> Examples | None:
    """Return the training examples, or None if the source has no random access."""
    try:
        source.get_examples(Mode.TRAIN, [0])
    except NoRandomAccessError:
        return None
    length = source.get_epoch_length(Mode.TRAIN)
    if length is None:
        raise DsourceError(
            f"{type(source).__name__} has get_examples but an unknown length. Poisson sampling needs get_epoch_length."
        )

    def read(rows: np.ndarray) -> Element:
        return elements.to_numpy(source.get_examples(Mode.TRAIN, rows.tolist()))

    return Examples(int(length), read, class_weight, in_memory=False)


class PoissonSampler:
    def __init__(self, examples: Examples, batch_size: int, randomness: Randomness) -> None:
        if batch_size > examples.length:
            raise DsourceError(
                f"The expected batch size, {batch_size:,}, is more than the {examples.length:,} examples. Lower it."
            )
        self.examples, self.batch_size, self.randomness = examples, batch_size, randomness
        self.rate = batch_size / examples.length

    def sample(self, purpose: str = "sampling") -> np.ndarray:
        return poisson_sample(self.randomness.generator(purpose), self.examples.length, self.rate)

    @contextlib.contextmanager
    def batches(self) -> Iterator[Callable[[], Element]]:
        """Yield a function that returns the next batch. A source is read one batch ahead, during the step."""
        if self.examples.in_memory:
            yield lambda: self.examples.batch(self.sample())
            return
        with concurrent.futures.ThreadPoolExecutor(1, "dsource-sampler") as reader:
            ahead = [reader.submit(self.examples.batch, self.sample())]

            def next_batch() -> Element:
                ahead.append(reader.submit(self.examples.batch, self.sample()))
                return ahead.pop(0).result()

            yield next_batch

    def preview(self, steps: int) -> Iterator[Element]:
        """Yield batches like those of training, from draws of their own."""
        for _ in range(steps):
            yield self.examples.batch(self.sample("preview"))


def _dense(part: Element) -> np.ndarray:
    if elements.is_scipy_sparse(part):
        return part.toarray()
    return np.asarray(densify(part))
