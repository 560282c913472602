"""Importing the user's files and modules as Python itself would."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from dsource.errors import DsourceError


def load_object(reference: str) -> Any:
    """The object that `file.py:name` or `package.module:name` stands for. The name may be dotted."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise DsourceError(f"{reference!r} names no object. Write it as file.py:name or package.module:name.")
    with exits_refused(place), arguments([place]):
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [
            key
            for key, value in vars(module).items()
            if not key.startswith("_")
            and not isinstance(value, ModuleType)
            and (not callable(value) or getattr(value, "__module__", None) == module.__name__)
        ]
        listed = f"It defines: {', '.join(defined[:20])}." if defined else "It defines nothing when it is imported."
        raise DsourceError(f"{place} has no {name!r}. {listed}") from None


@contextlib.contextmanager
def exits_refused(who: str) -> Iterator[None]:
    """The user's `sys.exit` must not pass for dsource's own exit status."""
    try:
        yield
    except SystemExit as stop:
        raise DsourceError(
            f"{who} called sys.exit({stop.code!r}) while it was being loaded. Move that call, and any argument "
            'parsing, under `if __name__ == "__main__":`.'
        ) from stop


@contextlib.contextmanager
def arguments(argv: list[str]) -> Iterator[None]:
    saved, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = saved


def allow_imports_from(folder: Path) -> None:
    """For good, since a function may import its neighbours when it is called."""
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise DsourceError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    allow_imports_from(path.parent)
    # Under its own name where that is free, so that a neighbour that imports it gets the same module.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise DsourceError(f"{name!r} is neither a .py file nor the name of a module. Check the path.")
    allow_imports_from(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise DsourceError(f"There is no module {name}. Check its name, or give a file as file.py:name.") from None
