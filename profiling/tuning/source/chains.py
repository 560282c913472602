"""Chains of method calls, such as `ds.map(decode).batch(32)`, and adding calls to them in their own layout."""

import re
from dataclasses import dataclass, field

import libcst as cst

from dsource.profiling.tuning.source.arguments import append_keyword
from dsource.profiling.tuning.source.document import Document, assignment, dotted, last_name, leading_lines, walk
from dsource.profiling.tuning.source.names import all_names, bound_names, localized, unused_name
from dsource.profiling.tuning.source.operations import Anchor, CannotWrite, Insert

# The methods that could make one epoch differ from the next, or mind what comes before them.
_STAGES = ("map", "shuffle", "repeat", "take", "skip", "filter", "interleave", "flat_map", "apply", "shard")
_OWN_ATTRIBUTES = ("class_names", "file_paths")  # that Keras' loaders set on the Dataset which they return


@dataclass
class Link:
    """One `.method(...)`, with the comments above it and the one at the end of its line."""

    call: cst.Call
    above: list[cst.EmptyLine] = field(default_factory=list)
    ending: cst.TrailingWhitespace = field(default_factory=cst.TrailingWhitespace)
    gap: cst.BaseParenthesizableWhitespace = field(default_factory=lambda: cst.SimpleWhitespace(""))  # before the dot

    @property
    def starts_line(self) -> bool:
        return not isinstance(self.gap, cst.SimpleWhitespace) or "\\" in self.gap.value

    @property
    def comments(self) -> list[cst.Comment]:
        return _comments_in([*self.above, self.ending])


class Chain:
    """The whole chain that a call is part of. Change `links`, then `write` it."""

    def __init__(self, document: Document, call: cst.CSTNode) -> None:
        self.document = document
        top = call
        while not getattr(top, "lpar", ()) and _method_called_on(document, top):
            top = document.parent(document.parent(top))
        assert isinstance(top, cst.BaseExpression)
        self.top = top
        self.links: list[Link] = []
        node = top
        ending = _ending_of(top.rpar[0].whitespace_before) if top.rpar else cst.TrailingWhitespace()
        while isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and (node is top or not node.lpar):
            gap = node.func.dot.whitespace_before
            self.links.insert(0, Link(node, list(getattr(gap, "empty_lines", ())), ending, gap))
            node, ending = node.func.value, _ending_of(gap)
        self.root, self._root_ending = node, ending

    def index(self, call: cst.CSTNode) -> int:
        """Return the call's place among the links. The root's is -1."""
        return next((index for index, link in enumerate(self.links) if link.call is call), -1)

    def insert(self, index: int, links: list[Link]) -> None:
        """Add links, each on a line of its own if their neighbour is."""
        neighbours = self.links[index : index + 1] or self.links[index - 1 : index]
        for link in links:
            link.gap = cst.SimpleWhitespace("")
            if neighbours and neighbours[0].starts_line:
                link.gap = neighbours[0].gap
        self.links[index:index] = links

    def write(self) -> None:
        """Put the chain in the document. Comments that have no place in it go above its statement."""
        homeless: list[cst.Comment] = []
        node, ending = self.root, self._root_ending
        if node is self.top:
            node = node.with_changes(lpar=(), rpar=())
        for link in self.links:
            gap = link.gap
            if isinstance(gap, cst.ParenthesizedWhitespace):
                gap = gap.with_changes(first_line=ending, empty_lines=link.above)
            else:
                homeless += _comments_in([ending, *link.above])
            method = link.call.func.with_changes(value=node, dot=cst.Dot(whitespace_before=gap))
            node, ending = link.call.with_changes(func=method, lpar=(), rpar=()), link.ending
        closing = list(self.top.rpar)
        if closing and isinstance(closing[0].whitespace_before, cst.ParenthesizedWhitespace):
            closing[0] = cst.RightParen(closing[0].whitespace_before.with_changes(first_line=ending))
        elif ending.comment:
            homeless.append(ending.comment)
        if homeless:
            statement = self.document.statement(self.top)
            lines = [*leading_lines(statement), *(cst.EmptyLine(comment=comment) for comment in homeless)]
            self.document.replace(statement, statement.with_changes(leading_lines=lines))
        self.document.replace(self.top, node.with_changes(lpar=self.top.lpar, rpar=closing))


def _comments_in(lines: list[cst.EmptyLine | cst.TrailingWhitespace]) -> list[cst.Comment]:
    return [line.comment for line in lines if line.comment]


def _method_called_on(document: Document, node: cst.CSTNode) -> bool:
    method = document.parent(node)
    return isinstance(method, cst.Attribute) and getattr(document.parent(method), "func", None) is method


def _ending_of(gap: cst.BaseParenthesizableWhitespace) -> cst.TrailingWhitespace:
    return getattr(gap, "first_line", cst.TrailingWhitespace())


def parse_links(code: str) -> list[Link]:
    node, links = cst.parse_expression(f"data{code}"), list[Link]()
    while isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        links.insert(0, Link(node))
        node = node.func.value
    return links


def reassignment(variable: str, links: list[Link]) -> cst.SimpleStatementLine:
    """Return `variable = variable.method(...)`, with the links' comments above it."""
    value = cst.parse_expression(variable)
    for link in links:
        value = link.call.with_changes(func=link.call.func.with_changes(value=value, dot=cst.Dot()), lpar=(), rpar=())
    target = cst.parse_expression(variable)
    assert isinstance(target, cst.BaseAssignTargetExpression)
    above = [cst.EmptyLine(comment=comment) for link in links for comment in link.comments]
    return cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(target)], value)], leading_lines=above)


def insert(document: Document, operation: Insert) -> None:
    code = _prepared_code(document, operation)
    links = parse_links(code)
    call = document.call(operation.call)
    chain = Chain(document, call)
    index = chain.index(call) + (not operation.is_before)
    if index < 0:
        raise CannotWrite(f"The call {document.where(call)} is not written as a method, so nothing can go before it.")
    document.mark(operation.key, links[-1].call)
    variable, last_use = None, None
    if index == len(chain.links):
        variable = _variable_for(document, chain)
    if variable:
        last_use = _last_use_as_it_was(document, document.statement(call), variable)
        # In a statement of its own, the variable would no longer have the length that is meant.
        is_too_long = _width_of(document, call) + len(code) > document.width and not operation.length_before
        if last_use is None and is_too_long and not any(link.starts_line for link in chain.links):
            last_use = document.statement(call)
    if variable and last_use:
        document.replace(last_use, last_use, reassignment(variable, links))
    else:
        chain.insert(index, links)
        chain.write()


def _prepared_code(document: Document, operation: Insert) -> str:
    """Return the code with the file's names and its blanks filled in, after adding what it relies on."""
    code = localized(document, document.call(operation.call), operation.code)
    if operation.setup:
        setup = localized(document, document.call(operation.call), operation.setup)
        call = document.call(operation.call)
        name = unused_name("options", all_names(document.scope(call)))
        code, setup = (re.sub(r"\boptions\b", name, text) for text in (code, setup))
        document.insert_before(document.statement(call), *cst.parse_module(setup + "\n").body)
    if operation.length_before:
        code = code.replace("LENGTH", _length(document, operation))
    if operation.takes:
        code = code.replace("TAKEN", _take(document, document.call(operation.call), *operation.takes))
    return code


def _length(document: Document, operation: Insert) -> str:
    """Return an expression for the length, which is given a name if the data set's own is reused on the way."""
    if not document.holds(operation.length_before):
        raise CannotWrite("The data's length is needed in another file.")
    first, last = document.call(operation.length_before), document.call(operation.call)
    variable = dotted(getattr(first.func, "value", None))
    if variable and Chain(document, first).top is Chain(document, last).top:
        return f"len({variable})"
    statement = document.statement(first)
    if not variable or document.parent(statement) is not document.parent(document.statement(last)):
        raise CannotWrite(f"The data set {document.where(first)} has no name, by which to ask for its length.")
    name = unused_name("length", all_names(document.scope(first)))
    document.insert_before(statement, cst.parse_statement(f"{name} = len({variable})"))
    return name


def _take(document: Document, call: cst.Call, keyword: str, default: str) -> str:
    """Return the code of a keyword's argument, and pass None in its place."""
    for argument in call.args:
        if dotted(argument.keyword) == keyword:
            document.replace(argument.value, cst.Name("None"))
            return document.code(argument.value)
    if any(argument.star or not argument.keyword for argument in call.args[1:]):
        raise CannotWrite(f"The call {document.where(call)} may be given its {keyword} in another way.")
    append_keyword(document, call, keyword, "None")
    return default


def _variable_for(document: Document, chain: Chain) -> str | None:
    """Return the variable to which the chain's result is assigned, if it is."""
    user = document.parent(chain.top)
    is_unpacked = isinstance(user, cst.Assign) and isinstance(user.targets[0].target, cst.Tuple | cst.List)
    if is_unpacked or isinstance(user, cst.Subscript | cst.Attribute | cst.Expr):
        raise CannotWrite(f"The call {document.where(chain.top)} does not return just the data set.")
    variable, value = assignment(document.parent(user)) or (None, None)
    if value is chain.top:
        return variable
    return None


def _last_use_as_it_was(document: Document, statement: cst.BaseStatement, variable: str) -> cst.BaseStatement | None:
    """Return the last later statement that reads an attribute which a new stage would not pass on."""
    body, index = document.siblings(statement)
    found, is_in_use = None, False
    for later in body[index + 1 :]:
        uses = [last_name(document.parent(read)) in _OWN_ATTRIBUTES for read in document.reads(variable, later)]
        is_in_use |= not all(uses)
        if any(uses) and is_in_use:
            raise CannotWrite(f"The code {document.where(later)} reads an attribute that a new stage would not have.")
        if any(uses):
            found = later
        if variable in bound_names(document, later):
            break
    return found


def _width_of(document: Document, node: cst.CSTNode) -> int:
    """Return the width of the last line of the node's statement, without a comment."""
    small = next(outer for outer in document.ancestors(node) if isinstance(outer, cst.BaseSmallStatement))
    return document.indentation(node) + len(document.code(small).splitlines()[-1])


def refuse_unrun_stages(
    document: Document, calls: list[cst.Call], ran: tuple[Anchor, ...], until: cst.Call | None = None
) -> None:
    """Raise if the functions of these calls add a stage on a condition that did not hold, before the call `until`."""
    seen = set(document.calls(ran))
    for scope in dict.fromkeys(map(document.scope, calls)):
        variables = set()
        for call in calls:
            chain = Chain(document, call)
            variables |= {dotted(chain.root), *bound_names(document, document.parent(chain.top))}
        limit = until and Chain(document, until).top
        own_conditions = set(document.conditions(until)) if until else set()
        for node in walk(scope, nested=False):
            if node is limit:
                break
            if not isinstance(node, cst.Call) or node in seen or not set(document.conditions(node)) - own_conditions:
                continue
            inputs = {dotted(argument.value) for argument in node.args}
            assigned = set(bound_names(document, document.parent(node)))
            is_stage = last_name(node.func) in _STAGES and dotted(Chain(document, node).root) in variables - {None}
            if is_stage or inputs & assigned & variables:
                name = last_name(node.func)
                raise CannotWrite(f"The `{name}` {document.where(node)} did not run, and may in another run.")
