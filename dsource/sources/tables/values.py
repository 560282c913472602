"""Numbers and dates as people write them. Arrow does the parsing; this decides which spelling a column has."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BLANKS = ["", "na", "n/a", "nan", "nat", "null", "none", "missing", "?", "-", "--", ".", "<na>", "\\n"]
_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv"]
NO_VALUE = _BLANKS + _SPREADSHEET_ERRORS

# Currency signs, percent signs and the spaces or apostrophes between thousands change no digit.
_TO_BARE_NUMBER = (
    ("[−–]", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^(-?)[$€£¥₹]\s*|\s*[$€£¥₹%]$", r"\1"),
    (r"^([^-]+)-$", r"-\1"),
    *[("(\\d)[ '\u2019](\\d{3})\\b", r"\1\2")] * 2,  # Twice, since matches cannot overlap.
)
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {".": r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}", ",": r"[1-9]\d{0,2}(\.\d{3})+"}  # India writes 12,34,567.
_NUMBER = {
    mark: rf"(?i)^[+-]?(((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    for mark, grouped in _GROUPED.items()
}
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d/%m/%y"), ("%m/%d/%Y", "%m/%d/%y")
_CLEAR_DATES = ("%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%d/%b/%y", "%b/%d/%Y", "%B/%d/%Y")
_MOMENT = (
    r"(?i)^(?P<date>\w{1,9}[-/. ]+\w{1,9}[-/., ]+\d{1,4})"
    r"(?:[T, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_DAY = 86_400


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column of plain values as strings. One of lists or bytes has none."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return pa.chunked_array([pa.nulls(len(column), pa.string())])
    return column.cast(pa.string())


def is_among(texts: pa.Array, words: Sequence[str]) -> np.ndarray:
    """Return which texts are missing, or are one of `words` in any letter case."""
    return as_mask(pc.is_in(pc.utf8_lower(texts), pa.array(words))) | as_mask(texts.is_null())


def as_mask(flags: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(flags.fill_null(False), bool)


def are_numbers(texts: pa.Array) -> dict[str, np.ndarray]:
    """Return, for each decimal mark, which texts are numbers with it."""
    if as_mask(pc.ascii_is_decimal(texts)).all():  # The patterns cost a millisecond, and a table may be very wide.
        return dict.fromkeys(_NUMBER, np.ones(len(texts), bool))
    bare = _bare(texts)
    return {mark: as_mask(pc.match_substring_regex(bare, pattern)) for mark, pattern in _NUMBER.items()}


def to_numbers(texts: pa.Array, decimal: str) -> np.ndarray:
    """Return float64, with NaN for what is no number."""
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            texts.slice(0, 100).cast(pa.float64())  # A cast that fails is slow, so it is tried on a few first.
            return np.asarray(texts.cast(pa.float64()))
    is_plain = pc.match_substring_regex(texts, rf"^-?\d+([{decimal}]\d+)?$")
    numbers = np.array(_parsed(pc.if_else(is_plain, texts, None), decimal))
    is_odd = as_mask(pc.invert(is_plain))
    if is_odd.any():
        bare = _bare(texts.filter(is_odd))
        valid = pc.if_else(pc.match_substring_regex(bare, _NUMBER[decimal]), bare, None)
        numbers[is_odd] = _parsed(pc.replace_substring(valid, _OTHER_MARK[decimal], ""), decimal)
    return numbers


def date_formats(texts: pa.Array, day_first: bool | None) -> list[Sequence[str]]:
    """Return the readings that fit most of these texts as dates: none, one, or day first and month first."""
    texts = texts.filter(~is_among(texts, NO_VALUE))
    dates = pc.struct_field(pc.extract_regex(texts, _MOMENT), "date").drop_null()
    if 2 * len(dates) <= len(texts):
        return []
    readings: list[Sequence[str]] = [(*_CLEAR_DATES, *_DAY_FIRST), (*_CLEAR_DATES, *_MONTH_FIRST)]
    if day_first is not None:
        del readings[int(bool(day_first))]
    days = [_dates_as_days(dates, formats) for formats in readings]
    fits = [np.isfinite(found).sum() for found in days]
    if 2 * max(fits) <= len(texts):
        return []
    # Dates with dots are day first wherever they are in use.
    if np.array_equal(days[0], days[-1], equal_nan=True) or (fits[0] == fits[-1] and "." in dates[0].as_py()):
        return readings[:1]
    return [formats for formats, fit in zip(readings, fits, strict=True) if fit == max(fits)]


def to_days(values: pa.Array, formats: Sequence[str]) -> np.ndarray:
    """Return the days since 1970 in UTC, with NaN for what is no date."""
    with contextlib.suppress(pa.ArrowInvalid):
        moments = values
        if not pa.types.is_timestamp(values.type):
            values.slice(0, 100).cast(pa.timestamp("us"))
            moments = values.cast(pa.timestamp("us"))
        return (np.asarray(moments) - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    parts = pc.extract_regex(values, _MOMENT)

    def part(name: str) -> np.ndarray:
        return np.asarray(pc.utf8_lpad(pc.struct_field(parts, name).fill_null(""), 1, "0").cast(pa.int64()))

    def has(name: str, text: str) -> np.ndarray:
        return as_mask(pc.equal(pc.utf8_upper(pc.struct_field(parts, name)), text))

    is_late = has("half", "PM")
    hours = np.where(is_late | has("half", "AM"), part("hour") % 12 + 12 * is_late, part("hour"))
    zone = np.where(has("sign", "-"), -1, 1) * (60 * part("zone_hour") + part("zone_minute"))
    seconds = 60 * (60 * hours + part("minute") - zone) + part("second")
    return _dates_as_days(pc.struct_field(parts, "date"), formats) + seconds / _DAY


def date_text(days: float) -> str:
    """Return the day, and the time to the nearest five minutes. float32 holds no finer one."""
    return str(np.datetime64(5 * round(days * 24 * 12), "m")).removesuffix("T00:00").replace("T", " ")


def _bare(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_normalize(texts, "NFKC")
    for pattern, replacement in _TO_BARE_NUMBER:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _parsed(texts: pa.Array, decimal: str) -> np.ndarray:
    return np.asarray(pc.replace_substring(texts, decimal, ".").cast(pa.float64()))


def _dates_as_days(dates: pa.Array, formats: Sequence[str]) -> np.ndarray:
    distinct = dates.fill_null("").dictionary_encode()
    days = np.array([_day_of(date, tuple(formats)) for date in distinct.dictionary.to_pylist()])
    return days[np.asarray(distinct.indices)]


@functools.lru_cache(2**15)
def _day_of(date: str, formats: tuple[str, ...]) -> float:
    for form in formats:
        # Arrow's own strptime lets 31 February pass.
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.strptime(re.sub(r"[-/., ]+", "/", date), form)
            return float((moment - datetime.datetime(1970, 1, 1)).days)
    return np.nan
