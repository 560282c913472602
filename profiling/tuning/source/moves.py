"""Moving a method call within a chain, between statements, or into another function."""

import libcst as cst
from libcst.metadata import BuiltinScope, FunctionScope

from dsource.profiling.tuning.source.chains import Chain, Link, reassignment
from dsource.profiling.tuning.source.document import (
    Document,
    Scope,
    assignment,
    dotted,
    last_name,
    leading_lines,
    split_leading_lines,
)
from dsource.profiling.tuning.source.names import bound_names, free_names, library_names
from dsource.profiling.tuning.source.operations import CannotWrite, Move


def move_nearby(document: Document, operation: Move) -> bool:
    """Make the move, and return True, if variables in one function carry the data from the one call to the other."""
    call, anchor = document.call(operation.call), document.call(operation.to)
    chain = Chain(document, call)
    if chain.index(call) < 0 or (operation.is_ahead and Chain(document, anchor).index(anchor) < 0):
        raise CannotWrite(f"The call {document.where(call)} or its new neighbour is not written as a method.")
    if chain.top is Chain(document, anchor).top:
        link = chain.links.pop(chain.index(call))
        chain.insert(chain.index(anchor) + (not operation.is_ahead), [link])
        chain.write()
        return True
    statement = document.statement(call)
    body, own = document.siblings(statement)
    around_anchor = set(document.ancestors(anchor))
    other = next((index for index, each in enumerate(body) if each in around_anchor), own)
    if other == own or document.scope(call) is not document.scope(anchor) or (other < own) != operation.is_ahead:
        return False
    if set(document.conditions(call)) - set(document.conditions(statement)):
        raise CannotWrite(f"The call {document.where(call)} is made only on a condition.")
    between = body[min(own, other) : max(own, other) + 1]
    first, last = (anchor, call) if operation.is_ahead else (call, anchor)
    is_conditional = bool(set(document.conditions(anchor)) - set(document.conditions(statement)))
    if not _flows(document, between, first, last, operation):
        return False
    needed = {name for argument in call.args for name in free_names(document, argument)}
    for each in between:
        clashing = needed & ({each.name.value} if isinstance(each, cst.FunctionDef) else bound_names(document, each))
        if clashing:
            raise CannotWrite(f"The call uses `{clashing.pop()}`, which is set {document.where(each)}, on its way.")
    _relocate(document, operation, is_conditional=is_conditional)
    return True


def _flows(
    document: Document, statements: list[cst.BaseStatement], first: cst.Call, last: cst.Call, operation: Move
) -> bool:
    """Return whether the statements hand the data from `first` to `last`. Raise if other code sees it meanwhile."""
    allowed = {*document.calls(operation.across), first, last}
    variable = _assigned_from(document, Chain(document, first).top)
    if variable is None:
        return False
    for statement in statements:
        is_branching = _branches(statement)
        if statement is statements[0] and not is_branching:
            continue
        following, has_arrived = variable, False
        for read in document.reads(variable, statement):
            if operation.keeps_length and _asks_for_length(document, read):
                continue
            chain = Chain(document, read)
            calls = [link.call for link in chain.links]
            target = _assigned_from(document, chain.top)
            if last in calls and not (is_branching and not operation.is_ahead):
                has_arrived = True
            elif isinstance(document.parent(read), cst.Arg) and target and not is_branching:
                return False  # It goes through a function.
            elif target and set(calls) <= allowed and (target == variable or not is_branching):
                following, has_arrived = target, has_arrived or last in calls
            else:
                raise CannotWrite(f"The code {document.where(read)} uses `{variable}` too, and would get other data.")
        if statement is statements[-1] and not has_arrived:
            return False
        if following != variable or statement is statements[-1]:
            _refuse_later_reads(document, statement, variable, operation)
        variable = following
    return True


def _branches(statement: cst.BaseStatement) -> bool:
    _, value = assignment(statement) or (None, None)
    return isinstance(value, cst.IfExp) or not isinstance(statement, cst.SimpleStatementLine)


def _assigned_from(document: Document, value: cst.CSTNode) -> str | None:
    """Return the variable that gets this value, at least on one side of a conditional expression."""
    user = document.parent(value)
    while isinstance(user, cst.IfExp) and user.test is not value:
        value, user = user, document.parent(user)
    if isinstance(user, cst.Assign) and len(user.targets) == 1:
        return dotted(user.targets[0].target)
    if isinstance(user, cst.AnnAssign):
        return dotted(user.target)
    return None


def _asks_for_length(document: Document, read: cst.CSTNode) -> bool:
    user = document.parent(read)
    if isinstance(user, cst.Arg):
        user = getattr(document.parent(user), "func", user)
    return last_name(user) in ("len", "cardinality")


def _later_reads(document: Document, statement: cst.BaseStatement, variable: str) -> list[cst.CSTNode]:
    """Return what may read the value that the variable has after this statement."""
    found: list[cst.CSTNode] = []
    for outer in (statement, *document.ancestors(statement)):
        if isinstance(outer, Scope):
            break
        if not isinstance(outer, cst.BaseStatement) or outer is not document.statement(outer):
            continue
        body, index = document.siblings(outer)
        for later in body[index + 1 :]:
            if not _has_its_own(document, later, variable):
                found += document.reads(variable, later)
            if isinstance(later, cst.SimpleStatementLine) and variable in bound_names(document, later):
                return found
    # Other functions can see a global or an attribute.
    scope = document.scope(statement)
    if isinstance(scope, cst.Module) or "." in variable:
        for read in document.reads(variable, document.module):
            own = document.scope(read)
            if own is not scope and not _has_its_own(document, own, variable) and read not in found:
                found.append(read)
    return found


def _has_its_own(document: Document, node: cst.CSTNode, variable: str) -> bool:
    return (
        isinstance(node, cst.FunctionDef | cst.Lambda)
        and "." not in variable
        and variable in bound_names(document, node)
    )


def _refuse_later_reads(document: Document, statement: cst.BaseStatement, variable: str, operation: Move) -> None:
    if variable in bound_names(document, statement):
        return
    for read in _later_reads(document, statement, variable):
        if not (operation.keeps_length and _asks_for_length(document, read)):
            raise CannotWrite(f"The code {document.where(read)} uses `{variable}` too, and would get other data.")


def _relocate(document: Document, operation: Move, *, is_conditional: bool) -> None:
    """Move the call beside the statement of its anchor if it is a statement itself, and else into that chain."""
    call, anchor = document.call(operation.call), document.call(operation.to)
    own, other = Chain(document, call), Chain(document, anchor)
    statement = document.statement(call)
    if operation.is_ahead:
        variable, is_at_edge = dotted(other.root), other.index(anchor) == 0
    else:
        variable, is_at_edge = _assigned_from(document, other.top), other.top is anchor
    is_statement = assignment(statement) == (variable, call) and dotted(own.root) == variable and len(own.links) == 1
    is_statement = is_statement and is_at_edge and _assigned_from(document, other.top) == variable
    if not (is_statement or is_conditional):
        _place(document, operation, _take_out(document, operation))
        return
    assert variable is not None
    depth = len(list(document.ancestors(statement))) + 1
    if is_statement:
        moved = statement.with_changes(leading_lines=split_leading_lines(statement)[1])
        _remove(document, statement)
    else:
        moved = reassignment(variable, [_take_out(document, operation)])
    # The anchor's statement, or the `if` around it.
    beside = list(document.ancestors(document.call(operation.to)))[-depth]
    assert isinstance(beside, cst.BaseStatement)
    if operation.is_ahead:
        document.insert_before(beside, moved)
    else:
        document.replace(beside, beside, moved)


def _remove(document: Document, statement: cst.BaseStatement) -> None:
    """Remove a statement and its own comments. The blank lines above it stay."""
    body, index = document.siblings(statement)
    blank, _ = split_leading_lines(statement)
    for following in body[index + 1 : index + 2]:
        if blank and (not split_leading_lines(following)[0] or any(line.comment for line in blank)):
            document.replace(following, following.with_changes(leading_lines=[*blank, *leading_lines(following)]))
    document.replace(statement)


def _take_out(document: Document, operation: Move) -> Link:
    """Remove the call from its chain, and its statement too if that has nothing else to do."""
    call = document.call(operation.call)
    chain = Chain(document, call)
    link = chain.links.pop(chain.index(call))
    statement = next(outer for outer in document.ancestors(call) if isinstance(outer, cst.BaseStatement))
    variable, value = assignment(statement) or ("", None)
    source = dotted(chain.root)
    if chain.links or value is not call or source is None:
        chain.write()
        return link
    assert isinstance(statement, cst.SimpleStatementLine)
    body, index = document.siblings(statement)
    if variable != source:
        reads = _later_reads(document, statement, variable)
        is_local = not operation.is_ahead or (isinstance(document.scope(call), cst.FunctionDef) and "." not in variable)
        is_read_next = reads and document.statement(reads[0]) in body[index + 1 : index + 2]
        if not (is_local and len(reads) == 1 and is_read_next):
            chain.write()
            return link
        document.replace(reads[0], cst.parse_expression(source))
    link.above = split_leading_lines(statement)[1]
    link.ending = statement.trailing_whitespace
    _remove(document, statement)
    return link


def _place(document: Document, operation: Move, link: Link) -> None:
    anchor = document.call(operation.to)
    chain = Chain(document, anchor)
    chain.insert(chain.index(anchor) + (not operation.is_ahead), [link])
    chain.write()


def move_far(source: Document, destination: Document, operation: Move) -> None:
    """Move the call into another function or expression. The caller has made sure that both serve one pipeline."""
    call, anchor = source.call(operation.call), destination.call(operation.to)
    for document, node in ((source, call), (destination, anchor)):
        if document.conditions(node) or isinstance(document.scope(node), cst.Lambda):
            raise CannotWrite(f"The call {document.where(node)} is made only on a condition.")
    for name in sorted({name for argument in call.args for name in free_names(source, argument)}):
        if _meaning(source, call, name) != _meaning(destination, anchor, name):
            raise CannotWrite(f"The call uses `{name}`, which is not the same {destination.where(anchor)}.")
    upstream, document = (anchor, destination) if operation.is_ahead else (call, source)
    variable = _assigned_from(document, Chain(document, upstream).top)
    if variable and len(_later_reads(document, document.statement(upstream), variable)) > 1:
        raise CannotWrite(f"`{variable}` {document.where(upstream)} is used more than once.")
    _place(destination, operation, _take_out(source, operation))


def _meaning(document: Document, at: cst.CSTNode, name: str) -> object:
    """Return something that is equal for two places only if the name stands for the same at both."""
    imported = library_names(document, at).get(name)
    if imported:
        return imported
    scopes = {binding.scope for binding in document.namespace(at)[name]}
    if name == "self":  # The methods of one class have the same object.
        return {document.parent(scope.node) for scope in scopes if isinstance(scope, FunctionScope)}
    if scopes and all(isinstance(scope, BuiltinScope) for scope in scopes):
        return name
    return scopes or document
