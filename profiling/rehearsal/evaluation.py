"""Telling a loop that evaluates from one that is part of a step, or that prepares data and so must not be cut."""

import re

from dsource.explain import source_line
from dsource.profiling.rehearsal.endings import Outlook
from dsource.profiling.rehearsal.iterables import Rank
from dsource.profiling.rehearsal.parts import Kind, Parts
from dsource.profiling.rehearsal.record import Block, Loop, loops_in

_SOUNDS_LIKE_ONE = re.compile(r"(?<![a-z])(e?val(id|idat\w+|uat\w+)?|test\w*|estimate)(?![a-z])", re.IGNORECASE)
_RECENT_ROUNDS = 64


class Evaluations:
    def __init__(self, parts: Parts, outlook: Outlook, *, trusts_samples: bool) -> None:
        self._parts, self._outlook, self._trusts_samples = parts, outlook, trusts_samples

    def is_one(self, loop: Loop, *, has_begun: bool) -> bool:
        """Return whether a loop that has taken no step so far evaluates."""
        block, training = _surroundings(loop)
        if block and block.part == "validation" and loop.runner != "user":
            return True
        if block and block.steps:
            return False
        has_loader = reads_loader(loop)
        is_at_work = loop.calls_model or (self._trusts_samples and self._has_run_model(loop))
        if block:
            return is_at_work or has_loader
        if training and training.steps:
            return has_loader and is_at_work
        if training:
            return is_at_work or has_loader or (_sounds_like_one(loop) and bool(_batches_of(loop)))
        if loop.parent or not has_begun:  # That one may yet turn out to train.
            return is_at_work and loop.parent is not None and _sounds_like_one(loop) and bool(_batches_of(loop))
        return is_at_work

    def may_cut(self, loop: Loop) -> bool:
        """One that makes the data of a later training must run in full, or that would be forecast wrongly."""
        block, training = _surroundings(loop)
        if block or _sounds_like_one(loop):
            return True
        if training is None:
            return not self._outlook.may_train_again
        return training.steps or any(each.trains for each in loops_in(training.rounds[-1]))

    def _has_run_model(self, loop: Loop) -> bool:
        samples = (sample for round in loop.rounds[-_RECENT_ROUNDS:] for sample in round.body.samples)
        return any(self._parts.shows(sample, Kind.FORWARD | Kind.COMPILED) for sample in samples)


def reads_loader(loop: Loop) -> bool:
    return any(rank >= Rank.ITERATOR for rank in _batches_of(loop))


def _batches_of(loop: Loop) -> list[Rank]:
    return [tap.origin.rank for tap in loop.taps if tap.origin]


def _surroundings(loop: Loop) -> tuple[Block | None, Loop | None]:
    """Return the innermost loop around it that trains, and the innermost block between the two."""
    block = loop.block
    for outer in loop.ancestors():
        if outer.trains:
            return block, outer
        block = block or outer.block
    return block, None


def _sounds_like_one(loop: Loop) -> bool:
    """Go by the words of its own line, and of the calls that led to it from the loop around it."""
    depth = len(loop.parent.lines) if loop.parent else len(loop.lines) - 1
    lines = loop.lines[max(0, depth - 1) :]
    return any(_SOUNDS_LIKE_ONE.search(source_line(*line) or "") for line in lines)
