"""The other pipelines that a line serves.

A function with parameters may build another pipeline for each caller. Those that were built while the script loaded
are on record. Any other call is made here, with only the earlier assignments that its arguments need.
"""

import ast
import builtins
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from dsource.cells import is_cell, place, typed_lines
from dsource.explain import summary
from dsource.pipeline.construction import Made
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.tuning.source.draft import Sources
from dsource.profiling.tuning.source.operations import Call, CannotWrite
from dsource.reading import OutOfTimeError

_MOST_NEIGHBOURS = 200
_TRAINS = {"fit", "evaluate", "predict", "backward", "train_on_batch", "GradientTape"}
_BINDS = ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True)
class _Place:
    file: str
    path: tuple[ast.AST, ...]  # from the module down to a node

    @property
    def node(self) -> ast.AST:
        return self.path[-1]

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @property
    def function(self) -> "_Place | None":
        """The function around it."""
        for depth in reversed(range(len(self.path) - 1)):
            if isinstance(self.path[depth], ast.FunctionDef):
                return _Place(self.file, self.path[: depth + 1])
        return None

    def __str__(self) -> str:
        return place(self.file if is_cell(self.file) else Path(self.file).name, self.line)


class Callers:
    """`run` calls a function within the search's limits. What the calls build is added to `made` by its recorder."""

    def __init__(
        self, sources: Sources, files: Sequence[str], made: list[Made], run: Callable[[Callable[[], object]], object]
    ) -> None:
        self._sources, self._files, self._made, self._run = sources, files, made, run
        self._outcomes: dict[ast.AST, str | None] = {}  # for each function, why its callers are not all known

    def build_others(self, call: Call) -> None:
        """Build every pipeline that goes through this call and is not yet on record, or raise CannotWrite."""
        self._cover(self._place_of(call).function)

    def build(self, call: Call) -> None:
        """Build every pipeline that this call makes and that is not yet on record, or raise CannotWrite."""
        found = self._place_of(call)
        if not isinstance(found.node, ast.Call):
            raise CannotWrite(f"dsource cannot tell which call at {found} is `{call.name}`.")
        self._follow(_Place(found.file, (*found.path, found.node.func)))

    def require_one_use(self, call: Call) -> None:
        """Raise CannotWrite if the function around the call is used in more than one place."""
        function = self._place_of(call).function
        uses = list(self._uses(function)) if function else []
        if len(uses) > 1:
            raise CannotWrite(f"`{_name(uses[0].node)}` is used at both {uses[0]} and {uses[1]}.")

    def is_same_for_all(self, call: Call) -> bool:
        """Return whether the call's arguments mention nothing of its function's, so that all callers get the same."""
        found = self._place_of(call)
        if not isinstance(found.node, ast.Call):
            return False
        own = {
            name for outer in found.path if isinstance(outer, ast.FunctionDef) for name in _bound(outer, inside=True)
        }
        return not any(own & _read(argument) for argument in (*found.node.args, *found.node.keywords))

    def _place_of(self, call: Call) -> _Place:
        """Return the call, or else some node on its line."""
        places = [each for each in self._places(call.file) if hasattr(each.node, "lineno")]
        for each in places:
            end = (getattr(each.node, "end_lineno", 0), getattr(each.node, "end_col_offset", 0))
            if isinstance(each.node, ast.Call) and end == call.end:
                return each
        return next((each for each in reversed(places) if each.line == call.line), _Place(call.file, (ast.Pass(),)))

    @functools.cache  # noqa: B019
    def _places(self, file: str) -> list[_Place]:
        try:
            content = self._sources.content(file)
            if is_cell(file):
                content = b"\n".join(b"" if line[:1] in b"%!" else line for line in content.split(b"\n"))
            pending = [_Place(file, (ast.parse(content),))]
        except (SyntaxError, ValueError, CannotWrite):
            return []
        for each in pending:
            pending += [_Place(file, (*each.path, child)) for child in ast.iter_child_nodes(each.node)]
        return pending

    def _uses(self, function: _Place) -> Iterator[_Place]:
        """Yield each mention of a function, in the files that ran and in those beside its own."""
        name, owner = _name(function.node), function.path[-2]
        if name == "__init__":
            name, owner = _name(owner), function.path[0]
        module = Path(function.file).stem
        neighbours = [] if is_cell(function.file) else sorted(Path(function.file).parent.glob("*.py"))
        files = [function.file, *self._files, *typed_lines, *map(os.path.realpath, neighbours[:_MOST_NEIGHBOURS])]
        for file in dict.fromkeys(files):
            with contextlib.suppress(CannotWrite):
                if name.encode() not in self._sources.content(file):
                    continue
            imports = [each.node for each in self._places(file) if isinstance(each.node, ast.Import | ast.ImportFrom)]
            modules = {bound for node in imports for bound in _bound(node)}
            related = [
                node
                for node in imports
                if module in ast.unparse(node) or Path(function.file).parent.name in ast.unparse(node)
            ]
            if file != function.file and not related and not is_cell(file) and file not in self._files:
                continue
            aliases = {alias.asname or name for node in related for alias in node.names if alias.name in (name, "*")}
            if file == function.file or is_cell(file):
                aliases.add(name)
            for each in self._places(file):
                node = each.node
                if isinstance(node, ast.Attribute) and node.attr == name:
                    start = ast.unparse(node).partition(".")[0]
                    is_of_module = any(start in _bound(imported) for imported in related)
                    if is_of_module or (isinstance(owner, ast.ClassDef) and start not in modules):
                        yield each
                elif isinstance(node, ast.Name) and node.id in aliases and not isinstance(owner, ast.ClassDef):
                    is_local = isinstance(owner, ast.FunctionDef)
                    if isinstance(node.ctx, ast.Load) and (not is_local or owner in each.path):
                        yield each

    def _cover(self, function: _Place | None) -> None:
        if function is None:
            return
        if function.node not in self._outcomes:
            self._outcomes[function.node] = None
            try:
                self._cover(function.function)
                for use in list(self._uses(function)) if _parameters(function.node) else ():
                    self._follow(use)
            except CannotWrite as error:
                self._outcomes[function.node] = str(error)
        if self._outcomes[function.node]:
            raise CannotWrite(self._outcomes[function.node])

    def _follow(self, use: _Place) -> None:
        """Make the call at this mention of a function, unless it has been made."""
        parent, holder = use.path[-2], use.function
        if isinstance(parent, ast.arg | ast.ClassDef) or getattr(parent, "returns", None) is use.node:
            return  # An annotation or a base class.
        statement = next(node for node in reversed(use.path) if isinstance(node, ast.stmt))
        is_call = isinstance(parent, ast.Call) and parent.func is use.node
        if self._has_run(use, parent if is_call else None, statement):
            self._cover(holder)
            return
        unknown = f"`{_name(use.node)}` is also used at {use}, where dsource cannot see what it builds"
        if not is_call or any(_name(node) in _TRAINS for node in ast.walk(parent)):
            raise CannotWrite(f"{unknown}.")
        assert isinstance(parent, ast.Call)
        namespace = self._namespace(use)
        statements, missing = _slice(use, parent, namespace)
        if holder and missing & set(_parameters(holder.node)):
            only_builds = not any(_name(node) in _TRAINS for node in ast.walk(holder.node))
            if not only_builds and any(True for _ in self._uses(holder)):
                raise CannotWrite(f"{unknown}.")
            self._cover(holder)
            return
        code = ast.Module([*statements, ast.copy_location(ast.Expr(parent), parent)], [])

        def build() -> None:
            with watch_call_sites():
                exec(compile(ast.fix_missing_locations(code), use.file, "exec"), namespace)

        try:
            self._run(build)
        except OutOfTimeError:
            raise
        except (Exception, SystemExit) as error:
            raise CannotWrite(f"{unknown} ({summary(error)}).") from None

    def _has_run(self, use: _Place, call: ast.AST | None, statement: ast.stmt) -> bool:
        for made in self._made:
            for caller in made.callers:
                if caller.file == use.file and call is not None and caller.end:
                    if caller.end == (getattr(call, "end_lineno", 0), getattr(call, "end_col_offset", 0)):
                        return True
                elif caller.file == use.file and statement.lineno <= caller.line <= (statement.end_lineno or 0):
                    return True
        return False

    def _namespace(self, use: _Place) -> dict[str, object]:
        """Return the variables that are known where the function is mentioned."""
        namespace: dict[str, object] = {"__name__": "dsource_caller", "__file__": use.file}
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and Path(file).name == Path(use.file).name and os.path.realpath(file) == use.file:
                namespace |= vars(module)
        holder = use.function
        own = set(_bound(holder.node, inside=True)) if holder else set()
        frames: list[FrameType] = [caller.frame for made in self._made for caller in made.callers]
        if is_cell(use.file):
            namespace |= next((frame.f_globals for frame in frames if is_cell(frame.f_code.co_filename)), {})
        namespace = {name: value for name, value in namespace.items() if name not in own}
        for frame in frames if holder else ():
            assert holder is not None
            owner, _, name = frame.f_code.co_qualname.rpartition(".")
            if name == _name(holder.node) and os.path.realpath(frame.f_code.co_filename) == os.path.realpath(use.file):
                return namespace | frame.f_locals
            if owner == _name(holder.path[-2]) and "self" in frame.f_locals:
                namespace["self"] = frame.f_locals["self"]
        return namespace


def _slice(use: _Place, call: ast.Call, namespace: dict[str, object]) -> tuple[list[ast.stmt], set[str]]:
    """Return the earlier statements that define what the call lacks, and the names that even they do not."""
    earlier: list[ast.stmt] = []
    for outer, inner in zip(use.path, use.path[1:], strict=False):
        if isinstance(outer, ast.FunctionDef):
            earlier += _defaults(outer)
        for field in ("body", "orelse", "finalbody"):
            block = getattr(outer, field, None)
            if isinstance(block, list) and inner in block and not isinstance(outer, ast.ClassDef):
                earlier += block[: block.index(inner)]
    known = {*namespace, *dir(builtins)}
    missing, chosen = _read(call) - known, list[ast.stmt]()
    for statement in reversed(earlier):
        trains = any(_name(node) in _TRAINS for node in ast.walk(statement))
        if isinstance(statement, _BINDS) and missing & set(_bound(statement)) and not trains:
            chosen.insert(0, statement)
            missing = (missing - set(_bound(statement))) | (_read(statement) - known)
    return chosen, missing


def _defaults(function: ast.FunctionDef) -> list[ast.stmt]:
    """Return an assignment for each parameter that has a default."""
    arguments = function.args
    pairs = [*zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)]
    pairs += [(name, value) for name, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if value]
    return [ast.copy_location(ast.Assign([ast.Name(name.arg, ast.Store())], value), name) for name, value in pairs]


def _name(node: ast.AST) -> str:
    return getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", "")


def _parameters(function: ast.AST) -> list[str]:
    return [node.arg for node in ast.walk(getattr(function, "args", function)) if isinstance(node, ast.arg)]


def _bound(node: ast.AST, *, inside: bool = False) -> Iterator[str]:
    """Yield the names that a statement binds. With `inside`, a function's own variables."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and not inside:
        yield node.name
        return
    for part in ast.walk(node):
        if isinstance(part, ast.alias):
            yield part.asname or part.name.partition(".")[0]
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            yield part.id
        elif inside and isinstance(part, ast.FunctionDef):
            yield from _parameters(part) if part is node else [part.name]


def _read(node: ast.AST) -> set[str]:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
    return names - {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
