"""Putting models, optimizers and trainers back as they were before some steps."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dsource import keras_compat
from dsource.elements import is_a

# By package, the classes whose attributes a step changes.
_HOLDERS = {
    "keras": ("Layer", "BaseOptimizer", "Metric", "Loss", "SeedGenerator"),
    "tensorflow": ("ListWrapper", "Module"),
    "torch": ("Module", "Optimizer", "LRScheduler", "GradScaler"),
    "flax": ("Module", "Optimizer", "Variable", "Pytree", "Object"),
    "lightning": ("Trainer", "_Loop", "_BaseProgress", "TrainerState", "Callback"),
    "pytorch_lightning": ("Trainer", "_Loop", "_BaseProgress", "TrainerState", "Callback"),
    "transformers": ("Trainer", "TrainerState"),
}
# A longer list holds data, and no weights.
_MOST_ITEMS = 10_000
Undo = list[Callable[[], object]]


@contextlib.contextmanager
def rewound_after(model: object) -> Iterator[None]:
    """Undo what the block does to the variables and attributes of the model and all that it holds, built or not."""
    rewind = remember([model])
    try:
        yield
    finally:
        rewind()


def remember(values: Iterable[object]) -> Callable[[], None]:
    """Return a function that puts back the weights and the state that these hold."""
    undo: Undo = []
    seen: dict[int, object] = {}
    pending = [(value, False) for value in values]
    while pending:
        value, is_state = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            is_state = is_state or is_a(value, "torch", "Module", "Optimizer")
            pending += [(held, is_state) for held in _remember(value, undo, is_state=is_state)]

    def rewind() -> None:
        for restore in undo:
            restore()

    return rewind


def _remember(value: Any, undo: Undo, *, is_state: bool) -> list[object]:
    """Add what restores `value`, and return what it holds. A tensor outside a model's state is data, and stays."""
    if is_a(value, "keras", "Variable") or is_a(value, "tensorflow", "Variable"):
        undo.append(functools.partial(value.assign, np.array(value.numpy())))
        return []
    if is_a(value, "torch", "Tensor"):
        if value.is_leaf and (is_state or value.requires_grad) and not sys.modules["torch"].nn.parameter.is_lazy(value):
            undo.append(functools.partial(_put_back, value, value.detach().to("cpu", copy=True), value.grad))
        return []
    # TensorFlow wraps the lists and dicts of an optimizer, to track them.
    if is_a(value, "tensorflow", "_DictWrapper"):
        return [value.__wrapped__]
    if _is_holder(value):
        return [vars(value)]
    if isinstance(value, tuple):
        return list(value[:_MOST_ITEMS])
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
        return items[:_MOST_ITEMS]
    if issubclass(type(value), set):
        members = set.copy(value)
        undo += [functools.partial(set.clear, value), functools.partial(set.update, value, members)]
        return list(members)
    return []


def _is_holder(value: object) -> bool:
    if any(is_a(value, package, *names) for package, names in _HOLDERS.items()):
        return hasattr(value, "__dict__")
    return type(value).__module__.startswith("keras") and isinstance(value, keras_compat.tracker_class())


def _put_back(tensor: Any, values: Any, gradient: Any) -> None:
    tensor.detach().copy_(values)
    tensor.grad = gradient
