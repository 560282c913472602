"""The tokenizers and vocabularies that the user's program holds, which turn token ids back into words."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dsource.elements import is_a
from dsource.usercode import is_users_file
from dsource.variables import user_namespaces

_NAME = re.compile(r"(?i)vocab|token|stoi|itos|word|char|lexicon|(2|to_?)(id|ix|index)|(id|ix|idx|index)(2|_?to)")
_MOST_DEPTH = 3
# Keras' IMDB and Reuters indices, by their sizes. Its `load_data` moves every word up, to make room for these.
_KERAS_INDEX_SIZES, _KERAS_MARKS = (88_584, 30_979), ["", "[START]", "[UNK]", "[UNUSED]"]


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    name: str
    size: int | None
    decode: Callable[[list[int]], str]

    def words(self, ids: np.ndarray) -> str | None:
        """Return the text of some ids, or None if they are not this vocabulary's. Padding at either end is counted."""
        ids = ids[ids >= 0]  # A loss ignores those below zero.
        if not len(ids) or ids.max() >= (self.size or np.inf):
            return None
        start = _run_length(ids) if ids[0] == 0 else 0
        end = _run_length(ids[::-1]) if start < len(ids) else 0
        start, end = (count if count > 2 else 0 for count in (start, end))
        try:
            text = self.decode(ids[start : len(ids) - end].tolist())
        except Exception:  # It may be the user's own code.
            return None
        before, after = f"[{start} × id 0] " if start else "", f" [{end} × id {ids[-1]}]" if end else ""
        return before + str(text).strip() + after


def find_vocabularies(source: object) -> list[Vocabulary]:
    """Return those in the source, in the user's modules, and in a script that stands still at the start of training."""
    found: dict[int, Vocabulary | None] = {}

    def visit(name: str, value: object, depth: int) -> None:
        if id(value) in found or isinstance(value, type):
            return
        found[id(value)] = None
        with contextlib.suppress(Exception):  # A layer that was never adapted has no vocabulary to give.
            found[id(value)] = _as_vocabulary(name, value)
        if found[id(value)] is None and depth < _MOST_DEPTH:
            for key, part in _parts_of(value):
                visit(key, part, depth + 1)

    for namespace in [{"source": source}, *user_namespaces()]:
        for name, value in list(namespace.items()):
            visit(name, value, 0)
    return list(filter(None, found.values()))


def _parts_of(value: Any) -> list[tuple[str, object]]:
    """Return a model's layers, or the attributes of an object of the user's own class."""
    if is_a(value, "keras", "Model"):
        return [(layer.name, layer) for layer in value.layers]
    module = sys.modules.get(type(value).__module__)
    if type(value).__module__ == "__main__" or is_users_file(getattr(module, "__file__", None) or "<frozen>"):
        return list(getattr(value, "__dict__", {}).items())
    return []


def _as_vocabulary(name: str, value: Any) -> Vocabulary | None:
    kind = type(value)
    if hasattr(kind, "get_vocabulary"):  # Keras' layers
        return _of_words(name, dict(enumerate(map(str, value.get_vocabulary()))))
    if hasattr(kind, "sequences_to_texts"):  # Keras' old Tokenizer
        return _of_words(name, {0: "", **value.index_word})
    if hasattr(kind, "decode") and hasattr(kind, "encode") and re.search("Token|Vocab|Encod|Piece", kind.__name__):
        if isinstance(value.decode([0]), str):  # An autoencoder has both methods too.
            return Vocabulary(name, len(value) if hasattr(kind, "__len__") else None, value.decode)
        return None
    if not _NAME.search(name) or not isinstance(value, dict | list | tuple) or len(value) < 2:
        return None
    if not isinstance(value, dict):
        are_distinct_words = all(isinstance(word, str) for word in value) and len(set(value)) == len(value)
        return _of_words(name, dict(enumerate(value))) if are_distinct_words else None
    words = value if isinstance(next(iter(value)), int) else {number: word for word, number in value.items()}
    # Counts of words are numbers too, but they repeat, and leave gaps.
    if len(words) < len(value) or max(words) > len(words) + 10 or not all(isinstance(w, str) for w in words.values()):
        return None
    if len(words) in _KERAS_INDEX_SIZES and words.get(1) == "the":
        words = dict(enumerate(_KERAS_MARKS)) | {number + 3: word for number, word in words.items()}
    return _of_words(name, words)


def _of_words(name: str, words: Mapping[int, str]) -> Vocabulary:
    are_letters = sum(len(word) > 1 for word in words.values()) <= min(4, len(words) // 4)
    separator = "" if are_letters else " "
    return Vocabulary(name, max(words) + 1, lambda ids: separator.join(words.get(one, f"[{one}]") for one in ids))


def _run_length(ids: np.ndarray) -> int:
    return int(np.argmax(np.append(ids != ids[0], True)))
