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
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.source_choices import choice_by_data
from dsource.models.step import preprocessing
from dsource.models.step.kept_state import EachAlone
from dsource.models.step.uneven import Grouped, Uneven, join_examples
from dsource.nest import Batch, Element

ClassWeight = Mapping[int, float] | None
KERAS_BATCH_SIZE = 32
_COMPARED_EXAMPLES = 8
_REPEATED_READS = 30
_BYTES_WORTH_A_THREAD = 2**18


class Examples:
    """`length` examples, which `read` fetches by index. `first` is a batch of one.

    Only with `reads_apart`, which says that an example is the same in any batch, is `read` asked for several at once.
    Otherwise `owner` is the user's object behind it, which must remember no example.
    """

    def __init__(
        self,
        length: int,
        read: Callable[[np.ndarray], Element],
        class_weight: ClassWeight,
        *,
        in_memory: bool,
        reads_apart: bool,
        owner: object = None,
    ) -> None:
        if length == 0:
            raise elements.empty_error()
        self.length, self.in_memory, self.owner = length, in_memory, owner
        self._read, self._class_weight, self.reads_apart = read, class_weight, reads_apart
        self._each_alone = EachAlone(owner, "The source")
        self.first = keras.tree.lists_to_tuples(self._read_together(np.zeros(1, np.int64)))
        if not reads_apart:
            self._refuse_batch_statistics()

    def batch(self, rows: np.ndarray) -> Element:
        """Return the batch of these examples, which is `Uneven` if they are not all shaped like the first."""
        if not len(rows):
            # Many a reader cannot stack no examples.
            return nest.map_structure(lambda part: part[:0], self.first)
        if self.in_memory and self._class_weight is None:  # Arrays need no checks, which show in a short step.
            return nest.pack_as(self.first, map(_dense, nest.flatten(self._read(rows))))
        if self.reads_apart:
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
        return self._each_alone(self._read_together, list(rows[:, None]))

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


def examples_of_arrays(arrays: Element, class_weight: ClassWeight, *, are_raw: bool = False) -> Examples:
    x, y, weights = arrays
    length = elements.batch_length(arrays)
    if length is None:
        shapes = [tuple(array.shape) for array in nest.flatten(arrays)]
        raise DsourceError(f"The arrays have the shapes {shapes}. Each needs one row per example.")
    if nest.is_nested(y) and weights is not None and not nest.is_nested(weights):
        weights = nest.map_structure(lambda _: arrays[2], y)
    read = (preprocessing.row_reader if are_raw else keras_compat.row_reader)((x, y, weights))
    return Examples(length, read, class_weight, in_memory=True, reads_apart=True)


def examples_of_source(source: DataSource, class_weight: ClassWeight, *, has_groups: bool = False) -> Examples | None:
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

    if not getattr(getattr(source, "layout", None), "is_one_record_each", True):
        raise DsourceError(
            "An example in this store may hold something of several records, so no guarantee could hold. Prepare it "
            "from files or arrays, with every size and scale given as an option, or train on the original data."
        )
    problem = choice_by_data(source, has_groups=has_groups)
    if problem:
        raise DsourceError(problem)

    def read(rows: np.ndarray) -> Element:
        return elements.to_numpy(source.get_examples(Mode.TRAIN, rows.tolist()))

    # A subclass of a ready-made source may have changed how it reads.
    is_ready_made = type(source).__module__.startswith("dsource.") and "get_examples" not in vars(source)
    reads_apart = is_ready_made and getattr(source, "_reads_examples_apart", False)
    owner = getattr(source, "__wrapped__", source)
    return Examples(int(length), read, class_weight, in_memory=False, reads_apart=reads_apart, owner=owner)


def preprocessed_examples(raw: Examples, network: keras.Layer) -> Examples:
    """Return the examples as the preprocessor of a KerasHub task gives them."""

    def read(rows: np.ndarray) -> Element:
        return preprocessing.preprocessed(network, raw._read_together(rows))

    owners = {"preprocessor": network.preprocessor, "source": raw.owner}
    reads_apart = raw.reads_apart and preprocessing.treats_examples_apart(network)
    return Examples(raw.length, read, None, in_memory=False, reads_apart=reads_apart, owner=owners)


def numbered_groups(groups: Element, rows: int) -> np.ndarray:
    """Return a number from 0 for each row's id."""
    ids = np.asarray(groups)
    if ids.shape not in ((rows,), (rows, 1)):
        raise DsourceError(f"groups needs one id for each of the {rows:,} rows, but has the shape {ids.shape}.")
    listed = ids.ravel().tolist()
    if any(own is None or own != own for own in listed):
        raise DsourceError("Some ids in groups are missing. Give every row the id of its person, or leave it out.")
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(own, len(numbers)) for own in listed])


class PoissonSampler:
    """Samples each of the `population`, which is the examples or, with `groups`, their groups."""

    def __init__(
        self, examples: Examples, batch_size: int | None, randomness: Randomness, groups: Element = None
    ) -> None:
        self.examples, self.randomness, self.has_groups = examples, randomness, groups is not None
        self.population, self.first = examples.length, examples.first
        if self.has_groups:
            numbers = numbered_groups(groups, examples.length)
            self._rows_by_group, self._sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers)
            self._starts = np.cumsum(self._sizes) - self._sizes
            self.population, self.first = len(self._sizes), Grouped(examples.first, np.zeros(1, np.int32))
        self.batch_size = batch_size or min(KERAS_BATCH_SIZE, self.population)
        if self.batch_size > self.population:
            units = "groups" if self.has_groups else "examples"
            raise DsourceError(
                f"The expected batch size, {batch_size:,}, is more than the {self.population:,} {units}. Lower it."
            )
        self.rate = self.batch_size / self.population

    def draw(self, purpose: str = "sampling") -> Element:
        """Return a new batch."""
        chosen = self.randomness.poisson_sample(self.population, self.rate, purpose)
        if not self.has_groups:
            return self.examples.batch(chosen)
        sizes = self._sizes[chosen]
        numbers = np.repeat(np.arange(len(chosen), dtype=np.int32), sizes)
        places_in_group = np.arange(len(numbers)) - (np.cumsum(sizes) - sizes)[numbers]
        rows = self._rows_by_group[self._starts[chosen][numbers] + places_in_group]
        return Grouped(self.examples.batch(rows), numbers)

    @contextlib.contextmanager
    def batches(self) -> Iterator[Callable[[], Element]]:
        """Yield a function that returns the next batch. It is read during the step before, where that saves time."""

        example_bytes = sum(part.nbytes for part in nest.flatten(self.examples.first))
        is_small = example_bytes * self.batch_size < _BYTES_WORTH_A_THREAD
        if self.examples.in_memory and (is_small or SampledStep.takes_every_core()):
            yield self.draw
            return
        with concurrent.futures.ThreadPoolExecutor(1, "dsource-sampler") as reader:
            ahead = [reader.submit(self.draw)]

            def next_batch() -> Element:
                ahead.append(reader.submit(self.draw))
                return ahead.pop(0).result()

            yield next_batch

    def preview(self, steps: int) -> Iterator[Element]:
        """Yield batches like those of training, from draws of their own."""
        for _ in range(steps):
            batch = self.draw("preview")
            if isinstance(batch, Grouped):
                batch = batch.rows
            if isinstance(batch, Uneven):
                batch = batch.padded
            yield batch


def _is_made_of(batch: Batch, examples: list[Element]) -> bool:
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
