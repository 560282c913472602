"""Deciding whether a fix can be written into the user's code, and making the patch of those that were kept."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from dsource.pipeline.construction import Made
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.safety.watch import Watch
from dsource.profiling.tuning.source import operations as ops
from dsource.profiling.tuning.source.callers import Callers
from dsource.profiling.tuning.source.configuration import Configuration
from dsource.profiling.tuning.source.draft import Draft, Sources
from dsource.profiling.tuning.source.operations import AlsoSet, Call, CannotWrite, Operation
from dsource.profiling.tuning.source.patch import Patch
from dsource.profiling.tuning.source.uses import Project
from dsource.usercode import Line

# Says what an edit would break elsewhere.
Harm = Callable[[AlsoSet], str | None]


@dataclass(frozen=True, kw_only=True)
class Script:
    """The user's code, as the command has run it."""

    texts: Mapping[str, bytes]  # of the files that ran, by their real paths
    made: list[Made]  # every loader and stage that it has made
    watch: Watch = field(default_factory=Watch)  # of its rehearsal
    arguments: Sequence[str] = ()  # its command line
    folder: Path  # where the command was typed
    load_seconds: float
    load_bytes: int  # the memory that loading it took
    # Starts a process that loads the target from these texts, and calls `proof.serve`. None in a running notebook.
    start: Callable[[Mapping[str, bytes]], contextlib.AbstractContextManager[Connection]] | None


class Patcher:
    def __init__(self, script: Script, training: Line | None = None) -> None:
        """`training` is the line of the script's `fit`, or of its loop over the batches."""
        self.script, self.made = script, script.made
        self._sources = Sources(script.texts)
        callers = [caller for made in script.made for caller in made.callers]
        project = Project(self._sources, [*script.texts, *(caller.file for caller in callers)])
        self.surroundings = Surroundings(project, script.watch, training, [each.frame for each in callers])
        self._callers = Callers(project, script.made)
        self._configuration = Configuration(script.watch.configurations, script.arguments)
        self._drafts: dict[tuple[Operation, ...], Draft] = {}

    def obstacle(self, earlier: Sequence[Operation], new: Sequence[Operation], harm_to_others: Harm) -> str | None:
        """Return why the new operations cannot follow the earlier ones, or None if they can.

        `harm_to_others` is asked once all the pipelines that the edited lines serve are in `made`.
        """
        also_set: dict[Call | None, str] = {}
        try:
            for count, operation in enumerate(new, 1):
                self._require_known_callers(operation)
                also_set |= self._draft((*earlier, *new[:count])).also_set
            for call in filter(None, also_set):
                self._callers.require_ran(call)
        except CannotWrite as error:
            return str(error)
        return harm_to_others(also_set)

    def patch(self, operations: Iterable[Operation]) -> Patch:
        return self._draft(tuple(operations)).patch()

    def _draft(self, operations: tuple[Operation, ...]) -> Draft:
        if not operations:
            return Draft(self._sources, self._calls_that_ran, self._callers.require_one_use, self._configuration)
        if operations not in self._drafts:
            draft = self._draft(operations[:-1]).copy()
            draft.carry_out(operations[-1])
            self._drafts[operations] = draft
        return self._drafts[operations]

    def _calls_that_ran(self) -> list[Call]:
        return list(
            {Call(each.file, each.line, "", each.end) for made in self.made for each in made.callers if each.end}
        )

    def _require_known_callers(self, operation: Operation) -> None:
        call = operation.call
        if not isinstance(call, Call) or operation.suits_any_pipeline:
            return
        if operation.needs_one_use:
            self._callers.require_one_use(call)
        elif not (type(operation) is ops.SetArguments and self._callers.is_same_for_all(call)):
            self._callers.require_all_ran(call)
