"""`Layout`: all that was decided about some files, as one value. A reader follows it, and guesses nothing more."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from dsource import nest
from dsource.explain import printable
from dsource.nest import Specs
from dsource.sources import names
from dsource.sources.listing import Listing, folder_of, is_aside_file, is_code, suffix_of
from dsource.sources.summary import NAMED_FILES, Summary
from dsource.spec import Spec

_NAMED = 6
_MANY_FILES = 10
_LABEL_ENDINGS = ("label", "labels", "annotations", "annos")
_NOTE_SUFFIXES = ("txt", "md", "json", "xml")


@dataclasses.dataclass(frozen=True)
class Label:
    """Where the label comes from, and what it is.

    Attributes:
        origin: In words, such as `the folder`.
        task: One of `labels.TASKS`, or None for arrays that are passed on as they are.
        spec: Of one example's label, before any `one_hot`.
        keys: The columns or arrays that hold it.
    """

    origin: str
    task: str | None
    spec: Specs
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        specs = [self.spec["labels"]] if self.task == "boxes" else nest.flatten(self.spec)
        return ", ".join(filter(None, [self.origin, *map(self._spec_text, specs)]))

    def _spec_text(self, spec: Spec) -> str:
        if self.task == "regression":
            return f"a quantity ({spec_text(spec)})"
        if not spec.class_names:
            return spec_text(spec)
        classes = f"{len(spec.class_names):,} classes ({names.listed(spec.class_names, _NAMED)})"
        if len(spec.class_names) == 1:
            return f"only one class ({spec.class_names[0]})"
        if spec.multi_hot:
            return f"any number of {classes}"
        return classes


@dataclasses.dataclass(frozen=True)
class Layout:
    """The files, splits, features, label and task of a source. Printing it says what was read and what was left out.

    Attributes:
        format: In words, such as `a table`.
        splits: The number of examples in each.
        features: The kind of each. An only feature may have an empty name.
        files: Those that hold each split's examples, as paths from `root`.
        other_files: Those that were read beside them, such as masks and tables of labels.
        chosen_by_data: The options that were not given, and that the examples' values or sizes settled.
        is_one_record_each: False for a store whose examples may each hold something of several records.
    """

    format: str
    splits: Mapping[str, int]
    features: Mapping[str, str]
    label: Label | None
    root: Path | None = None
    files: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, repr=False)
    other_files: Sequence[str] = dataclasses.field(default=(), repr=False)
    chosen_by_data: tuple[str, ...] = ()
    is_one_record_each: bool = True
    left_out: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def task(self) -> str | None:
        return self.label.task if self.label else None

    def completed(self, summary: Summary, listing: Listing | None = None) -> Self:
        """Return the layout with the notes that were taken, and with every file of `listing` accounted for."""
        other_files = sorted(summary.files.difference(*self.files.values()))
        if listing is not None:
            self._name_unread_files(listing, summary)
        return dataclasses.replace(
            self,
            root=listing.root if listing else self.root,
            other_files=other_files,
            chosen_by_data=tuple(sorted(summary.chosen_by_data)),
            left_out=tuple(summary.left_out),
            remarks=tuple(summary.remarks),
        )

    def __str__(self) -> str:
        sizes = ", ".join(f"{length:,} {split}" for split, length in names.train_first(self.splits).items())
        label = f"Label: {self.label}" if self.label else "No label"
        lines = [f"Read {self.format}: {sizes}. Features: {self._features_text()}. {label}."]
        if self.left_out:
            lines.append(f"Left out: {'; '.join(self.left_out)}.")
        return "\n".join(map(printable, [*lines, *self.remarks]))

    def _features_text(self) -> str:
        if list(self.features) == [""]:
            return self.features[""]
        by_kind = collections.defaultdict(list)
        for name, kind in self.features.items():
            by_kind[kind].append(name)
        return "; ".join(f"{names.listed(keys, _NAMED)} ({kind})" for kind, keys in by_kind.items())

    def _name_unread_files(self, listing: Listing, summary: Summary) -> None:
        """Those that could be examples or their labels get a warning too."""
        unread = [file for file in listing.files if file not in summary.files]
        data_folders = set(map(folder_of, summary.files)) - {""} if unread else set()
        for group in _grouped_by_suffix(unread):
            others = [file for file in group if not is_aside_file(file) and not is_code(file)]
            non_text = [file for file in others if suffix_of(file) not in _NOTE_SUFFIXES]
            lies_among_data = any(folder_of(file) in data_folders for file in non_text)
            is_many = len(non_text) >= _MANY_FILES or len(others) >= max(_MANY_FILES, 2 * sum(self.splits.values()))
            summary.leave_out_files(group, warn=lies_among_data or is_many or any(map(self._could_supply, others)))
        summary.leave_out_files(listing.excluded, "excluded", warn=False)
        if listing.litter:
            summary.leave_out(names.counted(listing.litter, "hidden or system file"), warn=False)

    def _could_supply(self, file: str) -> bool:
        """Return whether a file's name promises what is lacking: examples to evaluate on, or labels."""
        lacks_held_out = set(self.splits) == {"train"}
        if self.label and not lacks_held_out:
            return False
        words = [word.lower() for word in names.words_in(file)]
        if lacks_held_out and any(names.split_named(word) in ("val", "test") for word in words):
            return True
        return self.label is None and any(word.endswith(_LABEL_ENDINGS) for word in words)


def spec_text(spec: Spec) -> str:
    if spec.dtype.kind == "O" and not spec.shape:
        return "text"
    sizes = "×".join(str(size or "?") for size in spec.shape)
    return f"{sizes} {spec.dtype.name}".strip()


def feature_kinds(specs: Specs) -> dict[str, str]:
    """Return `Layout.features` for a nest of specs."""
    return {"/".join(map(str, path)): spec_text(spec) for path, spec in nest.flatten_with_paths(specs)}


def _grouped_by_suffix(files: Sequence[str]) -> list[list[str]]:
    """Return the files in groups that read well when each is cut short: the common suffixes, and then the rest."""
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for file in files:
        groups[file.rpartition(".")[2].lower()].append(file)
    largest = sorted(groups.values(), key=len, reverse=True)[:NAMED_FILES]
    common = [group for group in largest if len(group) > NAMED_FILES]
    named = {file for group in common for file in group}
    return [*common, [file for file in files if file not in named]]
