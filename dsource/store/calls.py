"""What the text of the user's Python functions suggests: where they draw random numbers, shuffle, or never end."""

import ast
import contextlib
import linecache
import re
from collections.abc import Iterable, Iterator

from dsource.usercode import Line

_DRAWS = re.compile(r"(?i)rand|(^|[._])rng\.|jitter|\.(normal|uniform|integers|choice)$")
_ORDERS = re.compile(r"(?i)shuffle|permutation|randperm|sampler|split")
_SEEDS = re.compile(r"(?i)seed|default_rng|RandomState$|\.Random$")


class UsersCode:
    """The functions that start at some lines, and those in the same files that they name."""

    def __init__(self, starts: Iterable[Line | None]) -> None:
        lines = list(filter(None, starts))
        self._trees = {file: _parsed(file) for file in dict.fromkeys(line.file for line in lines)}
        self._scopes = [(line.file, scope) for line in lines for scope in _reached(self._trees[line.file], line.number)]

    def first_draw(self, *, anywhere: bool = False) -> Line | None:
        """Return a call that is named like a draw. `anywhere` also looks at the rest of the files."""
        scopes = [*self._scopes, *self._trees.items()] if anywhere else self._scopes
        for line, name, own_name in _calls(scopes):
            if _DRAWS.search(name) and not _ORDERS.search(own_name) and not _SEEDS.search(own_name):
                return line
        return None

    @property
    def shuffles(self) -> bool:
        return any(_ORDERS.search(own_name) for _, _, own_name in _calls(self._scopes))

    def endless_loop(self) -> Line | None:
        """Return a `while True` that yields, and that nothing can leave."""
        for file, scope in self._scopes:
            for loop in (node for node in ast.walk(scope) if isinstance(node, ast.While)):
                kinds = set(map(type, ast.walk(loop)))
                can_end = not isinstance(loop.test, ast.Constant) or kinds & {ast.Break, ast.Return, ast.Raise}
                is_caught = any(isinstance(node, ast.Try) for node in ast.walk(scope))
                if kinds & {ast.Yield, ast.YieldFrom} and not can_end and not is_caught:
                    return Line(file, loop.lineno)
        return None


def _parsed(file: str) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _reached(tree: ast.AST, number: int) -> list[ast.AST]:
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    reached: list[ast.AST] = [node for node in functions if node.lineno <= number <= (node.end_lineno or 0)][-1:]  # type: ignore[assignment]
    for scope in reached:  # It grows meanwhile.
        named = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(scope)}
        reached += [node for node in functions if getattr(node, "name", "") in named and node not in reached]
    return reached


def _calls(scopes: Iterable[tuple[str, ast.AST]]) -> Iterator[tuple[Line, str, str]]:
    """Yield each call's line and name. In `default_rng(0).normal`, only what follows the bracket is its own name."""
    for file, scope in scopes:
        for call in sorted((node for node in ast.walk(scope) if isinstance(node, ast.Call)), key=lambda n: n.lineno):
            name = ast.unparse(call.func)
            yield Line(file, call.lineno), name, name.rpartition(")")[2]
