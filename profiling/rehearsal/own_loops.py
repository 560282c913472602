"""Following the loops in the user's own code, as the listener of the `hooks`."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

from dsource.nest import Element
from dsource.profiling.rehearsal.evaluation import reads_loader
from dsource.profiling.rehearsal.hooks import Site, holds
from dsource.profiling.rehearsal.iterables import Rank
from dsource.profiling.rehearsal.parts import Kind
from dsource.profiling.rehearsal.record import Block, Distance, Limit, Loop, loops_in
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.taps import Tap
from dsource.usercode import Line, frames_from

_REMEMBERED_ITERATORS = 8
# A loop whose rounds are this quick does not train, and the hooks would slow it noticeably.
_TRIVIAL_ROUND = 0.00005
_FIRST_ROUNDS = 4


class OwnLoops:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self.plain_sites: set[Site] = set()
        self.is_watching = rehearsal.is_watching
        self.is_due = rehearsal.is_due
        self.leave_block = rehearsal.leave_block
        self._rehearsal, self._timeline = rehearsal, rehearsal.timeline
        self._iterators: collections.OrderedDict[int, Tap] = collections.OrderedDict()
        self._looked_at: dict[Hashable, tuple[bool, bool]] = {}

    def watch_again(self, lines: Iterable[Line]) -> None:
        """Take back that the loops around these lines are of no interest, since a step has been seen there."""
        for line in lines:
            self.plain_sites -= {site for site in self.plain_sites if holds(site, line)}

    def enter_loop(self, site: Site, frame: FrameType) -> Loop | None:
        rehearsal = self._rehearsal
        kinds = (rehearsal.parts.kind_of(each.f_code) for each in frames_from(frame))
        if any(kind & (Kind.FORWARD | Kind.COMPILING) for kind in kinds):  # It is part of a model, and never cut.
            self.plain_sites.add(site)
            return None
        loop = rehearsal.open_loop(site, "user")
        key = loop.key, len(rehearsal.facts)
        if key not in self._looked_at:
            self._looked_at[key] = rehearsal.roles.look_at_loop(frame)
        loop.calls_model, calls_step = self._looked_at[key]
        if calls_step:
            rehearsal.note_training(loop, is_stepping=False).is_traced = True
        return loop

    def leave_loop(self, loop: Loop | None, error: BaseException | None) -> bool:
        if loop is None:
            return False
        inner = [each for round in loop.rounds[:_FIRST_ROUNDS] for each in loops_in(round)]
        if loop.rounds and not any(map(_is_of_interest, (loop, *inner))):
            self.plain_sites.add(loop.site)  # type: ignore[arg-type]
        return self._rehearsal.close_loop(loop, error)

    def iterate(self, site: Site, items: Iterable[Element]) -> Iterable[Element]:
        loop = self._timeline.loop
        if loop is None or loop.site != site or loop.rounds:
            return items
        return self._rounds(loop, Tap(items))

    def collect(self, site: Site, items: Iterable[Element], frame: FrameType) -> Iterable[Element]:
        loop = self.enter_loop(site, frame)
        if loop is None:
            return items

        def rounds(tap: Tap) -> Iterator[Element]:
            try:
                yield from self._rounds(loop, tap)
            finally:
                self.leave_loop(loop, None)

        return rounds(Tap(items))

    def goes_on(self, site: Site) -> bool:
        loop = self._open_loop_at(site)
        if loop is None:
            return True
        if not loop.taps:  # It lets a trial take rounds.
            loop.taps.append(Tap(itertools.repeat(None)))
        if not self._rehearsal.next_round(loop):
            return False
        next(loop.taps[0])
        return True

    def fetch_next(self, iterator: Any) -> Element:
        tap = self._iterators.get(id(iterator))
        if tap is None:
            if not isinstance(iterator, Iterator):
                return next(iterator)
            tap = Tap(iterator, iterator)
            if tap.origin is None:
                return next(iterator)
            # One that is made for a look at the data must end when the script drops it, and its workers with it.
            if self._timeline.loop or tap.origin.rank < Rank.LOADER:
                self._remember(iterator, tap)
        return self._rehearsal.fetch(tap, self._timeline.loop)

    def note_distance(self, site: Site, loop_site: Site, left: float) -> None:
        loop = self._open_loop_at(loop_site)
        if loop and not (loop.rounds and loop.rounds[-1].is_trial):
            distance = Distance(left, len(loop.rounds), self._timeline.clock())
            loop.limits.setdefault(site, Limit(distance, distance)).latest = distance

    def note_branch(self, site: Site, is_taken: bool) -> None:
        if loop := self._timeline.loop:
            loop.branches[site] = is_taken or loop.branches.get(site, False)

    def enter_block(self, site: Site) -> Block:
        block = Block(site)
        self._rehearsal.enter_block(block)
        return block

    def _rounds(self, loop: Loop, tap: Tap) -> Iterator[Element]:
        rehearsal, count = self._rehearsal, functools.partial(tap.find_length, self._rehearsal.sources)
        loop.length = tap.length
        try:
            while rehearsal.next_round(loop, count):
                if loop.uncounted and loop.rounds[-2].own_seconds < _TRIVIAL_ROUND and not tap.is_data:
                    yield from tap.rest()
                    return
                try:
                    item = rehearsal.fetch(tap, loop)
                except StopIteration:
                    if loop.is_open and not loop.uncounted:
                        loop.length = tap.count
                        self._timeline.run_out(loop)
                    return
                yield item
        finally:
            tap.close()

    def _open_loop_at(self, site: Site) -> Loop | None:
        return next(
            (node for node in reversed(self._timeline.open) if isinstance(node, Loop) and node.site == site), None
        )

    def _remember(self, iterator: object, tap: Tap) -> None:
        self._iterators[id(iterator)] = tap  # The tap keeps the iterator, and so its id, alive.
        if len(self._iterators) > _REMEMBERED_ITERATORS:
            self._iterators.popitem(last=False)[1].close()


def _is_of_interest(loop: Loop) -> bool:
    return loop.trains or loop.is_evaluation or loop.calls_model or reads_loader(loop)
