"""Data as a private run reads it: each example by itself, through an `Encoding`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import psutil
from tqdm import tqdm

from dsource import DataSource, DsourceError, MissingModeError, Mode, Spec, elements, nest
from dsource.errors import NoRandomAccessError
from dsource.infer import spec_of_value
from dsource.inputs import Source, open_inputs
from dsource.inputs.arrays import Arrays
from dsource.inputs.indexed import Indexed
from dsource.inputs.sources import Delegate, declared_spec
from dsource.models.privacy.column_encoder import Cells, ColumnEncoder, numbers_in
from dsource.models.privacy.encoding import Encoding, as_number, dense
from dsource.models.privacy.picture_encoder import SIDE, PictureEncoder
from dsource.nest import Batch, Element, Specs
from dsource.sources import values
from dsource.sources.encoding import EncodableSource
from dsource.sources.folders.texts import TextFolderSource
from dsource.sources.indexed import is_ready_made

Names = list[tuple[str, ...]]
"""For each example, the names of its classes, or its quantity written out."""
_BYTES_AT_ONCE = 2**24
_PICTURE_OPTIONS = {"image_size": SIDE, "channels": 3}


class RawExamples:
    """One mode of a source, opened so that no example has a say in how another is read."""

    def __init__(self, source: Element, mode: Mode, *, shrinks_pictures: bool) -> None:
        options = source._arguments[1] if is_ready_made(source) else {}
        self.given = {name: value for name, value in options.items() if value is not None}
        self.source = _with_public_options(source, self.given, shrinks_pictures)
        self.mode = mode
        self.layout: Element = self.source.layout if is_ready_made(source) else None
        if not hasattr(source, "get_examples"):
            raise NoRandomAccessError("The data cannot fetch examples by index.")
        first = self.read(np.zeros(1, int))
        self.length: int = self.source.get_epoch_length(mode)
        if self.length is None:
            raise DsourceError(f"{type(source).__name__} needs get_epoch_length, since private training samples it.")
        self.specs = elements.unpack(declared_spec(self.source, mode) or nest.map_structure(_spec_of_row, first))
        is_fixed = not any(None in spec.shape for spec in nest.flatten(self.specs))
        self.reads_apart = is_fixed and (self.layout is not None or isinstance(source, Arrays))
        self._bytes = sum(part.nbytes for part in nest.flatten(first))

    @property
    def is_table(self) -> bool:
        if self.layout is None or not isinstance(self.source, EncodableSource):
            return False
        return set(self.layout.features.values()) != {"picture"} and self.source.wants_encoding

    @property
    def is_text_files(self) -> bool:
        return isinstance(self.source, TextFolderSource)

    @functools.cached_property
    def cells(self) -> dict[str, Cells]:
        return dict(self.source.cells(self.mode).columns)

    def read(self, rows: np.ndarray) -> Element:
        return elements.to_numpy(self.source.get_examples(self.mode, rows.tolist()))

    def in_parts(self, doing: str) -> Iterator[tuple[np.ndarray, Element]]:
        """Yield all rows, and their examples as `(x, y, weight)`."""
        at_once = max(1, _BYTES_AT_ONCE // self._bytes) if self.reads_apart else 1
        with tqdm(desc=doing, total=self.length, delay=1, leave=False, disable=None) as bar:
            for rows in np.split(np.arange(self.length), range(at_once, self.length, at_once)):
                yield rows, elements.unpack(self.read(rows))
                bar.update(len(rows))

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return np.concatenate([labels for _, (_, labels, _) in self.in_parts("Reading labels")])

    def label_names(self, decimal: str = ".") -> Names:
        """Return names that do not depend on which other classes there are, or on what the source took the task for."""
        spec = self.specs[1]
        if (
            self.is_table
            and len(self.layout.label.keys) == 1
            and not spec.multi_hot
            and "class_names" not in self.given
        ):
            cells = self.cells.get(self.layout.label.keys[0])
            if cells is not None:
                pairs = zip(values.as_text(cells).fill_null("").to_pylist(), numbers_in(cells, decimal), strict=True)
                return [(_name(text if np.isnan(number) else number),) for text, number in pairs]
        if spec.shape not in ((), (1,)) and not spec.class_names:
            return [tuple(map(str, np.flatnonzero(row > 0.5))) for row in self.labels]
        if spec.class_names is None:
            return [(_name(label),) for label in self.labels.ravel().tolist()]
        names = list(map(_name, spec.class_names))
        if spec.multi_hot or spec.one_hot:
            return [tuple(names[place] for place in np.flatnonzero(row > 0.5)) for row in self.labels]
        return [(names[int(label)],) for label in self.labels.ravel()]

    def features(self) -> Element:
        """Return all the features at once, for a `ColumnEncoder`."""
        if self.is_table:
            return self.cells
        return np.concatenate([x for _, (x, _, _) in self.in_parts("Reading")])


class PrivateSource(Indexed, DataSource):
    """The encoded examples of one mode, as its own train mode."""

    _called = "the encoded examples"

    def __init__(self, raw: RawExamples, encoding: Encoding) -> None:
        super().__init__({"train": raw.length}, shuffle=False, seed=None)
        self._raw, self._encoding = raw, encoding
        self.__wrapped__ = raw.source  # The code that must remember no example.
        self._reads_examples_apart = raw.reads_apart
        features, label, weight = raw.specs
        if encoding.features:
            features = Spec((encoding.features.width,), "float32")
        if encoding.label and label is not None:
            label, weight = encoding.label.spec, Spec((), "float32")
        self.example_spec = elements.pack(features, label, weight)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str] | None:
        return getattr(self._raw.source, "get_example_ids", lambda _: None)(self._raw.mode)

    def _spec_of(self, split: str) -> Specs:
        return self.example_spec

    def _read(self, split: str, rows: np.ndarray) -> Element:
        x = y = weight = None
        _, label_spec, weight_spec = self._raw.specs
        if not self._encoding.features or not isinstance(label_spec, Spec) or weight_spec is not None:
            x, y, weight = elements.unpack(self._raw.read(rows))
        elif not self._encoding.label:
            y = self._raw.labels[rows]
        if self._encoding.features:
            x = self._features(rows)
        if self._encoding.label and label_spec is not None:
            labels, is_known = self._labels
            y, weight = labels[rows], is_known[rows] * np.ravel(1 if weight is None else weight).astype(np.float32)
        return elements.pack(x, y, weight)

    @functools.cached_property
    def _labels(self) -> tuple[np.ndarray, np.ndarray]:
        assert self._encoding.label
        return self._encoding.label(self._raw.label_names(getattr(self._encoding.features, "decimal", ".")))

    @functools.cached_property
    def _features(self) -> Callable[[np.ndarray], np.ndarray]:
        """The encoded rows are kept if they fit in half the free memory."""
        encoder, raw = self._encoding.features, self._raw
        assert encoder
        if isinstance(encoder, ColumnEncoder):
            table = encoder(raw.features())
            return lambda rows: dense(table[rows])
        if 4 * raw.length * encoder.width > psutil.virtual_memory().available / 2:
            return lambda rows: encoder(elements.unpack(raw.read(rows))[0])
        kept = np.empty((raw.length, encoder.width), np.float32)
        for rows, (x, _, _) in raw.in_parts("Encoding"):
            kept[rows] = encoder(x)
        return lambda rows: kept.take(rows, axis=0)


class PrivateData(Delegate):
    """Every mode of the data, under one encoding."""

    def __init__(self, plain: Source, encoding: Encoding, training: RawExamples | None = None) -> None:
        self.plain, self.encoding = plain, encoding
        self._sources = {Mode.TRAIN: PrivateSource(training, encoding)} if training else {}

    def choose(self, mode: Mode, batch_size: int | None) -> tuple[Source, Mode]:
        if mode not in self._sources:
            try:
                raw = open_raw(self.plain, mode, shrinks_pictures=isinstance(self.encoding.features, PictureEncoder))
            except NoRandomAccessError as error:
                if self.encoding.features:
                    raise MissingModeError(f"The {mode} data cannot be encoded. {error}") from error
                with open_inputs(self.plain, mode, batch_size) as inputs:
                    return inputs.source, inputs.source_mode
            self._sources[mode] = PrivateSource(raw, self.encoding)
        return self._sources[mode], Mode.TRAIN


def open_raw(data: Source, mode: Mode, *, shrinks_pictures: bool) -> RawExamples:
    """Raises NoRandomAccessError for a stream."""
    with open_inputs(data, mode) as inputs:
        return RawExamples(inputs.source, inputs.source_mode, shrinks_pictures=shrinks_pictures)


def _with_public_options(source: Element, given: dict[str, object], shrinks_pictures: bool) -> Element:
    """Return a ready-made source with fixed values for the options that it would settle by looking at examples."""
    if not is_ready_made(source):
        return source
    chosen, takes = source.layout.chosen_by_data, inspect.signature(type(source).__init__).parameters
    unsettled = sorted({"sample_rate", "seconds", "max_boxes"}.intersection(chosen))
    if unsettled:
        raise DsourceError(
            f"One file could change {' and '.join(unsettled)} for every example, so no guarantee would hold. "
            f"Give {' '.join(f'--set {name}=N' for name in unsettled)}."
        )
    options = {name: value for name, value in _PICTURE_OPTIONS.items() if name in chosen}
    features = elements.unpack(source.example_spec)[0]
    is_large = isinstance(features, Spec) and len(features.shape) == 3 and (features.shape[0] or 0) > 2 * SIDE
    if shrinks_pictures and is_large and "image_size" in takes and "image_size" not in given:
        options["image_size"] = SIDE  # Decoding to a small size is much faster.
    if "bit_depth" in chosen:
        options["bit_depth"] = 16
    return source.reopened(**options) if options else source


def _spec_of_row(batch: Batch) -> Spec:
    found = spec_of_value(batch)
    return Spec(found.shape[1:], found.dtype)


def _name(label: object) -> str:
    """Return one spelling for each number, to the digits that float32 keeps of a fraction."""
    text = (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()
    number = float(label) if isinstance(label, bool) else as_number(text)
    if not np.isfinite(number):
        return text
    return f"{number:.0f}" if number.is_integer() else f"{number:.7g}"
