"""One table file of any kind, as Arrow columns with distinct names and plain types."""

import collections
import contextlib
import dataclasses
import json
import unicodedata
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from dsource.errors import DsourceError
from dsource.sources.listing import Listing, suffix_of
from dsource.sources.summary import Summary
from dsource.sources.tables.delimited import Sheet, blaming, check_table_size, read_delimited, unpacked
from dsource.sources.tables.header import HEAD_ROWS, Dialect

PARQUET_SUFFIXES = ("parquet", "parq", "pq")
_TYPED_SUFFIXES = (*PARQUET_SUFFIXES, "arrow", "feather", "jsonl", "ndjson")
TABLE_SUFFIXES = ("csv", "tsv", "tab", "psv", "data", "train", "test", *_TYPED_SUFFIXES)
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def read_sheet(listing: Listing, file: str, dialect: Dialect, summary: Summary, *, head_only: bool = False) -> Sheet:
    """Return a file's table, or with `head_only` its first rows."""
    path, suffix = listing.root / file, suffix_of(file)
    if suffix in _TYPED_SUFFIXES:
        with blaming(path, "utf-8"):
            table = _read_typed(path, suffix, head_only=head_only)
        # Lines of text count from 1. Other rows count from 0, as pandas and Hugging Face show them.
        sheet = Sheet(file, table, np.arange(len(table), dtype=np.int32) + suffix.count("json"))
    else:
        sheet = read_delimited(path, file, dialect, summary, head_only=head_only)
    table = _with_distinct_names(sheet.table)
    if not table.num_columns:
        raise DsourceError(f"{path} has no columns. Export it again.")
    return dataclasses.replace(sheet, table=_with_folder_columns(table, file))


def stored_class_names(table: pa.Table, key: str) -> list[str] | None:
    """Return the names that Hugging Face stores beside a column of class numbers."""
    try:
        return list(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][key]["names"])
    except (TypeError, KeyError, ValueError):
        return None


def _read_typed(path: Path, suffix: str, *, head_only: bool) -> pa.Table:
    if suffix in PARQUET_SUFFIXES:
        with path.open("rb") as stream:
            parquet = pyarrow.parquet.ParquetFile(stream)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            check_table_size(sum(group.total_byte_size for group in groups), path)
            if head_only and parquet.metadata.num_rows:
                table = pa.Table.from_batches([next(parquet.iter_batches(HEAD_ROWS))])
            else:
                table = pa.Table.from_batches(parquet.iter_batches(use_threads=False), parquet.schema_arrow)
    elif "json" in suffix:
        with unpacked(path) as stream:
            table = pyarrow.json.read_json(stream)
    else:
        mapped = pa.memory_map(str(path))
        if mapped.read_at(6, 0) == b"ARROW1":
            table = pa.ipc.open_file(mapped).read_all()
        else:
            table = pa.ipc.open_stream(mapped).read_all()
    if head_only:
        table = table.slice(0, HEAD_ROWS)
    return pa.table(list(map(_plain, table.columns)), table.column_names, metadata=table.schema.metadata)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column in the one Arrow type that stands for its kind here."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.cast(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type))
    is_spark_vector = pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR
    if is_spark_vector and pc.struct_field(column, "indices").null_count == len(column):  # None is sparse.
        return pc.struct_field(column, "values")
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:  # A file, as Hugging Face stores it.
        content = pc.struct_field(column, "bytes")
        if content.null_count == len(content) and kind.get_field_index("path") >= 0:
            return _plain(pc.struct_field(column, "path"))
        return _plain(content)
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
