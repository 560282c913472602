"""Cells, numbers and dates as people write them. Arrow does the parsing; this decides which spelling a column has."""

import contextlib
import datetime
import functools
import re
import unicodedata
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
    (r"^(-?)\p{Sc}\s*|\s*[\p{Sc}%]$", r"\1"),
    (r"^([^-]+)-$", r"-\1"),
    *[("(\\d)[ '\u2019](\\d{3})\\b", r"\1\2")] * 2,  # Twice, since matches cannot overlap.
)
# Any word after a number is its unit. Before one it must be a currency, since `room 12` and `B7` are names.
_CURRENCY_CODES = (
    "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR JPY KES KRW MXN MYR NGN NOK "
    "NZD PKR PLN RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR"
)
_CURRENCY = rf"[A-Z]{{0,3}}\p{{Sc}}|{_CURRENCY_CODES.replace(' ', '|')}|Rs\.?|kr\.?|Rp|RM"
_LETTERS = r"a-zA-Z\x{a1}-\x{ffff}"  # Unicode's own class of letters takes Arrow far longer to compile.
_UNIT_WORD = rf"[{_LETTERS}$%][{_LETTERS}$%/.]{{0,11}}"
_WITH_UNIT = (
    rf"^(?P<sign>[<>≤≥~=\s]*[-+−]?)(?P<before>{_CURRENCY})?\s*"
    r"(?P<number>[-+−]?[.,]?\d(?:[\d.,' ]*\d)?(?:[eE][-+]?\d+)?)"
    rf"[\s\pZ]*(?P<after>/?{_UNIT_WORD}[23]?(?: {_UNIT_WORD})?)?$"
)
_BOUND = r"^[<>≤≥~]=?\s*|\+$"
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {".": r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}", ",": r"[1-9]\d{0,2}(\.\d{3})+"}  # India writes 12,34,567.
_NUMBER = {
    mark: rf"(?i)^[+-]?(((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    for mark, grouped in _GROUPED.items()
}
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d/%m/%y"), ("%m/%d/%Y", "%m/%d/%y")
_CLEAR_DATES = ("%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%d/%b/%y", "%b/%d/%Y", "%B/%d/%Y", "%G/W%V/%u")
_YEAR, _MONTH = r"(1[89]\d\d|20\d\d|2100)", r"(0[1-9]|1[0-2])"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +"
# These are written out as whole dates first. Each is taken only if it fits all of a column's sample.
_SHORT_DATES = (
    (rf"^{_YEAR}{_MONTH}(0[1-9]|[12]\d|3[01])(?:\.0)?$", r"\1-\2-\3"),
    (rf"^{_YEAR}{_MONTH}([0-3]\d)[T _]?([0-2]\d)([0-5]\d)([0-5]\d)Z?$", r"\1-\2-\3 \4:\5:\6"),
    (rf"^{_YEAR}[-/M]?{_MONTH}$", r"\1-\2-01"),
    (rf"^{_YEAR}[-/M](0?[1-9]|1[0-2])$", r"\1/\2/01"),
    (rf"^(0?[1-9]|1[0-2])[-/]{_YEAR}$", r"\2/\1/01"),
    (rf"^([a-zA-Z]{{3,9}})[-/., ]+{_YEAR}$", r"01/\1/\2"),
    (rf"^{_YEAR}[-/ ]([a-zA-Z]{{3,9}})$", r"01/\2/\1"),
    (rf"^{_YEAR}-?(W[0-5]\d)$", r"\1/\2/1"),
    (rf"^([0-3]\d)([0-3]\d){_YEAR}$", r"\1/\2/\3"),
    (rf"^(\d\d?)([a-zA-Z]{{3}}){_YEAR}$", r"\1/\2/\3"),
    (rf"^{_WEEKDAY}([a-zA-Z]{{3}} +\d\d?) ([\d:]{{8}}(?: [-+]\d{{4}}| UTC)?) {_YEAR}$", r"\1 \3 \2"),  # C's ctime
    (rf"^{_WEEKDAY}(.*\d.*)$", r"\1"),
    (r"^([a-zA-Z]{3})-(\d\d)$", r"01/\1/\2"),  # Excel's way with months
    (r"(?i)^((?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?: ?[AP]M)?)$", r"1970-01-01 \1"),
)
_QUARTERS = [(rf"^{_YEAR}[- ]?Q{n + 1}$|^Q{n + 1}[- ]?{_YEAR}$", rf"\1\2-{3 * n + 1:02}-01") for n in range(4)]
_MOMENT = (
    r"(?i)^(?P<date>\w{1,9}[-/. ]+\w{1,9}[-/., ]+\d{1,4})"
    r"(?:[T, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_DAY = 86_400


def is_string(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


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


def distinct_texts(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values in sorted order, and each row's place among them, or -1 if it is empty."""
    found = column.unique().drop_null()
    spelled = [unicodedata.normalize("NFC", text).strip() for text in found.cast(pa.string()).to_pylist()]
    texts = sorted(set(spelled) - {""})
    places = {text: place for place, text in enumerate(texts)}
    renumbered = np.array([*(places.get(text, -1) for text in spelled), -1], np.int32)
    return texts, renumbered[np.asarray(pc.index_in(column, found).fill_null(-1))]


def says_the_same(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    pairs = pa.table({"one": as_text(one), "other": as_text(other)}).drop_null()
    counts = {len(pairs.group_by(keys).aggregate([])) for keys in (["one"], ["other"], ["one", "other"])}
    return len(counts) == 1 and 0 < counts.pop() < len(pairs)


def spelling(text: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m|\x00", "", text)  # A terminal's colours, and the padding of fixed-width exports.
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def mean_words(texts: pa.Array) -> float:
    """Return the usual number of words. A script without spaces has one for about every twelve bytes."""
    spaces = pc.mean(pc.count_substring(texts, " ")).as_py() or 0
    return max(spaces + 1, (pc.mean(pc.binary_length(texts)).as_py() or 0) / 12)


def units_of(texts: pa.Array) -> list[str | None]:
    """Return each text's unit or currency, "" for a bare number, and None for what is no number."""
    parts = pc.extract_regex(texts, _WITH_UNIT)
    units = pc.binary_join_element_wise(pc.struct_field(parts, "before"), pc.struct_field(parts, "after"), "")
    # `1 Year` and `2 years` agree, but `m` and `ms` do not.
    return pc.replace_substring_regex(pc.utf8_lower(units), r"([a-z]{2})s?\.?$", r"\1").to_pylist()


def only_unit(texts: pa.Array) -> str:
    """Return the unit that nearly all these numbers have, if there is no other."""
    units = units_of(texts.filter(~is_among(texts, [*NO_VALUE, "0"])))
    found = set(units) - {"", None}
    if len(found) == 1 and 10 * units.count(next(iter(found))) >= 9 * len(units):
        return str(found.pop())
    return ""


def without_bounds(texts: pa.Array) -> pa.Array:
    """Return `0.1` for `<0.1`, and `90` for `90+`."""
    return pc.replace_substring_regex(texts, _BOUND, "")


def is_blurred(numbers: np.ndarray, tolerance: float) -> bool:
    """Return whether float32 would move a number by more than this share of their deviation, as it does timestamps."""
    some = numbers[:: 1 + len(numbers) // 100_000]
    some = some[np.isfinite(some)]
    with np.errstate(over="ignore"):
        return len(some) > 0 and np.abs(some - some.astype(np.float32)).max() > tolerance * some.std() > 0


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Return float32 if that loses nothing which standardizing would keep, and else the numbers as they are."""
    if is_blurred(numbers, 1e-6):
        return numbers
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def are_numbers(texts: pa.Array) -> dict[str, np.ndarray]:
    """Return, for each decimal mark, which texts are numbers with it."""
    if as_mask(pc.ascii_is_decimal(texts)).all():  # The patterns cost a millisecond, and a table may be very wide.
        return dict.fromkeys(_NUMBER, np.ones(len(texts), bool))
    bare = _bare(texts)
    return {mark: as_mask(pc.match_substring_regex(bare, pattern)) for mark, pattern in _NUMBER.items()}


def without_unit(texts: pa.Array, unit: str) -> pa.Array:
    if not unit:
        return texts
    has_unit = pa.array([found == unit for found in units_of(texts)])
    return pc.if_else(has_unit, pc.replace_substring_regex(texts, _WITH_UNIT, r"\1\3"), texts)


def to_numbers(texts: pa.Array, decimal: str, unit: str = "") -> np.ndarray:
    """Return float64, with NaN for what is no number, or has another unit."""
    texts = without_unit(texts, unit)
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


def short_date_forms(texts: pa.Array) -> Sequence[tuple[str, str]]:
    """Return what makes whole dates of these texts, if all are of one form, such as months or times of day."""
    texts = texts.filter(~is_among(texts, NO_VALUE)).unique()
    for rewrites in [*([form] for form in _SHORT_DATES), _QUARTERS]:
        if pc.all(pc.match_substring_regex(texts, "|".join(pattern for pattern, _ in rewrites))).as_py():
            return rewrites
    return []


def rewritten(texts: pa.Array, rewrites: Sequence[tuple[str, str]]) -> pa.Array:
    for pattern, replacement in rewrites:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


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
        return _parsed(pc.utf8_lpad(pc.struct_field(parts, name).fill_null(""), 1, "0"), ",")

    def has(name: str, text: str) -> np.ndarray:
        return as_mask(pc.equal(pc.utf8_upper(pc.struct_field(parts, name)), text))

    is_late = has("half", "PM")
    hours = np.where(is_late | has("half", "AM"), part("hour") % 12 + 12 * is_late, part("hour"))
    zone = np.where(has("sign", "-"), -1, 1) * (60 * part("zone_hour") + part("zone_minute"))
    seconds = 60 * (60 * hours + part("minute") - zone) + part("second")
    return _dates_as_days(pc.struct_field(parts, "date"), formats) + seconds / _DAY


def date_text(days: np.floating) -> str:
    """Return the day and the time: to the second, or to five minutes if float32 holds no finer one."""
    step = 300 if days.dtype == np.float32 and abs(days) > 100 else 1
    moment = np.datetime64(step * round(float(days) * _DAY / step), "s")
    return str(moment).removesuffix(":00").removesuffix("T00:00").replace("T", " ")


def _bare(texts: pa.Array) -> pa.Array:
    return rewritten(pc.utf8_normalize(texts, "NFKC"), _TO_BARE_NUMBER)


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
