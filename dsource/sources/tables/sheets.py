"""One table file of any kind, as Arrow columns with distinct names and plain types."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.listing import Listing, stem_of, suffix_of
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary
from dsource.sources.tables.delimited import Sheet, blaming, read_delimited, unpacked
from dsource.sources.tables.header import HEAD_ROWS, Dialect
from dsource.sources.tables.json_rows import read_json, starts_like_rows
from dsource.sources.tables.workbooks import WORKBOOK_SUFFIXES, sheet_as_csv

PARQUET_SUFFIXES = ("parquet", "parq", "pq")
_ARROW_SUFFIXES = ("arrow", "feather")
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_TEXT_SUFFIXES = ("csv", "tsv", "tab", "psv", "data", "train", "test", "jsonl", "ndjson")
TABLE_SUFFIXES = _TEXT_SUFFIXES + PARQUET_SUFFIXES + _ARROW_SUFFIXES
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_MOST_JSON_FILES = 1000
_BATCH_BYTES = 2**24


def tables_in(listing: Listing) -> list[str]:
    """Return the files that hold tables. Beside others, a workbook or a .json file counts if it names a split."""
    tables, documents = listing.ending_in(TABLE_SUFFIXES), listing.ending_in(["json"])
    if listing.is_chosen and len(listing.files) <= _MOST_JSON_FILES:
        return listing.ending_in([*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, "json"])
    rest = listing.ending_in(WORKBOOK_SUFFIXES) + [
        file
        for file in documents[:_MOST_JSON_FILES]
        if names.is_generic(stem_of(file).strip("0123456789")) or starts_like_rows(listing.root / file)
    ]
    return tables + [file for file in rest if not tables or names.split_in(stem_of(file))]


def read_sheet(listing: Listing, file: str, dialect: Dialect, summary: Summary, *, head_only: bool = False) -> Sheet:
    """Return a file's table, or with `head_only` its first rows."""
    path, suffix = listing.root / file, suffix_of(file)
    if suffix in _JSON_SUFFIXES:
        with blaming(path, dialect.encoding):
            sheet = _typed_sheet(file, read_json(path, dialect.encoding, head_only=head_only), first_row=1)
    elif suffix in PARQUET_SUFFIXES + _ARROW_SUFFIXES:
        with blaming(path, "utf-8"):  # Their rows count from 0, as pandas and Hugging Face show them.
            sheet = _typed_sheet(file, _read_binary(path, suffix, head_only=head_only), first_row=0)
    else:
        content: Callable[[], BinaryIO] = functools.partial(unpacked, path)
        if suffix in WORKBOOK_SUFFIXES:
            text = sheet_as_csv(path, dialect.sheet, summary, HEAD_ROWS if head_only else None)
            content = functools.partial(io.BytesIO, text)
            dialect = dataclasses.replace(dialect, encoding="utf-8", separator=",", quoting=True)
        sheet = read_delimited(path, file, content, dialect, summary, head_only=head_only)
    table = _with_distinct_names(sheet.table)
    if not table.num_columns:
        raise DsourceError(f"{path} has no columns. Export it again.")
    sheet = dataclasses.replace(sheet, table=_with_folder_columns(table, file))
    if head_only:
        return dataclasses.replace(sheet, table=sheet.table.slice(0, HEAD_ROWS), numbers=sheet.numbers[:HEAD_ROWS])
    return sheet


def read_head(listing: Listing, file: str, dialect: Dialect | None = None) -> Sheet:
    """Return a file's first rows, for a look that leaves no notes."""
    return read_sheet(listing, file, dialect or Dialect(), Summary(is_silent=True), head_only=True)


def stored_class_names(table: pa.Table, key: str) -> list[str] | None:
    """Return the names that Hugging Face stores beside a column of class numbers."""
    try:
        feature = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][key]
        return list(feature.get("feature", feature)["names"])  # A list of classes has them one level down.
    except (TypeError, KeyError, ValueError, AttributeError):
        return None


def _read_binary(path: Path, suffix: str, *, head_only: bool) -> pa.Table:
    """Return a Parquet or Arrow file. Its size is counted as it is unpacked, since it may grow a thousandfold."""
    batches: Any
    if suffix in PARQUET_SUFFIXES:
        parquet = pyarrow.parquet.ParquetFile(pa.OSFile(bytes(path)))
        schema, batches = parquet.schema_arrow, list(itertools.islice(parquet.iter_batches(HEAD_ROWS), 1))
        if batches and not head_only:
            row_bytes = 1 + _unpacked_bytes(batches[0]) // len(batches[0])
            check_memory(row_bytes * parquet.metadata.num_rows / 2, path)  # Later rows may be shorter.
            batches = parquet.iter_batches(1 + _BATCH_BYTES // row_bytes, use_threads=False)
    elif pa.memory_map(str(path)).read_at(6, 0) == b"ARROW1":
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(pa.memory_map(str(path)))
        schema = batches.schema
    kept, size = [], 0
    for batch in itertools.islice(batches, 1 if head_only else None):
        kept.append(batch.slice(0, HEAD_ROWS if head_only else None))
        size += _unpacked_bytes(kept[-1])
        check_memory(size, path)
    return pa.Table.from_batches(kept, schema)


def _unpacked_bytes(batch: pa.RecordBatch) -> int:
    coded = [column for column in batch.columns if pa.types.is_dictionary(column.type)]
    return batch.nbytes + sum(len(one) * one.dictionary.nbytes // max(1, len(one.dictionary)) for one in coded)


def _typed_sheet(file: str, table: pa.Table, *, first_row: int) -> Sheet:
    """The fields of a nested record become columns such as `address.town`."""
    while True:
        table = pa.table(list(map(_plain, table.columns)), table.column_names, metadata=table.schema.metadata)
        if not any(map(pa.types.is_struct, table.schema.types)):
            return Sheet(file, table, np.arange(len(table), dtype=np.int32) + first_row)
        table = table.flatten()


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column in the one Arrow type that stands for its kind here."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.cast(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type))
    if pa.types.is_struct(kind):
        return _plain_record(column)
    if str(kind) in ("large_string", "string_view", "null") or pa.types.is_time(kind):
        return column.cast(pa.string())
    if "binary" in str(kind) and not pa.types.is_nested(kind):
        column = column.cast(pa.binary())
        with contextlib.suppress(pa.ArrowInvalid):  # TensorFlow and Impala store text as bytes.
            return column.cast(pa.string())
    if pa.types.is_duration(kind):
        return pa.chunked_array([pa.array(np.asarray(column) / np.timedelta64(1, "s"))])
    if pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return column.cast(pa.float64())
    return column


def _plain_record(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the content of Spark's vectors and of Hugging Face's files, and any other records as they are."""
    fields = [field.name for field in column.type]
    if sorted(fields) == sorted(_SPARK_VECTOR):
        are_dense = pc.struct_field(column, "indices").null_count == len(column)
        if are_dense:
            return pc.struct_field(column, "values")
        return pa.chunked_array([pa.nulls(len(column), pa.list_(pa.float32()))])
    if fields.count("bytes") != 1:
        return column
    content = pc.struct_field(column, "bytes")
    if content.null_count == len(content) and fields.count("path") == 1:
        return _plain(pc.struct_field(column, "path"))
    return _plain(content)


def _with_distinct_names(table: pa.Table) -> pa.Table:
    """Name the columns that have no name by their place, and drop those that have no values either."""
    columns: dict[str, pa.ChunkedArray] = {}
    copies: dict[str, int] = collections.Counter()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not name and column.null_count == len(column):
            continue
        key = spelled = " ".join(unicodedata.normalize("NFC", name).split()) or f"Unnamed: {len(columns)}"
        while key in columns:
            copies[spelled] += 1
            key = f"{spelled}.{copies[spelled]}"
        columns[key] = column
    return pa.table(columns, metadata=table.schema.metadata)


def _with_folder_columns(table: pa.Table, file: str) -> pa.Table:
    """Add the columns that Spark and Arrow move into folders' names, such as `label=cat`."""
    for folder in file.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if equals and key not in table.column_names:
            cell = pa.scalar(unquote(value).removeprefix("__HIVE_DEFAULT_PARTITION__") or None, pa.string())
            table = table.append_column(key, pa.repeat(cell, len(table)))
    return table
