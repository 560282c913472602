"""What NumPy's and HDF5's files share: named arrays, whose names say the split and which is the label."""

import abc
import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dsource import nest
from dsource.errors import DsourceError
from dsource.inputs.arrays import as_arrays, label_text
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.arrays import ArraySource, SlicedArray, Stored, as_dtype, reading
from dsource.sources.labels import Labeling, choose_label
from dsource.sources.listing import (
    LABELED,
    POSSIBLE,
    STRAY,
    Claim,
    Listing,
    Paths,
    folder_of,
    is_aside_file,
    list_files,
    name_missing_shards,
    natural_order,
    series_of,
    stem_of,
)
from dsource.sources.preparation import Preparation, check_array_size, check_pixels, checked_image_size
from dsource.sources.summary import Summary
from dsource.sources.tables.roles import split_column

# Larger arrays stay on the disk, if their file lets a part be read.
SLICED_BYTES = 2**25
_WEIGHTS = ("sample_weight", "sample_weights")
_ROW_CHOICES = ("idx", "index", "indices", "indexes", "ids", "mask", "is")


@dataclasses.dataclass(frozen=True)
class Member:
    """An array in a file. `open` returns all of it, or if it `can_be_sliced`, something that reads what is indexed."""

    file: str
    name: str  # inside the file, with its groups
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Element]
    can_be_sliced: bool

    def __str__(self) -> str:
        if self.name:
            return f"{self.name} in {self.file}"
        return self.file


_Arrays = dict[str, list[Member]]  # the shards of each key in one split


class ArrayFileSource(ArraySource):
    """Files of named arrays. A subclass lists them in `_members`."""

    _missing_hint = "The modes read arrays or files with train, val or test in their names, such as x_test."
    _format = ""

    def __init__(
        self,
        path: Paths,
        *,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        class_names: Sequence[str] | None = None,
        task: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        flatten: bool = False,
        one_hot: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        preparation = Preparation(checked_image_size(image_size), rescale, flatten, one_hot)
        labeling, summary = Labeling(label_key, task, class_names), Summary()
        stored = self._resolve(list_files(path, exclude), feature_key, labeling, summary)
        self._hold(stored, labeling, preparation, summary, shuffle=shuffle, seed=seed)

    @abc.abstractmethod
    def _members(self, listing: Listing) -> list[Member]: ...

    def _resolve(self, listing: Listing, feature_key: Element, labeling: Labeling, summary: Summary) -> Stored:
        members = self._members(listing)
        summary.files.update(member.file for member in members)
        name_missing_shards(sorted({member.file for member in members}), summary)
        splits = _by_split_and_key(listing, _with_single_examples_as_shards(members))
        class_list = _take_class_list(splits, labeling.key)
        chosen_rows = _take_row_choices(splits)
        unnamed = splits.pop("", {})
        guesses = {}
        if all(names.label_keys([key]) for key in splits.get("unlabeled", {})):
            guesses = splits.pop("unlabeled", {})  # such as y_pred
        if unnamed and "train" not in splits:
            splits["train"], unnamed = unnamed, {}
        if not splits:
            raise DsourceError(f"{listing} holds no arrays. Save the features as x, and the labels as y.")
        splits = names.train_first(splits)
        features, label = _choose_keys(next(iter(splits.values())), feature_key, labeling.key, str(listing))
        used = {*nest.flatten((features, label)), *_WEIGHTS}
        unused = [shards[0] for found in splits.values() for key, shards in found.items() if key not in used]
        unused += [shards[0] for shards in [*unnamed.values(), *guesses.values()]]
        if unused:
            summary.leave_out(names.listed(unused, 5), warn=bool(used.intersection(unnamed)))
        loaded = {split: _load_split(split, found, features, label) for split, found in splits.items()}
        if chosen_rows:
            loaded = _with_chosen_rows(loaded["train"], chosen_rows, summary)
        if label and "test" in loaded and loaded["test"][1] is None:
            loaded["unlabeled"] = loaded.pop("test")
        files = {}
        for split in loaded:
            owner = splits.get(split) or splits.get("test") or splits["train"]
            files[split] = list(dict.fromkeys(one.file for key in owner if key in used for one in owner[key]))
        return Stored(
            _with_common_dtypes(loaded),
            self._format,
            listing,
            files,
            feature_key=features if isinstance(features, str) else "",
            label_key=label or "",
            class_names=_class_names(class_list) if class_list and labeling.class_names is None else None,
        )


def data_files(listing: Listing, suffixes: Sequence[str]) -> list[str]:
    """Return the files of these kinds, without those that only accompany the others."""
    files = sorted(listing.ending_in(suffixes), key=natural_order)
    if listing.is_chosen:
        return files or listing.files
    return [file for file in files if not is_aside_file(file) or names.is_class_list(stem_of(file))] or files


def claim_of(listing: Listing, files: Sequence[str], members_of: Callable[[Listing, str], list[Member]]) -> Claim:
    """Return a claim whose weight depends on whether the first files have features and a label."""
    files_with_data = [file for file in files if not is_aside_file(file)]
    if not files_with_data:
        return Claim(files, STRAY)
    try:
        members = [member for file in files_with_data[:20] for member in members_of(listing, file)]
    except DsourceError:
        return Claim(files, POSSIBLE)
    keys = sorted({_key_of(member, is_alone=len(members) <= len(files)) for member in members})
    if len(keys) > 1 and names.label_keys(keys):
        return Claim(files, LABELED)
    return Claim(files, POSSIBLE)


def _key_of(member: Member, *, is_alone: bool) -> str:
    """Return an array's name without its split. One that is alone in its file may go by the file's name."""
    stem = "_".join(word for word in names.words_in(stem_of(member.file)) if not word.isdigit() and word != "of")
    stem = names.without_split(stem) or "x"
    file_says_more = member.name == "arr_0" or names.label_keys([stem]) or names.feature_keys([stem])
    if not member.name or (is_alone and file_says_more):
        folder = names.without_split(folder_of(member.file).rpartition("/")[2])
        if stem == "x" and names.label_keys([folder]):  # such as labels/train.npy
            return folder
        return stem
    *groups, name = member.name.split("/")
    groups = [group for group in groups if not names.is_generic(group) and not names.split_in(group)]
    if names.split_in(name) and not names.own_words(name) and groups:  # such as labels/train
        return "/".join(groups)
    return "/".join([*groups, names.without_split(name)])


def _with_single_examples_as_shards(members: Sequence[Member]) -> Sequence[Member]:
    """Give each array a first axis of 1, if every file has one example: its label is one number, or a square mask."""
    labels = [member for member in members if names.label_keys([member.name])]
    files = {member.file for member in members}
    is_single = all(not one.shape or (len(one.shape) == 2 and one.shape[0] == one.shape[1] > 1) for one in labels)
    if len(files) < 3 or len(labels) != len(files) or not is_single:
        return members

    def as_shard(member: Member) -> Member:
        def read() -> np.ndarray:
            return np.array(member.open()[()])[None]

        return dataclasses.replace(member, shape=(1, *member.shape), open=read, can_be_sliced=False)

    return list(map(as_shard, members))


def _by_split_and_key(listing: Listing, members: Sequence[Member]) -> dict[str, _Arrays]:
    in_file = collections.Counter(member.file for member in members)
    has_several_splits = len({names.split_of_path(file) for file in in_file}) > 1
    splits: dict[str, _Arrays] = collections.defaultdict(lambda: collections.defaultdict(list))
    spellings: dict[str, str] = {}
    for member in members:
        split = names.split_of_path(member.name)
        if split is None and has_several_splits:
            split = names.split_of_path(member.file)
        key = _key_of(member, is_alone=in_file[member.file] == 1 and len(in_file) > 1)
        if split:  # `X_train` goes with `x_test`.
            key = spellings.setdefault(key.lower(), key)
        shards = splits[split or ""][key]
        is_shard = not shards or (
            shards[0].file != member.file and (listing.is_chosen or series_of(shards[0].file) == series_of(member.file))
        )
        if not is_shard:
            raise DsourceError(
                f"{shards[0]} and {member} could each be the {key!r} of one split. Give one file as the path, leave "
                "one out with --set exclude=FILE, or give a pattern such as '*.npz' to read all as one."
            )
        shards.append(member)
    return {split: dict(found) for split, found in splits.items()}


def _take_class_list(splits: dict[str, _Arrays], label_key: object) -> Member | None:
    """Take the array that names the classes out of `splits`. `classes` with a row for each example is the label."""
    found = None
    for arrays in splits.values():
        for key in [key for key in arrays if names.is_class_list(key) and key != label_key]:
            others = [other for other in arrays if other != key]
            is_as_long = any(arrays[other][0].shape[:1] == arrays[key][0].shape[:1] for other in others)
            if names.plain(key) != "classes" or names.label_keys(others) or not is_as_long:
                found = arrays.pop(key)[0]
    for split in [split for split in splits if not splits[split]]:
        del splits[split]
    return found


def _take_row_choices(splits: dict[str, _Arrays]) -> dict[str, np.ndarray]:
    """Take arrays such as `train_idx`, `is_test` or `split` out of `splits`, if they alone divide the others."""
    named = {split: arrays for split, arrays in splits.items() if split}
    if "" not in splits or not all(
        len(arrays) == 1 and min(arrays).lower() in _ROW_CHOICES for arrays in named.values()
    ):
        return {}
    for key, shards in splits[""].items():
        if not named and names.is_split_key(key) and len(shards[0].shape) == 1:
            _, places = split_column(pa.table({key: list(map(label_text, _loaded(shards).tolist()))}))
            if places is not None:
                del splits[""][key]
                return {names.SPLITS[place]: places == place for place in np.unique(places)}
    return {split: _loaded(splits.pop(split).popitem()[1]) for split in named}


def _with_chosen_rows(whole: Element, choices: dict[str, np.ndarray], summary: Summary) -> dict[str, Element]:
    """Return the splits of `whole`. Each choice has the numbers of some rows, or a flag for every row."""
    everything, rows = np.arange(nest.flatten(whole)[0].shape[0]), {}
    for split, choice in choices.items():
        choice = choice.ravel()
        if len(choice) == len(everything) and np.isin(choice, (0, 1)).all():
            choice = choice.astype(bool)
        try:
            rows[split] = everything[choice]
        except IndexError as error:
            raise DsourceError(f"The indices of the {split} split must choose rows of the data: {error}") from None
    rest = np.setdiff1d(everything, np.concatenate(list(rows.values())))
    if "train" not in rows:
        rows["train"] = rest
    elif len(rest) and len(rows) == 1:
        rows["test"] = rest
    elif len(rest):
        summary.leave_out(f"row {names.listed(rest.tolist(), 5)} (in no split's indices)")

    def part(array: Element, places: np.ndarray) -> Element:
        if isinstance(array, SlicedArray):
            return dataclasses.replace(array, rows=places)
        return array[places]

    return {
        split: nest.map_structure(functools.partial(part, places=rows[split]), whole)
        for split in names.train_first(rows)
    }


def _choose_keys(arrays: _Arrays, feature_key: Element, label_key: Element, where: str) -> tuple[Element, str | None]:
    """Return the key of the features or a dict of them, and the label's."""
    lengths = {key: shards[0].shape[0] for key, shards in arrays.items() if key not in _WEIGHTS and shards[0].shape}

    def stored_key(asked: str) -> str:
        spellings = asked, names.without_split(str(asked)), names.without_split(f"train_{asked}")
        return next((key for key in spellings if key in arrays and asked), asked)

    feature_key, label_key = nest.map_structure(stored_key, (feature_key, label_key))
    keys = [key for key in lengths if label_key or key not in nest.flatten(feature_key)]
    otherwise = [key for key in keys if names.own_words(key) in (("mask",), ("masks",)) and len(keys) == 2]
    if sorted(keys) == ["arr_0", "arr_1"]:
        otherwise = [min(["arr_1", "arr_0"], key=lambda key: len(arrays[key][0].shape) > 1)]
    usual = nest.flatten(names.choose_features(list(lengths), feature_key, where))
    could_be_labeled = len(usual) > 1 or list(lengths.values()).count(lengths[usual[0]]) > 1
    is_needed = could_be_labeled and feature_key is None
    label = next(iter(choose_label(keys, label_key, where, otherwise=otherwise[:1], is_needed=is_needed)), None)
    rest = [key for key in lengths if key != label]
    if label and feature_key is None:  # Arrays of other lengths are notes.
        fitting = [key for key in rest if lengths[key] == lengths[label]]
        rest = rest if names.feature_keys(rest) else fitting or rest
    return names.choose_features(rest, feature_key, where), label


def _class_names(member: Member) -> list[str]:
    try:
        return list(map(label_text, _loaded([member]).ravel().tolist()))
    except DsourceError as error:
        raise DsourceError(f"{error} Or pass class_names, and it is not read.") from None


def _load_split(split: str, arrays: _Arrays, feature_keys: Element, label: str | None) -> Element:
    wanted = nest.flatten(feature_keys)
    for key in wanted:
        if key not in arrays:
            raise DsourceError(f"The {split} split has no array {key!r}. It has: {names.listed(list(arrays))}.")
    features = nest.map_structure(lambda key: _opened(arrays[key]), feature_keys)
    weights = next((_loaded(arrays[key]) for key in _WEIGHTS if key in arrays), None)
    if label not in arrays:
        rivals = names.label_keys(list(arrays))
        if label and rivals:
            raise DsourceError(f"The {split} split has {rivals[0]!r} where train has {label!r}. Name them alike.")
        return features, None, weights
    shards = arrays[str(label)]
    if len(shards) > 1:
        _check_paired(shards, arrays[wanted[0]], f"{label!r} and {wanted[0]!r} in the {split} split")
    return features, _labels_in(shards, length=nest.flatten(features)[0].shape[0]), weights


def _check_paired(labels: Sequence[Member], features: Sequence[Member], described: str) -> None:
    if [member.shape[0] for member in labels] != [member.shape[0] for member in features]:
        raise DsourceError(f"The shards of {described} differ in length.")
    for one, other in zip(labels, features, strict=True):
        own_number, other_number = (re.findall(r"\d+", stem_of(member.file))[-1:] for member in (one, other))
        if own_number != other_number:
            raise DsourceError(f"{one} would hold the labels of {other}. Number the shards of both alike.")


def _labels_in(shards: Sequence[Member], *, length: int) -> Element:
    is_one_row = shards[0].shape == (1, length)
    if math.prod(shards[0].shape[1:]) > 1 and not is_one_row:
        return _opened(shards)
    labels = _loaded(shards)
    # MATLAB writes a row, and some write a 1×1×1 picture for each example.
    if labels.size == length and (labels.ndim > 2 or len(labels) != length or labels.dtype.kind == "O"):
        return labels.ravel()
    return labels


def _opened(shards: Sequence[Member]) -> Element:
    first = shards[0]
    size = sum(math.prod(member.shape) * member.dtype.itemsize for member in shards)
    if size <= SLICED_BYTES or first.dtype.kind not in "biuf" or not all(member.can_be_sliced for member in shards):
        return _loaded(shards)
    _check_alike(shards)
    check_pixels(first.shape[1:3], str(first))
    return SlicedArray([member.open() for member in shards], str(first))


def _loaded(shards: Sequence[Member]) -> np.ndarray:
    _check_alike(shards)
    size = sum(math.prod(member.shape) * member.dtype.itemsize for member in shards)
    check_array_size(shards[0].shape, size, f"The array {shards[0]}")
    parts = []
    for member in shards:
        with reading(str(member)):
            array = member.open()
            parts.append(as_arrays(np.array(array[()]) if member.can_be_sliced else array))
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)


def _check_alike(shards: Sequence[Member]) -> None:
    for one, other in itertools.pairwise(shards):
        if one.shape[1:] != other.shape[1:]:
            raise DsourceError(f"{one} has the shape {one.shape}, and {other} has {other.shape}. Save shards alike.")


def _with_common_dtypes(splits: dict[str, Element]) -> dict[str, Element]:
    """Return the splits with train's dtypes where another differs only in width. Bytes and floats mean other things."""

    def cast(array: Element, model: Element, kinds: Sequence[str]) -> Element:
        pair = array.dtype.kind + model.dtype.kind
        if array.dtype == model.dtype or not any(set(pair) <= set(group) for group in kinds):
            return array
        converted = as_dtype(array, model.dtype)
        is_alike = isinstance(array, SlicedArray) or pair == "ff" or np.array_equal(converted, array)  # type: ignore[arg-type]
        return converted if is_alike else array

    (features, labels, _), cast_splits = next(iter(splits.values())), {}
    for split, (x, y, weights) in splits.items():
        if y is not None and labels is not None:
            y = cast(y, labels, ["biuf"])
        cast_splits[split] = nest.map_structure(functools.partial(cast, kinds=["f", "i"]), x, features), y, weights
    return cast_splits
