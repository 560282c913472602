"""Edits that concern functions: wrapping the one that a call is given, calling another, and defining a helper."""

from collections.abc import Mapping
from typing import cast

import libcst as cst

from dsource.profiling.tuning.source.arguments import argument_of
from dsource.profiling.tuning.source.chains import Chain, parse_links
from dsource.profiling.tuning.source.document import Document, assignment, dotted, last_name, walk
from dsource.profiling.tuning.source.names import (
    all_names,
    free_names,
    is_import,
    localized,
    spelled,
    unused_name,
)
from dsource.profiling.tuning.source.operations import (
    CallBase,
    CannotWrite,
    PrependSize,
    Rename,
    ReplaceByHelper,
    SetAttributes,
    WrapFunction,
)

_NEEDS_NO_BRACKETS = cst.Name | cst.Attribute | cst.Call | cst.Subscript


def wrap_function(document: Document, operation: WrapFunction) -> None:
    code = localized(document, document.call(operation.call), operation.code)
    handed_to = localized(document, document.call(operation.call), operation.handed_to)
    call = document.call(operation.call)
    functions = {"FUNCTION": _function_of(document, call)}
    taken = free_names(document, functions["FUNCTION"])
    if operation.other:
        if not document.holds(operation.other) or document.scope(document.call(operation.other)) is not document.scope(
            call
        ):
            raise CannotWrite("The two functions are given in different places.")
        other = _function_of(document, document.call(operation.other))
        functions["OTHER"] = other.deep_clone()
        taken |= free_names(document, other)
    new = _filled_in(cst.parse_expression(code), functions, taken)
    if operation.only_renames and sum(isinstance(node, cst.Lambda) for node in walk(new)) > 1:
        return
    document.replace(functions["FUNCTION"], new)
    if handed_to:
        (link,) = parse_links(handed_to)
        link.call = cst.ensure_type(_substituted(link.call, functions), cst.Call)
        call = document.call(operation.call)
        chain = Chain(document, call)
        chain.insert(chain.index(call), [link])
        chain.write()
        document.mark(operation.key, link.call)


def _function_of(document: Document, call: cst.Call) -> cst.BaseExpression:
    argument = argument_of(call, "map_func", 0) or argument_of(call, "predicate", None)
    if argument is None or not isinstance(call.func, cst.Attribute):
        raise CannotWrite(f"The call {document.where(call)} does not name its function.")
    return argument.value


def _filled_in(
    template: cst.BaseExpression, functions: Mapping[str, cst.BaseExpression], taken: set[str]
) -> cst.BaseExpression:
    """Return the template with the functions in it, which read the names in `taken`. A lambda is written out."""
    own = functions["FUNCTION"]
    parameters = {node.name.value for node in walk(template) if isinstance(node, cst.Param)}
    for name in parameters & taken:
        template = _renamed(template, name, unused_name(name, taken | parameters))

    class Inliner(cst.CSTTransformer):
        def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
            function = functions.get(dotted(original_node.func) or "")
            if function is None:
                return updated_node
            return _applied(function, updated_node)

    is_passing_on = isinstance(template, cst.Lambda) and isinstance(template.params.star_arg, cst.Param)
    calls = [node for node in walk(template) if isinstance(node, cst.Call) and dotted(node.func) == "FUNCTION"]
    if isinstance(own, cst.Lambda) and is_passing_on and len(parameters) == len(functions) == len(calls) == 1:
        # `lambda *key: FUNCTION(*key).batch(2)` only adds to the body.
        body = cst.ensure_type(template, cst.Lambda).body.deep_replace(calls[0], _bracketed(own.body))
        return own.with_changes(body=body)
    return cast(cst.BaseExpression, template.visit(Inliner()))


def _applied(function: cst.BaseExpression, call: cst.Call) -> cst.BaseExpression:
    """Return `function(arguments)`, or for a plain lambda its body with the arguments in place of its parameters."""
    as_call = call.with_changes(func=_bracketed(function))
    if not isinstance(function, cst.Lambda):
        return as_call
    names = [parameter.name.value for parameter in function.params.params if parameter.default is None]
    values = [argument.value for argument in call.args]
    if len(values) == 1 and call.args[0].star:
        indices = [[cst.SubscriptElement(cst.Index(cst.Integer(str(index))))] for index in range(len(names))]
        values = [cst.Subscript(values[0], index) for index in indices]
    has_scopes = any(isinstance(node, cst.Lambda | cst.CompFor) for node in walk(function.body))
    is_plain = sum(isinstance(node, cst.Param | cst.NamedExpr) for node in walk(function)) == len(names)
    if has_scopes or len(names) != len(values) or not is_plain:
        return as_call
    return _substituted(function.body, dict(zip(names, values, strict=True)))


def _substituted(node: cst.BaseExpression, values: Mapping[str, cst.BaseExpression]) -> cst.BaseExpression:
    labels = {getattr(part, role, None) for part in walk(node) for role in ("attr", "keyword")}

    class Substitution(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
            if original_node in labels or original_node.value not in values:
                return updated_node
            return values[original_node.value].deep_clone()

    return cast(cst.BaseExpression, node.visit(Substitution()))


def _renamed(node: cst.BaseExpression, old: str, new: str) -> cst.BaseExpression:
    return _substituted(node, {old: cst.Name(new)})


def _bracketed(node: cst.BaseExpression) -> cst.BaseExpression:
    if node.lpar or isinstance(node, _NEEDS_NO_BRACKETS):
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def rename(document: Document, operation: Rename) -> None:
    """Call another method of the same object, or a library's function such as `tf.io.parse_example`."""
    call = document.call(operation.call)
    if "." in operation.name:
        function = cst.parse_expression(localized(document, call, operation.name))
    else:
        function = call.func.with_changes(attr=cst.Name(operation.name))
    document.replace(call.func, function)


def prepend_size(document: Document, operation: PrependSize) -> None:
    call = document.call(operation.call)
    argument = argument_of(call, "shape", 1)
    if argument is None or "-1" in document.code(argument.value):
        raise CannotWrite(f"The shape {document.where(call)} leaves a size open already.")
    shape, size = argument.value, cst.Element(cst.parse_expression(operation.size))
    if isinstance(shape, cst.List | cst.Tuple):
        document.replace(shape, shape.with_changes(elements=[size, *shape.elements]))
    else:
        document.replace(shape, cst.List([size, cst.StarredElement(_bracketed(shape))]))


def replace_by_helper(document: Document, operation: ReplaceByHelper) -> None:
    call = document.call(operation.call)
    given = {dotted(argument.keyword) or "" for argument in call.args if argument.keyword}
    given |= set(operation.positional[: len(call.args) - len(given)])
    if any(argument.star for argument in call.args):
        given = set(operation.positional)
    if not given <= set(operation.positional):
        raise CannotWrite(f"The call {document.where(call)} passes `{min(given - set(operation.positional))}`.")
    statement = next(outer for outer in document.ancestors(call) if outer in document.module.body)
    source, imports = spelled(document, statement, operation.define(given))
    helper = cst.ensure_type(cst.parse_statement(source), cst.FunctionDef)
    if imports and any(map(is_import, walk(statement))):  # The user imports frameworks only where they are needed.
        summary, first, *rest = helper.body.body
        lines = [
            summary,
            *map(cst.parse_statement, imports),
            first.with_changes(leading_lines=[cst.EmptyLine()]),
            *rest,
        ]
        helper = helper.with_changes(body=helper.body.with_changes(body=lines))
    else:
        localized(document, statement, operation.define(given))
    same = [each for each in document.module.body if isinstance(each, cst.FunctionDef) and _is_same(each, helper)]
    earlier = document.module.body[: document.module.body.index(statement)]
    name = operation.name
    if not any(each in earlier for each in same):
        name = unused_name(name, all_names(document.module))
        _define_before(document, statement, helper.with_changes(name=cst.Name(name)))
    document.replace(document.call(operation.call).func, cst.Name(name))


def _is_same(one: cst.FunctionDef, other: cst.FunctionDef) -> bool:
    return one.with_changes(leading_lines=()).deep_equals(other.with_changes(leading_lines=()))


def _define_before(document: Document, statement: cst.CSTNode, helper: cst.FunctionDef) -> None:
    gap = [cst.EmptyLine(), cst.EmptyLine()]
    lines = list(getattr(statement, "leading_lines", ()))
    while lines and lines[0].comment is None:
        del lines[0]
    following = statement.with_changes(leading_lines=[*gap, *lines])
    document.replace(statement, helper.with_changes(leading_lines=gap), following)


def set_attributes(document: Document, operation: SetAttributes) -> None:
    call = document.call(operation.call)
    statement = document.statement(call)
    variable, value = assignment(statement) or (None, None)
    if value is not call:
        raise CannotWrite(f"What the call {document.where(call)} returns has no name, by which to set its attributes.")
    body, index = document.siblings(statement)
    for name, setting in operation.values.items():
        earlier = [found for found in map(assignment, body[index:]) if found and found[0] == f"{variable}.{name}"]
        if earlier:
            document.replace(earlier[-1][1], cst.parse_expression(str(setting)))
        else:
            new = cst.parse_statement(f"{variable}.{name} = {setting}")
            document.replace(statement, statement, new)
            statement = new


def call_base(document: Document, operation: CallBase) -> None:
    line = getattr(operation.call, "line", None)
    for node in walk(document.module):
        if isinstance(node, cst.FunctionDef) and document.line_of(node.name) == line:
            if any(last_name(part) == "__init__" for part in walk(node.body)):
                break
            has_docstring = node.get_docstring() is not None
            statement = document.statement(node.body.body[min(int(has_docstring), len(node.body.body) - 1)])
            settings = ", ".join(f"{name}={value}" for name, value in operation.values.items())
            document.insert_before(statement, cst.parse_statement(f"super().__init__({settings})"))
            return
    raise CannotWrite("The class does not call PyDataset's constructor in a way that dsource can follow.")
