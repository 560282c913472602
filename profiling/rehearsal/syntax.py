"""Reading the user's source: the syntax that a running frame is at, and what can still follow it."""

import ast
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from dsource.usercode import Line

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_TRAINING_CALLS = re.compile(r"fit|train|backward|grad|step|learn|optimi|minimize|search|apply_updates")
_UPDATING_CALLS = re.compile(
    r"step|apply|update|minimize|assign|scaler|train|fit|(sub|add|copy|addcdiv)_$", re.IGNORECASE
)
_RELEASING_CALLS = re.compile(r"close|cleanup|rmtree|remove|unlink|shutdown|terminate|clear_session|destroy")


class SourceFile:
    def __init__(self, file: str) -> None:
        try:
            self.tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            self.tree = ast.Module([], [])
        self.file = file

    def path_to(self, start: tuple[int, int], end: tuple[int, int]) -> list[ast.AST]:
        """Return the nodes that hold this span of lines and columns, from the module inwards."""
        path: list[ast.AST] = [self.tree]
        while inner := next((node for node in _placed_children(path[-1]) if _holds(node, start, end)), None):
            path.append(inner)
        return path


@dataclass(frozen=True)
class Position:
    """Where a frame is: the nodes around its instruction, from the module inwards."""

    line: Line
    path: tuple[ast.AST, ...]

    @property
    def scope(self) -> Scope:
        return next(node for node in reversed(self.path) if isinstance(node, Scope))

    @property
    def in_scope(self) -> tuple[ast.AST, ...]:
        """The nodes inside the innermost function."""
        return self.path[self.path.index(self.scope) + 1 :]

    @property
    def statement(self) -> ast.stmt | None:
        return next((node for node in reversed(self.in_scope) if isinstance(node, ast.stmt)), None)

    @property
    def expression(self) -> ast.expr | None:
        """The call or the operation that is running."""
        for node in reversed(self.in_scope):
            if isinstance(node, ast.stmt):
                break
            if isinstance(node, ast.Call | ast.BinOp | ast.Subscript):
                return node
        return None

    @property
    def loops(self) -> list[ast.For | ast.While]:
        return [node for node in self.in_scope if isinstance(node, ast.For | ast.While)]

    @property
    def catches_errors(self) -> bool:
        """Whether it is in a `try` that handles more than Ctrl-C."""
        for outer, inner in itertools.pairwise(self.in_scope):
            if isinstance(outer, ast.Try) and inner in outer.body:
                handled = {last_name(handler.type or handler) for handler in outer.handlers}
                if handled - {"KeyboardInterrupt"}:
                    return True
        return False

    def is_inside_with(self, pattern: str) -> bool:
        """Return whether a `with` around it, or a decorator of its function, matches."""
        heads = [item.context_expr for node in self.in_scope if isinstance(node, ast.With) for item in node.items]
        heads += getattr(self.scope, "decorator_list", [])
        return any(re.search(pattern, ast.unparse(head)) for head in heads)


class Sources:
    """The user's files that one rehearsal has met."""

    def __init__(self) -> None:
        self.file = functools.cache(SourceFile)
        self.met: dict[str, None] = {}
        self._positions: dict[tuple[int, int], tuple[CodeType, Position]] = {}

    def position(self, code: CodeType, offset: int) -> Position:
        # By id, since hashing a code object reads all of it.
        if (id(code), offset) not in self._positions:
            self.met[code.co_filename] = None
            first, last, column, end = next(itertools.islice(code.co_positions(), max(0, offset) // 2, None))
            first = first or code.co_firstlineno
            path = self.file(code.co_filename).path_to((first, column or 0), (last or first, end or column or 0))
            self._positions[id(code), offset] = code, Position(Line(code.co_filename, first), tuple(path))
        return self._positions[id(code), offset][1]

    def line_that_calls(self, name: str) -> Line | None:
        """Return the first line that calls something of this name, such as a callback's class."""
        return self._first_line(lambda node: isinstance(node, ast.Call) and last_name(node.func) == name)

    def line_that_sets(self, *keywords: str) -> Line | None:
        """Return the first line that passes or assigns one of these, the earlier ones first."""
        for keyword in keywords:
            line = self._first_line(functools.partial(_sets, keyword))
            if line:
                return line
        return None

    def may_train(self, statements: Iterable[ast.AST]) -> bool:
        """Return whether they, or the user's functions that they name, call anything that sounds like training."""
        return any(map(_TRAINING_CALLS.search, self._calls_reached(statements)))

    def may_update(self, frames: Iterable[FrameType]) -> bool | None:
        """Return whether a loop on this stack may change weights by the gradient that is being taken there.

        It is False for a loop that only draws saliency maps, and None if the user's code is in no loop.
        """
        nodes: list[ast.AST] = []
        for frame in reversed(list(frames)):
            position = self.position(frame.f_code, frame.f_lasti)
            nodes += [position.scope] if nodes else position.loops[:1]
        if not nodes:
            return None
        bodies = [inner for node in nodes for inner in ast.iter_child_nodes(node)]
        return any(map(_is_descent, self._nodes_reached(bodies)))

    def may_release(self, statements: Iterable[ast.AST]) -> bool:
        """Return whether they may close or remove what a loader needs."""
        return any(map(_RELEASING_CALLS.fullmatch, self._calls_reached(statements)))

    def _calls_reached(self, statements: Iterable[ast.AST]) -> set[str]:
        return {last_name(node.func) for node in self._nodes_reached(statements) if isinstance(node, ast.Call)}

    def _nodes_reached(self, statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
        definitions: dict[str, list[ast.AST]] = {}
        for file in self.met:
            for node in ast.walk(self.file(file).tree):
                if isinstance(node, ast.FunctionDef):
                    definitions.setdefault(node.name, []).append(node)
        waiting = [node for node in statements if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
        while waiting:
            for node in ast.walk(waiting.pop()):
                yield node
                if isinstance(node, ast.Call):
                    waiting += definitions.pop(last_name(node.func), [])

    def _first_line(self, matches: Callable[[ast.AST], bool]) -> Line | None:
        for file in self.met:
            found = [vars(node)["lineno"] for node in ast.walk(self.file(file).tree) if matches(node)]
            if found:
                return Line(file, min(found))
        return None


def statements_after(position: Position) -> Iterator[ast.stmt]:
    """Yield the statements of its function that may run once the one at this position is done."""
    path = (position.scope, *position.in_scope)
    for outer, inner in itertools.pairwise(path):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(outer, field, None)
            if isinstance(block, list) and inner in block:
                yield from block[block.index(inner) + 1 :]
        if isinstance(outer, ast.Try) and inner not in outer.finalbody:
            yield from outer.finalbody


def dotted_name(node: ast.AST) -> str:
    """Return `a.b.c` for such an expression, and nothing for any other."""
    if isinstance(node, ast.Attribute):
        start = dotted_name(node.value)
        return start and f"{start}.{node.attr}"
    return getattr(node, "id", "")


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def names_in(node: ast.AST) -> set[str]:
    """Return the longest dotted names that it holds."""
    if name := dotted_name(node):
        return {name}
    return set().union(*map(names_in, ast.iter_child_nodes(node)))


def has_call(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def walk_in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes inside it, except those of inner functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from walk_in_scope(child)


def _is_descent(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_UPDATING_CALLS.search(last_name(node.func)))
    if isinstance(node, ast.AugAssign):
        return isinstance(node.op, ast.Sub) or (isinstance(node.op, ast.Add) and isinstance(node.value, ast.BinOp))
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and isinstance(node.right, ast.BinOp)


def _sets(keyword: str, node: ast.AST) -> bool:
    if isinstance(node, ast.keyword):
        return node.arg == keyword
    if isinstance(node, ast.Attribute):
        return node.attr == keyword and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.Constant) and node.value == keyword


def _placed_children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            yield child
        else:
            yield from _placed_children(child)


def _holds(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> bool:
    place = vars(node)
    return (place["lineno"], place["col_offset"]) <= start and end <= (place["end_lineno"], place["end_col_offset"])
