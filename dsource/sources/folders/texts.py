"""Text files in a folder for each class."""

import collections
from collections.abc import Sequence

import pyarrow as pa
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.sources import names
from dsource.sources.folders.label_tables import claim_with_tables, find_examples
from dsource.sources.labels import Labeling
from dsource.sources.listing import STRAY, Claim, Listing, Paths, folder_of, list_files, stem_of, suffix_of
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary
from dsource.sources.tables.column_source import Cells, ColumnSource
from dsource.sources.tables.columns import Texts
from dsource.sources.tables.delimited import read_text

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
        label_key: str | Sequence[str] | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        encode: bool | None = None,
        one_hot: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, summary = list_files(path, exclude), Summary()
        files = _text_files(listing)
        if not files:
            raise DsourceError(f"Found no data in {listing}: it holds no .txt files. Check the path.")
        examples = find_examples(listing, files, Labeling(label_key, task, class_names), class_level, encoding, summary)
        paths = [listing.root / file for file in examples.files]
        check_memory(sum(path.stat().st_size for path in paths if path.exists()), listing.root)
        texts = (read_text(path, encoding) for path in tqdm(paths, "Reading texts", delay=1, leave=False, disable=None))
        self._texts = pa.chunked_array(pa.array(texts, pa.string()))
        super().__init__(
            examples.layout("text files", "text").completed(summary, listing),
            [Texts("text", self._texts, is_prose=True)],
            examples.rows,
            examples.labels,
            lambda row: str(paths[row]),
            is_bare=True,
            encode=encode,
            one_hot=one_hot,
            shuffle=shuffle,
            seed=seed,
        )

    def cells(self, mode: Mode | str) -> Cells:
        return Cells({"text": self._texts.take(self._rows[self._split(mode)])})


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


def claim(listing: Listing) -> Claim:
    """Claim no few files without classes, which may hold an example in each line, nor notes on many other files."""
    files = _text_files(listing)
    found = claim_with_tables(listing, files)
    has_classes = any(name and not names.is_generic(name) for name in (folder_of(f).rpartition("/")[2] for f in files))
    if len(files) == len(found.files) < _FEW_FILES and not has_classes:
        return Claim([])
    if _FEW_FILES * len(files) < len(listing.files):
        return Claim(found.files, STRAY)
    return found
