"""Seeing through `enumerate`, `zip`, tqdm and the like: what a loop really reads, and how much of it is left."""

import contextlib
import enum
import functools
import gc
import inspect
import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from types import CellType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from dsource import elements
from dsource.pipeline.tfdata.hooks import undistributed
from dsource.profiling.rehearsal.batches import is_batch
from dsource.usercode import is_users_file

# Set on a library's iterator, to the loader that it reads.
OPENED_FROM = "_dsource_loader"
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_WRAPPERS = (enumerate, zip, itertools.islice, itertools.cycle, itertools.chain, *_SEQUENCE_ITERATORS)
_NOT_DATA = {"builtins", "itertools", "collections", "_io", "numpy", "pandas", "jax", "jaxlib", "pathlib", "sklearn"}
_DEEPEST = 6


class Rank(enum.IntEnum):
    """How likely something is to be the data, where a loop reads several things: a batch may be split into a list."""

    LIST = 1
    ITERATOR = 2
    ITERABLE = 3
    LOADER = 4  # of a data library


class Origin(NamedTuple):
    data: Any  # a loader, a list, an iterator, or a function that makes the iterator anew
    rank: Rank


def is_loader(value: object) -> bool:
    is_grain = elements.is_a(value, "grain", "DataLoader", "IterDataset", "MapDataset")
    is_torch = elements.is_a(value, "torch", "DataLoader")
    return is_grain or is_torch or elements.is_tf_dataset(value) or elements.is_py_dataset(value)


def origins_of(items: object, depth: int = _DEEPEST) -> list[Origin]:
    """Return the data behind what a loop goes over. Call it before the first item is read."""
    items = undistributed(items)
    loader = getattr(items, "__dict__", {}).get(OPENED_FROM, items)
    if is_loader(loader):
        return [Origin(loader, Rank.LOADER)]
    if type(items) in (list, tuple):
        return [Origin(items, Rank.LIST)] if items and is_batch(items[0]) else []
    if isinstance(items, GeneratorType) and is_users_file(items.gi_code.co_filename):
        return [Origin(restartable(items), Rank.ITERATOR)]
    inner = [origin for part in _wrapped_by(items) if depth for origin in origins_of(part, depth - 1)]
    if isinstance(items, zip) and len(inner) > 1 and all(origin.rank is Rank.LIST for origin in inner):
        return [Origin(list(zip(*(origin.data for origin in inner), strict=False)), Rank.LIST)]
    if inner or isinstance(items, _WRAPPERS) or _package_of(items) in ("tqdm", "rich", "torch", "tensorflow"):
        return inner
    if isinstance(items, map | filter | GeneratorType):
        return [Origin(items, Rank.ITERATOR)]
    if _package_of(items) in _NOT_DATA or isinstance(items, Mapping):
        return []
    return [Origin(items, Rank.ITERATOR if isinstance(items, Iterator) else Rank.ITERABLE)]


def length_of(items: object, depth: int = _DEEPEST) -> int | None:
    """Return how many items it will give, if that is known without reading any."""
    items = getattr(items, "__dict__", {}).get(OPENED_FROM, items)
    if isinstance(items, itertools.cycle | itertools.count | itertools.chain):
        return None
    if isinstance(items, Sized):
        with contextlib.suppress(Exception):  # A loader has `__len__` even if its data has none.
            return len(undistributed(items))
        return None
    if operator.length_hint(items, -1) >= 0:
        return operator.length_hint(items)
    if isinstance(items, GeneratorType) and is_users_file(items.gi_code.co_filename):
        return None
    inner = _referents(items) if isinstance(items, map) else _wrapped_by(items)
    lengths = [length_of(part, depth - 1) for part in inner if depth]
    if isinstance(items, itertools.islice):
        lengths.append(_stop_of(items))
    return min((length for length in lengths if length is not None), default=None)


def left_in(generator: GeneratorType) -> int | None:
    """Return what is left of the `for` in which a generator is suspended, if it is in just one."""
    if generator.gi_frame is None:
        return None
    named = {id(value) for value in generator.gi_frame.f_locals.values()}
    running = [part for part in gc.get_referents(generator) if isinstance(part, Iterator) and id(part) not in named]
    if len(running) != 1 or operator.length_hint(running[0], -1) < 0:
        return None
    return operator.length_hint(running[0])


def generator_behind(items: object, depth: int = _DEEPEST) -> GeneratorType | None:
    if isinstance(items, GeneratorType) and is_users_file(items.gi_code.co_filename):
        return items
    found = (generator_behind(part, depth - 1) for part in _wrapped_by(items) if depth)
    return next(filter(None, found), None)


def restartable(iterator: object) -> object:
    """Return a function that makes the same generator anew, if it has not started. Otherwise return it as it is."""
    if not isinstance(iterator, GeneratorType) or inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED:
        return iterator
    assert iterator.gi_frame
    code, values = iterator.gi_code, dict(iterator.gi_frame.f_locals)
    if any(isinstance(value, Iterator) for value in values.values()) or not values.keys() >= {*code.co_freevars}:
        return iterator
    cells = tuple(CellType(values[name]) for name in code.co_freevars)
    function = FunctionType(code, iterator.gi_frame.f_globals, closure=cells)
    signature = inspect.signature(function)
    if not values.keys() >= signature.parameters.keys():
        return iterator
    call = inspect.BoundArguments(signature, {name: values[name] for name in signature.parameters})
    return functools.partial(function, *call.args, **call.kwargs)


def _wrapped_by(items: object) -> list[object]:
    """Return the iterables that a wrapper of Python's or of a library holds."""
    if _package_of(items) == "tqdm":
        return [part for part in [getattr(items, "iterable", None)] if part is not None]
    if isinstance(items, GeneratorType) and items.gi_frame and not is_users_file(items.gi_code.co_filename):
        names = items.gi_code.co_varnames[: items.gi_code.co_argcount]
        arguments = (items.gi_frame.f_locals.get(name) for name in names)
        return [value for value in arguments if is_loader(value) or _package_of(value) in ("tqdm", "accelerate")]
    if isinstance(items, _SEQUENCE_ITERATORS):
        return gc.get_referents(items)
    if isinstance(items, _WRAPPERS):
        return _referents(items)
    if _package_of(items) == "tensorflow" and isinstance(items, Iterator):  # as `as_numpy_iterator` makes
        return [part for part in gc.get_referents(items) if isinstance(part, Iterator)] or _attributes(items)
    return []


def _referents(wrapper: object) -> list[object]:
    """A wrapper that is written in C shows its iterators only to the garbage collector. `zip` has them in a tuple."""
    parts = [part for each in gc.get_referents(wrapper) for part in (each if type(each) is tuple else [each])]
    return [part for part in parts if isinstance(part, Iterator)]


def _attributes(iterator: object) -> list[object]:
    return [part for part in getattr(iterator, "__dict__", {}).values() if isinstance(part, Iterator)]


def _stop_of(part: Any) -> int | None:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError, ValueError):
        _, start, stop, stride = part.__reduce__()[1]
        return len(range(start, stop, stride))
    return None


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]
