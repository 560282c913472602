"""Which of an example's named values are the features, and which is the label."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dsource.errors import DsourceError

_LABELS = ("label", "labels", "y", "target", "targets", "class", "class_id", "image/class/label", "image/label")
_FEATURES = ("x", "image", "images", "features", "inputs", "input", "data")


@dataclasses.dataclass(frozen=True)
class Keys:
    """One feature key gives a bare array, and a list of them gives a dict."""

    features: str | list[str]
    label: str | None


def choose_keys(
    available: Sequence[str],
    feature_key: str | Sequence[str] | None,
    label_key: str | None,
    where: str,
    images: Sequence[str] = (),
) -> Keys:
    """What is not given is taken from the usual names. An only image is the features, and the rest are its notes."""
    asked = [feature_key] if isinstance(feature_key, str) else list(feature_key or ())
    for key in (*asked, *([label_key] if label_key else [])):
        if key not in available:
            raise DsourceError(f"{where} has no {key!r}. It has: {', '.join(available[:30])}.")
    if label_key is None:
        label_key = _usual(_LABELS, [key for key in available if key not in asked])
    if asked:
        return Keys(feature_key if isinstance(feature_key, str) else asked, label_key or None)
    rest = [key for key in available if key != label_key]
    if not rest:
        raise DsourceError(f"{where} has no features beside its label. It has: {', '.join(available) or 'nothing'}.")
    pictures = [key for key in images if key != label_key]
    only = pictures[0] if len(pictures) == 1 else _usual(_FEATURES, rest) or (rest[0] if len(rest) == 1 else None)
    return Keys(only or rest, label_key or None)


def select(values: Mapping[str, Any], keys: str | Sequence[str]) -> Any:
    return values[keys] if isinstance(keys, str) else {key: values[key] for key in keys}


def _usual(names: Sequence[str], available: Sequence[str]) -> str | None:
    return next((key for name in names for key in available if key.lower() == name), None)
