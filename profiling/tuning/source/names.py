"""The names in the user's code: which are bound or used where, and what the file calls a library's objects."""

import re
from collections.abc import Iterator

import libcst as cst

from dsource.profiling.tuning.source.document import Document, Scope, assignment, children, dotted, walk
from dsource.profiling.tuning.source.operations import CannotWrite

_LIBRARIES = {"tf": "tensorflow", "np": "numpy", "grain": "grain"}
_LIBRARY_NAME = re.compile(r"(?<![\w.])(tf|np|grain)((?:\.\w+)+)")
_SAME_AS = {
    "tensorflow.compat.v2": "tensorflow",
    "tensorflow.data.experimental.AUTOTUNE": "tensorflow.data.AUTOTUNE",
    "grain.python": "grain",
}


def localized(document: Document, at: cst.CSTNode, code: str) -> str:
    """Return the code with the names that the libraries have at that node. An import that it lacks is added."""
    code, imports = spelled(document, at, code)
    for line in imports:
        _add_import(document, at, line)
    return code


def spelled(document: Document, at: cst.CSTNode, code: str) -> tuple[str, list[str]]:
    """Return the code with the names that the libraries have at that node, and the imports that it lacks."""
    known = library_names(document, at)
    imports: dict[str, str] = {}

    def spell(match: re.Match[str]) -> str:
        library = _LIBRARIES[match[1]]
        full = library + match[2]
        fitting = [name for name, meaning in known.items() if f"{full}.".startswith(f"{meaning}.")]
        if fitting:
            name = max(fitting, key=lambda name: len(known[name]))
            return name + full.removeprefix(known[name])
        scopes = [outer for outer in document.ancestors(at) if isinstance(outer, Scope)]
        name = unused_name(match[1], {name for scope in scopes for name in bound_names(scope)})
        imports[library] = f"import {library} as {name}".removesuffix(f" as {library}")
        return name + match[2]

    return _LIBRARY_NAME.sub(spell, code), list(imports.values())


def library_names(document: Document, at: cst.CSTNode) -> dict[str, str]:
    """Return what the imported names that hold at that node stand for, with constants such as `AUTOTUNE`."""
    known: dict[str, str] = {}
    around = [at, *document.ancestors(at)]
    for scope in reversed(around[1:]):
        if not isinstance(scope, Scope) or isinstance(scope, cst.ClassDef):
            continue
        bound = list(bound_names(scope))
        known = {name: meaning for name, meaning in known.items() if name not in bound}
        found = []
        for node in walk(scope, nested=False):
            if node is not scope and node in around and isinstance(node, cst.SimpleStatementLine | cst.FunctionDef):
                break
            if isinstance(node, cst.SimpleStatementLine) and set(document.conditions(node)) <= set(around):
                for name, meaning in _aliases(node, known):
                    known[name] = _SAME_AS.get(meaning, meaning)
                    found.append(name)
        for name in set(found):
            if bound.count(name) > found.count(name):  # It is given another meaning too.
                del known[name]
    return known


def _aliases(line: cst.SimpleStatementLine, known: dict[str, str]) -> Iterator[tuple[str, str]]:
    variable, value = assignment(line) or ("", None)
    first, dot, rest = (dotted(value) or "").partition(".")
    if first in known:
        yield variable, known[first] + dot + rest
    for small in line.body:
        if not isinstance(small, cst.Import | cst.ImportFrom) or isinstance(small.names, cst.ImportStar):
            continue
        for alias in small.names:
            name, meaning = _bound_by(alias), alias.evaluated_name
            if isinstance(small, cst.ImportFrom):
                meaning = f"{'.' * len(small.relative)}{dotted(small.module)}.{meaning}"
            elif not alias.asname:
                meaning = name
            yield name, meaning


def _bound_by(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


def _add_import(document: Document, at: cst.CSTNode, line: str) -> None:
    """Put it after the last import before that node, in its function if that has imports of its own."""
    around = [at, *document.ancestors(at)]
    for scope in around[1:]:
        body = scope.body if isinstance(scope, cst.FunctionDef) else scope
        if not isinstance(scope, cst.FunctionDef | cst.Module) or not isinstance(body, cst.IndentedBlock | cst.Module):
            continue
        position = next((index for index, statement in enumerate(body.body) if statement in around), 0)
        imports = [statement for statement in body.body[:position] if is_import(statement)]
        if imports:
            document.replace(imports[-1], imports[-1], cst.parse_statement(line))
            return
    statement = next(outer for outer in around if outer in document.module.body)
    assert isinstance(statement, cst.BaseStatement)
    document.insert_before(statement, cst.parse_statement(line))


def is_import(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.SimpleStatementLine) and isinstance(node.body[0], cst.Import | cst.ImportFrom)


def bound_names(inside: cst.CSTNode) -> Iterator[str]:
    """Yield a name each time that this scope or statement binds it."""
    for node in walk(inside, nested=False):
        if isinstance(node, cst.ImportAlias):
            yield _bound_by(node)
        elif isinstance(node, cst.Param) or (isinstance(node, cst.FunctionDef | cst.ClassDef) and node is not inside):
            yield node.name.value
        elif isinstance(node, cst.AssignTarget | cst.AnnAssign | cst.AugAssign | cst.For | cst.NamedExpr):
            yield from _targets(node.target)
        elif isinstance(node, cst.WithItem) and node.asname:
            yield from _targets(node.asname.name)


def _targets(node: cst.CSTNode) -> Iterator[str]:
    name = dotted(node)
    if name:
        yield name
    elif isinstance(node, cst.Tuple | cst.List):
        for element in node.elements:
            yield from _targets(element.value)


def free_names(node: cst.CSTNode) -> set[str]:
    """Return the names that an expression reads from around it."""
    if isinstance(node, cst.Name):
        return {node.value}
    if isinstance(node, cst.Attribute | cst.Arg):
        return free_names(node.value)
    names = {name for child in children(node) for name in free_names(child)}
    if isinstance(node, cst.Lambda):
        return names - set(bound_names(node))
    return names


def all_names(node: cst.CSTNode) -> set[str]:
    return {part.value for part in walk(node) if isinstance(part, cst.Name)}


def unused_name(wanted: str, taken: set[str]) -> str:
    for name in (wanted, *(f"{wanted}_{number}" for number in range(2, 100))):
        if name not in taken:
            return name
    raise CannotWrite(f"No name like `{wanted}` is free.")
