"""Several classes for one example, as tables hold them: in a list, in one cell, or in a column of flags for each."""

import collections
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import names, values

FLAGS = ["0", "1", "0.0", "1.0", "false", "true"]
_SEPARATORS = ("|", ";", ",", " ")
_LIST = r"^(\[.*\]|\{.*\})$"  # as Python, JSON and PostgreSQL write one
_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^,\s]+""")
_LOOKED_AT = 5000


def are_lists(column: pa.ChunkedArray) -> bool:
    item = getattr(column.type, "value_type", pa.null())
    return values.is_string(item) or pa.types.is_integer(item)


def are_flags(table: pa.Table) -> bool:
    """Return whether these are several columns that hold only yes and no."""
    columns = map(values.as_text, table.columns)
    return table.num_columns > 1 and all(len(c) > c.null_count and values.is_among(c, FLAGS).all() for c in columns)


def from_flags(table: pa.Table) -> pa.ChunkedArray:
    """Return each row's list of the columns in which it has a 1. A row that lacks a flag has no list."""
    if not are_flags(table):
        raise DsourceError(
            f"Several label columns must each hold 0 or 1, and {names.listed(table.column_names)} do not."
        )
    texts = list(map(values.as_text, table.columns))
    is_set = np.stack([values.as_mask(pc.match_substring_regex(one, "(?i)^(1|true)")) for one in texts], axis=1)
    is_incomplete = np.any([values.as_mask(one.is_null()) for one in texts], axis=0)
    return _lists(np.nonzero(is_set)[1], is_set.sum(axis=1), is_incomplete, table.column_names)


def has_one_each(lists: pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.equal(pc.list_value_length(lists), 1)).as_py())


def as_lists(
    column: pa.ChunkedArray, key: str, task: str | None, class_names: Sequence[str] | None
) -> pa.ChunkedArray | None:
    """Return each row's classes, or None if a row has one class or a quantity."""
    if task not in (None, "multi_label"):
        return None
    if are_lists(column):
        lists = _from_rows_of_flags(column)
        return None if has_one_each(lists) and task is None else lists
    if class_names and task is None and set(column.unique().drop_null().to_pylist()) <= set(map(str, class_names)):
        return None
    if pc.all(pc.match_substring_regex(column.unique(), _LIST)).as_py():
        written = _from_written_lists(column, is_sure=task == "multi_label")
        return None if written is None else as_lists(written, key, task, class_names)
    separator = separator_in(column, key, is_sure=task == "multi_label")
    return None if separator is None else pc.split_pattern(column, separator)


def joined(column: pa.ChunkedArray, separator: str = " ") -> pa.ChunkedArray:
    """Return a column of lists as text."""
    if not are_lists(column):
        return column
    return pc.binary_join(_from_rows_of_flags(column).cast(pa.list_(pa.string())), separator)


def separator_in(column: pa.ChunkedArray, key: str, *, is_sure: bool = False) -> str | None:
    """Return the mark between the tags in a cell, or None if each cell is the name of one class."""
    found = values.as_text(column).unique().drop_null().slice(0, _LOOKED_AT)
    marks = [mark for mark in _SEPARATORS if pc.any(pc.match_substring(found, mark)).as_py()]
    if is_sure:
        return [*marks, "|"][0]
    # A comma or a space may also stand inside a number.
    if not marks or (marks[0] == "," and any(fits.all() for fits in values.are_numbers(found).values())):
        return None
    cells = [[part.strip() for part in cell.split(marks[0]) if part.strip()] for cell in found.to_pylist()]
    return marks[0] if _are_tags(cells, marks[0], key) else None


def _are_tags(cells: list[list[str]], mark: str, key: str) -> bool:
    """Tags recur in other combinations, and stand alone too. The words of `very good` and `very bad` do not."""
    counts = collections.Counter(part for parts in cells for part in parts)
    alone = {parts[0] for parts in cells if len(parts) == 1}
    recurs = counts.total() >= 1.2 * len(counts)
    if names.is_tag_key(key) or mark == "|":
        return counts.total() > len(counts) or mark != " "
    if mark != " ":
        firsts, later = {parts[0] for parts in cells if parts}, {part for parts in cells for part in parts[1:]}
        # In `Salem, OR` and `Portland, OR`, each place has names of its own.
        return recurs and (not firsts.isdisjoint(later) or any(counts[part] > 1 for part in alone))
    joins_classes = sum(len(parts) for parts in cells if len(alone.intersection(parts)) > 1) > 2  # not just `tiger cat`
    are_numbers = all(re.fullmatch(r"\d+", part) for part in counts) and not all(map(_is_grouped_number, cells))
    return are_numbers or alone == set(counts) or (joins_classes and len(cells) > len(counts))


def _from_written_lists(column: pa.ChunkedArray, *, is_sure: bool) -> pa.ChunkedArray | None:
    """Return cells such as `['a', 'b']` as lists, unless they are ranges such as `[10, 20]`."""
    found = column.unique().drop_null()
    cells = [[item.strip("'\" ") for item in _ITEM.findall(cell[1:-1])] for cell in found.to_pylist()]
    lists = pa.array(cells, pa.list_(pa.string()))
    items = {item for cell in cells for item in cell}
    are_number_pairs = all(len(cell) == 2 for cell in cells) and not any(item[:1].isalpha() for item in items)
    if are_number_pairs and items != {"0", "1"} and not is_sure:
        return None
    if items == {"0", "1"}:
        lists = lists.cast(pa.list_(pa.int64()))
    return pa.chunked_array([lists]).take(pc.index_in(column, found))


def _is_grouped_number(parts: list[str]) -> bool:
    return all(len(part) == 3 for part in parts[1:])


def _from_rows_of_flags(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return lists of class numbers as they are, and rows like [0, 1, 1] as the places of their ones."""
    lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
    if not pa.types.is_integer(column.type.value_type) or len(lengths) != 1 or lengths[0] < 2:
        return column
    flags = np.asarray(pc.list_flatten(column)).reshape(-1, lengths[0])
    if not np.isin(flags, (0, 1)).all():
        return column
    is_missing, counts = values.as_mask(column.is_null()), np.zeros(len(column), int)
    counts[~is_missing] = flags.sum(axis=1)
    return _lists(np.nonzero(flags)[1], counts, is_missing, list(map(str, range(lengths[0]))))


def _lists(places: np.ndarray, counts: np.ndarray, is_missing: np.ndarray, classes: Sequence[str]) -> pa.ChunkedArray:
    offsets = pa.array(np.append(0, np.cumsum(counts)), pa.int32())
    lists = pa.ListArray.from_arrays(offsets, pa.array(classes).take(places))
    return pa.chunked_array([lists.take(pa.array(np.arange(len(counts)), mask=is_missing))])
