"""The ways to read one mode of a target once: by index, which can be taken up again, or in one pass."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dsource import elements, nest
from dsource.errors import NoRandomAccessError
from dsource.inputs import Inputs
from dsource.inputs.arrays import Arrays
from dsource.inputs.indexed import Indexed, for_mode
from dsource.inputs.sources import declared_spec
from dsource.nest import Element, Specs
from dsource.pipeline.stage import Stage
from dsource.store.format import Facts
from dsource.store.origin import files_named_in
from dsource.store.repeatable import Watch, as_batches, digest_of, dropped_by
from dsource.store.writing import Pixels

_CHUNK_BYTES, _MOST_IN_CHUNK = 2**23, 4096
_DECODERS = ("DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeImage", "DecodeBmp", "DecodeGif", "DecodeWebP")
_UINT8 = 4  # in TensorFlow's numbering of dtypes


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a source of dsource's own says about itself, through its method `_provenance`.

    Attributes:
        files: Those that it reads.
        root: The folder in which it would find new files too, if there is one.
    """

    facts: Facts
    target: str
    options: dict[str, str] = dataclasses.field(default_factory=dict)
    files: Sequence[str] = ()
    root: Path | None = None


class Reading(abc.ABC):
    """One mode, on its way into a store.

    Attributes:
        signature: Tells these examples from others. It is empty if the reading cannot be taken up again.
    """

    provenance: Provenance | None = None
    signature = ""
    pixels: Pixels = "unknown"

    def __init__(self, inputs: Inputs, length: int | None) -> None:
        self.inputs, self.length = inputs, length
        self.files: Sequence[str] = ()

    @abc.abstractmethod
    def batches(self, start: int) -> Iterator[Element]:
        """Yield the examples from `start` on, in NumPy batches with no padding of dsource's."""

    @property
    def specs(self) -> Specs:
        return declared_spec(self.inputs.source, self.inputs.source_mode)

    @property
    def ids(self) -> Sequence[str] | None:
        return self.inputs.example_ids()

    def check(self) -> None:  # noqa: B027
        """Refuse the data, once all has been read, if it has turned out to be random."""


class OwnReading(Reading):
    """A ready-made source or arrays, which are never random, and which several threads may read."""

    def __init__(self, inputs: Inputs, source: Indexed) -> None:
        self.split, self._source = source._split(inputs.source_mode), source
        super().__init__(inputs, source._lengths[self.split])
        self.provenance = Provenance(Facts(is_one_record_each=True), "arrays")
        if not isinstance(source, Arrays):
            self.provenance = source._provenance()  # type: ignore[attr-defined]
        self.files = self.provenance.files
        if source._rescales_bytes:
            self.pixels = "unscaled"
        elif source._has_decoded_pictures:
            self.pixels = "decoded"
        self._first = source._read(self.split, np.arange(1))
        if self.files:  # Arrays in memory may have changed unseen.
            self.signature = f"{self.length} {digest_of(self._first)} {self.specs}"

    @property
    def specs(self) -> Specs:
        return self._source._spec_of(self.split)

    def batches(self, start: int) -> Iterator[Element]:
        example_bytes = sum(leaf.nbytes for leaf in nest.flatten(self._first))
        size = min(_MOST_IN_CHUNK, 1 + _CHUNK_BYTES // (1 + example_bytes))
        if self._source._varies_in_size(self.split):
            size = 1
        return self._source._in_order(self.split, start, size)


class IndexReading(Reading):
    """A source of the user's that has `get_examples`. It is asked for one example at a time, so none is padded."""

    def __init__(self, inputs: Inputs, length: int) -> None:
        super().__init__(inputs, length)
        self._watch, self._is_whole = Watch(inputs), True
        self._watch.refuse_if_random()
        self.files = list(files_named_in(inputs.root))
        rows = np.unique(np.linspace(0, length - 1, 16, dtype=int)).tolist()
        digests, again = ([digest_of(self._read(row)) for row in rows] for _ in range(2))
        if digests != again:
            raise self._watch.random_error("get_examples gives another example for the same index")
        self.signature = f"{length} {digests}"

    def batches(self, start: int) -> Iterator[Element]:
        self._is_whole = start == 0
        for batch in map(self._read, range(start, self.length or 0)):
            self._watch.note(batch)
            yield batch

    def check(self) -> None:
        if self._is_whole:  # `get_inputs` may also just round its numbers in another way.
            self._watch.refuse_if_another_pass_differs(needs_a_draw=True)

    def _read(self, row: int) -> Element:
        return for_mode(self.inputs.mode, elements.to_numpy(self.inputs.get_examples([row])))


class PassReading(Reading):
    """A Dataset, a loader or a generator. It is as parallel as its own pipeline."""

    def __init__(self, inputs: Inputs) -> None:
        root, self._watch = inputs.root, Watch(inputs)
        self._watch.refuse_if_endless()
        self._watch.refuse_if_random()
        super().__init__(inputs, inputs.declared_length() or inputs.counted_length())
        self.files, stages = list(files_named_in(root)), list(root.walk(inner=True))
        self.pixels = pixels_of(stages)
        if not self.files and any(getattr(stage, "processes", 0) for stage in stages):
            warnings.warn(
                "Worker processes read the files unseen, so the store cannot tell when it is stale. Prepare it with "
                "no workers for that.",
                stacklevel=1,
            )
        for stage in filter(dropped_by, stages):
            if any(earlier.traits.is_random for earlier in stage.walk()):
                warnings.warn(
                    f"{stage.located()} drops up to {dropped_by(stage)} shuffled examples, which the store will lack "
                    "in every epoch. Leave drop_remainder out to keep them.",
                    stacklevel=1,
                )

    def batches(self, start: int) -> Iterator[Element]:
        for batch in map(functools.partial(for_mode, self.inputs.mode), as_batches(self.inputs)):
            self._watch.note(batch)
            yield batch

    @property
    def ids(self) -> None:
        """A source's names are in the order of its indices, which a pass need not keep."""

    def check(self) -> None:
        self._watch.refuse_if_another_pass_differs()


def reading_of(inputs: Inputs) -> Reading:
    """Return the best way to read a mode. One that the source lacks raises MissingModeError."""
    source = inputs.source
    if isinstance(source, Indexed) and type(source).__module__.startswith("dsource."):
        return OwnReading(inputs, source)
    # A subclass that overrides only `get_inputs` may have changed the examples, which `get_examples` would not show.
    methods = next(filter(None, ({"get_examples", "get_inputs"} & set(vars(cls)) for cls in type(source).__mro__)), ())
    length = inputs.declared_length() if "get_examples" in methods else None
    if not length:
        return PassReading(inputs)
    try:
        return IndexReading(inputs, length)
    except NoRandomAccessError:
        return PassReading(inputs)


def pixels_of(stages: Sequence[Stage]) -> Pixels:
    are_decoded = any(_decodes_bytes(function) for stage in stages for function in stage.functions)
    return "decoded" if are_decoded else "unknown"


def _decodes_bytes(function: object) -> bool:
    decoders = [node for node in getattr(function, "nodes", ()) if node.op in _DECODERS]
    return bool(decoders) and all("dtype" not in node.attr or node.attr["dtype"].type == _UINT8 for node in decoders)
