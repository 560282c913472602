"""What a Python data set holds: its arrays, lists and dicts, saved so that changes to them can be seen and undone."""

import contextlib
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsource.elements import is_a
from dsource.pipeline.python.stage import is_library_object
from dsource.usercode import is_users_file

_MOST_BYTES, _MOST_OBJECTS, _MOST_ITEMS = 128 * 2**20, 100_000, 20_000
_READING = ("__getitem__", "__iter__", "__next__", "__call__")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (int, float, str, bytes, np.generic, type(None))


@dataclass
class HeldArray:
    name: str  # the way to it, such as `Scenes.boxes`; a space stands before a variable that code names
    spread: int  # its own size, or the length of the longest collection around it
    live: np.ndarray
    saved: np.ndarray  # its first rows, as many as there is room for

    def changed_rows(self) -> np.ndarray:
        """Return the rows that differ. A shuffle changes none, as it only moves them."""
        now, before = _as_bytes(self.live[: len(self.saved)]), _as_bytes(self.saved)
        rows = np.flatnonzero((now != before).any(axis=1))
        if len(rows) < 2:
            return rows
        present = {hash(row.tobytes()) for row in self.live}
        is_moved = all(hash(self.saved[row].tobytes()) in present for row in rows)
        if is_moved and (len(self.saved) < len(self.live) or np.array_equal(now.sum(axis=0), before.sum(axis=0))):
            return rows[:0]
        return rows

    def is_reordered(self) -> bool:
        return self.live[: len(self.saved)].tobytes() != self.saved.tobytes() and not self.changed_rows().size

    def was_blank(self, rows: np.ndarray) -> bool:
        """Return whether the rows had nothing in them, as those of a cache that is filled on first use."""
        return bool(np.all(self.saved[rows] == self.saved[rows].flat[0])) or bool(np.isnan(self.saved[rows]).all())

    def restore(self) -> None:
        if not np.array_equal(self.live[: len(self.saved)], self.saved):
            self.live[: len(self.saved)] = self.saved


@dataclass
class HeldCollection:
    """A list, a dict, or the attributes of an object."""

    name: str
    spread: int
    live: Any
    saved: Any  # a shallow copy

    def differs(self) -> bool:
        if len(self.live) != len(self.saved):
            return True
        if isinstance(self.live, dict):
            return any(self.live.get(key, self) is not value for key, value in self.saved.items())
        return any(now is not before for now, before in zip(self.live, self.saved, strict=True))

    def is_reordered(self) -> bool:
        is_shuffled = isinstance(self.live, list) and sorted(map(id, self.live)) == sorted(map(id, self.saved))
        return is_shuffled and self.differs()

    def changed_keys(self) -> list[str]:
        if not isinstance(self.live, dict):
            return []
        return [str(key) for key, value in self.saved.items() if self.live.get(key, self) is not value]

    def restore(self) -> None:
        if not self.differs():
            return
        self.live.clear()
        (self.live.update if isinstance(self.live, dict) else self.live.extend)(self.saved)


class Holdings:
    """All that can be reached from some objects through attributes, items and the globals that their code names."""

    def __init__(self, *holders: object) -> None:
        self.arrays: list[HeldArray] = []
        self.collections: list[HeldCollection] = []
        self._generators: list[Any] = [np.random, random]
        if "torch" in sys.modules:
            self._generators.append(sys.modules["torch"].default_generator)
        found = sorted(self._walk(holders), key=lambda entry: entry[2].nbytes)
        room = _MOST_BYTES
        for number, (name, spread, array) in enumerate(found):
            rows = room // (len(found) - number) // array[0].nbytes
            if rows:
                self.arrays.append(HeldArray(name, spread, array, array[:rows].copy()))
                room -= self.arrays[-1].saved.nbytes
        self._draws = [_state_restorer(generator) for generator in self._generators]

    @property
    def everything(self) -> list[HeldArray | HeldCollection]:
        return [*self.arrays, *self.collections]

    def restore(self, keep: Callable[[HeldArray | HeldCollection], bool] = lambda held: False) -> None:
        """Put back the random generators, and all that is held unless `keep` says otherwise."""
        for restore in self._draws:
            restore()
        for held in self.everything:
            if not keep(held):
                held.restore()

    def _walk(self, holders: tuple[object, ...]) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield the arrays that can be written to, and note the collections and generators on the way."""
        waiting: list[tuple[str, int, Any]] = [(type(holder).__name__, 0, holder) for holder in holders]
        seen: dict[int, object] = {}
        while waiting and len(seen) < _MOST_OBJECTS:
            name, spread, value = waiting.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value  # It must stay alive, or another could get its id.
            array = _as_array(value)
            if array is not None:
                if array.ndim and array.size and array.flags.writeable:
                    yield name, max(spread, array.size), array
            elif type(value) in _GENERATORS or is_a(value, "torch", "Generator"):
                self._generators.append(value)
            else:
                if isinstance(value, list | dict | tuple):
                    spread = max(spread, len(value))
                elif isinstance(value, np.ndarray):
                    spread = max(spread, value.size)
                collection = value if isinstance(value, list | dict) else _attributes(value)
                if collection is not None:
                    self.collections.append(HeldCollection(name, spread, collection, collection.copy()))
                parts = [(name + key, spread, part) for key, part in _parts(value) if not isinstance(part, _PLAIN)]
                waiting += reversed(parts[:_MOST_ITEMS])


def _as_array(value: Any) -> np.ndarray | None:
    """Return an array of numbers, or a view of a tensor's memory."""
    if is_a(value, "torch", "Tensor"):
        with contextlib.suppress(TypeError, RuntimeError):  # It is on a GPU, sparse, or of a type that NumPy lacks.
            return value.numpy()
        return np.empty(0)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value if value.dtype.kind in "biufc" else np.empty(0)
    return None


def _attributes(value: object) -> dict[str, object] | None:
    """Return the attributes of an object that may hold data. Networks, queues and the like change for other reasons."""
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
        return None
    if is_a(value, "torch", "Module") or is_a(value, "keras", "Layer") or is_a(value, "pandas", "NDFrame"):
        return None
    is_data = hasattr(type(value), "__getitem__") or is_a(value, "torch", "Sampler", "IterableDataset")
    is_data |= type(value).__name__ in ("SimpleNamespace", "_GeneratorState")
    if is_library_object(value) and not is_data:
        return None
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else None


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        yield from ((f"[{index}]", part) for index, part in enumerate(items[:_MOST_ITEMS]))
    elif is_a(value, "pandas", "DataFrame"):
        yield from ((f"[{key!r}]", column.to_numpy()) for key, column in value.items())
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, *value.args, *value.keywords.values()))
    elif inspect.ismethod(value):
        yield "", value.__self__
    elif inspect.isfunction(value):
        yield from _named_by(value)
    elif inspect.isgenerator(value) and value.gi_frame:
        yield from ((f" {key}", part) for key, part in value.gi_frame.f_locals.items())
    elif (attributes := _attributes(value)) is not None:
        yield from ((f".{key}", part) for key, part in list(attributes.items()))
        if not is_library_object(value):
            yield from (
                (f".{key}", part)
                for key, part in vars(type(value)).items()
                if not key.startswith("__") or key in _READING
            )


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    with contextlib.suppress(ValueError):  # A variable of its closure is not set yet.
        named = inspect.getclosurevars(function)
        # A library's own closures, such as those of `from_generator`, lead on to the user's function.
        variables = {**named.globals} if is_users_file(function.__code__.co_filename) else {}
        yield from ((f" {key}", part) for key, part in {**variables, **named.nonlocals}.items())


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def _state_restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
