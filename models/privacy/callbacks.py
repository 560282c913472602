"""Where in a private `fit` the user's callbacks could change the weights, and where Keras does so harmlessly."""

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import TypeAlias

import keras

Callbacks: TypeAlias = list[keras.callbacks.Callback] | keras.callbacks.CallbackList | None
_STEP_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_SWAP_HOOKS = ("on_epoch_begin", "on_epoch_end", "on_test_begin", "on_test_end")
_KNOWN_PACKAGES = ("keras.", "dsource.")
_HARMLESS_MODULES = ("time", "math", "numpy")


def listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return keras.tree.flatten(callbacks or [])


def is_stock(callback: keras.callbacks.Callback) -> bool:
    """Return whether it is one of Keras' or dsource's own, and runs no function of the user's on the logs."""
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return type(callback).__module__.startswith(_KNOWN_PACKAGES) and not is_lambda


def in_place_of(callbacks: Callbacks, others: list[keras.callbacks.Callback]) -> Callbacks:
    """Return `others` in the form in which the user gave `callbacks`."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        return others
    joined = copy.copy(callbacks)
    joined.callbacks = others
    return joined


def around_averaging(
    callbacks: list[keras.callbacks.Callback], before: Callable[[], None], after: Callable[[], None]
) -> list[keras.callbacks.Callback]:
    """Return the callbacks, with two functions called around each that swaps in the weights' moving average."""

    def calling(function: Callable[[], None]) -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(**dict.fromkeys(_SWAP_HOOKS, lambda *_, **__: function()))

    result = []
    for callback in callbacks:
        if type(callback) is keras.callbacks.SwapEMAWeights:
            result += [calling(before), callback, calling(after)]
        else:
            result.append(callback)
    return result


def may_write_between_steps(callback: keras.callbacks.Callback) -> bool:
    """Return whether the weights need checking around every step, which takes two passes over them."""
    for name in _STEP_HOOKS:
        hook = getattr(callback, name)
        if inspect.ismethod(hook):
            does_nothing = hook.__func__ is getattr(keras.callbacks.Callback, name)
            is_known = hook.__self__ is callback and is_stock(callback)
            is_harmless = does_nothing or is_known
        else:
            is_harmless = _reaches_only_plain_data(hook)
        if not is_harmless:
            return True
    return False


def _reaches_only_plain_data(function: object) -> bool:
    """Return whether a function has no way to a model, like one that prints a loss or appends it to a list."""
    if not inspect.isfunction(function) or any(map(inspect.iscode, function.__code__.co_consts)):
        return False
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # It closes over a name that is not set yet.
        return False
    return _is_plain([names.nonlocals, names.globals, function.__defaults__, function.__kwdefaults__], depth=4)


def _is_plain(value: object, depth: int) -> bool:
    if inspect.ismodule(value):
        return value.__name__ in _HARMLESS_MODULES
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, numbers.Number | str)
