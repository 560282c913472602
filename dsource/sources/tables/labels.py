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
_SPLIT_KEYS = {"split", "set", "subset", "usage", "partition", "dataset", "phase", "mode", "datasplit", "traintest"}
_FLAG_KEYS = {"isvalid": "val", "isval": "val", "istest": "test", "istrain": "train", "istraining": "train"}
_INDEX_NAME = re.compile(r"index|idx|level0|row(id|number|no|names?)|uuid")
_NO_LABEL = ["", "nan", "n/a", "#n/a", "<na>", "?"]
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
    # A ticket or a ship has a class too. A label stands at an edge of the table, or has the only such name there.
    is_in_middle = len(found) == 1 and found[0] in keys[2:-2] and len(keys) > 6
    if is_in_middle and names.own_words(found[0]) == ("class",):
        return []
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
        if names.plain(key) not in (*_SPLIT_KEYS, *_FLAG_KEYS):
            continue
        texts, codes = distinct_texts(values.as_text(table[key]))
        splits = [names.split_in(text) for text in texts]
        flagged = _FLAG_KEYS.get(names.plain(key))
        if flagged and {text.lower() for text in texts} <= set(_FLAGS):
            by_flag = {True: flagged, False: {"train": "test"}.get(flagged, "train")}
            splits = [by_flag[text.lower() in ("1", "1.0", "true")] for text in texts]
        if splits and all(splits) and codes.min() >= 0:
            return key, np.array([names.SPLITS.index(str(split)) for split in splits], np.int8)[codes]
        if len(set(splits) - {None}) > 1:  # With one, it may be a mode of travel.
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
    missing = distinct.filter(values.is_among(pc.utf8_trim_whitespace(distinct), _NO_LABEL))
    if not len(missing):
        return texts
    return pc.if_else(pc.is_in(texts, missing), None, texts)


def distinct_texts(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values in sorted order, and each row's place among them, or -1 if it is empty."""
    found = column.unique().drop_null()
    spelled = [unicodedata.normalize("NFC", text).strip() for text in found.cast(pa.string()).to_pylist()]
    texts = sorted(set(spelled) - {""})
    places = {text: place for place, text in enumerate(texts)}
    renumbered = np.array([*(places.get(text, -1) for text in spelled), -1], np.int32)
    return texts, renumbered[np.asarray(pc.index_in(column, found).fill_null(-1))]


def read_labels(
    column: pa.ChunkedArray, key: str, class_names: Sequence[str] | None, task: str | None, decimal: str = "."
) -> tuple[np.ndarray, Spec]:
    """Return class numbers, with -1 where there is none, or else quantities, with NaN where there is none."""
    if task not in (None, *TASKS):
        raise DsourceError(f"task must be {' or '.join(map(repr, TASKS))}, not {task!r}.")
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        raise DsourceError(f"The label {key!r} holds {column.type}. A label is one number or one name for each row.")
    column = label_texts(column)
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
    if len(words) or not len(distinct):
        return _classes(*distinct_texts(column), key, class_names)
    rows = np.asarray(pc.index_in(column, found).fill_null(-1))
    if task == "regression" or not (is_declared or _look_like_classes(distinct, len(column) - column.null_count, key)):
        return np.append(numbers, np.nan).astype(np.float32)[rows], Spec((), "float32", value_range=(-np.inf, np.inf))
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
    return _classes(
        [f"{number:.15g}" for number in distinct], np.append(codes, -1).astype(np.int32)[rows], key, class_names
    )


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
        alike[" ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())].append(text)
    # Single letters often differ by their case alone.
    twins = next((group for spelling, group in alike.items() if len(group) > 1 and len(spelling) > 1), None)
    if twins:
        summary.warn(f"{subject} has both {twins[0]!r} and {twins[1]!r}, which are read as different values.")


def _are_numbers(texts: pa.Array) -> bool:
    return not np.isnan(values.to_numbers(texts.drop_null(), ".")).any()


def _look_like_classes(distinct: np.ndarray, rows: int, key: str) -> bool:
    if not np.isfinite(distinct).all() or (distinct != np.round(distinct)).any():
        return False
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    is_so_named = not {"label", "labels", "class", "category"}.isdisjoint(names.own_words(key))
    if 2 * len(distinct) > rows:
        return len(distinct) <= _FEW_CLASSES and (counts_up or is_so_named)
    return counts_up or is_so_named or len(distinct) <= _FEW_CLASSES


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
