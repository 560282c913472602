"""Poisson batches from data with random access.

An example must not depend on what else was sampled. Code that might pad, scale or mix by the batch is therefore asked
for one example at a time.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

from dsource import DataSource, Mode, elements, keras_compat, nest
from dsource.errors import DsourceError, NoRandomAccessError
from dsource.models.backend import SampledStep, densify
from dsource.models.privacy.randomness import Randomness, poisson_sample
from dsource.models.step.uneven import Uneven, join_examples
from dsource.nest import Element

ClassWeight = Mapping[int, float] | None
_COMPARED_EXAMPLES = 8
_REPEATED_READS = 30
_BYTES_WORTH_A_THREAD = 2**18


class Examples:
    """`length` examples, which `read` fetches by index. `first` is a batch of one.

    Only with `reads_apart`, which says that an example is the same in any batch, is `read` asked for several at once.
    """

    def __init__(
        self,
        length: int,
        read: Callable[[np.ndarray], Element],
        class_weight: ClassWeight,
        *,
        in_memory: bool,
        reads_apart: bool,
    ) -> None:
        if length == 0:
            raise elements.empty_error()
        self.length, self.in_memory = length, in_memory
        self._read, self._class_weight, self._reads_apart = read, class_weight, reads_apart
        self.first = keras.tree.lists_to_tuples(self._read_together(np.zeros(1, np.int64)))
        if not reads_apart:
            self._refuse_batch_statistics()

    def batch(self, rows: np.ndarray) -> Element:
        """Return the batch of these examples, which is `Uneven` if they are not all shaped like the first."""
        if not len(rows):
            # Many a reader cannot stack no examples.
            return nest.map_structure(lambda part: part[:0], self.first)
        if self._reads_apart:
            return nest.pack_as(self.first, nest.flatten(self._read_together(rows)))
        return join_examples(self._read_each(rows), self.first)

    def _refuse_batch_statistics(self) -> None:
        """Refuse values that change with the batch. Read alone they would be private, but not what the user meant."""
        rows = np.unique(np.linspace(0, self.length - 1, _COMPARED_EXAMPLES).astype(np.int64))
        alone, together = self._read_each(rows), self._read_together(rows)
        if _is_made_of(together, alone):
            return
        # Random augmentation differs too. One that flips a coin repeats itself now and then, so read often.
        for _ in range(_REPEATED_READS):
            if not all(map(_is_made_of, self._read_each(rows), ([example] for example in alone))):
                return
            if _is_made_of(self._read_together(rows), alone):
                return
        raise DsourceError(
            "get_examples returns other values for an example alone than in a batch, so examples affect each other "
            "and no guarantee could hold. Scale by constants, and mix no examples."
        )

    def _read_each(self, rows: np.ndarray) -> list[Element]:
        return [self._read_together(row) for row in rows[:, None]]

    def _read_together(self, rows: np.ndarray) -> Element:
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
        return elements.pack(x, y, weights)


def examples_of_arrays(arrays: Element, class_weight: ClassWeight) -> Examples:
    x, y, weights = arrays
    length = elements.batch_length(arrays)
    if length is None:
        shapes = [tuple(array.shape) for array in nest.flatten(arrays)]
        raise DsourceError(f"The arrays have the shapes {shapes}. Each needs one row per example.")
    if nest.is_nested(y) and weights is not None and not nest.is_nested(weights):
        weights = nest.map_structure(lambda _: arrays[2], y)
    read = keras_compat.row_reader((x, y, weights))
    return Examples(length, read, class_weight, in_memory=True, reads_apart=True)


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

    by_data = getattr(getattr(source, "layout", None), "chosen_by_data", ())
    chosen = " and ".join(sorted({"sample_rate", "seconds", "bit_depth"}.intersection(by_data)))
    if chosen:
        raise DsourceError(
            f"{type(source).__name__} chose {chosen} from the training files, so one file could change every example "
            f"and no guarantee could hold. Set {chosen} yourself."
        )

    def read(rows: np.ndarray) -> Element:
        return elements.to_numpy(source.get_examples(Mode.TRAIN, rows.tolist()))

    # A subclass of a ready-made source may have changed how it reads.
    is_ready_made = type(source).__module__.startswith("dsource.") and "get_examples" not in vars(source)
    reads_apart = is_ready_made and getattr(source, "_reads_examples_apart", False)
    return Examples(int(length), read, class_weight, in_memory=False, reads_apart=reads_apart)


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
        """Yield a function that returns the next batch. It is read during the step before, where that saves time."""

        def draw() -> Element:
            return self.examples.batch(self.sample())

        example_bytes = sum(part.nbytes for part in nest.flatten(self.examples.first))
        is_small = example_bytes * self.batch_size < _BYTES_WORTH_A_THREAD
        if self.examples.in_memory and (is_small or SampledStep.takes_every_core()):
            yield draw
            return
        with concurrent.futures.ThreadPoolExecutor(1, "dsource-sampler") as reader:
            ahead = [reader.submit(draw)]

            def next_batch() -> Element:
                ahead.append(reader.submit(draw))
                return ahead.pop(0).result()

            yield next_batch

    def preview(self, steps: int) -> Iterator[Element]:
        """Yield batches like those of training, from draws of their own."""
        for _ in range(steps):
            batch = self.examples.batch(self.sample("preview"))
            if isinstance(batch, Uneven):
                batch = batch.padded
            yield batch


def _is_made_of(batch: Element, examples: list[Element]) -> bool:
    """Return whether the batch holds the examples' values. Reading alone undoes any padding or sorting."""
    for example in examples:
        for rows, own in zip(nest.flatten(batch), nest.flatten(example), strict=True):
            if rows.shape[1:] == own.shape[1:] and not _holds_row(rows, own):
                return False
    return True


def _holds_row(batch: np.ndarray, example: np.ndarray) -> bool:
    """Return whether some row of the batch is the example, up to rounding."""
    if batch.dtype.kind == "f":
        rounding = max(1e-4, float(np.finfo(batch.dtype).resolution))
        size = np.abs(batch[np.isfinite(batch)]).max(initial=0)
        same = np.isclose(batch, example, rtol=0, atol=rounding * size, equal_nan=True)
    else:
        same = batch == example
    return bool(same.all(axis=tuple(range(1, same.ndim))).any())


def _dense(part: Element) -> np.ndarray:
    if type(part) is np.ndarray:
        return part
    if elements.is_scipy_sparse(part):
        return part.toarray()
    return np.asarray(densify(part))
