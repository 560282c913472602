"""One file's syntax tree while it is being edited, and the calls in it that operations name."""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import libcst as cst
from libcst import metadata
from libcst.metadata import MetadataWrapper, PositionProvider, ScopeProvider

from dsource.cells import is_cell, on_line
from dsource.profiling.tuning.source.operations import Added, Anchor, Call, CannotWrite

Scope = cst.Module | cst.FunctionDef | cst.ClassDef | cst.Lambda
Block = cst.Module | cst.IndentedBlock

MAX_BYTES = 1 << 20
# A cell's magics are no Python, so they are parsed as comments.
_MAGIC = re.compile(rb"(?m)^([ \t]*)(?=[%!][\w%./])")
_HIDDEN = b"#<magic>"


class Document:
    """An edit makes new nodes from the changed one up to the module. All other nodes stay the same objects.

    A call keeps its `whitespace_after_func` through every change, so that object is the mark by which it is found.
    """

    def __init__(self, file: str, content: bytes) -> None:
        self.file, self.original = file, content
        if len(content) > MAX_BYTES:
            raise CannotWrite(f"{file} is over {MAX_BYTES >> 20} MiB, the limit for a file to edit.")
        try:
            self.module = cst.parse_module(_MAGIC.sub(rb"\1" + _HIDDEN, content) if is_cell(file) else content)
        except (cst.ParserSyntaxError, SyntaxError, UnicodeError, RecursionError):
            raise CannotWrite(f"LibCST cannot parse {file}.") from None
        if self.content != content:
            raise CannotWrite(f"LibCST would not keep the layout of {file}.")
        self._ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._lines = re.split(r"\r\n|\n|\r", self.module.code)
        self._typed = [node for node in walk(self.module) if isinstance(node, cst.Call)]
        self._added: dict[object, cst.CSTNode] = {}
        self._index: tuple[cst.Module | None, dict[cst.CSTNode, cst.CSTNode]] = (None, {})
        self._analysis: tuple[cst.Module | None, Mapping[cst.CSTNode, metadata.Scope | None]] = (None, {})

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._added = dict(self._added)
        return twin

    @property
    def content(self) -> bytes:
        return self.module.bytes.replace(_HIDDEN, b"")

    @functools.cached_property
    def width(self) -> int:
        """The longest that a line should become."""
        return min(120, max(100, *map(len, self._lines)))

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    # Finding nodes.

    def holds(self, anchor: Anchor) -> bool:
        if isinstance(anchor, Added):
            return anchor.key in self._added
        return anchor is not None and anchor.file == self.file

    def mark(self, key: object, call: cst.Call) -> None:
        self._added[key] = call.whitespace_after_func

    def call(self, anchor: Anchor) -> cst.Call:
        """Return the call as it is now."""
        assert anchor is not None
        mark = self._added[anchor.key] if isinstance(anchor, Added) else self._typed_call(anchor).whitespace_after_func
        found = self._parents().get(mark)
        if not isinstance(found, cst.Call):
            raise CannotWrite("An earlier edit has replaced this call.")
        return found

    def calls(self, anchors: Sequence[Anchor]) -> list[cst.Call]:
        """Return those of the calls that are in this file and can be found."""
        found = []
        for anchor in filter(self.holds, anchors):
            try:
                found.append(self.call(anchor))
            except CannotWrite:
                continue
        return found

    def line_of(self, node: cst.CSTNode) -> int | None:
        """Return the line on which the node, or the first part of it that is unchanged, started."""
        return next((self._ranges[part].start.line for part in walk(node) if part in self._ranges), None)

    def lines_of(self, node: cst.CSTNode) -> range:
        """Return the lines that a node spans. An edited one has none."""
        span = self._ranges.get(node)
        return range(span.start.line, span.end.line + 1) if span else range(0)

    def where(self, node: cst.CSTNode) -> str:
        return on_line(self.file, self.line_of(node) or 1)

    def as_typed(self, call: cst.Call) -> Call:
        """Return where the call was before any edit."""
        node = next(each for each in self._typed if each.whitespace_after_func is call.whitespace_after_func)
        return Call(self.file, self._ranges[node].start.line, last_name(node.func) or "", self._end_of(node))

    def _end_of(self, node: cst.CSTNode) -> tuple[int, int]:
        """Return the last line and the column after it, which Python counts in bytes."""
        end = self._ranges[node].end
        return end.line, len(self._lines[end.line - 1][: end.column].encode())

    def _typed_call(self, anchor: Call) -> cst.Call:
        found = []
        for node in self._typed:
            start, end = self._ranges[node].start, self._ranges[node].end
            if anchor.end:
                matches = anchor.end == self._end_of(node)
            else:
                matches = start.line <= anchor.line <= end.line and last_name(node.func) == anchor.name
            if matches:
                found.append(node)
        if len(found) != 1:
            raise CannotWrite(f"dsource cannot tell which call {on_line(self.file, anchor.line)} is `{anchor.name}`.")
        return found[0]

    # What surrounds a node.

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents()[node]

    def ancestors(self, node: cst.CSTNode | None) -> Iterator[cst.CSTNode]:
        parents = self._parents()
        while node in parents:
            node = parents[node]
            yield node

    def scope(self, node: cst.CSTNode) -> Scope:
        return next(outer for outer in self.ancestors(node) if isinstance(outer, Scope))

    def statement(self, node: cst.CSTNode) -> cst.BaseStatement:
        """Return the statement that holds the node, and beside which others can be put."""
        for outer in (node, *self.ancestors(node)):
            if isinstance(outer, cst.SimpleStatementSuite):
                break
            if isinstance(outer, cst.BaseStatement) and isinstance(self.parent(outer), Block):
                return outer
        raise CannotWrite(f"The statement {self.where(node)} shares its line, so none can be put beside it.")

    def siblings(self, statement: cst.BaseStatement) -> tuple[list[cst.BaseStatement], int]:
        """Return the statements of its block, and its place among them."""
        block = self.parent(statement)
        assert isinstance(block, Block)
        return list(block.body), block.body.index(statement)

    def indentation(self, node: cst.CSTNode) -> int:
        depth = sum(isinstance(outer, cst.IndentedBlock) for outer in self.ancestors(node))
        return depth * len(self.module.default_indent.expandtabs(4))

    def conditions(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the branches and loops around the node, within its function."""
        found: list[cst.CSTNode] = []
        for outer in self.ancestors(node):
            if isinstance(outer, Scope):
                break
            if isinstance(outer, cst.If | cst.IfExp | cst.For | cst.While | cst.Match | cst.ExceptHandler):
                found.append(outer)
        return found

    def reads(self, variable: str, inside: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the nodes that read a name such as `ds` or `self.ds`."""
        found: list[cst.CSTNode] = []
        for node in walk(inside):
            if isinstance(node, cst.Name | cst.Attribute) and dotted(node) == variable and self.is_read(node):
                found.append(node)
        return found

    def is_read(self, node: cst.CSTNode) -> bool:
        parent = self.parent(node)
        if isinstance(parent, cst.AssignTarget | cst.ImportAlias | cst.AsName):
            return False
        return all(getattr(parent, role, None) is not node for role in ("attr", "keyword", "name", "target"))

    # What names stand for, by LibCST's analysis of scopes.

    def namespace(self, node: cst.CSTNode) -> metadata.Scope:
        """Return the scope in which a name at that node is looked up."""
        if self._analysis[0] is not self.module:
            self._analysis = (self.module, MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(ScopeProvider))
        return next(filter(None, map(self._analysis[1].get, (node, *self.ancestors(node)))))

    def bindings(self, name: cst.CSTNode) -> set[metadata.BaseAssignment]:
        """Return every assignment, parameter, import or definition that a name may stand for."""
        if not isinstance(name, cst.Name):
            return set()
        return self.namespace(name)[name.value]

    def imported(self, node: cst.CSTNode) -> set[str]:
        """Return the full names for which an imported name may stand, such as `numpy.save` for `np.save`."""
        names = self.namespace(node).get_qualified_names_for(dotted(node) or "")
        return {each.name for each in names if each.source is metadata.QualifiedNameSource.IMPORT}

    def free_names(self, expression: cst.CSTNode) -> list[cst.Name]:
        """Return the names that an expression reads from around it."""
        inside = list(walk(expression))
        names = [node for node in inside if isinstance(node, cst.Name) and self.is_read(node)]
        return [
            name for name in names if not any(getattr(each, "node", None) in inside for each in self.bindings(name))
        ]

    # Editing.

    def replace(self, old: cst.CSTNode, *new: cst.CSTNode) -> None:
        """Put a node in place of another. In a sequence, such as a block, it may be any number."""
        for parent in list(self.ancestors(old)):
            for name in _field_names(type(parent)):
                value = getattr(parent, name)
                if value is old:
                    new = (parent.with_changes(**{name: new[0]}),)
                    break
                if isinstance(value, list | tuple) and old in value:
                    index = value.index(old)
                    new = (parent.with_changes(**{name: (*value[:index], *new, *value[index + 1 :])}),)
                    break
            old = parent
        assert isinstance(new[0], cst.Module)
        self.module = new[0]

    def insert_before(self, statement: cst.BaseStatement, *new: cst.BaseStatement) -> None:
        """Add statements, the first of which takes over the blank lines above `statement`."""
        blank, comments = split_leading_lines(statement)
        first = new[0].with_changes(leading_lines=[*blank, *leading_lines(new[0])])
        self.replace(statement, first, *new[1:], statement.with_changes(leading_lines=comments))

    def _parents(self) -> dict[cst.CSTNode, cst.CSTNode]:
        if self._index[0] is not self.module:
            parents = {child: node for node in walk(self.module) for child in children(node)}
            calls = [node for node in parents if isinstance(node, cst.Call)]
            self._index = (self.module, parents | {call.whitespace_after_func: call for call in calls})
        return self._index[1]


@functools.cache
def _field_names(kind: type[cst.CSTNode]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if "whitespace" not in field.name]


def children(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    for name in _field_names(type(node)):
        value = getattr(node, name)
        if isinstance(value, cst.CSTNode):
            yield value
        elif isinstance(value, list | tuple):
            yield from value


def walk(node: cst.CSTNode, *, nested: bool = True) -> Iterator[cst.CSTNode]:
    """Yield the node and all inside it, statements in their order. Without `nested`, skip the insides of functions."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        if nested or current is node or not isinstance(current, Scope):
            pending += reversed(list(children(current)))


def leading_lines(statement: cst.BaseStatement) -> list[cst.EmptyLine]:
    return list(getattr(statement, "leading_lines", ()))


def split_leading_lines(statement: cst.BaseStatement) -> tuple[list[cst.EmptyLine], list[cst.EmptyLine]]:
    """Return the lines above a statement up to the last blank one, and the comments that follow, which are its own."""
    lines = leading_lines(statement)
    count = max((index + 1 for index, line in enumerate(lines) if line.comment is None), default=0)
    return lines[:count], lines[count:]


def dotted(node: cst.CSTNode | None) -> str | None:
    """Return `a.b.c` for a name and its attributes, and None for anything else."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute) and dotted(node.value):
        return f"{dotted(node.value)}.{node.attr.value}"
    return None


def last_name(node: cst.CSTNode | None) -> str | None:
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return dotted(node)


def assignment(statement: cst.CSTNode) -> tuple[str, cst.BaseExpression] | None:
    """Return the variable and the value of a statement such as `ds = ...`, which has its line to itself."""
    if not isinstance(statement, cst.SimpleStatementLine) or len(statement.body) != 1:
        return None
    small, variable = statement.body[0], None
    if isinstance(small, cst.Assign) and len(small.targets) == 1:
        variable = dotted(small.targets[0].target)
    elif isinstance(small, cst.AnnAssign):
        variable = dotted(small.target)
    value = getattr(small, "value", None)
    if variable and value:
        return variable, value
    return None
