"""Notices Python code that remembers earlier examples, through which one example would change the others' gradients.

Code may keep a cache, count its calls or draw random numbers. So state alone is no fault. When state has changed, the
same examples are asked for again, and other answers are the fault.
"""

import collections
import functools
import inspect
import itertools
import math
import random
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element

_Item = TypeVar("_Item")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {*sys.stdlib_module_names, "keras", "tensorflow", "jax", "jaxlib", "torch", "numba", "pandas", "dsource"}
_DEPTH = 6
# Of a larger container or array, this many entries are looked at.
_LAST_ITEMS, _SPREAD_VALUES = 16, 1024


class Snapshot:
    """What can be reached from an object, a function or a dict of those, by the path that leads there."""

    def __init__(self, owner: object, *, with_tensors: bool = True) -> None:
        self._with_tensors = with_tensors
        self.values: dict[str, object] = {}  # floats and arrays, which may come from examples
        self.counters: dict[str, int] = {}
        self.generators: dict[int, object] = {}
        self._visited: dict[int, object] = {}
        for name, part in owner.items() if isinstance(owner, dict) else [("", owner)]:
            self._visit(part, name, _DEPTH)

    def changed_since(self, earlier: "Snapshot", *, counters: bool = False, additions: bool = True) -> list[str]:
        """Return the paths whose values are not what they were. `additions` are new entries of lists and dicts."""
        now, then = self.values, earlier.values
        if counters:
            now, then = now | self.counters, then | earlier.counters
        paths = [path for path in now if now[path] != then.get(path) and (additions or path in then or "[" not in path)]
        return [path.lstrip(".") for path in paths]

    def _visit(self, item: object, path: str, depth: int) -> None:
        if self._with_tensors and _is_small_tensor(item):
            self.values[path] = repr(item)
        elif isinstance(item, float | np.generic | np.ndarray):
            array = np.asarray(item)
            self.values[path] = array.flat[:: 1 + array.size // _SPREAD_VALUES].tobytes()
        elif isinstance(item, int):
            self.counters[path] = item
        elif isinstance(item, _GENERATORS):
            self.generators[id(item)] = item
        elif depth and id(item) not in self._visited:
            self._visited[id(item)] = item
            for name, part in _parts(item):
                self._visit(part, path + name, depth - 1)


def _is_small_tensor(item: Element) -> bool:
    is_tensor = type(item).__module__.startswith(("tensorflow.", "keras.", "torch", "jaxlib.")) and hasattr(
        item, "shape"
    )
    return is_tensor and None not in tuple(item.shape) and math.prod(item.shape) <= _SPREAD_VALUES


def _parts(item: object) -> Iterable[tuple[str, object]]:
    if inspect.ismodule(item):
        return []
    if isinstance(item, dict):
        return [(f"[{key!r}]", item[key]) for key in list(itertools.islice(reversed(item), _LAST_ITEMS))]
    if isinstance(item, list | tuple | collections.deque):
        return [(f"[{place}]", item[place]) for place in range(len(item))[-_LAST_ITEMS:]]
    if isinstance(item, functools.partial):
        return [("", item.func), (".args", item.args), (".keywords", item.keywords)]
    if inspect.ismethod(item):
        return [("", item.__self__), ("", item.__func__)]
    if inspect.isfunction(item):
        return _named(_seen_by(item))
    if inspect.isclass(item):
        return _named({name: part for base in item.__mro__ if _is_users(base) for name, part in vars(base).items()})
    if _is_users(type(item)) or hasattr(item, "get_config"):  # Keras' losses and layers may hold a user's function.
        return [*_named(getattr(item, "__dict__", {})), ("", type(item))]
    return []


def _seen_by(function: Callable[..., object]) -> Mapping[str, object]:
    if not _is_users(function):
        return {}
    names: list[str] = []
    pending = [function.__code__]
    for code in pending:
        names += code.co_names
        pending += filter(inspect.iscode, code.co_consts)
    seen = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            seen[name] = cell.cell_contents
        except ValueError:  # It is not set yet.
            continue
    return {**seen, **vars(function), "defaults": function.__defaults__}


def _named(parts: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(f".{name}", part) for name, part in list(parts.items()) if not name.startswith("__")]


def _is_users(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] not in _LIBRARIES


class EachAlone:
    """Calls a user's code on one example after another, and refuses it if an answer depends on earlier examples.

    A random generator is state too: from a known seed, one more example would change the draws of all after it. So
    the generators that the code is seen to use get a secret seed before each batch.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._used: dict[int, object] = {}
        self._is_first = True
        self._overwritten: list[str] = []

    def __call__(self, function: Callable[[_Item], Element], items: Sequence[_Item]) -> list[Element]:
        seed = secrets.randbits(128)
        before = Snapshot(self._owner)
        answers = self._answers(function, items, seed, before)
        after = Snapshot(self._owner)
        is_first, self._is_first = self._is_first, False
        self._overwritten = self._overwritten or after.changed_since(before, additions=False)
        if not self._overwritten and not after.changed_since(before, counters=is_first):
            return answers
        again = [self._answers(function, items, seed, after)]
        if not self._used:
            again.append([function(item) for item in reversed(items)][::-1])
        if all(_are_equal(answers, other) for other in again):
            return answers
        # A cache grows once, and cannot explain the difference. Randomness from elsewhere can.
        overwritten = self._overwritten or after.changed_since(before, counters=is_first, additions=False)
        kept = overwritten or Snapshot(self._owner).changed_since(after, counters=is_first)
        if not kept:
            return answers
        raise DsourceError(
            f"{self._name} keeps state between examples ({kept[0]}), and gives other values when it is asked again. "
            "One example could change all the others, so no guarantee would hold. Use constants in its place."
        )

    def _answers(
        self, function: Callable[[_Item], Element], items: Sequence[_Item], seed: int, state: Snapshot
    ) -> list[Element]:
        """Return an answer for each item. If that uses a generator for the first time, seed it and start again."""
        for number, generator in enumerate(self._used.values()):
            _reseed(generator, seed + number)
        others = {id(np.random): np.random, id(random): random} | state.generators
        places = {key: _place(generator) for key, generator in others.items() if key not in self._used}
        answers = [function(item) for item in items]
        moved = {key: others[key] for key, place in places.items() if _place(others[key]) != place}
        if not moved:
            return answers
        self._used |= moved
        return self._answers(function, items, seed, state)


def _place(generator: Element) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return [np.asarray(part).tobytes() if np.ndim(part) else part for part in nest.flatten(state)]


def _reseed(generator: Element, seed: int) -> None:
    if hasattr(generator, "getstate"):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(np.random.SeedSequence(seed).generate_state(4))


def _are_equal(one: Element, other: Element) -> bool:
    pairs = zip(nest.flatten(one), nest.flatten(other), strict=True)
    return all(np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f") for a, b in pairs)
