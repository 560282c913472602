"""The one vocabulary of all formats: what people call splits, labels, features and the folders around them.

Names are matched by their words, whatever the letter case and the separators, so `contest` names no split.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from dsource.errors import DsourceError
from dsource.nest import Element


def _vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


SPLITS = ("train", "val", "test", "unlabeled")
_SPLIT_WORDS = {
    "train": _vocabulary("train training trn"),
    "val": _vocabulary("val valid validate validation eval evaluation dev"),
    "test": _vocabulary("test testing tst t10k holdout heldout"),
    "unlabeled": _vocabulary("unlabeled unlabelled unsup unsupervised pred predict prediction inference"),
}
_SPLIT_OF = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_SPLIT_KEYS = _vocabulary("split set subset usage partition dataset phase datasplit traintest")
_AFFIX = "x|y|sets?|data|datasets?|images?|imgs?|labels?|masks?|annot|files?|split|list|dir|features|samples|val"
_RUN_TOGETHER = re.compile(f"({_AFFIX})?({'|'.join(_SPLIT_OF)})({_AFFIX})?", re.IGNORECASE)
_NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")

PICTURE_WORDS = _vocabulary("image images img imgs photo photos picture pictures pics jpeg jpg png frames")
# These say that a folder holds data, and not of which class.
GENERIC_WORDS = PICTURE_WORDS | _vocabulary(
    "data dataset datasets set sets files raw all input inputs original resized archive split splits x "
    "audio wav wavs flac mp3 ogg clips recordings text texts txt"
)
PART_WORDS = _vocabulary("part parts shard chunk batch fold")
MASK_WORDS = _vocabulary(
    "mask masks label labels annotation annotations annot ann gt truth groundtruth segmentation segmentations seg "
    "trimap trimaps target targets"
)
# What lies beside data, and describes it or was made from it.
_ASIDE_WORDS = _vocabulary(
    "readme license licence citation notes docs doc figure figures plot plots assets preview previews thumbnails "
    "thumbs screenshots stats statistics summary mean std submission submissions submit scores results history log "
    "logs dictionary description codebook requirements checkpoint checkpoints weights model"
)
_ASIDE_NAMES = _vocabulary("meta sample samples example examples output outputs classes extra misc")

_LABEL_WORDS = _vocabulary("label labels lbl lbls target targets")
_CLASS_WORDS = _vocabulary("y ys class classes")
_TAG_WORDS = _vocabulary("tags genres topics keywords attributes categories findings")
_FEATURE_WORDS = PICTURE_WORDS | _vocabulary("x xs features inputs input")
_KEY_AFFIXES = _vocabulary("id ids idx index name set data true gt code value variable column orig image encoded")
_CLASS_NAME_KEYS = _vocabulary("classnames classes labelnames targetnames listclasses classlist categories")
_LISTED = 30

_Content = TypeVar("_Content")


def words_in(name: str) -> list[str]:
    """Split a name such as `x_train`, `trainX`, `TESTSET` or `t10k-images` into words, in their own letter case."""
    words: list[str] = []
    for word in re.findall(r"t10k|[^\W\d_]+|\d+", _NEW_WORD.sub(" ", name)):
        joined = _RUN_TOGETHER.fullmatch(word)
        if joined:
            words += filter(None, joined.groups())
        else:
            words.append(word)
    return words


@functools.lru_cache(4096)
def own_words(name: str) -> tuple[str, ...]:
    """Return a name's words in lower case, without its numbers and its split."""
    return tuple(word.lower() for word in words_in(name) if not word.isdigit() and not split_named(word))


def plain(name: str) -> str:
    """Return a name without its letter case and separators, for comparing."""
    return "".join(words_in(name)).casefold()


def split_named(word: str) -> str | None:
    """Return one of `SPLITS`, for a word that people use for it."""
    return _SPLIT_OF.get(word.lower())


@functools.lru_cache(4096)
def split_in(name: str) -> str | None:
    """Return the split that a name such as `mnist-train.tfrecord` or `x_test` mentions last.

    `trainval` is for training, and `train_test_split` is no split but what holds them. Of Spark's folders,
    `split=train` names one and `vehicle=train` does not.
    """
    key, equals, _ = name.partition("=")
    if equals and not is_split_key(key):
        return None
    splits = [split_named(word) for word in words_in(name) if word.lower() != "and"]
    if any(pair in (("train", "test"), ("val", "test")) for pair in itertools.pairwise(splits)):
        return None
    named = [split for split in splits if split]
    if named[-2:] == ["train", "val"]:
        return "train"
    return next(reversed(named), None)


def is_split_key(key: str) -> bool:
    """Return whether a column or an array is named as one that gives each example's split."""
    return plain(key) in _SPLIT_KEYS


def split_of_path(path: str) -> str | None:
    """Return the split in a relative path's last part that has one."""
    return next(filter(None, map(split_in, reversed(path.split("/")))), None)


def without_split(key: str) -> str:
    """Return `x` for `x_train` and `train_set_x`, and also for `train` alone."""
    if not split_in(key):
        return key
    words = [word for word in words_in(key) if not split_named(word) and word.lower() not in ("set", "dataset")]
    if len(words) > 1:
        words = [word for word in words if word.lower() != "data"]
    return "_".join(words) or "x"


def train_first(splits: Mapping[str, _Content]) -> dict[str, _Content]:
    return dict(sorted(splits.items(), key=lambda item: SPLITS.index(item[0])))


def is_generic(name: str) -> bool:
    """Return whether a folder's name, such as `train_images` or `part_2`, has words that could be no class."""
    words = own_words(name)
    if PART_WORDS.intersection(words) and any(map(str.isdigit, name)):
        return True
    return GENERIC_WORDS.issuperset(words) and bool(words or split_in(name))


def is_aside(name: str) -> bool:
    """Return whether a name, such as `README` or `sample_submission`, says that this is not the data itself."""
    words = own_words(name)
    return (bool(words) and words[-1] in _ASIDE_WORDS) or (len(words) == 1 and words[0] in _ASIDE_NAMES)


def is_class_list(key: str) -> bool:
    return plain(key) in _CLASS_NAME_KEYS


def is_tag_key(key: str) -> bool:
    return not _TAG_WORDS.isdisjoint(own_words(key))


def label_keys(keys: Sequence[str]) -> list[str]:
    """Return the keys that most clearly name a label: `label` or `class_id`, or else `fine_label`."""
    clear, likely = [], []
    for key in keys:
        words = [word for word in own_words(key) if word not in _KEY_AFFIXES]
        if not words:
            continue
        if (_LABEL_WORDS | _CLASS_WORDS).issuperset(words):
            clear.append(key)
        elif words[-1] in _LABEL_WORDS or words[0] in ("label", "labels"):
            likely.append(key)
    return clear or likely


def feature_keys(keys: Sequence[str]) -> list[str]:
    """Return the keys that most clearly name features: `x` or `train_set_x`, or else `data` or `mnist_images`."""
    clear, likely = [], []
    for key in keys:
        words = own_words(key)
        if _FEATURE_WORDS.intersection(words) and _FEATURE_WORDS.union(("set", "data", "orig")).issuperset(words):
            clear.append(key)
        elif words and words[-1] in _FEATURE_WORDS.union(("data",)):
            likely.append(key)
    return clear or likely


def listed(names: Sequence[object], most: int = _LISTED) -> str:
    """Return the first names, and how many more there are."""
    text = ", ".join(map(str, names[:most]))
    if len(names) > most:
        return f"{text} and {len(names) - most:,} more"
    return text


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def key_like(asked: object, keys: Sequence[str]) -> str | None:
    """Return the key of this name, or the only one that differs from it just in letter case and separators."""
    if str(asked) in keys:
        return str(asked)
    alike = [key for key in keys if plain(key) == plain(str(asked))]
    return alike[0] if len(alike) == 1 else None


def asked_keys(asked: object, keys: Sequence[str], where: str) -> list[str]:
    """Return the keys that an option names: one, a list, or several with commas between them."""
    if not isinstance(asked, list | tuple):
        asked = [asked] if str(asked) in keys else str(asked).split(",")
    for name in asked:
        if key_like(name, keys) is None:
            raise DsourceError(f"{where} has no {name!r}. It has: {listed(keys, 100)}.")
    return [str(key_like(name, keys)) for name in asked]


def choose_features(keys: Sequence[str], asked: object, where: str, images: Sequence[str] = ()) -> Element:
    """Return the one key of the features, or a dict of several. Beside an only image, the other keys are notes."""
    if asked:
        found = asked_keys(asked, keys, where)
        return found[0] if isinstance(asked, str) and len(found) == 1 else {key: key for key in found}
    if not keys:
        raise DsourceError(f"{where} has no features beside its label. Pass --set label_key='' if it has no label.")
    usual = feature_keys(keys)
    for candidates in ([key for key in images if key in keys], keys, usual):
        if len(candidates) == 1:
            return candidates[0]
    bare = [key for key in usual if key.isalpha()]
    return min(bare, key=len, default=None) or {key: key for key in keys}
