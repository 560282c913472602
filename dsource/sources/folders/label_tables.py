"""The examples in a folder of files: placed by the tables and lists that name them, and otherwise by their folders."""

import collections
import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import labels, names, tags
from dsource.sources.folders.classes import Place, are_shards, place_by_folders, weight_of
from dsource.sources.labels import Labeling, Labels
from dsource.sources.layout import Layout, feature_kinds
from dsource.sources.listing import LABELED, Claim, Listing, folder_of, is_aside_file, stem_of, suffix_of
from dsource.sources.summary import Summary
from dsource.sources.tables import roles
from dsource.sources.tables.delimited import Sheet, read_text
from dsource.sources.tables.header import HEAD_ROWS, Dialect
from dsource.sources.tables.sheets import read_sheet, tables_in
from dsource.sources.values import as_text
from dsource.spec import Spec

_MAX_TABLES = 30
# Tables of these names list the files too, but with made-up labels or a model's.
_GUESSES = {"submission", "submissions", "submit", "scores", "results", "predictions"}
_SIDECARS = ("cls", "txt", "json", "caption")
_BOX_KEYS = {"xmin", "x1", "bbox", "box", "boxes", "left"}
_FILE_WORDS = names.GENERIC_WORDS | {"id", "file", "filename", "fname", "name", "path", "filepath"}


@dataclasses.dataclass(frozen=True)
class Examples:
    """Files that each hold one example. `rows` are the places of each split's examples in `files` and `labels`."""

    files: list[str]
    rows: dict[str, np.ndarray]
    labels: Labels | None

    @classmethod
    def of(cls, files: list[str], splits: Iterable[str], found: Labels | None, summary: Summary) -> Self:
        """Return the files in their splits, without those that lack the label which others there have."""
        summary.files.update(files)
        owners = np.array(list(map(names.SPLITS.index, splits)))
        rows = {names.SPLITS[owner]: np.flatnonzero(owners == owner) for owner in np.unique(owners)}
        if found:
            rows = labels.labeled_rows(rows, found, summary, lambda bare: names.listed([files[n] for n in bare], 3))
        return cls(files, rows, found)

    def sample(self, size: int) -> np.ndarray:
        """Return some of the rows, the same each time."""
        rows = np.concatenate(list(self.rows.values()))
        return np.sort(np.random.default_rng(0).permutation(rows)[:size])

    def layout(self, kind: str, features: Spec | str) -> Layout:
        return Layout(
            kind,
            {split: len(rows) for split, rows in self.rows.items()},
            {"": features} if isinstance(features, str) else feature_kinds(features),
            self.labels.label if self.labels else None,
            files={split: [self.files[row] for row in rows.tolist()] for split, rows in self.rows.items()},
        )


class FileIndex:
    """Finds the file that a cell means: by its path, the end of its path, or its name without the suffix."""

    def __init__(self, files: Sequence[str]) -> None:
        self.suffixes = set(map(suffix_of, files))
        self._by_stem = collections.defaultdict(list)
        for file in files:
            self._by_stem[_comparable(stem_of(file))].append(file)

    def candidates(self, cell: str, table: str, split: str | None = None) -> list[str]:
        """Return the files that fit best. More than one means that the cell does not tell them apart."""
        *folders, name = cell.replace("\\", "/").split("/")
        stem = name
        if suffix_of(name) in self.suffixes:
            stem = stem_of(name)
        found = self._by_stem.get(_comparable(stem), [])
        split = split or names.split_of_path(table)
        if (
            len(found) > 1 and not folders and split not in (None, "train")
        ):  # `0.jpg` in test.csv is not train/0.jpg, if there is another.
            found = [file for file in found if names.split_of_path(folder_of(file)) == split] or found
        if len(found) < 2:
            return found

        def closeness(file: str) -> tuple[int, bool, bool, bool, bool]:
            own = folder_of(file).split("/")
            shared = 0
            while shared < min(len(own), len(folders)) and own[-1 - shared] == folders[-1 - shared]:
                shared += 1
            is_in_split = names.split_of_path(folder_of(file)) == (split or "train")
            return shared, file.startswith(f"{folder_of(table)}/"), is_in_split, file.endswith(name), stem in file

        best = max(map(closeness, found))
        return [file for file in found if closeness(file) == best]


def claim_with_tables(listing: Listing, files: Sequence[str]) -> Claim:
    """Return the claim to these files, to the tables that name them, and to the captions that each may have."""
    tables, sidecars = naming_tables(listing, files, "utf-8"), _sidecars(listing, files)
    return Claim([*files, *tables, *sidecars], LABELED if tables else weight_of(files))


def find_examples(
    listing: Listing, files: Sequence[str], labeling: Labeling, class_level: int | None, encoding: str, summary: Summary
) -> Examples:
    """Return the examples among `files`. What is left out is named in `summary`."""
    tables = naming_tables(listing, files, encoding) if class_level is None else {}
    if tables:
        return _TableJoiner(listing, files, summary, labeling, encoding).examples(tables)
    if labeling.key:
        raise DsourceError(f"label_key names a column, but no table in {listing} names the files. Leave it out.")
    sidecars = _sidecars(listing, files) if class_level is None else []
    class_files = {file.rpartition(".")[0]: file for file in sidecars if suffix_of(file) == "cls"}
    if class_files:  # as WebDataset stores a class
        places, _ = place_by_folders(listing, files, summary, class_level=0)
        summary.files.update(class_files.values())
        texts = {stem: read_text(listing.root / file, encoding).strip() for stem, file in class_files.items()}
        places = {file: Place(place.split, texts.get(file.rpartition(".")[0])) for file, place in places.items()}
        return _from_cells(places, "the .cls files", labeling, summary)
    if sidecars and are_shards({folder_of(file).rpartition("/")[2] for file in files}):
        summary.leave_out_files(sidecars, "captions or notes, which are no labels; the folders are shards")
        class_level = 0
    examples = _from_folders(*place_by_folders(listing, files, summary, class_level), labeling, summary)
    if class_level is None and examples.labels is None:
        unmatched = [file for file in tables_in(listing) if not is_aside_file(file)][:_MAX_TABLES]
        for file in unmatched:  # This names the fault of a table of labels that cannot be read.
            _read(listing, file, encoding, Summary(is_silent=True), head_only=True)
        summary.leave_out_files(unmatched, "no column names the files, so they have no labels")
    return examples


def _sidecars(listing: Listing, files: Sequence[str]) -> list[str]:
    """Return the files that are named as an example is, and say something about it."""
    others = listing.ending_in(_SIDECARS)
    if not others:
        return []
    stems, own = set(map(stem_of, files)), set(files)
    return [file for file in others if file not in own and stem_of(file) in stems]


def _from_folders(places: dict[str, Place], origin: str, labeling: Labeling, summary: Summary) -> Examples:
    if labeling.task not in (None, "classes"):
        return _from_cells(places, origin, labeling, summary)
    texts, found = sorted({place.label for place in places.values() if place.label is not None}), None
    if texts:
        code_of = {None: -1} | {text: code for code, text in enumerate(texts)}
        codes = np.array([code_of[place.label] for place in places.values()])
        found = labels.class_labels(texts, codes, origin, labeling.class_names, summary)
    return Examples.of(list(places), (place.split for place in places.values()), found, summary)


def _from_cells(places: dict[str, Place], origin: str, labeling: Labeling, summary: Summary) -> Examples:
    cells = pa.chunked_array([[place.label for place in places.values()]], pa.string())
    found = labels.read_labels(cells, origin, labeling, summary, ".")
    if found.label.task == "multi_label":  # A row with an empty cell has none of the tags.
        tagged = {place.split for place in places.values() if place.label}
        is_known = np.array([place.label is not None and place.split in tagged for place in places.values()])
        found = dataclasses.replace(found, is_known=is_known)
    return Examples.of(list(places), (place.split for place in places.values()), found, summary)


class _TableJoiner:
    """Gathers what the rows of tables say about the files that they name."""

    def __init__(
        self, listing: Listing, files: Sequence[str], summary: Summary, labeling: Labeling, encoding: str = "utf-8"
    ) -> None:
        self._listing, self._files, self._summary = listing, files, summary
        self._labeling, self._encoding = labeling, encoding
        self._index = FileIndex(files)
        self._in_folders: dict[str, Place] = {}
        with contextlib.suppress(DsourceError):  # The tables may settle what the folders leave open.
            self._in_folders, _ = place_by_folders(listing, files, Summary(is_silent=True))
        self._folder_classes = {place.label for place in self._in_folders.values()} - {None}
        self._splits: dict[str, str | None] = {}
        self._rows: dict[str, dict[str, str]] = collections.defaultdict(dict)  # each file's labels, and their rows
        self._origin, self._holds_lists = "", False

    def examples(self, tables: dict[str, str]) -> Examples:
        self.add_all(tables)
        cells = self._label_cells()
        if not any(cells.values()) or (not self._labeling.key and self._folders_name_the_labels(cells)):
            places, origin = place_by_folders(self._listing, self._files, self._summary)
            return _from_folders(self.in_listed_splits(places), origin, self._labeling, self._summary)
        trained, classes = {self._split_of(file) for file in cells if cells[file]}, set(cells.values())
        places = {}
        for file in self._files:
            split, label = self._split_of(file), cells.get(file)
            in_folder = self._in_folders.get(file, Place(split, None)).label
            if not label and (in_folder in classes or (split not in trained and classes & self._folder_classes)):
                label = in_folder
            elif not label and in_folder and split not in trained and len(self._folder_classes) > 1:
                raise DsourceError(
                    f"{file} is labeled {in_folder!r} by its folder, but the tables use other names, such as "
                    f"{max(classes)!r}. Use the same names, or pass --set exclude={next(iter(tables))}."
                )
            places[file] = Place(split, label)
        return _from_cells(places, self._origin, self._labeling, self._summary)

    def add_all(self, tables: dict[str, str]) -> None:
        if any(names.split_of_path(table) == "val" for table in tables):
            tables = {table: key for table, key in tables.items() if "trainval" not in names.plain(table)}
        for table, key in tables.items():
            self._add(_read(self._listing, table, self._encoding, self._summary), key)

    def in_listed_splits(self, places: dict[str, Place]) -> dict[str, Place]:
        """Return the places with the tables' splits. Where they list the training files, others are left out."""
        if "train" in self._splits.values():
            unlisted = [file for file, place in places.items() if file not in self._splits and place.split == "train"]
            self._summary.leave_out_files(unlisted, "in no split's list")
            for file in unlisted:
                del places[file]
        return {file: Place(self._splits.get(file) or place.split, place.label) for file, place in places.items()}

    def _add(self, sheet: Sheet, file_key: str) -> None:
        self._summary.files.add(sheet.file)
        split_key, splits = roles.split_column(sheet.table)
        cells = self._labels_in(sheet, [key for key in sheet.table.column_names if key not in (file_key, split_key)])
        lost, own_split = [], names.split_of_path(sheet.file)
        for row, name in enumerate(as_text(sheet.table[file_key]).to_pylist()):
            where = f"{sheet.file} row {sheet.numbers[row]}"
            split = own_split if splits is None else names.SPLITS[splits[row]]
            found = self._index.candidates(name or "", sheet.file, split)
            if len(found) > 1:
                found = [file for file in found if folder_of(file).rpartition("/")[2] == cells[row]] or found
            if len(found) > 1:
                raise DsourceError(
                    f"{where} names {name!r}, which could be {names.listed(found, 3)}. Write its folder into the "
                    f"table, or leave one out, as in --set exclude={folder_of(found[-1]) or found[-1]}."
                )
            if found:
                self._note(found[0], split, cells[row], where)
            else:
                lost.append(f"{where} ({name or 'empty'})")
        if lost:
            self._summary.leave_out(f"{names.listed(lost, 5)}, for which there is no file")

    def _note(self, file: str, split: str | None, label: str | None, where: str) -> None:
        earlier = self._splits.get(file)
        if split and earlier and split != earlier:
            raise DsourceError(
                f"{where} puts {file} into the {split} split, and an earlier row into {earlier}. Remove a row, or "
                "leave a table out with --set exclude=FILE."
            )
        self._splits[file] = split or earlier
        if label is not None:
            self._rows[file].setdefault(label, where)

    def _label_cells(self) -> dict[str, str]:
        """Return each file's label. Several rows for a file give it several classes, unless they look like a slip."""
        found = {file: list(filter(None, rows)) for file, rows in self._rows.items()}
        repeated = [file for file in found if len(found[file]) > 1]
        tables = [{self._rows[file][label].rpartition(" row ")[0] for label in found[file]} for file in repeated]
        is_meant = len(repeated) >= max(2, len(found) / 20) and all(len(one) == 1 for one in tables)
        task = self._labeling.task
        if repeated and task != "multi_label" and (task or not is_meant):
            first, second = found[repeated[0]][:2]
            raise DsourceError(
                f"{self._rows[repeated[0]][second]} gives {repeated[0]} the label {second!r}, and an earlier row gives "
                f"it {first!r}. Remove a row, or a table with --set exclude=FILE, or pass --set task=multi_label."
            )
        cells = {file: "|".join(found[file]) for file in found}
        if repeated or self._holds_lists:
            has_one_each = all(cell and "|" not in cell for cell in cells.values())
            task = task or ("classes" if has_one_each else "multi_label")
            self._labeling = dataclasses.replace(self._labeling, task=task)
            if task == "multi_label":  # The mark keeps a name such as `sea lion` from being cut at its space.
                return {file: cell and f"{cell}|" for file, cell in cells.items()}
        return cells

    def _labels_in(self, sheet: Sheet, others: list[str]) -> list[str | None]:
        """Return each row's label, "" for an empty cell, or None for each if the table has no labels."""
        asked, table = self._labeling.key, sheet.table
        is_training = names.split_of_path(sheet.file) in (None, "train")
        candidates = [key for key in others if not roles.is_identifier(key, table[key])]
        otherwise = [key for key in candidates if "category" in names.own_words(key)[:1] or names.is_tag_key(key)][:1]
        # Beside class folders, columns of flags describe the pictures further, unless just one is set in each row.
        columns = table.select(candidates)
        are_classes = tags.are_flags(columns) and (
            len(self._folder_classes) < 2 or tags.has_one_each(tags.from_flags(columns))
        )
        if len(candidates) == 1 and (is_training or not self._rows):
            cells = set(as_text(table[candidates[0]]).to_pylist())
            only_adds_to_folders = len(self._folder_classes) > 1 and cells.isdisjoint(self._folder_classes)
            otherwise = [] if only_adds_to_folders else candidates
        try:
            keys = labels.choose_label(
                others,
                asked,
                sheet.file,
                cells=columns,
                stated=candidates if are_classes else (),
                otherwise=otherwise,
                is_needed=bool(candidates),
            )
        except DsourceError:
            if is_training and (asked or len(self._folder_classes) < 2):
                raise
            keys = ()  # The folders give the classes, or this is a test split with no answers.
        if not keys:
            return [None] * len(sheet.numbers)
        if is_training or not self._rows:
            self._origin = f"{names.listed(keys, 3)} in {sheet.file}"
        if _BOX_KEYS.intersection(map(names.plain, others)):
            self._summary.leave_out(f"the boxes in {sheet.file} (save them in the COCO, Pascal VOC or YOLO form)")
        column = table[keys[0]] if len(keys) == 1 else tags.from_flags(table.select(keys))
        if tags.are_lists(column):
            self._holds_lists, column = True, tags.joined(column, "|")
        texts = as_text(column).fill_null("")
        if sheet.decimal == ",":
            texts = pc.replace_substring_regex(texts, r"^(-?\d+),(\d+)$", r"\1.\2")
        return texts.to_pylist()

    def _folders_name_the_labels(self, cells: dict[str, str]) -> bool:
        """Return whether the class folders say the same as the tables, and in better words. Refuse if they differ."""
        pairs = {
            (self._in_folders.get(file, Place("", None)).label, cells[file]): file for file in cells if cells[file]
        }
        in_folders, in_tables = ({pair[side] for pair in pairs} for side in (0, 1))
        if None in in_folders or len(in_folders) < 2:
            return False
        if len(pairs) == len(in_folders) == len(in_tables):
            return in_folders == in_tables or all(str(label).isdigit() for label in in_tables)
        for (folder, label), file in pairs.items():
            if folder != label and in_folders & in_tables:
                raise DsourceError(
                    f"{file} is labeled {folder!r} by its folder, and {label!r} by {self._origin}. For the "
                    f"table, name its column with --set label_key=NAME. For the folders, pass --set label_key=''."
                )
        return False

    def _split_of(self, file: str) -> str:
        by_folder = self._in_folders[file].split if file in self._in_folders else names.split_of_path(folder_of(file))
        return self._splits.get(file) or by_folder or "train"


def listed_splits(
    listing: Listing, files: Sequence[str], summary: Summary, *, preferred_folder: str
) -> dict[str, str] | None:
    """Return the split of each file that is read, if lists such as `val.txt` give them.

    Pascal VOC has such lists for each of its tasks, in folders of their names, and more for each class.
    """
    lists = [file for file in listing.ending_in(["txt", "csv"]) if names.split_in(stem_of(file))]
    lists = [file for file in lists if folder_of(file).endswith(preferred_folder)] or lists
    lists = [file for file in lists if not names.own_words(stem_of(file))] or lists
    tables = naming_tables(dataclasses.replace(listing, files=lists), files, "utf-8")
    if not tables:
        return None
    joiner = _TableJoiner(listing, files, summary, Labeling(key=""))
    joiner.add_all(tables)
    places, _ = place_by_folders(listing, files, summary, class_level=0)
    return {file: place.split for file, place in joiner.in_listed_splits(places).items()}


def file_column(head: Sheet, index: FileIndex) -> str | None:
    """Return the column that names the files, if the first rows of a table show one."""
    scores = {}
    for place, key in enumerate(head.table.column_names):
        cells = [cell for cell in as_text(head.table[key]).to_pylist() if cell and len(cell) < 1000]
        has_suffix = any(suffix_of(cell) in index.suffixes for cell in cells)
        is_so_named = bool(_FILE_WORDS.intersection(names.own_words(key)))
        is_path = any(not cell.isdigit() for cell in cells)
        if not (has_suffix or is_so_named or (place == 0 and is_path)) or names.label_keys([key]):
            continue
        matches = sum(bool(index.candidates(cell, head.file)) for cell in set(cells))
        if matches and (has_suffix or 2 * matches >= len(cells)):
            scores[key] = has_suffix, matches, is_so_named
    return max(scores, key=scores.__getitem__, default=None)


def naming_tables(listing: Listing, files: Sequence[str], encoding: str) -> dict[str, str]:
    """Return the tables and lists that name the files, training ones first, each with the column that does."""
    if not files or listing.files == files:
        return {}
    own = {*files, *_sidecars(listing, files)}
    lists = [file for file in listing.ending_in(["txt"]) if file not in own and _is_list_name(stem_of(file))]
    tables = [file for file in tables_in(listing) + lists if file not in own]
    tables = [file for file in tables if _GUESSES.isdisjoint(names.own_words(stem_of(file)))]
    if not tables or len(tables) > max(_MAX_TABLES, len(files) // 2):
        return {}
    index, found = FileIndex(files), {}
    for table in sorted(tables, key=lambda file: names.split_of_path(file) not in (None, "train")):
        # A table that is broken further down is refused when it is read whole.
        with contextlib.suppress(DsourceError):
            key = file_column(_read(listing, table, encoding, Summary(is_silent=True), head_only=True), index)
            if key is not None:
                found[table] = key
    # Beside other tables, `Meta.csv` describes the classes and `sample.csv` shows how to answer.
    asides = [table for table in found if names.is_aside(stem_of(table)) and not names.split_of_path(table)]
    return {table: key for table, key in found.items() if table not in asides} or found


def _is_list_name(stem: str) -> bool:
    words = set(names.own_words(stem))
    if words <= names.GENERIC_WORDS | names.MASK_WORDS | {"list"}:
        return bool(words or names.split_in(stem))
    return bool(names.split_in(stem)) and not any(map(str.isdigit, stem))


def _read(listing: Listing, file: str, encoding: str, summary: Summary, *, head_only: bool = False) -> Sheet:
    """Read a table, or a list whose lines each hold a file and perhaps its label."""
    if suffix_of(file) != "txt":
        return read_sheet(listing, file, Dialect(encoding=encoding), summary, head_only=head_only)
    rows, numbers = [], []
    for number, line in enumerate(read_text(listing.root / file, encoding).splitlines(), 1):
        cells = re.split(r"[\t,]|(?<=\.\w{3}) +|(?<=\.\w{4}) +| +(?=[\d ]+$)", line.strip(), maxsplit=2)
        if cells[0]:
            rows.append(dict(zip(("file", "label"), cells, strict=False)))
            numbers.append(number)
    if head_only:
        del rows[HEAD_ROWS:]
    return Sheet(file, pa.Table.from_pylist(rows), np.array(numbers))


def _comparable(stem: str) -> str:
    """Return a name as a table may have it: without the zeros of `0012`, in any letter case, with composed accents."""
    if stem.isdigit():
        return stem.lstrip("0")
    return unicodedata.normalize("NFC", stem).casefold()
