"""A table's rows as vectors, cell by cell, so that no row changes how another is read.

A column has no kind and no list of categories. A cell that is a number or a date falls into bins, and any other cell
into its words. Bins and words are hashed, with the column's name, into one row of a fixed width.
"""

import dataclasses
import functools
import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from dsource import DsourceError
from dsource.nest import Element
from dsource.sources import values

_LEAST_WIDTH, _WIDTH_PER_COLUMN = 4096, 16
# One more entry of each row, in place of a bias: with an input of 1, that would take most of the clip norm.
INTERCEPT = 0.5
_BINS_PER_OCTAVE, _BINS_PER_DEVIATION = 3, 1.5
_FURTHEST = 3  # deviations
# A number whose column has a scale enters three times: standardized, in bins of that, and in bins of its logarithm.
_WEIGHT_OF_AMOUNT, _WEIGHT_OF_RANK, _WEIGHT_OF_SIZE = 0.9, 0.6, 0.5
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.
Cells: TypeAlias = pa.Array | pa.ChunkedArray


class _Entries(NamedTuple):
    rows: np.ndarray
    places: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class ColumnEncoder:
    """`scales` has a noisy mean and deviation for each column that was seen to hold numbers."""

    columns: tuple[str, ...]
    decimal: str = "."
    scales: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    as_words: tuple[str, ...] = ()
    """The columns whose numbers are codes, as the user has said."""

    @property
    def width(self) -> int:
        return max(_LEAST_WIDTH, _WIDTH_PER_COLUMN * len(self.columns))

    def __call__(self, table: Element) -> sparse.csr_matrix:
        """Return a row of about unit length for each of the table's."""
        cells = self.cells_of(table)
        parts = [part for number, key in enumerate(self.columns) for part in self._entries(number, cells[key])]
        rows, places, weights = map(np.concatenate, zip(*parts, strict=True))
        length = len(cells[self.columns[0]])
        encoded = sparse.csr_matrix((weights / len(self.columns) ** 0.5, (rows, places)), (length, self.width - 1))
        return sparse.hstack([encoded, np.full((length, 1), INTERCEPT)], "csr", np.float32)

    def cells_of(self, table: Element) -> dict[str, Cells]:
        """Return the columns of a dict, a data frame, a list of dicts, or an array with the columns in their order."""
        if isinstance(table, list) and table and isinstance(table[0], Mapping):
            table = {key: [row.get(key) for row in table] for key in table[0]}
        names = getattr(table, "column_names", table.keys() if hasattr(table, "keys") else None)
        if names is None:
            array = table if isinstance(table, np.ndarray) else np.array(table, object)
            array = array.reshape(len(array), -1)
            if array.shape[1] != len(self.columns):
                raise DsourceError(f"The model takes the columns {list(self.columns)}, not {array.shape[1]} columns.")
            table = names = dict(zip(self.columns, array.T, strict=True))
        missing = [key for key in self.columns if key not in names]
        if missing:
            raise DsourceError(f"The model needs the columns {missing[:9]}, which the data lacks.")
        return {key: _as_cells(table[key]) for key in self.columns}

    def _entries(self, number: int, cells: Cells) -> Iterator[_Entries]:
        key = self.columns[number]
        if pa.types.is_nested(cells.type):
            yield self._of_lists(key, cells)
            return
        numbers = np.full(len(cells), np.nan) if key in self.as_words else numbers_in(cells, self.decimal)
        rows = np.flatnonzero(np.isfinite(numbers))
        found, weight_of_size = numbers[rows], 1.0
        if key in self.scales:
            mean, deviation = self.scales[key]
            amounts, weight_of_size = np.clip((found - mean) / deviation, -_FURTHEST, _FURTHEST), _WEIGHT_OF_SIZE
            yield _Entries(rows, np.full(len(rows), number), amounts * _WEIGHT_OF_AMOUNT)
            yield from self._in_bins(f"{key}\0rank", rows, amounts * _BINS_PER_DEVIATION, _WEIGHT_OF_RANK)
        octaves = np.log2(1 + np.abs(found) * 2.0**30) * np.sign(found)
        yield from self._in_bins(f"{key}\0size", rows, octaves * _BINS_PER_OCTAVE, weight_of_size)
        others = np.flatnonzero(~np.isfinite(numbers))
        yield self._in_words(key, others, values.as_text(cells.take(others)))

    def _in_bins(self, key: str, rows: np.ndarray, positions: np.ndarray, weight: float) -> Iterator[_Entries]:
        """Share each row's weight between the two bins that its position lies between."""
        lower = np.floor(positions)
        for bins, shares in ((lower, 1 + lower - positions), (lower + 1, positions - lower)):
            distinct, which = np.unique(bins.astype(int), return_inverse=True)
            places = np.array([self._place(key, str(own)) for own in distinct.tolist()], int)
            yield _Entries(rows, places[which], shares * weight)

    def _in_words(self, key: str, rows: np.ndarray, texts: Cells) -> _Entries:
        texts = texts.fill_null("")
        distinct = texts.unique()
        places = [sorted({self._place(key, word) for word in _words(text)}) for text in distinct.to_pylist()]
        counts = np.array(list(map(len, places)), int)
        flat = np.array([place for own in places for place in own], int)
        weights = np.repeat(counts**-0.5, counts)
        by_text = sparse.csr_matrix((weights, flat, np.r_[0, np.cumsum(counts)]), (len(places), self.width))
        by_row = by_text[np.asarray(pc.index_in(texts, distinct), int)].tocoo()
        return _Entries(rows[by_row.row], by_row.col, by_row.data)

    def _of_lists(self, key: str, cells: Cells) -> _Entries:
        """A list of numbers keeps its direction. Any other list or record is read as its words."""
        item_type = getattr(cells.type, "value_type", pa.null())
        if not pa.types.is_floating(item_type):
            texts = pa.array([str(cell or "") for cell in cells.to_pylist()], pa.string())
            return self._in_words(key, np.arange(len(cells)), texts)
        rows = np.asarray(pc.list_parent_indices(cells))
        numbers = np.nan_to_num(np.asarray(pc.list_flatten(cells), float), posinf=0, neginf=0)
        places = (self._place(key, "") + np.arange(len(rows)) - np.searchsorted(rows, rows)) % (self.width - 1)
        return _Entries(rows, places, numbers / np.sqrt(np.bincount(rows, numbers**2)[rows] + 1e-30))

    def _place(self, key: str, token: str) -> int:
        """The first places are for the columns' standardized numbers, and the last is the intercept."""
        return len(self.columns) + _hash(f"{key}\0{token}") % (self.width - 1 - len(self.columns))


def numbers_in(cells: Cells, decimal: str) -> np.ndarray:
    """Return each cell's number, its days since 1970 if it starts with a date as 2024-01-31, or else NaN."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return np.asarray(cells.cast(pa.float64(), safe=False), float)
    texts = pc.utf8_trim_whitespace(values.as_text(cells))
    distinct = texts.unique().drop_null()
    # With a word among them, the parser takes no shortcut that would depend on the other cells.
    numbers = values.to_numbers(pa.concat_arrays([pa.array(["word"]), distinct]), decimal)[1:]
    dates = pc.strptime(pc.utf8_slice_codeunits(distinct, 0, 10), "%Y-%m-%d", "s", error_is_null=True)
    numbers = np.where(np.isnan(numbers), np.asarray(dates.cast(pa.int64()), float) / 86_400, numbers)
    return np.append(numbers, np.nan)[np.asarray(pc.index_in(texts, distinct).fill_null(-1), int)]


def _as_cells(column: Element) -> Cells:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    array = np.asarray(column, object if isinstance(column, list) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.dtype.kind in "biufM" and array.ndim == 1:
        return pa.array(array)
    cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in array.tolist()]
    if any(isinstance(cell, list | np.ndarray) for cell in cells):
        return pa.array(cells)
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _words(text: str) -> list[str]:
    """Return at least one word: a missing value is the empty one, and a cell of marks alone is its own."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    if text in values.NO_VALUE:
        return [""]
    if len(text) < 20 and " " not in text:  # As one word, `<50` differs from `>50`.
        return [text]
    return _WORD.findall(text) or [text]


@functools.lru_cache(2**16)
def _hash(token: str) -> int:
    return zlib.crc32(token.encode(errors="replace"))
