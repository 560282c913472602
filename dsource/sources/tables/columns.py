"""The kinds of feature that a column can be. Each reads its rows as they are, encodes them, and shows one.

What a column learns from the data, it learns from the training rows.
"""

import abc
import functools
import re
import unicodedata
import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from dsource.nest import Element
from dsource.sources.encoding import Scales
from dsource.sources.preparation import Preparation
from dsource.sources.values import date_text, is_blurred
from dsource.spec import Spec

OTHER = "(missing or new)"
# An outlier further out than this many deviations would only make training diverge.
_FURTHEST = 10
_VALUES_AT_ONCE = 2**16
# Neither is a square, which scoring would try as a picture.
_PROSE_WIDTH, _PHRASE_WIDTH = 2000, 60
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.


class Column(abc.ABC):
    """One feature. `specs` has its key, and may have a second one that marks its missing values."""

    kind: str
    width: int  # of its encoding

    def __init__(self, key: str, spec: Spec) -> None:
        self.key, self.specs = key, {key: spec}

    @abc.abstractmethod
    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def encode(self, rows: np.ndarray, scales: Scales, out: np.ndarray) -> None:
        """Write these rows' encodings into `out`, which holds zeros and has the shape (rows, width)."""

    def shown(self, example: dict[str, Element]) -> Element:
        """Return what to draw for one example."""
        return example[self.key]


class Numbers(Column):
    """Numbers, dates as days since 1970, or vectors. A missing one is read as the mean, and marked if train has any."""

    def __init__(self, key: str, values: np.ndarray, train: np.ndarray, kind: str = "number") -> None:
        self._dtype = np.dtype("float64" if values.ndim == 1 and is_blurred(values, 1e-4) else "float32")
        super().__init__(key, Spec(values.shape[1:], self._dtype))
        self.kind, self._values = kind, values
        self.mean, self.deviation, is_incomplete = mean_and_deviation(values, train)
        self._has_gaps = bool(np.isnan(values).any())
        self._marker = None
        if is_incomplete:
            self._marker = f"{key} (missing)"
            self.specs[self._marker] = Spec(values.shape[1:], "bool")
        self.width = self.mean.size * len(self.specs)

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        values = self._values[rows].astype(self._dtype, copy=False)
        if not self._has_gaps:
            return {self.key: values}
        is_missing = np.isnan(values)
        filled = np.where(is_missing, self.mean.astype(self._dtype).reshape(values.shape[1:]), values)
        if self._marker:
            return {self.key: filled, self._marker: is_missing}
        return {self.key: filled}

    def encode(self, rows: np.ndarray, scales: Scales, out: np.ndarray) -> None:
        mean, deviation = map(np.array, scales[self.key])
        values = self._values[rows].reshape(len(rows), self.mean.size)
        is_missing = np.isnan(values)
        out[:, : self.mean.size] = np.where(is_missing, 0, np.clip((values - mean) / deviation, -_FURTHEST, _FURTHEST))
        if self._marker:
            out[:, self.mean.size :] = is_missing

    def shown(self, example: dict[str, Element]) -> Element:
        value = example[self.key]
        if np.ndim(value):
            return value
        if self._marker and example[self._marker]:
            return "(missing)"
        if self.kind == "date":
            return date_text(self._dtype.type(value))
        return f"{float(value):.{7 if self._dtype == np.float32 else 15}g}"


class Categories(Column):
    """Numbers that stand for the values seen in training, and a last one for any other."""

    kind = "category"

    def __init__(self, key: str, texts: list[str], codes: np.ndarray, train: np.ndarray) -> None:
        is_seen = np.zeros(len(texts) + 1, bool)
        is_seen[codes[train]] = True
        seen = np.flatnonzero(is_seen[:-1])
        self.names = [*(texts[code] for code in seen), OTHER]
        super().__init__(key, Spec((), "int32", class_names=self.names))
        renumbered = np.full(len(texts) + 1, len(seen), np.min_scalar_type(len(seen)))
        renumbered[seen] = np.arange(len(seen))
        self._codes, self.width = renumbered[codes], len(self.names)

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {self.key: self._codes[rows].astype(np.int32)}

    def encode(self, rows: np.ndarray, scales: Scales, out: np.ndarray) -> None:
        out[np.arange(len(rows)), self._codes[rows]] = 1

    def shown(self, example: dict[str, Element]) -> Element:
        return self.names[int(example[self.key])]


class Texts(Column):
    """UTF-8 text. Its encoding marks which words it has, hashed into `width` places, and has the length 1."""

    kind = "text"

    def __init__(self, key: str, texts: pa.ChunkedArray, *, is_prose: bool) -> None:
        super().__init__(key, Spec((), "string"))
        self._cells = Blobs(texts.cast(pa.binary()))
        self.is_prose, self.width = is_prose, _PROSE_WIDTH if is_prose else _PHRASE_WIDTH

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {self.key: self._cells[rows]}

    def encode(self, rows: np.ndarray, scales: Scales, out: np.ndarray) -> None:
        for row, text in zip(out, self._cells[rows], strict=True):
            words = _WORD.findall(unicodedata.normalize("NFKC", text.decode()).casefold())
            places = list({_hash(word) % self.width for word in words})
            row[places] = max(1, len(places)) ** -0.5

    def shown(self, example: dict[str, Element]) -> Element:
        return np.asarray(example[self.key], object).item() or "(missing)"


class Pictures(Column):
    """Pictures, which a network takes as they are. `pixels` returns the bytes of some rows in the shape `stored`."""

    kind, width = "picture", 0

    def __init__(
        self, key: str, pixels: Callable[[np.ndarray], np.ndarray], stored: Spec, preparation: Preparation
    ) -> None:
        super().__init__(key, preparation.feature_spec(stored))
        self._pixels, self._stored, self._preparation = pixels, stored, preparation

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {self.key: self._preparation.feature(self._pixels(rows), self._stored)}

    def encode(self, rows: np.ndarray, scales: Scales, out: np.ndarray) -> None:
        """Write nothing, since pictures stay beside the encoded row."""


class Blobs:
    """Random access to a column of bytes. Arrow's `take` would join all its chunks for every call."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._chunks = column.chunks
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        cells = np.empty(len(rows), object)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            cells[places] = np.asarray(self._chunks[owner].take(rows[places] - self._starts[owner]).fill_null(b""))
        return cells


def mean_and_deviation(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return those of the finite values in these rows, for each place of a vector, and whether any is missing."""
    size = values[0].size
    parts = np.array_split(rows, 1 + len(rows) * size // _VALUES_AT_ONCE)
    count, total, squares, is_incomplete = np.zeros(size), np.zeros(size), np.zeros(size), False
    for part in parts:
        found = values[part].reshape(len(part), size).astype(np.float64)
        is_incomplete = is_incomplete or bool(np.isnan(found).any())
        count += np.isfinite(found).sum(axis=0)
        total += found.sum(axis=0, where=np.isfinite(found))
    mean = total / np.maximum(count, 1)
    for part in parts:
        found = values[part].reshape(len(part), size) - mean
        squares += np.square(found).sum(axis=0, where=np.isfinite(found))
    deviation = np.sqrt(squares / np.maximum(count, 1))
    return mean, np.where(deviation > 1e-13 * np.abs(mean), deviation, 1), is_incomplete


@functools.lru_cache(2**16)
def _hash(word: str) -> int:
    return zlib.crc32(word.encode())
