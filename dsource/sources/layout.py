"""How people lay data out: which files count, which split a name means, and which keys are features and label."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources.indexed import split_named

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_LABELS = ("label", "labels", "y", "target", "targets", "class", "class_id", "image/class/label", "image/label")
_FEATURES = ("x", "image", "images", "features", "inputs", "input", "data")

_Content = TypeVar("_Content")


def existing(path: str | os.PathLike[str]) -> Path:
    """Return the path as an absolute one, since it is read later, perhaps from another working directory."""
    found = Path(path).expanduser()
    if not found.exists():
        raise DsourceError(f"There is no file or folder {path}. Check the path.")
    return found.absolute()


def is_clutter(name: str) -> bool:
    """Return whether this is what operating systems and editors leave beside data."""
    return name.startswith(".") or name.lower() in _CLUTTER


def children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def words_in(name: str) -> list[str]:
    """Split a name such as `x_train`, `trainX`, `Xtrain` or `t10k-images` into words."""
    return re.findall(r"t10k|^[xyXY](?=train|test|val)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)


def split_in(name: str) -> str | None:
    """Return the split that a name such as `mnist-train.tfrecord` or `x_test` mentions last."""
    for word in reversed(words_in(name)):
        if split_named(word):
            return split_named(word)
    return None


def train_first(splits: Mapping[str, _Content]) -> dict[str, _Content]:
    return dict(sorted(splits.items(), key=lambda item: item[0] != "train"))


@dataclasses.dataclass(frozen=True)
class Keys:
    """The keys of the features and the label. One feature key gives a bare array, and a list of them gives a dict."""

    features: str | list[str]
    label: str | None

    def select_features(self, values: Mapping[str, Element]) -> Element:
        if isinstance(self.features, str):
            return values[self.features]
        return {key: values[key] for key in self.features}


def choose_keys(
    available: Sequence[str], feature_key: Element, label_key: str | None, where: str, images: Sequence[str] = ()
) -> Keys:
    """Fill in the keys that are not given from the usual names. An only image is the features, and the rest notes."""
    asked = [feature_key] if isinstance(feature_key, str) else list(feature_key or ())
    for key in [*asked, label_key or None]:
        if key is not None and key not in available:
            raise DsourceError(f"{where} has no {key!r}. It has: {', '.join(available[:30])}.")
    if label_key is None:
        label_key = _usual_key(_LABELS, [key for key in available if key not in asked])
    label_key = label_key or None  # An empty key asks for no label.
    if isinstance(feature_key, str):
        return Keys(feature_key, label_key)
    if asked:
        return Keys(asked, label_key)
    rest = [key for key in available if key != label_key]
    if not rest:
        raise DsourceError(f"{where} has no features beside its label. It has: {', '.join(available) or 'nothing'}.")
    for candidates in ([key for key in images if key != label_key], rest):
        if len(candidates) == 1:
            return Keys(candidates[0], label_key)
    return Keys(_usual_key(_FEATURES, rest) or rest, label_key)


def _usual_key(names: Sequence[str], available: Sequence[str]) -> str | None:
    for name in names:
        for key in available:
            if key.lower() == name:
                return key
    return None
