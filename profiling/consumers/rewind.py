"""Putting a Keras model back exactly as it was, unbuilt optimizer and metrics included."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from dsource import keras_compat
from dsource.elements import is_a

_HOLDERS = (
    keras.Layer,
    keras.Optimizer,
    keras.Metric,
    keras.Loss,
    keras.random.SeedGenerator,
    keras_compat.tracker_class(),
)


@contextlib.contextmanager
def rewound_after(model: keras.Model) -> Iterator[None]:
    """Undo what the block does to the variables and attributes of the model and of all that it holds."""
    undo: list[Callable[[], object]] = []
    seen: set[int] = set()
    pending: list[object] = [model]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            pending += _remember(value, undo)
    try:
        yield
    finally:
        for restore in undo:
            restore()


def _remember(value: Any, undo: list[Callable[[], object]]) -> list[object]:
    """Add what restores `value`, and return what it holds."""
    if isinstance(value, keras.Variable) or is_a(value, "tensorflow", "Variable"):
        undo.append(functools.partial(value.assign, np.array(value.numpy())))
        return []
    # TensorFlow wraps the lists and dicts of an optimizer, to track them.
    if is_a(value, "tensorflow", "_DictWrapper"):
        return [value.__wrapped__]
    if isinstance(value, _HOLDERS) or is_a(value, "tensorflow", "ListWrapper"):
        return [vars(value)]
    if isinstance(value, tuple):
        return list(value)
    # By exact ancestry and through the plain type's own methods, which bypass Keras' tracking.
    if issubclass(type(value), dict):
        entries = dict.copy(value)
        # An OrderedDict keeps a second index, which only its own methods update.
        plain = type(value) if hasattr(value, "move_to_end") else dict
        undo += [functools.partial(plain.clear, value), functools.partial(plain.update, value, entries)]
        return list(entries.values())
    if issubclass(type(value), list):
        items = list.copy(value)
        undo += [functools.partial(list.clear, value), functools.partial(list.extend, value, items)]
        return items
    if issubclass(type(value), set):
        members = set.copy(value)
        undo += [functools.partial(set.clear, value), functools.partial(set.update, value, members)]
        return list(members)
    return []
