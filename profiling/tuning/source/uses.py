"""Places in the user's code, and where a function is used. The files are only read."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.metadata import Assignment, ImportAssignment

from dsource.cells import is_cell, place, typed_lines
from dsource.profiling.tuning.source.document import Document, dotted, last_name, walk
from dsource.profiling.tuning.source.draft import Sources
from dsource.profiling.tuning.source.operations import Call, CannotWrite
from dsource.usercode import Line

_MOST_NEIGHBOURS = 200


@dataclass(frozen=True)
class Place:
    """A node of a file that has not been edited."""

    document: Document
    node: cst.CSTNode

    @property
    def line(self) -> int:
        return self.document.line_of(self.node) or 1

    @property
    def source_line(self) -> Line:
        return Line(self.document.file, self.line)

    @property
    def parent(self) -> cst.CSTNode:
        return self.document.parent(self.node)

    @property
    def function(self) -> "Place | None":
        """The `def` around it."""
        return self.around(cst.FunctionDef)

    @property
    def call(self) -> cst.Call | None:
        """The call of which it names the function."""
        parent = self.parent
        return parent if isinstance(parent, cst.Call) and parent.func is self.node else None

    def around(self, *kinds: type) -> "Place | None":
        return next((self.at(outer) for outer in self.document.ancestors(self.node) if isinstance(outer, kinds)), None)

    def at(self, node: cst.CSTNode) -> "Place":
        return Place(self.document, node)

    def __str__(self) -> str:
        file = self.document.file
        return place(file if is_cell(file) else Path(file).name, self.line)


class Project:
    """The files that ran, the cells that were typed, and the files beside them."""

    def __init__(self, sources: Sources, files: Iterable[str]) -> None:
        self._sources = sources
        self.files = list(dict.fromkeys([*files, *typed_lines]))
        self._uses: dict[tuple[Place, bool], list[Place]] = {}

    def documents(self, words: Iterable[str], files: Iterable[str] | None = None) -> Iterator[Document]:
        """Yield the files that hold one of the words. Parsing the others would only take time."""
        wanted = [word.encode() for word in words]
        for file in dict.fromkeys(self.files if files is None else files):
            with contextlib.suppress(CannotWrite):
                content = self._sources.content(file)
                if any(word in content for word in wanted):
                    yield self._sources.original(file)

    def place_of(self, call: Call) -> Place:
        """Return the call, or else the innermost node that starts on its line."""
        document = self._sources.original(call.file)
        for found in document.calls([call]):
            return Place(document, found)
        on_line = [node for node in walk(document.module) if document.lines_of(node).start == call.line]
        return Place(document, on_line[-1] if on_line else document.module)

    def uses(self, function: Place, *, with_neighbours: bool = True) -> list[Place]:
        """Return each mention of a function. Those of an `__init__` are its class's."""
        key = (function, with_neighbours)
        if key not in self._uses:
            self._uses[key] = [use for use in self._mentions(function, with_neighbours) if not _is_a_type(use)]
        return self._uses[key]

    def _mentions(self, function: Place, with_neighbours: bool) -> Iterator[Place]:
        definition, owner = function, function.around(cst.ClassDef, cst.FunctionDef)
        is_method = owner is not None and isinstance(owner.node, cst.ClassDef)
        if owner and is_method and name_of(function) == "__init__":
            definition, is_method = owner, False
        name, home = name_of(definition), definition.document.file
        files = [home, *self.files]
        if with_neighbours:
            files += self._neighbours(home)
        for document in self.documents([name], files):
            if document.file not in (home, *self.files) and not _imports(document, home):
                continue
            for node in walk(document.module):
                if not isinstance(node, cst.Name | cst.Attribute) or not document.is_read(node):
                    continue
                use = Place(document, node)
                if _may_be_method(use, name, home) if is_method else _stands_for(use, definition):
                    yield use

    def _neighbours(self, home: str) -> list[str]:
        folders = dict.fromkeys(Path(file).parent for file in (home, *self.files) if not is_cell(file))
        files = [file for folder in folders for file in sorted(folder.glob("*.py"))]
        return [os.path.realpath(file) for file in files[:_MOST_NEIGHBOURS]]


def name_of(definition: Place) -> str:
    """Return the name of a function or a class. A lambda's is empty."""
    return dotted(getattr(definition.node, "name", None)) or ""


def root_of(node: cst.CSTNode) -> cst.CSTNode:
    """Return `a` for `a.b[0].c`."""
    while isinstance(node, cst.Attribute | cst.Subscript):
        node = node.value
    return node


def _stands_for(use: Place, definition: Place) -> bool:
    name, home = name_of(definition), definition.document.file
    if isinstance(use.node, cst.Attribute) and last_name(use.node) != name:
        return False
    bindings = use.document.bindings(root_of(use.node))
    if isinstance(use.node, cst.Name) and any(getattr(each, "node", None) is definition.node for each in bindings):
        return True
    if not any(isinstance(each, Assignment) for each in bindings):  # It comes from `import *`, or from another cell.
        return dotted(use.node) == name
    return any(meaning.endswith(f".{name}") and _is_from(meaning, home) for meaning in use.document.imported(use.node))


def _may_be_method(use: Place, name: str, home: str) -> bool:
    """Return whether it takes an attribute of that name, from anything but another module."""
    if not isinstance(use.node, cst.Attribute) or last_name(use.node) != name:
        return False
    is_imported = any(isinstance(each, ImportAssignment) for each in use.document.bindings(root_of(use.node)))
    return not is_imported or any(_is_from(meaning, home) for meaning in use.document.imported(use.node))


def _is_from(meaning: str, file: str) -> bool:
    """Return whether an imported name such as `data.make` comes from that file, or from its package."""
    return meaning.startswith(".") or not {Path(file).stem, Path(file).parent.name}.isdisjoint(meaning.split("."))


def _imports(document: Document, file: str) -> bool:
    statements = [node for node in walk(document.module) if isinstance(node, cst.Import | cst.ImportFrom)]
    names = {node.value for statement in statements for node in walk(statement) if isinstance(node, cst.Name)}
    return not names.isdisjoint({Path(file).stem, Path(file).parent.name})


def _is_a_type(use: Place) -> bool:
    """Return whether it is only an annotation, a base class, or what `super` or `isinstance` is given."""
    if use.around(cst.Annotation):
        return True
    if not isinstance(use.parent, cst.Arg):
        return False
    user = use.document.parent(use.parent)
    return isinstance(user, cst.ClassDef) or dotted(getattr(user, "func", None)) in ("super", "isinstance")
