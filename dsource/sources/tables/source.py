"""`TableSource`: which column is the label, and which are features."""

import collections
import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.listing import (
    LABELED,
    POSSIBLE,
    STRAY,
    Claim,
    Format,
    Listing,
    Paths,
    is_aside_file,
    list_files,
)
from dsource.sources.prepare import Preparation, checked_image_size
from dsource.sources.summary import Summary, spec_text
from dsource.sources.tables import labels
from dsource.sources.tables.column_source import ColumnSource, Content
from dsource.sources.tables.columns import Column
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.kinds import KINDS, ColumnReader
from dsource.sources.tables.rows import Rows, read_rows, split_text_files, table_files
from dsource.sources.tables.sheets import TABLE_SUFFIXES, read_sheet, stored_class_names
from dsource.sources.tables.values import as_text
from dsource.spec import Spec

_LOOKED_AT = 20
_LEAST_ROWS_FOR_LEAK, _MOST_COLUMNS_FOR_LEAK = 50, 500
_MEDIA_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".wav", ".npy")


class TableSource(ColumnSource):
    """CSV, TSV, Parquet, Arrow or JSON Lines files, plain or compressed: one, one for each split, or shards.

    The features are a dict of columns. Numbers are float32, dates are days since 1970, categories are numbered, text
    is UTF-8 and pictures are decoded. A missing number is the training mean, and `NAME (missing)` marks it.

    Args:
        path: A file, a folder, a pattern or a list of files.
        label_key: The label's column, or "" for none. By default it must be clear from the columns' names.
        feature_key: The columns to read. One name gives a bare array. By default all but ids and a saved index.
        kinds: For some columns, whether each is a "number", a "category", "text" or a "date".
        task: "classes" or "regression", for a label of whole numbers that could be either.
        encode: Give each example as one row of floats: numbers standardized, categories one-hot and words hashed.
            A label that is a quantity is standardized too. By default only `train` and `score` do so.
        encoding: Of a text file's characters.
        separator, decimal, quoting, day_first: How the cells are written. By default the file shows it.
        header_row: The number of the row that names the columns, or 0 if there is none.
    """

    _missing_hint = "The modes read files with train, val or test in their names, or a column `split` of those words."

    def __init__(
        self,
        path: Paths,
        *,
        label_key: str | None = None,
        feature_key: str | Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        class_names: Sequence[str] | None = None,
        task: str | None = None,
        encode: bool | None = None,
        encoding: str = "utf-8",
        separator: str | None = None,
        decimal: str | None = None,
        quoting: bool | None = None,
        day_first: bool | None = None,
        header_row: int | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing = list_files(path)
        self._summary = summary = Summary("a table")
        if separator == "\\t":  # as a shell passes it
            separator = "\t"
        dialect = Dialect(encoding, separator, decimal, header_row, quoting, day_first)
        preparation = Preparation(checked_image_size(image_size), rescale)
        rows = read_rows(listing, dialect, label_key, summary)
        origins, splits, label = rows.origins, rows.splits, None
        reader = ColumnReader(rows, next(iter(splits.values())), dialect, preparation, summary)
        asked, kinds = _asked_keys(feature_key, rows, listing), _checked_kinds(kinds or {}, rows, listing)
        key = _choose_label(rows, reader, label_key, asked, listing)
        if key is not None:
            summary.label, class_names = key, class_names or stored_class_names(rows.table, key)
            decimal = reader.decimal_of(key, rows.table[key])
            column = labels.agreed_labels(rows.table[key], splits, summary)
            label = labels.read_labels(column, key, class_names, task, decimal)
            if "NA" in (label[1].class_names or ()) and class_names is None:
                summary.warn("'NA' is read as a class. If it marks a missing label, give the others as class_names.")
            splits = _labeled_rows(rows, *label, summary)
            reader = ColumnReader(rows, next(iter(splits.values())), dialect, preparation, summary)
        cells = {name: rows.table[name] for name in asked or _feature_keys(rows, reader, key, kinds, summary)}
        del rows  # so that each column's text can go as soon as it is parsed
        columns = reader.read_all(cells, kinds)
        if not columns:
            raise DsourceError(
                f"{listing} has no features beside its label (left out: {'; '.join(summary.left_out) or 'nothing'}). "
                "Name them with --set feature_key=A,B, or the mark between the columns with --set separator=CHARACTER."
            )
        summary.features = _features_text(columns)
        is_bare = len(columns) == 1 and (isinstance(feature_key, str) or columns[0].kind in ("picture", "vector"))
        content = Content(columns, splits, label, origins.name, is_bare)
        super().__init__(content, encode=encode, one_hot=one_hot, shuffle=shuffle, seed=seed)


def _column_named(name: object, rows: Rows, listing: Listing) -> str:
    key = labels.key_like(name, rows.table.column_names)
    if key is None:
        raise DsourceError(f"{listing} has no column {name!r}. It has: {names.listed(rows.table.column_names, 100)}.")
    return key


def _asked_keys(feature_key: str | Sequence[str] | None, rows: Rows, listing: Listing) -> list[str]:
    if feature_key is None:
        return []
    if isinstance(feature_key, list | tuple):
        return [_column_named(name, rows, listing) for name in feature_key]
    if str(feature_key) in rows.table.column_names:
        return [str(feature_key)]
    return _asked_keys(str(feature_key).split(","), rows, listing)


def _checked_kinds(kinds: Mapping[str, str], rows: Rows, listing: Listing) -> dict[str, str]:
    if not isinstance(kinds, Mapping) or not all(kind in KINDS for kind in kinds.values()):
        raise DsourceError(f"kinds gives columns one of {', '.join(KINDS)}, like {{'zip': 'category'}}. Got {kinds!r}.")
    return {_column_named(name, rows, listing): kind for name, kind in kinds.items()}


def _choose_label(
    rows: Rows, reader: ColumnReader, asked: str | None, features: list[str], listing: Listing
) -> str | None:
    if asked == "":
        return None
    table, key = rows.table, labels.key_like(asked, rows.table.column_names)
    if key in features:
        raise DsourceError(f"{key!r} cannot be both the label and a feature. Take it out of feature_key.")
    if key is not None:
        return key
    keys = [key for key in table.column_names if key not in features and not labels.is_identifier(key, table[key])]
    found = [key for key in keys if key == rows.label_file_key] or labels.clear_labels(table.select(keys))
    withheld = [key for key in keys if key in rows.partial_keys]
    if len(withheld) == 1 and (len(found) != 1 or names.plain(found[0]) not in ("label", "target")):
        found = withheld
    if not found and not features and asked is None and len(keys) <= 2:
        others = [key for key in keys if not (reader.holds_pictures(table[key]) or reader.is_prose(table[key]))]
        if len(keys) == 1 and reader.holds_pictures(table[keys[0]]):
            return None
        if len(others) == len(keys) - 1:  # Pictures or sentences, and one thing about each.
            found = others
    if asked is None and len(found) == 1:
        return found[0]
    where = str(listing)
    if not rows.has_header:
        where += " (which seems to have no header; see header_row)"
    raise labels.unclear_label_error(where, table.column_names, asked, found)


def _labeled_rows(rows: Rows, values: np.ndarray, spec: Spec, summary: Summary) -> dict[str, np.ndarray]:
    """Return each split's rows that have a label. A split in which none has one is for inference."""
    is_labeled = values >= 0 if spec.class_names else np.isfinite(values)
    splits: dict[str, np.ndarray] = {}
    for split, places in rows.splits.items():
        has_label = is_labeled[places]
        if split == "unlabeled" or (not has_label.any() and split != "train"):
            splits["unlabeled"] = np.concatenate([splits.get("unlabeled", places[:0]), places])
        elif has_label.all():
            splits[split] = places
        elif has_label.any():
            summary.leave_out(f"{rows.origins.listed(places[~has_label])} (no label)")
            splits[split] = places[has_label]
        else:
            raise DsourceError(f"No training row has a value for {summary.label!r}. Choose another label_key.")
    labels.remark_on_classes({split: values[splits[split]] for split in splits if split != "unlabeled"}, spec, summary)
    return splits


def _feature_keys(
    rows: Rows, reader: ColumnReader, label: str | None, kinds: Mapping[str, str], summary: Summary
) -> list[str]:
    table = rows.table
    keys = [key for key in table.column_names if key != label]
    pictures = [key for key in keys if reader.holds_pictures(table[key])]
    reasons = {}
    for key in (key for key in keys if key not in kinds):
        if len(pictures) == 1 and key not in pictures:
            reasons[key] = "beside the pictures"
        elif labels.is_identifier(key, table[key]):
            reasons[key] = "an id or index"
        elif label and _is_named_after(key, label) and labels.says_the_same(table[key], table[label]):
            reasons[key] = "the label again"
        elif key in rows.partial_keys:
            reasons[key] = "not in every file"
        else:
            _remark_on_feature(table, key, label, summary)
    for reason in dict.fromkeys(reasons.values()):
        left_out = [key for key in reasons if reasons[key] == reason]
        summary.leave_out(f"the column {names.listed(left_out, 5)} ({reason})", warn=reason == "not in every file")
    return [key for key in keys if key not in reasons]


def _is_named_after(key: str, label: str) -> bool:
    """Return whether two names are like `label` and `label_text`, and unlike `column1` and `column2`."""
    words, label_words = names.own_words(key), names.own_words(label)
    return bool(words) and words[:1] == label_words[:1] and words != label_words


def _remark_on_feature(table: pa.Table, key: str, label: str | None, summary: Summary) -> None:
    """Warn of a column that gives the label away, or that stands for files which are not read."""
    first = as_text(table[key].slice(0, _LOOKED_AT)).drop_null().to_pylist()
    if first and all(cell.lower().endswith(_MEDIA_SUFFIXES) for cell in first):
        summary.warn(
            f"The column {key} names files, such as {first[0]}, but only the names are read. To read the files, give "
            "a folder that holds the table and files of these very names."
        )
    if label is None or len(table) < _LEAST_ROWS_FOR_LEAK or table.num_columns > _MOST_COLUMNS_FOR_LEAK:
        return
    parts = table.slice(0, 1000), table  # The first rows rule out nearly every column, and all would take long.
    if all(labels.says_the_same(part[key], part[label]) for part in parts) and len(table[label].unique()) > 1:
        summary.warn(f"The column {key} says the same as the label. To leave it out, list the others as feature_key.")


def _features_text(columns: Sequence[Column]) -> str:
    by_kind = collections.defaultdict(list)
    for column in columns:
        spec = column.specs[column.key]
        by_kind[spec_text(spec) if spec.shape else column.kind].append(column.key)
    return "; ".join(f"{names.listed(keys, 6)} ({kind})" for kind, keys in by_kind.items())


def _claim(listing: Listing) -> Claim:
    if not listing.ending_in(TABLE_SUFFIXES):  # Text files are tables only by being named as one file or as splits.
        if listing.is_chosen:
            return Claim(listing.ending_in(["txt"]), STRAY)
        return Claim(split_text_files(listing), STRAY)
    files, weight = table_files(listing), STRAY
    for file in (file for file in files[:_LOOKED_AT] if not is_aside_file(file)):
        weight = POSSIBLE
        with contextlib.suppress(DsourceError):
            head = read_sheet(listing, file, Dialect(), Summary(is_silent=True), head_only=True).table
            # A table with one row for each class describes the classes.
            if any(len(labels.label_texts(head[key]).unique()) < len(head) for key in labels.clear_labels(head)):
                return Claim(files, LABELED)
    return Claim(files, weight)


FORMAT = Format("table", _claim, TableSource)
