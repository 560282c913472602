"""The names in the user's code: which are bound or used where, and what the file calls a library's objects."""

import re

import libcst as cst
from libcst.metadata import ImportAssignment, Scope

from dsource.profiling.tuning.source.document import Document, assignment, children, dotted, walk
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
        name = unused_name(match[1], document.namespace(at))
        imports[library] = f"import {library} as {name}".removesuffix(f" as {library}")
        return name + match[2]

    return _LIBRARY_NAME.sub(spell, code), list(imports.values())


def library_names(document: Document, at: cst.CSTNode) -> dict[str, str]:
    """Return what the imported names that hold at that node stand for, with constants such as `AUTOTUNE`."""
    scope = outer = document.namespace(at)
    names = set()
    while outer is not scope.globals.parent:
        names |= {binding.name for binding in outer.assignments if "." not in binding.name}
        outer = outer.parent
    meanings = {name: _library_meaning(document, at, name) for name in sorted(names)}
    return {name: meaning for name, meaning in meanings.items() if meaning}


def _library_meaning(document: Document, at: cst.CSTNode, name: str, seen: tuple[str, ...] = ()) -> str | None:
    """Return None unless all bindings of the name agree on an import, and one of them is sure to have run."""
    meanings, is_bound = set(), False
    for binding in document.namespace(at)[name]:
        node = getattr(binding, "node", None)
        line = next((each for each in document.ancestors(node) if isinstance(each, cst.BaseStatement)), None)
        if name in seen or not isinstance(line, cst.SimpleStatementLine):
            return None
        if isinstance(binding, ImportAssignment):
            meaning = next(iter(binding.get_qualified_names_for(name))).name
        else:
            first, dot, rest = (dotted((assignment(line) or ("", None))[1]) or "").partition(".")
            start = first and _library_meaning(document, line, first, (*seen, name))
            if not start:
                return None
            meaning = start + dot + rest
        meanings.add(_SAME_AS.get(meaning, meaning))
        is_bound = is_bound or _runs_before(document, line, at)
    return meanings.pop() if len(meanings) == 1 and is_bound else None


def _runs_before(document: Document, line: cst.CSTNode, at: cst.CSTNode) -> bool:
    around = [at, *document.ancestors(at)]
    if not set(document.conditions(line)) <= set(around):
        return False
    own = [line, *document.ancestors(line)]
    block = next(outer for outer in own if outer in around)
    parts = list(children(block))
    first, second = (next((part for part in parts if part in path), None) for path in (own, around))
    return first is not None and second is not None and parts.index(first) < parts.index(second)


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


def bound_names(document: Document, inside: cst.CSTNode) -> set[str]:
    """Return the names that a function has of its own, or that a statement binds. `self.data` counts as a name."""
    if isinstance(inside, cst.FunctionDef | cst.Lambda):
        return {binding.name for binding in document.namespace(inside.body).assignments}
    nodes = set(walk(inside, nested=False))
    scope = document.namespace(inside)
    names = {binding.name for binding in scope.assignments if getattr(binding, "node", None) in nodes}
    targets = [node.target for node in nodes if isinstance(node, cst.AssignTarget | cst.AnnAssign | cst.AugAssign)]
    return names | set(filter(None, map(dotted, targets)))


def free_names(document: Document, expression: cst.CSTNode) -> set[str]:
    return {name.value for name in document.free_names(expression)}


def all_names(node: cst.CSTNode) -> set[str]:
    return {part.value for part in walk(node) if isinstance(part, cst.Name)}


def unused_name(wanted: str, taken: set[str] | Scope) -> str:
    for name in (wanted, *(f"{wanted}_{number}" for number in range(2, 100))):
        if name not in taken:
            return name
    raise CannotWrite(f"No name like `{wanted}` is free.")
