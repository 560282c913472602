"""The statements in the user's source that change something in memory, and whether a loader's code reads that."""

import re
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst
import numpy as np
from libcst.metadata import FunctionScope, GlobalScope

from dsource.pipeline.construction import real_name
from dsource.profiling.tuning.safety.reach import Reach, attributes_of
from dsource.profiling.tuning.source.arguments import argument_of
from dsource.profiling.tuning.source.document import Document, dotted, last_name, walk
from dsource.profiling.tuning.source.uses import Place, Project, name_of, root_of
from dsource.usercode import Line

_CHANGES_ITS_OBJECT = re.compile(r"pop(left|item)?|setdefault|assign(_\w+)?|scatter_\w+|[a-z]\w*[a-z]_")
# Where the result is used, a method of such a name mostly returns a changed copy.
_CHANGES_IT_IN_A_STATEMENT = re.compile(
    r"append(left)?|extend|insert|remove|clear|update|sort|reverse|rotate|add|discard|fill|put|set_\w+|load_state_dict"
)
_CHANGES_ITS_ARGUMENT = ("shuffle", "copyto", "next", "heappush", "heappop", "readinto", "put", "putmask")
_LONGEST_TRAIL = 4  # of variables and parameters that hand an object on
UNKNOWN: Any = object()


@dataclass(frozen=True)
class Write:
    target: Place  # a variable or an attribute that is assigned to, or the object that is changed
    is_in_place: bool  # the object itself changes
    accumulates: bool  # the new state depends on the old

    @property
    def name(self) -> str:
        node = self.target.node
        while isinstance(node, cst.Subscript):
            node = node.value
        return last_name(node) or ""

    @property
    def code(self) -> str:
        return self.target.document.code(self.target.node)

    @property
    def line(self) -> Line:
        return self.target.source_line


def writes_in(place: Place) -> Iterator[Write]:
    for node in walk(place.node):
        if isinstance(node, cst.Call):
            for changed in _changed_by(node, isinstance(place.document.parent(node), cst.Expr | cst.Lambda)):
                yield Write(place.at(changed), is_in_place=True, accumulates=last_name(node.func) != "readinto")
        for target in _targets_of(node):
            read = {dotted(part) for part in walk(getattr(node, "value", None) or cst.Pass())}
            is_item = isinstance(target, cst.Subscript)
            changed = target.value if isinstance(target, cst.Subscript) else target
            accumulates = isinstance(node, cst.AugAssign) or dotted(changed) in read - {None}
            yield Write(place.at(changed), is_item, accumulates)
            if isinstance(node, cst.AugAssign) and not is_item:
                yield Write(place.at(changed), is_in_place=True, accumulates=True)


def _targets_of(node: cst.CSTNode) -> list[cst.CSTNode]:
    pending: list[cst.CSTNode] = []
    if isinstance(node, cst.Assign):
        pending = [each.target for each in node.targets]
    elif isinstance(node, cst.AnnAssign | cst.AugAssign | cst.For | cst.NamedExpr | cst.Del):
        pending = [node.target]
    for target in pending:
        if isinstance(target, cst.Tuple | cst.List):
            pending += [element.value for element in target.elements]
    return [target for target in pending if not isinstance(target, cst.Tuple | cst.List)]


def _changed_by(call: cst.Call, is_statement: bool) -> Iterator[cst.CSTNode]:
    name = last_name(call.func) or ""
    patterns = [_CHANGES_ITS_OBJECT, _CHANGES_IT_IN_A_STATEMENT] if is_statement else [_CHANGES_ITS_OBJECT]
    is_in_place = any(pattern.fullmatch(name) for pattern in patterns) or argument_of(call, "inplace", None)
    if isinstance(call.func, cst.Attribute) and is_in_place:
        yield call.func.value
    if call.args and name in (*_CHANGES_ITS_ARGUMENT, "setattr"):
        yield call.args[0].value
    if output := argument_of(call, "out", None):
        yield output.value


class Values:
    """What expressions in the source stand for in the running script. `frames` are those of calls that were seen."""

    def __init__(self, project: Project, frames: Sequence[types.FrameType]) -> None:
        self._project, self._frames = project, list(dict.fromkeys(frames))
        self._modules: dict[str, dict[str, Any]] = {}

    def of(self, place: Place) -> object:
        """Return the object that a name with attributes and literal keys has now, or UNKNOWN. No code is run."""
        node = place.node
        if isinstance(node, cst.Name):
            return self._variables(place).get(node.value, UNKNOWN)
        if isinstance(node, cst.Attribute):
            holder = self.of(place.at(node.value))
            return UNKNOWN if holder is UNKNOWN else attributes_of(holder).get(node.attr.value, UNKNOWN)
        if isinstance(node, cst.Subscript):
            holder, key = self.of(place.at(node.value)), getattr(node.slice[0].slice, "value", None)
            if isinstance(holder, dict) and isinstance(key, cst.SimpleString):
                return dict.get(holder, key.evaluated_value, UNKNOWN)
        return UNKNOWN

    def origins(self, variable: Place) -> Iterator[Place]:
        """Yield what is assigned to a variable, what it loops over, or what its function's callers pass for it."""
        for binding in variable.document.bindings(variable.node):
            node = getattr(binding, "node", None)
            if isinstance(node, cst.Param):
                yield from self._arguments_for(variable.at(node))
            elif isinstance(node, cst.Name):
                statement = variable.at(node).around(cst.Assign, cst.AnnAssign, cst.For, cst.CompFor, cst.BaseStatement)
                source = statement and (getattr(statement.node, "value", None) or getattr(statement.node, "iter", None))
                if source:
                    yield variable.at(source)

    def module_of(self, document: Document) -> dict[str, Any]:
        if document.file not in self._modules:
            seen = [frame.f_globals for frame in self._frames if real_name(frame.f_code.co_filename) == document.file]
            loaded = [attributes_of(module) for module in list(sys.modules.values())] if not seen else []
            seen += [each for each in loaded if _is_module_of(each, document.file)]
            self._modules[document.file] = seen[0] if seen else {}
        return self._modules[document.file]

    def _variables(self, name: Place) -> dict[str, Any]:
        scopes = {binding.scope for binding in name.document.bindings(name.node)}
        if all(isinstance(scope, GlobalScope) for scope in scopes):
            return self.module_of(name.document)
        functions = {getattr(scope, "name", None) for scope in scopes if isinstance(scope, FunctionScope)}
        file = name.document.file
        calls = [each for each in self._frames if each.f_code.co_name in functions - {"__init__"}]
        calls = [each for each in calls if real_name(each.f_code.co_filename) == file]
        return calls[0].f_locals if len(calls) == 1 and not is_self(name) else {}

    def _arguments_for(self, parameter: Place) -> Iterator[Place]:
        function, node = parameter.function, parameter.node
        assert isinstance(node, cst.Param)
        if function is None or not isinstance(function.node, cst.FunctionDef):
            return
        listed = [each for each in function.node.params.params if each.name.value not in ("self", "cls")]
        position = listed.index(node) if node in listed else None
        for use in self._project.uses(function, with_neighbours=False):
            argument = use.call and argument_of(use.call, node.name.value, position)
            if argument:
                yield use.at(argument.value)
            elif node.default:
                yield parameter.at(node.default)


def _is_module_of(namespace: dict[str, Any], file: str) -> bool:
    own = namespace.get("__file__")
    return isinstance(own, str) and own.rpartition("/")[2] == file.rpartition("/")[2] and real_name(own) == file


def is_self(name: Place) -> bool:
    return dotted(name.node) in ("self", "cls")


def is_local(name: Place) -> bool:
    """Return whether the name is a variable of the function that it is in."""
    scope = name.document.namespace(name.node)
    is_own = any(binding.scope is scope for binding in name.document.bindings(name.node))
    return is_own and not isinstance(scope, GlobalScope)


class Touching:
    """Tells whether a write changes something within a reach. Where an object cannot be found, its name decides."""

    def __init__(self, reach: Reach, values: Values) -> None:
        self._reach, self._values = reach, values
        held = reach.held.values()
        self._classes = {kind.__name__ for each in held for kind in type(each.value).__mro__}
        self._cells = {each.name for each in held if isinstance(each.value, types.CellType)}
        holders = [each for each in held if not isinstance(each.value, dict | list | tuple | types.FunctionType)]
        self._attributes = {name for each in holders for name in each.parts}
        self.names = {*self._attributes, *(each.name for each in held), *reach.names} - {""}

    def __call__(self, write: Write) -> bool:
        target = write.target
        if write.is_in_place:
            return self._holds(target, _LONGEST_TRAIL)
        if isinstance(target.node, cst.Attribute):
            return self._reads(target.at(target.node.value), target.node.attr.value)
        return self._reads_variable(target)

    def _reads_variable(self, variable: Place) -> bool:
        name = dotted(variable.node)
        for binding in variable.document.bindings(variable.node):
            if isinstance(binding.scope, GlobalScope):
                return name in self._globals(variable.document)
            is_captured = any(access.scope is not binding.scope for access in binding.references)
            if is_captured and name in self._cells:
                return True
        return False

    def _globals(self, document: Document) -> set[str]:
        """Return the names in a file that its own functions read, and those that others take from it."""
        names: set[str] = set()
        for held in self._reach.held.values():
            is_module = isinstance(held.value, types.ModuleType) and _is_module_of(vars(held.value), document.file)
            names |= held.parts.keys() if is_module else set()
        for function in self._reach.functions:
            if real_name(function.__code__.co_filename) == document.file:
                names |= self._reach.held[id(function.__globals__)].parts.keys()
        return names

    def _reads(self, holder: Place, name: str) -> bool:
        value = self._values.of(holder)
        if isinstance(value, types.ModuleType) and id(vars(value)) in self._reach.held:
            return name in self._reach.held[id(vars(value))].parts or self._reach.reads(value, name)
        if value is not UNKNOWN:
            return self._reach.reads(value, name)
        if is_self(holder) and self._is_of_a_reached_class(holder):
            return name in self._attributes | self._reach.names
        sources = " ".join(origin.document.code(origin.node) for origin in self._values.origins(holder))
        is_a_weight = "parameters()" in sources  # Its `data` is not that of a data set.
        return name in self._attributes and not is_self(holder) and not is_a_weight

    def _holds(self, place: Place, trail: int) -> bool:
        value, node = self._values.of(place), place.node
        if value is not UNKNOWN:
            is_held = id(value) in self._reach.held or id(value) in self._reach.generators
            is_view = isinstance(value, np.ndarray) and id(value.base) in self._reach.held
            return (is_held or is_view) and not isinstance(value, types.ModuleType)
        if isinstance(node, cst.Subscript):
            return self._holds(place.at(node.value), trail)
        if is_self(place):
            return self._is_of_a_reached_class(place)
        if isinstance(node, cst.Attribute) and self._reads(place.at(node.value), node.attr.value):
            return True
        if isinstance(node, cst.Attribute) and node.attr.value in ("loc", "iloc", "at", "iat", "data", "dataset"):
            return node.attr.value == "dataset" or self._holds(place.at(node.value), trail)
        if not trail:
            return False
        if isinstance(node, cst.Attribute):
            return any(self._holds(origin, trail - 1) for origin in self._assigned_to(place))
        # An item that is taken out is mostly a copy, as a batch is.
        origins = [origin for origin in self._values.origins(place) if dotted(origin.node)]
        return any(self._holds(origin, trail - 1) for origin in origins)

    def _assigned_to(self, attribute: Place) -> Iterator[Place]:
        """Yield what the class assigns to `self.name`, as a callback does with the labels that it is given."""
        owner = attribute.around(cst.ClassDef)
        if owner and is_self(attribute.at(root_of(attribute.node))):
            for node in walk(owner.node):
                if isinstance(node, cst.Assign) and dotted(node.targets[0].target) == dotted(attribute.node):
                    yield attribute.at(node.value)

    def _is_of_a_reached_class(self, place: Place) -> bool:
        owner = place.around(cst.ClassDef)
        return owner is not None and name_of(owner) in self._classes
