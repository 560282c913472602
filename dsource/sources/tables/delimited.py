"""CSV and TSV files, also as spreadsheets save them. Python's `csv` reads the first rows, and Arrow the whole file."""

import codecs
import contextlib
import dataclasses
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.listing import is_litter
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary
from dsource.sources.tables.header import (
    MAX_ROW_BYTES,
    Dialect,
    Head,
    Row,
    filled,
    first_rows,
    number_cells,
    rewritten,
    without_empty_end,
)
from dsource.sources.values import as_mask

# Arrow reads some thirty blocks ahead, so small ones save memory. A row must fit into a block.
_USUAL_BLOCK_BYTES = 2**18
_LONG_ROW = "straddl"  # in Arrow's error
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|totale|average|mean):?")


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The table in one file. `numbers` are those of its rows as the user sees them there."""

    file: str
    table: pa.Table
    numbers: np.ndarray
    decimal: str | None = "."
    has_header: bool = True


@contextlib.contextmanager
def blaming(path: Path, encoding: str) -> Iterator[None]:
    """Turn a failure to read the file into an error that names it."""
    try:
        yield
    except DsourceError:
        raise
    except (UnicodeError, pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise DsourceError(
                f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in --set encoding=cp1252 "
                "(Excel's CSV in Western Europe and America) or --set encoding=utf-16 (its Unicode Text)."
            ) from None
        if _LONG_ROW in str(error):
            raise DsourceError(
                f"{path} has a row past the limit of {MAX_ROW_BYTES:,} bytes, or a quote that is never closed."
            ) from None
        raise DsourceError(f"{path} cannot be read ({str(error)[:200]}). Save or copy it again.") from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise DsourceError(f"{encoding!r} is not a text encoding. Use one such as utf-8 or cp1252.") from None


def read_text(path: Path, encoding: str) -> str:
    with blaming(path, encoding):
        return path.read_text(encoding=encoding).removeprefix("\ufeff")


def unpacked(path: Path) -> BinaryIO:
    """Open a file that may be compressed."""
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return cast(BinaryIO, lzma.open(path))
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not any(map(is_litter, name.split("/")))]
            members = [name for name in members if not name.endswith("/")]
            if len(members) != 1:
                raise DsourceError(f"{path} holds {len(members)} files. Unpack it, and give the folder.")
            return cast(BinaryIO, archive.open(members[0]))
    codec = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(suffix)
    return pa.input_stream(pa.OSFile(bytes(path)), compression=codec)


def read_delimited(
    path: Path, file: str, content: Callable[[], BinaryIO], dialect: Dialect, summary: Summary, *, head_only: bool
) -> Sheet:
    """Return every cell as text, without the spaces around it. `content` opens the text."""
    with blaming(path, dialect.encoding):
        with io.TextIOWrapper(content(), dialect.encoding, newline="") as stream:
            head = Head(path, stream.read(MAX_ROW_BYTES).removeprefix("\ufeff"), dialect)
        if head.titles:
            summary.leave_out(f"{file} row {names.listed(head.titles)} (beside the header)", warn=False)
        if head_only:
            table, numbers = _as_table([row for row in head.rows if row[0] >= head.first_row], head.width)
        else:
            try:
                table, numbers = _WholeFile(path, file, content, head, summary).read(dialect, _USUAL_BLOCK_BYTES)
            except pa.ArrowInvalid as error:
                if _LONG_ROW not in str(error):
                    raise
                table, numbers = _WholeFile(path, file, content, head, summary).read(dialect, MAX_ROW_BYTES)
    table, numbers = _without_repeated_headers_and_totals(file, table, numbers, head.header, summary)
    header = head.header or [f"column{place + 1}" for place in range(head.width)]
    return Sheet(file, table.rename_columns(header), numbers, head.decimal, bool(head.header))


class _WholeFile:
    def __init__(self, path: Path, file: str, content: Callable[[], BinaryIO], head: Head, summary: Summary) -> None:
        self._content = content
        self._path, self._file, self._head, self._summary = path, file, head, summary
        self._irregular: list[tuple[int, str]] = []

    def read(self, dialect: Dialect, block_bytes: int) -> tuple[pa.Table, np.ndarray]:
        head, keys = self._head, list(map(str, range(self._head.width)))
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block_bytes, column_names=keys, encoding=dialect.encoding
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=head.separator,
            quote_char=head.quoting and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._keep_for_later,
        )
        schema = pa.schema(dict.fromkeys(keys, pa.string()))
        converting = pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True)
        batches, kept, size, count = [], [np.zeros(0, bool)], 0, 0
        with self._opened(dialect) as stream, pyarrow.csv.open_csv(stream, reading, parsing, converting) as reader:
            for batch in reader:
                batch = pa.record_batch(list(map(_trimmed, batch.columns)), schema=schema)
                is_kept = np.any([as_mask(column.is_valid()) for column in batch.columns], axis=0)
                above = head.first_row - 1 - sum(number < head.first_row for number, _ in self._irregular[:1000])
                is_kept[: max(0, above - count)] = False
                if not is_kept.all():
                    batch = batch.filter(is_kept)
                batches.append(batch)
                kept.append(is_kept)
                size, count = size + batch.nbytes, count + len(is_kept)
                check_memory(size, self._path)
        pa.default_memory_pool().release_unused()  # Arrow's reader had read ahead.
        numbers = np.arange(1, count + len(self._irregular) + 1, dtype=np.int32)
        numbers = np.delete(numbers, [number - 1 for number, _ in self._irregular])[np.concatenate(kept)]
        table = pa.Table.from_batches(batches, schema)
        if head.quoting and dialect.quoting is None and head.width > 1:
            self._refuse_swallowed_rows(table, numbers)
        mended = self._mended_rows(numbers)
        if not mended:
            return table, numbers
        more, more_numbers = _as_table(mended, head.width)
        numbers = np.concatenate([numbers, more_numbers])
        return pa.concat_tables([table, more]).take(np.argsort(numbers)), np.sort(numbers)

    def _opened(self, dialect: Dialect) -> BinaryIO:
        if not self._head.rewrites:
            return self._content()
        content, encoder = io.BytesIO(), codecs.getincrementalencoder(dialect.encoding)()
        with io.TextIOWrapper(self._content(), dialect.encoding, newline="") as stream:
            while text := stream.read(MAX_ROW_BYTES) + stream.readline(MAX_ROW_BYTES):
                content.write(encoder.encode(rewritten(text, self._head.rewrites)))
                check_memory(content.tell(), self._path)
        content.seek(0)
        return content

    def _keep_for_later(self, row: pyarrow.csv.InvalidRow) -> str:
        self._irregular.append((row.number, row.text))
        return "skip"

    def _refuse_swallowed_rows(self, table: pa.Table, numbers: np.ndarray) -> None:
        """A quote that is only text joins the rows up to the next one into a cell, which then ends in a whole row."""
        separator = re.escape(self._head.separator)
        pattern = "\t.*\n|\n.*\t"
        if self._head.separator != "\t":  # Prose has commas too, but not the same number in line after line.
            cell = f"[^{separator}\n]*"
            pattern = f"(\n{cell}({separator}{cell}){{{min(self._head.width - 1, 200)}}}){{3}}$"
        for column in table.columns:
            if pc.any(pc.match_substring(column, "\n")).as_py():
                swallowing = numbers[as_mask(pc.match_substring_regex(column, pattern))]
                if len(swallowing):
                    raise DsourceError(
                        f"{self._path} row {swallowing[0]} has a quoted cell that seems to hold the rows after it. If "
                        "the quote is only text, pass --set quoting=false. If the cell is right, --set quoting=true."
                    )

    def _mended_rows(self, regular: np.ndarray) -> list[Row]:
        """Return the rows in which Arrow counted another number of cells, and that fit all the same."""
        head, mended, notes = self._head, [], []
        least, last = len(without_empty_end(head.header)) or head.width, regular.max(initial=head.first_row)
        for number, text in self._irregular:
            rows = first_rows(text, head.separator, quoting=head.quoting)
            if number < head.first_row or not rows:
                continue
            cells = rows[0][1]
            if len(cells) >= least and len(without_empty_end(cells)) <= head.width:
                mended.append((number, cells))
            elif text.startswith("#") or (number > last and filled(cells) == 1):
                notes.append(number)
            else:
                raise DsourceError(
                    f"{self._path} row {number} has {names.counted(len(cells), 'cell')}, where the table has "
                    f"{head.width} columns: {text[:80]!r}. Correct the row, and put quotes around a cell that holds "
                    f"{head.separator!r}. If the file is misread, set separator, header_row or quoting=false."
                )
        if notes:
            self._summary.leave_out(f"{self._file} row {names.listed(notes, 5)} (a note, with no columns)")
        return mended


def _trimmed(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(cells)
    if trimmed.equals(cells):
        return cells
    # Arrow takes a quote that follows a space for text.
    unquoted = pc.replace_substring(pc.replace_substring_regex(trimmed, '(?s)^"(.*)"$', r"\1"), '""', '"')
    trimmed = pc.if_else(pc.starts_with(cells, ' "'), unquoted, trimmed)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _as_table(rows: Sequence[Row], width: int) -> tuple[pa.Table, np.ndarray]:
    padded = [cells + [""] * (width - len(cells)) for _, cells in rows]
    columns = {str(place): pa.array([row[place] or None for row in padded], pa.string()) for place in range(width)}
    return pa.table(columns), np.array([number for number, _ in rows], np.int32)


def _without_repeated_headers_and_totals(
    file: str, table: pa.Table, numbers: np.ndarray, header: list[str], summary: Summary
) -> tuple[pa.Table, np.ndarray]:
    named = [(column, name) for column, name in zip(table.columns, header, strict=False) if name][-4:]
    if len(named) < 2 or not len(numbers):
        return table, numbers
    is_extra = np.all([as_mask(pc.equal(column, name)) for column, name in named], axis=0)
    if all(name.isdigit() for _, name in named):
        is_extra[:] = False
    if is_extra.any():
        summary.leave_out(f"{file} row {names.listed(numbers[is_extra].tolist(), 5)} (the header again)")
    last = [(column, column[-1].as_py()) for column in table.columns if column[-1].is_valid]
    for column, cell in last:
        is_total = _TOTAL.fullmatch(cell) and pc.sum(pc.equal(column, cell)).as_py() == 1
        if is_total and number_cells([[cell for _, cell in last]]).sum() == len(last) - 1:
            summary.leave_out(f"{file} row {numbers[-1]} ({cell})")
            is_extra[-1] = True
    if not is_extra.any():
        return table, numbers
    return table.filter(~is_extra), numbers[~is_extra]
