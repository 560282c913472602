"""The columns that are no features: the split, the rows' ids, and the label as all splits spell it."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import names, values
from dsource.sources.labels import MAX_CLASSES
from dsource.sources.summary import Summary
from dsource.sources.tags import FLAGS

_FLAG_KEYS = {"isvalid": "val", "isval": "val", "istest": "test", "istrain": "train", "istraining": "train"}
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_INDEX_NAME = re.compile(r"index|idx|level0|row(id|number|no|names?)")
_ID_NAME = re.compile(r"(user|item|movie|product|customer|client|patient|subject|store|session|order|u|uu|gu)?id")
# A column of such a name is an index if it also counts the rows.
_COUNTER_NAME = re.compile(r"c0|column1|1|nr|.*(id|no|number)|serial")
_STAND_INS = {
    "-1",
    "-1.0",
    "-100",
    "-999",
    "na",
    "nan",
    "null",
    "n/a",
    "none",
    "hidden",
    "unknown",
    "unlabeled",
    "test",
}
_LOOKED_AT, _IDS_LOOKED_AT, _LEAST_COUNTED = 100, 200_000, 20


def is_named_as_id(key: str) -> bool:
    is_so_named = "id" in names.own_words(key)[:1] + names.own_words(key)[-1:] or _ID_NAME.fullmatch(names.plain(key))
    return bool(is_so_named) and not names.label_keys([key])


def is_identifier(key: str, column: pa.ChunkedArray) -> bool:
    """Return whether a column of one file is a saved index, or an id that tells its rows apart.

    An id that repeats, such as that of the user in a table of ratings, is a feature.
    """
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return False
    is_counter = _COUNTER_NAME.fullmatch(names.plain(key)) and not is_named_as_id(key) and _counts_rows(column)
    if is_counter or _SAVED_INDEX.fullmatch(key):
        return True
    is_index = _INDEX_NAME.fullmatch(names.plain(key))
    if not is_index and not is_named_as_id(key):
        return False
    if has_fractions(values.as_text(column.slice(0, 10_000))):
        return False
    # A few rows may be there twice, and the index of tables that were joined starts again.
    least_share = 0.5 if is_index or names.plain(key) == "id" else 0.95
    first = column.slice(0, _IDS_LOOKED_AT)
    return len(first.unique()) > least_share * len(first)


def has_fractions(texts: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, r"^-?\d+[.,]\d*[1-9]\d*$")).as_py())


def split_column(table: pa.Table) -> tuple[str | None, np.ndarray | None]:
    """Return the column that gives each row's split, if there is one, and those as places in `names.SPLITS`."""
    for key in table.column_names:
        flagged = _FLAG_KEYS.get(names.plain(key))
        is_so_named = flagged or names.is_split_key(key)
        if not is_so_named and (names.label_keys([key]) or not _starts_with_splits(table[key])):
            continue
        texts, codes = values.distinct_texts(values.as_text(table[key]))
        splits = [names.split_in(text) for text in texts]
        if flagged and {text.lower() for text in texts} <= set(FLAGS):
            by_flag = {True: flagged, False: {"train": "test"}.get(flagged, "train")}
            splits = [by_flag[text.lower() in ("1", "1.0", "true")] for text in texts]
        elif key == "partition" and texts == ["0", "1", "2"] and table.num_columns == 2:  # as CelebA lists them
            splits = ["train", "val", "test"]
        divides = "train" in splits and len(splits) > 1
        covers_every_row = bool(splits) and all(splits) and codes.min() >= 0
        if covers_every_row and (is_so_named or divides):
            return key, np.array([names.SPLITS.index(str(split)) for split in splits], np.int8)[codes]
        if is_so_named and len(set(splits) - {None}) > 1:
            raise DsourceError(
                f"The column {key!r} names splits, but not in every row: it holds {names.listed(texts, 8)}. "
                "Write train, val or test into each row, or rename the column."
            )
    return None, None


def agreed_labels(column: pa.ChunkedArray, splits: Mapping[str, np.ndarray], summary: Summary) -> pa.ChunkedArray:
    """Return the labels as train spells them, without the one stand-in, such as -1, that a test split may have."""
    if "train" not in splits or len(splits) == 1 or pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return column
    texts = values.as_text(column)
    known = texts.take(splits["train"]).unique().drop_null()
    every = texts.unique().drop_null()
    if len(every) == len(known) or len(every) > MAX_CLASSES:
        return texts
    spellings = {values.spelling(text): text for text in known.to_pylist()}
    agreed = {text: text for text in known.to_pylist()}
    for text in every.to_pylist():
        agreed.setdefault(text, spellings.get(values.spelling(text), text))
    tested = texts.take(splits.get("test", splits["train"][:0])).unique().drop_null().to_pylist()
    if len(tested) == 1 and str(tested[0]).lower() in _STAND_INS and tested[0] not in spellings.values():
        summary.remarks.append(f"Every test row has the label {tested[0]!r}, which is read as none.")
        agreed[tested[0]] = None
    return pa.array(list(agreed.values()), pa.string()).take(pc.index_in(texts, pa.array(list(agreed), pa.string())))


def _first_texts(column: pa.ChunkedArray) -> list[str]:
    return values.as_text(column.slice(0, _LOOKED_AT)).drop_null().to_pylist()


def _counts_rows(column: pa.ChunkedArray) -> bool:
    cells = _first_texts(column)
    if len(cells) < _LEAST_COUNTED or not cells[0].isdecimal():
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _starts_with_splits(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(column.type):
        return False
    cells = set(_first_texts(column))
    return bool(cells) and all(map(names.split_named, cells))
