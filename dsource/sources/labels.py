"""The label, for every format: which key holds it, which task it poses, and its values as numbers."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources import names, tags, values
from dsource.sources.encoding import Recorded
from dsource.sources.layout import Label
from dsource.sources.summary import Summary
from dsource.spec import Spec

TASKS = ("classes", "multi_label", "regression", "masks", "boxes")
# More distinct values than this are taken for numbers, not classes.
MAX_CLASSES = 50_000
# A label of more distinct whole numbers than this is a quantity, unless they count up or its name says otherwise.
_FEW_CLASSES = 20
_CLASS_WORDS = {"label", "labels", "class", "classes", "category"}
_CAPTION_WORDS = {"caption", "captions", "text", "prompt", "description", "sentence", "transcript", "transcription"}
_NO_LABEL = ["", "#n/a", "<na>", "?", "\\n"]
# Programs write these for a missing value, but they also name North America, a language and a hypothesis.
_DOUBTFUL_WORDS = ("na", "n/a", "nan", "null")
_QUANTITY = Spec((), "float32", value_range=(-np.inf, np.inf))
_TaskAndSpec = tuple[str | None, Spec]


@dataclasses.dataclass(frozen=True)
class Labeling:
    """The options that say what the label is."""

    key: str | Sequence[str] | None = None
    task: str | None = None
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *TASKS):
            raise DsourceError(f"task must be one of {', '.join(TASKS)}, not {self.task!r}.")


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of all examples: `is_known` says which have one, and `read` gives those of some."""

    label: Label
    is_known: np.ndarray
    read: Callable[[np.ndarray], Element]


# Which key.


def choose_label(
    keys: Sequence[str],
    asked: str | Sequence[str] | None,
    where: str,
    *,
    cells: pa.Table | None = None,
    stated: Sequence[str] = (),
    otherwise: Sequence[str] = (),
    is_needed: bool = False,
) -> tuple[str, ...]:
    """Return the label's key, none, or several columns with a flag for each class.

    That is the first there is of: what was `asked`, what the files have `stated`, the one key that is named as a
    label, and what the format suggests `otherwise`. `cells` are a table's, with just the columns that could be it.
    """
    if asked is not None:
        return () if asked == "" else tuple(names.asked_keys(asked, keys, where))
    named = names.label_keys(keys) if cells is None else label_columns(cells)
    named = [key for key in named if "name" not in names.own_words(key)] or named  # `label_name` spells `label` out.
    if len(named) > 1 and not stated:
        raise _unclear_label(f"In {where}, {' and '.join(map(repr, named[:5]))} could each be the label.", keys)
    if stated or named:
        return tuple(stated or named)
    if cells is not None and len(otherwise) == 1 and _CAPTION_WORDS.intersection(names.own_words(otherwise[0])):
        raise _unclear_label(f"In {where}, {otherwise[0]!r} holds captions or other text, and no classes.", keys)
    if is_needed and not otherwise:
        raise _unclear_label(f"Nothing in {where} is clearly the label.", keys)
    return tuple(otherwise)


def label_columns(table: pa.Table) -> list[str]:
    """Return the columns that are named as a label is. Of two that say the same, it is the one in words."""
    keys = table.column_names
    has_coordinates = len(keys) > 2 and "x" in map(names.plain, keys)
    found = names.label_keys([key for key in keys if not (has_coordinates and key.lower() == "y")])
    # The target of a payment or of a translation is no class.
    found = [key for key in found if not _is_free_text(table[key]) or tags.separator_in(table[key], key)]
    if len(found) > 1 and all(values.says_the_same(table[found[0]], table[key]) for key in found[1:]):
        in_words = [key for key in found if np.isnan(values.to_numbers(_distinct(table[key]), ".")).any()]
        if len(in_words) == 1 and len({names.own_words(key)[0] for key in found}) == 1:
            return in_words
    return found


def _unclear_label(cause: str, keys: Sequence[str]) -> DsourceError:
    return DsourceError(
        f"{cause} There are: {names.listed(keys, 100)}. Choose one with --set label_key=NAME, or columns of 0 and 1 "
        "with --set label_key=A,B. For no label, pass --set label_key=''."
    )


# Which task.


def task_of(distinct: np.ndarray, rows: int, key: str) -> str | None:
    """Return the task for a label of these sorted numbers, or None if they could be ages as well as classes."""
    if not np.isfinite(distinct).all() or (distinct != np.round(distinct)).any():
        return "regression"
    words, repeats = names.own_words(key), 2 * len(distinct) <= rows
    is_few, is_so_named = len(distinct) <= _FEW_CLASSES, not _CLASS_WORDS.isdisjoint(words)
    starts_low = distinct[0] in (0, 1)
    counts_up = starts_low and distinct[-1] - distinct[0] == len(distinct) - 1
    if is_few and (repeats or counts_up or is_so_named):
        return "classes"
    if repeats and is_so_named:
        return "classes"
    if repeats and counts_up and not {"target", "targets", "y", "id"}.isdisjoint(words):
        return "classes"
    if repeats and starts_low and distinct[-1] < 1.25 * len(distinct):
        return None
    return "regression"


def options_for_recorded(label: Label | None, recorded: Recorded) -> dict[str, object]:
    """Return the options that give a run's classes again, where tags or a class `null` were not yet read as such."""
    if label is None or not recorded.class_names or recorded.label_shape != ():
        return {}
    if label.task == "multi_label":
        return {"task": "classes"}
    gained = set(getattr(label.spec, "class_names", None) or ()) - set(recorded.class_names)
    if gained and all(name.lower() in _DOUBTFUL_WORDS for name in gained):
        return {"class_names": recorded.class_names}
    return {}


# Labels in the cells of a table, or in the names of folders.


def read_labels(column: pa.ChunkedArray, origin: str, labeling: Labeling, summary: Summary, decimal: str) -> Labels:
    """Return classes, several of them for each row, or quantities, by `labeling` or else by what the cells hold."""
    task, class_names = labeling.task, labeling.class_names
    if task in ("masks", "boxes"):
        raise DsourceError(f"task={task} is for a folder of pictures. Leave it out.")
    summary.chose_unless_given(task=task or class_names)
    if not tags.are_lists(column):
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            raise DsourceError(f"The label {origin!r} holds {column.type}. Give a number, a name or a list of names.")
        column = _without_missing(column, class_names)
    lists = tags.as_lists(column, origin, task, class_names)
    if lists is not None:
        if task is None:
            summary.remarks.append("An example may have several classes. For one, pass --set task=classes.")
        return _multi_hot(lists, origin, class_names, summary)
    return _one_label_each(tags.joined(column), origin, labeling, summary, decimal)


def _one_label_each(column: pa.ChunkedArray, origin: str, labeling: Labeling, summary: Summary, decimal: str) -> Labels:
    """Return a class or a quantity for each row."""
    task, class_names = labeling.task, labeling.class_names
    found = _distinct(column)
    is_declared = task == "classes" or (task is None and class_names is not None)
    could_be_measured = task == "regression" or (not is_declared and len(found) > _FEW_CLASSES)
    unit = values.only_unit(found) if could_be_measured else ""
    if unit:
        task = "regression"
    numbers = values.to_numbers(found, decimal, unit)
    words = found.filter(np.isnan(numbers) & ~values.is_among(found, values.NO_VALUE))
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if len(words) and not is_declared:
        expects_numbers = task == "regression" or len(distinct) > _FEW_CLASSES * len(words)
        _refuse_unlikely_classes(column, origin, words[0].as_py()[:40], expects_numbers=expects_numbers)

    # As numbers, the codes 007 and 1.10 would lose their spelling, and could merge with 7 and 1.1.
    is_whole = bool((distinct == np.round(distinct)).all())
    has_leading_zeros = is_whole and pc.any(pc.match_substring_regex(found, r"^0\d+$")).as_py()
    are_padded_codes = has_leading_zeros and class_names is None and task != "regression"
    are_dotted_codes = is_declared and not is_whole
    if len(words) or not len(distinct) or are_padded_codes or are_dotted_codes:
        return _classes_as_spelled(column, origin, class_names, summary)

    task = "classes" if is_declared else task or task_of(distinct, len(column) - column.null_count, origin)
    if task is None:
        raise DsourceError(
            f"The label {origin!r} has {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}, "
            "which could be classes or a quantity. Pass --set task=classes or --set task=regression."
        )
    numbers, places = np.append(numbers, np.nan), np.asarray(pc.index_in(column, found).fill_null(-1))
    if task == "regression":
        amounts = values.narrowed(numbers[places])
        return Labels(Label(origin, task, _QUANTITY), np.isfinite(amounts), amounts.__getitem__)
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers)).astype(np.int32)
    return class_labels([f"{number:.15g}" for number in distinct], codes[places], origin, class_names, summary)


def _refuse_unlikely_classes(column: pa.ChunkedArray, origin: str, word: str, *, expects_numbers: bool) -> None:
    """Words are classes, unless they are strays among numbers or are captions."""
    if expects_numbers:
        raise DsourceError(
            f"The label {origin!r} holds words where numbers are expected, such as {word!r}. "
            "Correct or empty those cells, or pass --set task=classes."
        )
    if _is_free_text(column):
        raise DsourceError(
            f"The label {origin!r} differs in nearly every row, as captions do: {word!r}. Choose "
            "another with --set label_key=NAME or none with --set label_key='', or pass --set task=classes."
        )


def _classes_as_spelled(
    column: pa.ChunkedArray, origin: str, class_names: Sequence[str] | None, summary: Summary
) -> Labels:
    texts, codes = values.distinct_texts(column)
    if class_names is None:
        _remark_on_doubtful_words(texts, summary)
        if {text.lower() for text in texts} <= {"true", "false"}:
            texts, codes = values.distinct_texts(pc.utf8_lower(column))
    return class_labels(texts, codes, origin, class_names, summary)


def class_labels(
    texts: Sequence[str], codes: np.ndarray, origin: str, class_names: Sequence[str] | None, summary: Summary
) -> Labels:
    """Return one class for each example. `codes` are places in `texts`, or -1 for no label."""
    classes, renumbered = numbered_classes(texts, origin, class_names, summary)
    numbers = renumbered[codes]
    return Labels(Label(origin, "classes", Spec((), "int64", class_names=classes)), numbers >= 0, numbers.__getitem__)


def numbered_classes(
    texts: Sequence[str], origin: str, given: Sequence[str] | None, summary: Summary
) -> tuple[list[str], np.ndarray]:
    """Return the classes, and the number of each of these distinct texts, followed by a -1 for no label."""
    summary.chose_unless_given(class_names=given)
    if len(texts) > MAX_CLASSES:
        raise DsourceError(
            f"The label {origin!r} has {len(texts):,} distinct values, past the limit of {MAX_CLASSES:,} classes. "
            "Choose another column with --set label_key=NAME."
        )
    if not texts:
        raise DsourceError(f"The label {origin!r} is empty in every row. Choose another with --set label_key=NAME.")
    classes = [unicodedata.normalize("NFC", str(name)) for name in (texts if given is None else given)]
    numbers = {name: number for number, name in enumerate(classes)}
    places = {str(number): number for number in range(-1, len(classes))}  # Hugging Face writes -1 for no label.
    if given is None:
        numbers = {text: number for number, text in enumerate(texts)}
    elif not set(texts) <= set(numbers) and set(texts) <= set(places):
        numbers = places
    unnamed = [text for text in texts if text not in numbers]
    if unnamed:
        raise DsourceError(f"The label {unnamed[0]!r} is not in class_names. Add it, or leave class_names out.")
    remark_on_spellings(classes, "The label", summary)
    return classes, np.array([*map(numbers.get, texts), -1], np.int32)


def labeled_rows(
    splits: Mapping[str, np.ndarray], labels: Labels, summary: Summary, listed: Callable[[np.ndarray], str]
) -> dict[str, np.ndarray]:
    """Return each split's rows that have a label. A split in which none has one is for inference."""
    kept: dict[str, np.ndarray] = {}
    for split, rows in splits.items():
        is_known = labels.is_known[rows]
        if split == "train" and not is_known.any():
            raise DsourceError(
                f"No training example has a label ({labels.label.origin}). To read none, pass --set label_key='' for "
                "a table, or --set class_level=0 for folders."
            )
        if split == "unlabeled" or not is_known.any():
            kept["unlabeled"] = np.concatenate([kept.get("unlabeled", rows[:0]), rows])
            continue
        kept[split] = rows[is_known]
        if not is_known.all():
            summary.leave_out(f"{listed(rows[~is_known])} (no label)")
        if labels.label.task == "classes" and split != "train" and "train" in kept:
            unseen = np.setdiff1d(labels.read(kept[split]), labels.read(kept["train"]))
            if len(unseen):
                unseen_names = [labels.label.spec.class_names[number] for number in unseen]
                summary.warn(f"The {split} split has classes that train lacks: {names.listed(unseen_names, 5)}.")
    return names.train_first(kept)


def remark_on_spellings(texts: Sequence[str], subject: str, summary: Summary) -> None:
    alike = collections.defaultdict(list)
    for text in texts:
        alike[values.spelling(text)].append(text)
    # Single letters often differ by their case alone.
    twins = next((group for spelling, group in alike.items() if len(group) > 1 and len(spelling) > 1), None)
    if twins:
        summary.warn(f"{subject} has both {twins[0]!r} and {twins[1]!r}, which are read as different values.")


def _multi_hot(lists: pa.ChunkedArray, origin: str, class_names: Sequence[str] | None, summary: Summary) -> Labels:
    from scipy import sparse

    texts, codes = values.distinct_texts(pc.list_flatten(lists))
    if class_names is None and all(re.fullmatch(r"\d+", text) for text in texts):
        class_names = sorted(texts, key=int)
        summary.chose_unless_given(class_names=None)
    classes, numbers = numbered_classes(texts, origin, class_names, summary)
    rows, columns = np.asarray(pc.list_parent_indices(lists)), numbers[codes]
    is_tag = columns >= 0
    flags = sparse.csr_matrix((is_tag[is_tag], (rows[is_tag], columns[is_tag])), (len(lists), len(classes)))
    label = Label(origin, "multi_label", Spec((len(classes),), "float32", class_names=classes, multi_hot=True))
    return Labels(label, values.as_mask(lists.is_valid()), lambda rows: flags[rows].toarray())


def _distinct(column: pa.ChunkedArray) -> pa.Array:
    return values.as_text(column).unique().drop_null()


def _without_missing(column: pa.ChunkedArray, class_names: Sequence[str] | None) -> pa.ChunkedArray:
    """Return the labels as text, with nulls for those that are missing."""
    texts, distinct = values.as_text(column), _distinct(column)
    trimmed = pc.utf8_trim_whitespace(distinct)
    is_missing = values.is_among(trimmed, _NO_LABEL)
    if class_names is not None:
        is_named = values.as_mask(pc.is_in(trimmed, pa.array(list(map(str, class_names)), pa.string())))
        is_missing = (is_missing | values.is_among(trimmed, _DOUBTFUL_WORDS)) & ~is_named
    if not is_missing.any():
        return texts
    return pc.if_else(pc.is_in(texts, distinct.filter(is_missing)), None, texts)


def _remark_on_doubtful_words(classes: Sequence[str], summary: Summary) -> None:
    for name in classes:
        if name.lower() in _DOUBTFUL_WORDS:
            summary.warn(f"{name!r} is read as a class. If it marks a missing label, give the others as class_names.")


def _is_free_text(column: pa.ChunkedArray) -> bool:
    """Return whether nearly every row holds another name or sentence."""
    texts = values.as_text(column).drop_null()
    if len(texts) < 4 or 10 * len(texts.unique()) <= 9 * len(texts):
        return False
    first = texts.slice(0, 100).combine_chunks()
    if any(fits.any() for fits in values.are_numbers(first).values()) or values.only_unit(first):
        return False
    return len(texts) > 2 * _FEW_CLASSES or values.mean_words(first) >= 3


# Labels that are stored as numbers, which keep their values.


def stored_label(
    spec: Spec, stored: Sequence[Element], key: str, labeling: Labeling, summary: Summary, *, rows: int
) -> Label:
    """Return what a label of this spec is. `stored` holds all values that it has, in `rows` examples."""
    arrays = [one for one in stored if isinstance(one, np.ndarray) and one.size and one.dtype.kind in "biuf"]
    if labeling.task == "regression":
        task, spec = _as_quantity(spec)
    elif arrays:
        task, spec = _by_stored_numbers(spec, arrays, key, labeling, summary, rows)
    else:
        task, spec = _by_options_alone(spec, labeling)
    return Label(key, task, spec, (key,) if key else ())


def _as_quantity(spec: Spec) -> _TaskAndSpec:
    return "regression", dataclasses.replace(_QUANTITY, shape=spec.shape)


def _by_options_alone(spec: Spec, labeling: Labeling) -> _TaskAndSpec:
    class_names, is_multi_hot = labeling.class_names, labeling.task == "multi_label"
    if is_multi_hot and not class_names:
        class_names = numbered(_width(spec))
    spec = dataclasses.replace(spec, class_names=tuple(class_names or ()) or spec.class_names, multi_hot=is_multi_hot)
    return labeling.task or ("classes" if spec.class_names else None), spec


def _by_stored_numbers(
    spec: Spec, arrays: Sequence[np.ndarray], key: str, labeling: Labeling, summary: Summary, rows: int
) -> _TaskAndSpec:
    task, class_names, width = labeling.task, labeling.class_names, _width(spec)
    are_flags = width > 1 and all(((one == 0) | (one == 1)).all() for one in arrays)
    is_one_hot = are_flags and all((one.sum(axis=-1) == 1).all() for one in arrays)
    has_flag_for_each_class = are_flags and len(spec.shape) == 1 and len(class_names or ()) == width
    if task == "multi_label" and not are_flags:
        raise DsourceError("task=multi_label needs a row of zeros and ones for each example. Leave it out.")
    if task == "multi_label" or (task is None and has_flag_for_each_class and not is_one_hot):
        return "multi_label", Spec(spec.shape, spec.dtype, class_names=class_names or numbered(width), multi_hot=True)
    if class_names is not None:
        return _as_classes(spec, arrays, class_names)
    if is_one_hot:
        return _as_classes(spec, arrays, numbered(width))
    if spec.dtype.kind not in "biu":
        return None, spec

    summary.chose_unless_given(class_names=None, task=task)
    if task is None and width <= 1 and _are_amounts(arrays, rows, key):
        summary.remarks.append("The label is read as a quantity. For classes, pass --set task=classes.")
        return _as_quantity(spec)
    low, high = _extremes(arrays)
    count = max(2, int(high) + 1)
    would_pass_for_one_hot = count == width
    if low < 0 or count > MAX_CLASSES or would_pass_for_one_hot:
        return None, spec
    return _as_classes(spec, arrays, numbered(count))


def _as_classes(spec: Spec, arrays: Sequence[np.ndarray], class_names: Sequence[str]) -> _TaskAndSpec:
    spec = Spec(spec.shape, spec.dtype, class_names=class_names)
    low, high = _extremes(arrays)
    if not spec.one_hot and not 0 <= low <= high < len(class_names):
        raise DsourceError(
            f"Labels run from {low} to {high}, but class_names has {len(class_names)} names. Give one for each class, "
            "counted from 0."
        )
    return "classes", spec


def _width(spec: Spec) -> int:
    """Return the size of the last axis, or 0 if there is none or it varies."""
    return (spec.shape[-1] or 0) if spec.shape else 0


def _extremes(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    return min(one.min() for one in arrays), max(one.max() for one in arrays)


def numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))


def _are_amounts(arrays: Sequence[np.ndarray], rows: int, key: str) -> bool:
    """Return whether stored whole numbers are prices or the like. Arrays with no name are the user's to judge."""
    if not key or _CLASS_WORDS.intersection(names.own_words(key)):
        return False
    distinct = np.unique(np.concatenate([one.ravel() for one in arrays]))
    is_sparse = distinct[0] > 1 or distinct[-1] > 1000  # A sample of many classes has gaps too.
    return bool(is_sparse) and task_of(distinct, rows, key) == "regression"
