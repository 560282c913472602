"""Finding the statement in the user's code that a fault in the data most likely comes from."""

import ast
import linecache
import re
import sys
from collections.abc import Iterator

from dsource.profiling.audit.evidence import ModeData
from dsource.usercode import Line, definition_of, library_of


def _lines_like(data: ModeData, pattern: str) -> list[Line]:
    """Return the statements behind a mode's data that match a regular expression, in any case and in file order."""
    starts = [data.inputs.defined_at, data.call, *_definitions(data)]
    starts += [Line(stage.site.file, stage.site.line) for stage in data.root.walk(inner=True) if stage.site]
    found = set()
    for file in {start.file for start in starts if start and library_of(start.file) is None}:
        numbers = [start.number for start in starts if start and start.file == file]
        for number, text in _statements(file, numbers):
            if re.search(pattern, text, re.IGNORECASE):
                found.add(Line(file, number))
    return sorted(found)


def _definitions(data: ModeData) -> Iterator[Line | None]:
    for stage in data.root.walk(inner=True):
        for function in stage.functions:
            yield getattr(function, "defined_at", None) or definition_of(getattr(function, "python", None))


def runs_users_code(data: ModeData) -> bool:
    """Return False for arrays and ready-made sources, whose reading is all dsource's or Keras' own."""
    module = sys.modules.get(type(data.inputs.source).__module__)
    is_ready_made = library_of(getattr(module, "__file__", None) or "") == "dsource"
    return not (is_ready_made and hasattr(data.inputs.source, "get_examples"))


def line_like(data: ModeData, *patterns: str) -> Line | None:
    """Return the last statement that matches the first pattern which any statement matches."""
    for pattern in patterns:
        lines = _lines_like(data, pattern)
        if lines:
            return lines[-1]
    return None


def _statements(file: str, numbers: list[int]) -> Iterator[tuple[int, str]]:
    """Yield the line and the code of each statement in the definitions around these lines, and in those they use."""
    try:
        body = ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError):
        return
    reached = [block for block in body if any(_spans(block, number) for number in numbers)]
    for block in reached:  # It grows as names are followed.
        used = {node.id for node in ast.walk(block) if isinstance(node, ast.Name)}
        reached += [other for other in body if other not in reached and used & _defined_names(other)]
        for node in ast.walk(block):
            if isinstance(node, ast.For):
                yield node.lineno, f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"
            elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return) or _is_action(node):
                yield node.lineno, ast.unparse(node)  # type: ignore[attr-defined]


def _is_action(node: ast.AST) -> bool:
    """Return whether it is an expression that stands alone, other than a docstring."""
    return isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)


def _spans(block: ast.stmt, number: int) -> bool:
    first = min(node.lineno for node in [block, *getattr(block, "decorator_list", [])])
    return first <= number <= (block.end_lineno or block.lineno)


def _defined_names(block: ast.stmt) -> set[str]:
    if isinstance(block, ast.FunctionDef | ast.ClassDef):
        return {block.name}
    if isinstance(block, ast.Assign):
        return {node.id for target in block.targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return set()
