"""`TableSource`: which column is the label, and which are features."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.sources import labels, names, tags, values
from dsource.sources.encoding import Recorded
from dsource.sources.images import Decoding
from dsource.sources.labels import Labeling, Labels
from dsource.sources.layout import Layout, spec_text
from dsource.sources.listing import LABELED, POSSIBLE, STRAY, Claim, Listing, Paths, is_aside_file, list_files
from dsource.sources.preparation import Preparation, checked_image_size
from dsource.sources.summary import Summary
from dsource.sources.tables import roles
from dsource.sources.tables.column_source import Cells, ColumnSource
from dsource.sources.tables.columns import Categories, Column, Numbers, Texts
from dsource.sources.tables.header import Dialect
from dsource.sources.tables.kinds import KINDS, ColumnReader
from dsource.sources.tables.rows import Rows, read_rows, split_text_files, table_files
from dsource.sources.tables.sheets import read_head, stored_class_names, tables_in

_LOOKED_AT = 20
_LEAST_ROWS_FOR_LEAK, _MOST_COLUMNS_FOR_LEAK = 50, 500
_MEDIA_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".wav", ".flac", ".mp3", ".ogg", ".npy")
_MOST_DAYS = 100_000  # A greater mean is that of dates like 20240131, read as numbers.


class TableSource(ColumnSource):
    """CSV, TSV, Excel, JSON, Parquet or Arrow files, plain or compressed: one, one for each split, or shards.

    The features are a dict of columns. Numbers are floats, dates are days since 1970, categories are numbered, text
    is UTF-8 and pictures are decoded. A missing number is the training mean, and `NAME (missing)` marks it.

    Args:
        path: A file, a folder, a pattern or a list of files.
        label_key: The label's column, several columns of 0 and 1, or "" for none. By default the names must show it.
        feature_key: The columns to read. One name gives a bare array. By default all but ids and a saved index.
        kinds: For some columns, one of "number", "bounded", "category", "text", "date" and "ignored".
        task: "classes", "multi_label" or "regression", for a label that could be more than one of them.
        encode: Give each example as one row of floats: numbers standardized, categories one-hot and words hashed.
            A label that is a quantity is standardized too. By default only `train` and `score` do so.
        encoding: Of a text file's characters.
        separator, decimal, quoting, day_first: How the cells are written. By default the file shows it.
        header_row: The number of the row that names the columns, or 0 if there is none.
        sheet: Which of a workbook's sheets to read.
        image_size, channels, bit_depth, rescale: For a column of pictures, as in ImageFolderSource.
    """

    _missing_hint = "The modes read files with train, val or test in their names, or a column `split` of those words."

    def __init__(
        self,
        path: Paths,
        *,
        label_key: str | Sequence[str] | None = None,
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
        sheet: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        bit_depth: int | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, summary = list_files(path, exclude), Summary()
        if separator == "\\t":  # as a shell passes it
            separator = "\t"
        dialect = Dialect(encoding, separator, decimal, header_row, quoting, day_first, sheet)
        preparation = Preparation(checked_image_size(image_size), rescale)
        decoding = Decoding(preparation.image_size, channels, bit_depth)
        rows = read_rows(listing, dialect, label_key, summary)
        splits, where = rows.splits, str(listing)
        asked = names.asked_keys(feature_key or [], rows.table.column_names, where)
        kinds = _checked_kinds(kinds or {}, rows, where)
        summary.chose_unless_given(label_key=label_key, feature_key=feature_key)

        reader = ColumnReader(rows, next(iter(splits.values())), dialect, decoding, preparation, summary)
        label_keys, found = _label_keys(rows, reader, label_key, asked, where), None
        if label_keys:
            found = _read_labels(rows, reader, Labeling(label_keys, task, class_names), summary)
            splits = labels.labeled_rows(splits, found, summary, rows.origins.listed)
            reader = ColumnReader(rows, next(iter(splits.values())), dialect, decoding, preparation, summary)

        keys = asked or _feature_keys(rows, reader, label_keys, kinds, summary)
        cells = {key: rows.table[key] for key in keys if kinds.get(key) != "ignored"}
        files, name_of, self._has_header = rows.files, rows.origins.name, rows.has_header
        del rows  # so that each column's text can go as soon as it is parsed
        columns = reader.read_all(cells, kinds)
        if not columns:
            raise DsourceError(
                f"{listing} has no features beside its label (left out: {'; '.join(summary.left_out) or 'nothing'}). "
                "Name them with --set feature_key=A,B, or the mark between the columns with --set separator=CHARACTER."
            )
        layout = Layout(
            "a table",
            {split: len(places) for split, places in splits.items()},
            {column.key: _kind_text(column) for column in columns},
            found.label if found else None,
            files=files,
        ).completed(summary, listing)
        self._opening, self._asked, self._kinds = (listing, dialect, label_key), asked, kinds
        is_bare = len(columns) == 1 and (isinstance(feature_key, str) or columns[0].kind in ("picture", "vector"))
        options = {"one_hot": one_hot, "shuffle": shuffle, "seed": seed}
        super().__init__(layout, columns, splits, found, name_of, is_bare=is_bare, encode=encode, **options)

    def cells(self, mode: Mode | str) -> Cells:
        rows = read_rows(*self._opening, Summary(is_silent=True))
        label_keys = self.layout.label.keys if self.layout.label else ()
        keys = [*self._asked, *label_keys] if self._asked else rows.table.column_names
        table = rows.table.select([key for key in keys if self._kinds.get(key) != "ignored"])
        table = table.take(self._rows[self._split(mode)])
        return Cells(dict(zip(table.column_names, table.columns, strict=True)), label_keys, rows.decimal)

    def _options_for(self, recorded: Recorded) -> dict[str, object]:
        options, kinds = super()._options_for(recorded), dict(self._kinds)
        if self._has_header and "column1" in recorded.columns and "column1" not in self.layout.features:
            return options | {"header_row": 0}
        for column in self._columns if recorded.columns else ():
            kind = _recorded_kind(column, recorded)
            if kind:
                kinds[column.key] = kind
        return options if kinds == self._kinds else options | {"kinds": kinds}


def _recorded_kind(column: Column, recorded: Recorded) -> str | None:
    """Return the kind that a run read a column as, if that is another than today's."""
    key = column.key
    if key not in recorded.columns and "" not in recorded.columns:
        was_left_out = roles.is_named_as_id(key) or "." in key  # an id that repeats, or a nested record
        return "ignored" if was_left_out else None
    if key in recorded.scales:
        is_date = column.kind == "date" and recorded.scales[key][0][0] < _MOST_DAYS
        has_lost_marker = f"{key} (missing)" in recorded.columns.keys() - column.specs.keys()
        is_alike = isinstance(column, Numbers) and column.kind != "date" and not has_lost_marker
        return None if is_date or is_alike or column.kind == "vector" else "number"
    if recorded.columns.get(key, recorded.columns.get("")):
        return None if isinstance(column, Categories) else "category"
    return None if isinstance(column, Texts) or column.kind == "picture" else "text"


def _checked_kinds(kinds: Mapping[str, str], rows: Rows, where: str) -> dict[str, str]:
    if not isinstance(kinds, Mapping) or not all(kind in KINDS for kind in kinds.values()):
        raise DsourceError(f"kinds gives columns one of {', '.join(KINDS)}, like {{'zip': 'category'}}. Got {kinds!r}.")
    return dict(zip(names.asked_keys(list(kinds), rows.table.column_names, where), kinds.values(), strict=True))


def _label_keys(
    rows: Rows, reader: ColumnReader, asked: str | Sequence[str] | None, features: list[str], where: str
) -> tuple[str, ...]:
    table = rows.table
    keys = [key for key in table.column_names if key not in features and key not in rows.identifiers]
    # A ticket or a pupil has a class too. One that is the label stands at an edge of the table.
    candidates = [key for key in keys if key not in keys[1:-1] or names.own_words(key) != ("class",)]
    stated = [key for key in keys if key == rows.label_file_key]
    withheld = [key for key in keys if key in rows.partial_keys]
    is_plainly_named = any(names.plain(key) in ("label", "target") for key in keys)
    if not stated and not is_plainly_named and (len(withheld) == 1 or tags.are_flags(table.select(withheld))):
        stated = withheld
    otherwise, is_only_pictures = [key for key in keys[-1:] if names.plain(key) == "tags"], False
    if not features and len(keys) <= 2:  # Pictures or sentences, and one thing about each.
        others = [key for key in keys if not (reader.holds_pictures(table[key]) or reader.is_prose(table[key]))]
        is_only_pictures = len(keys) == 1 and reader.holds_pictures(table[keys[0]])
        if len(others) == len(keys) - 1:
            otherwise = others
    if not rows.has_header:
        where += " (which seems to have no header; see header_row)"
    chosen = labels.choose_label(
        table.column_names,
        asked,
        where,
        cells=table.select(candidates),
        stated=stated,
        otherwise=otherwise,
        is_needed=not is_only_pictures,
    )
    both = [key for key in chosen if key in features]
    if both:
        raise DsourceError(f"{both[0]!r} cannot be both the label and a feature. Take it out of feature_key.")
    return chosen


def _read_labels(rows: Rows, reader: ColumnReader, labeling: Labeling, summary: Summary) -> Labels:
    keys = tuple(labeling.key or ())
    stored_names: list[str] | None
    if len(keys) > 1:
        column, decimal, stored_names = tags.from_flags(rows.table.select(keys)), ".", list(keys)
    else:
        column = roles.agreed_labels(rows.table[keys[0]], rows.splits, summary)
        decimal, stored_names = reader.decimal_of(keys[0], column), stored_class_names(rows.table, keys[0])
    labeling = dataclasses.replace(labeling, class_names=labeling.class_names or stored_names)
    found = labels.read_labels(column, names.listed(keys, 3), labeling, summary, decimal)
    is_known = np.array(found.is_known)
    if found.label.task == "multi_label" and not tags.are_lists(column):
        for places in rows.splits.values():  # Among cells with tags, an empty one has none of them.
            is_known[places] = is_known[places].any()
    return Labels(dataclasses.replace(found.label, keys=keys), is_known, found.read)


def _feature_keys(
    rows: Rows, reader: ColumnReader, label_keys: Sequence[str], kinds: Mapping[str, str], summary: Summary
) -> list[str]:
    table, label = rows.table, label_keys[0] if len(label_keys) == 1 else None
    keys = [key for key in table.column_names if key not in label_keys]
    pictures = [key for key in keys if reader.holds_pictures(table[key])]
    reasons = {key: "ignored" for key in keys if kinds.get(key) == "ignored"}
    for key in (key for key in keys if key not in kinds):
        if len(pictures) == 1 and key not in pictures:
            reasons[key] = "beside the pictures"
        elif key in rows.identifiers:
            reasons[key] = "an id or index"
        elif label and _is_named_after(key, label) and values.says_the_same(table[key], table[label]):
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
    first = values.as_text(table[key].slice(0, _LOOKED_AT)).drop_null().to_pylist()
    if first and all(cell.lower().endswith(_MEDIA_SUFFIXES) for cell in first):
        summary.warn(
            f"The column {key} names files, such as {first[0]}, but only the names are read. To read the files, give "
            "a folder that holds the table and files of these very names."
        )
    if label is None or len(table) < _LEAST_ROWS_FOR_LEAK or table.num_columns > _MOST_COLUMNS_FOR_LEAK:
        return
    parts = table.slice(0, 1000), table  # The first rows rule out nearly every column, and all would take long.
    if all(values.says_the_same(part[key], part[label]) for part in parts) and len(table[label].unique()) > 1:
        summary.warn(f"The column {key} says the same as the label. To leave it out, give it the kind 'ignored'.")


def _kind_text(column: Column) -> str:
    spec = column.specs[column.key]
    return spec_text(spec) if spec.shape else column.kind


def claim(listing: Listing) -> Claim:
    if not tables_in(listing):  # Text files are tables only by being named as one file or as splits.
        return Claim(listing.ending_in(["txt"]) if listing.is_chosen else split_text_files(listing), STRAY)
    files, weight = table_files(listing), STRAY
    if len(files) == len(listing.files):
        return Claim(files, POSSIBLE)  # No other format has a claim to outweigh.
    for file in (file for file in files[:_LOOKED_AT] if not is_aside_file(file)):
        weight = POSSIBLE
        with contextlib.suppress(DsourceError):
            head = read_head(listing, file).table
            # A table with one row for each class describes the classes.
            if any(len(values.as_text(head[key]).unique()) < len(head) for key in labels.label_columns(head)):
                return Claim(files, LABELED)
    return Claim(files, weight)
