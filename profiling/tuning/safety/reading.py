"""What the source says of a loader's Python code, and of the script's changes to what that code reads."""

import functools
import re
from collections.abc import Sequence

import libcst as cst

from dsource.pipeline.construction import real_name
from dsource.profiling.tuning.safety import disk
from dsource.profiling.tuning.safety.moments import Moment, heading
from dsource.profiling.tuning.safety.reach import LOCKS, Reach, codes_in
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.safety.writes import Touching, Write, is_local, is_self, writes_in
from dsource.profiling.tuning.source.document import last_name, walk
from dsource.profiling.tuning.source.uses import Place, name_of, root_of
from dsource.usercode import Line

_FILLS_ONCE = re.compile(r"\bnot in\b|\bis None\b|\bnot\b")
_RANDOM = re.compile(r"rand|shuffle|perm|rng|choice")


class Reading:
    """The source shows the branches and the epochs that have not run."""

    def __init__(self, reach: Reach, surroundings: Surroundings) -> None:
        self._reach, self._around = reach, surroundings

    @functools.cached_property
    def first_lines(self) -> frozenset[Line]:
        codes = [code for function in self._reach.functions for code in codes_in(function.__code__)]
        return frozenset(Line(real_name(code.co_filename), code.co_firstlineno) for code in codes)

    @functools.cached_property
    def functions(self) -> list[Place]:
        found = []
        for document in self._around.project.documents([""], {line.file for line in self.first_lines}):
            for node in walk(document.module):
                place = Place(document, node)
                is_function = isinstance(node, cst.FunctionDef | cst.Lambda)
                if is_function and any(Line(document.file, number) in self.first_lines for number in heading(place)):
                    found.append(place)
        nodes = {place.node for place in found}
        return [place for place in found if nodes.isdisjoint(place.document.ancestors(place.node))]

    def is_own_line(self, line: Line | None) -> bool:
        spans = [(each.document.file, each.document.lines_of(each.node)) for each in self.functions]
        return line is not None and any(file == real_name(line.file) and line.number in span for file, span in spans)

    @functools.cached_property
    def _touches(self) -> Touching:
        return Touching(self._reach, self._around.values)

    @functools.cached_property
    def own_writes(self) -> list[Write]:
        """What the code's source changes outside its own variables, also on branches that the probe did not take."""
        found = []
        for function in self.functions:
            for write in writes_in(function):
                root = write.target.at(root_of(write.target.node))
                is_new_object = is_self(root) and name_of(function) == "__init__"
                is_outside = isinstance(root.node, cst.Name) and (is_self(root) or not is_local(root))
                if is_outside and not is_new_object and self._touches(write):
                    found.append(write)
        return found

    def mentions(self, name: str | re.Pattern[str], places: Sequence[Place] | None = None) -> list[Place]:
        pattern = re.compile(re.escape(name)) if isinstance(name, str) else name
        found = []
        for place in self.functions if places is None else places:
            for node in walk(place.node):
                is_mention = isinstance(node, cst.Name | cst.Attribute) and pattern.fullmatch(last_name(node) or "")
                is_label = getattr(place.document.parent(node), "attr", None) is node if is_mention else False
                if is_mention and not is_label:
                    found.append(place.at(node))
        return found

    def is_only_counted(self, name: str) -> bool:
        """Return whether the code only adds numbers to it, so that no example can depend on it."""
        mentions = self._uses_of(name)
        return bool(mentions) and all(map(_is_counting, mentions))

    def is_only_added_to(self, name: str) -> bool:
        """The same, for a count or for a list that the code only appends to."""
        mentions = self._uses_of(name)
        return bool(mentions) and all(_is_counting(use) or last_name(use.parent) == "append" for use in mentions)

    def _uses_of(self, name: str) -> list[Place]:
        return [use for use in self.mentions(name) if not isinstance(use.parent, cst.NameItem)]

    def is_on_another_condition(self, write: Write) -> bool:
        """Return whether it, or the call of its function, is under a test that is not of kept state as a memo's is."""
        function = write.target.function
        places = [write.target, *(self.mentions(name_of(function)) if function else ())]
        conditions = [each for place in places for each in place.document.conditions(place.node)]
        tested = {last_name(node) for each in conditions if isinstance(each, cst.If) for node in walk(each.test)}
        return bool(tested) and tested.isdisjoint(each.name for each in self.own_writes)

    def redraws(self, write: Write) -> bool:
        statement = write.target.around(cst.BaseSmallStatement) or write.target
        return bool(_RANDOM.search(statement.document.code(statement.node)))

    def is_always_locked(self, name: str) -> bool:
        """Return whether each function that uses it does so within one `with` block of a lock."""
        locks = {held.name for held in self._reach.held.values() if isinstance(held.value, LOCKS)}
        blocks = {use.around(cst.With) for use in self.mentions(name)}
        items = [getattr(block and block.node, "items", ()) for block in blocks]
        return len(blocks) == 1 and any(last_name(item.item) in locks for item in items[0])

    def fills_once(self, write: Write) -> bool:
        """Return whether it is the one write under a test such as `if key not in self.cache`."""
        condition = write.target.around(cst.If)
        if condition is None or write.accumulates or not isinstance(condition.node, cst.If):
            return False
        test = condition.document.code(condition.node.test)
        is_alone = sum(other.target.around(cst.If) == condition for other in self.own_writes) == 1
        return is_alone and write.name in test and bool(_FILLS_ONCE.search(test))

    def reads_elsewhere(self, name: str, least: Moment) -> list[Place]:
        modules = [Place(document, document.module) for document in self._around.project.documents([name])]
        reads = [use for use in self.mentions(name, modules) if use.document.is_read(use.node)]
        reads = [use for use in reads if not self.is_own_line(use.source_line)]
        return [use for use in reads if self._around.moments.of(use, self.first_lines) >= least]

    @functools.cached_property
    def scripts_writes(self) -> list[tuple[Write, Moment]]:
        """The statements that change what the code reads, with the most frequent first."""
        found = []
        for document in self._around.project.documents(self._touches.names if self._reach.held else ()):
            for write in filter(self._touches, writes_in(Place(document, document.module))):
                moment = self._around.moments.of(write.target, self.first_lines)
                if moment:
                    found.append((write, moment))
        return sorted(found, key=lambda pair: -pair[1])

    @functools.cached_property
    def file_writes(self) -> list[tuple[disk.FileWrite, Moment]]:
        found = []
        for document in self._around.project.documents(disk.WRITING_WORDS):
            for write in disk.file_writes_in(Place(document, document.module), self._around.values):
                found.append((write, self._around.moments.of(write.call, self.first_lines)))
        return found


def _is_counting(use: Place) -> bool:
    return isinstance(use.parent, cst.AugAssign) and use.parent.target is use.node
