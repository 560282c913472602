"""Setting a call's arguments, in the call or where the user defines the setting that it is given."""

import ast
from collections.abc import Iterator

import libcst as cst

from dsource.profiling.tuning.source.configuration import Configuration
from dsource.profiling.tuning.source.document import Document, assignment, dotted, last_name, walk
from dsource.profiling.tuning.source.names import free_names, library_names, localized
from dsource.profiling.tuning.source.operations import Added, AlsoSet, Call, CannotWrite, SetArguments, SetOptions

_UNKNOWN = object()  # the value of what is no literal
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def argument_of(call: cst.Call, name: str, position: int | None) -> cst.Arg | None:
    for index, argument in enumerate(call.args):
        if dotted(argument.keyword) == name or (index == position and not argument.keyword and not argument.star):
            return argument
    return None


def set_arguments(document: Document, operation: SetArguments, configuration: Configuration) -> AlsoSet:
    """Make the edit. Return the other calls that are given a setting which it has changed, each with its keyword."""
    key, also_set = object(), dict[Call | None, str]()
    call = document.call(operation.call)
    if isinstance(operation, SetOptions):
        call = _options_call(document, operation)
    document.mark(key, call)
    anchor = Added(key)
    for name, value in operation.values.items():
        code = localized(document, document.call(anchor), str(value))
        call = document.call(anchor)
        position = operation.positional.index(name) if name in operation.positional else None
        if position is not None and any(argument.star == "*" for argument in call.args):
            raise CannotWrite(f"The call {document.where(call)} unpacks its arguments, so `{name}` may be among them.")
        if operation.only_with not in (None, name):
            code = _if_above_zero(document, call, operation, code)
        argument = argument_of(call, name, position)
        old = argument.value if argument else _unpacked(document, call, name)
        present = operation.present.get(name)
        keys = _keys_for(document, call, old, name)
        if configuration.set(keys, present, value, hint=document.code(old or call)):
            also_set[None] = name
        elif old is None:
            append_keyword(document, call, name, code)
        else:
            definition, others = _definition(document, old, name, present)
            also_set |= {document.as_typed(other): name for other in others}
            document.replace(definition, cst.parse_expression(code if definition is old else str(value)))
    _wrap_if_long(document, document.call(anchor))
    return also_set


def _keys_for(document: Document, call: cst.Call, value: cst.BaseExpression | None, name: str) -> list[str]:
    """Return the names under which the argument may have been set from outside the code."""
    if value is None:
        return [name] if any(argument.star == "**" for argument in call.args) else []
    if _literal(document, value) is not _UNKNOWN:
        return []
    while isinstance(value, cst.Call) and dotted(value.func) == "int" and value.args:
        value = value.args[0].value
    setting = _setting_name(document, value)
    return [setting, name] if setting else []


def _if_above_zero(document: Document, call: cst.Call, operation: SetArguments, code: str) -> str:
    """Return code that also holds when the count that it needs is a setting, and is set to 0."""
    name = str(operation.only_with)
    given = argument_of(call, name, operation.positional.index(name) if name in operation.positional else None)
    if given is None or _literal(document, given.value) is not _UNKNOWN:
        return code
    count = document.code(given.value)
    if isinstance(given.value, cst.IfExp | cst.BooleanOperation):
        count = f"({count})"
    if code == "True":
        return f"{count} > 0"
    return f"{code} if {count} > 0 else None"


def _options_call(document: Document, operation: SetOptions) -> cst.Call:
    """Return the call that makes the options. If it is not for this call alone, one with the same values is written."""
    call = document.call(operation.call)
    argument = argument_of(call, operation.parameter, operation.position)
    value = argument and argument.value
    name = dotted(value)
    if name and len(document.reads(name, document.module)) == 1:
        value = _assigned_value(document, name)
    if isinstance(value, cst.Call) and last_name(value.func) == operation.constructor.rpartition(".")[2]:
        return value
    settings = ", ".join(f"{name}={value}" for name, value in operation.present.items())
    made = cst.parse_expression(localized(document, call, f"{operation.constructor}({settings})"))
    assert isinstance(made, cst.Call)
    if argument is None:
        append_keyword(document, document.call(operation.call), operation.parameter, "None")
        argument = document.call(operation.call).args[-1]
    document.replace(argument.value, made)
    return made


def _assigned_value(document: Document, name: str) -> cst.BaseExpression | None:
    """Return the value of the file's only assignment to that name."""
    assignments = filter(None, map(assignment, walk(document.module)))
    values = [value for variable, value in assignments if variable == name]
    return values[0] if len(values) == 1 else None


def _unpacked(document: Document, call: cst.Call, name: str) -> cst.BaseExpression | None:
    """Return the value that the call gets for `name` out of a `**options`, if that is written in this file."""
    for argument in call.args:
        variable = dotted(argument.value)
        options = argument.star == "**" and variable and _assigned_value(document, variable)
        for value in _values_named(document, options, name) if options else ():
            if len(document.reads(str(variable), document.module)) > 1:
                raise CannotWrite(f"`{name}` comes from `{variable}`, which other code uses too.")
            return value
    return None


def _definition(
    document: Document, value: cst.BaseExpression, name: str, present: object
) -> tuple[cst.BaseExpression, list[cst.Call]]:
    """Return what to replace so that the argument changes, and the other calls that then change with it.

    That is the argument itself, or the literal that defines a setting.
    """
    libraries = library_names(document, value)
    variables = free_names(document, value) - {"None", "True", "False", "min", "max", *libraries}
    setting = _setting_name(document, value)
    is_constant = all(variable.isupper() for variable in variables)
    if not variables:
        return value, []
    if setting:
        found = [each for each in _values_named(document, document.module, setting) if each is not value]
        literals = [each for each in found if _literal(document, each) is not _UNKNOWN]
        uses = [node for node in walk(document.module) if _setting_name(document, node) == setting]
        uses = [node for node in uses if node is not value and _is_used(document, node)]
        alike = [node for node in uses if _is_passed_like(document, node, value)]
        # A setting may be handed on under its own name, as in `self.workers = workers`.
        has_other_uses = any(node not in (*alike, *found) for node in uses) or (alike and is_constant)
        if len(literals) == 1 and _literal(document, literals[0]) == present and not has_other_uses:
            return literals[0], [_call_given(document, node) for node in alike]
    if is_constant:  # Other code uses it too.
        return value, []
    code = document.code(value)
    raise CannotWrite(f"`{name}` is given as `{code}` {document.where(value)}, so set it where that comes from.")


def _is_passed_like(document: Document, node: cst.CSTNode, value: cst.CSTNode) -> bool:
    """Return whether both are given to functions of one name, by one keyword."""
    arguments = [document.parent(each) for each in (node, value)]
    keywords = {dotted(getattr(argument, "keyword", None)) for argument in arguments}
    if None in keywords or len(keywords) > 1:
        return False
    return last_name(_call_given(document, node).func) == last_name(_call_given(document, value).func)


def _call_given(document: Document, value: cst.CSTNode) -> cst.Call:
    return next(outer for outer in document.ancestors(value) if isinstance(outer, cst.Call))


def _setting_name(document: Document, node: cst.CSTNode) -> str | None:
    """Return `workers` for `workers`, `args.workers`, `config["workers"]` and `config.get("workers", 0)`."""
    if isinstance(node, cst.Call) and last_name(node.func) == "get" and node.args:
        key = _literal(document, node.args[0].value)
        return key if isinstance(key, str) else None
    if isinstance(node, cst.Subscript):
        key = _literal(document, node.slice[0].slice)
        return key if isinstance(key, str) else None
    return last_name(node)


def _is_used(document: Document, node: cst.CSTNode) -> bool:
    """Return whether a setting is read for more than to test it or to print it."""
    is_only_seen = isinstance(document.parent(node), cst.Comparison | cst.FormattedStringExpression)
    return document.is_read(node) and not is_only_seen


def _values_named(document: Document, inside: cst.CSTNode, name: str) -> Iterator[cst.BaseExpression]:
    """Yield each value that is given that name: by assignment, as a default or a keyword, in a dict, or as a flag."""
    for node in walk(inside):
        value = None
        if (isinstance(node, cst.Assign) and last_name(node.targets[0].target) == name) or (
            isinstance(node, cst.AnnAssign) and last_name(node.target) == name
        ):
            value = node.value
        elif isinstance(node, cst.Param) and node.name.value == name:
            value = node.default
        elif (isinstance(node, cst.Arg) and dotted(node.keyword) == name) or (
            isinstance(node, cst.DictElement) and _literal(document, node.key) == name
        ):
            value = node.value
        elif isinstance(node, cst.Call) and last_name(node.func) == "add_argument":
            flags = [str(_literal(document, argument.value)).replace("-", "_") for argument in node.args]
            default = argument_of(node, "default", None)
            value = default.value if default and f"__{name}" in flags else None
        if value:
            yield value


def _literal(document: Document, node: cst.CSTNode) -> object:
    try:
        return ast.literal_eval(document.code(node))
    except (ValueError, SyntaxError, TypeError):
        return _UNKNOWN


def append_keyword(document: Document, call: cst.Call, name: str, code: str) -> None:
    """Add a keyword argument, on a line of its own if the last one has one."""
    new = cst.Arg(cst.parse_expression(code), cst.Name(name), _TIGHT)
    if not call.args:
        document.replace(call, call.with_changes(args=[new]))
        return
    *earlier, last = call.args
    gaps = [call.whitespace_before_args, *(getattr(each.comma, "whitespace_after", None) for each in earlier)]
    has_comma = isinstance(last.comma, cst.Comma)
    closing = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    gap: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if isinstance(gaps[-1], cst.ParenthesizedWhitespace):
        gap = gaps[-1].with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        if isinstance(closing, cst.ParenthesizedWhitespace):  # A comment stays beside its argument.
            gap = gap.with_changes(first_line=closing.first_line)
            closing = closing.with_changes(first_line=cst.TrailingWhitespace())
    if has_comma:
        new = new.with_changes(comma=cst.Comma(whitespace_after=closing))
    else:
        new = new.with_changes(whitespace_after_arg=closing)
    last = last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace(""))
    document.replace(call, call.with_changes(args=[*earlier, last, new]))


def _wrap_if_long(document: Document, call: cst.Call) -> None:
    """Give each argument a line of its own, if the call's statement was one line and has become too long."""
    small = next((outer for outer in document.ancestors(call) if isinstance(outer, cst.BaseSmallStatement)), None)
    code = document.code(small) if small else ""
    if "\n" in code or document.indentation(call) + len(code) <= document.width or not call.args:
        return
    inside = cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(document.module.default_indent))
    arguments = [argument.with_changes(comma=cst.Comma(whitespace_after=inside)) for argument in call.args]
    closing = cst.Comma(whitespace_after=cst.ParenthesizedWhitespace(indent=True))
    arguments[-1] = arguments[-1].with_changes(comma=closing)
    document.replace(call, call.with_changes(whitespace_before_args=inside, args=arguments))
