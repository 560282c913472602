"""The columns that are no features: the label, the split and the rows' ids."""

import collections
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.prepare import MAX_CLASSES
from dsource.sources.summary import Summary
from dsource.sources.tables import values
from dsource.spec import Spec

TASKS = ("classes", "regression")
# A label of more distinct whole numbers than this is a quantity, unless they count up or its name says otherwise.
_FEW_CLASSES = 20
CLASS_WORDS = {"label", "labels", "class", "classes", "category"}
_FLAG_KEYS = {"isvalid": "val", "isval": "val", "istest": "test", "istrain": "train", "istraining": "train"}
_INDEX_NAME = re.compile(r"index|idx|level0|row(id|number|no|names?)|uuid")
# A column of such a name is an index if it also counts the rows.
_COUNTER_NAME = re.compile(r"c0|column1|1|nr|.*(id|no|number)|serial")
_NO_LABEL = ["", "nan", "n/a", "#n/a", "<na>", "?", "null", "\\n"]
_STAND_INS = {"-1", "-1.0", "-100", "-999", "na", "none", "hidden", "unknown", "unlabeled", "test"}
_LOOKED_AT = 100
_FLAGS = ["0", "1", "0.0", "1.0", "false", "true"]


def key_like(asked: object, keys: Sequence[str]) -> str | None:
    """Return the column of this name, or the only one that differs from it just in letter case and separators."""
    if asked in (None, ""):
        return None
    if str(asked) in keys:
        return str(asked)
    alike = [key for key in keys if names.plain(key) == names.plain(str(asked))]
    if len(alike) == 1:
        return alike[0]
    return None


def clear_labels(table: pa.Table, *, is_about_files: bool = False) -> list[str]:
    """Return the columns that are named as a label is. Of two that say the same, it is the one in words."""
    keys = table.column_names
    candidates = set(keys)
    if len(keys) > 2 and "x" in map(names.plain, keys):  # Then `y` may well be a coordinate.
        candidates -= {"y", "Y"}
    found = names.label_keys([key for key in keys if key in candidates])
    # A ticket or a pupil has a class too. One that is the label stands at an edge of the table.
    is_in_middle = len(found) == 1 and found[0] in keys[1:-1] and not is_about_files
    if is_in_middle and names.own_words(found[0]) == ("class",):
        return []
    found = [key for key in found if not _are_all_different_words(table[key])]
    if not found and is_about_files:
        found = [key for key in keys if names.own_words(key)[:1] == ("category",)]
    if len(found) > 1 and all(says_the_same(table[found[0]], table[key]) for key in found[1:]):
        in_words = [key for key in found if not _are_numbers(label_texts(table[key]).unique())]
        if len(in_words) == 1 and len({names.own_words(key)[0] for key in found}) == 1:
            return in_words
    return found


def says_the_same(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    pairs = pa.table({"one": values.as_text(one), "other": values.as_text(other)}).drop_null()
    counts = {len(pairs.group_by(keys).aggregate([])) for keys in (["one"], ["other"], ["one", "other"])}
    return len(counts) == 1 and 0 < counts.pop() < len(pairs)


def unclear_label_error(
    where: str, keys: Sequence[str], asked: object = None, rivals: Sequence[str] = ()
) -> DsourceError:
    cause = f"No column of {where} is clearly the label."
    if asked:
        cause = f"{where} has no column {asked!r}."
    elif rivals:
        cause = f"In {where}, {' and '.join(map(repr, rivals[:5]))} could each be the label."
    return DsourceError(
        f"{cause} The columns are: {names.listed(keys, 100)}. Choose one with --set label_key=NAME, or pass "
        "--set label_key='' to read no label."
    )


def is_identifier(key: str, column: pa.ChunkedArray) -> bool:
    """Return whether a column is a saved index, or is named as an id and tells the rows apart."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return False
    if re.fullmatch(r"Unnamed: 0(\.\d+)?|__index_level_\d+__", key) or names.plain(key) == "id":
        return True
    if _COUNTER_NAME.fullmatch(names.plain(key)) and _counts_rows(column):
        return True
    is_so_named = _INDEX_NAME.fullmatch(names.plain(key)) or names.own_words(key)[-1:] == ("id",)
    if not is_so_named or names.label_keys([key]):
        return False
    sample = values.as_text(column.slice(0, 10_000))
    is_measured = pc.any(pc.match_substring_regex(sample, r"^-?\d+[.,]\d*[1-9]")).as_py()
    # Each split's file may count from the start again.
    return not is_measured and 2 * len(sample.unique()) > len(sample)


def split_column(table: pa.Table) -> tuple[str | None, np.ndarray | None]:
    """Return the column that gives each row's split, if there is one, and those as places in `names.SPLITS`."""
    for key in table.column_names:
        flagged = _FLAG_KEYS.get(names.plain(key))
        is_so_named = flagged or names.is_split_key(key)
        if not is_so_named and (names.label_keys([key]) or not _starts_with_splits(table[key])):
            continue
        texts, codes = distinct_texts(values.as_text(table[key]))
        splits = [names.split_in(text) for text in texts]
        if flagged and {text.lower() for text in texts} <= set(_FLAGS):
            by_flag = {True: flagged, False: {"train": "test"}.get(flagged, "train")}
            splits = [by_flag[text.lower() in ("1", "1.0", "true")] for text in texts]
        elif key == "partition" and texts == ["0", "1", "2"] and table.num_columns == 2:  # as CelebA lists them
            splits = ["train", "val", "test"]
        divides = "train" in splits and len(splits) > 1
        if splits and all(splits) and codes.min() >= 0 and (is_so_named or divides):
            return key, np.array([names.SPLITS.index(str(split)) for split in splits], np.int8)[codes]
        if is_so_named and len(set(splits) - {None}) > 1:
            raise DsourceError(
                f"The column {key!r} names splits, but not in every row: it holds {names.listed(texts, 8)}. "
                "Write train, val or test into each row, or rename the column."
            )
    return None, None


def one_hot_labels(table: pa.Table) -> np.ndarray | None:
    """Return each row's column name, if every row has a 1 in one column and a 0 in all the others."""
    texts = [values.as_text(column) for column in table.columns]
    if len(texts) < 2 or not all(values.is_among(column, _FLAGS).all() for column in texts):
        return None
    ones = np.array([values.as_mask(pc.match_substring_regex(column, "(?i)^(1|true)")) for column in texts])
    if (ones.sum(axis=0) != 1).any():
        return None
    return np.array(table.column_names, object)[ones.argmax(axis=0)]


def label_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the labels as text, with nulls for those that are missing."""
    texts = values.as_text(column)
    distinct = texts.unique().drop_null()
    return _without(texts, distinct.filter(values.is_among(pc.utf8_trim_whitespace(distinct), _NO_LABEL)))


def agreed_labels(column: pa.ChunkedArray, splits: Mapping[str, np.ndarray], summary: Summary) -> pa.ChunkedArray:
    """Return the labels as train spells them, without the one stand-in, such as -1, that a test split may have."""
    if "train" not in splits or len(splits) == 1 or pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return column
    texts = label_texts(column)
    known = texts.take(splits["train"]).unique().drop_null()
    every = texts.unique().drop_null()
    if len(every) == len(known) or len(every) > MAX_CLASSES:
        return texts
    spellings = {_spelling(text): text for text in known.to_pylist()}
    agreed = {text: text for text in known.to_pylist()}
    for text in every.to_pylist():
        agreed.setdefault(text, spellings.get(_spelling(text), text))
    tested = texts.take(splits.get("test", splits["train"][:0])).unique().to_pylist()
    if len(tested) == 1 and str(tested[0]).lower() in _STAND_INS and tested[0] not in spellings.values():
        summary.remarks.append(f"Every test row has the label {tested[0]!r}, which is read as none.")
        agreed[tested[0]] = None
    return pa.array(list(agreed.values()), pa.string()).take(pc.index_in(texts, pa.array(list(agreed), pa.string())))


def distinct_texts(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values in sorted order, and each row's place among them, or -1 if it is empty."""
    found = column.unique().drop_null()
    spelled = [unicodedata.normalize("NFC", text).strip() for text in found.cast(pa.string()).to_pylist()]
    texts = sorted(set(spelled) - {""})
    places = {text: place for place, text in enumerate(texts)}
    renumbered = np.array([*(places.get(text, -1) for text in spelled), -1], np.int32)
    return texts, renumbered[np.asarray(pc.index_in(column, found).fill_null(-1))]


def checked_task(task: str | None) -> str | None:
    if task not in (None, *TASKS):
        raise DsourceError(f"task must be {' or '.join(map(repr, TASKS))}, not {task!r}.")
    return task


def read_labels(
    column: pa.ChunkedArray, key: str, class_names: Sequence[str] | None, task: str | None, decimal: str = "."
) -> tuple[np.ndarray, Spec]:
    """Return class numbers, with -1 where there is none, or else quantities, with NaN where there is none."""
    task = checked_task(task)
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        raise DsourceError(f"The label {key!r} holds {column.type}. A label is one number or one name for each row.")
    column = label_texts(column)
    if class_names is not None and "NA" not in class_names:  # Then it is R's mark for a missing value.
        column = _without(column, pa.array(["NA"]))
    found = column.unique().drop_null()
    numbers = values.to_numbers(found, decimal)
    words = found.filter(np.isnan(numbers) & ~values.is_among(found, values.NO_VALUE))
    distinct = np.unique(numbers[~np.isnan(numbers)])
    is_declared = task == "classes" or (task is None and class_names is not None)
    if len(words) and (task == "regression" or (len(distinct) > _FEW_CLASSES * len(words) and not is_declared)):
        raise DsourceError(
            f"The label {key!r} holds words where numbers are expected, such as {words[0].as_py()[:40]!r}. "
            "Correct or empty those cells, or pass --set task=classes."
        )
    # As numbers, the codes 007 and 1.10 would lose their spelling, and could merge with 7 and 1.1.
    is_whole = bool((distinct == np.round(distinct)).all())
    is_padded = is_whole and class_names is None and pc.any(pc.match_substring_regex(found, r"^0\d+$")).as_py()
    if len(words) or not len(distinct) or (is_padded and task != "regression") or (is_declared and not is_whole):
        return _classes(*distinct_texts(column), key, class_names)
    rows = np.asarray(pc.index_in(column, found).fill_null(-1))
    if not is_declared and task is None:
        task = task_of(distinct, len(column) - column.null_count, key)
        if task is None:
            raise DsourceError(
                f"The label {key!r} has {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}, "
                "which could be classes or a quantity. Pass --set task=classes or --set task=regression."
            )
    if task == "regression":
        return np.append(numbers, np.nan).astype(np.float32)[rows], Spec((), "float32", value_range=(-np.inf, np.inf))
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
    return _classes(
        [f"{number:.15g}" for number in distinct], np.append(codes, -1).astype(np.int32)[rows], key, class_names
    )


def task_of(distinct: np.ndarray, rows: int, key: str) -> str | None:
    """Return one of `TASKS` for a label of these sorted numbers, or None if they could be ages as well as classes."""
    if not np.isfinite(distinct).all() or (distinct != np.round(distinct)).any():
        return "regression"
    words, repeats = names.own_words(key), 2 * len(distinct) <= rows
    is_few, is_so_named = len(distinct) <= _FEW_CLASSES, not CLASS_WORDS.isdisjoint(words)
    starts_low = distinct[0] in (0, 1)
    counts_up = starts_low and distinct[-1] - distinct[0] == len(distinct) - 1
    if (is_few and (repeats or counts_up or is_so_named)) or (repeats and is_so_named):
        return "classes"
    if repeats and counts_up and not {"target", "targets", "y", "id"}.isdisjoint(words):
        return "classes"
    if repeats and starts_low and distinct[-1] < 1.25 * len(distinct):
        return None
    return "regression"


def remark_on_classes(labels: Mapping[str, np.ndarray], spec: Spec, summary: Summary) -> None:
    """Warn of classes that training never sees, and of two spellings of what may be one class."""
    if spec.class_names is None:
        return
    for split, found in labels.items():
        if split != "train" and "train" in labels:
            unseen = [spec.class_names[number] for number in np.setdiff1d(np.unique(found), np.unique(labels["train"]))]
            if unseen:
                summary.warn(f"The {split} split has classes that train lacks: {names.listed(unseen, 5)}.")
    remark_on_spellings(spec.class_names, "The label", summary)


def remark_on_spellings(texts: Sequence[str], subject: str, summary: Summary) -> None:
    alike = collections.defaultdict(list)
    for text in texts:
        alike[_spelling(text)].append(text)
    # Single letters often differ by their case alone.
    twins = next((group for spelling, group in alike.items() if len(group) > 1 and len(spelling) > 1), None)
    if twins:
        summary.warn(f"{subject} has both {twins[0]!r} and {twins[1]!r}, which are read as different values.")


def _spelling(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _without(texts: pa.ChunkedArray, missing: pa.Array) -> pa.ChunkedArray:
    if not len(missing):
        return texts
    return pc.if_else(pc.is_in(texts, missing), None, texts)


def _first_texts(column: pa.ChunkedArray) -> list[str]:
    return values.as_text(column.slice(0, _LOOKED_AT)).drop_null().to_pylist()


def _counts_rows(column: pa.ChunkedArray) -> bool:
    cells = _first_texts(column)
    if len(cells) < _FEW_CLASSES or not cells[0].isdecimal():
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _starts_with_splits(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(column.type):
        return False
    cells = set(_first_texts(column))
    return bool(cells) and all(map(names.split_named, cells))


def _are_all_different_words(column: pa.ChunkedArray) -> bool:
    """Return whether a column holds names or sentences, as the `target` of a payment or a translation does."""
    texts = values.as_text(column).drop_null()
    is_varied = len(texts) > 2 * _FEW_CLASSES and 10 * len(texts.unique()) > 9 * len(texts)
    return is_varied and not any(fits.any() for fits in values.are_numbers(pa.array(_first_texts(texts))).values())


def _are_numbers(texts: pa.Array) -> bool:
    return not np.isnan(values.to_numbers(texts.drop_null(), ".")).any()


def _classes(texts: list[str], codes: np.ndarray, key: str, given: Sequence[str] | None) -> tuple[np.ndarray, Spec]:
    if len(texts) > MAX_CLASSES:
        raise DsourceError(
            f"The label {key!r} has {len(texts):,} distinct values, past the limit of {MAX_CLASSES:,} classes. "
            "Choose another column with --set label_key=NAME."
        )
    if not texts:
        raise DsourceError(f"The label {key!r} is empty in every row. Choose another with --set label_key=NAME.")
    classes = texts
    if given is not None:
        classes = list(map(str, given))
    elif {text.lower() for text in texts} <= {"true", "false"}:
        texts = [text.lower() for text in texts]
        classes = sorted(set(texts))
    numbers = {name: number for number, name in enumerate(classes)}
    places = {str(number): number for number in range(-1, len(classes))}  # Hugging Face writes -1 for no label.
    if not set(texts) <= set(numbers) and set(texts) <= set(places):
        numbers = places
    unnamed = [text for text in texts if text not in numbers]
    if unnamed:
        raise DsourceError(f"The label {unnamed[0]!r} is not in class_names. Add it, or leave class_names out.")
    return np.array([*map(numbers.get, texts), -1], np.int32)[codes], Spec((), "int64", class_names=classes)
