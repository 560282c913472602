"""Compiling the user's files with calls to `hooks`. Nothing is written, and no line moves.

A `range` or a list cannot be patched, and a running loop does not show how long it is, so the code itself must tell:

    with hooks.InsideLoop(site):
        for step, batch in hooks.iterate(site, enumerate(batches)):
            ...
            if hooks.every((site,), step, 500, 0):  # step % 500 == 0
                with hooks.InsideBlock(site):
                    ...
            if hooks.compare(site, loop_site, step, "ge", 9000, 0):  # step >= 9000
                break
"""

import ast
import contextlib
import re
from types import CodeType
from typing import TypeVar

from dsource.profiling.rehearsal import hooks, periodic
from dsource.profiling.rehearsal.syntax import dotted_name, has_call, names_in, walk_in_scope

# A global that holds a module, which cloudpickle can send to a worker.
HOOKS = "__dsource_hooks__"
# Compilers such as Numba read a function's bytecode.
_COMPILERS = re.compile(r"jit|vectorize|stencil|cfunc|script|function|numba|cython")
_CLOCKS = {"time", "perf_counter", "monotonic", "now"}
_NEVER_TRAIN = {"forward", "call", "__getitem__", "__getitems__", "__iter__", "__next__", "__len__"}
# These use up a generator expression at once. Any other may be read later, in turn with other loops.
_CONSUMERS = {"sum", "list", "tuple", "min", "max", "sorted", "set", "dict"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
Added = TypeVar("Added", ast.Call, ast.With)
Loop = ast.For | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def compile_with_hooks(source: bytes | str, file: str) -> CodeType:
    # The added blocks may pass Python's limit on nesting.
    with contextlib.suppress(SyntaxError, RecursionError):
        return compile(HookAdder(file).visit(ast.parse(source, file)), file, "exec", dont_inherit=True)
    return compile(source, file, "exec", dont_inherit=True)


class HookAdder(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file

    def visit_Module(self, module: ast.Module) -> ast.Module:
        self._has_added = False
        self._loops: list[Loop] = []  # around the node in hand, within its function
        self._left_alone = set(_NEVER_TRAIN)
        self._has_own_next = False
        self._predicates = periodic.predicates_in(module)
        self._decided: set[ast.If] = set()  # by a flag
        for node in ast.walk(module):
            if isinstance(node, ast.Call) and _COMPILERS.search(dotted_name(node.func)):
                self._left_alone.update(map(dotted_name, node.args))
            self._has_own_next |= _defines_next(node)
        self.generic_visit(module)
        if self._has_added:
            start = int(ast.get_docstring(module) is not None)
            while getattr(module.body[start], "module", None) == "__future__":
                start += 1
            load = ast.Import([ast.alias(hooks.__name__, HOOKS)])
            module.body.insert(start, ast.copy_location(load, module.body[start]))
        return ast.fix_missing_locations(module)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(_name_of_decorator(decorator)) for decorator in node.decorator_list)
        is_generator = any(isinstance(inner, ast.Yield | ast.YieldFrom) for inner in walk_in_scope(node))
        if is_compiled or is_generator or node.name in self._left_alone:
            return node
        outer, self._loops = self._loops, []
        self.generic_visit(node)
        self._loops = outer
        return node

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_GeneratorExp = _leave_alone

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = dotted_name(node.func)
        if name == "next" and node.args and not self._has_own_next:
            node.func = ast.copy_location(self._hook("next"), node.func)
        elif name in _CONSUMERS and node.args and isinstance(node.args[0], ast.GeneratorExp):
            self._visit_comprehension(node.args[0])
        return node

    def _visit_comprehension(self, node: Comprehension) -> ast.AST:
        first = node.generators[0]
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        if any(map(has_call, results)) and not first.is_async:
            first.iter = self._call("collect", self._site(node), first.iter, at=first.iter)
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = _visit_comprehension

    def _visit_loop(self, node: Loop) -> ast.AST:
        if not any(map(has_call, node.body)):
            return node
        site = self._site(node)
        if isinstance(node, ast.While):
            node.test = self._with_limits(node.test, node, ends_if=False)
        self._loops.append(node)
        self.generic_visit(node)
        self._loops.pop()
        if isinstance(node, ast.For):
            node.iter = self._call("iterate", site, node.iter, at=node.iter)
        else:
            goes_on = self._call("goes_on", site, at=node.test)
            node.test = ast.copy_location(ast.BoolOp(ast.And(), [node.test, goes_on]), node.test)
        return self._inside("InsideLoop", site, [node])

    visit_For = visit_While = _visit_loop

    def generic_visit(self, node: ast.AST) -> ast.AST:
        body = getattr(node, "body", None)
        if isinstance(body, list):
            node.body = body = periodic.in_plain_form(body, self._predicates)  # type: ignore[attr-defined]
            for index, statement in enumerate(body):
                if isinstance(statement, ast.Assign):
                    self._follow_flag(statement, body[index + 1 :])
        return super().generic_visit(node)

    def _follow_flag(self, assignment: ast.Assign, later: list[ast.stmt]) -> None:
        """The flag itself is made true early, so that all which depend on it agree."""
        flag, condition = periodic.flag_set_by(assignment), periodic.periodic_in(assignment)
        questions = self._questions_in(assignment)
        if not flag or not (condition or questions):
            return
        decided = [each for each in periodic.tests_of_flag(flag, later) if self._is_undecided(each)]
        if not decided or self._may_end_loop(flag):
            return
        self._decided.update(decided)
        if condition:
            self._decide_by(condition, decided)
        else:
            self._note_askers(questions, decided)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        answer = periodic.answer_in(node)
        if answer:
            self._decide_by(answer, [])
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        ends_loop, questions = self._ends_loop(node), self._questions_in(node)
        self.generic_visit(node)
        if ends_loop:
            node.test = self._with_limits(node.test, self._loops[-1], ends_if=True)
            return node
        answer, condition = periodic.answer_in(node), periodic.periodic_in(node)
        if answer:
            self._decide_by(answer, [])
            return node
        if condition:
            self._decide_by(condition, [node])
        elif node not in self._decided:
            has_work = any(map(has_call, node.body))
            if has_work and _waits_for_progress(node.test, self._loops):
                node.test = self._call("branch", self._site(node), node.test, at=node.test)
            if not (has_work and questions):
                return node
            self._note_askers(questions, [node])
        node.body = [self._inside("InsideBlock", self._site(node), node.body)]
        return node

    def _ends_loop(self, node: ast.If) -> bool:
        last = node.body[-1]
        return bool(self._loops) and (isinstance(last, ast.Break | ast.Return) or _is_exit(last))

    def _may_end_loop(self, flag: str) -> bool:
        nodes = (node for loop in self._loops for node in (loop, *walk_in_scope(loop)))
        tests = (node for node in nodes if isinstance(node, ast.While | ast.If))
        ends = (node for node in tests if isinstance(node, ast.While) or self._ends_loop(node))
        return any(flag in names_in(node.test) for node in ends)

    def _is_undecided(self, node: ast.If) -> bool:
        return not (node in self._decided or periodic.periodic_in(node) or self._ends_loop(node))

    def _questions_in(self, holder: periodic.Holder) -> list[ast.Call]:
        """Inside a loop any function may turn out to be periodic, such as one from another file."""
        return periodic.questions_in(holder, None if self._loops else self._predicates)

    def _decide_by(self, condition: periodic.Condition, decided: list[ast.If]) -> None:
        sites = ast.Constant(tuple(map(self._place, decided)))  # type: ignore[arg-type]
        condition.replace(self._call("every", sites, *condition.terms or (), at=condition.node))

    def _note_askers(self, questions: list[ast.Call], decided: list[ast.If]) -> None:
        for call in questions:
            for line in range(call.lineno, (call.end_lineno or call.lineno) + 1):
                hooks.askers[self.file, line] = tuple(map(self._place, decided))

    def _with_limits(self, test: ast.expr, loop: Loop, *, ends_if: bool) -> ast.expr:
        """Return the test with a hook on each comparison that may count the way to the loop's end."""
        if isinstance(test, ast.BoolOp):
            test.values = [self._with_limits(value, loop, ends_if=ends_if) for value in test.values]
        if not isinstance(test, ast.Compare) or len(test.ops) > 1 or type(test.ops[0]) not in _COMPARISONS:
            return test
        left, right, name = test.left, test.comparators[0], _COMPARISONS[type(test.ops[0])]
        if _is_reset_in(loop, left) or _is_reset_in(loop, right):  # as the patience of early stopping is
            return test
        must_pass = name in (("gt", "lt") if ends_if else ("ge", "le"))
        arguments = self._site(test), self._site(loop), left, ast.Constant(name), right, ast.Constant(int(must_pass))
        return self._call("compare", *arguments, at=test)

    def _place(self, node: ast.stmt | ast.expr) -> hooks.Site:
        return self.file, node.lineno, node.col_offset, node.end_lineno or node.lineno

    def _site(self, node: ast.stmt | ast.expr) -> ast.expr:
        return ast.Constant(self._place(node))  # type: ignore[arg-type]

    def _inside(self, name: str, site: ast.expr, body: list[ast.stmt]) -> ast.stmt:
        return _on_first_line(ast.With([ast.withitem(self._call(name, site, at=body[0]))], body), body[0])

    def _hook(self, name: str) -> ast.expr:
        self._has_added = True
        return ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())

    def _call(self, name: str, *arguments: ast.expr, at: ast.expr | ast.stmt) -> ast.expr:
        return _on_first_line(ast.Call(self._hook(name), list(arguments), []), at)


def _name_of_decorator(decorator: ast.expr) -> str:
    if not isinstance(decorator, ast.Call):
        return dotted_name(decorator)
    name = dotted_name(decorator.func)
    return dotted_name(decorator.args[0]) if name.endswith("partial") and decorator.args else name


def _on_first_line(node: Added, at: ast.expr | ast.stmt) -> Added:
    node.lineno = node.end_lineno = at.lineno
    node.col_offset = node.end_col_offset = at.col_offset
    return node


def _waits_for_progress(test: ast.expr, loops: list[Loop]) -> bool:
    """Return whether it compares the clock, or something that one of these loops counts, as in `step >= next_save`."""
    counted = [loop.target for loop in loops if isinstance(loop, ast.For)]
    counted += [node.target for loop in loops for node in ast.walk(loop) if isinstance(node, ast.AugAssign)]
    counters = set().union(*map(names_in, counted))
    comparisons = (node for node in ast.walk(test) if isinstance(node, ast.Compare))
    names = set().union(*(names_in(node) for node in comparisons if type(node.ops[0]) in (*_COMPARISONS, ast.In)))
    return bool(loops) and any(name in counters or name.rpartition(".")[2] in _CLOCKS for name in names)


def _is_reset_in(loop: Loop, counter: ast.expr) -> bool:
    name = dotted_name(counter)
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.Tuple):
            targets = [inner for target in node.targets for inner in getattr(target, "elts", [target])]
            if name and name in map(dotted_name, targets):
                return True
    return False


def _defines_next(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == "next" and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Module):
        return any(isinstance(inner, ast.FunctionDef) and inner.name == "next" for inner in node.body)
    return isinstance(node, ast.arg) and node.arg == "next"


def _is_exit(node: ast.stmt) -> bool:
    call = getattr(node, "value", None)
    return isinstance(call, ast.Call) and dotted_name(call.func) in ("sys.exit", "exit", "quit")
