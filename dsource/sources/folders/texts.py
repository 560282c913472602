"""Text files in a folder for each class."""

import collections
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.folders.label_tables import Labeling, claim_with_tables, find_examples
from dsource.sources.listing import STRAY, Claim, Format, Listing, Paths, folder_of, list_files, stem_of, suffix_of
from dsource.sources.summary import Summary
from dsource.sources.tables.column_source import ColumnSource, Content
from dsource.sources.tables.columns import Texts
from dsource.sources.tables.delimited import check_table_size, read_text

_FEW_FILES = 10


class TextFolderSource(ColumnSource):
    """One folder of .txt files per class, laid out as for ImageFolderSource. An example is a file's text, as UTF-8.

    `encoding` is that of the files, and `encode` is as in TableSource.
    """

    _missing_hint = "The modes read the folders train, val and test, each with one folder per class."

    def __init__(
        self,
        path: Paths,
        *,
        class_names: Sequence[str] | None = None,
        class_level: int | None = None,
        label_key: str | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        encode: bool | None = None,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, self._summary = list_files(path), Summary("text files")
        files = _text_files(listing)
        if not files:
            raise DsourceError(f"Found no data in {listing}: it holds no .txt files. Check the path.")
        examples = find_examples(
            listing, files, self._summary, Labeling(class_names, class_level, label_key, task, encoding)
        )
        splits: dict[str, np.ndarray] = {}
        files, labels = [], []
        for split, found in examples.files.items():
            key = split
            if examples.label_spec and split not in examples.labels:
                key = "unlabeled"
            splits[key] = np.append(splits.get(key, np.zeros(0, int)), np.arange(len(found)) + len(files))
            files += found
            labels.append(examples.labels.get(split, np.zeros(len(found), np.int8)))
        paths = [listing.root / file for file in files]
        check_table_size(sum(path.stat().st_size for path in paths if path.exists()), listing.root)
        texts = (read_text(path, encoding) for path in tqdm(paths, "Reading texts", delay=1, leave=False, disable=None))
        column = Texts("text", pa.chunked_array(pa.array(texts, pa.string())), is_prose=True)
        label = None
        if examples.label_spec:
            label = np.concatenate(labels), examples.label_spec
        content = Content([column], splits, label, lambda row: str(paths[row]), is_bare=True)
        super().__init__(content, encode=encode, one_hot=one_hot, shuffle=shuffle, seed=seed)


def _text_files(listing: Listing) -> list[str]:
    """Return the .txt files and those that only have a number for a name, without the notes and lists around them."""
    files = [file for file in listing.ending_in(["txt", ""]) if suffix_of(file) or stem_of(file).isdigit()]
    folders = set(map(folder_of, files))
    parents = {
        "/".join(folder.split("/")[:depth]) for folder in folders if folder for depth in range(folder.count("/") + 1)
    }
    sizes = collections.Counter(map(folder_of, files))
    kept = []
    for file in files:
        is_note = names.own_words(stem_of(file)) in (("readme",), ("license",), ("licence",), ("changes",))
        is_beside_classes = (
            folder_of(file) in parents and sizes[folder_of(file)] < _FEW_FILES and not stem_of(file).isdigit()
        )
        if not is_note and not is_beside_classes:
            kept.append(file)
    return kept


def _claim(listing: Listing) -> Claim:
    """Claim no few files without classes, which may hold an example in each line, nor notes on many other files."""
    files = _text_files(listing)
    claim = claim_with_tables(listing, files)
    has_classes = any(name and not names.is_generic(name) for name in (folder_of(f).rpartition("/")[2] for f in files))
    if len(files) == len(claim.files) < _FEW_FILES and not has_classes:
        return Claim([])
    if _FEW_FILES * len(files) < len(listing.files):
        return Claim(claim.files, STRAY)
    return claim


FORMAT = Format("texts", _claim, TextFolderSource)
