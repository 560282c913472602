"""Whether the user's code computes with bare weights. A layer's call shows on the stack, but `x @ weight` does not.

It only looks at values, and runs none of that code.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from dsource.elements import is_a
from dsource.usercode import is_users_file

_DEEPEST, _FIRST_PARTS = 7, 4
# Where a module of PyTorch keeps its layers and its weights.
_REGISTRIES = ("_modules", "_parameters")


def attribute_of(value: object, name: str) -> object:
    """Return the attribute as it is stored, or None."""
    for registry in _registries(value):
        if name in registry:
            return registry[name]
    return inspect.getattr_static(value, name, None)


def holds_weights(value: object, depth: int = 3) -> bool:
    """Return whether it is a tensor that takes gradients, or a container that begins with such."""
    if is_a(value, "torch", "Tensor"):
        return bool(value.requires_grad)  # type: ignore[attr-defined]
    if is_a(value, "tensorflow", "Variable") or is_a(value, "keras", "Variable"):
        return bool(value.trainable)  # type: ignore[attr-defined]
    return depth > 0 and any(holds_weights(part, depth - 1) for part in _first_parts(value))


def reaches_weights(callee: object, owner: object) -> bool:
    """Return whether a function, a method of `owner` or a callable object names any weights, at some remove."""
    return _Search().finds(callee, owner, frozenset(), _DEEPEST)


class _Search:
    def __init__(self) -> None:
        self._seen: set[tuple[int, int, frozenset[str]]] = set()

    def finds(self, value: object, owner: object, names: frozenset[str], depth: int) -> bool:
        """`names` are those in the function that got hold of the value, and so the attributes that it may read."""
        key = id(value), id(owner), names
        if value is None or not depth or key in self._seen:
            return False
        self._seen.add(key)
        if holds_weights(value, 0):
            return True
        if inspect.isfunction(value):
            function = inspect.unwrap(value)
            if not (inspect.isfunction(function) and is_users_file(function.__code__.co_filename)):
                return False
            names = frozenset(_names_in(function.__code__))
            return any(self.finds(each, None, names, depth - 1) for each in (owner, *_named_by(function, names)))
        if any(self.finds(part, None, names, depth - 1) for part in _first_parts(value)):
            return True
        return any(self.finds(attribute_of(value, name), value, names, depth - 1) for name in (*names, "__call__"))


def _registries(value: object) -> list[dict[str, object]]:
    if not is_a(value, "torch", "Module"):
        return []
    return [vars(value).get(name, {}) for name in _REGISTRIES]


def _first_parts(value: object) -> list[object]:
    parts: Iterator[object] = iter(())
    if isinstance(value, dict):
        parts = iter(dict.values(value))
    elif type(value) in (list, tuple):
        parts = iter(value)  # type: ignore[call-overload]
    elif is_a(value, "torch", "ParameterList", "ParameterDict", "ModuleList", "ModuleDict"):
        parts = itertools.chain.from_iterable(registry.values() for registry in _registries(value))
    return list(itertools.islice(parts, _FIRST_PARTS))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _named_by(function: FunctionType, names: frozenset[str]) -> Iterator[object]:
    """Yield the globals that it names, and the values of its closure."""
    yield from map(function.__globals__.get, names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents
