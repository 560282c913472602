"""Putting a Keras model back exactly as it was, unbuilt optimizer and metrics included."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.utils.tracking import Tracker

from dsource.elements import is_a

_HOLDERS = (keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.random.SeedGenerator, Tracker)


@contextlib.contextmanager
def rewound_after(model: keras.Model) -> Iterator[None]:
    """Undo what the block does to the variables and attributes of the model and of all that it holds."""
    undo: list[Callable[[], object]] = []
    seen: set[int] = set()
    pending: list[Any] = [model]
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


def _remember(value: Any, undo: list[Callable[[], object]]) -> list[Any]:
    """Add what restores `value`, and return what it holds."""
    if isinstance(value, keras.Variable) or is_a(value, "tensorflow", "Variable"):
        undo.append(functools.partial(value.assign, np.array(value.numpy())))
        return []
    # TensorFlow wraps the lists and dicts of an optimizer, to track them.
    if is_a(value, "tensorflow", "_DictWrapper"):
        return [value.__wrapped__]
    if isinstance(value, _HOLDERS) or is_a(value, "tensorflow", "ListWrapper"):
        return [vars(value)]
    # By exact ancestry and through the plain type's own methods, which bypass Keras' tracking.
    plain: Any = next((kind for kind in (list, dict, set) if issubclass(type(value), kind)), None)
    if plain is None:
        return list(value) if isinstance(value, tuple) else []
    contents = plain.copy(value)
    undo.append(functools.partial(_refill, plain, value, contents))
    return list(contents.values() if plain is dict else contents)


def _refill(plain: Any, container: Any, contents: Any) -> None:
    if plain is dict and type(container) is not dict and hasattr(container, "move_to_end"):
        plain = type(container)  # An OrderedDict keeps a second index.
    plain.clear(container)
    (plain.extend if plain is list else plain.update)(container, contents)
