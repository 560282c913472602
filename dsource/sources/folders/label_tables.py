"""The examples in a folder of files: placed by the tables and lists that name them, and otherwise by their folders."""

import collections
import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.folders.classes import Place, class_name, place_by_folders, weight_of
from dsource.sources.listing import LABELED, Claim, Listing, folder_of, is_aside_file, stem_of, suffix_of
from dsource.sources.summary import Summary
from dsource.sources.tables import labels as table_labels
from dsource.sources.tables.delimited import Sheet, read_text
from dsource.sources.tables.header import HEAD_ROWS, Dialect
from dsource.sources.tables.sheets import TABLE_SUFFIXES, read_sheet
from dsource.sources.tables.values import as_text
from dsource.spec import Spec

_MAX_TABLES = 30
# Tables of these names list the files too, but with made-up labels or a model's.
_GUESSES = {"submission", "submissions", "submit", "scores", "results", "predictions"}
_FILE_WORDS = names.GENERIC_WORDS | {"id", "file", "filename", "fname", "name", "path", "filepath"}


@dataclasses.dataclass(frozen=True)
class Labeling:
    """The options that say where labels come from."""

    class_names: Sequence[str] | None = None
    class_level: int | None = None
    label_key: str | None = None
    task: str | None = None
    encoding: str = "utf-8"


@dataclasses.dataclass(frozen=True)
class Examples:
    """Each split's files, with their labels where it has them."""

    files: dict[str, list[str]]
    labels: dict[str, np.ndarray]
    label_spec: Spec | None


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
        if not folders and split not in (None, "train"):  # `0.jpg` in test.csv is not train/0.jpg, if there is another.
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
    tables = list(naming_tables(listing, files, "utf-8"))
    stems, own = set(map(stem_of, files)), set(files)
    captions = [file for file in listing.ending_in(["txt"]) if file not in own and stem_of(file) in stems]
    if tables:
        return Claim([*files, *tables, *captions], LABELED)
    return Claim([*files, *captions], weight_of(files))


def find_examples(listing: Listing, files: Sequence[str], summary: Summary, labeling: Labeling) -> Examples:
    """Return the examples among `files`. What is left out is named in `summary`."""
    tables = {}
    if labeling.class_level is None:
        tables = naming_tables(listing, files, labeling.encoding)
    if labeling.label_key and not tables:
        raise DsourceError(f"label_key names a column, but no table in {listing} names the files. Leave it out.")
    is_from_table = False
    if tables:
        places, is_from_table = _TableJoiner(listing, files, summary, labeling).join(tables)
    else:
        places = place_by_folders(listing, files, summary, labeling.class_level)
    summary.files.update(places)
    if not tables and labeling.class_level is None and all(place.label is None for place in places.values()):
        unmatched = [file for file in listing.ending_in(TABLE_SUFFIXES) if not is_aside_file(file)][:_MAX_TABLES]
        for file in unmatched:  # This names the fault of a table of labels that cannot be read.
            _read(listing, file, labeling.encoding, Summary(is_silent=True), head_only=True)
        summary.leave_out_files(unmatched, "no column names the files, so they have no labels")
    return _numbered(places, summary, labeling, is_from_table)


class _TableJoiner:
    def __init__(self, listing: Listing, files: Sequence[str], summary: Summary, labeling: Labeling) -> None:
        self._listing, self._files, self._summary, self._labeling = listing, files, summary, labeling
        self._index = FileIndex(files)
        self._in_folders: dict[str, Place] = {}
        with contextlib.suppress(DsourceError):  # The tables may settle what the folders leave open.
            self._in_folders = place_by_folders(listing, files, Summary(is_silent=True))
        self._folder_classes = {place.label for place in self._in_folders.values()} - {None}
        self._splits: dict[str, str] = {}
        self._labels: dict[str, str] = {}
        self._named: set[str] = set()

    def join(self, tables: dict[str, str]) -> tuple[dict[str, Place], bool]:
        """Return the places, and whether their labels are a table's."""
        if any(names.split_of_path(table) == "val" for table in tables):
            tables = {table: key for table, key in tables.items() if "trainval" not in names.plain(table)}
        for table, key in tables.items():
            self._add(_read(self._listing, table, self._labeling.encoding, self._summary), key)
        if self._labels and not self._labeling.label_key and self._folders_name_the_labels():
            self._labels = {}
        if not self._labels:
            return self._by_folders(), False
        trained = {self._split_of(file) for file in self._labels}
        classes = set(self._labels.values())
        places = {}
        for file in self._files:
            split, label = self._split_of(file), self._labels.get(file)
            in_folder = self._in_folders.get(file, Place(split, None)).label
            if label is None and (in_folder in classes or (split not in trained and classes & self._folder_classes)):
                label = in_folder
            elif label is None and in_folder and split not in trained and len(self._folder_classes) > 1:
                raise DsourceError(
                    f"{file} is labeled {in_folder!r} by its folder, but the tables use other names, such as "
                    f"{min(classes)!r}. Use the same names, or pass --set exclude={next(iter(tables))}."
                )
            if label is not None or split not in trained:
                places[file] = Place(split, label)
        self._summary.leave_out_files([file for file in self._files if file not in places], "no row gives a label")
        return places, True

    def _add(self, sheet: Sheet, file_key: str) -> None:
        self._summary.files.add(sheet.file)
        split_key, splits = table_labels.split_column(sheet.table)
        labels = self._labels_in(sheet, [key for key in sheet.table.column_names if key not in (file_key, split_key)])
        lost = []
        for row, cell in enumerate(as_text(sheet.table[file_key]).to_pylist()):
            where, split = f"{sheet.file} row {sheet.numbers[row]}", names.split_of_path(sheet.file)
            if splits is not None:
                split = names.SPLITS[splits[row]]
            found = self._index.candidates(cell or "", sheet.file, split)
            if len(found) > 1:
                found = [file for file in found if folder_of(file).rpartition("/")[2] == labels[row]] or found
            if len(found) > 1:
                raise DsourceError(
                    f"{where} names {cell!r}, which could be {names.listed(found, 3)}. Write its folder into the "
                    f"table, or leave one out, as in --set exclude={folder_of(found[-1]) or found[-1]}."
                )
            if found:
                self._note(found[0], split, labels[row], where)
            else:
                lost.append(f"{where} ({cell or 'empty'})")
        if lost:
            self._summary.leave_out(f"{names.listed(lost, 5)}, for which there is no file")

    def _note(self, file: str, split: str | None, label: str | None, where: str) -> None:
        for known, value, what in ((self._splits, split, "split"), (self._labels, label, "label")):
            if value is not None and known.setdefault(file, value) != value:
                raise DsourceError(
                    f"{where} gives {file} the {what} {value!r}, and an earlier row gives it {known[file]!r}. A file "
                    f"can have one {what}: remove a row, or leave a table out with --set exclude=FILE."
                )
        self._named.add(file)

    def _labels_in(self, sheet: Sheet, others: list[str]) -> list[str | None]:
        """Return each row's label, or None for each if the table has none and need not have one."""
        asked = self._labeling.label_key
        others = [key for key in others if key == asked or not table_labels.is_identifier(key, sheet.table[key])]
        is_training = names.split_of_path(sheet.file) in (None, "train")
        key = table_labels.key_like(asked, others)
        if asked is None and others:
            one_hot = table_labels.one_hot_labels(sheet.table.select(others))
            if one_hot is not None:
                self._summary.label = f"the one-hot columns of {sheet.file}"
                return list(one_hot)
            clear = table_labels.clear_labels(sheet.table.select(others), is_about_files=True)
            cells = set(as_text(sheet.table[others[0]]).to_pylist())
            adds_to_folders = len(self._folder_classes) > 1 and cells.isdisjoint(self._folder_classes)
            if len(clear) == 1 or (len(others) == 1 and not adds_to_folders and (is_training or not self._labels)):
                key = (clear or others)[0]
        if key is not None:
            if is_training or not self._labels:
                self._summary.label = f"{key} in {sheet.file}"
            texts = table_labels.label_texts(sheet.table[key])
            if sheet.decimal == ",":
                texts = pc.replace_substring_regex(texts, r"^(-?\d+),(\d+)$", r"\1.\2")
            return texts.to_pylist()
        if is_training and (asked or (asked is None and others and len(self._folder_classes) < 2)):
            raise table_labels.unclear_label_error(sheet.file, sheet.table.column_names, asked)
        return [None] * len(sheet.numbers)

    def _folders_name_the_labels(self) -> bool:
        """Return whether the class folders say the same as the tables, and in better words. Refuse if they differ."""
        pairs = {}
        for file, label in self._labels.items():
            pairs[self._in_folders.get(file, Place("", None)).label, label] = file
        in_folders, in_tables = ({pair[side] for pair in pairs} for side in (0, 1))
        if None in in_folders or len(in_folders) < 2:
            return False
        if len(pairs) == len(in_folders) == len(in_tables):
            return in_folders == in_tables or all(str(label).isdigit() for label in in_tables)
        for (folder, label), file in pairs.items():
            if folder != label and in_folders & in_tables:
                raise DsourceError(
                    f"{file} is labeled {folder!r} by its folder, and {label!r} by {self._summary.label}. For the "
                    f"table, name its column with --set label_key=NAME. For the folders, pass --set label_key=''."
                )
        return False

    def _by_folders(self) -> dict[str, Place]:
        places = place_by_folders(self._listing, self._files, self._summary)
        if "train" in self._splits.values():
            unlisted = [file for file, place in places.items() if file not in self._named and place.split == "train"]
            self._summary.leave_out_files(unlisted, "in no split's list")
            for file in unlisted:
                del places[file]
        return {file: Place(self._split_of(file, place.split), place.label) for file, place in places.items()}

    def _split_of(self, file: str, by_folder: str | None = None) -> str:
        if file in self._in_folders:
            by_folder = self._in_folders[file].split
        return self._splits.get(file) or by_folder or names.split_of_path(folder_of(file)) or "train"


def listed_splits(listing: Listing, files: Sequence[str], summary: Summary) -> dict[str, str] | None:
    """Return the split of each file that is read, if lists such as `val.txt` give them."""
    tables = {table: key for table, key in naming_tables(listing, files, "utf-8").items() if names.split_in(table)}
    if not tables:
        return None
    places, _ = _TableJoiner(listing, files, summary, Labeling(label_key="")).join(tables)
    return {file: place.split for file, place in places.items()}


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
    own = set(files)
    lists = [file for file in listing.ending_in(["txt"]) if file not in own and _is_list_name(stem_of(file))]
    tables = [
        file
        for file in listing.ending_in(TABLE_SUFFIXES) + lists
        if _GUESSES.isdisjoint(names.own_words(stem_of(file)))
    ]
    if not tables or not files or len(tables) > max(_MAX_TABLES, len(files) // 2):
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


def _numbered(places: dict[str, Place], summary: Summary, labeling: Labeling, is_from_table: bool) -> Examples:
    has_labels = any(place.label is not None for place in places.values())
    labeled_splits = {place.split for place in places.values() if place.label is not None}
    files, texts, bare = collections.defaultdict(list), collections.defaultdict(list), []
    for file, (split, label) in places.items():
        if label is not None:
            texts[split].append(label)
        elif split in labeled_splits:
            bare.append(file)
            continue
        elif has_labels and split == "test":
            split = "unlabeled"
        files[split].append(file)
    summary.leave_out_files(bare, "no label")
    if not has_labels:
        return Examples(names.train_first(files), {}, None)
    everything = [text for split in texts for text in texts[split]]
    if is_from_table:
        column = pa.chunked_array([pa.array(everything, pa.string())])
        values, spec = table_labels.read_labels(column, summary.label, labeling.class_names, labeling.task)
    else:
        values, spec = _class_numbers(everything, labeling.class_names)
    values = values.astype(spec.dtype)
    labels = dict(zip(texts, np.split(values, np.cumsum([len(part) for part in texts.values()])), strict=False))
    table_labels.remark_on_classes(labels, spec, summary)
    return Examples(names.train_first(files), labels, spec)


def _class_numbers(texts: list[str], given: Sequence[str] | None) -> tuple[np.ndarray, Spec]:
    classes = sorted(set(texts))
    if given is not None:
        classes = [class_name(str(name)) for name in given]
    unnamed = sorted(set(texts) - set(classes))
    if unnamed:
        raise DsourceError(f"The class folder {unnamed[0]!r} is not in class_names. Add it, or leave class_names out.")
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[text] for text in texts], np.int64), Spec((), "int64", class_names=classes)
