"""The objects that the user's code holds, found from its own variables."""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

from dsource.usercode import is_framework_or_own, is_users_file, kept_alive, user_frames

# An attribute takes two links, and so does a variable of a closure.
_MOST_LINKS = 14


def user_namespaces() -> Iterator[Mapping[str, Any]]:
    """Yield the variables of the user's modules, and of their functions that have called this one or stand still."""
    yield from (vars(module) for module in list(sys.modules.values()) if _is_users_module(module))
    suspended = [getattr(each, "gr_frame", None) for each in kept_alive]
    for innermost in (sys._getframe(), *suspended):
        for frame in user_frames(innermost):
            yield from (frame.f_locals, frame.f_globals)


def reachable(roots: Iterable[object]) -> Iterator[Any]:
    """Yield the roots and what they hold, nearest first. Libraries' modules and classes are not looked into."""
    seen: dict[int, object] = {}
    level = list(roots)
    for _ in range(_MOST_LINKS):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        yield from new.values()
        level = [part for each in new.values() for part in _parts_of(each) if gc.is_tracked(part)]


def _parts_of(value: Any) -> list[object]:
    kind = type(value)  # `isinstance` would wake lazy modules and proxies.
    if issubclass(kind, FrameType):
        return []
    if issubclass(kind, ModuleType):
        return [vars(value)] if _is_users_module(value) else []
    if issubclass(kind, type) and not _is_users_module(sys.modules.get(str(vars(value).get("__module__")))):
        return []
    if kind is FunctionType and is_framework_or_own(value.__code__.co_filename):
        return [value.__closure__, vars(value)]  # A framework's decorator holds the user's function there.
    if kind is dict and "__builtins__" in value:  # A module's variables, beside which lies the machinery of imports.
        return [part for name, part in list(value.items()) if not str(name).startswith("__")]
    return gc.get_referents(value)


def _is_users_module(module: object) -> bool:
    if type(module) is not ModuleType:
        return False
    variables = vars(module)
    return variables.get("__name__") == "__main__" or is_users_file(variables.get("__file__") or "<frozen>")
