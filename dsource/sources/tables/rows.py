"""Which table files make up a data set, and all their rows as one table that remembers where each came from."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import labels, names
from dsource.sources.listing import (
    Listing,
    files_by_split,
    folder_of,
    is_aside_file,
    natural_order,
    series_of,
    stem_of,
    suffix_of,
)
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary
from dsource.sources.tables import roles
from dsource.sources.tables.delimited import Sheet
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.sheets import PARQUET_SUFFIXES, read_head, read_sheet, tables_in
from dsource.sources.tables.workbooks import WORKBOOK_SUFFIXES, split_sheets
from dsource.sources.values import as_mask, as_text

_SHARD_NAME = re.compile(r"(?i)part|shard|chunk|\d[-_]of[-_]\d|0000|=")


@dataclasses.dataclass(frozen=True)
class Origins:
    """Each row's file and its number there. `starts` are the places where the files begin."""

    files: list[str]
    starts: np.ndarray
    numbers: np.ndarray

    def name(self, row: int) -> str:
        return f"{self.files[np.searchsorted(self.starts, row, 'right') - 1]} row {self.numbers[row]}"

    def listed(self, rows: np.ndarray) -> str:
        text = ", ".join(map(self.name, rows[:3]))
        if len(rows) > 3:
            return f"{text} and {names.counted(len(rows) - 3, 'more row')}"
        return text


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of all files.

    Attributes:
        splits: The places of each split's rows in `table`.
        files: Those of each split.
        identifiers: The columns that only tell the rows apart.
        partial_keys: The columns that some files lack, as a competition's test file lacks the label.
        label_file_key: The one column of a file of labels, such as `y_train.csv`.
    """

    table: pa.Table
    splits: dict[str, np.ndarray]
    files: dict[str, list[str]]
    origins: Origins
    decimal: str | None
    has_header: bool
    identifiers: list[str]
    partial_keys: list[str]
    label_file_key: str | None


def table_files(listing: Listing) -> list[str]:
    """Return the table files, without those that only accompany the others."""
    files = tables_in(listing)
    if listing.is_chosen:
        return files or listing.files
    if not files:
        return split_text_files(listing) or listing.ending_in(["txt"])
    return [file for file in files if not is_aside_file(file)] or files


def split_text_files(listing: Listing) -> list[str]:
    """Return the .txt files that are named after a split, which may be tables."""
    return [file for file in listing.ending_in(["txt"]) if names.split_in(stem_of(file)) and not is_aside_file(file)]


def read_rows(listing: Listing, dialect: Dialect, label_key: object, summary: Summary) -> Rows:
    files = _without_twins(table_files(listing), summary)
    if not files:
        raise DsourceError(f"Found no tables in {listing}. Check the path.")
    if sum("_delta_log/" in file for file in listing.ending_in(["json"])) > 1:
        raise DsourceError(f"{listing} is a Delta table, whose files may hold replaced rows. Export it as Parquet.")
    reader = _SplitReader(listing, dialect, label_key, summary)
    by_split = reader.read_all(sorted(files, key=natural_order))
    owners, sheets = zip(*((split, sheet) for split in by_split for sheet in by_split[split]), strict=True)
    first = sheets[0]
    tables = [_with_columns_of(first, sheet, summary) for sheet in sheets]
    partial = set().union(*(set(first.table.column_names) - set(table.column_names) for table in tables))
    table, starts = _concatenated(tables, listing), np.cumsum([0, *map(len, tables)])
    split_key, places = roles.split_column(table.drop_columns([key for key in table.column_names if key == label_key]))
    if places is None or len(by_split) > 1 or len(np.unique(places)) == 1:
        places = np.repeat(np.array(list(map(names.SPLITS.index, owners)), np.int8), np.diff(starts))
    if split_key:
        table = table.drop_columns([split_key])
    splits = {names.SPLITS[place]: np.flatnonzero(places == place).astype(np.int32) for place in np.unique(places)}
    for split, sheet in zip(owners, sheets, strict=True):
        if not len(sheet.table) and split == "train" and split not in splits:
            raise DsourceError(f"{listing.root / sheet.file} has a header and no rows. Export it again.")
        if not len(sheet.table):
            summary.leave_out_files([sheet.file], "no rows")
    longest = max(tables, key=len)  # Each file may count its ids from the start again.
    return Rows(
        table,
        splits,
        {split: [sheet.file for sheet in by_split.get(split, sheets)] for split in splits},
        Origins([sheet.file for sheet in sheets], starts, np.concatenate([sheet.numbers for sheet in sheets])),
        _common_decimal(sheets),
        first.has_header,
        [key for key in longest.column_names if roles.is_identifier(key, longest[key])],
        sorted(partial),
        reader.label_file_key,
    )


def _concatenated(tables: list[pa.Table], listing: Listing) -> pa.Table:
    """A column that is text in one file, as all of a CSV file's are, becomes text in all."""
    texts = {field.name for table in tables for field in table.schema if pa.types.is_string(field.type)}
    try:
        schemas = [
            [field.with_type(pa.string()) if field.name in texts else field for field in t.schema] for t in tables
        ]
        alike = [t.cast(pa.schema(schema, t.schema.metadata)) for t, schema in zip(tables, schemas, strict=True)]
        return pa.concat_tables(alike, promote_options="permissive")
    except pa.ArrowException as error:
        raise DsourceError(f"The files in {listing} disagree on a column's type ({error}). Save them alike.") from None


class _SplitReader:
    def __init__(self, listing: Listing, dialect: Dialect, label_key: object, summary: Summary) -> None:
        self._listing, self._dialect, self._label_key, self._summary = listing, dialect, label_key, summary
        self.label_file_key: str | None = None
        self._bytes = 0
        self._columns: set[str] = set()  # those of the split that was read first

    def read_all(self, files: list[str]) -> dict[str, list[Sheet]]:
        """Return the sheets of each split."""
        listing, summary = self._listing, self._summary
        sizes = {file: (listing.root / file).stat().st_size for file in files if (listing.root / file).exists()}
        check_memory(sum(sizes.values()), listing.root / files[-1])
        if len(files) == 1 and suffix_of(files[0]) in WORKBOOK_SUFFIXES and self._dialect.sheet is None:
            named = split_sheets(listing.root / files[0])
            if named:
                return {split: [self._read_worksheet(files[0], name)] for split, name in named.items()}
        sheets = {}
        for split, found in files_by_split(listing, files, summary).items():
            empty = [file for file in found if sizes.get(file) == 0]  # Spark writes one for a partition with no rows.
            if len(empty) < len(found):
                summary.leave_out_files(empty, "empty")
                found = [file for file in found if file not in empty]
            sheets[split] = self._read_split(found)
        return sheets

    def _read_worksheet(self, file: str, name: str) -> Sheet:
        self._summary.files.add(file)
        sheet = read_sheet(self._listing, file, dataclasses.replace(self._dialect, sheet=name), self._summary)
        return dataclasses.replace(sheet, file=f"{file} sheet {name}")

    def _read_split(self, files: list[str]) -> list[Sheet]:
        """Return the shards of one split, with their labels joined on if those have a file of their own."""
        label_files = [file for file in files if names.label_keys(names.own_words(stem_of(file)))]
        others = [file for file in files if file not in label_files]
        feature_files = [file for file in others if names.feature_keys([stem_of(file)])] or others
        if len(label_files) != 1 or len(feature_files) != 1:
            sheets = list(map(self._read, self._one_series(files)))
        else:
            self._summary.leave_out_files([file for file in others if file not in feature_files], "other tables")
            sheets = [self._joined(self._read(feature_files[0]), self._read(label_files[0]))]
        self._columns = self._columns or set(map(names.plain, sheets[0].table.column_names))
        return sheets

    def _read(self, file: str) -> Sheet:
        self._summary.files.add(file)
        sheet = read_sheet(self._listing, file, self._dialect, self._summary)
        self._bytes += sheet.table.nbytes
        check_memory(self._bytes, self._listing.root / file)
        return sheet

    def _one_series(self, files: list[str]) -> list[str]:
        series = collections.defaultdict(list)
        for file in files:
            series[series_of(file)].append(file)
        if len(series) == 1 or self._listing.is_chosen:
            if len(files) > 1 and not self._listing.is_chosen and not _SHARD_NAME.search(files[0]):
                self._summary.remarks.append(f"{names.listed(files, 3)} are read as parts of one table.")
            return files
        fitting = [shards for shards in series.values() if self._could_be_the_data(shards[0])]
        if len(fitting) == 1:
            self._summary.leave_out_files([file for file in files if file not in fitting[0]], "other tables")
            return fitting[0]
        first_files = [shards[0] for shards in fitting or series.values()]
        pattern = self._listing.root / re.sub(r"[^/]+", "*", first_files[0])
        raise DsourceError(
            f"{self._listing} holds several tables: {names.listed(first_files, 5)}. They could be separate data sets, "
            "or parts of one. For one of them, give it as the path, or leave the others out with --set exclude=FILE. "
            f"For all as one, give the pattern '{pattern}.{first_files[0].rpartition('.')[2]}'."
        )

    def _could_be_the_data(self, file: str) -> bool:
        head = read_head(self._listing, file, self._dialect).table
        if self._columns:
            return 2 * len(self._columns.intersection(map(names.plain, head.column_names))) > len(self._columns)
        if self._label_key and isinstance(self._label_key, str):
            return bool(names.key_like(self._label_key, head.column_names))
        return bool(labels.label_columns(head))

    def _joined(self, features: Sheet, answers: Sheet) -> Sheet:
        """Join the labels by the id that both files have, or else row by row."""
        shared = []
        if answers.has_header and answers.table.num_columns > 1:
            shared = [key for key in answers.table.column_names if key in features.table.column_names]
        added = answers.table.drop_columns(shared)
        if shared:
            added = added.take(self._rows_by_id(features, answers, shared))
        elif len(added) == len(features.table) + 1 and features.has_header and not answers.has_header:
            added = added.slice(1)  # pandas heads a Series with a 0, which looks like data.
        elif len(added) == len(features.table) - 1 and answers.has_header and not features.has_header:
            headerless = dataclasses.replace(self._dialect, header_row=0)  # Its first label looked like a name.
            return self._joined(features, read_sheet(self._listing, answers.file, headerless, self._summary))
        elif len(added) != len(features.table):
            raise DsourceError(
                f"{features.file} has {len(features.table):,} rows, but {answers.file} has {len(added):,}. Give both "
                "a header and the same rows, or say where the header is with --set header_row=1, or 0 for none."
            )
        if added.num_columns == 1:
            if not answers.has_header or added.column_names[0] in features.table.column_names:
                added = added.rename_columns([f"label in {names.without_split(stem_of(answers.file))}"])
            self.label_file_key = added.column_names[0]
        table = features.table
        for key in added.column_names:
            table = table.append_column(key, added[key])
        return dataclasses.replace(features, table=table)

    def _rows_by_id(self, features: Sheet, answers: Sheet, shared: Sequence[str]) -> pa.ChunkedArray:
        """Return the row of `answers` for each row of `features`, or null where it has none."""
        ids, own = as_text(answers.table[shared[0]]), as_text(features.table[shared[0]])
        if len(shared) > 1 or len(ids.unique()) < len(ids):
            raise DsourceError(
                f"{answers.file} cannot be joined to {features.file}, since they share no single column of "
                "distinct ids. Give one of them as the path."
            )
        unused = answers.numbers[~as_mask(pc.is_in(ids, own.combine_chunks()))].tolist()
        if unused:
            self._summary.leave_out(f"{answers.file} row {names.listed(unused, 5)} (not in {features.file})")
        return pc.index_in(own, ids.combine_chunks())


def _common_decimal(sheets: Sequence[Sheet]) -> str | None:
    files = {sheet.decimal: sheet.file for sheet in sheets if sheet.decimal}
    if len(files) > 1:
        raise DsourceError(
            f"{files[',']} seems to have a decimal comma, and {files['.']} a decimal point. Save them alike, or name "
            "the mark of both, with --set decimal=. or --set decimal=,"
        )
    return next(iter(files), None)


def _without_twins(files: Sequence[str], summary: Summary) -> list[str]:
    """Return one file of each that is there in several forms, such as `train.csv` and `train.parquet`."""
    chosen: dict[tuple[str, str, str | None], str] = {}
    for file in sorted(files, key=lambda file: (suffix_of(file) not in PARQUET_SUFFIXES, len(file))):
        chosen.setdefault((folder_of(file), stem_of(file), names.split_of_path(file)), file)
    kept = set(chosen.values())
    summary.leave_out_files([file for file in files if file not in kept], "another form of a file that is read")
    return [file for file in files if file in kept]


def _with_columns_of(first: Sheet, sheet: Sheet, summary: Summary) -> pa.Table:
    """Return a sheet's table with its columns spelled as in the first file, and without those that only it has."""
    keys, table = first.table.column_names, sheet.table
    if table.column_names == keys:
        return table
    if not sheet.has_header and table.num_columns == len(keys):  # Only the first shard may have a header.
        return table.rename_columns(keys)
    if not sheet.has_header and not (table.num_columns == len(keys) - 1 and keys[-1].startswith("label in ")):
        raise DsourceError(
            f"{sheet.file} has {table.num_columns} columns and {first.file} has {len(keys)}, and no header says "
            f"which they share. Add headers, or pass --set exclude={sheet.file}."
        )
    table = table.rename_columns([names.key_like(key, keys) or key for key in table.column_names])
    extra = [key for key in table.column_names if key not in keys]
    lacking = [key for key in keys if key not in table.column_names and not roles.is_identifier(key, first.table[key])]
    is_renamed = lacking and not all(roles.is_identifier(key, table[key]) for key in extra)
    if is_renamed or 2 * len(lacking) > len(keys):
        raise DsourceError(
            f"{sheet.file} has other columns than {first.file}: it lacks {names.listed(lacking, 5)}, and has "
            f"{names.listed(extra or table.column_names, 5)}. Correct its header, or pass --set exclude={sheet.file}."
        )
    if extra:
        summary.leave_out(f"the column {names.listed(extra, 5)} (only in {sheet.file})", warn=False)
    return table.drop_columns(extra)
