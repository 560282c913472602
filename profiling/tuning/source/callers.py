"""Whether every pipeline that a line serves is on record.

A function with parameters may build another pipeline for each caller. Those that the script has built can be examined.
Any other caller is never run, so nothing is known of what it builds.
"""

import libcst as cst
from libcst.metadata import FunctionScope

from dsource.pipeline.construction import Made
from dsource.profiling.tuning.source.document import last_name, walk
from dsource.profiling.tuning.source.operations import Call, CannotWrite
from dsource.profiling.tuning.source.uses import Place, Project


class Callers:
    def __init__(self, project: Project, made: list[Made]) -> None:
        self._project, self._made = project, made

    def require_all_ran(self, call: Call) -> None:
        """Raise CannotWrite if some code that did not run would build another pipeline through this call."""
        self._require_callers_ran(self._project.place_of(call).function, set())

    def require_ran(self, call: Call) -> None:
        """Raise CannotWrite unless the call itself has run too."""
        found = self._project.place_of(call)
        if not isinstance(found.node, cst.Call):
            raise CannotWrite(f"dsource cannot tell which call at {found} is `{call.name}`.")
        self._require_use_ran(found.at(found.node.func), set())

    def require_one_use(self, call: Call) -> None:
        """Raise CannotWrite if the function around the call is used in more than one place."""
        function = self._project.place_of(call).function
        uses = self._project.uses(function) if function else []
        if len(uses) > 1:
            raise CannotWrite(f"`{last_name(uses[0].node)}` is used at both {uses[0]} and {uses[1]}.")

    def is_same_for_all(self, call: Call) -> bool:
        """Return whether the call's arguments mention nothing of its function's, so that all callers get the same."""
        found = self._project.place_of(call)
        if not isinstance(found.node, cst.Call):
            return False
        names = [node for argument in found.node.args for node in found.document.free_names(argument)]
        bindings = [binding for name in names for binding in found.document.bindings(name)]
        return not any(isinstance(binding.scope, FunctionScope) for binding in bindings)

    def _require_callers_ran(self, function: Place | None, seen: set[Place]) -> None:
        if function is None or function in seen:
            return
        seen.add(function)
        self._require_callers_ran(function.function, seen)
        assert isinstance(function.node, cst.FunctionDef)
        has_parameters = any(isinstance(node, cst.Param) for node in walk(function.node.params))
        for use in self._project.uses(function) if has_parameters else ():
            self._require_use_ran(use, seen)

    def _require_use_ran(self, use: Place, seen: set[Place]) -> None:
        if not self._has_run(use):
            raise CannotWrite(
                f"`{last_name(use.node)}` is also used at {use}, which did not run, so dsource cannot see what it "
                "builds there."
            )
        self._require_callers_ran(use.function, seen)

    def _has_run(self, use: Place) -> bool:
        """Return whether a loader or a stage was made during that call, or during the statement that hands it on."""
        document = use.document
        statement = use.around(cst.BaseStatement) or use
        for made in self._made:
            for caller in made.callers:
                if caller.file != document.file:
                    continue
                if use.call and caller.end:
                    if caller.end == document.as_typed(use.call).end:
                        return True
                elif caller.line in document.lines_of(statement.node):
                    return True
        return False
