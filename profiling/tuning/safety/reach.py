"""All that some Python code can get at, as it is at one moment: globals, closures, attributes and what they hold."""

import argparse
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import gc
import inspect
import io
import logging
import mmap
import os
import pickle
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from dsource.elements import is_a
from dsource.profiling.tuning.safety import generators
from dsource.usercode import Line, is_users_file

_PLAIN = (str, bytes, int, float, complex, type(None), range, slice, PurePath, np.generic, np.dtype, enum.Enum)
LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Semaphore, threading.Condition)
# These are made to be shared, or hold nothing that the data could depend on.
_INERT = (logging.Logger, logging.Handler, threading.local, threading.Event, weakref.ref, types.CodeType, np.ufunc)
_BAGS = (types.SimpleNamespace, argparse.Namespace)
_NEVER_WHILE_READING = frozenset(
    f"__{name}__" for name in ("init", "post_init", "new", "del", "repr", "getstate", "setstate", "reduce", "setitem")
)
_READS_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "asdict", "globals"})
# Of a longer container, all items are compared by identity, and this many are looked into.
_MOST_ITEMS = 1000
_MOST_OBJECTS = 200_000
# Of a larger array, evenly spaced rows are compared.
_MOST_BYTES = 128 << 20
_ABSENT: Any = object()


@dataclass
class Held:
    """One object that the code can get at."""

    value: Any
    path: str  # such as `self.records.file`
    name: str  # the last attribute or variable on that path
    parts: dict[Any, object] = field(default_factory=dict)  # its attributes, variables or items
    digest: object = None  # of contents that are no Python objects
    is_librarys: bool = False  # it is a library's object, or lies inside one
    is_vouched_for: bool = False  # it lies inside a library's object that knows how to copy itself
    locks_itself: bool = False  # it lies inside a library's object that threads may share


@dataclass(frozen=True)
class Change:
    holder: int  # its id
    path: str
    name: str
    only_fills: bool  # there was nothing in that place before
    number: float | None = None  # the new value, if it is one
    is_librarys: bool = False  # an attribute or an item inside a library's object


class Reach:
    """`roots` are called, indexed or iterated. Of the user's objects, only attributes that the code names count."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.roots = tuple(roots)
        self.held: dict[int, Held] = {}
        self.functions: list[types.FunctionType] = []  # the user's
        self.generators: dict[int, Held] = {}
        self.handles: dict[int, Held] = {}  # open files, iterators, and all else whose state cannot be seen
        self.names: set[str] = set()  # that the code mentions
        self._reads_any = False
        self._pending = collections.deque(Held(root, _root_name(root), "") for root in self.roots)
        self._by_name: list[Held] = []
        self._members: set[tuple[type, str]] = set()  # that have been followed
        known = -1
        while len(self.names) > known or self._pending:
            known = len(self.names)
            while self._pending:
                self._try_to_visit(self._pending.popleft())
            for held in self._by_name:
                self._follow_names(held)

    def again(self) -> "Reach":
        return Reach(self.roots)

    def changes_since(self, earlier: "Reach") -> list[Change]:
        """Return what has changed in the objects that both hold. Generators are left out."""
        return [
            change for key in earlier.held.keys() & self.held for change in _changes(earlier.held[key], self.held[key])
        ]

    def restore(self) -> None:
        """Put back the user's attributes, variables and items. Arrays, files and generators stay as they are."""
        for held in self.held.values():
            if not held.is_librarys:
                _restore(held, self.names)

    def own_generators(self) -> list[generators.Generator]:
        """Return them in an order that is the same in every process."""
        return [held.value for held in sorted(self.generators.values(), key=lambda held: held.path)]

    def iterators(self) -> list[Held]:
        """Return the iterators that carry on where they stopped, and cannot be put back."""
        return [
            held
            for held in self.handles.values()
            if isinstance(held.value, Iterator) and not hasattr(held.value, "seek")
        ]

    def reads(self, holder: object, name: str) -> bool:
        """Return whether the code may read that attribute of the object."""
        held = self.held.get(id(holder))
        return held is not None and (name in held.parts or name in self.names)

    def line_of(self, name: str) -> Line | None:
        """Return a line of the user's that assigns to that name, or else the first that mentions it."""
        found = []
        for code in (code for function in self.functions for code in codes_in(function.__code__)):
            for step in dis.get_instructions(code) if is_users_file(code.co_filename) else ():
                if isinstance(step.argval, str) and step.argval == name and step.positions and step.positions.lineno:
                    found.append((not step.opname.startswith("STORE"), Line(code.co_filename, step.positions.lineno)))
        return min(found)[1] if found else None

    def _try_to_visit(self, held: Held) -> None:
        try:
            self._visit(held)
        except Exception:  # A proxy may refuse even to name its class.
            self.held.pop(id(held.value), None)
            if not held.is_librarys:
                self.handles[id(held.value)] = Held(object(), held.path, held.name)

    def _visit(self, held: Held) -> None:
        value = held.value
        if id(value) in self.held or isinstance(value, _PLAIN + _INERT) or len(self.held) > _MOST_OBJECTS:
            return
        if type(value).__module__ in ("typing", "types") and not isinstance(value, _BAGS):
            return
        if any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            return
        generator = generators.as_generator(value)
        if generator is not None:
            if not any(generator is each for each in generators.global_generators().values()):
                self.generators.setdefault(id(generator), Held(generator, held.path, held.name))
            return
        self.held[id(value)] = held
        if isinstance(value, types.FunctionType):
            self._function(held)
        elif isinstance(value, types.ModuleType | type):
            if _is_users(value):
                self._by_name.append(held)
        elif isinstance(value, types.CellType):
            self._add(held, "cell_contents", _contents(value), held.name, held.name)
        elif (wrapped := _wrapped_by(value)) is not None:
            self._pending += [
                Held(each, _root_name(each) if not held.name else held.path, held.name) for each in wrapped
            ]
        elif not isinstance(value, LOCKS):
            self._object(held)

    def _function(self, held: Held) -> None:
        function = held.value
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and (_is_users(function) or callable(_contents(cell))):
                self._pending.append(Held(cell, name, name) if _is_users(function) else _in_library(cell, held))
        names = {name for each in codes_in(code) for name in _names_in(each)}
        if not _is_users(function):
            return
        held.is_librarys = held.is_vouched_for = held.locks_itself = False
        self.functions.append(function)
        self.names |= names
        if not names.isdisjoint({"environ", "getenv"}):
            self._pending.append(Held(os.environ, "os.environ", "environ"))
        self._reads_any |= not names.isdisjoint(_READS_ANY_ATTRIBUTE)
        defaults = [
            *zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
        ]
        for name, value in (*defaults, *(function.__kwdefaults__ or {}).items(), *vars(function).items()):
            self._add(held, name, value, name, name)
        namespace = function.__globals__
        module = self.held.setdefault(id(namespace), Held(namespace, "", ""))
        steps = [step for each in codes_in(code) for step in dis.get_instructions(each)]
        for name in {step.argval for step in steps if step.opname.endswith("_GLOBAL")}:
            self._add(module, name, namespace.get(name, _ABSENT), name, name)

    def _object(self, held: Held) -> None:
        value = held.value
        if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            self._container(held)
            if not _is_users(type(value)):
                return
        if isinstance(value, mmap.mmap | io.BytesIO | io.StringIO):  # Each process has a position of its own in these.
            held.digest = value.tell()
        elif isinstance(value, io.IOBase) and value.closed:
            return
        elif isinstance(value, io.IOBase) or _is_native_iterator(value):
            self.handles[id(value)] = held
        elif (digest := _digest_of_numbers(value)) is not None:
            held.digest = digest
        elif attributes_of(value) or _is_users(type(value)) or isinstance(value, _BAGS):
            self._instance(held)
        else:
            held.digest = _digest_of_pickle(value)
            if held.digest is None and not held.is_vouched_for:
                self.handles[id(value)] = held

    def _container(self, held: Held) -> None:
        value = held.value
        if isinstance(value, set | frozenset):
            held.digest = hash(frozenset(value))
            return
        held.parts = dict(dict.items(value)) if isinstance(value, dict) else dict(enumerate(value))
        keys = list(held.parts)
        for key in keys[:: len(keys) // _MOST_ITEMS + 1]:
            if not isinstance(held.parts[key], _PLAIN):
                self._pending.append(_inside(held, held.parts[key], f"{held.path}[{key!r:.40}]", held.name))

    def _instance(self, held: Held) -> None:
        value, kind = held.value, type(held.value)
        self._by_name.append(held)
        if _is_users(kind) or isinstance(value, _BAGS):
            held.is_librarys = held.is_vouched_for = held.locks_itself = False
            return
        held.is_librarys = True
        held.is_vouched_for |= kind.__getstate__ is not object.__getstate__ or kind.__reduce__ is not object.__reduce__
        held.locks_itself |= is_a(value, "h5py", "HLObject") or is_a(value, "zipfile", "ZipFile")
        if is_a(value, "h5py", "HLObject"):
            held.is_vouched_for = False  # Its `__getstate__` only refuses.
        for name, part in attributes_of(value).items():
            # What else TensorFlow keeps around a callback is its own bookkeeping.
            if callable(part) or not kind.__module__.startswith("tensorflow."):
                self._add(held, name, part, f"{held.path}.{name}", held.name if name.startswith("_") else name)

    def _follow_names(self, held: Held) -> None:
        """Take in the attributes and methods that the code has come to name."""
        value = held.value
        if _is_users(value) or _is_users(type(value)) or isinstance(value, _BAGS):
            for name, part in attributes_of(value).items():
                is_special = name.startswith("__") and name.endswith("__")
                is_method = isinstance(part, types.FunctionType | property | type)
                is_named = name in self.names or (self._reads_any and not is_special and not is_method)
                if is_named and name not in held.parts:
                    self._add(held, name, part, f"{held.path}.{name}", name)
        if isinstance(value, types.ModuleType):
            return
        is_class = isinstance(value, type)
        for kind in (value if is_class else type(value)).__mro__[:-1]:
            if _is_users(kind) and self._is_new(kind, ""):
                self._pending.append(Held(kind, kind.__name__, ""))
            for name, member in vars(kind).items():
                is_special = name.startswith("__") and name.endswith("__")
                is_built_here = is_class and name == "__init__" and bool(held.name)
                is_called = (name in self.names or is_special) and name not in _NEVER_WHILE_READING
                if (is_built_here or is_called) and self._is_new(kind, name):
                    self._method(member, is_users=_is_users(kind))

    def _is_new(self, kind: type, member: str) -> bool:
        is_new = (kind, member) not in self._members
        self._members.add((kind, member))
        return is_new

    def _method(self, member: object, *, is_users: bool) -> None:
        for function in _wrapped_by(member) or [member]:
            if is_users and callable(function):
                self._pending.append(Held(function, "", ""))
            elif isinstance(function, types.FunctionType):  # It may name attributes and methods of the user's objects.
                self.names.update(name for code in codes_in(function.__code__) for name in code.co_names)

    def _add(self, holder: Held, key: str, value: object, path: str, name: str) -> None:
        holder.parts[key] = value
        if value is not _ABSENT:
            self._pending.append(_inside(holder, value, path, name))


def is_generated(file: str) -> bool:
    """Return whether AutoGraph has made this file, out of a function of the user's."""
    return "__autograph_generated_" in file


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def attributes_of(value: object) -> dict[str, object]:
    """Return what the object holds in its `__dict__` and its slots, without running any of its code."""
    found: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        found |= vars(value) if isinstance(value, type) else object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _inside(holder: Held, value: object, path: str, name: str) -> Held:
    if holder.locks_itself:  # The user knows it by its own name.
        path, name = holder.path, holder.name
    return dataclasses.replace(holder, value=value, path=path, name=name, parts={}, digest=None)


def _in_library(cell: types.CellType, function: Held) -> Held:
    """A library's closure matters only for the user's code that it wraps."""
    return Held(cell, function.path, function.name, is_librarys=True, is_vouched_for=True)


def _root_name(root: object) -> str:
    return "self" if _is_users(type(root)) else type(root).__name__


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())


def _is_users(value: object) -> bool:
    """Return whether the user wrote this function, module or class."""
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
        return is_users_file(file) or is_generated(file)
    if isinstance(value, types.ModuleType):
        path = attributes_of(value).get("__file__")
        return isinstance(path, str) and is_users_file(path)
    return isinstance(value, type) and _is_users_class(value)


@functools.lru_cache(4096)
def _is_users_class(kind: type) -> bool:
    is_in_script = kind.__module__ == "__main__" or kind.__module__.startswith("<")
    return is_in_script or _is_users(sys.modules.get(kind.__module__)) or any(map(_is_users, _functions_of(kind)))


def _functions_of(kind: type) -> list[types.FunctionType]:
    return [member for member in vars(kind).values() if isinstance(member, types.FunctionType)]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _wrapped_by(value: object) -> list[object] | None:
    """Return what a callable hands its calls to, or None if it is no such wrapper."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        is_compiled_function = type(value.__self__).__name__.startswith(("PyCapsule", "pybind11"))
        return [] if is_compiled_function else [value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools._lru_cache_wrapper):  # It may keep an open file among its results.
        kept = [each for each in gc.get_referents(value) if not isinstance(each, dict | type)]
        return [value.__wrapped__, *kept] if _is_users(value.__wrapped__) else []
    return [] if inspect.isdatadescriptor(value) or isinstance(value, types.MethodDescriptorType) else None


def _is_native_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not attributes_of(value)


def _digest_of_numbers(value: Any) -> object:
    """Return a checksum of an array, a tensor, a variable or a table, and None for anything else."""
    if is_a(value, "pandas", "NDFrame", "Index"):
        return _digest_of_pickle(value)
    if is_a(value, "torch", "Tensor"):
        try:
            value = value.detach().numpy()
        except (TypeError, RuntimeError):  # It is on a device, or of a type that NumPy lacks.
            return value._version
    elif is_a(value, "tensorflow", "Variable") or is_a(value, "keras", "Variable"):
        value = np.asarray(value.numpy())
    elif is_a(value, "tensorflow", "Tensor") or is_a(value, "jax", "Array"):
        return 0  # They never change.
    if not isinstance(value, np.ndarray):
        return None
    if isinstance(value, np.memmap) and not value.flags.writeable:
        return 0  # It is a file.
    rows = value[:: value.nbytes // _MOST_BYTES + 1] if value.ndim else value
    return value.shape, zlib.crc32(rows.tobytes())


def _digest_of_pickle(value: object) -> int | None:
    """Return None for what cannot be copied, which is the mark of something outside Python."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        digest = zlib.crc32(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))
    except Exception:  # Each library refuses in its own way.
        return None
    for buffer in buffers:
        digest = zlib.crc32(buffer.raw()[:_MOST_BYTES], digest)
    return digest


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and bool(old == new))


def _changes(old: Held, new: Held) -> Iterator[Change]:
    holder = id(old.value)
    if old.digest != new.digest:
        yield Change(holder, old.path, old.name, only_fills=False)
    has_items = isinstance(old.value, list | collections.deque) or (isinstance(old.value, dict) and bool(old.path))
    for key in old.parts.keys() | new.parts.keys():
        before, after = old.parts.get(key, _ABSENT), new.parts.get(key, _ABSENT)
        if _is_same(before, after):
            continue
        is_appended = before is _ABSENT and isinstance(key, int) and not isinstance(old.value, dict)
        only_fills = (before is None or before is _ABSENT) and not is_appended
        path, name = f"{old.path}.{key}".lstrip("."), key
        if has_items or isinstance(old.value, types.CellType):
            path, name = old.path, old.name
        number = float(after) if isinstance(after, int | float | np.integer | np.floating) else None
        yield Change(holder, path, name, only_fills, number, old.is_librarys)


def _restore(held: Held, names: set[str]) -> None:
    value, parts = held.value, held.parts
    if isinstance(value, types.CellType):
        if parts["cell_contents"] is not _ABSENT:
            value.cell_contents = parts["cell_contents"]
    elif type(value) is list:
        value[:] = parts.values()
    elif isinstance(value, dict) and not _is_users(type(value)):
        for key in value.keys() - parts.keys() if held.path else ():  # A module has other names too.
            del value[key]
        value.update({key: part for key, part in parts.items() if part is not _ABSENT})
    elif _is_users(type(value)) or isinstance(value, _BAGS):
        attributes = getattr(value, "__dict__", {})
        for name in (attributes.keys() & names) - parts.keys():
            del attributes[name]
        attributes.update({name: part for name, part in parts.items() if name in attributes})
