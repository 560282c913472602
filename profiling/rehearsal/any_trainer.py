"""Following a trainer that dsource knows nothing of, by the loaders that it reads and the steps that it takes."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

from dsource.nest import Element
from dsource.profiling.measure.slow_modes import switches_on
from dsource.profiling.rehearsal.endings import Ending
from dsource.profiling.rehearsal.iterables import Rank
from dsource.profiling.rehearsal.parts import Kind, Setting
from dsource.profiling.rehearsal.record import Block, Loop, Round, Sample, Time
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.roles import only_hands_over
from dsource.profiling.rehearsal.steps import Step
from dsource.profiling.rehearsal.taps import LibraryPass, Tap
from dsource.usercode import Line, frames_from, user_frames, user_lines

_WATCHED_ROUNDS = 3
# This many steps in one round, over this long, come from a loop that nothing has told of.
_UNSEEN_LOOP_STEPS, _UNSEEN_LOOP_SECONDS = 8, 1.5
# A trainer may take this many batches ahead before its loop begins.
_READ_AHEAD = 2


class LoaderLoops:
    """A pass over a loader that a library's code has opened is a loop."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal, self._timeline = rehearsal, rehearsal.timeline

    def on_open(self, loader: object, start: Callable[[], Any], is_by_library: bool) -> Iterator[Element]:
        rehearsal = self._rehearsal
        rehearsal.host.before_reading(loader)
        if rehearsal.fetching and threading.get_ident() == rehearsal.thread:
            rehearsal.fetching.opened.append(loader)
        if not is_by_library or rehearsal.claims or not rehearsal.is_watching():
            return start()
        iterator = start()
        return LibraryPass(iterator, functools.partial(self._fetch, Tap(loader, iterator), []))

    def _fetch(self, tap: Tap, loops: list[Loop]) -> Element:
        rehearsal = self._rehearsal
        if not rehearsal.is_watching():
            return next(tap)
        if loops and loops[-1].is_ending:
            raise StopIteration
        if not (loops and loops[-1].is_open):
            holder = self._timeline.open[-1] if self._timeline.open else None
            is_read_in_step = isinstance(holder, Loop) and holder.runner == "loader"  # The first one makes the rounds.
            if is_read_in_step or tap.count > _READ_AHEAD:
                return rehearsal.fetch(tap, self._timeline.loop)
            site = "loader", tap.length, isinstance(holder, Block) and holder.site
            loops.append(rehearsal.open_loop(site, "loader", tap.length))
        loop = loops[-1]
        if rehearsal.next_round(loop, functools.partial(tap.find_length, rehearsal.sources)):
            try:
                return rehearsal.fetch(tap, loop)
            except StopIteration:
                loop.length = tap.count
                self._timeline.run_out(loop)
        tap.close()
        rehearsal.close_loop(loop)
        raise StopIteration


class StepWatcher:
    """A loop in which a step is taken trains. Steps that come in no known loop make one of their own."""

    def __init__(self, rehearsal: Rehearsal, on_lines: Callable[[Iterable[Line]], None]) -> None:
        self._rehearsal, self._timeline, self._on_lines = rehearsal, rehearsal.timeline, on_lines
        self._round: Round | None = None
        self._count, self._first_at = 0, 0.0  # of the steps in that round
        self._kind_of_unseen: bool | None = None  # whether its rounds go from update to update, or between gradients
        self._stepping_blocks: set[Hashable] = set()

    def on_step(self, step: Step) -> None:
        rehearsal = self._rehearsal
        # A MirroredStrategy runs the script's step on a thread for each replica.
        is_replica = type(threading.current_thread()).__module__.startswith("tensorflow")
        if rehearsal.is_over or rehearsal.claims or not (is_replica or self._is_scripts_step()):
            return
        if not is_replica:
            self._follow_unseen_loop(step)
        loop = self._timeline.loop
        block = self._timeline.open[-1] if self._timeline.open else None
        is_known = loop is not None and loop.steps and len(loop.rounds) > _WATCHED_ROUNDS
        if isinstance(block, Block):
            is_known, block.steps = is_known and block.site in self._stepping_blocks, True
            self._stepping_blocks.add(block.site)
        if not is_known and (self._count <= _UNSEEN_LOOP_STEPS or (loop and loop.runner == "steps")):
            self._learn(step, loop, sys._current_frames()[rehearsal.thread])

    def is_making_batch(self, thread: int, frame: FrameType) -> bool | None:
        """Return whether the thread that trains is getting or making a batch now, and None for any other thread."""
        rehearsal = self._rehearsal
        if thread != rehearsal.thread:
            return None
        if rehearsal.fetching:
            return True
        frames = list(frames_from(frame))[::-1]
        sample = Sample(tuple(each.f_code for each in frames), tuple(each.f_lasti for each in frames), 0.0, False)
        if rehearsal.parts.shows(sample, Kind.DATA):
            return True
        # The rest goes by the names in the source, which cannot tell a client's downloads from its uploads.
        positions = (rehearsal.sources.position(each.f_code, each.f_lasti) for each in user_frames(frame))
        is_rare = any(isinstance(node, Block) and node.part != "validation" for node in self._timeline.open)
        if is_rare or any(map(only_hands_over, positions)):
            return False
        loop = next((each for each in reversed(self._timeline.open) if isinstance(each, Loop) and each.trains), None)
        return loop is not None and rehearsal.parts.place_of(sample, Setting(loop)).part == "input"

    def _is_scripts_step(self) -> bool:
        rehearsal = self._rehearsal
        tap = rehearsal.fetching
        if tap and threading.get_ident() == rehearsal.thread and tap.origins[0].rank < Rank.LOADER:
            tap.turn_out_to_train()
            rehearsal.fetching = None
            self._timeline.switch(self._timeline.round.body)
        return rehearsal.is_watching()

    def _follow_unseen_loop(self, step: Step) -> None:
        rehearsal, loop, now = self._rehearsal, self._timeline.loop, self._timeline.clock()
        if loop and loop.runner == "steps":
            if step.is_update == self._kind_of_unseen and not rehearsal.next_round(loop):
                rehearsal.end(Ending("uncuttable", loop.line))
            return
        if self._timeline.round is not self._round:
            self._round, self._count, self._first_at = self._timeline.round, 0, now
        self._count += 1
        if self._count >= _UNSEEN_LOOP_STEPS and now - self._first_at >= _UNSEEN_LOOP_SECONDS:
            self._kind_of_unseen = step.is_update
            rehearsal.begin_round(rehearsal.open_loop("steps", "steps"))

    def _learn(self, step: Step, loop: Loop | None, frame: FrameType) -> None:
        rehearsal, frames = self._rehearsal, list(frames_from(frame))
        kinds = (rehearsal.parts.kind_of(each.f_code) for each in frames if "torch" in each.f_code.co_filename)
        if any(kind & Kind.COMPILING for kind in kinds):  # PyTorch's compiler takes gradients to trace them.
            return
        before, lines = self._timeline.switch(Time()), user_lines(frame)
        if not step.is_update and rehearsal.sources.may_update(user_frames(frame)) is False:
            self._timeline.switch(before)
            return
        rehearsal.roles.learn_step(frames, is_traced=step.is_traced)
        self._on_lines(lines)
        if step.weights is not None and not step.is_traced:
            rehearsal.host.before_training(step.weights, is_outermost=False)
        self._timeline.switch(before)
        if loop is None or not loop.rounds:
            if step.is_update:  # The weights are no longer the ones that anybody should be sent.
                rehearsal.host.begin_training()
            return
        facts = rehearsal.note_training(loop)
        facts.is_traced |= step.is_traced
        if step.eager_library:
            facts.eager = step
        facts.line = facts.line or (lines[-1] if lines else None)
        if not loop.rounds[-1].is_trial:
            facts.switches = switches_on()
