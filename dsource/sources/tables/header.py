"""What the first rows of a text table show: its separator, its header, where its data starts and its decimal mark."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from dsource.errors import DsourceError
from dsource.sources import names, values

MAX_COLUMNS = 20_000
MAX_ROW_BYTES = 2**20
HEAD_ROWS = 200
_HEAD_CELLS = 20_000
_SEPARATORS = "\t;|,"  # A tie goes to the first, since commas are also common inside cells.
_FILE_NAME = re.compile(r".+(\.[a-zA-Z]{3,4})")
_NAME = r"[^\d ]+( [^\d ]+){0,2}"
_YEAR = re.compile(r"(1[89]|20)\d\d(\.0)?")
_SENTENCE_WORDS = 6

Rewrite: TypeAlias = tuple[str, str]  # a pattern and its replacement
# These make plain CSV of columns that are lined up with spaces, and of Spark's \" for a quote inside quotes.
_ONE_SPACE: list[Rewrite] = [(r"[ \t]+", " "), (r"(?m)\A# |^ | (?=\r?$)", "")]
_DOUBLED_QUOTES: list[Rewrite] = [(r'(?<!\\)((?:\\\\)*)\\"', r'\1""')]

Row: TypeAlias = tuple[int, list[str]]  # its number from 1, as in a spreadsheet, and its cells


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a text table is written. What is None is worked out from its first rows."""

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    quoting: bool | None = None
    day_first: bool | None = None
    sheet: str | None = None  # of a workbook

    def __post_init__(self) -> None:
        separator = self.separator
        if separator is not None and not (isinstance(separator, str) and len(separator) == 1 and separator.isascii()):
            raise DsourceError(f"separator must be one character, such as ';' or '\\t', not {separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise DsourceError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.header_row is not None and not (isinstance(self.header_row, int) and 0 <= self.header_row < HEAD_ROWS):
            raise DsourceError(f"header_row must be from 1 to {HEAD_ROWS - 1}, or 0 for none, not {self.header_row!r}.")


class Head:
    """The start of a text table, which `text` holds.

    Attributes:
        rewrites: What must be replaced in the file before it is parsed.
        header: The columns' names, or nothing if the table has none.
        first_row: The number of the row at which the data starts.
        titles: The numbers of the rows before that which hold something else than the header.
        decimal: None if no cell shows whether 1,234 is about one or about a thousand.
    """

    def __init__(self, path: Path, text: str, dialect: Dialect) -> None:
        self.separator = dialect.separator or _separator_of(text)
        self.rewrites: list[Rewrite] = []
        if self.separator == " ":
            self.rewrites = _ONE_SPACE
        elif dialect.quoting is not False and _escapes_quotes(text, self.separator):
            self.rewrites = _DOUBLED_QUOTES
        text = rewritten(text, self.rewrites).ljust(len(text))  # Its length tells whether the file goes on.
        self.quoting = bool(dialect.quoting)
        if dialect.quoting is None:
            self.quoting = _uses_quotes(path, text, self.separator)
        self.rows = first_rows(text, self.separator, quoting=self.quoting)
        if not self.rows:
            raise DsourceError(f"{path} is empty. Export it again.")
        self.width = _usual_width(self.rows)
        if self.width > MAX_COLUMNS:
            raise DsourceError(f"{path} has {self.width:,} columns, past the limit of {MAX_COLUMNS:,}. Save arrays.")
        self._find_header(path, dialect.header_row)
        self.decimal = dialect.decimal or self._decimal_mark()

    def _find_header(self, path: Path, header_row: int | None) -> None:
        place = self._header_place()
        if header_row is not None:
            place = next((place for place, row in enumerate(self.rows) if row[0] >= header_row), len(self.rows) - 1)
        (number, cells), below = self.rows[place], [cells for _, cells in self.rows[place + 1 :]]
        sample = below[: max(8, _HEAD_CELLS // self.width)]
        numeric = np.flatnonzero(2 * number_cells(sample).sum(axis=0) > len(sample)).tolist()
        self.titles = [number for number, _ in self.rows[:place]]
        self.header: list[str] = []
        self.first_row = number
        is_header = header_row != 0 if header_row is not None else _is_header(cells, sample, numeric)
        if is_header is None:
            raise DsourceError(
                f"{path} row {number} could be a header or an example. Pass --set header_row={number} for a header, "
                "or --set header_row=0 for none."
            )
        if not is_header:
            return
        self.header, self.first_row = [cells[0].lstrip("# "), *cells[1:]], number + 1
        if len(cells) == self.width - 1 and any(row[-1] for row in below if len(row) == self.width):
            self.header.insert(0, "")  # R names no column for the rows' names.
        self.width = max(self.width, len(without_empty_end(self.header)))
        self.header = (self.header + [""] * self.width)[: self.width]
        for later, (number, cells) in enumerate(self.rows[place + 1 : place + 3], 1):
            if not _explains_header(cells, below[later:], numeric):
                break
            self.titles.append(number)
            self.first_row = number + 1

    def _header_place(self) -> int:
        """Return the place of the first row that spans the table, unless it only groups the names below it."""
        used = max(filled(cells) for _, cells in self.rows)
        for place, (number, cells) in enumerate(self.rows):
            is_index_and_one = used == 2 and not cells[0]
            if (2 * filled(cells) <= used and not is_index_and_one) or (cells[0].endswith(":") and filled(cells) <= 2):
                continue
            if place + 1 == len(self.rows):
                return place
            next_number, following = self.rows[place + 1]
            if cells[0].startswith("#") and following[0].startswith("# "):
                continue
            has_index_column = not cells[0] or len(cells) == self.width - 1  # `,a,b` from pandas, or `a,b` from R
            has_holes = filled(cells) + has_index_column < used
            is_set_apart = next_number > number + 1 or cells[0].startswith("#")
            precedes_names = filled(following) + (not following[0]) >= used and not number_cells([following]).any()
            has_numbers = number_cells([cells for _, cells in self.rows[place + 2 : place + 6]]).any()
            is_title = (has_holes and is_set_apart) or (has_numbers and (has_holes or is_set_apart))
            if not (is_title and precedes_names):
                return place
        return 0

    def _decimal_mark(self) -> str | None:
        cells = [cell for _, row in self.rows for cell in row if "," in cell or "." in cell][:_HEAD_CELLS]
        fits = values.are_numbers(pa.array(cells, pa.string()))
        points, commas = (fits["."] & ~fits[","]).sum(), (fits[","] & ~fits["."]).sum()
        if commas > points:
            return ","
        has_commas = any("," in cell for cell in itertools.compress(cells, fits[","]))
        if points > commas or (self.separator != ";" and not has_commas):
            return "."
        return None


def first_rows(text: str, separator: str, *, quoting: bool = True) -> list[Row]:
    """Return the first rows that hold anything. The last is left off if `text` may end inside it."""
    rows = []
    reader = csv.reader(io.StringIO(text, ""), delimiter=separator, skipinitialspace=separator != " ")
    if not quoting:
        reader = csv.reader(io.StringIO(text, ""), delimiter=separator, quoting=csv.QUOTE_NONE)
    with contextlib.suppress(csv.Error):  # A cell is longer than Python reads.
        for number, cells in enumerate(itertools.islice(reader, HEAD_ROWS), 1):
            if any(map(str.strip, cells)):
                rows.append((number, [cell.strip() for cell in cells]))
    if _may_be_cut(text) and len(rows) > 2:
        rows.pop()
    return rows


def rewritten(text: str, rewrites: Sequence[Rewrite]) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def without_empty_end(cells: Sequence[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]


def number_cells(rows: Sequence[Sequence[str]]) -> np.ndarray:
    """Return which cells are numbers, as an array of rows and columns."""
    lengths = np.array([len(cells) for cells in rows], int)
    fits = values.are_numbers(pa.array(itertools.chain.from_iterable(rows), pa.string()))
    found = np.zeros((len(rows), lengths.max(initial=0)), bool)
    found[np.arange(found.shape[1]) < lengths[:, None]] = fits["."] | fits[","]
    return found


def _may_be_cut(text: str) -> bool:
    return len(text) >= MAX_ROW_BYTES - 1


def _usual_width(rows: Sequence[Row]) -> int:
    """Return the commonest number of cells. Wide rows count more, since a short table may have many titles."""
    counts = collections.Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 4), width), default=1)


def _separator_of(text: str) -> str:
    """Return the mark that gives the most regular rows. Spaces count only between numbers, and not in prose."""
    best = max(_SEPARATORS, key=lambda mark: _regularity(text, mark))
    width = _usual_width(first_rows(text, best))
    if width > 1 and best != "\t":
        return best
    rows = [cells for _, cells in first_rows(rewritten(text, _ONE_SPACE), " ")[:20]]
    is_regular = width == 1 or len(set(map(len, rows))) == 1  # Old files line columns up with both spaces and tabs.
    if is_regular and number_cells(rows[1:]).all(axis=0).sum() > width:
        return " "
    return best


def _regularity(text: str, separator: str) -> float:
    """Return the share of rows that this separator cuts into about the same number of cells, if more than one."""
    rows = first_rows(text, separator)
    if separator == "\t":
        rows = max(rows, first_rows(text, separator, quoting=False), key=len)
    width = _usual_width(rows)
    if width == 1:
        return 0.001 * (separator == ",")
    return sum(max(2, width - 1) <= len(cells) <= width + 1 for _, cells in rows) / len(rows)


def _escapes_quotes(text: str, separator: str) -> bool:
    """Return whether the first rows are sound only if a backslash makes the quote after it text."""

    def is_sound(text: str) -> bool:
        reader = csv.reader(io.StringIO(text, ""), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            list(reader)
        except csv.Error as error:
            return "expected after" not in str(error)
        return True

    return '\\"' in text and not is_sound(text) and is_sound(rewritten(text, _DOUBLED_QUOTES))


def _uses_quotes(path: Path, text: str, separator: str) -> bool:
    """Return False for a TSV file whose quotes are part of its text. A stray quote would swallow the rows after it."""
    reader = csv.reader(io.StringIO(text, ""), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    number, line = 1, 0
    try:
        for _ in itertools.islice(reader, HEAD_ROWS):
            number, line = number + 1, reader.line_num
    except csv.Error as error:
        if "limit" in str(error) or (_may_be_cut(text) and "end of data" in str(error)):
            return True
        if separator == "\t":
            return False
        if reader.line_num > line + 1:
            raise DsourceError(
                f"{path} row {number} opens a quote that it does not close. Correct it, or pass --set quoting=false."
            ) from None
    return True


def _is_header(cells: list[str], below: list[list[str]], numeric: list[int]) -> bool | None:
    """Return whether a table's first row names its columns, or None if it could as well be an example."""
    if not _is_data(cells, below, numeric):
        return None if _could_be_a_labeled_sentence(cells) else True
    columns = [column for column in numeric if column < len(cells)]
    if not columns or _recurring([cell if place not in numeric else "" for place, cell in enumerate(cells)], below):
        return False
    # Numbers name columns too: years in `country,2019,2020`, or wavelengths in `400,410,420`.
    rows = [[row[column] for column in columns if column < len(row)] for row in [cells, *below]]
    year_shares = [np.mean([bool(_YEAR.fullmatch(cell)) for cell in row or [""]]) for row in rows]
    if year_shares[0] == 1 and np.mean(year_shares[1:]) < 0.5:
        steps = np.diff([int(cell[:4]) for cell in rows[0]])
        are_in_order = len(steps) and ((steps > 0).all() or (steps < 0).all())
        return True if are_in_order and np.median(np.abs(steps)) <= 10 else None
    if _is_progression(rows[0]) and 2 * sum(map(_is_progression, rows[1:9])) < len(rows[1:9]):
        return None
    return False


def _is_progression(cells: list[str]) -> bool:
    steps = np.diff(values.to_numbers(pa.array(cells[:50], pa.string()), "."))
    return len(steps) >= 3 and steps[0] != 0 and np.allclose(steps, steps[0])


def _is_data(cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Return whether a table's first row is like the others, so that it has no header."""
    words = [cell for cell, is_number in zip(cells, number_cells([cells])[0], strict=True) if not is_number]
    numbers = [cell for cell in cells if cell not in words]
    recurring = _recurring(cells, below)
    new_words = [cell for cell in words if cell not in recurring]
    is_counting = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))  # pandas' default names
    could_be_names = [cell for cell in new_words if len(cell) > 1 and re.fullmatch(_NAME, cell)]
    if (is_counting and words == new_words) or "label" in words or names.label_keys(could_be_names):
        return False
    if numeric:
        known = [cell for column, cell in enumerate(cells) if column in numeric and cell.lower() not in values.NO_VALUE]
        return bool(known) and bool(number_cells([known]).all())
    file_names = filter(None, map(_FILE_NAME.fullmatch, cells))
    is_file = any(other.endswith(name[1]) for name in file_names for row in below[:1] for other in row)
    return all(cells) and (bool(recurring) or is_file)


def _could_be_a_labeled_sentence(cells: list[str]) -> bool:
    is_sentence = any(len(cell.split()) >= _SENTENCE_WORDS and not cell.endswith("?") for cell in cells)
    return len(cells) == 2 and is_sentence and not names.label_keys([min(cells, key=len)])


def _explains_header(cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Return whether a row below the header holds units, explanations or a line of dashes, and no example."""
    if set("".join(cells)) == {"-"}:
        return True
    units = [cell for column, cell in enumerate(cells) if column in numeric]
    if len(units) < 2 or number_cells([units]).any() or _recurring(cells, below):
        return False
    return any(cell.lower() not in values.NO_VALUE for cell in units)


def _recurring(cells: list[str], below: list[list[str]]) -> set[str]:
    """Return the cells that stand again further down their columns. Columns of categories count alone, if any are."""
    others = [row for row in below if row != cells]
    columns = list(zip(cells, map(set, itertools.zip_longest(*others)), strict=False))
    categories = [(cell, found) for cell, found in columns if 2 * len(found) <= len(others)]
    return {cell for cell, found in categories or columns if cell and cell in found}
