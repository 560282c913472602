"""Whether a loader's Python code may run on threads, in processes, ahead of training, or only in the first epoch."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import libcst as cst

from dsource.pipeline.construction import Caller, real_name
from dsource.profiling.tuning.safety import cures, disk, generators
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.moments import Moment, Moments, heading
from dsource.profiling.tuning.safety.probe import Findings, Read, Shared, probe
from dsource.profiling.tuning.safety.reach import LOCKS, Change, Reach, codes_in
from dsource.profiling.tuning.safety.watch import Watch
from dsource.profiling.tuning.safety.writes import Touching, Values, Write, is_local, is_self, writes_in
from dsource.profiling.tuning.source.document import last_name, walk
from dsource.profiling.tuning.source.draft import Sources
from dsource.profiling.tuning.source.operations import Call
from dsource.profiling.tuning.source.uses import Place, Project, name_of, root_of
from dsource.usercode import Line

_SEEDING = re.compile(r"seed|manual_seed|set_?state|set_rng_state|set_random_seed|seed_everything")
_FILLS_ONCE = re.compile(r"\bnot in\b|\bis None\b|\bnot\b")
_WHEN = {Moment.AFTER: "after training", Moment.BETWEEN_EPOCHS: "between epochs", Moment.ANY_STEP: "during training"}


class Surroundings:
    """The script around the loaders: its source, when its parts run, and what it was seen to do."""

    def __init__(self, project: Project, watch: Watch, training: Line | None, frames: Sequence[FrameType] = ()) -> None:
        self.project, self.watch, self._training = project, watch, training
        self.values = Values(project, [*watch.frames, *frames])

    @classmethod
    def unknown(cls) -> "Surroundings":
        return cls(Project(Sources({}), []), Watch(), None)

    @functools.cached_property
    def moments(self) -> Moments:
        return Moments(self.project, self._training, self.values)

    def repeats_each_epoch(self, callers: Sequence[Caller]) -> bool:
        """Return whether one of these calls is inside the script's loop over its epochs."""
        return any(self.moments.repeats_each_epoch(Call(each.file, each.line, "", each.end)) for each in callers)


@dataclass(frozen=True)
class Code:
    """The Python code that makes a loader's examples."""

    roots: tuple[object, ...]
    read: Read
    probe: Callable[[tuple[object, ...], Read], Findings] = probe
    harmless: frozenset[str] = frozenset()  # names of a library's own state, which it keeps right


class Inspection:
    """Each public method returns the hazard of one way to run the code, or None if that is shown to be safe."""

    def __init__(self, code: Code, surroundings: Surroundings) -> None:
        self._code, self._around = code, surroundings
        self.reach = Reach(code.roots)

    @functools.cached_property
    def findings(self) -> Findings:
        try:
            return self._code.probe(self._code.roots, self._code.read)
        finally:
            self.reach.restore()

    def on_threads(self) -> Hazard | None:
        return next(self._on_threads(), None) or self.while_changed(Moment.ANY_STEP)

    def in_processes(self) -> Hazard | None:
        return next(self._in_processes(), None) or self.while_changed(Moment.ANY_STEP)

    def in_another_order(self) -> Hazard | None:
        """The hazard of making more calls, or fewer, or the same in another order, though one after another."""
        for path, line in self._history():
            return Hazard(f"Each call depends on those before it through `{path}`.", line)
        return None

    def with_other_draws(self) -> Hazard | None:
        """The same hazard, for the draws of a seeded run."""
        for shared in self.seeded_draws():
            reason = f"The run is seeded, and the draws from `{shared.path}` would go to other examples."
            return Hazard(reason, self.line_of(shared), *cures.generator_for_each_example())
        return None

    def beside_the_script(self, least: Moment) -> Hazard | None:
        """The hazard of running on a thread of its own, while the script may draw from the same seeded generator."""
        for shared in self.seeded_draws():
            # Keras draws from Python's own generator whenever it builds a layer.
            if shared.path == "random" or self._reads_elsewhere(shared.name or "random", least):
                reason = f"The run is seeded, and the script draws from `{shared.path}` too, then in no fixed order."
                return Hazard(reason, self.line_of(shared), *cures.generator_for_each_example())
        return None

    def while_changed(self, least: Moment) -> Hazard | None:
        """The hazard of missing what the script changes in memory at that moment or more often."""
        for write, moment in self._scripts_writes:
            if moment >= least:
                return Hazard(f"The script changes `{write.code}` {_WHEN[moment]}, which this would miss.", write.line)
        explained = {write.name for write, _ in self._scripts_writes}
        for change in self._scripts_changes():
            if change.name not in explained and not self._is_changed_in_place(change):
                reason = f"`{change.path}` changed while the script trained, which this would miss."
                return Hazard(reason, self.reach.line_of(change.name))
        return self.while_rewritten(Moment.ANY_STEP)

    @functools.cache  # noqa: B019
    def while_rewritten(self, least: Moment) -> Hazard | None:
        """The hazard of missing what the script changes on disk at that moment or more often."""
        written = self._around.watch.written
        files: dict[str, tuple[Line | None, Moment]] = {}
        untold: list[Line] = []
        timed: dict[Line, Moment] = {}
        for write, moment in self._file_writes:
            line = Line(write.call.document.file, write.call.line)
            timed[line] = moment
            files |= dict.fromkeys(write.files() if moment >= least else (), (line, moment))
            has_run = any(each and _real(each) == line for each in written.values())
            if not (write.patterns or has_run) and write.may_be_data and moment >= Moment.BETWEEN_EPOCHS > least:
                untold.append(line)
        for file, writer in written.items():
            moment = timed.get(_real(writer), Moment.ANY_STEP) if writer else Moment.ANY_STEP
            if file not in files and (moment >= least or moment is Moment.NEVER) and Path(file).is_file():
                files[file] = (writer, moment or Moment.ANY_STEP)
        files = {file: cause for file, cause in files.items() if not self._is_own_line(cause[0])}
        for file in sorted(disk.read_among(files, lambda: self._code.read(1))):
            writer, moment = files[file]
            return Hazard(f"The script rewrites {Path(file).name} {_WHEN[moment]}, which this would miss.", writer)
        for line in untold:
            return Hazard("The script writes a file during training, and dsource cannot tell which.", line)
        return None

    def seeded_draws(self) -> list[Shared]:
        """Return the generators that the code draws from, of those that may have been seeded."""
        known = {id(each): each for each in generators.global_generators().values()}
        known |= {key: held.value for key, held in self.reach.generators.items()}
        watch = self._around.watch
        return [each for each in self.findings.drawn if each.key not in known or watch.may_be_seeded(known[each.key])]

    def line_of(self, shared: Shared) -> Line | None:
        names = [shared.name] if shared.name else ["random", "rand", "randn", "randint", "transform"]
        return next(filter(None, map(self.reach.line_of, names)), None)

    # What the code does itself.

    def _on_threads(self) -> Iterator[Hazard]:
        findings = self.findings
        for handle in findings.handles:
            if not handle.locks_itself and not self._is_always_locked(handle.name):
                yield self._sharing(handle, "threads")
        if not findings.handles:
            yield from self._hidden_files("threads")
        yield from self._rewriting()
        seeding = [use for use in self._mentions(_SEEDING) if use.call]
        if findings.reseeds or seeding:
            line = _line(seeding[0]) if seeding else None
            reason = "The threads would reseed each other's generator."
            yield Hazard(reason, line, *cures.generator_for_each_example())
        changed = [change for change in findings.changes if not change.only_fills or change in self._numbering()]
        for change in changed:
            is_count = change.number is not None and self._is_only_counted(change.name)
            if not is_count and change.name not in self._code.harmless:
                reason = f"The threads would overwrite each other's `{change.path}`."
                is_buffer = change not in findings.history and change.number is None
                yield Hazard(
                    reason, self._line_of_change(change), *(cures.own_buffer(change.name) if is_buffer else ())
                )
        for write in self._own_writes:
            if not (self._fills_once(write) or self._is_only_counted(write.name)):
                yield Hazard(f"The threads would overwrite each other's `{write.code}`.", write.line)
        for shared in self.seeded_draws():
            reason = f"The run is seeded, and the threads would draw from `{shared.path}` in no fixed order."
            yield Hazard(reason, self.line_of(shared), *cures.generator_for_each_example())

    def _in_processes(self) -> Iterator[Hazard]:
        findings = self.findings
        for handle in findings.handles:
            if handle.key in self.reach.handles or self._is_opened_by_another_loader(handle):
                yield self._sharing(handle, "workers")
        if not findings.handles:
            yield from self._hidden_files("workers")
        yield from self._rewriting()
        for path, line in self._history():
            yield Hazard(f"Each worker would change its own copy of `{path}`, which later examples depend on.", line)
        for change in findings.growing:
            if self.reach.line_of(change.name):
                reason = f"Each worker would fill its own copy of `{change.path}`."
                yield Hazard(reason, self._line_of_change(change))
        for change in findings.changes:
            is_users = not change.only_fills and self.reach.line_of(change.name)
            for use in self._reads_elsewhere(change.name, Moment.AFTER) if is_users else ():
                yield Hazard(f"The script would no longer see the changes to `{change.path}`.", _line(use))

    def _sharing(self, handle: Shared, sharers: str) -> Hazard:
        line = self.reach.line_of(handle.name)
        if handle.is_file or handle.locks_itself:
            reason = f"The {sharers} would share the position in the open file `{handle.path}`."
            return Hazard(reason, line, *cures.own_file(handle.name, sharers))
        reason = f"The {sharers} would share `{handle.path}`, whose state dsource cannot see."
        return Hazard(reason, line, may_crash=sharers == "threads")

    def _hidden_files(self, sharers: str) -> Iterator[Hazard]:
        for file in self.findings.moved:
            reason = f"The {sharers} would share the position in the open file {Path(file).name}."
            yield Hazard(reason, self.reach.line_of("lseek"), may_crash=sharers == "threads")

    def _rewriting(self) -> Iterator[Hazard]:
        for file, line in self.findings.rewritten:
            reason = f"The examples would overwrite each other's {Path(file).name}."
            yield Hazard(reason, line, *cures.own_temporary_file(Path(file).suffix))

    def _history(self) -> Iterator[tuple[str, Line | None]]:
        """Yield the state through which an example may depend on those that were read before it."""
        for change in (*self.findings.history, *self._numbering()):
            if not self._is_only_counted(change.name) and change.name not in self._code.harmless:
                yield change.path, self._line_of_change(change)
        for held in self.reach.iterators():
            yield held.path, self.reach.line_of(held.name)
        for write in self._own_writes:
            if write.accumulates and not self._is_only_counted(write.name):
                yield write.code, write.line

    def _numbering(self) -> list[Change]:
        """Return the tables that gain a number for each example, as a vocabulary does in the order of its words."""
        return [change for change in self.findings.growing if change.number is not None]

    def _is_opened_by_another_loader(self, handle: Shared) -> bool:
        """Return whether a file that each worker opens for itself may by then be open in the script's process."""
        holders = {change.holder for change in self.findings.changes if change.only_fills}
        holders |= {change.holder for change in self._around.watch.changes if change.name == handle.name}
        is_checked = "getpid" in self.reach.names
        return not is_checked and any(
            sum(key in each.held for each in self._around.watch.before) > 1 for key in holders
        )

    @functools.cached_property
    def _first_lines(self) -> frozenset[Line]:
        codes = [code for function in self.reach.functions for code in codes_in(function.__code__)]
        return frozenset(Line(real_name(code.co_filename), code.co_firstlineno) for code in codes)

    @functools.cached_property
    def _functions(self) -> list[Place]:
        found = []
        for document in self._around.project.documents([""], {line.file for line in self._first_lines}):
            for node in walk(document.module):
                place = Place(document, node)
                is_function = isinstance(node, cst.FunctionDef | cst.Lambda)
                if is_function and any(Line(document.file, number) in self._first_lines for number in heading(place)):
                    found.append(place)
        nodes = {place.node for place in found}
        return [place for place in found if nodes.isdisjoint(place.document.ancestors(place.node))]

    def _is_own_line(self, line: Line | None) -> bool:
        spans = [(each.document.file, each.document.lines_of(each.node)) for each in self._functions]
        return line is not None and any(file == real_name(line.file) and line.number in span for file, span in spans)

    @functools.cached_property
    def _touches(self) -> Touching:
        return Touching(self.reach, self._around.values)

    @functools.cached_property
    def _own_writes(self) -> list[Write]:
        """What the code's source changes outside its own variables, also on branches that the probe did not take."""
        found = []
        for function in self._functions:
            for write in writes_in(function):
                root = write.target.at(root_of(write.target.node))
                is_new_object = is_self(root) and name_of(function) == "__init__"
                is_outside = isinstance(root.node, cst.Name) and (is_self(root) or not is_local(root))
                if is_outside and not is_new_object and self._touches(write):
                    found.append(write)
        return found

    def _mentions(self, name: str | re.Pattern[str], places: Sequence[Place] | None = None) -> list[Place]:
        pattern = re.compile(re.escape(name)) if isinstance(name, str) else name
        found = []
        for place in self._functions if places is None else places:
            for node in walk(place.node):
                is_mention = isinstance(node, cst.Name | cst.Attribute) and pattern.fullmatch(last_name(node) or "")
                is_label = getattr(place.document.parent(node), "attr", None) is node if is_mention else False
                if is_mention and not is_label:
                    found.append(place.at(node))
        return found

    def _is_only_counted(self, name: str) -> bool:
        """Return whether the code only adds to it, so that no example can depend on it."""
        mentions = [use for use in self._mentions(name) if not isinstance(use.parent, cst.NameItem)]
        counting = [use for use in mentions if isinstance(use.parent, cst.AugAssign) and use.parent.target is use.node]
        return bool(mentions) and mentions == counting

    def _is_always_locked(self, name: str) -> bool:
        """Return whether each function that uses it does so within one `with` block of a lock."""
        locks = {held.name for held in self.reach.held.values() if isinstance(held.value, LOCKS)}
        blocks = {use.around(cst.With) for use in self._mentions(name)}
        items = [getattr(block and block.node, "items", ()) for block in blocks]
        return len(blocks) == 1 and any(last_name(item.item) in locks for item in items[0])

    def _fills_once(self, write: Write) -> bool:
        """Return whether it is the one write under a test such as `if key not in self.cache`."""
        condition = write.target.around(cst.If)
        if condition is None or write.accumulates or not isinstance(condition.node, cst.If):
            return False
        test = condition.document.code(condition.node.test)
        is_alone = sum(other.target.around(cst.If) == condition for other in self._own_writes) == 1
        return is_alone and write.name in test and bool(_FILLS_ONCE.search(test))

    def _line_of_change(self, change: Change) -> Line | None:
        written = next((write.line for write in self._own_writes if write.name == change.name), None)
        return written or self.reach.line_of(change.name)

    def _reads_elsewhere(self, name: str, least: Moment) -> list[Place]:
        modules = [Place(document, document.module) for document in self._around.project.documents([name])]
        reads = [use for use in self._mentions(name, modules) if use.document.is_read(use.node)]
        reads = [use for use in reads if not self._is_own_line(_line(use))]
        return [use for use in reads if self._around.moments.of(use, self._first_lines) >= least]

    # What the script does.

    @functools.cached_property
    def _scripts_writes(self) -> list[tuple[Write, Moment]]:
        """The statements that change what the code reads, with the most frequent first."""
        found = []
        for document in self._around.project.documents(self._touches.names if self.reach.held else ()):
            for write in filter(self._touches, writes_in(Place(document, document.module))):
                moment = self._around.moments.of(write.target, self._first_lines)
                if moment:
                    found.append((write, moment))
        return sorted(found, key=lambda pair: -pair[1])

    def _scripts_changes(self) -> list[Change]:
        """Return what changed in the rehearsal, without what the code changes itself."""
        seen = [change for change in self._around.watch.changes if change.holder in self.reach.held]
        seen = [change for change in seen if change.name not in self._code.harmless and not change.is_librarys]
        seen = [change for change in seen if not change.only_fills or self.reach.line_of(change.name)]
        if not seen:
            return []
        own = {change.name for change in self.findings.changes} | {write.name for write in self._own_writes}
        return [change for change in seen if change.name not in own]

    def _is_changed_in_place(self, change: Change) -> bool:
        """Return whether a write that was found changes that very object, under another name."""
        with contextlib.suppress(KeyError):
            value = self.reach.held[change.holder].value
            return any(self._around.values.of(write.target) is value for write, _ in self._scripts_writes)
        return False

    @functools.cached_property
    def _file_writes(self) -> list[tuple[disk.FileWrite, Moment]]:
        found = []
        for document in self._around.project.documents(disk.WRITING_WORDS):
            for write in disk.file_writes_in(Place(document, document.module), self._around.values):
                found.append((write, self._around.moments.of(write.call, self._first_lines)))
        return found


def _line(place: Place) -> Line:
    return Line(place.document.file, place.line)


def _real(line: Line) -> Line:
    return Line(real_name(line.file), line.number)
