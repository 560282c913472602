"""When a place in the user's code runs, as far as its source tells: outside training, between epochs, or any time."""

import enum
import re

import libcst as cst

from dsource.pipeline.construction import real_name
from dsource.profiling.tuning.safety.writes import UNKNOWN, Values, is_self
from dsource.profiling.tuning.source.document import dotted, last_name, walk
from dsource.profiling.tuning.source.operations import Call, CannotWrite
from dsource.profiling.tuning.source.uses import Place, Project, name_of
from dsource.usercode import Line

_LOOPS = (cst.For, cst.While)
_COMMON_METHODS = frozenset({"get", "read", "items", "keys", "values", "load", "__getitem__"})
_TRAINS_EPOCHS = re.compile(r"fit|train$|optimize")
# Trainers call these before the first step or after the last.
_OUTSIDE_TRAINING = re.compile(
    r"setup|prepare_data|teardown|configure_\w+|\w+_dataloader|on_(fit|train)_(begin|start|end)"
)


class Moment(enum.IntEnum):
    NEVER = 0  # before training, or not at all
    AFTER = 1  # the training that was rehearsed, when the data may be read again
    BETWEEN_EPOCHS = 2
    ANY_STEP = 3


class Moments:
    """`training` is the line of the `fit` or of the loop over the batches. Without one, the training is unknown."""

    def __init__(self, project: Project, training: Line | None, values: Values) -> None:
        self._project, self._values = project, values
        self._statement: Place | None = None
        self._training: list[Place] = []  # that statement, and the calls that lead to it
        if training:
            self._statement = self._statement_at(training)
        if self._statement:
            self._training = [self._statement]
        for place in self._training:
            callers = self._uses(place.function) if place.function else []
            self._training += [caller for caller in callers if caller not in self._training]

    def of(
        self, place: Place, own_lines: frozenset[Line] = frozenset(), seen: frozenset[Place] = frozenset()
    ) -> Moment:
        """Return how often it may run. `own_lines` start the functions that the loader itself calls."""
        function = place.around(cst.FunctionDef, cst.Lambda)
        moment = self._within_function(place, function)
        if function is None or function in seen or moment is Moment.ANY_STEP:
            return moment
        return max(moment, self._of_function(function, own_lines, seen | {function}))

    def repeats_each_epoch(self, call: Call) -> bool:
        """Return whether the call is inside the script's own loop over its epochs."""
        if self._statement is None or self._trains_epochs:
            return False
        loops = (place.around(*_LOOPS) for place in self._training)
        epochs = next(filter(None, loops), None)
        try:
            place = self._project.place_of(call)
        except CannotWrite:
            return False
        if epochs is None:
            return False
        if epochs.node in place.document.ancestors(place.node):
            return True
        # Or it is in a function that the loop calls.
        return any(place.function == each.function != epochs.function for each in self._training)

    @property
    def _trains_epochs(self) -> bool:
        """Whether the training statement is a call such as `fit`, which goes through whole epochs."""
        if self._statement is None or isinstance(self._statement.node, _LOOPS):
            return False
        calls = [node for node in walk(self._statement.node) if isinstance(node, cst.Call)]
        return any(_TRAINS_EPOCHS.match(last_name(call.func) or "") for call in calls)

    def _statement_at(self, line: Line) -> Place | None:
        try:
            place = self._project.place_of(Call(real_name(line.file), line.number, ""))
        except CannotWrite:
            return None
        return place.around(cst.BaseStatement)

    def _within_function(self, place: Place, function: Place | None) -> Moment:
        document = place.document
        training = [each for each in self._training if each.document is document and each.function == function]
        moment = Moment.AFTER if any(each.line < place.line for each in training) else Moment.NEVER
        for outer in document.ancestors(place.node):
            if function and outer is function.node:
                break
            if not isinstance(outer, _LOOPS):
                continue
            if self._is_loop_over_steps(outer):
                return Moment.ANY_STEP
            header = document.code(outer.test if isinstance(outer, cst.While) else outer.target)
            holds_training = any(outer in document.ancestors(each.node) for each in training)
            if holds_training or (self._statement is None and "epoch" in header.lower()):
                moment = Moment.BETWEEN_EPOCHS
            elif moment and self._is_yet_to_train:  # An outer loop goes over the epochs, and an inner over the steps.
                moment = Moment(min(moment + 1, Moment.ANY_STEP))
        return moment

    @property
    def _is_yet_to_train(self) -> bool:
        return self._statement is not None and "optimize(" in self._statement.document.code(self._statement.node)

    def _is_loop_over_steps(self, loop: cst.CSTNode) -> bool:
        if self._statement is None or self._trains_epochs:
            return False
        if isinstance(self._statement.node, _LOOPS):
            return loop is self._statement.node
        # The batch comes from `next`, so the nearest loop around that makes the steps.
        nearest = next(filter(None, (place.around(*_LOOPS) for place in self._training)), None)
        return nearest is not None and loop is nearest.node

    def _of_function(self, function: Place, own_lines: frozenset[Line], seen: frozenset[Place]) -> Moment:
        name, uses = name_of(function), self._uses(function)
        is_loaders_own = any(
            real_name(file) == function.document.file and line in heading(function) for file, line in own_lines
        )
        moments = [Moment.NEVER]
        for use in uses:
            if use.call or name == "__init__":
                moments.append(self.of(use, own_lines, seen))
            elif not is_loaders_own:
                moments.append(self._handed_on(use, own_lines, seen))
        owner = function.around(cst.ClassDef, cst.FunctionDef)
        if owner and isinstance(owner.node, cst.ClassDef) and name not in ("", "__init__", "__post_init__"):
            moments.append(self._as_hook(name, owner.node, is_named=bool(uses) or is_loaders_own))
        return max(moments)

    def _handed_on(self, use: Place, own_lines: frozenset[Line], seen: frozenset[Place]) -> Moment:
        """Return when a function runs that is given to other code, such as a callback."""
        keyword = dotted(getattr(use.parent, "keyword", None)) or ""
        if "epoch" in keyword or "epoch" in (last_name(use.node) or ""):
            return Moment.BETWEEN_EPOCHS
        if _OUTSIDE_TRAINING.fullmatch(keyword):
            return Moment.AFTER
        receiver = use.document.parent(use.parent) if isinstance(use.parent, cst.Arg) else None
        called = last_name(getattr(receiver, "func", None)) or ""
        if called.endswith(("map", "apply", "run", "sorted", "spawn", "Fire")):  # These call it at once.
            return self.of(use, own_lines, seen)
        return Moment.ANY_STEP if self._statement else Moment.NEVER

    def _as_hook(self, name: str, owner: cst.ClassDef, *, is_named: bool) -> Moment:
        """Return when a library, or a script that is not at hand, may call a method."""
        if "epoch" in name:
            return Moment.BETWEEN_EPOCHS
        if is_named or _OUTSIDE_TRAINING.fullmatch(name) or name == "get_inputs":
            return Moment.NEVER
        if self._statement is None:
            return Moment.BETWEEN_EPOCHS
        is_for_a_library = any(
            not (last_name(base.value) or "").endswith(("Dataset", "object")) for base in owner.bases
        )
        return Moment.ANY_STEP if is_for_a_library or name == "__call__" else Moment.NEVER

    def _uses(self, function: Place) -> list[Place]:
        if isinstance(function.node, cst.Lambda):
            return [function]
        uses = self._project.uses(function, with_neighbours=False)
        owner = function.around(cst.ClassDef, cst.FunctionDef)
        if owner is None or not isinstance(owner.node, cst.ClassDef) or name_of(function) == "__init__":
            return uses
        return [use for use in uses if self._may_be_of_class(use, name_of(owner))]

    def _may_be_of_class(self, method: Place, name: str) -> bool:
        """A method such as `get` is taken for a dict's or a file's, unless its object is known to be of the class."""
        assert isinstance(method.node, cst.Attribute)
        receiver = method.at(method.node.value)
        value = self._values.of(receiver)
        if value is not UNKNOWN:
            return any(
                kind.__name__ == name
                for kind in (*type(value).__mro__, *(value.__mro__ if isinstance(value, type) else ()))
            )
        return is_self(receiver) or method.node.attr.value not in _COMMON_METHODS


def heading(function: Place) -> range:
    """Return the lines on which Python may say that the function starts."""
    first = function.document.lines_of(function.node).start
    decorators = getattr(function.node, "decorators", ())
    return range(min([first, *(function.document.lines_of(each).start for each in decorators)]), first + 1)
