"""What each statement of the user's loop is for: making a batch, the model's step, or something beside them.

The statements that were running at a gradient or an update are the step. Going back from those, by the names that they
use, gives the statements that feed it. Of these, the ones that handle the model's values are step too, and the others
make the batch. Which names hold such values is read from the live frame.
"""

import ast
import collections
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Literal

from dsource.elements import is_a
from dsource.profiling.rehearsal.steps import DIFFERENTIATES
from dsource.profiling.rehearsal.syntax import Position, Scope, Sources, dotted_name, last_name, names_in, walk_in_scope
from dsource.profiling.rehearsal.weights import attribute_of, holds_weights, reaches_weights
from dsource.usercode import is_users_file

Role = Literal["input", "step", "loop"]
_MODELS = {
    "torch": ("Module",),
    "keras": ("Layer",),
    "flax": ("Module",),
    "equinox": ("Module",),
    "tensorflow": ("Module",),
}
_COMPILED = {"tensorflow": ("Function",), "jax": ("PjitFunction", "PmapFunction"), "flax": ("JitWrapped",)}
_COMPILED |= {"equinox": ("_JitWrapper",)}
_HELPERS = {
    "torch": ("Optimizer",),
    "keras": ("Optimizer", "Variable", "Loss"),
    "tensorflow": ("Variable", "GradientTape"),
}
_ADDING_METHODS = {"append", "extend", "add", "put", "update", "push", "insert", "shuffle"}
# These wait for the work that a device has queued.
_WAITING_CALLS = {"item", "cpu", "tolist", "numpy", "synchronize", "block_until_ready", "device_get", "float"}
_DEEPEST_CALL = 2


@dataclass
class _Function:
    """What is known of one function that leads to a step."""

    steps: set[ast.stmt] = field(default_factory=set)
    step_calls: set[ast.AST] = field(default_factory=set)
    model_names: set[str] = field(default_factory=set)
    model_calls: set[str] = field(default_factory=set)  # of what computes with bare weights
    feeding: set[ast.stmt] | None = None  # worked out when it is first needed


class Roles:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._functions: dict[Scope, _Function] = collections.defaultdict(_Function)
        self._traced_steps: set[str] = set()  # the names of the functions in which a gradient was traced
        self._feeding_result = functools.cache(_feeding_result)

    def learn_step(self, frames: Iterable[FrameType], *, is_traced: bool) -> None:
        """Take note of the stack at a gradient or an update."""
        for frame in frames:
            if is_traced:
                self._traced_steps.add(frame.f_code.co_name.removeprefix("tf__"))  # as AutoGraph renames it
            if is_users_file(frame.f_code.co_filename):
                position = self._sources.position(frame.f_code, frame.f_lasti)
                self._learn(position.scope, position.statement, position.expression, frame)

    def look_at_loop(self, frame: FrameType) -> tuple[bool, bool]:
        """Return whether the loop that this frame is entering calls a model, and whether it is sure to call a step.

        A compiled step shows itself only once, when it is traced, and that may have been before this loop.
        """
        position = self._sources.position(frame.f_code, frame.f_lasti)
        loop, namespace = position.statement, _namespace(frame)
        calls_model = calls_step = False
        for statement, call in _calls_in(loop) if loop else ():
            callees = list(_callees(dotted_name(call.func), namespace, _DEEPEST_CALL))
            calls_model |= any(_is_model(callee) or _is_compiled(callee) for callee in callees)
            if any(map(self._is_traced_step, callees)) and statement in getattr(loop, "body", ()):
                self._learn(position.scope, statement, call, frame)
                calls_step = True
        return calls_model, calls_step

    def leads_to_step(self, position: Position) -> bool:
        return position.scope in self._functions

    def role_at(self, position: Position) -> Role:
        """Return the role of what is running, in a function that `leads_to_step`."""
        function, statement = self._functions[position.scope], position.statement
        if statement is None:
            return "loop"
        running = position.expression or statement
        if function.feeding is None:
            function.feeding = _feeding(_statements_around(position.scope, function.steps), function.steps)
        if statement not in function.feeding:
            return "step" if _finishes_step(statement, running) or position.is_inside_with("GradientTape") else "loop"
        if not function.step_calls.isdisjoint(ast.walk(running)):
            return "step"
        names = names_in(running) if running is not statement else _used(statement)
        if names & function.model_calls:
            return "step"
        if running is getattr(statement, "value", None):
            names |= _defined(statement)
        return "step" if any(_overlap(name, model) for name in names for model in function.model_names) else "input"

    def feeds_result(self, position: Position) -> bool:
        """Return whether the statement has a part in what its function returns."""
        return position.statement in self._feeding_result(position.scope)

    def _learn(self, scope: Scope, statement: ast.stmt | None, call: ast.AST | None, frame: FrameType) -> None:
        if statement is None:
            return
        function, namespace = self._functions[scope], _namespace(frame)
        if statement in function.steps and call in function.step_calls:
            return
        function.steps.add(statement)
        function.step_calls.add(call or statement)
        function.feeding = None
        function.model_names |= _defined(statement)
        for other in _statements_around(scope, function.steps):
            names = _used(other) | _defined(other)
            function.model_names |= {name for name in names if _belongs_to_model(name, namespace)}
        # Elsewhere a call's result has a name, whose value tells whether it takes gradients.
        called = {dotted_name(inner.func) for each in (statement, *_taped(scope)) for _, inner in _calls_in(each)}
        function.model_calls |= {name for name in called if name and _computes_with_weights(name, namespace)}

    def _is_traced_step(self, callee: object) -> bool:
        if not _is_compiled(callee):
            return False
        for _ in range(8):
            if hasattr(callee, DIFFERENTIATES) or getattr(callee, "__name__", None) in self._traced_steps:
                return True
            callee = getattr(callee, "__wrapped__", None) or getattr(callee, "func", None)
        return False


def only_hands_over(position: Position) -> bool:
    """Return whether the running call gives something to an object, and its result is dropped: `store.put(weights)`."""
    statement, call = position.statement, position.expression
    is_bare_call = isinstance(statement, ast.Expr) and statement.value is call
    return is_bare_call and isinstance(call, ast.Call) and last_name(call.func) in _ADDING_METHODS


def _namespace(frame: FrameType) -> Mapping[str, object]:
    return collections.ChainMap(dict(frame.f_locals), frame.f_globals)


def _values(name: str, namespace: Mapping[str, object]) -> Iterator[object]:
    """Yield the value of each part of a dotted name, as far as that is known without running any code."""
    first, *attributes = name.split(".")
    value = namespace.get(first)
    for attribute in attributes:
        yield value
        value = attribute_of(value, attribute)
    yield value


def _callees(name: str, namespace: Mapping[str, object], depth: int) -> Iterator[object]:
    """Yield what a call of this name reaches: the object, and what the user's function among them names in turn."""
    values = list(_values(name, namespace))
    callee = values[-1]
    if not _is_users_function(callee):
        yield from values[-2:] if name.rpartition(".")[2] in ("apply", "predict", "generate", "forward") else [callee]
    elif depth:
        function = inspect.unwrap(callee)  # type: ignore[arg-type]
        for inner in function.__code__.co_names:
            yield from _callees(inner, function.__globals__, depth - 1)


def _belongs_to_model(name: str, namespace: Mapping[str, object]) -> bool:
    values = list(_values(name, namespace))
    if _is_users_function(values[-1]):  # What a method of the model does shows in its own statements.
        return False
    last = next((value for value in reversed(values) if value is not None and not inspect.isroutine(value)), None)
    return holds_weights(last) or (name != "self" and (_is_model(last) or _is_one_of(last, _HELPERS)))


def _computes_with_weights(name: str, namespace: Mapping[str, object]) -> bool:
    *owners, callee = _values(name, namespace)
    return reaches_weights(callee, owners[-1] if owners else None)


def _taped(scope: Scope) -> Iterator[ast.stmt]:
    """Yield the statements that a GradientTape records."""
    for node in walk_in_scope(scope):
        if isinstance(node, ast.With) and any("GradientTape" in ast.unparse(item) for item in node.items):
            yield from (inner for inner in walk_in_scope(node) if isinstance(inner, ast.stmt))


def _is_users_function(value: object) -> bool:
    if not inspect.isfunction(value):
        return False
    code = getattr(inspect.unwrap(value), "__code__", None)
    return code is not None and is_users_file(code.co_filename) and not _is_compiled(value)


def _is_model(value: object) -> bool:
    return not isinstance(value, type | ModuleType) and _is_one_of(value, _MODELS)


def _is_compiled(value: object) -> bool:
    if isinstance(value, functools.partial):
        return _is_compiled(value.func)
    if inspect.isfunction(value):  # `pmap` and Flax wrap their compiled functions once more.
        return hasattr(value, "lower")
    return _is_one_of(value, _COMPILED)


def _is_one_of(value: object, classes: Mapping[str, tuple[str, ...]]) -> bool:
    return any(is_a(value, package, *names) for package, names in classes.items())


def _calls_in(loop: ast.stmt) -> Iterator[tuple[ast.stmt, ast.Call]]:
    for statement in (loop, *walk_in_scope(loop)):
        if isinstance(statement, ast.stmt):
            for part in _own_parts(statement):
                yield from ((statement, node) for node in ast.walk(part) if isinstance(node, ast.Call))


def _statements_around(scope: Scope, steps: set[ast.stmt]) -> list[ast.stmt]:
    """Return the statements of the loops that hold the steps, or else all those of the function."""
    loops = [node for node in walk_in_scope(scope) if isinstance(node, ast.For | ast.While)]
    holders: list[ast.AST] = [loop for loop in loops if not steps.isdisjoint(ast.walk(loop))] or [scope]
    nodes = (node for holder in holders for node in (holder, *walk_in_scope(holder)))
    return [node for node in dict.fromkeys(nodes) if isinstance(node, ast.stmt) and node is not scope]


def _feeding(statements: list[ast.stmt], ends: set[ast.stmt]) -> set[ast.stmt]:
    """Return the `ends` and the statements that define, at any remove, a name that those use."""
    found, needed = set(ends), set().union(*map(_used, ends))
    while True:
        more = {
            statement
            for statement in statements
            if statement not in found and any(_overlap(name, need) for name in _defined(statement) for need in needed)
        }
        if not more:
            return found
        found |= more
        needed = needed.union(*map(_used, more))


def _feeding_result(scope: Scope) -> set[ast.stmt]:
    statements = [node for node in walk_in_scope(scope) if isinstance(node, ast.stmt)]
    results: set[ast.stmt] = {node for node in statements if isinstance(node, ast.Return) and node.value}
    return _feeding(statements, results or set(filter(_changes_state, statements)))


def _changes_state(statement: ast.stmt) -> bool:
    """Return whether its effect outlasts the call. That is the result of a function that returns nothing."""
    is_in_place = isinstance(statement, ast.AugAssign)
    return is_in_place or any(isinstance(target, ast.Attribute | ast.Subscript) for target in _targets(statement))


def _own_parts(statement: ast.stmt) -> list[ast.AST]:
    """Return its expressions, without the statements that it holds."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return []
    children = ast.iter_child_nodes(statement)
    return [child for child in children if isinstance(child, ast.expr | ast.withitem)]


def _targets(statement: ast.stmt) -> list[ast.AST]:
    if isinstance(statement, ast.With):
        return [item.optional_vars for item in statement.items if item.optional_vars]
    if isinstance(statement, ast.Assign):
        return list(statement.targets)
    return [statement.target] if isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For) else []


def _used(statement: ast.stmt) -> set[str]:
    plain_targets = [] if isinstance(statement, ast.AugAssign) else _targets(statement)
    return set().union(*(names_in(part) for part in _own_parts(statement) if part not in plain_targets))


def _defined(statement: ast.stmt) -> set[str]:
    names: set[str] = set()
    waiting = _targets(statement)
    while waiting:
        target = waiting.pop()
        if isinstance(target, ast.Subscript | ast.Starred):
            waiting.append(target.value)
        else:
            waiting += getattr(target, "elts", [])
            names.add(dotted_name(target))
    call = getattr(statement, "value", None)
    if isinstance(statement, ast.Expr) and isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        if call.func.attr == "shuffle" and call.args:
            names.add(dotted_name(call.args[0]))
        elif call.func.attr in _ADDING_METHODS:
            names.add(dotted_name(call.func.value))
    return names - {"", "_"}


def _overlap(name: str, other: str) -> bool:
    """Return whether one is the other, or an attribute of it."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def _finishes_step(statement: ast.stmt, running: ast.AST) -> bool:
    """Return whether it waits for the step's result, or is descent written by hand."""
    if isinstance(running, ast.Call) and last_name(running.func) in _WAITING_CALLS:
        return ".grad" not in ast.unparse(running)
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Sub)
    call = getattr(statement, "value", None)
    name = last_name(call.func) if isinstance(statement, ast.Expr) and isinstance(call, ast.Call) else ""
    return bool(re.fullmatch(r"assign(_sub|_add)?|[a-z]+_", name))
