"""The split and the class of each file, from the names of its folders."""

import collections
import contextlib
import dataclasses
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.listing import LABELED, POSSIBLE, STRAY, Listing, folder_of, stem_of
from dsource.sources.summary import Summary

# Fewer files than this, with no classes, more likely illustrate other data.
_LEAST_UNLABELED = 10
_BY_FOLDER = "the folder"
_NUMBERED_NAME = re.compile(r"(?P<name>[^\W\d_][^\d]*?)[-_. (]+\d+\)?")
_MASK_FOLDER_WORDS = frozenset({"masks", "gt", "groundtruth", "annotations", "segmentations", "trimaps"})
_CAMERA_WORDS = {"dsc", "dscn", "dscf", "pxl", "frame", "screenshot", "scan", "file", "sample", "copy"}


class Place(NamedTuple):
    split: str
    label: str | None


@dataclasses.dataclass
class _Folder:
    name: str = ""
    path: str = ""
    files: list[str] = dataclasses.field(default_factory=list)
    inner: dict[str, Self] = dataclasses.field(default_factory=dict)

    def all_files(self) -> list[str]:
        return self.files + [file for folder in self.inner.values() for file in folder.all_files()]


def weight_of(files: Sequence[str]) -> int:
    """Return how much files of one kind look like a data set, by their folders alone."""
    folders = collections.Counter(map(folder_of, files))
    data = [folder for folder in folders if not any(map(names.is_aside, folder.split("/")))]
    if len([folder for folder in data if folder]) > 1:
        return LABELED
    if sum(folders[folder] for folder in data) >= _LEAST_UNLABELED:
        return POSSIBLE
    return STRAY


def place_by_folders(
    listing: Listing, files: Sequence[str], summary: Summary, class_level: int | None = None
) -> tuple[dict[str, Place], str]:
    """Return the place of each file that is read, and where the classes come from. `summary` names the other files."""
    if class_level is not None:
        return _place_at_level(files, summary, class_level), _BY_FOLDER
    reader = _FolderReader(listing, summary)
    places = reader.read(_tree(files))
    places = _with_splits_from_file_names(places)
    if all(place.label is None for place in places.values()):
        return _with_classes_from_file_names(places), "the start of the file's name"
    return _with_agreed_classes(places), _BY_FOLDER


def has_class_folders(listing: Listing, files: Sequence[str]) -> bool:
    with contextlib.suppress(DsourceError):
        places, origin = place_by_folders(listing, files, Summary(is_silent=True))
        return origin == _BY_FOLDER and len({place.label for place in places.values()} - {None}) > 1
    return False


def are_shards(folders: Collection[str]) -> bool:
    """Return whether folders are numbered as the shards of a download are: `00000`, `00001` and so on."""
    return all(re.fullmatch(r"0\d{3,}", name) for name in folders) and min(map(int, folders), default=1) == 0


class _FolderReader:
    def __init__(self, listing: Listing, summary: Summary) -> None:
        self._listing, self._summary = listing, summary
        self._places: dict[str, Place] = {}

    def read(self, top: _Folder) -> dict[str, Place]:
        top = self._unwrapped(top)
        if self._read_splits_inside_classes(top):
            return self._places
        splits = self._split_folders(top)
        if splits:
            self._summary.leave_out_files(top.files, "in no split's folder")
        for split, folder in (splits or {"train": top}).items():
            if not {place.label for place in self._places.values()}.intersection(folder.inner):
                folder = self._unwrapped(folder)
            self._read_classes(split, folder, is_alone=not splits)
        return self._places

    def _unwrapped(self, folder: _Folder) -> _Folder:
        """Step into the folder that holds the data, as unpacking an archive often leaves it one or two levels down."""
        for inner in list(folder.inner.values()):
            others = set(folder.inner) - {inner.name}
            if len(others) > 1 and set(inner.inner) == others and not _is_held_out(inner.name):
                self._leave_out(folder, inner, "a second copy of the folders beside it")
        deep = [inner for inner in folder.inner.values() if inner.inner]
        if len(deep) != 1:
            return folder
        inner = deep[0]
        others = set(folder.inner) - {inner.name}
        holds_splits = len({names.split_in(name) for name in inner.inner if _is_only_a_split(name)}) > 1
        if names.split_in(inner.name) not in (None, names.split_of_path(folder.path)) and not holds_splits:
            return folder
        holds_data = names.is_generic(inner.name) or any(map(names.split_in, inner.inner))
        if any(map(names.split_in, others)) or not (holds_data or all(map(names.is_aside, others))):
            return folder
        if len(folder.files) > len(inner.all_files()):
            return folder
        for name in sorted(others):
            self._leave_out(folder, folder.inner[name], f"outside {inner.path}")
        self._summary.leave_out_files(folder.files, "in no class folder")
        return self._unwrapped(inner)

    def _split_folders(self, top: _Folder) -> dict[str, _Folder]:
        """Return each split's folder, or nothing if the folders are classes."""
        named = [folder for folder in top.inner.values() if names.split_in(folder.name)]
        others = [folder for folder in top.inner.values() if not names.split_in(folder.name)]
        by_split: dict[str, list[_Folder]] = collections.defaultdict(list)
        for folder in named:
            by_split[str(names.split_in(folder.name))].append(folder)
        classes = {folder.name: folder for folder in others}
        if named and all(_is_held_out(one.name) and one.inner and set(one.inner) <= set(classes) for one in named):
            by_split["train"], others = [_Folder(path=top.path, inner=classes)], []  # `cat`, `dog` and `test/cat`
        elif not named or not self._are_splits(by_split, others):
            return {}
        for folder in others:
            self._leave_out(top, folder, "in no split's folder")
        return {split: self._joined(folders) for split, folders in names.train_first(by_split).items()}

    def _are_splits(self, by_split: dict[str, list[_Folder]], others: list[_Folder]) -> bool:
        named = [folder for folders in by_split.values() for folder in folders]
        rivals = [folder for folder in others if not names.is_aside(folder.name) and not names.is_generic(folder.name)]
        is_deep = any(folder.inner for folder in named)
        # What is left of `train_cats` and `test_cats` agrees, and of `toy_train` and `test_tube` does not.
        rests = {frozenset(_rest(folder.name) for folder in folders) for folders in by_split.values()}
        has_rests = any(_rest(folder.name) for folder in named)
        if len(by_split) > 1:
            if is_deep or (not rivals and len(rests) == 1):
                return True
            are_classes = has_rests and len(rests) > 1
        elif not rivals:
            return is_deep or not has_rests
        else:
            inner_names = {name for folder in named for name in folder.inner}
            own_subfolders = all(folder.inner and inner_names.isdisjoint(folder.inner) for folder in rivals)
            are_classes = has_rests or not is_deep or own_subfolders
        if are_classes:
            return False
        level = named[0].path.count("/") + 1
        raise DsourceError(
            f"In {self._listing}, {names.listed([folder.path for folder in named])} could be splits, or classes like "
            f"{names.listed([folder.path for folder in rivals], 3)}. For classes, pass --set class_level={level}. "
            f"For splits, pass --set exclude={_exclusion(rivals)}."
        )

    def _joined(self, folders: list[_Folder]) -> _Folder:
        """Return one folder for a split that comes as `train_1` and `train_2`, or as `train_cats` and `train_dogs`."""
        if len(folders) == 1:
            return folders[0]
        rests = [_rest(folder.name) for folder in folders]
        if all(rests) and len(set(rests)) == len(rests) and not any(folder.inner for folder in folders):
            return _Folder(inner={r: dataclasses.replace(f, name=r) for r, f in zip(rests, folders, strict=True)})
        if len({re.sub(r"\d+", "", folder.name) for folder in folders}) == 1:
            return _merged(folders)
        raise DsourceError(
            f"{self._listing} has two folders for one split: {names.listed([folder.path for folder in folders])}. "
            f"Choose one, as in --set exclude={_exclusion(folders[1:])}."
        )

    def _read_splits_inside_classes(self, top: _Folder) -> bool:
        """Read `cat/train`, `cat/test`, `dog/train` and so on. Return False if the folders are not like that."""
        divided = [one for one in top.inner.values() if one.inner and all(map(_is_only_a_split, one.inner))]
        splits = {names.split_in(name) for folder in divided for name in folder.inner}
        if len(divided) < 2 or len(splits) < 2 or all(names.split_in(folder.name) for folder in divided):
            return False
        if all(any(len(part.inner) > 1 for part in folder.inner.values()) for folder in divided):
            raise DsourceError(
                f"{self._listing} holds several data sets, each with its splits: "
                f"{names.listed([folder.path for folder in divided], 5)}. Give one of those folders as the path."
            )
        self._refuse_masks_as_class(divided)
        self._summary.leave_out_files(top.files, "in no class folder")
        for folder in top.inner.values():
            self._place(folder.files, "train", folder.name)
            for part in folder.inner.values():
                self._place(part.all_files(), names.split_in(part.name) or "train", folder.name)
        return True

    def _read_classes(self, split: str, folder: _Folder, *, is_alone: bool) -> None:
        for inner in list(folder.inner.values()):
            is_no_class = names.split_in(inner.name) == "unlabeled" and not _rest(inner.name)
            if len(folder.inner) > 2 and (is_no_class or re.fullmatch(r"_.+_", inner.name)):
                self._leave_out(folder, inner, "no class")
        classes = list(folder.inner.values())
        if classes and all(names.is_generic(inner.name) for inner in classes) and not _are_kinds_of_media(classes):
            self._read_classes(split, _merged([_Folder(files=folder.files), *classes]), is_alone=is_alone)
            return
        if len(classes) == 1 and len(folder.files) > len(classes[0].all_files()):
            self._leave_out(folder, classes.pop(), "below the folder that holds most files")
        if not classes or (len(classes) == 1 and is_alone):
            self._place(folder.all_files(), split, None)  # An only folder wraps the files, and is no class.
            return
        self._summary.leave_out_files(folder.files, "in no class folder")
        self._refuse_masks_as_class(classes)
        self._refuse_shards_as_classes(classes)
        self._remark_on_twin_subfolders(classes)
        for inner in classes:
            if is_alone and _is_only_a_split(inner.name) and names.split_in(inner.name) == "test":
                self._summary.warn(f"{inner.path} is read as a class. If it is none, pass --set exclude={inner.path}.")
        for inner in classes:
            self._place(inner.all_files(), split, inner.name)

    def _refuse_masks_as_class(self, classes: list[_Folder]) -> None:
        """Refuse `images` beside `masks`, which come here if their files do not pair up. `no_mask` is a class."""
        has_pictures = any(names.PICTURE_WORDS.intersection(names.own_words(folder.name)) for folder in classes)
        words = _MASK_FOLDER_WORDS
        if has_pictures:
            words = names.MASK_WORDS
        masks = [folder for folder in classes if words.intersection(names.own_words(folder.name))]
        if 0 < len(masks) < len(classes):
            raise DsourceError(
                f"{masks[0].path} could be a class, or hold masks. Masks must be pictures that are named as theirs "
                f"are, or like 7_mask.png. For a class, pass --set class_level={masks[0].path.count('/') + 1}. To "
                f"read no masks, pass --set exclude={_exclusion(masks)}."
            )

    def _refuse_shards_as_classes(self, classes: list[_Folder]) -> None:
        """Some data sets do number their classes so. In a shard, the files' numbers go on from the folder's."""
        if not are_shards([folder.name for folder in classes]):
            return
        doubt = f"{names.listed([folder.path for folder in classes], 3)} could be shards, and no classes."
        stems = [(stem_of(file), folder.name) for folder in classes for file in folder.files[:3]]
        if all(stem.isdigit() and stem.startswith(shard) and stem != shard for stem, shard in stems):
            level = classes[0].path.count("/") + 1
            raise DsourceError(f"{doubt} For shards, pass --set class_level=0. For classes, --set class_level={level}.")
        self._summary.warn(f"{doubt} To read them as shards, pass --set class_level=0.")

    def _remark_on_twin_subfolders(self, classes: list[_Folder]) -> None:
        inner = sorted(set(classes[0].inner).intersection(*(folder.inner for folder in classes)))
        if len(classes) < 2 or len(inner) < 2:
            return
        # `day 1` and `day 2` are no classes, but `0` and `1` may well be.
        could_be_classes = len({names.own_words(name) for name in inner}) > 1 or inner[:2] == ["0", "1"]
        if could_be_classes and not self._summary.remarks:
            self._summary.warn(
                f"The classes are {names.listed([folder.name for folder in classes], 3)}. If they are the folders "
                f"inside each ({names.listed(inner, 3)}), pass --set class_level={classes[0].path.count('/') + 2}."
            )

    def _leave_out(self, parent: _Folder, folder: _Folder, why: str) -> None:
        del parent.inner[folder.name]
        files = folder.all_files()
        self._summary.files.update(files)
        self._summary.leave_out(f"{names.counted(len(files), 'file')} in {folder.path}/ ({why})")

    def _place(self, files: list[str], split: str, folder_name: str | None) -> None:
        self._places.update(dict.fromkeys(files, Place(split, folder_name and class_name(folder_name))))


def class_name(folder_name: str) -> str:
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", os.fsencode(folder_name).decode(errors="replace"))


def _tree(files: Sequence[str]) -> _Folder:
    folders = {"": _Folder()}

    def folder_at(path: str) -> _Folder:
        if path not in folders:
            parent, _, name = path.rpartition("/")
            folders[path] = folder_at(parent).inner[name] = _Folder(name, path)
        return folders[path]

    for file in files:
        folder_at(folder_of(file)).files.append(file)
    return folders[""]


def _merged(folders: Sequence[_Folder]) -> _Folder:
    by_name = collections.defaultdict(list)
    for folder in folders:
        for inner in folder.inner.values():
            by_name[inner.name].append(inner)
    files = [file for folder in folders for file in folder.files]
    return _Folder(folders[-1].name, folders[-1].path, files, {name: _merged(same) for name, same in by_name.items()})


def _rest(name: str) -> str:
    """Return what a split folder's name says beside its split, such as `cats` in `train_cats`."""
    return "_".join(word for word in names.own_words(name) if word not in names.GENERIC_WORDS | names.PART_WORDS)


def _is_only_a_split(name: str) -> bool:
    return bool(names.split_in(name)) and not _rest(name)


def _is_held_out(name: str) -> bool:
    return _is_only_a_split(name) and names.split_in(name) in ("val", "test")


def _are_kinds_of_media(folders: list[_Folder]) -> bool:
    """Return whether generic names differ as classes do, like `photo` and `text`, and unlike `part_1` and `part_2`."""
    return len({names.own_words(folder.name) for folder in folders}) > 1


def _exclusion(folders: Sequence[_Folder]) -> str:
    if len(folders) == 1:
        return repr(folders[0].path)
    return f'"{[folder.path for folder in folders]}"'


def _place_at_level(files: Sequence[str], summary: Summary, level: int) -> dict[str, Place]:
    if not isinstance(level, int) or level < 0:
        raise DsourceError(f"class_level counts folders below the path from 1, and 0 means no classes. Got {level!r}.")
    places = {}
    for file in files:
        folders = file.split("/")[:-1]
        if level == 0:
            places[file] = Place(names.split_of_path(folder_of(file)) or "train", None)
        elif len(folders) >= level:
            around = [*folders[: level - 1], *filter(_is_only_a_split, folders[level:])]
            places[file] = Place(names.split_of_path("/".join(around)) or "train", class_name(folders[level - 1]))
    summary.leave_out_files([file for file in files if file not in places], f"in no folder at class_level={level}")
    return places


def _with_splits_from_file_names(places: dict[str, Place]) -> dict[str, Place]:
    """Return the places with splits from names such as `test_17.png`, if every file has one and no folder does."""
    splits = {}
    for file, place in places.items():
        split = names.split_in(re.sub(r"\d+", " ", stem_of(file)))
        if place.split != "train" or split is None:
            return places
        splits[file] = Place(split, place.label)
    found = {place.split for place in splits.values()}
    follows_classes = len({place.label for place in places.values()}) == len(set(splits.values())) > 1
    if "train" not in found or follows_classes:
        return places
    return splits


def _with_classes_from_file_names(places: dict[str, Place]) -> dict[str, Place]:
    """Return the places with classes from names such as `cat.12.jpg`, if every training file has one."""
    labels = {}
    for file, place in places.items():
        numbered = _NUMBERED_NAME.fullmatch(stem_of(file))
        if numbered and not names.is_generic(numbered["name"]):
            labels[file] = class_name(names.without_split(numbered["name"]))
        elif place.split == "train":
            return places
    counts = collections.Counter(labels.get(file) for file, place in places.items() if place.split == "train")
    if len(counts) < 2 or min(counts.values()) < 2:
        return places
    if any(_CAMERA_WORDS.intersection(names.own_words(str(label))) for label in counts):
        return places
    return {file: Place(place.split, labels.get(file)) for file, place in places.items()}


def _with_agreed_classes(places: dict[str, Place]) -> dict[str, Place]:
    """Spell every split's classes as train does. A split whose only folder is no class, as `test/unknown`, has none."""
    classes = collections.defaultdict(set)
    for place in set(places.values()):
        classes[place.split].add(place.label)
    trained = {label for label in classes["train"] if label is not None}
    spellings = {names.plain(label): label for label in trained}
    agreed = {}
    for place in set(places.values()):
        label = place.label
        if label is not None and label not in trained:
            label = spellings.get(names.plain(label), label)
        if trained and label not in trained and (len(classes[place.split]) == 1 or place.split == "unlabeled"):
            label = None
        agreed[place] = Place(place.split, label)
    return {file: agreed[place] for file, place in places.items()}
