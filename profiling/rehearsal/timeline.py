"""Writing the record: which loops and blocks are open, and where the time that passes now belongs."""

import time
from collections.abc import Callable, Hashable

from dsource.profiling.rehearsal.record import Block, Loop, Round, Runner, Time
from dsource.usercode import Line


class Timeline:
    """Closing a loop or a block also closes all that is open inside it.

    Attributes:
        top: The script outside any loop. Each loop there starts a new round, so that what came before it is apart.
        current: What the time belongs to now. The sampler reads it from another thread.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.top = [Round()]
        self.open: list[Loop | Block] = []
        self.current = self.top[0].body
        self._since = clock()

    @property
    def loop(self) -> Loop | None:
        """The innermost loop that is open."""
        for node in reversed(self.open):
            if isinstance(node, Loop):
                return node
        return None

    @property
    def round(self) -> Round:
        if not self.open:
            return self.top[-1]
        node = self.open[-1]
        if isinstance(node, Block):
            return node.round
        return node.rounds[-1] if node.rounds and not node.is_ending else node.ending

    def switch(self, to: Time) -> Time:
        """Charge the time so far, and return what it went to."""
        now, before = self.clock(), self.current
        before.seconds += now - self._since
        self._since, self.current = now, to
        return before

    def open_loop(self, site: Hashable, lines: tuple[Line, ...], runner: Runner) -> Loop:
        holder = self.open[-1] if self.open else None
        loop = Loop(site, lines, runner, self.loop, holder if isinstance(holder, Block) else None)
        self._open(loop)
        return loop

    def open_block(self, block: Block) -> None:
        self._open(block)

    def begin_round(self, loop: Loop) -> Round:
        self.close_inside(loop)
        loop.rounds.append(Round())
        self.switch(loop.rounds[-1].body)
        return loop.rounds[-1]

    def run_out(self, loop: Loop) -> None:
        """Say that the latest round found no item. Its time is then that of ending the loop."""
        self.close_inside(loop)
        last = loop.rounds.pop()
        last.body.seconds += loop.ending.body.seconds
        last.body.samples += loop.ending.body.samples
        loop.ending, loop.is_ending = last, True

    def end_rounds(self, loop: Loop) -> None:
        self.close_inside(loop)
        loop.is_ending = True
        self.switch(loop.ending.body)

    def close(self, node: Loop | Block) -> None:
        if node not in self.open:
            return
        self.close_inside(node)
        self.open.pop()
        if isinstance(node, Loop):
            node.is_open = False
        if not self.open:
            self.top.append(Round())
        self.switch(self.round.body)

    def close_inside(self, node: Loop | Block | None) -> None:
        while self.open and self.open[-1] is not node:
            inner = self.open[-1]
            if isinstance(inner, Loop):
                inner.has_tail = not inner.is_ending
            self.close(inner)

    def _open(self, node: Loop | Block) -> None:
        if not self.open:
            self.top.append(Round())
        self.round.inner.append(node)
        self.open.append(node)
        self.switch(self.round.body)
