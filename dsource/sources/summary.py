"""The account that a source gives of what it read, and of what it left out."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence

from dsource import elements, nest
from dsource.explain import printable
from dsource.nest import Element
from dsource.sources.names import listed, train_first
from dsource.spec import Spec

_NAMED_FILES, _NAMED_CLASSES, _NAMED_FEATURES = 3, 6, 6


class ReadingWarning(UserWarning):
    """Data was left out, or was read in a way that its owner should check. `describe()` says so too."""


@dataclasses.dataclass
class Summary:
    """What a source notes while it opens its files.

    Attributes:
        features, label: Where they come from, if they have names.
        files: Those that were read, or are named in `left_out`.
        is_silent: Set while files are only looked at, to tell their format.
    """

    format: str = "arrays"
    features: str = ""
    label: str = ""
    left_out: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)
    files: set[str] = dataclasses.field(default_factory=set)
    is_silent: bool = False

    def leave_out(self, what: str, *, warn: bool = True) -> None:
        """Note something that is not read. `warn` is for what could be examples."""
        self.left_out.append(what)
        if warn:
            self._raise_warning(f"Left out: {what}.")

    def leave_out_files(self, files: Sequence[str], why: str = "", *, warn: bool = True) -> None:
        if not files:
            return
        self.files.update(files)
        what = listed(files, _NAMED_FILES)
        if why:
            what += f" ({why})"
        self.leave_out(what, warn=warn)

    def warn(self, remark: str) -> None:
        self.remarks.append(remark)
        self._raise_warning(remark)

    def text(self, lengths: Mapping[str, int], example_spec: Element) -> str:
        """Return a line on what was read, one on what was left out, and one for each remark."""
        features, labels, _ = elements.unpack(example_spec)
        sizes = ", ".join(f"{length:,} {split}" for split, length in train_first(lengths).items())
        line = f"Read {self.format}: {sizes}. Features: {self.features or _features_text(features)}. "
        if labels is None:
            line += "No label."
        else:
            line += f"Label: {', '.join(filter(None, [self.label, *map(_label_text, nest.flatten(labels))]))}."
        lines = [line]
        if self.left_out:
            lines.append(f"Left out: {'; '.join(self.left_out)}.")
        return "\n".join(map(printable, lines + self.remarks))

    def _raise_warning(self, text: str) -> None:
        if not self.is_silent:
            warnings.warn(printable(text), ReadingWarning, stacklevel=4)


def spec_text(spec: Spec) -> str:
    if spec.dtype.kind == "O" and not spec.shape:
        return "text"
    sizes = "×".join(str(size or "?") for size in spec.shape)
    return f"{sizes} {spec.dtype.name}".strip()


def grouped_by_suffix(files: Sequence[str]) -> list[list[str]]:
    """Return the files in groups that read well when each is cut short: the common suffixes, and then the rest."""
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for file in files:
        groups[file.rpartition(".")[2].lower()].append(file)
    largest = sorted(groups.values(), key=len, reverse=True)[:_NAMED_FILES]
    common = [group for group in largest if len(group) > _NAMED_FILES]
    named = {file for group in common for file in group}
    return [*common, [file for file in files if file not in named]]


def _features_text(features: Element) -> str:
    parts = [
        f"{'/'.join(map(str, path))} {spec_text(spec)}".strip() for path, spec in nest.flatten_with_paths(features)
    ]
    return listed(parts, _NAMED_FEATURES)


def _label_text(spec: Spec) -> str:
    if spec.value_range == (-math.inf, math.inf):
        return f"a quantity ({spec_text(spec)})"
    if not spec.class_names:
        return spec_text(spec)
    if len(spec.class_names) == 1:
        return f"only one class ({spec.class_names[0]})"
    return f"{len(spec.class_names):,} classes ({listed(spec.class_names, _NAMED_CLASSES)})"
