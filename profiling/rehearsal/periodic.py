"""Finding the `if` statements that run every so many steps, and what decides that.

The condition may stand in the `if` itself, in a flag that is set before it, or in a function that it asks:

    if step % 500 == 0: ...
    is_due = step % 500 == 0
    if is_due: ...
    if should_evaluate(step): ...
"""

import ast
import builtins
from collections.abc import Iterator
from typing import NamedTuple

from dsource.profiling.rehearsal.syntax import dotted_name, has_call, walk_in_scope

Holder = ast.If | ast.Assign | ast.Return | ast.BoolOp


class Condition(NamedTuple):
    """One part of a test, between its `and`s and `or`s."""

    node: ast.expr
    holder: Holder
    index_in_holder: int = 0

    @property
    def terms(self) -> tuple[ast.expr, ast.expr, ast.expr] | None:
        """The parts of `counter % period == remainder`. In `not counter % period` the remainder is None."""
        match self.node:
            case ast.Compare(ast.BinOp(counter, ast.Mod(), period), [ast.Eq()], [remainder]):
                return counter, period, remainder
            case ast.UnaryOp(ast.Not(), ast.BinOp(counter, ast.Mod(), period)):
                return counter, period, ast.Constant(None)
        return None

    def replace(self, node: ast.expr) -> None:
        if isinstance(self.holder, ast.BoolOp):
            self.holder.values[self.index_in_holder] = node
        elif isinstance(self.holder, ast.If):
            self.holder.test = node
        else:
            self.holder.value = node


def conditions_in(holder: Holder) -> Iterator[Condition]:
    if isinstance(holder, ast.BoolOp):
        parts: list[ast.expr | None] = list(holder.values)
    else:
        parts = [holder.test if isinstance(holder, ast.If) else holder.value]
    for index, part in enumerate(parts):
        if isinstance(part, ast.BoolOp):
            yield from conditions_in(part)
        elif part is not None:
            yield Condition(part, holder, index)


def periodic_in(holder: Holder) -> Condition | None:
    return next((condition for condition in conditions_in(holder) if condition.terms), None)


def answer_in(statement: ast.AST) -> Condition | None:
    """Return the periodic condition with which a function answers its caller here, if there is one."""
    match statement:
        case ast.Return() | ast.If(body=[ast.Return(ast.Constant(True))]):
            return periodic_in(statement)
    return None


def predicates_in(module: ast.Module) -> set[str]:
    """Return the names of the functions that answer with a periodic condition."""
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return {function.name for function in functions if any(map(answer_in, walk_in_scope(function)))}


def questions_in(holder: Holder, predicates: set[str] | None) -> list[ast.Call]:
    """Return the calls among its conditions that ask one of these functions, or with None any that is not built in."""
    calls = [condition.node for condition in conditions_in(holder) if isinstance(condition.node, ast.Call)]
    if predicates is None:
        return [call for call in calls if not hasattr(builtins, dotted_name(call.func))]
    return [call for call in calls if dotted_name(call.func).rpartition(".")[2] in predicates]


def flag_set_by(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name() | ast.Attribute() as target]):
            return dotted_name(target) or None
    return None


def tests_of_flag(flag: str, later: list[ast.stmt]) -> list[ast.If]:
    """Return the `if` statements that the flag decides, up to where it is set again."""
    found = []
    for statement in later:
        if isinstance(statement, ast.If) and flag in (dotted_name(each.node) for each in conditions_in(statement)):
            found.append(statement)
        stored = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
        if flag in map(dotted_name, stored):
            break
    return found


def in_plain_form(body: list[ast.stmt], predicates: set[str]) -> list[ast.stmt]:
    """Return statements that do the same, in which all that is done rarely is the body of an `if`."""
    return _with_guards_turned(list(map(_with_rare_work_in_body, body)), predicates)


def _with_rare_work_in_body(statement: ast.stmt) -> ast.stmt:
    plain: ast.If | None = None
    match statement:
        case ast.If(test, body, [_, *_] as orelse) if opposite := _opposite(test, set()):
            # if step % 500 != 0: ... else: evaluate()
            plain = ast.If(ast.copy_location(opposite, test), orelse, body)
        case ast.If(ast.BoolOp(ast.And(), parts) as test, body, []):
            # if step % 500 == 0 and evaluate() < best: ...
            condition = periodic_in(statement)
            count = condition.index_in_holder + 1 if condition and condition.holder is test else len(parts)
            if any(map(has_call, parts[count:])):
                inner = ast.copy_location(ast.If(_all_of(parts[count:]), body, []), parts[count])
                plain = ast.If(_all_of(parts[:count]), [inner], [])
        case ast.Assign([ast.Name(name) as target], ast.IfExp(test, rare, usual)) if has_call(rare):
            # score = evaluate() if step % 500 == 0 else None
            first, second = (
                ast.copy_location(ast.Assign([ast.copy_location(ast.Name(name, ast.Store()), target)], value), value)
                for value in (rare, usual)
            )
            plain = ast.If(test, [first], [second])
            plain = plain if periodic_in(plain) else None
    return ast.copy_location(plain, statement) if plain else statement


def _all_of(parts: list[ast.expr]) -> ast.expr:
    return parts[0] if len(parts) == 1 else ast.copy_location(ast.BoolOp(ast.And(), parts), parts[0])


def _with_guards_turned(body: list[ast.stmt], predicates: set[str]) -> list[ast.stmt]:
    """Turn `if step % 500 != 0: continue` and what follows it into `if step % 500 == 0: ... else: continue`."""
    deciders = set(predicates)
    for index, statement in enumerate(body[:-1]):
        if isinstance(statement, ast.Assign) and (periodic_in(statement) or questions_in(statement, predicates)):
            deciders.add((flag_set_by(statement) or "").rpartition(".")[2])
        if not isinstance(statement, ast.If) or statement.orelse or not _only_leaves(statement.body):
            continue
        test = _opposite(statement.test, deciders - {""})
        if test:
            turned = ast.If(ast.copy_location(test, statement.test), body[index + 1 :], statement.body)
            return [*body[:index], ast.copy_location(turned, statement)]
    return body


def _only_leaves(body: list[ast.stmt]) -> bool:
    return len(body) == 1 and isinstance(body[0], ast.Continue | ast.Return)


def _opposite(test: ast.expr, deciders: set[str]) -> ast.expr | None:
    """Return the periodic test that holds when this one does not. `deciders` name such flags and functions."""
    match test:
        case ast.Compare(ast.BinOp(op=ast.Mod()) as left, [ast.NotEq()], right):
            return ast.Compare(left, [ast.Eq()], right)
        case ast.BinOp(op=ast.Mod()):
            return ast.UnaryOp(ast.Not(), test)
        case ast.UnaryOp(ast.Not(), asked):
            name = dotted_name(asked.func if isinstance(asked, ast.Call) else asked)
            return asked if name.rpartition(".")[2] in deciders else None
    return None
