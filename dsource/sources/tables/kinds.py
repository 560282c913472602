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
from dsource.sources import labels, names, values
from dsource.sources.images import Decoding, starts_like_image
from dsource.sources.preparation import Preparation
from dsource.sources.summary import Summary
from dsource.sources.tables import roles
from dsource.sources.tables.columns import Blobs, Categories, Column, Numbers, Pictures, Texts
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.rows import Rows
from dsource.spec import Spec

KINDS = ("number", "bounded", "category", "text", "date", "ignored")
_CODE_WORDS = {"zip", "zipcode", "postcode", "postal", "plz", "fips", "code", "phone", "sku", "isbn", "ean", "account"}
_DATE_WORDS = {"date", "day", "month", "period", "time", "dt", "yyyymm", "yyyymmdd"}
_MOST_UNITS = 8
_SIGN = r"(?P<sign>[\p{Sc}%])"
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
        self,
        rows: Rows,
        train: np.ndarray,
        dialect: Dialect,
        decoding: Decoding,
        preparation: Preparation,
        summary: Summary,
    ) -> None:
        self._origins, self._decimal, self._train = rows.origins, rows.decimal, train
        self._dialect, self._decoding, self._preparation, self._summary = dialect, decoding, preparation, summary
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
            if len(keys) >= _LEAST_IN_VECTOR and all(self._holds_plain_numbers(cells[one]) for one in keys):
                columns.append(self._vector_of_columns(keys, cells))
            if key in cells:
                columns += filter(None, [self._read(key, cells.pop(key), kinds.get(key), is_alone=is_alone)])
                pa.default_memory_pool().release_unused()
        return columns

    def holds_pictures(self, column: pa.ChunkedArray) -> bool:
        return pa.types.is_binary(column.type) and any(map(starts_like_image, Blobs(column)[self._sampled[:8]]))

    def is_prose(self, column: pa.ChunkedArray) -> bool:
        return pa.types.is_string(column.type) and values.mean_words(self._sample(column)) > _PHRASE_WORDS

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
            return self._pictures(key, Blobs(column))
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            return self._vector_of_lists(key, column)
        sample = self._sample(column)
        if not len(sample):
            self._summary.leave_out(f"the column {key} (empty)", warn=column.null_count < len(column))
            return None
        if kind is None and _are_number_lists(sample) and _are_number_lists(column):
            lists = pc.split_pattern_regex(pc.utf8_trim(column, "[] \n"), r"[\s,]+")
            return self._vector_of_lists(key, lists.cast(pa.list_(pa.float64())))
        if kind is None:
            self._summary.chose_unless_given(kinds=None)
            kind = self._kind_of(key, column, sample)
        return self._read_as(kind, key, column, sample, is_alone=is_alone)

    def _read_as(self, kind: str, key: str, column: pa.ChunkedArray, sample: pa.Array, *, is_alone: bool) -> Column:
        if kind in ("number", "bounded"):
            return self._measures(key, column, sample, is_bounded=kind == "bounded")
        if kind == "date":
            return Numbers(key, self._days(key, column, sample), self._train, kind)
        if kind == "text":
            return Texts(key, values.as_text(column), is_prose=is_alone or values.mean_words(sample) >= _PROSE_WORDS)
        if values.is_among(sample, ["false", "true"]).all():
            column = pc.utf8_lower(values.as_text(column))
        categories = Categories(key, *values.distinct_texts(column), self._train)
        labels.remark_on_spellings(categories.names, f"The column {key}", self._summary)
        return categories

    def _pictures(self, key: str, blobs: Blobs) -> Column:
        decoding = self._decoding.fitted(list(blobs[self._sampled[:_SAMPLE_PICTURES]]), self._summary)

        def pixels(rows: np.ndarray) -> np.ndarray:
            return decoding.decode_all(
                list(blobs[rows]), lambda place: f"The picture in {self._origins.name(rows[place])}"
            )

        return Pictures(key, pixels, decoding.spec, Preparation(rescale=self._preparation.rescale))

    # Which kind.

    def _kind_of(self, key: str, column: pa.ChunkedArray, sample: pa.Array) -> str:
        known = sample.filter(~values.is_among(sample, values.NO_VALUE))
        if pa.types.is_temporal(column.type):
            return "date"
        if roles.is_named_as_id(key) and not roles.has_fractions(sample):
            return "category"
        if self._are_short_dates(key, known):
            return "date"
        if self._holds_plain_numbers(column):
            self._refuse_mixed_signs(key, column, known)
            return "number" if values.without_bounds(known).equals(known) else "bounded"
        if values.date_formats(sample, self._dialect.day_first):
            return "date"
        return self._kind_of_words(key, column, sample, known)

    def _kind_of_words(self, key: str, column: pa.ChunkedArray, sample: pa.Array, known: pa.Array) -> str:
        """Return the kind of cells that are neither dates nor plain numbers, such as `7 kg`, `<0.1` or `007`."""
        unit = values.only_unit(known)
        measures = values.without_bounds(values.without_unit(known, unit))
        is_bounded = not values.without_bounds(known).equals(known)
        # `0, 1, 2, 3+` and postcodes that repeat are better off as categories, but `36 months` is a number.
        if (not unit or is_bounded) and self._repeats(column, sample):
            return "category"
        if not _are_mostly_numbers(measures):
            return "category" if self._repeats(column, sample) else self._text_unless_measured(key, known)
        if _has_leading_zeros(known) and not unit:
            if _CODE_WORDS.intersection(names.own_words(key)):
                return "category" if len(column.unique()) <= labels.MAX_CLASSES else "text"
            self._summary.remarks.append(f"The column {key} is read as numbers. For codes, {_advice(key, 'category')}")
        return "bounded" if is_bounded else "number"

    def _are_short_dates(self, key: str, known: pa.Array) -> bool:
        """202401 could be a quantity, but hardly three that differ, nor one in a column `month`."""
        if not len(known) or not 4 <= len(known[0].as_py()) <= 40:
            return False
        forms = values.short_date_forms(known)
        is_telling = len(known.unique()) >= 3 or _DATE_WORDS.intersection(names.own_words(key))
        return bool(forms and is_telling and values.date_formats(values.rewritten(known, forms), day_first=None))

    def _repeats(self, column: pa.ChunkedArray, sample: pa.Array) -> bool:
        """Return whether a column has few enough values to be a category."""
        distinct, words = len(sample.unique()), values.mean_words(sample)
        are_few = distinct <= 20 and words <= _PHRASE_WORDS
        recur = 2 * distinct <= len(sample) and words < _PROSE_WORDS
        return (are_few or recur) and len(self._in_train(column).unique()) <= _MANY_CATEGORIES

    def _text_unless_measured(self, key: str, known: pa.Array) -> str:
        """Hashing would lose the order of numbers, so a column that has many is refused, or named."""
        units = collections.Counter(values.units_of(known))
        measured = len(known) - units.pop(None, 0)
        if 10 * measured >= 9 * len(known) and 1 < len(units) <= _MOST_UNITS:
            raise _mixed_units_error(key, [unit or "none" for unit in units])
        if 2 * measured > len(known) and len(units) <= _MOST_UNITS:
            self._summary.warn(
                f"The column {key} is read as text, but is mostly numbers. For those, {_advice(key, 'bounded')}"
            )
        return "text"

    def _refuse_mixed_signs(self, key: str, column: pa.ChunkedArray, known: pa.Array) -> None:
        if pc.any(pc.match_substring_regex(known, _SIGN)).as_py():
            signs = pc.struct_field(pc.extract_regex(column, _SIGN), "sign").unique().drop_null().to_pylist()
            if len(signs) > 1:
                raise _mixed_units_error(key, signs)

    def _in_train(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if len(self._train) == len(column):
            return column
        is_train = np.zeros(len(column), bool)
        is_train[self._train] = True
        return column.filter(is_train)

    def _holds_plain_numbers(self, column: pa.ChunkedArray) -> bool:
        if not pa.types.is_string(column.type):
            return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        sample = self._sample(column)
        known = sample.filter(~values.is_among(sample, values.NO_VALUE))
        return not _has_leading_zeros(known) and _are_mostly_numbers(known)

    # Their values.

    def _measures(self, key: str, column: pa.ChunkedArray, sample: pa.Array, *, is_bounded: bool) -> Column:
        """Return numbers without their unit, and with the bound in place of a cell such as `<0.1`."""
        kind = "number"
        if pa.types.is_string(column.type):
            unit = "" if _are_mostly_numbers(sample) else values.only_unit(sample)
            if unit:
                kind, column = (
                    f"number in {unit}",
                    pa.chunked_array(values.without_unit(c, unit) for c in column.chunks),
                )
            if is_bounded:
                bare = values.without_bounds(column)
                rows = np.flatnonzero(values.as_mask(pc.not_equal(bare, column)))
                if len(rows):
                    cell, where = column[rows[0]].as_py()[:40], self._origins.listed(rows)
                    self._summary.warn(f"The column {key} has bounds such as {cell!r}, read as their numbers: {where}.")
                column = bare
        return Numbers(key, values.narrowed(self._numbers(key, column)), self._train, kind)

    def _numbers(self, key: str, column: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_string(column.type):
            convert = functools.partial(values.to_numbers, decimal=self.decimal_of(key, column))
            return self._converted(key, column, "number", convert)
        return self._converted(key, column, "number", lambda chunk: np.asarray(chunk.cast(pa.float64(), safe=False)))

    def _days(self, key: str, column: pa.ChunkedArray, sample: pa.Array) -> np.ndarray:
        readings: Sequence[Sequence[str]] = [()]
        if not pa.types.is_temporal(column.type):
            forms = values.short_date_forms(sample)
            column, sample = values.rewritten(values.as_text(column), forms), values.rewritten(sample, forms)
            readings = values.date_formats(sample, self._dialect.day_first)
        if len(readings) > 1:
            raise DsourceError(
                f"In the column {key!r}, {self._example(column, sample[0])} could have the day or the month first. "
                "Pass --set day_first=true or --set day_first=false."
            )
        if not readings:
            raise DsourceError(f"The column {key!r} holds no dates. Write them like 2024-01-31, or set another kind.")
        to_days = functools.partial(values.to_days, formats=readings[0])
        return values.narrowed(self._converted(key, column, "date", to_days))

    def _converted(
        self, key: str, column: pa.ChunkedArray, kind: str, convert: Callable[[pa.Array], np.ndarray]
    ) -> np.ndarray:
        """Return float64, and warn of the cells that hold something else than the column's kind."""
        numbers, start, spoiled = np.empty(len(column)), 0, []
        for chunk in filter(len, column.chunks):
            numbers[start : start + len(chunk)] = converted = convert(chunk)
            gaps = np.flatnonzero(np.isnan(converted))
            if len(gaps) > chunk.null_count and pa.types.is_string(chunk.type):
                spoiled += (start + gaps[~values.is_among(chunk.take(gaps), values.NO_VALUE)]).tolist()
            start += len(chunk)
        if spoiled:
            self._summary.warn(
                f"The column {key} is read as missing in {self._origins.listed(np.array(spoiled))}, where it holds "
                f"no {kind}, such as {column[spoiled[0]].as_py()[:40]!r}. To keep those, {_advice(key, 'category')}"
            )
        return numbers

    def _vector_of_columns(self, keys: list[str], cells: dict[str, pa.ChunkedArray]) -> Column:
        matrix = np.empty((len(cells[keys[0]]), len(keys)), np.float32)
        for place, key in enumerate(keys):
            numbers = values.narrowed(self._numbers(key, cells.pop(key)))
            if values.is_blurred(numbers, 1e-4):
                matrix = matrix.astype(np.float64, copy=False)
            matrix[:, place] = numbers
        return self._vector(f"{keys[0]} to {keys[-1]}", matrix)

    def _vector_of_lists(self, key: str, column: pa.ChunkedArray) -> Column | None:
        item = getattr(column.type, "value_type", pa.null())
        is_numeric = pa.types.is_integer(item) or pa.types.is_floating(item)
        if is_numeric and not column.null_count and len(pc.list_value_length(column).unique()) == 1:
            flat = np.asarray(pc.list_flatten(column).cast(pa.float64(), safe=False))
            if flat.size:
                matrix = flat.reshape(len(column), -1)
                is_blurred = any(values.is_blurred(numbers, 1e-4) for numbers in matrix[:_SAMPLE].T)
                return self._vector(key, matrix if is_blurred else matrix.astype(np.float32))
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


def _has_leading_zeros(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, r"^0\d\d+$")).as_py())


def _are_mostly_numbers(known: pa.Array) -> bool:
    """Return whether these are numbers, apart from a few words that cannot be categories among others."""
    is_number = max(values.are_numbers(known).values(), key=np.sum)
    words, distinct_numbers = known.filter(~is_number), len(known.filter(is_number).unique())
    if len(words) >= is_number.sum():
        return False
    if len(words) <= max(1, len(known) // 100):
        return True
    is_varied = distinct_numbers > min(20, max(len(known) // 2, 4 * len(words.unique())))
    are_strays = len(words.unique()) <= 3 or (20 * len(words) <= len(known) and not any(values.units_of(words)))
    return is_varied and are_strays


def _advice(key: str, kind: str) -> str:
    return f"""pass --set "kinds={{{key!r}: {kind!r}}}"."""


def _mixed_units_error(key: str, units: Sequence[str]) -> DsourceError:
    return DsourceError(
        f"The column {key!r} has numbers in several units: {names.listed(units)}. Convert them to one. If they are "
        f"names, {_advice(key, 'category')}"
    )
