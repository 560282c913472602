"""Nests of tuples, lists and dicts. None is an empty nest, and a dict's leaves come in the order of its sorted keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from dsource.errors import DsourceError


def is_nested(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping)


def flatten_with_paths(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, after the keys and positions that lead to it."""
    if is_nested(nest):
        for key in _keys(nest):
            yield from flatten_with_paths(nest[key], (*path, key))
    elif nest is not None:
        yield path, nest


def flatten(nest: Any) -> list[Any]:
    return [leaf for _, leaf in flatten_with_paths(nest)]


def map_structure(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """Apply `function` to corresponding leaves. The result has the structure of the first nest."""
    if nest is None:
        return None
    if not is_nested(nest):
        return function(nest, *others)
    keys = _keys(nest)
    for other in others:
        if not is_nested(other) or _keys(other) != keys:
            raise DsourceError(
                f"Expected the same structure in every element and spec, but found {outline(nest)} and "
                f"{outline(other)}."
            )
    mapped = {key: map_structure(function, nest[key], *(other[key] for other in others)) for key in keys}
    if isinstance(nest, Mapping):
        return {key: mapped[key] for key in nest}
    if hasattr(nest, "_fields"):
        return type(nest)(*mapped.values())
    return list(mapped.values()) if isinstance(nest, list) else tuple(mapped.values())


def pack_as(nest: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), nest)


def outline(nest: Any) -> str:
    """The structure alone, such as `({'a': *, 'b': *}, *)`."""
    return repr(map_structure(lambda _: ..., nest)).replace("Ellipsis", "*")


def _keys(nest: Any) -> list[Any]:
    return sorted(nest, key=str) if isinstance(nest, Mapping) else list(range(len(nest)))
