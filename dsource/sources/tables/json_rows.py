"""JSON as a table: a record in each line, a list of records, or the forms that pandas writes."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from dsource.errors import DsourceError
from dsource.sources.preparation import check_memory
from dsource.sources.tables.delimited import unpacked
from dsource.sources.tables.header import HEAD_ROWS, MAX_ROW_BYTES

_LINES = re.compile(r"\s*\{[^\n]*\}\s*\n\s*\{")
_FILE_NAME = r'[^"]+\.[a-zA-Z]\w{2,3}'
_ROWS = re.compile(rf'{_LINES.pattern}|\s*\[\s*\{{|\s*\{{\s*"{_FILE_NAME}"\s*:\s*["\d\[]')
_SPACE = re.compile(r"[\s\ufeff]*")
_BYTES_AS_OBJECTS = 6  # about what a byte of JSON takes as Python's objects


def starts_like_rows(path: Path) -> bool:
    """Return whether a file begins as records do, or as labels by file name, and not as settings do."""
    with contextlib.suppress(OSError, DsourceError, pa.ArrowException), unpacked(path) as stream:
        return bool(_ROWS.match(stream.read(MAX_ROW_BYTES).decode("utf-8-sig", "replace")))
    return False


def read_json(path: Path, encoding: str, *, head_only: bool) -> pa.Table:
    with unpacked(path) as stream:
        content = bytearray(stream.read(MAX_ROW_BYTES))
        is_in_lines = bool(_LINES.match(content.decode(errors="replace")))
        if head_only and is_in_lines:
            content = bytearray(b"".join((content + stream.read(MAX_ROW_BYTES)).splitlines(True)[:HEAD_ROWS]))
            content = content[: content.rindex(b"}\n" if b"}\n" in content else b"}") + 1]
        while not (head_only and is_in_lines) and (part := stream.read(2**24)):
            content += part
            check_memory(len(content), path)
    if is_in_lines and encoding == "utf-8":
        # Arrow is ten times as fast, but refuses a column of two types, such as NaN among words.
        with contextlib.suppress(pa.ArrowException):
            table = pyarrow.json.read_json(pa.BufferReader(content))
            table.validate(full=True)
            return table
    check_memory(_BYTES_AS_OBJECTS * len(content), path)
    documents = list(_documents(content.decode(encoding), path))
    records = _records(documents[0], path) if len(documents) == 1 and path.suffix != ".jsonl" else documents
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DsourceError(
                f'{path} row {number} is no record like {{"age": 31}}: {str(record)[:40]}. Name each value.'
            )
    keys = dict.fromkeys(key for record in records for key in record)
    return pa.table({key: _column([record.get(key) for record in records]) for key in keys})


def _documents(text: str, path: Path) -> Iterator[Any]:
    decoder, place = json.JSONDecoder(), 0
    while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise DsourceError(f"{path} is not valid JSON ({error}). Correct it, or export it again.") from None
        yield document


def _records(document: Any, path: Path) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    if isinstance(document.get("columns"), list) and all(isinstance(row, list) for row in document.get("data", [0])):
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    lists = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(lists) > 1:
        raise DsourceError(f"{path} has several lists of records: {', '.join(lists[:5])}. Save each in its own file.")
    if lists:
        return document[lists[0]]
    if all(re.fullmatch(_FILE_NAME, key) and not isinstance(part, dict) for key, part in document.items()):
        return [{"file": file, "label": label} for file, label in document.items()]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    if all(isinstance(part, dict) for part in parts):
        return _indexed_records(document, path)
    return [document]


def _indexed_records(document: dict[str, dict[str, Any]], path: Path) -> list[Any]:
    """Return the records of `{"0": {"age": 7}}`, or of `{"age": {"0": 7}}`, as pandas writes them."""
    if all(map(str.isdigit, document)):
        return list(document.values())
    rows = dict.fromkeys(row for column in document.values() for row in column)
    if not all(map(str.isdigit, rows)):
        raise DsourceError(f"The objects in {path} could be rows or columns. Save a list of records.")
    return [{key: part.get(row) for key, part in document.items()} for row in rows]


def _column(cells: list[Any]) -> pa.Array:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(cells, from_pandas=True)  # That reads NaN as missing.
    is_missing = (cell is None or cell != cell for cell in cells)
    texts = (cell if isinstance(cell, str) else json.dumps(cell) for cell in cells)
    return pa.array([None if missing else text for text, missing in zip(texts, is_missing, strict=True)], pa.string())
