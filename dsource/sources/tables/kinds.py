"""Deciding from its training rows which kind of feature each column is."""

import collections
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources.images import common_spec, starts_like_image
from dsource.sources.prepare import MAX_CLASSES, Preparation
from dsource.sources.summary import Summary
from dsource.sources.tables import labels, values
from dsource.sources.tables.columns import Categories, Cells, Column, Numbers, Pictures, Texts, decoded_pictures
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.rows import Rows
from dsource.spec import Spec

KINDS = ("number", "category", "text", "date")
# A column of more distinct words than this is text.
_MANY_CATEGORIES = 1000
_SAMPLE, _SAMPLE_CELLS, _SAMPLE_PICTURES = 2000, 200_000, 200
_LEAST_IN_VECTOR = 64
_PHRASE_WORDS, _PROSE_WORDS = 3, 6
_NUMBER_LIST = r"^\[?\s*(-?\d+(\.\d*)?([eE][-+]?\d+)?[\s,]+){15,}-?\d+(\.\d*)?([eE][-+]?\d+)?\s*\]?$"
_PIXEL_NAME = re.compile(r"(?i)pixel|pix\d|px|\d+x\d+|image|img")


class ColumnReader:
    """Turns the columns of `rows` into features. `train` are the places of the rows that they may learn from."""

    def __init__(
        self, rows: Rows, train: np.ndarray, dialect: Dialect, preparation: Preparation, summary: Summary
    ) -> None:
        self._origins, self._decimal, self._train = rows.origins, rows.decimal, train
        self._dialect, self._preparation, self._summary = dialect, preparation, summary
        size = min(len(train), _SAMPLE, max(50, _SAMPLE_CELLS // rows.table.num_columns))
        self._sampled = np.sort(train[np.random.default_rng(0).choice(len(train), size, replace=False)])

    def read_all(self, cells: dict[str, pa.ChunkedArray], kinds: Mapping[str, str]) -> list[Column]:
        """Return the features. Each column leaves `cells` when it is read, so that its text is freed."""
        series = collections.defaultdict(list)
        for key in cells:
            if key not in kinds:
                series[re.sub(r"\d+", "#", key)].append(key)
        columns, is_alone = [], len(cells) == 1
        for key in list(cells):
            keys = series.pop(re.sub(r"\d+", "#", key), [])
            if len(keys) >= _LEAST_IN_VECTOR and all(self._holds_numbers(cells[one]) for one in keys):
                columns.append(self._vector_of_columns(keys, cells))
            if key in cells:
                columns += filter(None, [self._read(key, cells.pop(key), kinds.get(key), is_alone=is_alone)])
                pa.default_memory_pool().release_unused()
        return columns

    def holds_pictures(self, column: pa.ChunkedArray) -> bool:
        return pa.types.is_binary(column.type) and any(map(starts_like_image, Cells(column)[self._sampled[:8]]))

    def is_prose(self, column: pa.ChunkedArray) -> bool:
        return pa.types.is_string(column.type) and _mean_words(self._sample(column)) > _PHRASE_WORDS

    def decimal_of(self, key: str, column: pa.ChunkedArray) -> str:
        """Return the decimal mark of a column: the one that it shows, or else the one that the table does."""
        if not pa.types.is_string(column.type):
            return "."
        if self._dialect.decimal:
            return self._dialect.decimal
        sample = self._sample(column)
        fits = values.are_numbers(sample)
        if fits["."].sum() != fits[","].sum():
            return max(fits, key=lambda mark: fits[mark].sum())
        if self._decimal:
            return self._decimal
        unclear = sample.filter(fits["."] & values.as_mask(pc.match_substring_regex(sample, "[.,]")))
        if len(unclear):
            raise DsourceError(
                f"In the column {key!r}, {self._example(column, unclear[0])} could have a decimal mark, or a mark "
                "between thousands. Name the decimal mark, with --set decimal=. or --set decimal=,"
            )
        return "."

    def _read(self, key: str, column: pa.ChunkedArray, kind: str | None, *, is_alone: bool) -> Column | None:
        if self.holds_pictures(column):
            cells = Cells(column)
            spec = common_spec(list(cells[self._sampled[:_SAMPLE_PICTURES]]), self._preparation.image_size)
            pixels = functools.partial(decoded_pictures, cells, spec, self._origins.name)
            return Pictures(key, pixels, spec, Preparation(rescale=self._preparation.rescale))
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            return self._vector_of_lists(key, column)
        sample = self._sample(column)
        if not len(sample):
            self._summary.leave_out(f"the column {key} (empty)", warn=column.null_count < len(column))
            return None
        if kind is None and _are_number_lists(sample) and _are_number_lists(column):
            lists = pc.split_pattern_regex(pc.utf8_trim(column, "[] \n"), r"[\s,]+")
            return self._vector_of_lists(key, lists.cast(pa.list_(pa.float32())))
        kind = kind or self._kind_of(column, sample)
        if kind == "number":
            return Numbers(key, self._numbers(key, column), self._train)
        if kind == "date":
            return Numbers(key, self._days(key, column, sample), self._train, kind)
        if kind == "text":
            return Texts(key, values.as_text(column), is_prose=is_alone or _mean_words(sample) >= _PROSE_WORDS)
        if values.is_among(sample, ["false", "true"]).all():
            column = pc.utf8_lower(values.as_text(column))
        categories = Categories(key, *labels.distinct_texts(column), self._train)
        if len(categories.names) > MAX_CLASSES:
            raise DsourceError(f"The column {key!r} is past the limit of {MAX_CLASSES:,} categories. Read it as text.")
        labels.remark_on_spellings(categories.names, f"The column {key}", self._summary)
        return categories

    def _kind_of(self, column: pa.ChunkedArray, sample: pa.Array) -> str:
        if pa.types.is_temporal(column.type):
            return "date"
        if self._holds_numbers(column):
            return "number"
        if values.date_formats(sample, self._dialect.day_first):
            return "date"
        distinct, words = len(sample.unique()), _mean_words(sample)
        repeats = 2 * distinct <= len(sample) and words < _PROSE_WORDS
        if (repeats or (distinct <= 20 and words <= _PHRASE_WORDS)) and len(
            self._in_train(column).unique()
        ) <= _MANY_CATEGORIES:
            return "category"
        return "text"

    def _in_train(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if len(self._train) == len(column):
            return column
        is_train = np.zeros(len(column), bool)
        is_train[self._train] = True
        return column.filter(is_train)

    def _holds_numbers(self, column: pa.ChunkedArray) -> bool:
        """Return whether the values are numbers, apart from a few that cannot be categories among others."""
        if not pa.types.is_string(column.type):
            return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        sample = self._sample(column)
        sample = sample.filter(~values.is_among(sample, values.NO_VALUE))
        if values.as_mask(pc.match_substring_regex(sample, r"^0\d\d+$")).any():  # A postcode, say.
            return False
        is_number = max(values.are_numbers(sample).values(), key=np.sum)
        words = sample.filter(~is_number)
        if len(words) >= is_number.sum():
            return False
        is_varied = len(sample.filter(is_number).unique()) > min(20, max(len(sample) // 2, 4 * len(words.unique())))
        return len(words) <= max(1, len(sample) // 100) or (is_varied and len(words.unique()) <= 3)

    def _numbers(self, key: str, column: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_string(column.type):
            convert = functools.partial(values.to_numbers, decimal=self.decimal_of(key, column))
            return self._converted(key, column, "number", convert)
        return self._converted(key, column, "number", lambda chunk: np.asarray(chunk.cast(pa.float64(), safe=False)))

    def _days(self, key: str, column: pa.ChunkedArray, sample: pa.Array) -> np.ndarray:
        readings: Sequence[Sequence[str]] = [()]
        if not pa.types.is_temporal(column.type):
            readings = values.date_formats(sample, self._dialect.day_first)
        if len(readings) > 1:
            raise DsourceError(
                f"In the column {key!r}, {self._example(column, sample[0])} could have the day or the month first. "
                "Pass --set day_first=true or --set day_first=false."
            )
        if not readings:
            raise DsourceError(f"The column {key!r} holds no dates. Write them like 2024-01-31, or set another kind.")
        return self._converted(key, column, "date", functools.partial(values.to_days, formats=readings[0]))

    def _converted(
        self, key: str, column: pa.ChunkedArray, kind: str, convert: Callable[[pa.Array], np.ndarray]
    ) -> np.ndarray:
        """Return float32, and warn of the cells that hold something else than the column's kind."""
        numbers, start, spoiled = np.empty(len(column), np.float32), 0, []
        for chunk in filter(len, column.chunks):
            converted = convert(chunk)
            with np.errstate(over="ignore"):
                numbers[start : start + len(chunk)] = converted
            gaps = np.flatnonzero(np.isnan(converted))
            if len(gaps) > chunk.null_count and pa.types.is_string(chunk.type):
                spoiled += (start + gaps[~values.is_among(chunk.take(gaps), values.NO_VALUE)]).tolist()
            start += len(chunk)
        if spoiled:
            self._summary.warn(
                f"The column {key} is read as missing in {self._origins.listed(np.array(spoiled))}, where it holds "
                f"no {kind}, such as {column[spoiled[0]].as_py()[:40]!r}. To keep such values, pass "
                f"""--set "kinds={{{key!r}: 'category'}}"."""
            )
        return numbers

    def _vector_of_columns(self, keys: list[str], cells: dict[str, pa.ChunkedArray]) -> Column:
        matrix = np.empty((len(cells[keys[0]]), len(keys)), np.float32)
        for place, key in enumerate(keys):
            matrix[:, place] = self._numbers(key, cells.pop(key))
        return self._vector(f"{keys[0]} to {keys[-1]}", matrix)

    def _vector_of_lists(self, key: str, column: pa.ChunkedArray) -> Column | None:
        item = getattr(column.type, "value_type", pa.null())
        is_numeric = pa.types.is_integer(item) or pa.types.is_floating(item)
        if is_numeric and not column.null_count and len(pc.list_value_length(column).unique()) == 1:
            flat = np.asarray(pc.list_flatten(column).cast(pa.float32(), safe=False))
            if flat.size:
                return self._vector(key, flat.reshape(len(column), -1))
        self._summary.leave_out(f"the column {key} (neither pictures nor lists of numbers of one length)")
        return None

    def _vector(self, key: str, matrix: np.ndarray) -> Column:
        """Return a picture for bytes that are named as pixels and fill a square, as in MNIST's CSV files."""
        side = math.isqrt(matrix.shape[1])
        if _PIXEL_NAME.match(key) and side * side == matrix.shape[1] and matrix.min() >= 0 and 1 < matrix.max() <= 255:
            pixels = matrix.astype(np.uint8)
            if np.array_equal(pixels, matrix):
                pixels = pixels.reshape(-1, side, side)
                return Pictures(key, pixels.__getitem__, Spec((side, side), "uint8"), self._preparation)
        return Numbers(key, matrix, self._train, "vector")

    def _sample(self, column: pa.ChunkedArray) -> pa.Array:
        """Return some values of the training rows as text. A column that is nearly empty gives its first ones."""
        starts = np.cumsum([0, *map(len, column.chunks)])
        parts = np.split(self._sampled, np.searchsorted(self._sampled, starts[1:-1]))
        pieces = zip(column.chunks, parts, starts, strict=False)
        sample = pa.concat_arrays([chunk.take(part - start) for chunk, part, start in pieces if len(part)]).drop_null()
        if not len(sample):
            sample = self._in_train(column).drop_null().slice(0, _SAMPLE).combine_chunks()
        return sample.cast(pa.string())

    def _example(self, column: pa.ChunkedArray, cell: pa.Scalar) -> str:
        return f"{cell.as_py()!r} ({self._origins.name(pc.index(column, cell).as_py())})"


def _are_number_lists(texts: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, _NUMBER_LIST)).as_py())


def _mean_words(texts: pa.Array) -> float:
    """Return the usual number of words. A script without spaces has one for about every twelve bytes."""
    spaces = pc.mean(pc.count_substring(texts, " ")).as_py() or 0
    return max(spaces + 1, (pc.mean(pc.binary_length(texts)).as_py() or 0) / 12)
