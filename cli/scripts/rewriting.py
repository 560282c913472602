"""Compiling the user's files with calls to `hooks` in their loops. Nothing is written, and no line moves.

A list or a generator cannot be patched, and a running `for` does not show its iterator, so the code itself must tell:

    with hooks.InsideLoop():
        while True:
            for step, batch in enumerate(hooks.tap(batches)):
                ...
                if step == 100 and not hooks.goes_on(first_line, last_line):
                    break
            if not hooks.starts_again():
                break
"""

import ast
import contextlib
import io
import os
import re
import tokenize
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from dsource.cli.scripts import hooks
from dsource.patches import Function, Patches
from dsource.usercode import library_of

# A global that holds a module, which cloudpickle can send to a worker.
_HOOKS = "__dsource_hooks__"
_WRAPPERS = re.compile(r"((itertools|tqdm|tqdm\.\w+)\.)?(iter|enumerate|zip|islice|cycle|tqdm)")
# Compilers such as Numba read a function's bytecode.
_COMPILERS = re.compile(r"jit|vectorize|stencil|cfunc|torch\.compile|script|function")
_NEVER_TRAIN = {"forward", "call", "__getitem__", "__getitems__", "__iter__", "__next__", "__len__"}
Loop = ast.For | ast.While
_pinned: list[dict[str, bytes]] = []


def pin_sources(patches: Patches, texts: dict[str, bytes]) -> None:
    """Run the user's files from `texts`, which has them by their real paths, and gains those that it lacks.

    So one process can learn exactly what it ran, and another can run an edit of that without touching the files.
    """

    def open_source(original: Function, filename: str) -> object:
        content = texts.get(os.path.realpath(filename))
        if content is None:
            return original(filename)
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return io.TextIOWrapper(io.BytesIO(content), encoding)

    _pinned.append(texts)
    patches.callback(_pinned.pop)
    rewrite_imports(patches)
    patches.wrap("tokenize:open", open_source)  # Tracebacks and AutoGraph read a function's lines through it.


def read_source(file: str) -> bytes:
    texts, path = _pinned[-1] if _pinned else {}, os.path.realpath(file)
    if path not in texts:
        texts[path] = Path(path).read_bytes()
    return texts[path]


def compile_script(source: bytes, file: str) -> CodeType:
    """Compile a file of the user's, with the hooks if its loop is being looked for."""
    if hooks.listeners:
        # The added blocks may pass Python's limit on nesting.
        with contextlib.suppress(SyntaxError, RecursionError):
            return compile(HookAdder().visit(ast.parse(source, file)), file, "exec", dont_inherit=True)
    return compile(source, file, "exec", dont_inherit=True)


def rewrite_imports(patches: Patches) -> None:
    """Add the hooks to each of the user's files that is imported from now on."""
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if library_of(loader.path) is not None:
            return original(loader, name)
        return compile_script(read_source(loader.path), loader.path)

    patches.set(SourceFileLoader, "get_code", get_code)


class HookAdder(ast.NodeTransformer):
    def visit_Module(self, module: ast.Module) -> ast.Module:
        self._has_added = False
        self._loops: list[Loop] = []  # around the node in hand, within its function
        self._left_alone = set(_NEVER_TRAIN)
        for node in ast.walk(module):
            if isinstance(node, ast.Call) and _COMPILERS.search(_dotted_name(node.func)):
                self._left_alone.update(map(_dotted_name, node.args))
        self.generic_visit(module)
        if self._has_added:
            start = int(ast.get_docstring(module) is not None)
            while getattr(module.body[start], "module", None) == "__future__":
                start += 1
            load = ast.Import([ast.alias(hooks.__name__, _HOOKS)])
            module.body.insert(start, ast.copy_location(load, module.body[start]))
        return ast.fix_missing_locations(module)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        if is_compiled or node.name in self._left_alone or _yields(node):
            return node
        outer, self._loops = self._loops, []
        self.generic_visit(node)
        self._loops = outer
        return node

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_ListComp = visit_DictComp = visit_SetComp = _leave_alone

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = _dotted_name(node.func)
        if not node.args or any(isinstance(argument, ast.Starred) for argument in node.args):
            return node
        if name == "next":
            node.args[0] = self._call("tap_iterator", node.args[0], at=node)
        elif name == "zip":
            node.func = self._call("zipping", node.func, at=node)
        elif _WRAPPERS.fullmatch(name):
            node.args[0] = self._call("tap", node.args[0], at=node)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        last = node.body[-1]
        if self._loops and (isinstance(last, ast.Break | ast.Return) or _is_exit(last)):
            left = self._loops[-1] if isinstance(last, ast.Break) else self._loops[0]
            node.test = ast.BoolOp(ast.And(), [node.test, ast.UnaryOp(ast.Not(), self._goes_on(left))])
        return node

    def _visit_loop(self, node: Loop) -> ast.AST:
        self._loops.append(node)
        self.generic_visit(node)
        self._loops.pop()
        if isinstance(node, ast.For):
            node.iter = self._call("tap", node.iter, at=node.iter)
        else:
            node.test = ast.BoolOp(ast.Or(), [node.test, self._goes_on(node)])
        if self._loops:
            return node
        body: ast.stmt = node
        if isinstance(node, ast.For) and not node.orelse:
            is_over = ast.UnaryOp(ast.Not(), self._call("starts_again", at=node.iter))
            body = ast.While(ast.Constant(True), [node, ast.If(is_over, [ast.Break()], [])], [])
        return ast.copy_location(ast.With([ast.withitem(self._call("InsideLoop", at=node))], [body]), node)

    visit_For = visit_While = _visit_loop

    def _goes_on(self, loop: Loop) -> ast.expr:
        return self._call("goes_on", ast.Constant(loop.lineno), ast.Constant(loop.end_lineno), at=loop)

    def _call(self, name: str, *arguments: ast.expr, at: ast.expr | ast.stmt) -> ast.expr:
        self._has_added = True
        call = ast.Call(ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load()), list(arguments), [])
        call.lineno = call.end_lineno = at.lineno
        call.col_offset = call.end_col_offset = at.col_offset
        return call


def _dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted_name(node.value)}.{node.attr}"
    return getattr(node, "id", "")


def _is_exit(node: ast.stmt) -> bool:
    call = getattr(node, "value", None)
    return isinstance(call, ast.Call) and _dotted_name(call.func) in ("sys.exit", "exit", "quit")


def _yields(node: ast.AST) -> bool:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and _yields(child):
            return True
    return False
