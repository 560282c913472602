"""Looking at whatever a loop fetches, which may be a batch in any container, or no batch at all."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping

from dsource.nest import Element
from dsource.profiling.measure.compiling import Shapes

_MOST_PARTS = 16  # A longer list holds values, such as file names.
_DEEPEST = 3


def is_batch(item: object) -> bool:
    """Return whether it holds arrays. Row numbers or file names are no batch: the loop then loads in its own body."""
    item = without_index(item)
    dimensions = _dimensions(item)
    if dimensions:
        is_indices = dimensions == 1 and "int" in str(getattr(item, "dtype", ""))
        is_weight = hasattr(item, "assign") or getattr(item, "requires_grad", False)
        return not is_indices and not is_weight
    return _holds_array(item, _DEEPEST)


def without_index(item: Element) -> Element:
    """Return the batch of a pair that `enumerate` has made, and any other item as it is."""
    if type(item) is tuple and len(item) == 2 and type(item[0]) is int:
        return item[1]
    return item


def quick_shapes(item: Element) -> Shapes:
    shape = getattr(item, "shape", None)
    if shape is not None:
        return (tuple(shape),)
    if isinstance(item, Mapping):
        item = tuple(item.values())
    if isinstance(item, tuple | list) and len(item) <= _MOST_PARTS:
        return sum(map(quick_shapes, item), ())
    return ()


def map_arrays(change: Callable[[Element], Element], item: Element) -> Element:
    """Return the item in new containers of the same types, with `change` applied to each array."""
    if hasattr(item, "shape"):
        return change(item)
    if isinstance(item, MutableMapping):
        changed = copy.copy(item)
        for key in item:
            changed[key] = map_arrays(change, item[key])
        return changed
    if isinstance(item, tuple | list) and len(item) <= _MOST_PARTS:
        parts = [map_arrays(change, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return item


def with_new_containers(item: Element) -> Element:
    """Return the same arrays in new lists and dicts, since a loop may take its batch apart."""
    return map_arrays(lambda array: array, item)


def size_of(item: Element) -> int:
    """Return about how many bytes its arrays take."""
    sizes: list[int] = []
    map_arrays(lambda array: sizes.append(4 * _count(array.shape)), item)
    return sum(sizes)


def _count(shape: Iterable[int | None]) -> int:
    count = 1
    for size in shape:
        count *= size or 1
    return count


def _holds_array(value: object, depth: int) -> bool:
    if _dimensions(value):
        return True
    parts: Iterable[object] = ()
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif not callable(value) and not inspect.ismodule(value):
        parts = getattr(value, "__dict__", {}).values()
    return depth > 0 and any(_holds_array(part, depth - 1) for part in itertools.islice(parts, _MOST_PARTS))


def _dimensions(value: object) -> int:
    try:
        return len(value.shape)  # type: ignore[attr-defined]
    except Exception:  # It is any object of the user's.
        return 0
