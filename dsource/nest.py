"""Nests of tuples, lists and dicts. None is an empty nest, and a dict's leaves come in the order of its sorted keys."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from dsource.errors import DsourceError

# These four have the user's structure and any library's classes, so a type can only say which of them is meant.
Element: TypeAlias = Any  # an array or a tensor, or a nest of them
Batch: TypeAlias = Any  # an element whose first axis counts examples: `x`, `(x, y)` or `(x, y, weight)`
Specs: TypeAlias = Any  # a nest with a spec for each leaf of an element
Data: TypeAlias = Any  # what gives elements: a Dataset, a DataLoader, a generator, arrays and so on
KeyPath: TypeAlias = tuple[Hashable, ...]


def is_nested(value: object) -> bool:
    return isinstance(value, tuple | list | Mapping)


def flatten_with_paths(nest: Element, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Element]]:
    """Yield each leaf, after the keys and positions that lead to it."""
    if is_nested(nest):
        for key in _keys(nest):
            yield from flatten_with_paths(nest[key], (*path, key))
    elif nest is not None:
        yield path, nest


def flatten(nest: Element) -> list[Element]:
    return [leaf for _, leaf in flatten_with_paths(nest)]


def map_structure(function: Callable[..., Element], nest: Element, *others: Element) -> Element:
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
    if isinstance(nest, list):
        return list(mapped.values())
    return tuple(mapped.values())


def pack_as(nest: Element, leaves: Iterable[Element]) -> Element:
    """Return `leaves` in the structure of `nest`: the inverse of `flatten`."""
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), nest)


def outline(nest: Element) -> str:
    """Return the structure alone, such as `({'a': *, 'b': *}, *)`."""
    return repr(map_structure(lambda _: ..., nest)).replace("Ellipsis", "*")


def _keys(nest: Element) -> list[Hashable]:
    if isinstance(nest, Mapping):
        return sorted(nest, key=str)
    return list(range(len(nest)))
