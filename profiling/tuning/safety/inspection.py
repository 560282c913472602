"""Whether a loader's Python code may run on threads, in processes, ahead of training, or only in the first epoch."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dsource.pipeline.construction import real_name
from dsource.profiling.tuning.safety import cures, disk, generators
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.moments import Moment
from dsource.profiling.tuning.safety.probe import Findings, Read, Shared, probe
from dsource.profiling.tuning.safety.reach import Change, Reach
from dsource.profiling.tuning.safety.reading import Reading
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.usercode import Line

_SEEDING = re.compile(r"seed|manual_seed|set_?state|set_rng_state|set_random_seed|seed_everything")
_WHEN = {Moment.AFTER: "after training", Moment.BETWEEN_EPOCHS: "between epochs", Moment.ANY_STEP: "during training"}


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
        self._source = Reading(self.reach, surroundings)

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
            if shared.path == "random" or self._source.reads_elsewhere(shared.name or "random", least):
                reason = f"The run is seeded, and the script draws from `{shared.path}` too, then in no fixed order."
                return Hazard(reason, self.line_of(shared), *cures.generator_for_each_example())
        return None

    def while_changed(self, least: Moment) -> Hazard | None:
        """The hazard of missing what the script changes in memory at that moment or more often."""
        for write, moment in self._source.scripts_writes:
            if moment >= least:
                return Hazard(f"The script changes `{write.code}` {_WHEN[moment]}, which this would miss.", write.line)
        explained = {write.name for write, _ in self._source.scripts_writes}
        for change in self._scripts_changes():
            if change.name not in explained and not self._is_changed_in_place(change):
                reason = f"`{change.path}` changed while the script trained, which this would miss."
                return Hazard(reason, self.reach.line_of(change.name))
        return self.while_rewritten(Moment.ANY_STEP)

    @functools.cache  # noqa: B019
    def while_rewritten(self, least: Moment) -> Hazard | None:
        """The hazard of missing what the script changes on disk at that moment or more often."""
        files = {file: cause for file, cause in self._rewritten_files.items() if cause[1] >= least}
        for file in sorted(disk.read_among(files, lambda: self._code.read(1))):
            writer, moment = files[file]
            return Hazard(f"The script rewrites {Path(file).name} {_WHEN[moment]}, which this would miss.", writer)
        # An unknown file counts only against keeping data for later epochs. Most are checkpoints.
        if least >= Moment.BETWEEN_EPOCHS:
            return None
        seen_to_write = {_real(line) for line in self._around.watch.written.values() if line}
        for write, moment in self._source.file_writes:
            is_unknown = not write.patterns and write.call.source_line not in seen_to_write
            if is_unknown and write.may_be_data and moment >= Moment.BETWEEN_EPOCHS:
                reason = "The script writes a file during training, and dsource cannot tell which."
                return Hazard(reason, write.call.source_line)
        return None

    @functools.cached_property
    def _rewritten_files(self) -> dict[str, tuple[Line | None, Moment]]:
        """The files that the script was seen to write in training, or that its source would, with where and when."""
        writes = sorted(self._source.file_writes, key=lambda pair: pair[1])
        moments = {write.call.source_line: moment for write, moment in writes}
        files: dict[str, tuple[Line | None, Moment]] = {}
        for write, moment in writes:
            if moment or self._source.is_own_line(write.call.source_line):
                files |= dict.fromkeys(write.files(), (write.call.source_line, moment))
        for file, writer in self._around.watch.written.items():
            if file not in files and Path(file).is_file():
                files[file] = (writer, (writer and moments.get(_real(writer))) or Moment.ANY_STEP)
        return {file: cause for file, cause in files.items() if not self._source.is_own_line(cause[0])}

    def seeded_draws(self) -> list[Shared]:
        """Return the generators that the code draws from, of those that may have been seeded."""
        # By their paths, since a worker may have made one anew.
        known = generators.global_generators() | {held.path: held.value for held in self.reach.generators.values()}
        watch = self._around.watch
        return [each for each in self.findings.drawn if each.path not in known or watch.may_be_seeded(known[each.path])]

    def line_of(self, shared: Shared) -> Line | None:
        names = [shared.name] if shared.name else ["random", "rand", "randn", "randint", "transform"]
        return next(filter(None, map(self.reach.line_of, names)), None)

    # What the code does itself.

    def _on_threads(self) -> Iterator[Hazard]:
        findings = self.findings
        for handle in findings.handles:
            if not handle.locks_itself and not self._source.is_always_locked(handle.name):
                yield self._sharing(handle, "threads")
        if not findings.handles:
            yield from self._hidden_files("threads")
        yield from self._rewriting()
        seeding = [use for use in self._source.mentions(_SEEDING) if use.call]
        if findings.reseeds or seeding:
            line = seeding[0].source_line if seeding else None
            reason = "The threads would reseed each other's generator."
            yield Hazard(reason, line, *cures.generator_for_each_example())
        changed = [change for change in findings.changes if not change.only_fills or change in self._numbering()]
        for change in changed:
            is_count = change.number is not None and self._source.is_only_counted(change.name)
            if not is_count and change.name not in self._code.harmless:
                reason = f"The threads would overwrite each other's `{change.path}`."
                is_buffer = change not in findings.history and change.number is None
                cure = cures.own_buffer(change.name) if is_buffer else ()
                yield Hazard(reason, self._line_of_change(change), *cure)
        for write in self._source.own_writes:
            if not (self._source.fills_once(write) or self._source.is_only_counted(write.name)):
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
            for use in self._source.reads_elsewhere(change.name, Moment.AFTER) if is_users else ():
                yield Hazard(f"The script would no longer see the changes to `{change.path}`.", use.source_line)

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
            if not self._source.is_only_added_to(change.name) and change.name not in self._code.harmless:
                yield change.path, self._line_of_change(change)
        for held in self.reach.iterators():
            yield held.path, self.reach.line_of(held.name)
        seen = {change.name for change in self.findings.changes}
        for write in self._source.own_writes:
            # What only some calls set, such as a new order at an epoch's end, is there for the later ones.
            is_occasional = write.name not in seen or self._source.redraws(write)
            is_kept = write.accumulates or (is_occasional and self._source.is_on_another_condition(write))
            if is_kept and not self._source.is_only_added_to(write.name):
                yield write.code, write.line

    def _numbering(self) -> list[Change]:
        """Return the tables that gain a number for each example, as a vocabulary does in the order of its words."""
        return [change for change in self.findings.growing if change.number is not None]

    def _is_opened_by_another_loader(self, handle: Shared) -> bool:
        """Return whether a file that each worker opens for itself may by then be open in the script's process."""
        holders = {change.holder for change in self.findings.changes if change.only_fills}
        holders |= {change.holder for change in self._around.watch.changes if change.name == handle.name}
        is_shared = any(sum(key in each.held for each in self._around.watch.before) > 1 for key in holders)
        return is_shared and "getpid" not in self.reach.names

    def _line_of_change(self, change: Change) -> Line | None:
        written = next((write.line for write in self._source.own_writes if write.name == change.name), None)
        return written or self.reach.line_of(change.name)

    # What the script does.

    def _scripts_changes(self) -> list[Change]:
        """Return what changed in the rehearsal, without what the code changes itself."""
        seen = [change for change in self._around.watch.changes if change.holder in self.reach.held]
        seen = [change for change in seen if change.name not in self._code.harmless and not change.is_librarys]
        seen = [change for change in seen if not change.only_fills or self.reach.line_of(change.name)]
        if not seen:
            return []
        own = {change.name for change in self.findings.changes} | {write.name for write in self._source.own_writes}
        return [change for change in seen if change.name not in own]

    def _is_changed_in_place(self, change: Change) -> bool:
        """Return whether a write that was found changes that very object, under another name."""
        with contextlib.suppress(KeyError):
            value = self.reach.held[change.holder].value
            return any(self._around.values.of(write.target) is value for write, _ in self._source.scripts_writes)
        return False


def _real(line: Line) -> Line:
    return Line(real_name(line.file), line.number)
